//! One channel on two simulated rails that differ in rate or delay.

use std::time::Duration;

use anyhow::{Result, ensure};
use slipring_channel::sim::{Profile, Simulation, Switch};
use slipring_channel::{Config, Event};

use crate::incast::step;

const MESSAGE_BYTES: usize = 256 << 10;
/// 100 Gb/s.
const RATE: f64 = 12.5e9;
const STEP: Duration = Duration::from_nanos(250);
const WARM_UP: Duration = Duration::from_millis(3);
const MEASURED: Duration = Duration::from_millis(10);

/// Each rail is its share of the rate, and its delay one way in nanoseconds. Returns the share of their sum that
/// was used.
fn carry(rails: &[(f64, u64)], config: &Config) -> Result<f64> {
    let profiles = rails.iter().zip(0..).map(|(&(share, delay), subnet)| {
        let (mut profile, mut switch) = (Profile::roce(), Switch::default());
        (switch.bytes_per_second, switch.delay) = (share * RATE, Duration::from_nanos(delay));
        // No loss, as with priority flow control.
        switch.queue_bytes = usize::MAX;
        (profile.subnet, profile.switch) = (subnet, Some(switch));
        profile
    });
    let simulation = Simulation::new(1);
    let context = || simulation.process(profiles.clone()).context(config);
    let (mut receiver, mut sender) = (context()?, context()?);
    let channel = sender.connect(receiver.listen("10.0.0.1:7000")?)?;
    let (mut sent, mut received, mut first, mut last) =
        (0_usize, 0_usize, None, (Duration::ZERO, 0));
    let mut message = vec![0; MESSAGE_BYTES];
    while simulation.network().now() < WARM_UP + MEASURED {
        while sender.try_send(channel, &message).is_ok() {
            sent += 1;
            message.fill(sent as u8);
        }
        for event in step(&simulation, [&mut receiver, &mut sender], STEP)? {
            while let (Event::Readable(_), Ok(Some(next))) =
                (event, receiver.try_recv(event.channel()))
            {
                ensure!(
                    next.to_vec() == [received as u8; MESSAGE_BYTES],
                    "message {received} is wrong"
                );
                received += 1;
                last = (simulation.network().now(), received);
            }
        }
        first = first.or(Some(last).filter(|last| last.0 >= WARM_UP));
    }
    let first = first.unwrap_or_default();
    let rate = ((last.1 - first.1) * MESSAGE_BYTES) as f64 / (last.0 - first.0).as_secs_f64();
    Ok(rate / RATE / rails.iter().map(|rail| rail.0).sum::<f64>())
}

pub(crate) fn run() -> Result<()> {
    let wide = Config::default()
        .options(|options| options.queue_pairs(4))
        .tuning(|tuning| tuning.window_bytes(16 << 20).max_outstanding(64));
    println!(
        "\n| Simulated rails of 100 Gb/s: share of their sum | Defaults | 4 queue pairs a rail, 64 outstanding, 16 MiB window |"
    );
    println!("|---|---|---|");
    for (name, rails) in [
        ("One rail", &[(1.0, 1000)][..]),
        ("Two, each 1 µs one way", &[(1.0, 1000), (1.0, 1000)]),
        ("Two, the second with a quarter of the rate", &[(1.0, 1000), (0.25, 1000)]),
        ("Two, 0.32 µs and 10.24 µs", &[(1.0, 320), (1.0, 10_240)]),
        ("Two, 1 µs and 32 µs", &[(1.0, 1000), (1.0, 32_000)]),
        ("Two, 2 µs and 64 µs", &[(1.0, 2000), (1.0, 64_000)]),
    ] {
        println!(
            "| {name} | {:.2} | {:.2} |",
            carry(rails, &Config::default())?,
            carry(rails, &wide)?
        );
    }
    Ok(())
}
