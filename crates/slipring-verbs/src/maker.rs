//! Making a provider's queue pairs, and using old ones again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slipring_fabric::{ProtectionDomainId, QueueCache};

use crate::completion::RawQueue;
use crate::receive::RawSharedQueue;
use crate::{
    CompletionQueue, Depths, Error, Port, ProtectionDomain, QueuePair, Result, SharedReceiveQueue,
    UnconnectedQueuePair,
};

/// What the queue pairs of one protection domain are made from.
#[derive(Debug)]
struct Parents {
    domain: ProtectionDomain,
    /// It is made when a queue pair or a receive first needs it.
    shared_receives: Option<Arc<RawSharedQueue>>,
    /// The handle that posts to it, until the provider takes that.
    unclaimed: Option<SharedReceiveQueue>,
}

/// What all the makers of a provider share. Nothing is made or destroyed under its lock.
#[derive(Debug)]
struct State {
    port: Port,
    /// How often the port has changed, and how many of those changes `port` shows.
    port_changes: u64,
    port_changes_read: u64,
    domains: BTreeMap<ProtectionDomainId, Parents>,
    /// Zero means that there are no shared receive queues.
    shared_receive_depth: usize,
    cache: QueueCache<QueuePair>,
}

impl State {
    fn parents(&mut self, id: ProtectionDomainId) -> Result<&mut Parents> {
        self.domains.get_mut(&id).ok_or(ProtectionDomainId::UNKNOWN)
    }
}

/// Makes queue pairs in one protection domain of a [`Verbs`](crate::Verbs) provider, until that domain is removed.
///
/// Making and connecting one can take milliseconds, and a second if the peer's address does not
/// resolve. So this works on any thread, while another polls. All of a provider's makers share one cache.
#[derive(Debug, Clone)]
pub struct QueueMaker {
    state: Arc<Mutex<State>>,
    completions: Arc<RawQueue>,
    id: ProtectionDomainId,
}

impl QueueMaker {
    /// The maker of a provider's first protection domain.
    pub(crate) fn new(
        domain: &ProtectionDomain,
        port: &Port,
        completions: &CompletionQueue,
    ) -> Self {
        let state = State {
            port: port.clone(),
            domains: BTreeMap::new(),
            shared_receive_depth: 0,
            port_changes: 0,
            port_changes_read: 0,
            cache: QueueCache::new(0),
        };
        let maker = Self {
            state: Arc::new(Mutex::new(state)),
            completions: completions.raw().clone(),
            id: ProtectionDomainId::FIRST,
        };
        maker.add_domain(maker.id, domain);
        maker
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a queue pair of its protection domain from the cache, or makes one. Either way it starts at a new,
    /// random packet number.
    pub fn prepare(&self, depths: Depths) -> Result<UnconnectedQueuePair> {
        let port = self.port()?;
        let mut state = self.state();
        let domain = state.parents(self.id)?.domain.clone();
        let shares_receives = depths.receive == 0 && state.shared_receive_depth > 0;
        let cached = state.cache.take(self.id, depths);
        drop(state);

        let refusal = match cached.map(|queue| UnconnectedQueuePair::initialize(queue, &port)) {
            Some(Ok(queue)) => return Ok(queue),
            other => other.and_then(Result::err),
        };
        let shared = shares_receives.then(|| self.shared_receives(self.id)).transpose()?;
        let queue = QueuePair::create(&domain, &port, &self.completions, depths, shared.as_ref())?;
        let queue = UnconnectedQueuePair::initialize(queue, &port)?;
        if let Some(error) = refusal {
            tracing::debug!(%error, %port, "a new queue pair works where a cached one did not, so the cache is off");
            let useless = self.state().cache.turn_off();
            drop(useless);
        }
        Ok(queue)
    }

    /// Has the port read again before the next queue pair is made.
    pub(crate) fn note_port_change(&self) {
        self.state().port_changes += 1;
    }

    /// The port, read again if it has changed.
    pub(crate) fn port(&self) -> Result<Port> {
        let state = self.state();
        let (port, changes) = (state.port.clone(), state.port_changes);
        if changes == state.port_changes_read {
            return Ok(port);
        }
        drop(state);
        let port = port.reopen()?;
        let mut state = self.state();
        // Another thread may have read a later change meanwhile.
        if changes > state.port_changes_read {
            (state.port, state.port_changes_read) = (port.clone(), changes);
        }
        Ok(port)
    }

    /// How many queue pairs the cache holds, of all the provider's protection domains.
    pub(crate) fn cache_len(&self) -> usize {
        self.state().cache.count()
    }

    pub(crate) fn set_cache_capacity(&self, count: usize) {
        let old = std::mem::replace(&mut self.state().cache, QueueCache::new(count));
        drop(old);
    }

    pub(crate) fn set_shared_receive_depth(&self, depth: usize) {
        self.state().shared_receive_depth = depth;
    }

    /// The maker for another protection domain of the same provider.
    pub(crate) fn for_domain(&self, id: ProtectionDomainId) -> Result<Self> {
        self.state().parents(id)?;
        Ok(Self { id, ..self.clone() })
    }

    pub(crate) fn add_domain(&self, id: ProtectionDomainId, domain: &ProtectionDomain) {
        let parents = Parents { domain: domain.clone(), shared_receives: None, unclaimed: None };
        self.state().domains.insert(id, parents);
    }

    pub(crate) fn domain(&self, id: ProtectionDomainId) -> Result<ProtectionDomain> {
        Ok(self.state().parents(id)?.domain.clone())
    }

    /// Forgets a protection domain. Dropping the result destroys its cached queue pairs and its shared receive queue.
    pub(crate) fn remove_domain(&self, id: ProtectionDomainId) -> impl Send + use<> {
        let mut state = self.state();
        (state.cache.take_all_of(id), state.domains.remove(&id))
    }

    fn shared_receives(&self, id: ProtectionDomainId) -> Result<Arc<RawSharedQueue>> {
        let mut state = self.state();
        let depth = id.shared_receive_depth(state.shared_receive_depth);
        let parents = state.parents(id)?;
        if let Some(shared) = &parents.shared_receives {
            return Ok(shared.clone());
        } else if depth == 0 {
            return Err(Error::Invalid("there is no shared receive queue"));
        }
        let domain = parents.domain.clone();
        drop(state);

        let made = SharedReceiveQueue::new(&domain, depth)?;
        let mut state = self.state();
        let parents = state.parents(id)?;
        // Another thread may have made one meanwhile.
        if let Some(shared) = &parents.shared_receives {
            return Ok(shared.clone());
        }
        let shared = made.raw().clone();
        (parents.shared_receives, parents.unclaimed) = (Some(shared.clone()), Some(made));
        Ok(shared)
    }

    /// Gives the provider, once, the handle that posts a protection domain's shared receives.
    pub(crate) fn claim_shared_receives(
        &self,
        id: ProtectionDomainId,
    ) -> Result<SharedReceiveQueue> {
        self.shared_receives(id)?;
        let unclaimed = self.state().parents(id)?.unclaimed.take();
        Ok(unclaimed.expect("the provider keeps the handle that it has claimed"))
    }

    /// Caches a queue pair if there is room.
    pub(crate) fn recycle(&self, id: ProtectionDomainId, mut queue: QueuePair) {
        // One that rdma_cm has connected is not cached, since rdma_cm decides when its number may be used again.
        let is_wanted = queue.connection.is_none() && self.state().cache.wants(id);
        if is_wanted && queue.reset().is_ok() {
            let evicted = self.state().cache.put(id, queue.depths(), queue);
            drop(evicted);
        }
    }
}
