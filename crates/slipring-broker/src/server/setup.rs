//! Making and connecting a tenant's queue pairs.

use std::sync::Mutex;

use slipring_fabric::route::GidKind;
use slipring_fabric::setup::Offer;
use slipring_fabric::{Depths, Error, Failure, ProtectionDomainId, Result};

use super::Adapters;
use super::pending::PendingQueues;
use super::quota::ENTRY_BYTES;
use super::session::Session;
use crate::calls::{SetupCall, WireOffer};
use crate::lock;
use crate::socket::Socket;

const MAX_DEPTH: usize = 512;

/// Answers until the socket ends, or the tenant sends nonsense.
pub(super) fn serve<A: Adapters>(
    session: &Session<A>,
    socket: &Socket,
    pending_queues: &Mutex<PendingQueues>,
) {
    while let Ok(Some((call, _))) = socket.receive(true) {
        let answered = match call {
            SetupCall::Refresh => {
                let maker = lock(pending_queues).maker(ProtectionDomainId::FIRST.number());
                socket.reply(maker.and_then(|(_, maker)| maker.refresh()))
            }
            SetupCall::Prepare { protection_domain, send, receive, answering } => {
                socket.reply(prepare(
                    session,
                    protection_domain,
                    Depths { send, receive },
                    answering,
                    pending_queues,
                ))
            }
            SetupCall::Connect { pending, peer } => {
                let connected = connect(session, pending, peer, pending_queues);
                socket.reply(connected.inspect_err(|_| _ = lock(pending_queues).discard(pending)))
            }
            SetupCall::Discard(pending) => socket.reply(lock(pending_queues).discard(pending)),
        };
        if answered.is_err() {
            break;
        }
    }
    socket.hang_up();
}

/// The policy knows a peer by its GID. On InfiniBand, packets would otherwise go by a LID that the tenant gives.
fn routed_by_gid(mut offer: Offer) -> Offer {
    offer.address.needs_global_route |= offer.address.kind == GidKind::InfiniBand;
    offer
}

fn prepare<A: Adapters>(
    Session { quota, .. }: &Session<A>,
    protection_domain: u64,
    depths: Depths,
    answering: Option<WireOffer>,
    pending_queues: &Mutex<PendingQueues>,
) -> Result<(usize, WireOffer, String)> {
    Error::check_range("the send depth", depths.send, 2..=MAX_DEPTH)?;
    Error::check_range("the receive depth", depths.receive, 0..=MAX_DEPTH)?;
    let permits = [
        quota.queue_pairs.take(1)?,
        quota.bytes.take((depths.send + depths.receive) * ENTRY_BYTES)?,
    ];
    let (id, maker) = lock(pending_queues).maker(protection_domain)?;
    let theirs = answering.map(Offer::try_from).transpose()?;
    let queue = maker.make_queue(depths, theirs.as_ref())?;
    let offer = WireOffer::try_from(&routed_by_gid(Offer::from_bytes(queue.offer())?))?;
    let route = queue.route().to_owned();
    let number = lock(pending_queues).insert((protection_domain, id), queue, depths, permits)?;
    Ok((number, offer, route))
}

fn connect<A: Adapters>(
    session: &Session<A>,
    number: usize,
    theirs: WireOffer,
    pending_queues: &Mutex<PendingQueues>,
) -> Result<()> {
    let theirs = routed_by_gid(theirs.try_into()?);
    let peer = theirs.address.gid.ip();
    let queue = lock(pending_queues).begin_connecting(number)?;
    if !session.account.permits(peer) {
        return Err(Failure::Denied.into());
    }
    let queue = queue.join(&theirs.to_bytes())?;
    lock(pending_queues).finish_connecting(number, queue, peer)
}
