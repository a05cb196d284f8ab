//! The CPU time that the broker takes for a 64-byte message that it sends, and receives too.

use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use slipring_broker::{Broker, Limits, tenant};
use slipring_fabric::{Access, Domain, Event, Memory, Op, ProtectionDomainId, Provider, Work};
use slipring_policy::{Rule, Store};

use crate::instant::{DEPTHS, Host};

const MESSAGES: usize = 300_000;
const ROUNDS: usize = 15;

/// The CPU time of all threads but this one, which is the tenant.
fn brokers_time() -> f64 {
    let seconds =
        |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_secs_f64();
    seconds(ClockId::ProcessCPUTime) - seconds(ClockId::ThreadCPUTime)
}

pub(crate) fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (socket, store, mut rule) =
        (folder.path().join("broker"), Store::new(folder.path()), Rule::default());
    rule.rate = Some("1Tbit".parse()?);
    let host = "/".parse()?;
    store.change(|rules| _ = rules.insert(host, rule))?;
    let broker = Broker::bind(&socket, Host, store, Limits::default())?;
    std::thread::spawn(move || broker.run());

    let mut provider = tenant::open(&socket, (None, [0; 4].into()), 1024, false)?;
    let prepared = provider.queue_maker(ProtectionDomainId::FIRST)?.make_queue(DEPTHS, None)?;
    let own_offer = prepared.offer().to_vec();
    let queue = provider.add_queue(prepared.join(&own_offer)?)?;
    let mut domain = Domain::new(provider);
    domain.adopt(queue, DEPTHS);
    let buffer = domain.register(Memory::lendable(64)?, Access::LOCAL_WRITE)?.local(0, 64);
    (0..DEPTHS.receive).try_for_each(|_| domain.post_receive(queue, buffer, 0))?;

    println!(
        "\n| Messages in flight | The broker's CPU time for each, with its spinning |\n|---|---|"
    );
    for depth in [1, 4, 32] {
        let mut round = || -> Result<f64> {
            let (before, mut sent, mut received) = (brokers_time(), 0, 0);
            while received < MESSAGES {
                if sent < MESSAGES.min(received + depth) {
                    sent += domain.post(queue, &[Work::new(Op::Send, buffer).signaled(0)])?;
                }
                while let Some(event) = domain.poll()? {
                    if matches!(event, Event::Received { .. }) {
                        domain.post_receive(queue, buffer, 0)?;
                        received += 1;
                    }
                }
            }
            Ok((brokers_time() - before) * 1e9 / MESSAGES as f64)
        };
        let times = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
        let most = times.iter().copied().fold(0.0, f64::max);
        println!("| {depth} | {:.0} ns, and {most:.0} in the worst run |", crate::median(times));
    }
    Ok(())
}
