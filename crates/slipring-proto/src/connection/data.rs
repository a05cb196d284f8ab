//! Messages from the user into the outbox, from the inbox to the user, and what the lanes should carry next.

use std::time::Duration;

use super::Connection;
use super::delivery::{MIN_CHECK_INTERVAL, Progress, StallDetector};
use super::lanes::{LaneKind, Lanes, Route};
use super::output::{Action, Events};
use super::timers::Timer;
use crate::memory::{Block, Pool};
use crate::stream::Next;
use crate::wire::frame::Frame;
use crate::wire::{Acks, FRAGMENT_BYTES, Part, STRIPE_WINDOW, record_bytes};
use crate::{Error, Result};

/// The window while the memory budget is spent.
const LEAN_WINDOW_BYTES: usize = 64 << 10;
/// Bytes that are announced and then READ take two round trips, and their acknowledgement waits behind later READs. In
/// simulation a window of three BDPs fills 0.7 of a rail with them, and one of five fills all.
const BDPS_IN_WINDOW: usize = 5;
/// How far the window grows by itself on long rails. It is as much as stripes have numbers for.
const MAX_AUTOMATIC_WINDOW_BYTES: usize = STRIPE_WINDOW as usize * FRAGMENT_BYTES;
/// How often a long message of the peer's is offered to a budget that is spent.
const RETRY_BUDGET: Duration = Duration::from_millis(20);

/// What the lanes should carry now.
#[derive(Debug, Clone, Copy)]
pub struct Transmit {
    /// Where the outbox's ready bytes go, if they may go at all.
    pub data: Option<Route>,
    /// The kind of lane that must carry acknowledgements even if it has no data.
    pub acks: Option<LaneKind>,
}

/// Sending.
impl<B: Block> Connection<B> {
    /// The longest message that both ends allow.
    #[inline]
    pub fn max_message_bytes(&self) -> usize {
        self.sending.max_message_bytes
    }

    /// How far a peer may run ahead of our reading, and we ahead of its acknowledgements.
    #[inline]
    pub fn window_bytes(&self) -> usize {
        let window = self.full_window_bytes();
        if self.budget.is_spent() { window.min(LEAN_WINDOW_BYTES) } else { window }
    }

    /// The same while the budget is not spent.
    #[inline]
    pub fn full_window_bytes(&self) -> usize {
        let needed =
            if self.settings.window_follows_rails { BDPS_IN_WINDOW * self.bdp_bytes } else { 0 };
        self.settings.window_bytes.max(needed.min(MAX_AUTOMATIC_WINDOW_BYTES))
    }

    /// What its rails carry in the longest of their round trips.
    pub fn bdp_bytes(&self) -> usize {
        self.bdp_bytes
    }

    /// Learns a new value of [`bdp_bytes`](Self::bdp_bytes).
    pub fn set_bdp_bytes(&mut self, bytes: usize) {
        self.bdp_bytes = bytes;
    }

    /// Whether a message of `len` bytes may join the stream now. [`Events::WRITABLE`] follows an [`Error::WouldBlock`].
    #[inline]
    pub fn admit(&mut self, len: usize) -> Result<()> {
        self.lifecycle.check_alive()?;
        let outbox = &self.sending.outbox;
        if self.lifecycle.has_finished {
            return Err(Error::Finished);
        } else if len > self.max_message_bytes() {
            return Err(Error::TooLong { len, limit: self.max_message_bytes() });
        }
        let has_credit = outbox.credit() > 0
            && (outbox.has_credit_for(record_bytes(len)) || !self.expects_credit());
        if self.lifecycle.is_connected && has_credit { Ok(()) } else { Err(self.wait_for_acks()) }
    }

    /// Whether more credit will come by itself: the peer has yet to acknowledge, or has much of a window to read. If not,
    /// a message that needs more waits in the outbox, and the peer is asked for room.
    fn expects_credit(&self) -> bool {
        let outbox = &self.sending.outbox;
        let unread = outbox.end() - outbox.acks().released.get();
        // The peer acknowledges by its own window, which may be the larger.
        let window = outbox.acks().window().max(self.full_window_bytes() as u64);
        outbox.unacknowledged_bytes() > 0 || unread >= window / 2
    }

