//! The measured loops, for both ends.
//!
//! A run is a series of rounds. The near end announces how many messages a round has, and the far end
//! closes it by sending what the round cost there.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};
use slipring_ring::View;

use super::job::{Job, Test};
use super::payload;
use super::progress::Progress;
use super::transport::TransportReport;

/// What a round cost both ends.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cost {
    pub(super) cpu: Duration,
    /// Unless the layer does not count them.
    pub(super) requests: Option<u64>,
}

/// How long the far end waits for the connections that are measured.
pub(super) const ACCEPT_TIMEOUT: Duration = Duration::from_secs(20);

/// The near end of a measured connection on tokio.
pub(super) trait Near: Send + Sized + 'static {
    /// Exchanges `messages`, and returns the far end's CPU time so far.
    fn exchange(
        &mut self,
        messages: u64,
        trips: &mut Histogram<u64>,
    ) -> impl Future<Output = Result<Duration>> + Send;
}

pub(super) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

pub(super) fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[derive(Debug)]
pub(super) struct Round {
    pub(super) messages: u64,
    pub(super) elapsed: Duration,
    pub(super) cost: Cost,
    /// Round trips, in nanoseconds.
    pub(super) trips: Histogram<u64>,
}

impl Round {
    pub(super) fn histogram() -> Result<Histogram<u64>> {
        Ok(Histogram::new_with_bounds(1, 3_600_000_000_000, 3)?)
    }
}

/// Rounds grow until one takes this long. That warms everything up, and gives a first rate.
const WARM_UP: Duration = Duration::from_millis(20);

/// How long the round that counts is.
#[derive(Debug, Clone, Copy)]
pub(super) enum Length {
    Messages(u64),
    Seconds(f64),
}

impl Length {
    /// How long it takes at `rate` messages a second.
    pub(super) fn seconds_at(self, rate: f64) -> f64 {
        match self {
            Self::Messages(messages) => messages as f64 / rate,
            Self::Seconds(seconds) => seconds,
        }
    }

    /// Warms up, and then runs the round that counts. `round` is given a number of messages.
    pub(super) fn measure(
        self,
        progress: &Progress,
        mut round: impl FnMut(u64) -> Result<Round>,
    ) -> Result<Round> {
        let (mut messages, mut long_rounds) = (1, 0);
        let rate = loop {
            let elapsed = round(messages)?.elapsed;
            // The first round can be long for any reason, so it takes two in a row.
            long_rounds = if elapsed >= WARM_UP { long_rounds + 1 } else { 0 };
            if long_rounds == 2 {
                break messages as f64 / elapsed.as_secs_f64();
            }
            messages *= 2;
        };
        progress.expect(self.seconds_at(rate));
        round(match self {
            Self::Messages(messages) => messages,
            Self::Seconds(seconds) => ((rate * seconds) as u64).max(1),
        })
    }
}

/// One process's end of a two-way connection, in the layer that is measured.
pub(super) trait Layer {
    /// Sends `len` bytes that `fill` writes in place.
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()>;

    fn flush(&mut self) -> Result<()>;

    /// Gives the next message to `read`, unless the peer has finished.
    fn receive<T>(&mut self, read: impl FnOnce(View<'_>) -> T) -> Result<Option<T>>;

    /// Work requests so far.
    fn requests(&self) -> u64;

    fn transport_report(&self) -> Result<TransportReport>;

    /// Finishes sending, and waits for the peer to finish too.
    fn close(self) -> Result<()>;
}

#[derive(Debug)]
pub(super) struct Endpoint<L> {
    pub(super) layer: L,
    test: Test,
    size: usize,
    /// For `--copy`.
    buffer: Option<Vec<u8>>,
    /// Messages in earlier rounds.
    done: u64,
}

impl<L: Layer> Endpoint<L> {
    pub(super) fn new(job: &Job, layer: L) -> Self {
        let buffer = job.copy.then(|| vec![0; job.size]);
        Self { layer, test: job.test, size: job.size, buffer, done: 0 }
    }

    /// CPU time and work requests since those of `before`.
    fn cost_since(&self, before: (Duration, u64)) -> (Duration, u64) {
        (thread_cpu_time() - before.0, self.layer.requests() - before.1)
    }

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        if let Some(buffer) = &mut self.buffer {
            payload::fill(buffer, number);
            return self.layer.send(buffer.len(), |bytes| bytes.copy_from_slice(buffer));
        }
        self.layer.send(
            self.size,
            #[inline(always)]
            |bytes| payload::fill(bytes, number),
        )
    }

    #[inline(always)]
    fn receive(&mut self, number: u64) -> Result<()> {
        let intact = self.layer.receive(
            #[inline(always)]
            |view| {
                view.len() == self.size
                    && match &mut self.buffer {
                        None => payload::check(view, number),
                        Some(buffer) => {
                            view.copy_to(buffer);
                            payload::check_copy(buffer, number)
                        }
                    }
            },
        )?;
        ensure!(
            intact.context("the stream ended early")?,
            "message {number} arrived with wrong contents"
        );
        Ok(())
    }

    fn send_numbers(&mut self, numbers: &[u64]) -> Result<()> {
        for number in numbers {
            self.layer.send(8, |bytes| bytes.copy_from_slice(&number.to_le_bytes()))?;
        }
        self.layer.flush()
    }

    fn receive_number(&mut self) -> Result<Option<u64>> {
        let number = self.layer.receive(|view| view.read(0).map(u64::from_le))?;
        number.map(|number| number.context("the peer sent a short number")).transpose()
    }

    /// The near end of a round.
    pub(super) fn measure(&mut self, messages: u64) -> Result<Round> {
        let mut trips = Round::histogram()?;
        let numbers = self.done..self.done + messages;
        self.send_numbers(&[messages])?;
        let (before, started) = (self.cost_since(Default::default()), Instant::now());
        match self.test {
            Test::Rate => self.stream(numbers)?,
            Test::Latency => self.ping(numbers, &mut trips)?,
        }
        let mut far = || self.receive_number()?.context("the far end stopped");
        let (far_cpu, elapsed, far_requests) = (far()?, started.elapsed(), far()?);
        let (cpu, requests) = self.cost_since(before);
        self.done += messages;
        let cpu = cpu + Duration::from_nanos(far_cpu);
        let cost = Cost { cpu, requests: Some(requests.saturating_add(far_requests)) };
        Ok(Round { messages, elapsed, cost, trips })
    }

    #[inline(never)]
    fn stream(&mut self, numbers: std::ops::Range<u64>) -> Result<()> {
        for number in numbers {
            self.send(number)?;
        }
        self.layer.flush()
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
            self.layer.flush()?;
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
            self.layer.flush()?;
        }
        Ok(())
    }

    /// The far end of a whole run.
    pub(super) fn answer(mut self) -> Result<()> {
        while let Some(messages) = self.receive_number()? {
            let end = self.done.checked_add(messages).context("the round is too long")?;
            let before = self.cost_since(Default::default());
            match self.test {
                Test::Rate => self.sink(self.done..end)?,
                Test::Latency => self.pong(self.done..end)?,
            }
            let (cpu, requests) = self.cost_since(before);
            self.done = end;
            self.send_numbers(&[cpu.as_nanos() as u64, requests])?;
        }
        self.layer.close()
    }
}
