//! The near end of the flow models: it connects, warms up and runs the round that counts.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use slipring_channel::{Channel, Context, Error, Event, Options};

use super::flow_set::FlowSet;
use super::models::{Bulk, Incast, Measurements, Model, PingPong, Step};
use super::open_loop::OpenLoop;
use super::role;
use crate::perf::job::{Job, Test, Wait};
use crate::perf::progress::Progress;
use crate::perf::report::{Bursts, Elephants, Traffic};
use crate::perf::rounds::{Cost, Length, Round, thread_cpu_time};
use crate::perf::transport::TransportReport;

/// Handshakes under way at once. More would only wait, with their timeouts running.
const MAX_CONNECTING: usize = 16;
const WARM_UP: Length = Length::Seconds(0.05);

/// Runs `job` against the far end at `address`.
pub(in crate::perf) fn measure(
    job: &Job,
    address: SocketAddr,
    options: &Options,
    length: Length,
    progress: &Progress,
) -> Result<(TransportReport, Round, Traffic)> {
    let (flows, mut near) = (&job.flows, Near::connect(job, address, options)?);
    // Every connection carries something before any is timed.
    near.closed_round(Length::Messages(if flows.incast { 1 } else { flows.measured() as u64 }))?;
    let (warm, _) = near.closed_round(WARM_UP)?;

    let mut traffic = Traffic::default();
    let (round, elephants) = if let Some(rate) = flows.rate {
        let mut model = OpenLoop::new(rate, flows.measured(), length, job.wait != Wait::Sleep);
        progress.expect(model.duration().as_secs_f64());
        let (mut round, elephants) = near.round(&mut model, length)?;
        round.elapsed = round.elapsed.max(model.duration());
        traffic.open_loop = Some(model.pace(round.elapsed));
        (round, elephants)
    } else {
        let done = if flows.incast { warm.trips.len() } else { warm.messages };
        progress.expect(length.seconds_at(done as f64 / warm.elapsed.as_secs_f64()));
        near.closed_round(length)?
    };
    traffic.connections = Some(flows.measured());
    traffic.elephants = elephants;
    traffic.incast =
        flows.incast.then(|| Bursts { bursts: round.trips.len(), burst: role(job, 0).replies });
    let transport_report = near.transport_report(&mut traffic.transports)?;
    near.close().map(|()| (transport_report, round, traffic))
}

/// Opens `count` connections, and gives each its number.
fn connect(context: &mut Context, address: SocketAddr, count: usize) -> Result<Vec<Channel>> {
    let (mut channels, mut connected) = (Vec::with_capacity(count), 0);
    while connected < count {
        while channels.len() < count.min(connected + MAX_CONNECTING) {
            channels.push(context.connect(address)?);
        }
        match context.wait(None)? {
            Some(Event::Connected(channel)) => {
                let index = channels.iter().rposition(|&ours| ours == channel).expect("it is ours");
                context.send(channel, &(index as u64).to_le_bytes())?;
                connected += 1;
            }
            Some(Event::Closed(channel)) => {
                let cause = context.status(channel)?.error.unwrap_or(Error::PeerClosed);
                return Err(anyhow!(cause).context(format!("after {connected} connections")));
            }
            _ => {}
        }
    }
    Ok(channels)
}

struct Near<'a> {
    job: &'a Job,
    set: FlowSet,
    control: Channel,
}

impl<'a> Near<'a> {
    fn connect(job: &'a Job, address: SocketAddr, options: &Options) -> Result<Self> {
        let mut context = super::context(job, options)?;
        let mut channels = connect(&mut context, address, job.flows.total() + 1)
            .with_context(|| format!("reaching {address}"))?;
        let control = channels.pop().expect("one more was opened");
        let set = FlowSet::new(context, &channels, |index| {
            let role = role(job, index);
            (role.request_bytes, role.reply_bytes)
        });
        Ok(Self { job, set, control })
    }

    /// What the connections from `first` on have sent.
    fn sent_from(&self, first: usize) -> u64 {
        self.set.flows[first..].iter().map(|flow| flow.sent).sum()
    }

    /// Waits until the far end has checked all that was sent. Returns both ends' CPU time and work requests.
    fn await_far_end(&mut self) -> Result<(Duration, u64)> {
        let (sent, context) = (self.sent_from(0), &mut self.set.context);
        context.send(self.control, &sent.to_le_bytes())?;
        let costs = context.recv(self.control)?.and_then(|costs| costs.view().read::<[u64; 2]>(0));
        let [cpu, requests] = costs.context("the far end stopped")?.map(u64::from_le);
        Ok((
            thread_cpu_time() + Duration::from_nanos(cpu),
            requests.saturating_add(context.usage().work_requests),
        ))
    }

