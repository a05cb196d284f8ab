//! Settings: those fixed at the start, and those that can change.

use std::ops::RangeInclusive;
use std::time::Duration;

use slipring_fabric::Error;

use slipring_link::Options;
use slipring_proto::connection::Settings;

use crate::error::Result;

const HOUR: Duration = Duration::from_secs(3600);
/// How long a host may not answer, unless the user has set a limit.
const OUTAGE: Duration = Duration::from_secs(10);

/// A context's settings.
#[derive(Debug, Clone)]
#[must_use]
pub struct Config {
    pub(crate) options: Options,
    pub(crate) max_message_bytes: usize,
    pub(crate) memory_budget: Option<usize>,
    pub(crate) shared_receives: bool,
    pub(crate) cached_queue_pairs: usize,
    pub(crate) carries_streams: bool,
    pub(crate) tuning: Tuning,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            options: Options::default(),
            max_message_bytes: 64 << 20,
            memory_budget: None,
            shared_receives: false,
            cached_queue_pairs: 16,
            carries_streams: false,
            tuning: Tuning::default(),
        }
    }
}

impl Config {
    /// The defaults, with [`Options::from_env`].
    pub fn from_env() -> Result<Self> {
        Ok(Self { options: Options::from_env()?, ..Self::default() })
    }

    /// Changes how to connect: the transport, the key, the adapter and the time allowed.
    pub fn options(self, change: impl FnOnce(Options) -> Options) -> Self {
        Self { options: change(self.options), ..self }
    }

    /// Limits a message, to at most 2 GiB. A channel uses the smaller of its ends' limits. Default
    /// 64 MiB.
    pub fn max_message_bytes(self, max_message_bytes: usize) -> Self {
        Self { max_message_bytes, ..self }
    }

    /// Bounds what peers can make the process hold. While its contexts together hold this much, rings do not grow,
    /// windows shrink and long messages wait. What is registered also stays within three quarters of the memlock limit.
    /// Default 1 GiB, or a quarter of the process's limit on memory if that is less.
    pub fn memory_budget(self, memory_budget: usize) -> Self {
        Self { memory_budget: Some(memory_budget), ..self }
    }

    /// Has queue pairs draw on a shared receive queue, which halves the registered memory of a quiet
    /// channel, where the device has such queues. Default off.
    pub fn shared_receives(self, shared_receives: bool) -> Self {
        Self { shared_receives, ..self }
    }

    /// Keeps up to this many cleanly closed queue pairs for later channels. Default 16.
    pub fn cached_queue_pairs(self, cached_queue_pairs: usize) -> Self {
        Self { cached_queue_pairs, ..self }
    }

    /// Says that its channels carry streams of bytes. Those must take a whole window unread, however short their writes.
    #[doc(hidden)]
    pub fn carrying_streams(self) -> Self {
        Self { carries_streams: true, ..self }
    }

    /// Changes the settings that [`Context::tune`](crate::Context::tune) can change later.
    pub fn tuning(self, change: impl FnOnce(Tuning) -> Tuning) -> Self {
        Self { tuning: change(self.tuning), ..self }
    }

    /// How it connects, and its limit on a message.
    #[doc(hidden)]
    pub fn parts(&self) -> (&Options, usize) {
        (&self.options, self.max_message_bytes)
    }

    pub(crate) fn protocol_settings(&self) -> Settings {
        let Tuning { window_bytes, peer_timeout, resume_timeout, idle_after, linger, .. } =
            self.tuning;
        Settings {
            connect_timeout: self.options.time_limit(),
            window_bytes,
            window_follows_rails: self.tuning.window_follows_rails,
            outage_timeout: peer_timeout.unwrap_or(OUTAGE),
            pause_timeout: peer_timeout,
            resume_timeout,
            idle_after,
            linger,
            carries_stream: self.carries_streams,
        }
    }

    /// How long one queue pair may take to connect. That leaves as long again to settle for TCP.
    pub(crate) fn setup_timeout(&self) -> Duration {
        self.options.time_limit() / 2
    }

    /// How long work on a queue pair may go with neither a completion nor an error. A broker may hold it for as long as a limit
    /// needs.
    pub(crate) fn stall_timeout(&self) -> Option<Duration> {
        (!self.options.has_broker()).then(|| self.protocol_settings().lane_timeout())
    }

    pub(crate) fn check(&self) -> Result<()> {
        Error::check_range("max_message_bytes", self.max_message_bytes, 0..=1 << 31)?;
        Error::check_range(
            "memory_budget",
            self.memory_budget.unwrap_or(usize::MAX),
            128 << 10..=usize::MAX,
        )?;
        Error::check_range("cached_queue_pairs", self.cached_queue_pairs, 0..=1 << 16)?;
        self.tuning.check()
    }
}

