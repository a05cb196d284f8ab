//! Adding and removing protection domains.

use std::sync::Arc;

use super::Domain;
use crate::slow::{ProviderObject, Registrar, Teardown};
use crate::{ProtectionDomainId, Provider, Result};

/// A protection domain that is not yet in its [`Domain`].
#[derive(Debug)]
pub struct NewProtectionDomain {
    registrar: Option<Arc<dyn Registrar>>,
    made: Option<Result<ProviderObject>>,
}

impl NewProtectionDomain {
    /// Does the [slow](crate::slow) part, on any thread.
    pub fn run(&mut self) {
        self.made = self.registrar.as_ref().map(|registrar| registrar.make_protection_domain());
    }
}

impl<P: Provider> Domain<P> {
    /// See [`Provider::add_protection_domain`].
    pub fn add_protection_domain(&mut self) -> Result<ProtectionDomainId> {
        self.finish_protection_domain(self.begin_protection_domain())
    }

    /// Begins to add a protection domain. [Run](NewProtectionDomain::run) it, and then [finish](Self::finish_protection_domain) it.
    pub fn begin_protection_domain(&self) -> NewProtectionDomain {
        NewProtectionDomain { registrar: self.provider.registrar(), made: None }
    }

    /// Takes charge of a new protection domain. If no other thread has done the slow part, it does that too.
    pub fn finish_protection_domain(
        &mut self,
        new: NewProtectionDomain,
    ) -> Result<ProtectionDomainId> {
        self.owner.check()?;
        match new.made {
            Some(made) => self.provider.add_made_protection_domain(made?),
            None => self.provider.add_protection_domain(),
        }
    }

    /// Closes the queue pairs of an added protection domain, revokes its regions and drops its shared receives. No
    /// event of any of them follows. The first protection domain, or one that is already gone, is left alone.
    pub fn remove_protection_domain(&mut self, id: ProtectionDomainId) {
        // Removing a protection domain cannot fail.
        let _ = self.begin_remove_protection_domain(id).step();
    }

    /// Like [`remove_protection_domain`](Self::remove_protection_domain), but leaves the slow part to the caller. That is one
    /// step. Queue pairs that are still open are closed at once.
    pub fn begin_remove_protection_domain(&mut self, id: ProtectionDomainId) -> Teardown {
        if id == ProtectionDomainId::FIRST || !self.owner.is_current() {
            return Teardown::DONE;
        }
        let members = self.queues.iter().filter(|(_, state)| state.protection_domain == id);
        for queue in Vec::from_iter(members.map(|(queue, _)| queue)) {
            self.close(queue);
        }
        let teardown = self.provider.detach_protection_domain(id);

        for (key, receive) in &mut self.shared_receives {
            if receive.take_if(|(_, region)| self.regions.is_in(*region, id)).is_some() {
                self.dropped_receives.push(key);
                self.receives_in_flight -= 1;
                self.abandoned += 1;
            }
        }
        self.regions.remove_all_in(id);
        teardown
    }
}
