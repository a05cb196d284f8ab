//! Adding and removing protection domains.

use super::Domain;
use crate::{ProtectionDomainId, Provider, Result};

impl<P: Provider> Domain<P> {
    /// See [`Provider::add_protection_domain`].
    pub fn add_protection_domain(&mut self) -> Result<ProtectionDomainId> {
        self.owner.check()?;
        self.provider.add_protection_domain()
    }

    /// Closes the queue pairs of an added protection domain, revokes its regions and drops its shared receives. No
    /// event of any of them follows. The first protection domain, or one that is already gone, is left alone.
    pub fn remove_protection_domain(&mut self, id: ProtectionDomainId) {
        if id == ProtectionDomainId::FIRST || !self.owner.is_current() {
            return;
        }
        let members = self.queues.iter().filter(|(_, state)| state.protection_domain == id);
        for queue in Vec::from_iter(members.map(|(queue, _)| queue)) {
            self.close(queue);
        }
        self.provider.remove_protection_domain(id);

        for (key, receive) in &mut self.shared_receives {
            if receive.take_if(|(_, region)| self.regions.is_in(*region, id)).is_some() {
                self.dropped_receives.push(key);
                self.receives_in_flight -= 1;
                self.abandoned += 1;
            }
        }
        self.regions.remove_all_in(id);
    }
}
