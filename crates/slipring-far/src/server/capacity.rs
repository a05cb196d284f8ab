//! What a server has left to hand out.

use std::sync::{Arc, Mutex};

use rustix::process::{Resource, getrlimit};
use slipring::rpc::{Error, Result};

use crate::lock;
use crate::protocol::FULL;

/// Clones share it.
#[derive(Debug, Clone)]
pub(super) struct Capacity(Arc<Mutex<Counts>>);

#[derive(Debug)]
struct Counts {
    total_bytes: u64,
    used_bytes: u64,
    /// An account holds one for its sentinel, and connections need the others. An extent counts as one too, which
    /// bounds their number.
    spare_descriptors: u64,
}

/// Bytes and one descriptor, which are taken until this is dropped.
#[derive(Debug)]
pub(super) struct Permit {
    capacity: Capacity,
    len: u64,
}

impl Capacity {
    pub(super) fn new(total_bytes: u64) -> Self {
        let spare_descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
        Self(Arc::new(Mutex::new(Counts { total_bytes, used_bytes: 0, spare_descriptors })))
    }

    pub(super) fn available(&self) -> u64 {
        let counts = lock(&self.0);
        counts.total_bytes - counts.used_bytes
    }

    pub(super) fn take(&self, len: u64) -> Result<Permit> {
        let Counts { total_bytes, used_bytes, spare_descriptors } = &mut *lock(&self.0);
        if len > *total_bytes - *used_bytes {
            let why = format!(
                "it is full: {used_bytes} of its {total_bytes} bytes are taken, and {len} more were asked for"
            );
            return Err(Error::new(FULL, why));
        } else if *spare_descriptors == 0 {
            return Err(Error::new(FULL, "it is full: raise its limit on open files"));
        }
        *spare_descriptors -= 1;
        *used_bytes += len;
        Ok(Permit { capacity: self.clone(), len })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = lock(&self.capacity.0);
        counts.used_bytes -= self.len;
        counts.spare_descriptors += 1;
    }
}
