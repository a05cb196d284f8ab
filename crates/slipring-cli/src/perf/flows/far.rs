//! The far end of the flow models. It checks every request, and answers as the connection's role says.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context as _, Result, anyhow, ensure};
use slipring_channel::{Channel, Context, Error, Event, Options};

use super::flow_set::FlowSet;
use super::role;
use crate::perf::job::{Job, MAX_CONNECTIONS, allow_descriptors};
use crate::perf::rounds::{ACCEPT_TIMEOUT, thread_cpu_time};

/// The connections of all the jobs in this process.
static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// One job's part of [`RESERVED`].
struct Reservation(usize);

impl Reservation {
    fn take(connections: usize) -> Result<Self> {
        let (others, reservation) =
            (RESERVED.fetch_add(connections, Ordering::Relaxed), Self(connections));
        ensure!(
            (others + connections) as u64 <= MAX_CONNECTIONS,
            "the server is busy: other runs have {others} of its {MAX_CONNECTIONS} connections"
        );
        allow_descriptors(others + connections).context("at the server").map(|()| reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// The far end of a whole run. It gives its port, or the reason why it has none, to `job_connection`.
pub(in crate::perf) fn answer(
    job: &Job,
    ip: IpAddr,
    job_connection: (Context, Channel),
) -> Result<()> {
    let (mut job_context, job_channel) = job_connection;
    let listen = || -> Result<_> {
        let reservation = Reservation::take(job.flows.total())?;
        let mut context = super::context(job, &Options::from_env()?)?;
        Ok((context.listen((ip, 0))?.port(), reservation, context))
    };
    let (port, reservation, mut context) =
        listen().inspect_err(|error| _ = job_context.abort(job_channel, &format!("{error:#}")))?;
    job_context.send(job_channel, &port.to_le_bytes())?;
    drop(job_context);

    let mut channels = accept(&mut context, job.flows.total() + 1)?;
    let control = channels.pop().expect("one more was accepted");
    let mut set = FlowSet::new(context, &channels, |index| {
        let role = role(job, index);
        (role.reply_bytes, role.request_bytes)
    });
    let served = serve(job, &mut set, control);
    if let Err(error) = &served {
        let reason = format!("{error:#}");
        for channel in channels.into_iter().chain([control]) {
            let _ = set.context.abort(channel, &reason);
        }
    }
    // Before the client sees the end, since it may have another job at once.
    drop(reservation);
    served
}

/// A channel's next message as a number, if one has come. The inner `None` is the end of the stream.
fn try_number(context: &mut Context, channel: Channel) -> Result<Option<Option<u64>>> {
    let message = match context.try_recv(channel) {
        Err(Error::WouldBlock) => return Ok(None),
        message => message?,
    };
    let number = message.map(|message| {
        message.view().read(0).map(u64::from_le).context("the client sent a short number")
    });
    Ok(Some(number.transpose()?))
}

/// Accepts `count` connections, and puts them in the order of the numbers that they give.
fn accept(context: &mut Context, count: usize) -> Result<Vec<Channel>> {
    let (mut channels, mut unnumbered, mut numbered) = (vec![None; count], HashSet::new(), 0);
    while numbered < count {
        let event = context.wait(ACCEPT_TIMEOUT)?;
        let event = event.ok_or_else(|| anyhow!("only {numbered} of {count} connections came"))?;
        let channel = event.channel();
        match event {
            Event::Accepted(_) if numbered + unnumbered.len() == count => context.release(channel),
            Event::Accepted(_) => _ = unnumbered.insert(channel),
            Event::Closed(_) => return Err(anyhow!("the client left while it was connecting")),
            _ => {}
        }
        if unnumbered.contains(&channel)
            && let Some(index) = try_number(context, channel)?
        {
            let place = index.and_then(|index| channels.get_mut(usize::try_from(index).ok()?));
            let place = place.filter(|place| place.is_none());
            *place.context("a connection gave a wrong number")? = unnumbered.take(&channel);
            numbered += 1;
        }
    }
    Ok(channels.into_iter().flatten().collect())
}

fn serve(job: &Job, set: &mut FlowSet, control: Channel) -> Result<()> {
    let (mut checked, mut awaited) = (0, None);
    loop {
        if awaited.is_none() {
            match try_number(&mut set.context, control)? {
                Some(None) => return Ok(()),
                number => awaited = number.flatten(),
            }
        }
        if awaited.take_if(|awaited| *awaited <= checked).is_some() {
            let costs = [thread_cpu_time().as_nanos() as u64, set.context.usage().work_requests];
            set.context.send(control, costs.map(u64::to_le_bytes).as_flattened())?;
            continue;
        }
        if awaited.is_some() {
            // Only a client that has left, or breaks the rules, says more before it has its answer.
            let more = try_number(&mut set.context, control)?;
            ensure!(more.is_none(), "the client left in the middle of a round");
        }
        for _ in 0..set.poll_events(None)? {
            let index = set.next_turn();
            let Some(requests) = set.read(index)? else {
                set.context.release(set.flows[index].channel);
                continue;
            };
            checked += requests;
            set.enqueue(index, requests * role(job, index).replies);
            set.write(index)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_share_one_limit_on_connections() {
        let first = Reservation::take(10).unwrap();
        let error = Reservation::take(MAX_CONNECTIONS as usize - 9).err().unwrap().to_string();
        assert!(error.contains("other runs have 10 of its 8192"), "{error}");
        drop(first);
        assert_eq!(RESERVED.load(Ordering::Relaxed), 0);
    }
}
