//! Memory windows. Each holds its region until it has been unbound, or its queue pair is closed.

use super::Domain;
use super::in_flight::Entry;
use crate::{Access, Error, Local, Provider, QueueId, RegionId, Remote, Result};

impl<P: Provider> Domain<P> {
    /// See [`Provider::bind`]. Fails with [`Error::Full`] if there is no room.
    pub fn bind(
        &mut self,
        queue: QueueId,
        range: Local,
        access: Access,
        token: u64,
    ) -> Result<Remote> {
        let writes = if access.writes() { Access::LOCAL_WRITE } else { Access::empty() };
        let protection_domain = self.usable(queue)?.protection_domain;
        self.regions.check_range(protection_domain, range, Access::BIND | writes)?;
        let sequence = self.next_slot(queue)?;
        let remote = self.provider.bind(queue, range, access, sequence)?;
        self.regions.hold(Some(range.region));
        self.queues[queue].windows.insert(remote.key, range.region);
        self.take_slot(queue, token, None);
        Ok(remote)
    }

    /// See [`Provider::unbind`]. Fails with [`Error::Full`] if there is no room.
    pub fn unbind(&mut self, queue: QueueId, key: u32, token: u64) -> Result<()> {
        let sequence = self.next_slot(queue)?;
        if !self.queues[queue].windows.contains_key(&key) {
            return Err(Error::Invalid("no window has that key"));
        }
        self.provider.unbind(queue, key, sequence)?;
        // The window's hold on its region passes to the request.
        let region = self.queues[queue].windows.remove(&key);
        self.take_slot(queue, token, region);
        Ok(())
    }

    fn next_slot(&self, queue: QueueId) -> Result<u64> {
        let sends = &self.usable(queue)?.sends;
        (sends.room().min(self.completion_room()) > 0)
            .then(|| sends.next_sequence())
            .ok_or(Error::Full)
    }

    fn take_slot(&mut self, queue: QueueId, token: u64, region: Option<RegionId>) {
        let state = &mut self.queues[queue];
        state.sends.push(Entry { token, region, reported: true });
        state.unsignaled = 0;
        self.sends_in_flight += 1;
    }
}
