//! Making a provider's protection domains and regions, on any thread.

use slipring_fabric::slow::{self, ProviderObject};
use slipring_fabric::{ProtectionDomainId, numa};

use crate::{Access, Device, Memory, ProtectionDomain, QueueMaker, Result};

#[derive(Debug)]
pub(crate) struct Registrar {
    pub(crate) device: Device,
    pub(crate) numa_node: Option<u32>,
    /// It knows the provider's protection domains.
    pub(crate) maker: QueueMaker,
}

impl slow::Registrar for Registrar {
    fn make_protection_domain(&self) -> Result<ProviderObject> {
        ProtectionDomain::new(&self.device).map(ProviderObject::new)
    }

    fn make_region(
        &self,
        id: ProtectionDomainId,
        memory: &Memory,
        access: Access,
    ) -> Result<ProviderObject> {
        // Registering brings the pages in. Their place matters only for speed, and a container may forbid the choice.
        if numa::ENABLED
            && let Some(node) = self.numa_node
            && let Err(error) = memory.prefer_node(node)
        {
            tracing::debug!(%error, node, "memory is not placed near the adapter");
        }
        self.maker.domain(id)?.register(memory.clone(), access).map(ProviderObject::new)
    }
}
