//! The contents of `rules.json`. Whatever would be ignored is refused, since it may be a rule.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Cgroup, Delay, Peers, Rate, Rule, Rules};

const VERSION: u32 = 1;

/// A group's rule, and the name of its budget.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredEntry")]
pub(crate) struct Entry {
    /// No later rule has it, so a process never keeps the budget of a rule that was cleared.
    pub(crate) budget: u64,
    #[serde(flatten)]
    pub(crate) rule: Rule,
}

/// serde cannot refuse unknown fields beside a flattened struct, so this lists them all.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredEntry {
    budget: u64,
    rate: Option<Rate>,
    rate_per_process: Option<Rate>,
    delay: Option<Delay>,
    #[serde(default)]
    allow: Vec<Peers>,
    #[serde(default)]
    deny: Vec<Peers>,
}

impl From<StoredEntry> for Entry {
    fn from(stored: StoredEntry) -> Self {
        let StoredEntry { budget, rate, rate_per_process, delay, allow, deny } = stored;
        Self { budget, rule: Rule { rate, rate_per_process, delay, allow, deny } }
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RulesFile {
    version: u32,
    #[serde(deserialize_with = "distinct_groups")]
    groups: BTreeMap<Cgroup, Entry>,
}

impl Default for RulesFile {
    fn default() -> Self {
        Self { version: VERSION, groups: BTreeMap::new() }
    }
}

impl RulesFile {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        if bytes.contains(&0) {
            return Err("it is not UTF-8 text".into());
        }
        match serde_json::from_slice(bytes) {
            Ok(Header { version }) if version != VERSION => {
                Err(format!("its format is {version}, and this program knows {VERSION}"))
            }
            _ => serde_json::from_slice(bytes).map_err(|error| error.to_string()),
        }
    }

    /// A file with `rules`, in which a group keeps the budget that it has in this one. New budgets are `first` or more.
    pub(crate) fn revised(&self, rules: &Rules, first: u64) -> Self {
        let unused = self
            .groups
            .values()
            .fold(first, |first, entry| first.max(entry.budget.wrapping_add(1)));
        let entries = rules.iter().zip(0..).map(|((group, rule), index)| {
            let budget =
                self.groups.get(group).map_or(unused.wrapping_add(index), |entry| entry.budget);
            (group.clone(), Entry { budget, rule: rule.clone() })
        });
        Self { version: VERSION, groups: entries.collect() }
    }

    /// Whether a process is bound alike in every cgroup.
    pub(crate) fn is_uniform(&self) -> bool {
        self.groups.keys().all(|group| *group == Cgroup::root())
    }

    /// What binds a process in `cgroup`, the nearest first.
    pub(crate) fn chain(&self, cgroup: &Cgroup) -> Vec<Entry> {
        cgroup.lineage().filter_map(|group| self.groups.get(&group).cloned()).collect()
    }

    /// The budgets of the groups that have a shared rate.
    pub(crate) fn budgets(&self) -> impl Iterator<Item = u64> {
        self.groups.values().filter(|entry| entry.rule.rate.is_some()).map(|entry| entry.budget)
    }

    pub(crate) fn rules(&self) -> Rules {
        self.groups.iter().map(|(group, entry)| (group.clone(), entry.rule.clone())).collect()
    }
}

/// A plain map would keep only the last rule of a group that is named twice.
fn distinct_groups<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<Cgroup, Entry>, D::Error> {
    struct Groups;

    impl<'de> Visitor<'de> for Groups {
        type Value = BTreeMap<Cgroup, Entry>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map from cgroups to rules")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut groups = BTreeMap::new();
            while let Some(group) = map.next_key::<Cgroup>()? {
                if groups.contains_key(&group) {
                    return Err(de::Error::custom(format_args!("a second rule for {group}")));
                }
                groups.insert(group, map.next_value()?);
            }
            Ok(groups)
        }
    }

    deserializer.deserialize_map(Groups)
}
