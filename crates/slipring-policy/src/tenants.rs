//! The accounts that a broker keeps for other processes.
//!
//! Their budgets are in the broker's own memory, since a tenant can write its share of the others.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::{AtFlags, Mode, OFlags, openat, statat};
use rustix::io::Errno;
use slipring_fabric::{Error, Result};

use crate::rules_file::RulesFile;
use crate::slots::Slots;
use crate::traffic::Meter;
use crate::{Account, Cgroup, Store};

#[derive(Debug)]
struct Tenant {
    account: Account,
    /// Its folder in `/proc`, which stays with this process even if its id is used again.
    process: File,
}

impl Tenant {
    fn cgroup(&self) -> io::Result<Cgroup> {
        let (flags, mut text) = (OFlags::RDONLY | OFlags::CLOEXEC, Vec::new());
        File::from(openat(&self.process, "cgroup", flags, Mode::empty())?)
            .read_to_end(&mut text)?;
        // One that has exited and not been reaped still has that file, but no namespaces.
        match statat(&self.process, "ns/mnt", AtFlags::empty()) {
            Err(Errno::NOENT) => Err(Errno::NOENT.into()),
            _ => Ok(Cgroup::named_in(&text)),
        }
    }
}

/// Whether this says that a process has exited, rather than that we are short of something.
fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::SRCH))
}

/// One account for each process, however often it connects.
#[derive(Debug)]
pub struct Tenants {
    store: Store,
    rules_file: RulesFile,
    by_pid: BTreeMap<u32, Tenant>,
    budgets: BTreeMap<u64, Slots>,
}

impl Tenants {
    /// Fails if the rules cannot be read.
    pub fn new(store: Store) -> Result<Self> {
        Ok(Self {
            rules_file: store.rules_file()?,
            store,
            by_pid: BTreeMap::new(),
            budgets: BTreeMap::new(),
        })
    }

    /// The account of the process that has connected with these credentials. It fails while the rules cannot be read.
    pub fn admit(&mut self, pid: u32, user: u32) -> Result<Account> {
        let failed = |e| Error::os("find the tenant's process", e);
        // A rule that has just been set binds the next tenant from its first byte.
        self.rules_file = self.store.rules_file()?;
        let process = File::open(format!("/proc/{pid}")).map_err(failed)?;
        // Root owns the folder of a process that has changed its user.
        if ![user, 0].contains(&process.metadata().map_err(failed)?.uid()) {
            return Err(failed(io::ErrorKind::NotFound.into()));
        }
        if self
            .by_pid
            .get(&pid)
            .is_none_or(|tenant| tenant.cgroup().is_err_and(|error| is_gone(&error)))
        {
            self.by_pid.insert(pid, Tenant { account: Account::new(Meter::tenant(pid)), process });
        }
        let tenant = &self.by_pid[&pid];
        let chain = self.rules_file.chain(&tenant.cgroup().map_err(failed)?);
        tenant.account.bind(chain, |budget| self.budgets.entry(budget).or_default().clone());
        Ok(tenant.account.clone())
    }

    /// Whether `account` is that of a process which was alive at the last refresh.
    pub fn has(&self, pid: u32, account: &Account) -> bool {
        self.by_pid.get(&pid).is_some_and(|tenant| Arc::ptr_eq(&tenant.account.0, &account.0))
    }

    /// Follows the rules and the tenants' cgroups, and forgets those that have gone. If the rules cannot be read, the
    /// last ones stay.
    pub fn refresh(&mut self) -> Result<()> {
        let read = self.store.rules_file().map(|rules_file| self.rules_file = rules_file);
        self.by_pid.retain(|_, tenant| {
            let cgroup = match tenant.cgroup() {
                Ok(cgroup) => cgroup,
                Err(error) => return !is_gone(&error),
            };
            let share = |budget| self.budgets.entry(budget).or_default().clone();
            tenant.account.bind(self.rules_file.chain(&cgroup), share);
            Arc::strong_count(&tenant.account.0) > 1
        });
        self.budgets.retain(
            |_, slots| matches!(slots, Slots::Private(next) if Arc::strong_count(next) > 1),
        );
        read
    }
}
