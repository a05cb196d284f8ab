//! Sending on a channel's lanes, deciding when to acknowledge, and giving back what is idle.

use std::time::Duration;

use super::{Connection, Route};
use crate::draft::Draft;
use crate::hub::Hub;
use crate::lane::SocketLane;
use crate::memory::Chunk;
use crate::{Event, Result};
use slipring_proto::wire::RECORD_HEADER;
use slipring_proto::wire::frame::Frame;

/// On a network, this much is acknowledged at once. Less waits for a message to ride on.
const ACK_BYTES: u64 = 64 << 10;
/// How often a long message of the peer's is offered to a budget that is spent.
const RETRY_BUDGET: Duration = Duration::from_millis(20);

impl Connection {
    /// Notes that data has moved.
    #[inline]
    pub(super) fn touch(&mut self, hub: &mut Hub) {
        (self.marks.busy, self.marks.warm) = (true, true);
        self.plan_review(hub);
    }

    #[inline]
    pub(super) fn plan_review(&mut self, hub: &mut Hub) {
        if self.review_at.is_none() {
            let time = hub.now + hub.config.tuning.idle_after;
            self.review_at = Some(time);
            self.schedule(time, hub);
        }
    }

    #[inline]
    pub(super) fn ack_bytes(&self, hub: &Hub) -> u64 {
        let by_lane = match &self.shm {
            Some(lane) => lane.ack_bytes(),
            // On a socket, an acknowledgement costs about as much as a message of `ACK_BYTES`.
            None if self.paths.is_empty() => ACK_BYTES.max(self.inbox.told().window() / 4),
            None => ACK_BYTES,
        };
        by_lane.min(hub.config.tuning.window_bytes as u64 / 4)
    }

    /// Sends all that can go. The context calls this for every dirty channel.
    #[inline]
    pub(crate) fn service(&mut self, hub: &mut Hub) {
        self.marks.dirty = false;
        self.transmit_or_fail(hub);
        if self.delivery.is_flushing() {
            self.note_flushed(hub);
        }
        if self.life.closing {
            self.try_leave(hub);
        }
    }

    #[inline]
    pub(super) fn transmit_or_fail(&mut self, hub: &mut Hub) {
        self.inbox.tidy();
        if self.life.fate.is_none()
            && let Err(error) = self.transmit(hub)
        {
            self.fail(error, hub);
        }
    }

    #[inline]
    fn transmit(&mut self, hub: &mut Hub) -> Result<()> {
        self.seal(hub);
        self.pass_policy(self.outbox.sendable_end(), hub)?;
        if let Some(end) = self.outbox.too_long_end() {
            self.inbox.ask_for_room(end);
        }
        if self.outbox.acks().wanted.get() > self.inbox.landed() {
            self.make_room_for_peer(hub)?;
        }
        let passes = self.filter.is_none() || self.pass_filter(hub);
        let wanted = self.wanted_route();
        if wanted != self.route {
            self.steer(wanted, hub);
        }
        let sends =
            passes && self.life.announced && (wanted == self.route || self.outbox.is_replaying());
        let route = sends.then_some(self.route);
        let owed = self.inbox.owed_bytes();
        let due = owed >= self.ack_bytes(hub) || owed > 0 && self.marks.acks_due;
        let fast_acks = wanted != Route::Socket && self.has_fast_lane();

        if route == Some(Route::Fast)
            && let Some(len) = self.shm.as_mut().and_then(|lane| lane.carry(&mut self.outbox))
        {
            self.grow_ring(len, hub);
        }
        if let Some(lane) = &mut self.shm {
            if lane.has_unpublished() || due && fast_acks {
                lane.show(self.inbox.tell(hub.window_bytes()));
            }
            if let Some(sleeps) = lane.alert() {
                self.heat(hub);
                if sleeps {
                    self.ring_peer(hub);
                }
            }
            // The next message then finds its room ready.
            if sends && self.marks.hot {
                self.open_in_ring(RECORD_HEADER);
            }
            if self.outbox.has_ready() {
                self.watch_delivery(hub);
            }
        } else if !self.paths.is_empty() {
            self.transmit_rdma(sends, due && fast_acks, hub);
            if self.lanes().any(|lane| lane.waits_for_ring()) {
                self.watch_delivery(hub);
            }
        }
        let data = route == Some(Route::Socket) && self.outbox.has_ready();
        if data || due && !fast_acks || self.socket.as_ref().is_some_and(SocketLane::needs_room) {
            self.transmit_socket(data, data || due && !fast_acks, hub)?;
        }

        if !self.owes_anything() {
            self.marks.acks_due = false;
        } else if !self.marks.acks_due && !std::mem::replace(&mut self.marks.owing, true) {
            hub.owing.push(self.id);
        }
        Ok(())
    }

    /// Helps a peer whose stream is held up: by its ring, which our reader has not emptied, or by our limit.
    #[cold]
    fn make_room_for_peer(&mut self, hub: &mut Hub) -> Result<()> {
        if self.shm.is_some() || self.lanes().any(|lane| lane.lends_ring()) {
            self.inbox.evict(&mut hub.pool, &hub.budget)?;
        }
        let wanted = self.outbox.acks().wanted.get();
        if self.inbox.is_beyond_limit(wanted) {
            self.inbox.admit_long(
                wanted,
                hub.window_bytes(),
                !self.defers_long_messages,
                &hub.budget,
            );
        }
        if self.inbox.is_beyond_limit(wanted)
            && !self.defers_long_messages
            && self.inbox.unread_bytes() == 0
        {
            // Other contexts free memory, and say nothing.
            let time = *self.retry_budget_at.get_or_insert(hub.now + RETRY_BUDGET);
            self.schedule(time, hub);
        }
        Ok(())
    }