/// How a context waits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Polling {
    /// It sleeps as soon as there is nothing to do.
    Event,
    /// After any work it polls on for this long, to catch the next burst, and then sleeps. It sleeps at once while
    /// its waits are long, or polling finds nothing.
    Adaptive(Duration),
    /// It never sleeps.
    Busy,
}

impl Default for Polling {
    /// Adaptive, for 200 µs: longer than waking a sleeping peer usually takes.
    fn default() -> Self {
        Self::Adaptive(Duration::from_micros(200))
    }
}

/// The settings that can change while channels run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Tuning {
    pub(crate) window_bytes: usize,
    /// Nobody has set `window_bytes`, so it is only the least.
    pub(crate) window_follows_rails: bool,
    pub(crate) max_outstanding: usize,
    pub(crate) polling: Polling,
    pub(crate) timeout: Option<Duration>,
    pub(crate) keepalive: Duration,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) resume_timeout: Duration,
    pub(crate) idle_after: Duration,
    pub(crate) linger: Option<Duration>,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            window_bytes: 4 << 20,
            window_follows_rails: true,
            max_outstanding: 15,
            polling: Polling::default(),
            timeout: None,
            keepalive: Duration::from_secs(2),
            peer_timeout: None,
            resume_timeout: Duration::from_secs(3),
            idle_after: Duration::from_secs(1),
            linger: None,
        }
    }
}

impl Tuning {
    /// Lets a peer run this far ahead of our reading, and us this far ahead of its acknowledgements. From 4 KiB to
    /// 256 MiB. It opens from 256 KiB as it is used, and as the memory budget allows. By default it is 4 MiB, or up to 64 MiB
    /// where the rate and the round trip of its rails need that.
    pub fn window_bytes(self, window_bytes: usize) -> Self {
        Self { window_bytes, window_follows_rails: false, ..self }
    }

    /// Changes the default window, which long rails still widen.
    #[doc(hidden)]
    pub fn least_window_bytes(self, window_bytes: usize) -> Self {
        Self { window_bytes, ..self }
    }

    /// Caps the context's READs and WRITEs under way on each port, in units of 64 KiB, beyond those that a long
    /// rail holds on the wire. Channels that wait take turns. Default 15, so that they fit a switch's queue of 1 MiB with their headers.
    pub fn max_outstanding(self, max_outstanding: usize) -> Self {
        Self { max_outstanding, ..self }
    }

    /// Sets how to wait.
    pub fn polling(self, polling: Polling) -> Self {
        Self { polling, ..self }
    }

    /// Limits each call that waits, other than [`wait`](crate::Context::wait). Default none.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// Probes one quiet queue pair of each peer this often, with a zero-length WRITE. Default 2 s.
    pub fn keepalive(self, keepalive: Duration) -> Self {
        Self { keepalive, ..self }
    }

    /// Gives up on a peer whose process is silent for this long, as when it is stopped. At least 3 s, since heartbeats
    /// come each second. With none, the default, such a peer is reported and kept.
    ///
    /// It is also how long the peer's host may be unreachable, or a required transport down. With none that is 10 s.
    pub fn peer_timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { peer_timeout: timeout.into(), ..self }
    }

    /// Allows this long to replace a broken socket, unless another lane works. A peer on another host that is killed
    /// is reported only after it. Default 3 s.
    pub fn resume_timeout(self, resume_timeout: Duration) -> Self {
        Self { resume_timeout, ..self }
    }

    /// A channel that has been quiet for between this and twice this gives back its rings and
    /// buffers. Default 1 s.
    pub fn idle_after(self, idle_after: Duration) -> Self {
        Self { idle_after, ..self }
    }

    /// Limits how long a released or dropped channel goes on trying to deliver, from when its policy last let bytes
    /// go. With none, the default, it goes on for as long as the peer lives.
    pub fn linger(self, linger: impl Into<Option<Duration>>) -> Self {
        Self { linger: linger.into(), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        Error::check_range("window_bytes", self.window_bytes, 4 << 10..=256 << 20)?;
        Error::check_range("max_outstanding", self.max_outstanding, 1..=usize::MAX)?;
        check_time("keepalive", self.keepalive, Duration::from_secs(1)..=HOUR)?;
        check_time(
            "peer_timeout",
            self.peer_timeout.unwrap_or(OUTAGE),
            Duration::from_secs(3)..=HOUR,
        )?;
        check_time("resume_timeout", self.resume_timeout, Duration::ZERO..=HOUR)?;
        check_time("idle_after", self.idle_after, Duration::from_millis(1)..=HOUR)?;
        check_time("linger", self.linger.unwrap_or_default(), Duration::ZERO..=HOUR)
    }
}

fn check_time(name: &'static str, time: Duration, range: RangeInclusive<Duration>) -> Result<()> {
    if range.contains(&time) {
        return Ok(());
    }
    let allowed = format_args!("from {:?} to 1 hour", range.start());
    Err(Error::setting(name, format_args!("{time:?}"), allowed).into())
}
