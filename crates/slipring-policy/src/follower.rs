//! Keeping an account in step with a store, and with the process's cgroup.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use slipring_fabric::{Error, Result};

use crate::rules_file::{Entry, RulesFile};
use crate::slots::{SharedSlots, Slots};
use crate::store::Revision;
use crate::{Cgroup, Store};

#[derive(Debug, Default)]
pub(crate) struct Follower {
    /// The file that gave the rules in force.
    revision: Option<Revision>,
    budgets: BTreeMap<u64, Arc<SharedSlots>>,
    has_warned: bool,
}

impl Follower {
    /// The rules that bind this process now. It gives `None` if the file cannot be read but has not changed, as when
    /// descriptors have run out.
    pub(crate) fn read(&mut self, store: &Store, shares: bool) -> Result<Option<Vec<Entry>>> {
        let revision = store.revision();
        match store.rules_file().and_then(|rules_file| Ok((own_chain(&rules_file)?, rules_file))) {
            Ok((chain, rules_file)) => {
                self.revision = revision;
                if shares {
                    self.join_budgets(store, &rules_file, &chain);
                }
                Ok(Some(chain))
            }
            Err(_) if revision.is_some() && revision == self.revision => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn join_budgets(&mut self, store: &Store, rules_file: &RulesFile, chain: &[Entry]) {
        let mut old = std::mem::take(&mut self.budgets);
        for &Entry { budget, .. } in chain.iter().filter(|entry| entry.rule.rate.is_some()) {
            let slots = self
                .budgets
                .entry(budget)
                .or_insert_with(|| old.remove(&budget).unwrap_or_default());
            let is_in_group = |cgroup: &Cgroup| {
                rules_file.chain(cgroup).iter().any(|entry| entry.budget == budget)
            };
            let joined = store.locate(budget).and_then(|place| slots.refresh(&place, is_in_group));
            if let Err(error) = joined
                && !std::mem::replace(&mut self.has_warned, true)
            {
                tracing::warn!(%error, "cannot write to a group's budget, so the group does not see what this process sends");
            }
        }
    }

    /// The slots of a budget in the last rules that were read.
    pub(crate) fn slots(&self, budget: u64) -> Slots {
        self.budgets.get(&budget).cloned().map(Slots::Shared).unwrap_or_default()
    }
}

fn own_chain(rules_file: &RulesFile) -> Result<Vec<Entry>> {
    // A sandbox may have no /proc, so it is asked only if the answer matters.
    if rules_file.is_uniform() {
        return Ok(rules_file.chain(&Cgroup::root()));
    }
    match Cgroup::of(Path::new("/proc/self")) {
        Ok(cgroup) => Ok(rules_file.chain(&cgroup)),
        Err(error) => Err(Error::Unavailable(format!(
            "the host has rules for cgroups, but /proc/self/cgroup cannot be read: {error}"
        ))),
    }
}
