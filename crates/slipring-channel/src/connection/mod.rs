//! One channel: its two streams, and the lanes that carry them.
//!
//! It always has a socket, or is replacing one. Beside that it may have *fast* lanes: one in shared memory,
//! or a queue pair on each of its *paths*. It takes data from every lane, but sends by one route. To change
//! routes by choice it waits until all is acknowledged. When it loses a lane, it sends again what is not.

mod attempt;
mod closing;
mod companion;
mod delivery;
mod filter;
mod flow;
mod history;
mod input;
mod liveness;
mod messages;
mod paths;
mod policing;
mod resume;
mod shared_memory;
mod standby;
mod striping;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use companion::Kin;
use delivery::Delivery;
use filter::Filter;
use history::History;
use paths::{Path, Upgrade};
use resume::Resume;
use slipring_fabric::Checkpoint;
use standby::Tie;

use crate::control::{Selector, meters};
use crate::draft::Draft;
use crate::hub::Hub;
use crate::lane::{ShmLane, SocketLane};
use crate::memory::Chunk;
use crate::memory::{Inbox, Outbox, Reassembler, Scheduler};
use crate::peer::PeerId;
use crate::{Channel, Error, Event, Lane, Result, Status, Transport};

/// How a channel sends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Route {
    Socket,
    /// On shared memory, or on the first path.
    Fast,
    /// On all paths, once any other than the first has been proven.
    Striped,
}

/// The lists of the hub that a channel is on, and what it waits to be told.
#[derive(Debug, Default)]
struct Marks {
    dirty: bool,
    hot: bool,
    owing: bool,
    backlogged: bool,
    sorting: bool,
    /// Its acknowledgements have waited long enough.
    acks_due: bool,
    wants_room: bool,
    /// It has carried data since its last review, and since the last sweep of the hot list.
    busy: bool,
    warm: bool,
    /// Its events that wait to be taken.
    events: u8,
}

/// How far a channel's life has come.
#[derive(Debug, Default)]
struct Life {
    /// The user has been told that it works.
    announced: bool,
    /// Its deadline for connecting holds until then.
    hurried: bool,
    /// The end of our stream is in the outbox.
    finished: bool,
    /// The user has read the end of the peer's stream.
    peer_finished: bool,
    /// The user will read no more.
    closing: bool,
    /// The user's handle is gone.
    released: bool,
    /// We have said goodbye, and keep the lanes until the peer answers.
    leaving: bool,
    /// The first cause of its end.
    fate: Option<Error>,
    /// For dialing, lingering or leaving.
    deadline: Option<Instant>,
}

#[derive(Debug)]
pub(crate) struct Connection {
    id: Channel,
    /// Names it to operators. A companion has that of its principal.
    serial: u64,
    pub(crate) draft: Draft,
    /// The draft is in the shared ring.
    draft_in_ring: bool,
    chunk: Chunk,
    outbox: Outbox,
    inbox: Inbox,
    /// How far the inbox had landed when that was last acted on.
    noted: u64,
    max_message_bytes: usize,
    pub(crate) reports_acks: bool,
    /// Messages that are longer than the window stay with the peer, since nobody reads yet.
    defers_long_messages: bool,
    /// When such a message is next offered to the budget.
    retry_budget_at: Option<Instant>,
    delivery: Delivery,

    socket: Option<SocketLane>,
    shm: Option<ShmLane>,
    paths: Vec<Path>,
    /// Present once we, and the peer, send stripes.
    scheduler: Option<Box<Scheduler>>,
    reassembler: Option<Box<Reassembler>>,
    /// Absent if there will never be a queue pair.
    upgrade: Option<Box<Upgrade>>,
    route: Route,
    tcp_allowed: bool,
    /// Whether we, and the peer, want it on TCP.
    held: [bool; 2],
    /// It has left shared memory until a paused peer runs again.
    held_for_paused_peer: bool,
    /// The transport as the user last heard of it.
    shown: Option<Transport>,
    moves: u64,
    filter: Option<Box<Filter>>,
    /// A companion has no policy. What it carries for remote memory has met its link's.
    checkpoint: Checkpoint,
    /// When to ask the policy again.
    held_until: Option<Instant>,
    history: History,

    peer: PeerId,
    tie: Tie,
    kin: Kin,
    resume: Option<Resume>,
    life: Life,
    marks: Marks,
    review_at: Option<Instant>,
    /// Its entry among the hub's timers.
    timer: Option<Instant>,
}