    /// Whether the outbox may keep one more message in our own memory. The peer's word on its window does not decide that.
    #[inline]
    pub fn admit_to_send_buffer(&mut self) -> Result<()> {
        let is_full = self.sending.outbox.unacknowledged_bytes() >= self.window_bytes() as u64;
        if is_full { Err(self.wait_for_acks()) } else { Ok(()) }
    }

    fn wait_for_acks(&mut self) -> Error {
        self.request_acks();
        self.wait_for_room()
    }

    /// Notes that a send has found no room, so that [`Events::WRITABLE`] follows. Returns [`Error::WouldBlock`].
    pub fn wait_for_room(&mut self) -> Error {
        self.sending.waits_for_room = true;
        if self.router.fast_lane() == Some(LaneKind::Shm) {
            self.watch_delivery();
        }
        Error::WouldBlock
    }

    /// Whether a send has found no room, and [`Events::WRITABLE`] has not followed yet.
    #[inline]
    pub fn waits_for_room(&self) -> bool {
        self.sending.waits_for_room
    }

    /// Asks the peer for prompt word of all that is in the outbox.
    pub(super) fn request_acks(&mut self) {
        let outbox = &self.sending.outbox;
        if outbox.unacknowledged_bytes() > 0 && self.receiving.acks.request(outbox.end()) {
            self.send_frame(Frame::AckUntil(outbox.end()));
        }
    }

    /// Adds `len` bytes of whole records, which hold so many `messages`, to the outbox.
    #[inline]
    pub fn push(&mut self, block: &B, offset: usize, len: usize, messages: u64) {
        self.sending.outbox.push(block, offset, len, messages);
        self.note_traffic();
        self.request_transmit();
    }

    /// Counts records that were written straight into shared memory.
    #[inline]
    pub fn push_sent(&mut self, len: usize, messages: u64) {
        self.sending.outbox.push_sent(len, messages);
        self.note_traffic();
        self.request_transmit();
    }

    /// Lets the stream go `bytes` further, as the policy has allowed.
    #[inline]
    pub fn allow(&mut self, bytes: u64) {
        self.sending.outbox.allowed += bytes;
        // Time spent waiting for the policy does not count against a released connection.
        if self.lifecycle.is_released
            && bytes > 0
            && let Some(linger) = self.settings.linger
        {
            self.timers.restart(Timer::Deadline, linger);
        }
    }

    /// Takes the peer's word on our stream, from any lane.
    #[inline]
    pub fn handle_acks(&mut self, acks: Acks) -> Result<()> {
        if self.sending.outbox.acknowledge(acks)? && self.sending.reports_acks {
            self.output.events |= Events::ACKNOWLEDGED;
        }
        self.note_room();
        if self.peer_wants_room() || self.sending.waits_until_safe {
            self.request_transmit();
        }
        Ok(())
    }

    /// Tells a user who waits for room that there may be some.
    #[inline]
    pub fn note_room(&mut self) {
        if self.sending.waits_for_room
            && self.lifecycle.is_connected
            && self.sending.outbox.credit() > 0
        {
            self.sending.waits_for_room = false;
            self.output.events |= Events::WRITABLE;
        }
    }

    /// Turns [`Events::ACKNOWLEDGED`] on or off.
    pub fn report_acks(&mut self, wanted: bool) {
        self.sending.reports_acks = wanted;
    }

    /// The bytes that it has sent again after losing a route.
    pub fn resent_bytes(&self) -> u64 {
        self.sending.resent_bytes
    }

    /// Goes back to the first byte that the peer may lack.
    pub(super) fn rewind(&mut self) {
        let sending = &mut self.sending;
        sending.resent_bytes +=
            sending.outbox.unacknowledged_bytes() - sending.outbox.unsent_bytes();
        sending.outbox.rewind();
        sending.safe_end = 0;
    }

    #[inline]
    fn note_traffic(&mut self) {
        self.was_busy = true;
        self.plan_review();
    }

    /// Has a review come within [`Settings::idle_after`](super::Settings::idle_after).
    #[inline]
    pub fn plan_review(&mut self) {
        self.timers.start(Timer::Review, self.settings.idle_after);
    }
}

