//! Registered memory, and whether work may use it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{
    Access, Capabilities, Error, Local, Memory, Op, ProtectionDomainId, RegionId, Remote, Result,
    Work,
};

/// Memory that is registered with a [`Domain`](crate::Domain).
#[derive(Debug, Clone)]
pub struct Region {
    pub(super) id: RegionId,
    pub(super) protection_domain: ProtectionDomainId,
    pub(super) memory: Memory,
    pub(super) remote: Remote,
}

impl Region {
    /// The memory itself.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The protection domain that it is registered in.
    pub fn protection_domain(&self) -> ProtectionDomainId {
        self.protection_domain
    }

    /// Its first byte, as a peer addresses it.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// Names `len` bytes at `offset` for a request. Posting checks the range.
    #[inline]
    pub fn local(&self, offset: usize, len: usize) -> Local {
        Local { region: self.id, offset, len }
    }
}

#[derive(Debug)]
struct Record {
    protection_domain: ProtectionDomainId,
    len: usize,
    access: Access,
    /// Requests and receives in flight that name the region.
    users: usize,
}

#[derive(Debug, Default)]
pub(super) struct Regions(BTreeMap<RegionId, Record>);

impl Regions {
    pub(super) fn insert(
        &mut self,
        id: RegionId,
        protection_domain: ProtectionDomainId,
        len: usize,
        access: Access,
    ) {
        self.0.insert(id, Record { protection_domain, len, access, users: 0 });
    }

    pub(super) fn is_in(&self, id: RegionId, protection_domain: ProtectionDomainId) -> bool {
        self.0.get(&id).is_some_and(|record| record.protection_domain == protection_domain)
    }

    pub(super) fn remove_all_in(&mut self, protection_domain: ProtectionDomainId) {
        self.0.retain(|_, record| record.protection_domain != protection_domain);
    }

    pub(super) fn check_idle(&self, id: RegionId) -> Result<()> {
        if self.record(id)?.users == 0 { Ok(()) } else { Err(Error::RegionBusy) }
    }

    pub(super) fn remove(&mut self, id: RegionId) {
        self.0.remove(&id);
    }

    pub(super) fn hold(&mut self, id: Option<RegionId>) {
        if let Some(record) = id.and_then(|id| self.0.get_mut(&id)) {
            record.users += 1;
        }
    }

    pub(super) fn release(&mut self, id: Option<RegionId>) {
        if let Some(record) = id.and_then(|id| self.0.get_mut(&id)) {
            record.users -= 1;
        }
    }

    fn record(&self, id: RegionId) -> Result<&Record> {
        self.0.get(&id).ok_or(Error::Invalid("the region is not registered here"))
    }

    /// Checks that `local` lies in a region of `protection_domain` that has the rights `need`.
    pub(super) fn check_range(
        &self,
        protection_domain: ProtectionDomainId,
        local: Local,
        need: Access,
    ) -> Result<()> {
        let record = self.record(local.region)?;
        if record.protection_domain != protection_domain {
            return Err(Error::Invalid("the local region belongs to another protection domain"));
        }
        if local.offset > record.len || local.len > record.len - local.offset {
            return Err(Error::Invalid("the local range is outside its region"));
        }
        if !record.access.contains(need) {
            return Err(Error::Invalid(
                "the local region was registered without the access that this needs",
            ));
        }
        Ok(())
    }

    /// Checks also that one request can move it.
    pub(super) fn check(
        &self,
        protection_domain: ProtectionDomainId,
        local: Local,
        need: Access,
        caps: &Capabilities,
    ) -> Result<()> {
        self.check_range(protection_domain, local, need)?;
        Error::check_range("a request's length", local.len, 0..=caps.max_message_bytes)
    }

    /// Checks a request with its further ranges, and returns how many bytes it moves.
    pub(super) fn check_work(
        &self,
        protection_domain: ProtectionDomainId,
        work: &Work,
        more: &[Range<usize>],
        caps: &Capabilities,
    ) -> Result<usize> {
        if work.op.immediate().is_some() && !caps.immediate_data {
            return Err(Error::Invalid("this provider has no immediate data"));
        }
        if work.op.is_atomic() && !caps.atomics {
            return Err(Error::Invalid("this provider has no atomics"));
        }
        if work.op.is_atomic() && work.byte_count() != 8 {
            return Err(Error::Invalid("an atomic needs 8 local bytes"));
        }
        let need = match work.op {
            Op::Read(_) if caps.read_needs_remote_write => Access::REMOTE_WRITE,
            op if op.fetches() => Access::LOCAL_WRITE,
            _ => Access::empty(),
        };
        let most_ranges = match (work.op, work.local) {
            (Op::Write(_), Some(_)) => caps.gather_ranges,
            (Op::Read(_), Some(_)) => caps.scatter_ranges,
            _ => 1,
        };
        Error::check_range("a request's ranges", 1 + more.len(), 1..=most_ranges)?;
        let Some(first) = work.local else { return Ok(0) };
        self.check_range(protection_domain, first, need)?;
        let mut len = first.len;
        for range in more {
            self.check_range(
                protection_domain,
                Local { offset: range.start, len: range.len(), ..first },
                need,
            )?;
            len += range.len();
        }
        Error::check_range("a request's length", len, 0..=caps.max_message_bytes).map(|()| len)
    }
}
