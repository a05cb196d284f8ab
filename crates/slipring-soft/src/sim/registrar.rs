//! The slow part of adding a simulated adapter's protection domains and regions.

use rustix::io::Errno;
use slipring_fabric::slow::{self, ProviderObject};
use slipring_fabric::{Access, Error, Failure, Memory, ProtectionDomainId, Result};

use super::Network;

#[derive(Debug)]
pub(super) struct Registrar {
    pub(super) network: Network,
    pub(super) index: usize,
}

impl slow::Registrar for Registrar {
    fn make_protection_domain(&self) -> Result<ProviderObject> {
        let mut world = self.network.world();
        world.spend(self.index, |times| times.object);
        if world.devices[self.index].failed {
            Err(Failure::Device.into())
        } else {
            Ok(ProviderObject::new(()))
        }
    }

    fn make_region(
        &self,
        id: ProtectionDomainId,
        memory: &Memory,
        access: Access,
    ) -> Result<ProviderObject> {
        let mut world = self.network.world();
        world.spend(self.index, |times| times.region(memory.len()));
        let device = &world.devices[self.index];
        Error::check_range(
            "a region's length",
            memory.len(),
            1..=device.profile.capabilities.max_region_bytes,
        )?;
        device.check_protection_domain(id)?;
        if !memory.is_writable() && !world.pins_read_only_memory {
            return Err(Error::os("register memory", Errno::FAULT));
        }
        if device.profile.needs_relaxed_order && !access.contains(Access::RELAXED_ORDER) {
            return Err(Error::os("register memory", Errno::OPNOTSUPP));
        }
        if memory.as_dma_buf().is_some() && access.contains(Access::BIND) {
            return Err(Error::Invalid("a dma-buf cannot have memory windows"));
        }
        if !device.profile.call_times.pin_mebibyte.is_zero() {
            // Pinning also makes the pages, so that their first user does not wait for that.
            memory.fill_holes()?;
        }
        Ok(ProviderObject::new((memory.as_device_sees_it()?, access)))
    }
}
