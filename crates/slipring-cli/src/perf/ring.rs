//! The measured loops, for both ends.
//!
//! A run is a series of rounds. The near end announces how many messages a round has, and the far end
//! closes it by sending what the round cost there.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};
use slipring_ring::{Link, Receiver, Sender};

use super::job::{Job, Test};
use super::payload;

/// What a round cost one end, or both.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cost {
    pub(super) cpu: Duration,
    pub(super) requests: u64,
}

#[derive(Debug)]
pub(super) struct Round {
    pub(super) messages: u64,
    pub(super) elapsed: Duration,
    pub(super) cost: Cost,
    /// Round trips, in nanoseconds.
    pub(super) trips: Histogram<u64>,
}

/// One process's two ring ends.
#[derive(Debug)]
pub(super) struct Ends {
    pub(super) sender: Sender,
    receiver: Receiver,
    test: Test,
    size: usize,
    /// For `--copy`.
    buffer: Option<Vec<u8>>,
    /// Messages in earlier rounds.
    done: u64,
}

impl Ends {
    fn new(job: &Job, sender: Sender, receiver: Receiver) -> Self {
        let buffer = job.tuning.copy.then(|| vec![0; job.size]);
        Self { sender, receiver, test: job.test, size: job.size, buffer, done: 0 }
    }

    pub(super) fn near(job: &Job, messages: Link, replies: Link) -> Result<Self> {
        let (forward, back) = job.configs();
        Ok(Self::new(job, Sender::new(messages, &forward)?, Receiver::new(replies, &back)?))
    }

    fn cost(&self) -> Cost {
        let links = [self.sender.link(), self.receiver.link()];
        Cost {
            cpu: clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default(),
            requests: links.iter().map(|link| link.domain().counters().requests).sum(),
        }
    }

    fn cost_since(&self, before: Cost) -> Cost {
        let now = self.cost();
        Cost { cpu: now.cpu - before.cpu, requests: now.requests - before.requests }
    }

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        if let Some(buffer) = &mut self.buffer {
            payload::fill(buffer, number);
            return Ok(self.sender.send(buffer)?);
        }
        let mut slot = self.sender.reserve(self.size)?;
        payload::fill(&mut slot, number);
        slot.commit();
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, number: u64) -> Result<()> {
        let message = self.receiver.recv()?.context("the ring ended early")?;
        let intact = message.len() == self.size
            && match &mut self.buffer {
                None => payload::check(message.view(), number),
                Some(buffer) => {
                    message.view().copy_to(buffer);
                    payload::check_copy(buffer, number)
                }
            };
        ensure!(intact, "message {number} arrived with wrong contents");
        Ok(())
    }

    fn send_number(&mut self, number: u64) -> Result<()> {
        Ok(self.sender.send_batch([number.to_le_bytes()])?)
    }

    fn receive_number(&mut self) -> Result<Option<u64>> {
        let Some(message) = self.receiver.recv()? else { return Ok(None) };
        Ok(Some(u64::from_le(message.view().read(0).context("the peer sent a short number")?)))
    }

    /// The near end of a round.
    pub(super) fn measure(&mut self, messages: u64) -> Result<Round> {
        let mut trips = Histogram::new_with_bounds(1, 3_600_000_000_000, 3)?;
        let numbers = self.done..self.done + messages;
        self.send_number(messages)?;
        let (before, started) = (self.cost(), Instant::now());
        match self.test {
            Test::Rate => self.stream(numbers)?,
            Test::Latency => self.ping(numbers, &mut trips)?,
        }
        let mut far = || self.receive_number()?.context("the far end stopped");
        let (far_cpu, elapsed, far_requests) = (far()?, started.elapsed(), far()?);
        let near = self.cost_since(before);
        self.done += messages;
        let cpu = near.cpu + Duration::from_nanos(far_cpu);
        let cost = Cost { cpu, requests: near.requests.saturating_add(far_requests) };
        Ok(Round { messages, elapsed, cost, trips })
    }

    #[inline(never)]
    fn stream(&mut self, numbers: std::ops::Range<u64>) -> Result<()> {
        for number in numbers {
            self.send(number)?;
        }
        Ok(self.sender.flush()?)
    }

    /// A trip runs from one flush to the next, so the clock is read while the message is away.
    #[inline(never)]
    fn ping(&mut self, numbers: std::ops::Range<u64>, trips: &mut Histogram<u64>) -> Result<()> {
        let mut last = None;
        let mut lap = || {
            let now = Instant::now();
            if let Some(last) = last.replace(now) {
                trips.saturating_record((now - last).as_nanos() as u64);
            }
        };
        for number in numbers {
            self.send(number)?;
            self.sender.flush()?;
            lap();
            self.receive(number)?;
        }
        lap();
        Ok(())
    }

    #[inline(never)]
    fn sink(&mut self, numbers: std::ops::Range<u64>) -> Result<()> {
        for number in numbers {
            self.receive(number)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn pong(&mut self, numbers: std::ops::Range<u64>) -> Result<()> {
        for number in numbers {
            self.receive(number)?;
            self.send(number)?;
            self.sender.flush()?;
        }
        Ok(())
    }

    /// Ends the run at the near end.
    pub(super) fn close(mut self) -> Result<()> {
        self.sender.close()?;
        ensure!(self.receiver.recv()?.is_none(), "the far end sent too much");
        Ok(())
    }
}

/// The far end of a whole run.
pub(crate) fn answer(job: &Job, messages: Link, replies: Link) -> Result<()> {
    let (forward, back) = job.configs();
    let receiver = Receiver::new(messages, &forward)?;
    let mut ends = Ends::new(job, Sender::new(replies, &back)?, receiver);
    while let Some(messages) = ends.receive_number()? {
        let end = ends.done.checked_add(messages).context("the round is too long")?;
        let before = ends.cost();
        match job.test {
            Test::Rate => ends.sink(ends.done..end)?,
            Test::Latency => ends.pong(ends.done..end)?,
        }
        let cost = ends.cost_since(before);
        ends.done = end;
        ends.sender
            .send_batch([cost.cpu.as_nanos() as u64, cost.requests].map(u64::to_le_bytes))?;
    }
    Ok(ends.sender.close()?)
}
