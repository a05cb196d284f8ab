//! The folder where a host keeps its rules, and the budgets that its processes share.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use slipring_fabric::{Error, Result};

use crate::{Cgroup, Rule, Rules};

const DEFAULT_FOLDER: &str = "/run/slipring/policy";
const RULES: &str = "rules.json";
const VERSION: u32 = 1;

/// A group's rule, and the name of its budget.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// No later rule has it, so a process never keeps the budget of a rule that was cleared.
    pub(crate) budget: u64,
    #[serde(flatten)]
    pub(crate) rule: Rule,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Book {
    version: u32,
    groups: BTreeMap<Cgroup, Entry>,
}

impl Book {
    pub(crate) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// What binds a process in `cgroup`, the nearest first.
    pub(crate) fn chain(&self, cgroup: &Cgroup) -> Vec<Entry> {
        cgroup.lineage().filter_map(|group| self.groups.get(&group).cloned()).collect()
    }

    fn rules(&self) -> Rules {
        self.groups.iter().map(|(group, entry)| (group.clone(), entry.rule.clone())).collect()
    }
}

/// A folder of rules. Everyone can read them, and only the folder's owner can change them.
#[derive(Debug, Clone)]
pub struct Store {
    folder: PathBuf,
    rules: PathBuf,
}

impl Store {
    /// The one in `folder`, which need not exist yet.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self { rules: folder.join(RULES), folder }
    }

    /// The one that `SLIPRING_POLICY` names, or else `/run/slipring/policy`. There is none if that says `off`.
    pub fn from_env() -> Result<Option<Self>> {
        let folder = std::env::var_os("SLIPRING_POLICY").filter(|value| !value.is_empty());
        match PathBuf::from(folder.unwrap_or(DEFAULT_FOLDER.into())) {
            folder if folder.is_absolute() => Ok(Some(Self::new(folder))),
            word if word == Path::new("off") => Ok(None),
            other => {
                let allowed = "the absolute path of a folder, or off";
                Err(Error::setting("SLIPRING_POLICY", format_args!("{other:?}"), allowed))
            }
        }
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The rules now.
    pub fn rules(&self) -> Result<Rules> {
        self.book().map(|book| book.rules())
    }

    pub(crate) fn book(&self) -> Result<Book> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let unreadable = |why: &dyn std::fmt::Display| {
            Error::Unavailable(format!("cannot read {}: {why}", self.rules.display()))
        };
        let bytes = match fs::read(&self.rules) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Book::default()),
            bytes => bytes.map_err(|error| unreadable(&error))?,
        };
        match serde_json::from_slice(&bytes) {
            Ok(Header { version }) if version != VERSION => Err(unreadable(&format_args!(
                "its format is {version}, and this program knows {VERSION}"
            ))),
            _ => serde_json::from_slice(&bytes).map_err(|error| unreadable(&error)),
        }
    }

    /// Changes the rules in one step, and returns them. A rule that asks for nothing is removed.
    pub fn change(&self, change: impl FnOnce(&mut Rules)) -> Result<Rules> {
        self.replace(|| self.book(), change)
    }

    /// Removes all rules, even if they cannot be read.
    pub fn clear(&self) -> Result<()> {
        self.replace(|| Ok(Book::default()), |_| {}).map(drop)
    }

    fn replace(
        &self,
        read: impl FnOnce() -> Result<Book>,
        change: impl FnOnce(&mut Rules),
    ) -> Result<Rules> {
        let failed = |error: io::Error| {
            let hint = if error.kind() == ErrorKind::PermissionDenied { "; be root" } else { "" };
            Error::Unavailable(format!("cannot write in {}: {error}{hint}", self.folder.display()))
        };
        let _lock = self.lock().map_err(failed)?;
        let old = read()?;
        let mut rules = old.rules();
        change(&mut rules);
        rules.retain(|_, rule| *rule != Rule::default());

        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let unused =
            old.groups.values().fold(now, |first, entry| first.max(entry.budget.wrapping_add(1)));
        let entries = rules.iter().zip(0..).map(|((group, rule), index)| {
            let budget =
                old.groups.get(group).map_or(unused.wrapping_add(index), |entry| entry.budget);
            (group.clone(), Entry { budget, rule: rule.clone() })
        });
        self.write(&Book { version: VERSION, groups: entries.collect() }).map_err(failed)?;
        Ok(rules)
    }

    /// Makes the folder, and keeps other writers out. Only its owner can open the lock, so nobody else can hold it.
    fn lock(&self) -> io::Result<File> {
        let missing = Vec::from_iter(self.folder.ancestors().take_while(|path| !path.exists()));
        DirBuilder::new().recursive(true).mode(0o755).create(&self.folder)?;
        // Whatever the umask.
        missing
            .iter()
            .try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))?;
        let lock = self.create("lock", 0o600)?;
        lock.lock().map(|()| lock)
    }

    fn create(&self, name: &str, mode: u32) -> io::Result<File> {
        let file = open().create(true).mode(mode).open(self.folder.join(name))?;
        file.set_permissions(Permissions::from_mode(mode)).map(|()| file)
    }

    fn write(&self, book: &Book) -> io::Result<()> {
        let limited = book.groups.values().filter(|entry| entry.rule.rate.is_some());
        let budgets = Vec::from_iter(limited.map(|entry| budget_name(entry.budget)));
        budgets.iter().try_for_each(|name| self.create(name, 0o666).map(drop))?;
        let mut draft = self.create("draft", 0o644)?;
        draft.set_len(0)?;
        draft.write_all(&serde_json::to_vec_pretty(book)?)?;
        draft.sync_all()?;
        fs::rename(self.folder.join("draft"), &self.rules)?;
        for file in fs::read_dir(&self.folder)? {
            let name = file?.file_name().to_string_lossy().into_owned();
            let is_budget =
                name.strip_prefix("budget-").is_some_and(|id| id.parse::<u64>().is_ok());
            if is_budget && !budgets.contains(&name) {
                fs::remove_file(self.folder.join(name))?;
            }
        }
        Ok(())
    }

    pub(crate) fn open_budget(&self, budget: u64) -> io::Result<File> {
        open().open(self.folder.join(budget_name(budget)))
    }
}

fn budget_name(budget: u64) -> String {
    format!("budget-{budget}")
}

fn open() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).custom_flags(rustix::fs::OFlags::NOFOLLOW.bits() as i32);
    options
}