impl Connection {
    pub(crate) fn new(id: Channel, max_message_bytes: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        Self {
            id,
            serial: SERIAL.fetch_add(1, Relaxed),
            draft: Draft::default(),
            draft_in_ring: false,
            chunk: Chunk::default(),
            outbox: Outbox::default(),
            inbox: Inbox::new(max_message_bytes),
            noted: 0,
            max_message_bytes,
            reports_acks: false,
            defers_long_messages: false,
            retry_budget_at: None,
            delivery: Delivery::default(),
            socket: None,
            shm: None,
            paths: Vec::new(),
            scheduler: None,
            reassembler: None,
            upgrade: None,
            route: Route::Socket,
            tcp_allowed: true,
            held: [false; 2],
            held_for_paused_peer: false,
            shown: None,
            moves: 0,
            filter: None,
            checkpoint: Checkpoint::default(),
            held_until: None,
            history: History::default(),
            peer: PeerId::default(),
            tie: Tie::default(),
            kin: Kin::default(),
            resume: None,
            life: Life::default(),
            marks: Marks::default(),
            review_at: None,
            timer: None,
        }
    }

    /// Whether the user may name it.
    #[inline]
    pub(crate) fn is_released(&self) -> bool {
        self.life.released
    }

    /// Its name for operators, if it is a living principal that `selector` selects.
    pub(crate) fn serial_if(&self, selector: Selector) -> Option<u64> {
        let living = self.life.fate.is_none() && !self.is_companion();
        (living && selector.selects(self.serial, self.tie.peer_addr)).then_some(self.serial)
    }