/// Receiving.
impl<B: Block> Connection<B> {
    /// Acts on what a lane has put in the inbox.
    #[inline]
    pub fn handle_arrivals(&mut self) {
        let landed = self.receiving.inbox.landed();
        if std::mem::replace(&mut self.receiving.noted, landed) < landed {
            self.receiving.inbox.grow_window(self.full_window_bytes(), &self.budget);
            self.note_traffic();
            self.note_readable();
        }
    }

    /// Tells the user if there is something to read. It is the part of [`handle_arrivals`](Self::handle_arrivals) that
    /// cannot wait until an answer has left.
    #[inline]
    pub fn note_readable(&mut self) {
        let inbox = &mut self.receiving.inbox;
        if self.lifecycle.is_closing {
            inbox.discard();
        } else if self.lifecycle.is_connected {
            inbox.tidy();
            if inbox.peek() != Next::Nothing {
                self.output.events |= Events::READABLE;
            }
        }
    }

    /// The length of the next message, or `None` at the end of the stream.
    #[inline(always)]
    pub fn next_message(&mut self) -> Result<Option<usize>> {
        match self.ready_message() {
            Some(len) => Ok(Some(len)),
            None => self.find_message(),
        }
    }

    /// The length of the next message, if that is quickly found.
    #[inline(always)]
    pub fn ready_message(&self) -> Option<usize> {
        match self.receiving.inbox.peek() {
            Next::Message(len) if self.lifecycle.is_open() => Some(len),
            _ => None,
        }
    }

    /// Whether [`next_message`](Self::next_message) is sure to give [`Error::WouldBlock`].
    #[inline(always)]
    pub fn is_waiting_for_data(&self) -> bool {
        self.receiving.inbox.unread_bytes() == 0
            && !self.lifecycle.has_ended()
            && !self.lifecycle.is_closing
    }

    #[inline]
    fn find_message(&mut self) -> Result<Option<usize>> {
        if self.lifecycle.is_closing {
            return Err(Error::Finished);
        }
        // A message can overtake the welcome. Whoever has read one must find the connection ready for use.
        if self.receiving.inbox.unread_bytes() > 0 && !self.lifecycle.is_connecting() {
            self.receiving.inbox.tidy();
            match self.receiving.inbox.peek() {
                Next::Message(len) => return Ok(Some(len)),
                Next::End => {
                    self.lifecycle.peer_has_finished = true;
                    return Ok(None);
                }
                Next::Garbage => self.fail(Error::Protocol("a message overruns its segment")),
                Next::Nothing => {}
            }
        }
        self.lifecycle.check_alive()?;
        Err(Error::WouldBlock)
    }

    /// Counts the message that [`next_message`](Self::next_message) found as read, and gives its block and offset.
    #[inline(always)]
    pub fn take_message(&mut self, len: usize) -> (&B, usize) {
        if self.receiving.inbox.is_last(len) {
            self.output.wants_transmit = true;
        }
        self.receiving.inbox.take(len)
    }

