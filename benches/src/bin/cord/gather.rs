//! A gather on simulated adapters: many senders each WRITE their part to one root, through a port with a bounded queue.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use slipring_fabric::{Access, Depths, Domain, Event, Memory, Op, QueueId, Work};
use slipring_plot::{Panel, Series};
use slipring_policy::{Account, Delay, Rule};
use slipring_soft::sim::{Adapter, Network, Profile, Switch};

const WRITES: usize = 32;
const DEPTHS: Depths = Depths { send: WRITES, receive: 0 };
/// Time passes in these steps, and a sender posts at most one WRITE in each.
const STEP: Duration = Duration::from_nanos(250);
/// The first is not counted, for any delay.
const GATHERS: usize = 9;

struct Sender {
    domain: Domain<Adapter>,
    queue: QueueId,
    write: Work,
    posted: usize,
}

/// The first gather's time and the mean of the others', in µs.
fn gather((count, len): (usize, usize), delay: Option<Delay>) -> Result<(f64, f64)> {
    let network = Network::new(1);
    network.set_manual(true);
    network.set_switch(Switch::default());
    // Nobody reads what lands, so one place will do.
    let mut root = Domain::new(network.adapter(Profile::roce()));
    let target = root.register(Memory::new(len)?, Access::REMOTE_WRITE)?.remote();
    let mut rule = Rule::default();
    rule.delay = delay;
    let join = |_| -> Result<Sender> {
        let mut adapter = network.adapter(Profile::roce());
        let (queue, _) = adapter.connect_to(root.provider_mut(), DEPTHS)?;
        let mut domain = Domain::new(adapter);
        domain.adopt(queue, DEPTHS);
        domain.set_policy(Account::fixed(rule.clone()).gate(None));
        let source = domain.register(Memory::new(len)?, Access::empty())?;
        let write = Work::new(Op::Write(target), source.local(0, len)).signaled(0);
        Ok(Sender { domain, queue, write, posted: 0 })
    };
    let mut senders = (0..count).map(join).collect::<Result<Vec<_>>>()?;

    let mut times = Vec::new();
    for _ in 0..GATHERS {
        let (started, mut completed) = (network.now(), 0);
        senders.iter_mut().for_each(|sender| sender.posted = 0);
        while completed < count * WRITES {
            for Sender { domain, queue, write, posted } in &mut senders {
                while let Some(event) = domain.poll()? {
                    ensure!(matches!(event, Event::Completed { .. }), "{event:?}");
                    completed += 1;
                }
                if *posted < WRITES {
                    *posted += domain.post(*queue, &[*write])?;
                }
            }
            while network.step() {}
            network.advance(STEP);
        }
        times.push((network.now() - started).as_secs_f64() * 1e6);
    }
    Ok((times[0], times[1..].iter().sum::<f64>() / (GATHERS - 1) as f64))
}

pub(crate) fn run(plot: &Path) -> Result<()> {
    println!(
        "\n| Simulated gather, µs | No delay | The best fixed delay | Adaptive | Its first gather |\n|---|---|---|---|---|"
    );
    let mut panels = Vec::new();
    // The adaptive delay's constants were chosen without the last two.
    for (count, len) in
        [(1, 4096), (4, 4096), (16, 4096), (32, 4096), (64, 4096), (12, 16384), (100, 1024)]
    {
        let (mut fixed, longest) =
            (Series::new("Fixed delay"), (count.max(4) * len / 4096) as u32 * 512);
        for nanoseconds in (0..=longest).step_by(longest as usize / 16) {
            let took = gather((count, len), Some(Delay::Fixed(nanoseconds)))?.1;
            fixed.points.push((f64::from(nanoseconds) / 1e3, took));
        }
        let (first, adaptive) = gather((count, len), Some(Delay::Adaptive))?;
        let best = fixed
            .points
            .iter()
            .copied()
            .fold((0.0, f64::MAX), |best, point| if point.1 < best.1 { point } else { best });
        let (none, ratio) = (fixed.points[0].1, adaptive / best.1);
        println!(
            "| {count} senders of {len} B | {none:.0} | {:.0}, at {} µs | {adaptive:.0}, or {ratio:.2} × | {first:.0} |",
            best.1, best.0
        );

        let x = 0.0..f64::from(longest) / 1e3;
        let series = vec![
            fixed,
            Series {
                points: vec![(x.start, adaptive), (x.end, adaptive)],
                ..Series::new("Adaptive")
            },
        ];
        let (title, y) =
            (format!("{count} senders, simulated"), ("Gather, µs", Series::y_range(&series)));
        let (x_label, y_label) = (|x| format!("{x}"), |y| format!("{y:.0}"));
        panels.extend([4, 64].contains(&count).then_some(Panel {
            title,
            x: ("Send delay, µs", x),
            x_label,
            y,
            y_label,
            series,
        }));
    }
    slipring_plot::write(plot, &panels)
}
