//! How other threads reach a context or a listener.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use slipring_fabric::lock;
use slipring_link::{AdmittedSocket, AnyProvider, Call, Options, QueueMaker};

use crate::error::{Error, Result};
use crate::event::Channel;
use crate::lane::{CallId, NewQueuePair, RailEnd, SocketWriter, Survey};
use crate::operator::{ContextRequest, Published};
use slipring_proto::wire::frame::{Introduction, PairId};

const MAX_BACKLOG: usize = 1024;
const MAX_ORDERS: usize = 16;

/// A request to reach a listener. The result goes to `mailbox`.
#[derive(Debug)]
pub(crate) struct Dial {
    pub(crate) address: String,
    pub(crate) options: Options,
    pub(crate) call: Call,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) channel: Channel,
}

/// A finished handshake, whose socket already carries heartbeats.
#[derive(Debug)]
pub(crate) struct NewSocket {
    pub(crate) admitted: AdmittedSocket,
    pub(crate) introduction: Introduction,
    pub(crate) writer: Arc<SocketWriter>,
    /// Its place in a listener's backlog.
    pub(crate) backlog_place: Option<Arc<()>>,
}

#[derive(Debug)]
pub(crate) enum Mail {
    Arrived(Box<NewSocket>),
    /// A plain TCP client, with its place in the backlog.
    Plain(TcpStream, SocketAddr, Arc<()>),
    Dialed(Channel, slipring_link::Result<Box<NewSocket>>),
    Control(ContextRequest),
    Surveyed(slipring_fabric::Result<Survey>),
    DeviceNames(Vec<String>),
    Opened(RailEnd, slipring_fabric::Result<(AnyProvider, QueueMaker)>),
    /// This queue pair has been made, or connected.
    Prepared {
        channel: Channel,
        is_companion: bool,
        id: PairId,
        result: slipring_fabric::Result<NewQueuePair>,
    },
    /// The same for a queue pair of the channel's remote memory, which chose the number.
    PreparedForMemory(Channel, u64, slipring_fabric::Result<NewQueuePair>),
    /// A worker has run this slow call of an adapter.
    CallEnded(CallId),
    /// From the context itself: what the channel waited for is there, or else why not.
    Callback(Channel, Option<RailEnd>, Option<Arc<str>>),
}

#[derive(Debug)]
pub(crate) struct Mailbox {
    /// Names its context to peers.
    pub(crate) id: u64,
    /// One more than the heartbeats since its context was last polled, or zero while that has no channels.
    pub(crate) unpolled_beats: AtomicU32,
    pub(crate) published: Mutex<Published>,
    /// Each socket holds a clone until it is accepted.
    backlog: Arc<()>,
    mail: Mutex<Vec<Mail>>,
    bell: Arc<OwnedFd>,
}

impl Mailbox {
    pub(crate) fn new(id: u64) -> Result<Arc<Self>> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = bell.map_err(|e| Error::os("create an event descriptor", e))?;
        Ok(Arc::new(Self {
            id,
            unpolled_beats: AtomicU32::new(0),
            published: Mutex::default(),
            backlog: Arc::default(),
            mail: Mutex::default(),
            bell: bell.into(),
        }))
    }

    /// How many more peers may wait to be accepted.
    pub(crate) fn backlog_room(&self) -> usize {
        MAX_BACKLOG.saturating_sub(Arc::strong_count(&self.backlog) - 1)
    }

    /// Posts a new client.
    pub(crate) fn post_client(&self, mut socket: Box<NewSocket>) {
        socket.backlog_place = Some(self.backlog.clone());
        self.post(Mail::Arrived(socket));
    }

    pub(crate) fn post_plain_client(&self, socket: TcpStream, peer: SocketAddr) {
        self.post(Mail::Plain(socket, peer, self.backlog.clone()));
    }

    pub(crate) fn post(&self, mail: Mail) {
        let mut waiting = lock(&self.mail);
        waiting.push(mail);
        // Whoever posted the first rings for all.
        let is_first = waiting.len() == 1;
        drop(waiting);
        if is_first {
            self.ring();
        }
    }

    /// Posts an order, in place of one that it makes needless. So a context that is never polled keeps few.
    pub(crate) fn replace(&self, mail: Mail) {
        let needless = |old: &Mail| match (old, &mail) {
            (Mail::Control(old), Mail::Control(new)) => new.supersedes(old),
            _ => false,
        };
        let mut waiting = lock(&self.mail);
        // Several askers can be waiting for a context that is polled.
        let is_order = |old: &Mail| matches!(old, Mail::Control(_));
        let orders = waiting.iter().filter(|old| is_order(old)).count();
        let oldest = waiting.iter().position(is_order).filter(|_| orders > 16 * MAX_ORDERS);
        if let Some(index) =
            waiting.iter().position(needless).filter(|_| orders > MAX_ORDERS).or(oldest)
        {
            waiting.remove(index);
        }
        drop(waiting);
        self.post(mail);
    }

    /// Whether its context has channels, or peers that wait to become such.
    pub(crate) fn has_work(&self) -> bool {
        self.has_channels() || Arc::strong_count(&self.backlog) > 1
    }

    pub(crate) fn has_channels(&self) -> bool {
        self.unpolled_beats.load(Relaxed) > 0
    }

    /// Notes that its context runs, and whether that has channels.
    pub(crate) fn note_life(&self, has_channels: bool) {
        self.unpolled_beats.store(has_channels.into(), Relaxed);
    }

    pub(crate) fn shared_fd(&self) -> Arc<OwnedFd> {
        self.bell.clone()
    }

    pub(crate) fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    pub(crate) fn collect(&self) -> Vec<Mail> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        std::mem::take(&mut lock(&self.mail))
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
