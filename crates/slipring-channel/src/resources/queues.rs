//! What waits for a context's poll loop, and for its user.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::Waker;
use std::time::Instant;

use crate::event::{Channel, Event};
use crate::host::Mail;
use crate::lane::{EventSource, RingWatch};

/// A ring in shared memory that the poll loop looks at, so that its peer need not ring the doorbell.
#[derive(Debug)]
pub(crate) struct PolledRing {
    pub(crate) channel: Channel,
    pub(crate) is_companion: bool,
    pub(crate) watch: RingWatch,
}

/// What becomes of a ring on that list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listing {
    /// It stays as it is.
    Stays,
    /// It stays awake, and must be read.
    HasNews,
    /// It has asked to be woken, and is not polled any more.
    Leaves,
}

/// A channel is on each of these lists at most once.
#[derive(Debug, Default)]
pub(crate) struct WorkQueues {
    /// News for the user.
    pub(crate) events: VecDeque<Event>,
    /// New channels of our listeners, each with its place in the backlog.
    pub(crate) accepted: VecDeque<(Channel, Option<Arc<()>>)>,
    /// The tasks of shared channels that are to be woken once no lock is held.
    pub(crate) woken: Vec<Waker>,
    /// What the epoll set has named and no turn has handled yet, each with whether its peer has hung up.
    pub(crate) ready: VecDeque<(EventSource, bool)>,
    /// What has been taken from the mailbox, and no turn has handled yet.
    pub(crate) mail: VecDeque<Mail>,
    /// Channels with something to send.
    pub(crate) transmit: Vec<Channel>,
    /// Those of them that are opening or closing, and did not fit a turn's budget.
    pub(crate) postponed: VecDeque<Channel>,
    /// A completion queue has not been emptied.
    pub(crate) completions_are_left: bool,
    pub(crate) polled_rings: Vec<PolledRing>,
    /// The place in that list at which the next poll begins.
    pub(crate) next_ring: usize,
    /// One of those may be awake, and so would wake nobody.
    pub(crate) rings_are_awake: bool,
    /// Channels whose sockets are with their readers.
    pub(crate) readers_sockets: Vec<Channel>,
    /// Channels whose acknowledgements wait a moment for a message to ride on.
    pub(crate) delayed_acks: Vec<Channel>,
    /// Channels with work that their adapter had no room for.
    pub(crate) backlogged: Vec<Channel>,
    /// Channels with stripes that have landed in this turn.
    pub(crate) reassembly: Vec<Channel>,
    pub(crate) timers: BTreeSet<(Instant, Channel)>,
    /// A socket has carried more than heartbeats since the clock was last read.
    pub(crate) sockets_used: bool,
    /// Someone will poll again before the context sleeps. A task reads this under its channel's lock.
    pub(crate) is_polling: Arc<AtomicBool>,
    /// How many shared channels need the adapters, or their remote memory, to be polled or armed.
    pub(crate) awaited_channels: usize,
    /// A shared channel has come to depend on a lane that nobody polls and that would wake nobody.
    pub(crate) needs_polling: bool,
}

impl WorkQueues {
    /// Whether a turn has left work to the next.
    #[inline]
    pub(crate) fn have_leftovers(&self) -> bool {
        self.have_input_left() || !self.mail.is_empty() || !self.postponed.is_empty()
    }

    /// Whether a turn has left some of what peers have sent.
    #[inline]
    pub(crate) fn have_input_left(&self) -> bool {
        !self.ready.is_empty() || self.completions_are_left
    }
}
