//! Giving the lanes what the protocol wants sent.

use slipring_proto::connection::{LaneKind, Route, Transmit};
use slipring_proto::wire::frame::Frame;

use super::Connection;
use super::filter::{Filter, Verdict};
use super::paths::{Outgoing, Scope};
use crate::error::{Error, Result};
use crate::lane::{FRAME_MESSAGE_BYTES, SocketLane};
use crate::resources::Resources;

/// On a network, this much is acknowledged at once. Less waits for a message to ride on.
const ACK_BYTES: u64 = 64 << 10;
/// More than an honest peer can make us queue, by reading nothing and asking for answers.
const MAX_UNSENT_BYTES: usize = 4 * FRAME_MESSAGE_BYTES;

impl Connection {
    /// Whether it can [`transmit`](Self::transmit) with none of its context's resources.
    #[inline]
    pub(crate) fn transmits_alone(&self) -> bool {
        // Control frames that wait must go ahead of data.
        self.lanes.paths.is_none() && self.filter.is_none() && !self.protocol.has_actions()
    }

    /// How much may be owed to the peer before it is acknowledged at once.
    #[inline]
    fn ack_bytes(&self) -> u64 {
        let by_lane = match (&self.lanes.ring, &self.lanes.paths) {
            (Some(ring), _) => ring.lane.ack_bytes(),
            (None, Some(paths)) if !paths.is_empty() => ACK_BYTES,
            // On a socket, an acknowledgement costs about as much as a message of `ACK_BYTES`.
            _ => ACK_BYTES.max(self.protocol.inbox().told().window() / 4),
        };
        by_lane.min(self.protocol.full_window_bytes() as u64 / 4)
    }

    /// Whether so much has been read that the peer may be waiting to hear of it.
    #[inline]
    pub(crate) fn owes_credit(&self) -> bool {
        self.protocol.inbox().owed_bytes() >= self.ack_bytes() || self.protocol.peer_wants_room()
    }

    /// Sends all that can go. It needs `resources` unless it [transmits alone](Self::transmits_alone). Returns whether
    /// acknowledgements are left that should wait only a moment for a message to ride on.
    #[inline]
    pub(crate) fn transmit(&mut self, resources: Option<&mut Resources>) -> bool {
        if !self.protocol.lifecycle().has_ended()
            && let Err(error) = self.send_on_lanes(resources)
        {
            self.fail(error);
        }
        let lanes_owe = self.lanes.paths.as_ref().is_some_and(|paths| paths.owe_acks());
        self.has_pending_work |= self.policy.poll_timeout().is_some();
        self.protocol.finish_transmit(lanes_owe, &self.lanes.status())
    }

    #[inline]
    fn send_on_lanes(&mut self, mut resources: Option<&mut Resources>) -> Result<()> {
        self.seal();
        self.policy.pass(
            self.protocol.outbox().sendable_end(),
            &mut self.protocol,
            self.lanes.virtual_time(),
        )?;
        if self.protocol.peer_wants_room()
            && self.lanes.peer_writes_to_ring()
            && !self.message_is_lent
        {
            self.protocol.empty_peers_ring(&mut self.cache)?;
        }
        let passes = match &mut resources {
            Some(resources) if self.filter.is_some() => self.pass_filter(resources),
            _ => true,
        };
        let ack_bytes = self.ack_bytes();
        let mut plan = self.protocol.plan_transmit(ack_bytes);
        plan.data = plan.data.filter(|_| passes);

        if self.lanes.ring.is_some() {
            self.send_on_ring(plan);
        } else if let (Some(paths), Some(resources)) = (&mut self.lanes.paths, &mut resources) {
            let Self { protocol, identity, history, policy, .. } = self;
            let outgoing = Outgoing { plan, ack_bytes, checkpoint: &mut policy.checkpoint };
            paths.transmit(outgoing, &mut Scope { protocol, identity, history, resources });
        }
        let has_data = plan.data == Some(Route::Socket) && self.protocol.outbox().has_ready();
        let has_acks = has_data || plan.acks == Some(LaneKind::Socket);
        if has_acks || self.lanes.socket.as_ref().is_some_and(SocketLane::has_work) {
            self.send_on_socket(has_data, has_acks);
        }
        if let Some(resources) = resources {
            resources.queues.sockets_used |= has_data;
        }
        Ok(())
    }

