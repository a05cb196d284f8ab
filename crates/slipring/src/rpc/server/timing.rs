//! The times of calls whose client has asked for them.

use std::collections::BTreeMap;

use crate::rpc::outbox::Outbox;
use crate::rpc::trace::clock;
use crate::rpc::wire::{Kind, Times};

/// By call number, so there are no more than a connection may have calls.
#[derive(Debug, Default)]
pub(super) struct Timings(BTreeMap<u16, Times>);

impl Timings {
    #[inline]
    pub(super) fn has(&self, id: u16) -> bool {
        !self.0.is_empty() && self.0.contains_key(&id)
    }

    /// `sent` is by the client's clock.
    #[cold]
    pub(super) fn note_asked(&mut self, id: u16, sent: u64, arrived: u64) {
        self.0.insert(id, Times { sent, arrived, ..Times::default() });
    }

    /// The last of the request has come.
    #[cold]
    pub(super) fn note_whole(&mut self, id: u16, arrived: u64) {
        self.0.entry(id).and_modify(|times| times.arrived = arrived);
    }

    /// The call has stopped waiting for the service, and moves to `started`.
    #[cold]
    pub(super) fn note_started(&mut self, id: u16, started: &mut Self) {
        if let Some(times) = self.0.remove(&id) {
            started.0.insert(id, Times { started: clock::now(), ..times });
        }
    }

    /// Sends a call's times if they are still owed. Its answer must follow.
    #[inline]
    pub(super) fn tell(&mut self, id: u16, outbox: &mut Outbox) {
        if !self.0.is_empty()
            && let Some(times) = self.0.remove(&id)
        {
            let times = Times { finished: clock::now(), ..times };
            outbox.push_stamped(id, Kind::Times, times.encode().as_flattened());
        }
    }
}
