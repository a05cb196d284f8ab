//! A process's contexts, and the peers that it owes heartbeats.
//!
//! A context reads only its own sockets. So each of a peer's contexts gets heartbeats, however many
//! channels it has: one on its oldest socket, and one on the others in turn, in case that is dead.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use slipring_link::Standby;
use zerocopy::FromBytes;

use super::{Dial, Guest, Mail, Mailbox, lock};
use crate::control::Desk;
use crate::lane::{Wire, widen_receive_buffer};
use slipring_proto::wire::frame::Introduction;

pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);
/// A context with channels that goes unpolled for this many heartbeats is reported.
const STALL_BEATS: u32 = 10;

/// A peer's pairing and context.
type Reader = (u128, u64);

#[derive(Debug, Default)]
pub(crate) struct Directory {
    contexts: Mutex<BTreeMap<u64, Weak<Mailbox>>>,
    audiences: Mutex<BTreeMap<Reader, VecDeque<Weak<Wire>>>>,
    /// Sockets whose server has not yet said which context reads them.
    unwelcomed: Mutex<Vec<Weak<Wire>>>,
    pub(crate) desk: Desk,
}

fn guest(standby: Standby) -> slipring_link::Result<Box<Guest>> {
    let introduction = Introduction::read_from_prefix(&standby.introduction);
    let (introduction, _) = introduction.map_err(|_| slipring_link::Error::Malformed)?;
    widen_receive_buffer(&standby.socket);
    Ok(Box::new(Guest {
        introduction,
        wire: Wire::new(standby.socket.clone()),
        standby,
        ticket: None,
    }))
}

/// The first socket of `wires` that the peer could be reading. Those before it are dropped.
fn first_open(wires: &mut VecDeque<Weak<Wire>>) -> Option<Arc<Wire>> {
    std::iter::from_fn(|| wires.pop_front())
        .find_map(|wire| wire.upgrade().filter(|wire| wire.is_open()))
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
    pub(crate) fn receive(&self, standby: Standby) -> Option<Box<Guest>> {
        let guest =
            guest(standby).inspect_err(|error| tracing::debug!(%error, "dropped a client")).ok()?;
        self.welcome((guest.standby.pairing, guest.introduction.context.get()), &guest.wire);
        if !guest.standby.resumes() {
            return Some(guest);
        }
        let mailbox =
            lock(&self.contexts).get(&guest.introduction.server_context.get())?.upgrade()?;
        mailbox.post(Mail::Arrived(guest));
        None
    }

    /// Passes on the result of a dial.
    pub(crate) fn dialed(&self, dial: &Dial, result: slipring_link::Result<Standby>) {
        let guest = result.and_then(guest);
        lock(&self.unwelcomed).extend(guest.iter().map(|guest| Arc::downgrade(&guest.wire)));
        dial.mailbox.post(Mail::Dialed(dial.channel, guest));
    }

    /// Notes which process and context read `wire`.
    pub(crate) fn welcome(&self, reader: Reader, wire: &Arc<Wire>) {
        lock(&self.unwelcomed).retain(|other| other.as_ptr() != Arc::as_ptr(wire));
        let mut audiences = lock(&self.audiences);
        let wires = audiences.entry(reader).or_default();
        if wires.len() == wires.capacity() {
            wires.retain(|wire| wire.strong_count() > 0);
            wires.reserve(wires.len());
        }
        wires.push_back(Arc::downgrade(wire));
    }

    /// Sends one round of heartbeats, and reports contexts that nobody polls.
    pub(crate) fn beat(&self) {
        let mut chosen = Vec::new();
        lock(&self.unwelcomed)
            .retain(|wire| wire.upgrade().map(|wire| chosen.push(wire)).is_some());
        lock(&self.audiences).retain(|_, wires| {
            let Some(oldest) = first_open(wires) else { return false };
            if let Some(next) = first_open(wires) {
                wires.push_back(Arc::downgrade(&next));
                chosen.push(next);
            }
            wires.push_front(Arc::downgrade(&oldest));
            chosen.push(oldest);
            true
        });
        chosen.iter().for_each(|wire| wire.beat());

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
