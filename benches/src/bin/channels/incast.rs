//! Many senders and one receiver behind a switch port with a bounded queue, on the simulator.

use std::time::Duration;

use anyhow::{Result, ensure};
use slipring_channel::sim::{Profile, Simulation, Switch};
use slipring_channel::{Config, Context, Event};

const MESSAGE_BYTES: usize = 256 << 10;
const STEP: Duration = Duration::from_micros(2);

/// Lets all that can happen now happen, and then `time` pass. Returns the receiver's events.
pub(crate) fn step(
    simulation: &Simulation,
    [receiver, senders]: [&mut Context; 2],
    time: Duration,
) -> Result<Vec<Event>> {
    while simulation.step() {}
    // Flushing finishes their registrations, which take no time here.
    while senders.poll()?.is_some() {}
    senders.flush()?;
    let events = std::iter::from_fn(|| receiver.poll().transpose()).collect::<Result<_, _>>()?;
    receiver.flush()?;
    while simulation.network().step() {}
    simulation.advance(time);
    Ok(events)
}

/// Returns the share of the port's rate that was used, and the requests that it dropped.
fn incast(count: usize, cap: usize) -> Result<(f64, u64)> {
    let (simulation, mut profile) = (Simulation::new(1), Profile::roce());
    // All channels then share one adapter, and so one port.
    profile.capabilities.completion_depth = 1 << 14;
    let config = Config::default().tuning(|tuning| tuning.max_outstanding(cap));
    let context = || simulation.process(Some(profile.clone())).context(&config);
    let (mut receiver, mut senders) = (context()?, context()?);
    let address = receiver.listen("10.0.0.1:7000")?;
    let channels = (0..count).map(|_| senders.connect(address)).collect::<Result<Vec<_>, _>>()?;
    while channels
        .iter()
        .any(|&channel| senders.status(channel).is_ok_and(|status| status.transport.is_none()))
    {
        step(&simulation, [&mut receiver, &mut senders], STEP)?;
    }

    let (started, mut received) = (simulation.network().now(), 0);
    channels.iter().try_for_each(|&channel| senders.try_send(channel, &[7; MESSAGE_BYTES]))?;
    while received < count {
        for event in step(&simulation, [&mut receiver, &mut senders], STEP)? {
            if let Ok(Some(message)) = receiver.try_recv(event.channel()) {
                ensure!(message.to_vec() == [7; MESSAGE_BYTES], "a message is wrong");
                received += 1;
            }
        }
    }
    let seconds = (simulation.network().now() - started).as_secs_f64();
    let share = (count * MESSAGE_BYTES) as f64 / seconds / Switch::default().bytes_per_second;
    Ok((share, simulation.network().census().drops))
}

pub(crate) fn run() -> Result<()> {
    println!(
        "\n| Simulated incast: share of the port's rate, and drops | No cap | Cap of 64 | Cap of 15, the default |\n|---|---|---|---|"
    );
    for count in [8, 32, 128] {
        let cell = |cap| incast(count, cap).map(|(share, drops)| format!("{share:.2}, {drops}"));
        println!("| {count} senders | {} | {} | {} |", cell(usize::MAX)?, cell(64)?, cell(15)?);
    }
    Ok(())
}
