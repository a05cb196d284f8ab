//! The grants of one epoch of an account.

use std::collections::BTreeMap;
use std::sync::Mutex;

use futures_util::future::join_all;
use slipring::remote::{Failed, Grant, Peer, Request};

use crate::lock;
use crate::protocol::{ExtentId, Ticket};

/// Nothing that was started on a session can land once the next has begun.
pub(crate) struct Session {
    ticket: Ticket,
    peer: Peer,
    grants: Mutex<BTreeMap<ExtentId, Grant>>,
}

impl std::fmt::Debug for Session {
    /// It leaves out the secret.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("epoch", &self.ticket.1).finish_non_exhaustive()
    }
}

impl Session {
    pub(super) fn new(ticket: Ticket, peer: Peer, grants: BTreeMap<ExtentId, Grant>) -> Self {
        Self { ticket, peer, grants: Mutex::new(grants) }
    }

    pub(super) fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub(super) fn peer(&self) -> &Peer {
        &self.peer
    }

    pub(super) fn extents(&self) -> Vec<ExtentId> {
        Vec::from_iter(lock(&self.grants).keys().copied())
    }

    pub(super) fn insert(&self, extent: ExtentId, grant: Grant) {
        lock(&self.grants).insert(extent, grant);
    }

    pub(super) fn remove(&self, extent: ExtentId) {
        lock(&self.grants).remove(&extent);
    }

    /// The extent must have been allocated before this session was asked for, and not freed.
    pub(crate) fn grant(&self, extent: ExtentId) -> Grant {
        lock(&self.grants)[&extent]
    }

    /// Starts the requests, and waits for them all.
    pub(crate) async fn transfer(
        &self,
        requests: impl Iterator<Item = Request>,
    ) -> Result<(), Failed> {
        let results = join_all(requests.map(|request| self.peer.submit(request))).await;
        results.into_iter().try_for_each(|result| result.map(drop))
    }
}
