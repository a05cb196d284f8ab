//! Making a provider's queue pairs, and using old ones again.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::completion::RawQueue;
use crate::receive::RawSharedQueue;
use crate::{
    CompletionQueue, Depths, Port, ProtectionDomain, QueuePair, Result, UnconnectedQueuePair,
};

#[derive(Debug)]
struct Stock {
    port: Port,
    cache: Vec<QueuePair>,
}

/// Makes queue pairs for one [`Verbs`](crate::Verbs) provider.
///
/// Making and connecting one can take milliseconds, and a second if the peer's address does not
/// resolve. So this works on any thread, while another polls. Clones share the cache.
#[derive(Debug, Clone)]
pub struct QueueMaker {
    stock: Arc<Mutex<Stock>>,
    domain: ProtectionDomain,
    completions: Arc<RawQueue>,
    pub(crate) shared_receives: Option<Arc<RawSharedQueue>>,
    pub(crate) cache_capacity: usize,
}

impl QueueMaker {
    pub(crate) fn new(
        domain: &ProtectionDomain,
        port: &Port,
        completions: &CompletionQueue,
    ) -> Self {
        Self {
            stock: Arc::new(Mutex::new(Stock { port: port.clone(), cache: Vec::new() })),
            domain: domain.clone(),
            completions: completions.raw().clone(),
            shared_receives: None,
            cache_capacity: 0,
        }
    }

    fn stock(&self) -> MutexGuard<'_, Stock> {
        self.stock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a queue pair from the cache, or makes one. Either way it starts at a new, random packet
    /// number.
    pub fn prepare(&self, depths: Depths) -> Result<UnconnectedQueuePair> {
        let (port, cached) = {
            let mut stock = self.stock();
            // The oldest first: packets meant for its last connection have had longest to die out.
            let index = stock.cache.iter().position(|queue| queue.depths() == depths);
            (stock.port.clone(), index.map(|index| stock.cache.remove(index)))
        };
        let shared = self.shared_receives.as_ref().filter(|_| depths.receive == 0);
        let create = || QueuePair::create(&self.domain, &port, &self.completions, depths, shared);
        UnconnectedQueuePair::initialize(cached.map_or_else(create, Ok)?, &port)
    }

    /// Reads the port's state and GID table again, for the queue pairs that follow.
    pub fn refresh(&self) -> Result<()> {
        let port = self.stock().port.clone();
        let port = port.reopen()?;
        self.stock().port = port;
        Ok(())
    }

    /// How many queue pairs the cache holds.
    pub fn cached(&self) -> usize {
        self.stock().cache.len()
    }

    pub(crate) fn keep(&self, mut queue: QueuePair) {
        // rdma_cm has its own rules for when a number may be used again.
        let wanted = queue.connection.is_none() && self.cached() < self.cache_capacity;
        if wanted && queue.reset().is_ok() {
            self.stock().cache.push(queue);
        }
    }
}