    /// Says whether messages that are longer than the window should stay with the peer for now.
    pub(crate) fn defer_long_messages(&mut self, defers: bool, hub: &mut Hub) {
        self.defers_long_messages = defers;
        self.mark_dirty(hub);
    }

    /// Takes the wanted route, once nothing can still be on its way along the old one.
    #[cold]
    fn steer(&mut self, wanted: Route, hub: &mut Hub) {
        let needs_socket = [self.route, wanted].contains(&Route::Socket);
        if self.outbox.is_drained()
            && (!needs_socket || self.socket.as_ref().is_some_and(|socket| socket.welcomed))
        {
            self.route = wanted;
            self.note_transport(hub);
            self.note_room(hub);
        }
    }

    #[inline]
    fn owes_anything(&self) -> bool {
        self.inbox.owed_bytes() > 0 || self.untold_bytes() > 0
    }

    fn transmit_socket(&mut self, data: bool, acks: bool, hub: &mut Hub) -> Result<()> {
        let Some(socket) = self.socket.as_mut().filter(|socket| socket.welcomed) else {
            return Ok(());
        };
        let (inbox, window) = (&mut self.inbox, hub.window_bytes());
        let acks = || (acks && inbox.owed_bytes() > 0).then(|| Frame::Acks(inbox.tell(window)));
        socket.transmit(acks, data.then_some(&mut self.outbox));
        hub.sockets_used |= data;
        if let Some(wanted) = socket.update_watch() {
            hub.watch_room(socket, self.kin.principal.unwrap_or(self.id), wanted)?;
        }
        Ok(())
    }

    /// Sends acknowledgements that found nothing to ride on.
    pub(crate) fn pay_acks(&mut self, hub: &mut Hub) {
        self.marks.owing = false;
        if self.owes_anything() {
            self.marks.acks_due = true;
            self.mark_dirty(hub);
        }
    }

    /// Offers the provider, or the throttle, what it last refused.
    pub(crate) fn retry(&mut self, hub: &mut Hub) {
        self.marks.backlogged = false;
        self.service(hub);
    }

    #[inline]
    pub(super) fn note_room(&mut self, hub: &mut Hub) {
        if self.marks.wants_room && self.life.announced && self.outbox.credit() > 0 {
            self.marks.wants_room = false;
            self.report(Event::Writable(self.id), hub);
        }
    }

    /// Has each queue pair probe its peer.
    pub(crate) fn probe(&mut self, hub: &mut Hub) {
        self.mark_dirty(hub);
        self.lanes_mut().for_each(|lane| lane.probe());
    }

    /// Looks for stuck work, and gives back what a quiet channel does not need.
    pub(super) fn review(&mut self, hub: &mut Hub) {
        let patience = hub.config.tuning.peer_timeout / 2;
        for index in 0..self.paths.len() {
            // A broker may hold work for as long as a limit needs.
            let lane = self.paths[index].lane.as_mut().filter(|_| !hub.config.options.has_broker());
            if let Some(Err(error)) = lane.map(|lane| lane.check_progress(hub.now, patience)) {
                self.lose_rdma(index, &error.to_string(), hub);
            }
        }
        let waits_on_socket = self.route == Route::Socket && self.outbox.unacknowledged_bytes() > 0;
        if waits_on_socket {
            self.check_socket(hub);
        }
        self.reassembler.iter_mut().for_each(|reassembler| reassembler.forget(self.inbox.landed()));
        self.inbox.review_window();
        if hub.config.carries_streams && !hub.budget.is_spent() {
            self.inbox.discount_overhead(hub.window_bytes());
        }
        self.shm.iter_mut().for_each(|lane| lane.forget_refusal());
        let mut again = std::mem::take(&mut self.marks.busy);
        if !again {
            self.seal(hub);
            (self.draft, self.chunk) = (Draft::default(), Chunk::default());
            self.inbox.shrink();
            self.outbox.shrink();
            self.socket.iter_mut().for_each(|socket| socket.shrink());
            self.lanes_mut().for_each(|lane| lane.shrink());
            self.scheduler.iter_mut().for_each(|scheduler| scheduler.shrink());
            self.reassembler.iter_mut().for_each(|reassembler| reassembler.shrink());
            let small = self.shm.as_mut().is_none_or(|lane| lane.shrink(self.outbox.acks()));
            again = !small || self.inbox.unread_bytes() > 0;
            self.mark_dirty(hub);
        }
        if again || waits_on_socket || self.lanes().any(|lane| lane.is_working()) {
            self.plan_review(hub);
        }
    }

    /// Moves the channel to TCP, or lets it go back.
    pub(crate) fn hold_on_tcp(&mut self, held: bool, hub: &mut Hub) -> Result<()> {
        self.check_alive()?;
        if held && !self.tcp_allowed {
            let why = "one end requires another transport, so the channel cannot move to TCP";
            return Err(slipring_fabric::Error::Unavailable(why.into()).into());
        }
        self.seal(hub);
        if std::mem::replace(&mut self.held[0], held) != held {
            self.note(if held { "held on TCP" } else { "no longer held on TCP" }.into(), hub);
        }
        self.say(Frame::Hold(held), hub);
        self.stir(hub);
        Ok(())
    }
}
