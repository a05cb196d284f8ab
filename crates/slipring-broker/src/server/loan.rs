//! A tenant's memory, as the broker has registered it.

use rustix::io::Errno;
use slipring_fabric::{
    Access, Domain, Error, Local, Memory, ProtectionDomainId, Provider, Region, Result,
};

use super::quota::Share;

#[derive(Debug)]
pub(super) struct Loan {
    region: Region,
    /// The tenant's pages, if the region is only a copy of them. Linux before 6.2 pins no page that is sealed against
    /// writing.
    original: Option<Memory>,
    _shares: [Share; 2],
}

impl Loan {
    pub(super) fn register<P: Provider>(
        domain: &mut Domain<P>,
        id: ProtectionDomainId,
        (memory, access): (Memory, Access),
        shares: [Share; 2],
    ) -> Result<Self> {
        // A copy is brought up to date for each request, and a peer's READ is none.
        let may_copy = !memory.is_writable() && !access.contains(Access::REMOTE_READ);
        let (region, original) = match domain.register_in(id, memory.clone(), access) {
            Err(Error::Os { cause, .. })
                if may_copy && Errno::from_io_error(&cause) == Some(Errno::FAULT) =>
            {
                (domain.register_in(id, Memory::new(memory.len())?, access)?, Some(memory))
            }
            registered => (registered?, None),
        };
        Ok(Self { region, original, _shares: shares })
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
