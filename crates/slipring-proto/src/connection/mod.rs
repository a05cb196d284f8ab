//! One end of a channel.
//!
//! A [`Connection`] decides, and its caller does the I/O. After each `handle_` method, and each call of the user's:
//!
//! 1. Do the [`Action`]s of [`poll_action`](Connection::poll_action), in order.
//! 2. If it [`wants_transmit`](Connection::wants_transmit), have the lanes carry what
//!    [`plan_transmit`](Connection::plan_transmit) says.
//! 3. Give the user its [`Events`].
//! 4. Call [`handle_timeout`](Connection::handle_timeout) at the time that [`poll_timeout`](Connection::poll_timeout) gives.
//!
//! Control frames go through the connection. Data does not: a lane takes it from the [`Outbox`] and puts it in the
//! [`Inbox`] itself, which is how a ring can be written and read in place.

mod acks;
mod closing;
mod data;
mod delivery;
mod lanes;
mod lifecycle;
mod output;
#[cfg(any(test, feature = "testing"))]
pub mod pair;
mod router;
mod session;
mod settings;
mod socket;
#[cfg(test)]
mod tests;
mod timeout;
mod timers;

use std::time::Duration;

use acks::AckPolicy;
pub use data::Transmit;
pub use delivery::Progress;
use delivery::StallDetector;
pub use lanes::{LaneKind, Lanes, Route, TcpState};
pub use lifecycle::Lifecycle;
use output::Output;
pub use output::{Action, Events};
pub use router::{Holds, Router};
pub use session::Terms;
pub use settings::Settings;
use socket::Socket;
use timers::TimerTable;

use crate::memory::{Block, Budget};
use crate::stream::{Inbox, Outbox};
use crate::wire::frame::{COMPANION, Frame};

/// How often a process shows its peers that it runs.
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// Which end a connection is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Role {
    /// This end dialed.
    pub is_client: bool,
    /// It is a channel's hidden second connection, for messages about remote memory. It borrows the socket of the first,
    /// where its frames bear a tag.
    pub is_companion: bool,
}

/// What goes out, and what the user waits for on that side.
#[derive(Debug)]
struct Sending<B> {
    outbox: Outbox<B>,
    /// The smaller of the two ends' limits.
    max_message_bytes: usize,
    waits_for_room: bool,
    waits_for_flush: bool,
    waits_until_safe: bool,
    reports_acks: bool,
    /// The stream is safe up to here, although the peer has not said so.
    safe_end: u64,
    stall: StallDetector,
    resent_bytes: u64,
}

/// What comes in, and what the peer is told of it.
#[derive(Debug)]
struct Receiving<B> {
    inbox: Inbox<B>,
    /// How far the inbox had landed when that was last acted on.
    noted: u64,
    acks: AckPolicy,
    /// Messages that are longer than the window stay with the peer, since nobody reads yet.
    defers_long_messages: bool,
}

/// The state machine of one end. See [the module](self) for the order of calls.
#[derive(Debug)]
pub struct Connection<B> {
    role: Role,
    settings: Settings,
    /// What its rails carry in the longest of their round trips.
    bdp_bytes: usize,
    budget: Budget,
    random: fastrand::Rng,
    sending: Sending<B>,
    receiving: Receiving<B>,
    lifecycle: Lifecycle,
    router: Router,
    socket: Socket,
    /// The caller tries for a queue pair first, and says when the connection works.
    awaits_verbs: bool,
    /// It has carried data since its last review.
    was_busy: bool,
    timers: TimerTable,
    output: Output,
}

impl<B: Block> Connection<B> {
    /// One that has no lane yet. `seed` is for the jitter of its retries.
    pub fn new(
        role: Role,
        settings: Settings,
        budget: Budget,
        max_message_bytes: usize,
        seed: u64,
    ) -> Self {
        Self {
            role,
            settings,
            bdp_bytes: 0,
            budget,
            random: fastrand::Rng::with_seed(seed),
            sending: Sending {
                outbox: Outbox::default(),
                max_message_bytes,
                waits_for_room: false,
                waits_for_flush: false,
                waits_until_safe: false,
                reports_acks: false,
                safe_end: 0,
                stall: StallDetector::default(),
                resent_bytes: 0,
            },
            receiving: Receiving {
                inbox: Inbox::new(max_message_bytes),
                noted: 0,
                acks: AckPolicy::new(),
                defers_long_messages: false,
            },
            lifecycle: Lifecycle::default(),
            router: Router::new(),
            socket: Socket::default(),
            awaits_verbs: false,
            was_busy: false,
            timers: TimerTable::default(),
            output: Output::default(),
        }
    }

    /// Which end it is.
    #[inline]
    pub fn role(&self) -> Role {
        self.role
    }

    /// Its settings.
    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Changes its settings. Timers that are running keep their times.
    pub fn set_settings(&mut self, settings: Settings) {
        self.settings = settings;
    }

    /// The budget that bounds what the peer can make it hold.
    #[inline]
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// How far its life has come.
    #[inline]
    pub fn lifecycle(&self) -> &Lifecycle {
        &self.lifecycle
    }

    /// Which lanes it may use, and which it does.
    #[inline]
    pub fn router(&self) -> &Router {
        &self.router
    }

    /// What it has been given to send.
    #[inline]
    pub fn outbox(&self) -> &Outbox<B> {
        &self.sending.outbox
    }

    /// What has arrived.
    #[inline]
    pub fn inbox(&self) -> &Inbox<B> {
        &self.receiving.inbox
    }

    /// Both, for a lane. After one has filled the inbox, call [`handle_arrivals`](Self::handle_arrivals).
    #[inline]
    pub fn streams_mut(&mut self) -> (&mut Outbox<B>, &mut Inbox<B>) {
        (&mut self.sending.outbox, &mut self.receiving.inbox)
    }

    /// The next thing for the caller to do.
    #[inline]
    pub fn poll_action(&mut self) -> Option<Action> {
        self.output.next_action()
    }

    /// Whether it has an action.
    #[inline]
    pub fn has_actions(&self) -> bool {
        self.output.has_actions()
    }

    /// Whether it has an action, or [`poll_timeout`](Self::poll_timeout) may give an earlier time than it last did.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.output.has_actions() || self.timers.has_changed()
    }

    /// Whether [`take_events`](Self::take_events) would give any.
    #[inline]
    pub fn has_events(&self) -> bool {
        !self.output.events.is_empty()
    }

    /// The news for the user since the last call.
    #[inline]
    pub fn take_events(&mut self) -> Events {
        std::mem::take(&mut self.output.events)
    }

    /// Whether something may be ready to go on a lane.
    #[inline]
    pub fn wants_transmit(&self) -> bool {
        self.output.wants_transmit
    }

    /// Notes that a lane may have room again, or something of its own to send.
    #[inline]
    pub fn request_transmit(&mut self) {
        self.output.wants_transmit = true;
    }

    /// Sends a control frame, if there is a socket. A new one is told again all that matters.
    pub fn send_frame(&mut self, frame: Frame<'_>) {
        if self.socket.is_open() {
            self.output.send(frame, self.frame_tag());
        }
        self.request_transmit();
    }

    /// What is added to the kind of its frames.
    #[inline]
    pub fn frame_tag(&self) -> u8 {
        if self.role.is_companion { COMPANION } else { 0 }
    }
}
