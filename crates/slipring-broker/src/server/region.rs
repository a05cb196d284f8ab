//! A tenant's memory, as the broker has registered it.

use rustix::io::Errno;
use slipring_fabric::{
    Access, Domain, Error, Local, Memory, ProtectionDomainId, Provider, Region, Result,
};

use super::quota::Permit;

#[derive(Debug)]
pub(super) struct TenantRegion {
    region: Region,
    /// The tenant's pages, if the region is only a copy of them. Linux before 6.2 pins no page that is sealed against
    /// writing.
    original: Option<Memory>,
    _permits: [Permit; 2],
}

impl TenantRegion {
    pub(super) fn register<P: Provider>(
        domain: &mut Domain<P>,
        id: ProtectionDomainId,
        (memory, access): (Memory, Access),
        permits: [Permit; 2],
    ) -> Result<Self> {
        // A copy is refreshed only when the tenant posts a request, so a peer's READ could find stale bytes in it.
        let may_copy = !memory.is_writable() && !access.contains(Access::REMOTE_READ);
        let (region, original) = match domain.register_in(id, memory.clone(), access) {
            Err(Error::Os { cause, .. })
                if may_copy && Errno::from_io_error(&cause) == Some(Errno::FAULT) =>
            {
                (domain.register_in(id, Memory::new(memory.len())?, access)?, Some(memory))
            }
            registered => (registered?, None),
        };
        Ok(Self { region, original, _permits: permits })
    }

    #[inline]
    pub(super) fn region(&self) -> &Region {
        &self.region
    }

    /// Names bytes for a request, and has the region hold what the tenant put there. Posting checks the range.
    #[inline]
    pub(super) fn local(&self, offset: usize, len: usize) -> Local {
        if let Some(original) = &self.original
            && original.contains(offset, len)
        {
            self.region.memory().write_view(offset, original.view(offset, len));
        }
        self.region.local(offset, len)
    }
}