    /// A round of the job's model, without its timetable if it has one.
    fn closed_round(&mut self, length: Length) -> Result<(Round, Option<Elephants>)> {
        match self.job.test {
            Test::Rate => self.round(&mut Bulk::default(), length),
            Test::Latency if self.job.flows.incast => {
                self.round(&mut Incast::new(role(self.job, 0).replies), length)
            }
            Test::Latency => self.round(&mut PingPong::default(), length),
        }
    }

    fn round(
        &mut self,
        model: &mut impl Model,
        length: Length,
    ) -> Result<(Round, Option<Elephants>)> {
        let flows = self.job.flows;
        let (measured, total) = (flows.measured(), flows.total());
        let (before, bulk_before) = (self.await_far_end()?, self.sent_from(measured));
        (measured..total).for_each(|index| self.set.start(index, u64::MAX));
        let mut measurements = Measurements::start(measured, length)?;
        self.drive(model, &mut measurements)?;
        let answered = measurements.started.elapsed();
        (0..total).for_each(|index| self.set.stop(index));
        let (after, checked) = (self.await_far_end()?, measurements.started.elapsed());

        let bulk = self.sent_from(measured) - bulk_before;
        let elephants = (total > measured)
            .then(|| Elephants::new(total - measured, flows.elephant_size(), bulk, checked));
        let cost = Cost {
            cpu: after.0.saturating_sub(before.0),
            requests: Some(after.1.saturating_sub(before.1)),
        };
        let elapsed = if self.job.test == Test::Rate { checked } else { answered };
        Ok((
            Round { messages: measurements.messages, elapsed, cost, trips: measurements.trips },
            elephants,
        ))
    }

    fn drive(&mut self, model: &mut impl Model, measurements: &mut Measurements) -> Result<()> {
        let set = &mut self.set;
        while let Step::Continue(timeout) = model.advance(measurements, set) {
            let turns = set.poll_events(timeout)?;
            if turns == 0 {
                // The far end, or a software adapter, may need this CPU.
                std::thread::yield_now();
            }
            for _ in 0..turns {
                let index = set.next_turn();
                let replies = set.read(index)?.context("the far end stopped")?;
                if replies > 0 {
                    let flow = &set.flows[index];
                    let job_connection = flow.sent * role(self.job, index).replies;
                    ensure!(flow.received <= job_connection, "the other end sent too much");
                    model.handle_replies(measurements, set, index, replies);
                }
                let sent = set.write(index)?;
                if sent > 0 && index < measurements.connections {
                    model.handle_sent(measurements, index, sent);
                }
            }
        }
        Ok(())
    }

    /// Counts the connections on each transport. If they differ, it gives the reason of the one that passed
    /// over most, so that a fallback cannot hide among them.
    fn transport_report(
        &self,
        transports: &mut BTreeMap<String, usize>,
    ) -> Result<TransportReport> {
        let ways = self
            .set
            .flows
            .iter()
            .map(|flow| TransportReport::of_channel(&self.set.context, flow.channel));
        let ways = ways.collect::<Result<Vec<_>>>()?;
        for transport_report in &ways {
            *transports.entry(transport_report.transport.clone()).or_default() += 1;
        }
        let moves = ways.iter().map(|transport_report| transport_report.moves).sum();
        let transport_report = ways.into_iter().max_by_key(|transport_report| {
            (transport_report.transport == "tcp", transport_report.reason.len())
        });
        let transport_report = transport_report.expect("a job has a connection");
        let transport =
            if transports.len() > 1 { "mixed".into() } else { transport_report.transport };
        // One connection's paths would pass for those of all.
        let paths = if self.set.flows.len() == 1 { transport_report.paths } else { Vec::new() };
        Ok(TransportReport { transport, moves, paths, ..transport_report })
    }

    /// The control connection goes last, so both ends are rid of the connections before a sweep's next size.
    fn close(self) -> Result<()> {
        let FlowSet { mut context, flows, .. } = self.set;
        for channels in [flows.iter().map(|flow| flow.channel).collect(), vec![self.control]] {
            channels.iter().try_for_each(|&channel| context.finish(channel))?;
            for channel in channels {
                ensure!(context.recv(channel)?.is_none(), "the other end sent too much");
                context.close(channel)?;
            }
        }
        Ok(())
    }
}
