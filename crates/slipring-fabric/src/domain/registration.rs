//! Registering and deregistering memory, at once or with the [slow](crate::slow) part on another thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Domain, Region};
use crate::slow::{ProviderObject, Registrar, Teardown};
use crate::{Access, Error, Memory, ProtectionDomainId, Provider, Result};

/// A registration that has been checked, and is not yet in its [`Domain`].
#[derive(Debug)]
pub struct NewRegion {
    protection_domain: ProtectionDomainId,
    memory: Memory,
    access: Access,
    /// Nothing relies on the order of WRITEs unless the provider has promised it.
    may_relax_order: bool,
    relaxes_order: Arc<AtomicBool>,
    registrar: Option<Arc<dyn Registrar>>,
    made: Option<Result<ProviderObject>>,
}

impl NewRegion {
    /// How much memory it pins.
    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    /// Does the slow part, on any thread, unless that has been done.
    pub fn run(&mut self) {
        if let Some(registrar) = self.registrar.take() {
            let make = |access| registrar.make_region(self.protection_domain, &self.memory, access);
            self.made = Some(self.in_an_allowed_order(make));
        }
    }

    /// Has `register` try strict order, and then relaxed order if the adapter allows no other.
    fn in_an_allowed_order<T>(&self, mut register: impl FnMut(Access) -> Result<T>) -> Result<T> {
        let relaxed = self.access | Access::RELAXED_ORDER;
        if self.relaxes_order.load(Relaxed) {
            return register(relaxed);
        }
        match register(self.access) {
            Err(error) if error.is_unsupported() && self.may_relax_order => {
                register(relaxed).inspect(|_| self.relaxes_order.store(true, Relaxed))
            }
            Err(error) if error.is_unsupported() && self.memory.as_dma_buf().is_none() => {
                Err(Error::OrderRefused(error.into()))
            }
            result => result,
        }
    }
}

impl<P: Provider> Domain<P> {
    /// Registers `memory` in the first protection domain. It stays so until [`deregister`](Self::deregister) or drop.
    pub fn register(&mut self, memory: Memory, access: Access) -> Result<Region> {
        self.register_in(ProtectionDomainId::FIRST, memory, access)
    }

    /// Like [`register`](Self::register), in any protection domain.
    pub fn register_in(
        &mut self,
        protection_domain: ProtectionDomainId,
        memory: Memory,
        access: Access,
    ) -> Result<Region> {
        let new = self.begin_register(protection_domain, memory, access)?;
        self.finish_register(new)
    }

    /// Checks a registration. [Run](NewRegion::run) it, and then [finish](Self::finish_register) it.
    pub fn begin_register(
        &self,
        protection_domain: ProtectionDomainId,
        memory: Memory,
        mut access: Access,
    ) -> Result<NewRegion> {
        self.owner.check()?;
        let caps = self.capabilities();
        Error::check_range("a region's length", memory.len(), 1..=caps.max_region_bytes)?;
        if access.writes() && !memory.is_writable() {
            return Err(Error::Invalid("read-only memory cannot be registered for writing"));
        }
        if access.contains(Access::REMOTE_READ) && !caps.remote_reads {
            return Err(Error::Invalid("this provider does not let peers READ"));
        }
        access.set(Access::LOCAL_WRITE, access.writes());
        Ok(NewRegion {
            protection_domain,
            memory,
            access,
            may_relax_order: !caps.ordered_placement,
            relaxes_order: self.relaxes_order.clone(),
            registrar: self.provider.registrar(),
            made: None,
        })
    }

    /// Takes charge of a new region. If no other thread has done the slow part, it does that too.
    pub fn finish_register(&mut self, mut new: NewRegion) -> Result<Region> {
        self.owner.check()?;
        let protection_domain = new.protection_domain;
        let (id, remote) = match new.made.take() {
            Some(made) => self.provider.add_made_region(protection_domain, made?)?,
            None => new.in_an_allowed_order(|access| {
                self.provider.register(protection_domain, &new.memory, access)
            })?,
        };
        self.regions.insert(id, protection_domain, new.memory.len(), new.access);
        Ok(Region { id, protection_domain, memory: new.memory, remote })
    }

    /// Revokes `region`, unless local work in flight still uses it.
    pub fn deregister(&mut self, region: &Region) -> Result<()> {
        self.begin_deregister(region)?.step()
    }

    /// Like [`deregister`](Self::deregister), but leaves the slow part to the caller. That is one step.
    pub fn begin_deregister(&mut self, region: &Region) -> Result<Teardown> {
        self.owner.check()?;
        self.regions.check_idle(region.id)?;
        let teardown = self.provider.detach_region(region.id)?;
        self.regions.remove(region.id);
        Ok(teardown)
    }
}