    /// Whether nothing is left of it.
    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        self.life.released && self.life.fate.is_some() && !self.life.leaving
    }

    /// Gives the first cause of its end, if it has ended.
    #[inline]
    pub(crate) fn check_alive(&self) -> Result<()> {
        self.life.fate.as_ref().map_or(Ok(()), |fate| Err(fate.clone()))
    }

    #[inline]
    fn has_reported(&self, event: Event) -> bool {
        self.marks.events & event.parts().1 != 0
    }

    #[inline]
    pub(crate) fn report(&mut self, event: Event, hub: &mut Hub) {
        if !self.has_reported(event) {
            self.marks.events |= event.parts().1;
            if self.is_companion() { self.stir(hub) } else { hub.events.push_back(event) }
        }
    }

    /// Notes that the user has taken `event`.
    #[inline]
    pub(crate) fn forget(&mut self, event: Event) {
        self.marks.events &= !event.parts().1;
    }

    #[inline]
    fn mark_dirty(&mut self, hub: &mut Hub) {
        if !std::mem::replace(&mut self.marks.dirty, true) {
            hub.dirty.push(self.id);
        }
    }

    #[inline]
    fn has_fast_lane(&self) -> bool {
        self.shm.is_some() || self.upgrade.as_ref().is_some_and(|upgrade| upgrade.proven > 0)
    }

    #[inline]
    fn wanted_route(&self) -> Route {
        let is_held = self.held != [false; 2] || self.held_for_paused_peer;
        if !self.tcp_allowed || !is_held && self.has_fast_lane() {
            if self.scheduler.is_none() { Route::Fast } else { Route::Striped }
        } else {
            Route::Socket
        }
    }

    fn transport(&self, hub: &Hub) -> Option<Transport> {
        match (self.route, self.paths.iter().find_map(Path::proven)) {
            _ if !self.life.announced => None,
            (Route::Socket, _) => Some(Transport::Tcp),
            (_, Some(lane)) => Some(hub.rails.transport(lane.permit.rail)),
            (_, None) => self.shm.as_ref().map(|_| Transport::Shm),
        }
    }

    /// Tells the user if the transport has changed.
    fn note_transport(&mut self, hub: &mut Hub) {
        let transport = self.transport(hub);
        if self.life.fate.is_none() && std::mem::replace(&mut self.shown, transport) != transport {
            self.note_arrival("moved to", hub);
            self.moves += 1;
            self.report(Event::Moved(self.id), hub);
        }
    }

    /// Tells the user that the channel works.
    fn announce(&mut self, hub: &mut Hub) {
        if std::mem::replace(&mut self.life.announced, true) {
            return;
        }
        self.life.deadline.take_if(|_| self.life.hurried && !self.life.released);
        self.route = self.wanted_route();
        self.shown = self.transport(hub);
        self.note_arrival("connected on", hub);
        meters::CONNECTED.add((!self.is_companion()).into());
        self.take_rules(hub);
        if self.tie.awaited {
            self.report(Event::Connected(self.id), hub);
        } else {
            hub.accepted.push_back((self.id, self.tie.ticket.take()));
        }
        self.note_arrivals(hub);
        self.note_room(hub);
        self.mark_dirty(hub);
    }

    fn reason(&self) -> String {
        let cause = self.first_cause().filter(|_| self.life.fate.is_none());
        let verbs = cause.filter(|_| !self.has_fast_lane()).map(|cause| format!("verbs: {cause}"));
        let held = match self.held {
            [true, _] => Some("it is held on TCP".into()),
            [_, true] => Some("the peer holds it on TCP".into()),
            _ if self.held_for_paused_peer => {
                Some("shm: the peer does not run, and only its kernel takes data".into())
            }
            _ => None,
        };
        let reasons =
            [Some(self.tie.reason.clone()).filter(|reason| !reason.is_empty()), verbs, held];
        reasons.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }

    pub(crate) fn acknowledged(&self) -> u64 {
        self.outbox.counts().1
    }

    pub(crate) fn status(&self, hub: &Hub) -> Status {
        let (lane, route) = match (self.shown, self.paths.iter().find_map(Path::proven)) {
            (None, _) => (None, ""),
            (Some(Transport::Tcp), _) => (Some(Lane::Socket), "the handshake's socket"),
            (Some(Transport::Shm), _) => (Some(Lane::Ring), "sealed memfd"),
            (_, Some(lane)) => (
                Some(if self.lanes().any(|lane| lane.has_ring()) {
                    Lane::Ring
                } else {
                    Lane::SendReceive
                }),
                &*lane.route,
            ),
            (_, None) => (None, ""),
        };
        Status {
            transport: self.shown,
            lane,
            reason: self.reason(),
            route: route.into(),
            local_addr: self.tie.local_addr,
            peer_addr: self.tie.peer_addr,
            paths: self.path_statuses(hub),
            resent_bytes: self.resent_bytes(),
            moves: self.moves,
            sent: self.outbox.counts().0 + self.draft.messages(),
            acknowledged: self.acknowledged(),
            unacknowledged_bytes: self.outbox.unacknowledged_bytes(),
            unread_bytes: self.inbox.unread_bytes(),
            peer_silent_for: self.peer_silent_for(hub),
            error: self.life.fate.clone(),
        }
    }

    /// Asks for [`handle_time`](Self::handle_time) at `time`, or earlier.
    fn schedule(&mut self, time: Instant, hub: &mut Hub) {
        if self.timer.is_none_or(|set| time < set) {
            self.cancel_timer(hub);
            self.timer = Some(time);
            hub.timers.insert((time, self.id));
        }
    }

    fn cancel_timer(&mut self, hub: &mut Hub) {
        if let Some(time) = self.timer.take() {
            hub.timers.remove(&(time, self.id));
        }
    }

    fn set_deadline(&mut self, time: Instant, hub: &mut Hub) {
        self.life.deadline = Some(time);
        self.schedule(time, hub);
    }

    /// Does all that is due.
    pub(crate) fn handle_time(&mut self, hub: &mut Hub) {
        self.timer = None;
        if self.life.deadline.take_if(|time| *time <= hub.now).is_some() {
            self.expire(hub);
        }
        if self.life.fate.is_none() {
            self.handle_resume_time(hub);
            self.handle_upgrade_time(hub);
        }
        self.handle_delivery_time(hub);
        if self.review_at.take_if(|time| *time <= hub.now).is_some() && self.life.fate.is_none() {
            self.review(hub);
        }
        if self.kin.stir_at.take_if(|time| *time <= hub.now).is_some() {
            self.stir(hub);
        }
        let held_until = self.filter.as_ref().and_then(|filter| filter.held).map(|held| held.0);
        if self.held_until.take_if(|time| *time <= hub.now).is_some()
            || held_until.is_some_and(|time| time <= hub.now)
        {
            self.mark_dirty(hub);
        }
        if self.retry_budget_at.take_if(|time| *time <= hub.now).is_some() {
            self.mark_dirty(hub);
        }
        let due = [
            held_until.filter(|&time| time > hub.now),
            self.held_until,
            self.life.deadline,
            self.review_at,
            self.kin.stir_at,
            self.resume_due(),
            self.upgrade_due(),
            self.delivery.due(),
            self.retry_budget_at,
        ];
        if let Some(time) = due.into_iter().flatten().min() {
            self.schedule(time, hub);
        }
    }
}
