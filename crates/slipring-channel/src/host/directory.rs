//! A process's contexts, and the peers that it owes heartbeats.
//!
//! A context reads only its own sockets. So each of a peer's contexts gets heartbeats, however many
//! channels it has: one on its oldest socket, and one on the others in turn, in case that is dead.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use slipring_fabric::lock;
use slipring_link::AdmittedSocket;
use slipring_proto::wire::frame::Introduction;
use zerocopy::FromBytes;

use super::mailbox::{Dial, Mail, Mailbox, NewSocket};
use crate::lane::{SocketWriter, widen_receive_buffer};
use crate::operator::{Failures, Overrides};

/// A context with channels that goes unpolled for this many heartbeats is reported.
const STALL_BEATS: u32 = 10;

/// A peer's pairing and context.
type Reader = (u128, u64);

#[derive(Debug, Default)]
pub(crate) struct Directory {
    contexts: Mutex<BTreeMap<u64, Weak<Mailbox>>>,
    readers: Mutex<BTreeMap<Reader, VecDeque<Weak<SocketWriter>>>>,
    /// Sockets whose server has not yet said which context reads them.
    unassigned: Mutex<Vec<Weak<SocketWriter>>>,
    pub(crate) overrides: Overrides,
    pub(crate) failures: Failures,
}

fn new_socket(admitted: AdmittedSocket) -> slipring_link::Result<Box<NewSocket>> {
    let introduction = Introduction::read_from_prefix(&admitted.introduction);
    let (introduction, _) = introduction.map_err(|_| slipring_link::Error::Malformed)?;
    widen_receive_buffer(&admitted.socket);
    Ok(Box::new(NewSocket {
        introduction,
        writer: SocketWriter::new(admitted.socket.clone()),
        admitted,
        backlog_place: None,
    }))
}

/// The first socket of `writers` that the peer could be reading. Those before it are dropped.
fn first_open(writers: &mut VecDeque<Weak<SocketWriter>>) -> Option<Arc<SocketWriter>> {
    std::iter::from_fn(|| writers.pop_front())
        .find_map(|writer| writer.upgrade().filter(|writer| writer.is_open()))
}

impl Directory {
    pub(crate) fn enter(&self, mailbox: &Arc<Mailbox>) {
        lock(&self.contexts).insert(mailbox.id, Arc::downgrade(mailbox));
    }

    pub(crate) fn leave(&self, mailbox: &Mailbox) {
        lock(&self.contexts).remove(&mailbox.id);
    }

    pub(crate) fn contexts(&self) -> Vec<Arc<Mailbox>> {
        lock(&self.contexts).values().filter_map(Weak::upgrade).collect()
    }

    /// Takes a client. One that resumes a channel goes to that channel's context, and a new one is
    /// returned.
    pub(crate) fn receive(&self, admitted: AdmittedSocket) -> Option<Box<NewSocket>> {
        let socket = new_socket(admitted)
            .inspect_err(|error| tracing::debug!(%error, "dropped a client"))
            .ok()?;
        self.add_reader(
            (socket.admitted.pairing, socket.introduction.context.get()),
            &socket.writer,
        );
        if !socket.admitted.resumes() {
            return Some(socket);
        }
        let mailbox =
            lock(&self.contexts).get(&socket.introduction.server_context.get())?.upgrade()?;
        mailbox.post(Mail::Arrived(socket));
        None
    }

    /// Passes on the result of a dial.
    pub(crate) fn dialed(&self, dial: &Dial, result: slipring_link::Result<AdmittedSocket>) {
        let socket = result.and_then(new_socket);
        lock(&self.unassigned).extend(socket.iter().map(|socket| Arc::downgrade(&socket.writer)));
        dial.mailbox.post(Mail::Dialed(dial.channel, socket));
    }

    /// Notes which process and context read `writer`.
    pub(crate) fn add_reader(&self, reader: Reader, writer: &Arc<SocketWriter>) {
        lock(&self.unassigned).retain(|other| other.as_ptr() != Arc::as_ptr(writer));
        let mut readers = lock(&self.readers);
        let writers = readers.entry(reader).or_default();
        if writers.len() == writers.capacity() {
            writers.retain(|writer| writer.strong_count() > 0);
            writers.reserve(writers.len());
        }
        writers.push_back(Arc::downgrade(writer));
    }

    /// Sends one round of heartbeats, and reports contexts that nobody polls.
    pub(crate) fn beat(&self) {
        let mut chosen = Vec::new();
        lock(&self.unassigned)
            .retain(|writer| writer.upgrade().map(|writer| chosen.push(writer)).is_some());
        lock(&self.readers).retain(|_, writers| {
            let Some(oldest) = first_open(writers) else { return false };
            if let Some(next) = first_open(writers) {
                writers.push_back(Arc::downgrade(&next));
                chosen.push(next);
            }
            writers.push_front(Arc::downgrade(&oldest));
            chosen.push(oldest);
            true
        });
        chosen.iter().for_each(|writer| writer.beat());

        lock(&self.contexts).retain(|id, mailbox| {
            let Some(mailbox) = mailbox.upgrade() else { return false };
            let count = |beats: u32| (beats > 0).then(|| beats.saturating_add(1));
            if mailbox.unpolled_beats.fetch_update(Relaxed, Relaxed, count) == Ok(STALL_BEATS) {
                tracing::warn!(
                    target: "slipring::trace",
                    context = id,
                    "a context with channels has not been polled for {STALL_BEATS} s"
                );
            }
            true
        });
    }
}