    /// Gives a data frame's message straight to a reader with room for `most` bytes, if it [can](crate::stream::Inbox::read_directly). If not,
    /// [handle](Self::handle_frame) the frame.
    #[inline]
    pub fn read_directly<'a>(
        &mut self,
        part: Part,
        bytes: &'a [u8],
        most: usize,
    ) -> Option<&'a [u8]> {
        let is_reading =
            self.socket.is_open() && !self.lifecycle.has_ended() && !self.lifecycle.is_closing;
        self.receiving.inbox.read_directly(part, bytes, if is_reading { most } else { 0 })
    }

    /// Says whether messages that are longer than the window should stay with the peer for now.
    pub fn defer_long_messages(&mut self, defers: bool) {
        self.receiving.defers_long_messages = defers;
        self.request_transmit();
    }

    /// Whether long messages stay with the peer.
    #[inline]
    pub fn defers_long_messages(&self) -> bool {
        self.receiving.defers_long_messages
    }

    /// What a lane should tell the peer now.
    #[inline]
    pub fn take_acks(&mut self) -> Acks {
        let window = self.window_bytes();
        self.receiving.inbox.take_acks(window)
    }

    /// Whether the peer's stream is held up by us, and it has asked for help.
    #[inline]
    pub fn peer_wants_room(&self) -> bool {
        self.sending.outbox.acks().wanted.get() > self.receiving.inbox.landed()
    }

    /// Copies what is unread out of the peer's ring, which gives the peer room for the rest of its window.
    pub fn empty_peers_ring(&mut self, pool: &mut impl Pool<B>) -> Result<()> {
        self.receiving.inbox.evict(pool, &self.budget)
    }

    /// Raises the limit for a message of the peer's that the window is too small for, if there is memory for it.
    #[cold]
    fn raise_limit(&mut self) {
        let (wanted, window) = (self.sending.outbox.acks().wanted.get(), self.window_bytes());
        let (inbox, is_reading) = (&mut self.receiving.inbox, !self.receiving.defers_long_messages);
        if inbox.is_beyond_limit(wanted) {
            inbox.admit_long(wanted, window, is_reading, &self.budget);
        }
        if inbox.is_beyond_limit(wanted) && is_reading && inbox.unread_bytes() == 0 {
            // Other connections free memory, and say nothing.
            self.timers.start(Timer::Budget, RETRY_BUDGET);
        }
        self.receiving.acks.is_due = true;
    }
}

/// Transmitting.
impl<B: Block> Connection<B> {
    /// Whether it has nothing to send or to acknowledge, and stays on its fast lane.
    #[inline]
    pub fn has_nothing_to_send(&self) -> bool {
        let has_nothing =
            self.sending.outbox.unsent_bytes() == 0 && self.receiving.inbox.owed_bytes() == 0;
        has_nothing
            && !self.lifecycle.is_closing
            && !self.sending.waits_for_flush
            && !self.sending.waits_until_safe
            && self.router.stays_on(Route::Fast)
    }

    /// Says what the lanes should carry. `ack_bytes` may be owed before they must be acknowledged at once. Call
    /// [`finish_transmit`](Self::finish_transmit) when they have taken what they can.
    #[inline]
    pub fn plan_transmit(&mut self, ack_bytes: u64) -> Transmit {
        self.receiving.inbox.tidy();
        if let Some(end) = self.sending.outbox.too_long_end() {
            self.receiving.inbox.ask_for_room(end);
        }
        if self.peer_wants_room() {
            self.raise_limit();
        }
        let wanted = self.router.wanted_route();
        if wanted != self.router.route() {
            self.change_route(wanted);
        }
        let route = self.router.route();
        let sends =
            self.lifecycle.is_connected && (route == wanted || self.sending.outbox.is_replaying());
        let owed = self.receiving.inbox.owed_bytes();
        let acks_are_due = owed >= ack_bytes || owed > 0 && self.receiving.acks.is_due;
        let ack_lane =
            self.router.fast_lane().filter(|_| wanted != Route::Socket).unwrap_or(LaneKind::Socket);
        Transmit { data: sends.then_some(route), acks: acks_are_due.then_some(ack_lane) }
    }

    /// Takes the wanted route, once nothing can still be on its way along the old one.
    #[cold]
    fn change_route(&mut self, wanted: Route) {
        let needs_socket = [self.router.route(), wanted].contains(&Route::Socket);
        if !self.sending.outbox.is_drained() {
            self.request_acks();
        } else if !needs_socket || self.socket.is_open() {
            self.router.take_wanted_route();
            self.note_move();
            self.note_room();
        }
    }

    /// Tells the user if the kind of lane has changed.
    pub(super) fn note_move(&mut self) {
        if self.lifecycle.is_connected && !self.lifecycle.has_ended() && self.router.take_move() {
            self.output.events |= Events::MOVED;
            self.output.push(Action::Moved);
        }
    }

