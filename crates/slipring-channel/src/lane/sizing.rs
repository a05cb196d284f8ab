//! How much a queue pair must keep under way to fill its rail.
//!
//! That is what the wire holds: the bandwidth-delay product (BDP), or the port's rate times the round trip. A queue pair's depths are fixed when it is made, so they
//! follow the rate alone. Rings, windows and the cap on outstanding work follow the round trip as it is measured.

use std::time::{Duration, Instant};

use slipring_fabric::Depths;
use slipring_proto::wire::FRAGMENT_BYTES;

/// The depths that every lane has. Each is one less than a power of two, which is what Soft-RoCE and mlx5 round up to.
pub(super) const LEAST_DEPTHS: Depths = Depths { send: 15, receive: 7 };
/// A lane's first ring, and its largest.
pub(super) const FIRST_RING_BYTES: usize = 512 << 10;
const MAX_RING_BYTES: usize = 8 << 20;
/// What is charged for an entry of a send queue, which has room for inline data and for binding a window.
pub(super) const SEND_ENTRY_BYTES: usize = 512;
/// A longer round trip is no deeper queue's concern: it is as likely to come from a process that slept.
const LONGEST_ROUND_TRIP: Duration = Duration::from_micros(256);
/// The READs that a queue pair of mlx5 can have under way. Other adapters allow more.
const READ_DEPTH: usize = 16;
/// A lane times each of its first doorbells, and later one in this many.
const SAMPLE_INTERVAL: u32 = 32;

/// Depths that fill a port of this rate for a round trip of at least 100 µs.
pub(super) fn depths_for(bytes_per_second: u64) -> Depths {
    let (send, receive) = match bytes_per_second / 125_000_000 {
        ..=25 => return LEAST_DEPTHS,
        26..=100 => (63, 15),
        101..=400 => (127, 31),
        _ => (255, 63),
    };
    Depths { send, receive }
}

/// The rate and the round trip of a rail.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct BandwidthDelay {
    pub(crate) bytes_per_second: u64,
    /// The shortest that has been seen, since a longer one has also waited in a queue. It is zero until there is one.
    pub(crate) round_trip: Duration,
}

impl BandwidthDelay {
    pub(super) fn note_round_trip(&mut self, time: Duration) {
        let time = time.clamp(Duration::from_nanos(1), LONGEST_ROUND_TRIP);
        if self.round_trip.is_zero() || time < self.round_trip {
            self.round_trip = time;
        }
    }

    /// What it carries in one round trip.
    #[inline]
    pub(crate) fn bytes(self) -> usize {
        (self.bytes_per_second / 1000 * u64::from(self.round_trip.subsec_nanos()) / 1_000_000)
            as usize
    }

    /// Whether it holds too much for a lane's first ring and its least credits.
    #[inline]
    pub(super) fn is_long(self) -> bool {
        self.bytes() > FIRST_RING_BYTES / 4
    }

    /// How much a lane sends behind one packet. The peer acknowledges nothing before that has come, so one packet for a whole window
    /// would leave the wire empty for a round trip.
    pub(super) fn burst_bytes(self) -> usize {
        if self.is_long() { self.bytes() / 8 } else { usize::MAX }
    }

    /// The ring that keeps it full while acknowledgements are on their way.
    pub(super) fn ring_bytes(self, is_striped: bool) -> usize {
        let bytes = self.bytes() * if is_striped { 6 } else { 2 };
        bytes.next_power_of_two().clamp(FIRST_RING_BYTES, MAX_RING_BYTES)
    }

    /// How many fragments each READ must take to keep it full, although some are short and acknowledgements wait behind them.
    pub(crate) fn read_fragments(self) -> usize {
        (3 * self.bytes()).div_ceil(READ_DEPTH * FRAGMENT_BYTES).max(1)
    }
}

/// Times one request of a lane now and then, from its posting to its completion.
#[derive(Debug, Default)]
pub(super) struct Stopwatch {
    doorbells: u32,
    /// The request's token, and when it was posted.
    running: Option<(u64, Instant)>,
}

impl Stopwatch {
    /// Is called before each doorbell, with the token of the first request that will complete.
    #[inline]
    pub(super) fn start(&mut self, token: u64, clock: impl FnOnce() -> Instant) {
        self.doorbells = self.doorbells.wrapping_add(1);
        if self.running.is_none()
            && (self.doorbells < SAMPLE_INTERVAL || self.doorbells.is_multiple_of(SAMPLE_INTERVAL))
        {
            self.running = Some((token, clock()));
        }
    }

    /// The time of its request, if that is among those up to `token`.
    #[inline]
    pub(super) fn stop(&mut self, token: u64, clock: impl FnOnce() -> Instant) -> Option<Duration> {
        self.running.take_if(|(timed, _)| *timed <= token).map(|(_, start)| clock() - start)
    }
}
