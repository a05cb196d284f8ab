//! Overload, the polling modes, and set-up time.

use std::time::{Duration, Instant};

use anyhow::Result;
use slipring_channel::{Polling, Transport};

use crate::median;
use crate::server::{Server, modes};

/// The default window.
const WINDOW: f64 = (4 << 20) as f64;

/// Offers bursts of several sizes, each as soon as the last has been read.
pub(crate) fn overload(transport: Transport) -> Result<()> {
    const OFFERS: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 10.0];
    let server = Server::start(transport, 16)?;
    let mut client = server.client(0)?;
    let (channel, rounds) =
        (client.connect(1)?[0], if transport == Transport::Verbs { 5 } else { 41 });
    println!(
        "\n| Overload on {transport}, MB/s by windows offered at once | ¼ | ½ | 1 | 2 | 10 | 10 against the peak |"
    );
    println!("|---|---|---|---|---|---|---|");
    for size in [64, 4096] {
        let mut rates = OFFERS.map(|_| Vec::new());
        for _ in 0..rounds {
            for (offer, rates) in OFFERS.into_iter().zip(&mut rates) {
                let count = (offer * WINDOW) as usize / size;
                rates.push((count * size) as f64 / client.burst(channel, count, size)? / 1e6);
            }
        }
        let rates = rates.map(median);
        let cells = rates.map(|rate| format!("{rate:.0}")).join(" | ");
        println!(
            "| {size} B | {cells} | {:.2} |",
            rates[4] / rates.into_iter().fold(0.0, f64::max)
        );
    }
    Ok(())
}

/// A burst is a run of round trips, with a pause behind it. The client always spins.
pub(crate) fn polling(transport: Transport) -> Result<()> {
    let server = Server::start(transport, 16)?;
    let mut client = server.client(0)?;
    client.context.tune(|tuning| tuning.polling(Polling::Busy))?;
    let channels = client.connect(64)?;
    let slow = if transport == Transport::Verbs { 10 } else { 1 };
    let (pause, span) = (Duration::from_millis(slow), Duration::from_millis(30 * slow));
    println!(
        "\n| Mean round trip and the server's CPU on {transport} | Event | Adaptive | Busy |\n|---|---|---|---|"
    );
    for (name, trips, peers) in [
        ("Single", 1, 1),
        ("Medium", 16, 1),
        ("Dense", 256, 1),
        ("Medium", 16, 4),
        ("Medium", 16, 16),
        ("Medium", 16, 64),
    ] {
        let mut samples = modes().map(|_| [Vec::new(), Vec::new()]);
        for (mode, _) in modes().iter().enumerate().cycle().take(3 * 9) {
            client.set_server_mode(channels[0], mode)?;
            let (before, started, mut times) =
                (client.server_cost(channels[0])?, Instant::now(), Vec::new());
            let mut turns = channels[..peers].iter().cycle();
            while started.elapsed() < span {
                std::thread::sleep(pause);
                for &channel in turns.by_ref().take(trips) {
                    times.push(client.burst(channel, 1, 64)?);
                }
            }
            let cpu = (client.server_cost(channels[0])?.cpu - before.cpu)
                / started.elapsed().as_secs_f64();
            samples[mode][0].push(1e6 * times.iter().sum::<f64>() / times.len() as f64);
            samples[mode][1].push(100.0 * cpu);
        }
        let cells = samples
            .map(|sample| sample.map(median))
            .map(|[time, cpu]| format!("{time:.1} µs, {cpu:.0}%"));
        println!(
            "| {name}, {peers} {} | {} |",
            if peers == 1 { "peer" } else { "peers" },
            cells.join(" | ")
        );
    }
    Ok(())
}

/// From `connect` to the end of a first round trip, one channel after another.
pub(crate) fn setup(transport: Transport) -> Result<()> {
    let servers = [Server::start(transport, 0)?, Server::start(transport, 16)?];
    let mut clients = [servers[0].client(0)?, servers[1].client(0)?];
    let mut times = [Vec::new(), Vec::new()];
    for index in (0..2).cycle().take(2 * 151) {
        let (client, started) = (&mut clients[index], Instant::now());
        let channel = client.connect(1)?[0];
        times[index].push(1e3 * started.elapsed().as_secs_f64());
        client.context.close(channel)?;
        while client.context.usage().channels > 0 {
            client.rest(Duration::from_millis(1))?;
        }
    }
    let [fresh, cached] = times.map(median);
    println!(
        "\n| Set-up | Without the queue pair cache | With it |\n|---|---|---|\n| {transport} | {fresh:.2} ms | {cached:.2} ms |"
    );
    Ok(())
}