    /// Ends a transmit. `lanes_owe` says whether a lane has acknowledgements of its own to send. Returns whether the caller
    /// should call [`stop_delaying_acks`](Self::stop_delaying_acks) within microseconds.
    #[inline]
    pub fn finish_transmit(&mut self, lanes_owe: bool, lanes: &impl Lanes) -> bool {
        self.output.wants_transmit = false;
        if self.sending.waits_for_flush && self.is_flushed(lanes).unwrap_or(true) {
            self.sending.waits_for_flush = false;
            self.output.events |= Events::WRITABLE;
        }
        if self.sending.waits_until_safe && self.is_safe() {
            self.sending.waits_until_safe = false;
            self.output.events |= Events::WRITABLE;
        }
        let is_behind_shm =
            self.sending.outbox.has_ready() && self.router.fast_lane() == Some(LaneKind::Shm);
        if is_behind_shm || lanes.queue_pair_waits_for_ring() {
            self.watch_delivery();
        }
        let (inbox, acks) = (&self.receiving.inbox, &mut self.receiving.acks);
        if inbox.owed_bytes() == 0 && !lanes_owe {
            acks.is_due = false;
            return false;
        }
        // A flush on verbs waits for acknowledgements, and asks for none.
        let is_awaited = acks.peer_is_waiting(inbox.told().landed.get())
            || self.router.fast_lane() == Some(LaneKind::Verbs);
        is_awaited && !acks.is_due
    }

    /// Has the acknowledgements that found nothing to ride on go alone.
    pub fn stop_delaying_acks(&mut self) {
        self.receiving.acks.is_due = true;
        self.request_transmit();
    }

    /// Whether acknowledgements have waited long enough.
    #[inline]
    pub fn acks_are_due(&self) -> bool {
        self.receiving.acks.is_due
    }

    /// Whether the stream would outlive this process.
    #[inline]
    pub(super) fn is_safe(&self) -> bool {
        let outbox = &self.sending.outbox;
        let is_with_peer = self.router.is_on_shm() || self.sending.safe_end == outbox.end();
        outbox.unacknowledged_bytes() == 0 || outbox.unsent_bytes() == 0 && is_with_peer
    }

    /// How far the stream has come. If some of it will never arrive, it gives the cause.
    #[inline]
    pub fn progress(&self, lanes: &impl Lanes) -> Result<Progress> {
        if self.sending.outbox.unacknowledged_bytes() > 0 {
            self.lifecycle.check_alive()?;
        }
        Ok(if self.is_safe() {
            Progress::Safe
        } else if self.sending.outbox.unsent_bytes() > 0 || lanes.is_congested(self.router.route())
        {
            Progress::Unsent
        } else {
            Progress::Sent
        })
    }

    pub(super) fn is_flushed(&self, lanes: &impl Lanes) -> Result<bool> {
        Ok(match (self.progress(lanes)?, self.router.route()) {
            (Progress::Safe, _) => true,
            (Progress::Unsent, _) => false,
            (Progress::Sent, Route::Socket) => {
                lanes.tcp_state().is_some_and(|state| !state.has_unsent)
            }
            (Progress::Sent, _) => {
                self.router.fast_lane().is_some() && lanes.queue_pairs_have_delivered()
            }
        })
    }

    /// Fails with [`Error::WouldBlock`] until the stream would survive `kill -9`. [`Events::WRITABLE`] then follows.
    #[inline]
    pub fn check_flushed(&mut self, lanes: &impl Lanes) -> Result<()> {
        self.sending.waits_for_flush = !self.is_flushed(lanes)?;
        if self.sending.waits_for_flush {
            // No event says that a kernel has sent its bytes, so the peer's word comes soonest.
            if self.router.route() == Route::Socket {
                self.request_acks();
            }
            self.watch_delivery();
            return Err(Error::WouldBlock);
        }
        Ok(())
    }

    /// Fails with [`Error::WouldBlock`] until the stream would outlive this process. [`Events::WRITABLE`] then follows.
    pub fn check_safe(&mut self, lanes: &impl Lanes) -> Result<()> {
        self.sending.waits_until_safe = self.progress(lanes)? != Progress::Safe;
        if self.sending.waits_until_safe { Err(Error::WouldBlock) } else { Ok(()) }
    }

    /// Starts to look by the clock whether the stream moves.
    #[inline]
    pub(super) fn watch_delivery(&mut self) {
        if !self.timers.is_running(Timer::Delivery) && !self.lifecycle.has_ended() {
            self.sending.stall = StallDetector::start(self.sending.outbox.acks());
            self.timers.restart(Timer::Delivery, MIN_CHECK_INTERVAL);
        }
    }
}