    #[inline]
    fn send_on_ring(&mut self, plan: Transmit) {
        let has_backlog = self.protocol.outbox().unsent_bytes() > 0;
        if has_backlog && plan.data == Some(Route::Fast) && !self.writer.is_lent() {
            self.move_backlog_to_ring();
        }
        let Some(ring) = &mut self.lanes.ring else { return };
        if ring.lane.has_unpublished() || plan.acks == Some(LaneKind::Shm) {
            ring.lane.publish(self.protocol.take_acks());
        }
        if ring.lane.take_published() {
            if ring.lane.take_wake_request() {
                ring.wake_peer(&mut self.protocol);
            }
            ring.note_activity();
            self.has_pending_work |= self.lanes.disarms_on_send && ring.wake();
        }
        if plan.data.is_some() && ring.is_awake() {
            self.prepare_draft();
        }
    }

    fn move_backlog_to_ring(&mut self) {
        let Some(ring) = &mut self.lanes.ring else { return };
        if let Some(len) = ring.lane.copy_backlog(self.protocol.streams_mut().0) {
            self.grow_ring(len);
        } else if self.protocol.outbox().unsent_bytes() == 0 {
            // A writer may have waited for its turn, and not for the peer.
            self.protocol.note_room();
        }
    }

    fn send_on_socket(&mut self, has_data: bool, has_acks: bool) {
        let Some(socket) = self.lanes.socket.as_mut().filter(|_| self.protocol.socket_is_open())
        else {
            return;
        };
        let window = self.protocol.window_bytes();
        let (outbox, inbox) = self.protocol.streams_mut();
        let acks =
            || (has_acks && inbox.owed_bytes() > 0).then(|| Frame::Acks(inbox.take_acks(window)));
        socket.transmit(acks, has_data.then_some(outbox));
        self.has_pending_work |= socket.watch_is_outdated();
    }

    /// Writes control frames to the socket, if there is one.
    pub(super) fn send_frames(&mut self, frames: &[u8], resources: &mut Resources) {
        let Some(socket) = &mut self.lanes.socket else { return };
        resources.queues.sockets_used = true;
        // The transmit that is due can take them in the same write as its data.
        let may_wait = self.protocol.wants_transmit()
            && self.protocol.socket_is_open()
            && !self.protocol.lifecycle().has_ended();
        if (if may_wait { socket.queue(frames) } else { socket.send(frames) }) > MAX_UNSENT_BYTES {
            self.protocol.end(Error::Protocol("it asks for answers and does not read them").into());
        }
    }

    /// Takes those of the filter's rules that select it. Returns whether there are any.
    pub(crate) fn take_filter_rules(&mut self, resources: &Resources) -> bool {
        let mut rules = resources.filter_rules.clone();
        rules.retain(|(rule, end)| {
            *end > resources.now
                && rule.selector.selects(self.identity.serial, self.identity.peer_addr)
        });
        if self.protocol.lifecycle().has_ended() {
            return false;
        } else if self.filter.as_ref().map_or(&[][..], |filter| filter.rules()) != rules {
            self.seal();
            let text = Vec::from_iter(rules.iter().map(|(rule, _)| rule.to_string())).join("; ");
            self.note(if rules.is_empty() {
                "the filter is off".into()
            } else {
                format!("the filter is on: {text}")
            });
            self.filter = (!rules.is_empty()).then(|| Box::new(Filter::new(rules)));
            self.protocol.request_transmit();
        }
        self.filter.is_some()
    }

    /// Whether what is unsent may leave now.
    #[cold]
    fn pass_filter(&mut self, resources: &mut Resources) -> bool {
        let Some(filter) = &mut self.filter else { return true };
        let verdict =
            filter.judge(self.protocol.outbox(), resources.update_time(), &mut resources.random);
        self.has_pending_work = true;
        match verdict {
            Verdict::Pass | Verdict::Wait => {}
            Verdict::Delay => self.history.note_filtered(0),
            Verdict::Drop => self.history.note_filtered(self.protocol.outbox().unsent_bytes()),
            Verdict::BreakLane => {
                self.history.note_filtered(0);
                self.break_lane(resources);
            }
            Verdict::Off => {
                self.filter = None;
                self.note("the filter is off");
            }
        }
        matches!(verdict, Verdict::Pass | Verdict::BreakLane | Verdict::Off)
    }

    fn break_lane(&mut self, resources: &mut Resources) {
        let is_on_verbs = self.protocol.router().route() != Route::Socket;
        let broke_queue_pair = self.with_paths(resources, |paths, scope| {
            is_on_verbs && paths.lose_any("the filter broke it", scope)
        });
        let owns_open_socket = self.protocol.socket_is_open() && !self.protocol.role().is_companion;
        if broke_queue_pair != Some(true)
            && owns_open_socket
            && self.protocol.lifecycle().is_connected()
        {
            self.protocol.handle_socket_lost(false);
        }
    }
}
