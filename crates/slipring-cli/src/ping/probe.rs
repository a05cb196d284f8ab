//! One ping: connect, let every rail have its try, and with `slipring serve` exchange checked messages.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use slipring_channel::{ConnectError, Error, Options};
use slipring_link::Link;

use super::report::{Path, Report, RoundTrip, Verdict};
use super::session::Session;
use super::verdict::{End, Evidence};
use super::wire::{Plan, Request};

const SMALL_BYTES: usize = 64;
/// Several stripes of full packets, which find a switch whose MTU is too small.
const LARGE_BYTES: usize = 256 << 10;

/// Pings the server at `peer`. It takes at most about twice the plan's timeout.
pub(crate) fn probe(peer: &str, options: &Options, plan: &Plan) -> Report {
    try_probe(peer, options, plan)
        .unwrap_or_else(|error| Report::without_result(peer, Verdict::Failed, format!("{error:#}")))
}

fn try_probe(peer: &str, options: &Options, plan: &Plan) -> Result<Report> {
    let options = plan.apply(options)?;
    let ours = End::here(&options);
    let mut session = Session::open(peer, &options)?;
    let status = match session.connected() {
        Err(error)
            if matches!(error.downcast_ref(), Some(Error::Connect(ConnectError::Service))) =>
        {
            return probe_link(peer, &options, ours);
        }
        status => status?,
    };
    // Any other listener would take our messages for its own program's.
    let (theirs, rtt_ns, checked_bytes) = if status.peer_answers_pings {
        session.request(&Request::Echo)?;
        let theirs: End = session.answer()?;
        session.settle(ours.ports_to_try())?;
        session.allow(plan.timeout());
        let times = (0..plan.count).map(|_| round_trip(&mut session, SMALL_BYTES));
        let rtt_ns = RoundTrip::of(times.collect::<Result<_>>()?);
        round_trip(&mut session, LARGE_BYTES)?;
        (theirs, rtt_ns, plan.count as usize * SMALL_BYTES + LARGE_BYTES)
    } else {
        (End::seen_through(&status.paths), None, 0)
    };
    let status = session.settle(ours.ports_to_try())?;
    let failures = std::mem::take(&mut session.failures);
    session.close();

    let paths = Vec::from_iter(
        status.paths.into_iter().map(|path| Path { port: path.port, trouble: path.trouble }),
    );
    let (transport, reason) = (status.transport, status.reason);
    let evidence = Evidence { transport, reason: &reason, paths: &paths, failures, ours, theirs };
    let causes = evidence.faults();
    Ok(Report {
        peer: peer.into(),
        verdict: if causes.is_empty() { Verdict::Ok } else { Verdict::Degraded },
        causes,
        transport: transport.map(|transport| transport.to_string()),
        reason,
        route: status.route,
        paths,
        rtt_ns,
        checked_bytes,
    })
}

/// Connects to a listener for bare rings.
fn probe_link(peer: &str, options: &Options, ours: End) -> Result<Report> {
    let link = Link::connect_with(peer, options)?;
    let (transport, reason) = (link.transport(), link.reason());
    let (failures, theirs) = (BTreeMap::new(), End::seen_through_reason(reason));
    let causes =
        Evidence { transport: Some(transport), reason, paths: &[], failures, ours, theirs }
            .faults();
    Ok(Report {
        peer: peer.into(),
        verdict: if causes.is_empty() { Verdict::Ok } else { Verdict::Degraded },
        causes,
        transport: Some(transport.to_string()),
        reason: reason.into(),
        route: link.route().into(),
        ..Report::default()
    })
}

/// Sends random bytes, checks their echo, and returns the nanoseconds between.
fn round_trip(session: &mut Session, len: usize) -> Result<u64> {
    ensure!(!session.is_late(), "the round trips took too long; raise --timeout or lower --count");
    let mut message = vec![0; len];
    fastrand::fill(&mut message);
    let started = Instant::now();
    session.send(&message)?;
    let echo = session.receive()?;
    let time = started.elapsed();
    ensure!(echo == message, "a message of {len} bytes came back changed");
    Ok(time.as_nanos() as u64)
}
