//! Making and connecting a tenant's queue pairs.

use std::net::IpAddr;
use std::sync::Mutex;

use slab::Slab;
use slipring_fabric::route::{Address, GidKind};
use slipring_fabric::{Depths, Error, Failure, Result};

use super::Adapters;
use super::quota::Share;
use super::session::{ENTRY_BYTES, Session};
use crate::calls::Making;
use crate::lock;
use crate::socket::Socket;

const MAX_DEPTH: usize = 512;
pub(super) const NO_DRAFT: Error = Error::Invalid("there is no such queue pair at that stage");

pub(super) enum Stage<A: Adapters> {
    Unconnected(A::Unconnected),
    /// The thread that connects it has it.
    Connecting,
    Connected(A::Connected, IpAddr),
}

/// A queue pair that its provider does not have yet.
pub(super) struct Draft<A: Adapters> {
    pub(super) stage: Stage<A>,
    pub(super) depths: Depths,
    pub(super) shares: [Share; 2],
}

pub(super) type Drafts<A> = Mutex<Slab<Draft<A>>>;

/// Answers until the socket ends, or the tenant sends nonsense.
pub(super) fn serve<A: Adapters>(
    session: &Session<A>,
    (socket, maker): (&Socket, &A::Maker),
    drafts: &Drafts<A>,
) {
    while let Ok(Some((call, _))) = socket.receive(true) {
        let answered = match call {
            Making::Refresh => socket.reply(A::refresh(maker)),
            Making::Prepare { send, receive } => {
                socket.reply(prepare(session, maker, Depths { send, receive }, drafts))
            }
            Making::Connect { draft, peer } => {
                let connected = connect(session, draft, &peer, drafts);
                socket.reply(connected.inspect_err(|_| _ = lock(drafts).try_remove(draft)))
            }
            Making::Discard(draft) => {
                socket.reply(lock(drafts).try_remove(draft).map(drop).ok_or(NO_DRAFT))
            }
        };
        if answered.is_err() {
            break;
        }
    }
    socket.hang_up();
}

/// The policy knows a peer by its GID. On InfiniBand, packets would otherwise go by a LID that the tenant gives.
fn by_gid(address: Address) -> Address {
    Address {
        needs_global_route: address.needs_global_route || address.kind == GidKind::InfiniBand,
        ..address
    }
}

fn prepare<A: Adapters>(
    Session { quota, .. }: &Session<A>,
    maker: &A::Maker,
    depths: Depths,
    drafts: &Drafts<A>,
) -> Result<(usize, [u8; 32], String)> {
    Error::check_range("the send depth", depths.send, 2..=MAX_DEPTH)?;
    Error::check_range("the receive depth", depths.receive, 0..=MAX_DEPTH)?;
    let shares = [
        quota.queue_pairs.take(1)?,
        quota.bytes.take((depths.send + depths.receive) * ENTRY_BYTES)?,
    ];
    let (queue, address, route) = A::prepare(maker, depths)?;
    let address = by_gid(address);
    let number = lock(drafts).insert(Draft { stage: Stage::Unconnected(queue), depths, shares });
    Ok((number, address.to_bytes(), route))
}

fn connect<A: Adapters>(
    session: &Session<A>,
    number: usize,
    peer: &[u8],
    drafts: &Drafts<A>,
) -> Result<()> {
    let peer = by_gid(Address::from_bytes(peer)?);
    let swap = |stage| {
        lock(drafts).get_mut(number).map(|draft| std::mem::replace(&mut draft.stage, stage))
    };
    let Some(Stage::Unconnected(queue)) = swap(Stage::Connecting) else { return Err(NO_DRAFT) };
    if !session.account.permits(peer.gid.ip()) {
        return Err(Failure::Denied.into());
    }
    swap(Stage::Connected(A::connect(queue, &peer)?, peer.gid.ip())).map(drop).ok_or(NO_DRAFT)
}
