//! The folder where a host keeps its rules, and the budgets that its processes share.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use slipring_fabric::{Error, Result};

use crate::rules_file::RulesFile;
use crate::slots::Location;
use crate::{Rule, Rules};

const DEFAULT_FOLDER: &str = "/run/slipring/policy";
const RULES: &str = "rules.json";
const NO_LINKS: i32 = rustix::fs::OFlags::NOFOLLOW.bits() as i32;
const BUDGETS: &str = "budgets";
/// For the budgets of a process that cannot write in the folder, as on a read-only mount.
const SPARE_BUDGETS: &str = "/dev/shm";

/// What tells one state of the rules' file from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Revision {
    inode: u64,
    bytes: u64,
    changed: (i64, i64),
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
        self.rules_file().map(|file| file.rules())
    }

    pub(crate) fn rules_file(&self) -> Result<RulesFile> {
        let rules_file = match self.read() {
            Ok(None) => Ok(RulesFile::default()),
            Ok(Some(bytes)) => RulesFile::parse(&bytes),
            Err(error) => Err(error.to_string()),
        };
        rules_file.map_err(|why| {
            Error::Unavailable(format!("cannot read {}: {why}", self.rules.display()))
        })
    }

    /// The file's bytes, if there is one. Finding that there is none takes no descriptor.
    fn read(&self) -> io::Result<Option<Vec<u8>>> {
        match fs::symlink_metadata(&self.rules) {
            Ok(_) if fs::metadata(&self.rules)?.is_file() => fs::read(&self.rules).map(Some),
            Ok(_) => Err(io::Error::other("it is not a regular file")),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            // Nobody has named this folder, and a sandbox hides the way to it, so nothing says that there are rules.
            Err(_)
                if self.folder == Path::new(DEFAULT_FOLDER)
                    && !self.folder.parent().is_some_and(Path::exists) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn revision(&self) -> Option<Revision> {
        let file = fs::metadata(&self.rules).ok()?;
        Some(Revision {
            inode: file.ino(),
            bytes: file.len(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }

    /// Changes the rules in one step, and returns them. A rule that asks for nothing is removed.
    pub fn change(&self, change: impl FnOnce(&mut Rules)) -> Result<Rules> {
        self.replace(|| self.rules_file(), change)
    }

    /// Removes all rules, even if they cannot be read.
    pub fn clear(&self) -> Result<()> {
        self.replace(|| Ok(RulesFile::default()), |_| {}).map(drop)
    }

    fn replace(
        &self,
        read: impl FnOnce() -> Result<RulesFile>,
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
        self.write(&old.revised(&rules, now)).map_err(failed)?;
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
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(mode)
            .custom_flags(NO_LINKS)
            .open(self.folder.join(name))?;
        file.set_permissions(Permissions::from_mode(mode)).map(|()| file)
    }

    fn write(&self, rules_file: &RulesFile) -> io::Result<()> {
        let budgets = self.folder.join(BUDGETS);
        let is_shared = rules_file.budgets().next().is_some();
        if is_shared {
            fs::create_dir_all(&budgets)?;
            // As in /tmp, anyone can make a file, and nobody can replace another's.
            let folder = File::options().read(true).custom_flags(NO_LINKS).open(&budgets)?;
            folder.set_permissions(Permissions::from_mode(0o1777))?;
        }
        let mut temporary = self.create("draft", 0o644)?;
        temporary.write_all(&serde_json::to_vec_pretty(rules_file)?)?;
        temporary.sync_all()?;
        fs::rename(self.folder.join("draft"), &self.rules)?;

        // What other users have made must not fail a change that is already in force.
        let prefix = self.budget_prefix()?;
        let kept = Vec::from_iter(rules_file.budgets().map(|budget| format!("{prefix}{budget}-")));
        for folder in self.budget_folders() {
            remove_files(&folder, |name| {
                name.starts_with(&prefix) && !kept.iter().any(|kept| name.starts_with(kept))
            });
        }
        if !is_shared {
            let _ = fs::remove_dir(budgets);
        }
        // A folder of version 1 can hold budgets that everyone can write.
        remove_files(&self.folder, |name| {
            name.strip_prefix("budget-").is_some_and(|id| id.parse::<u64>().is_ok())
        });
        Ok(())
    }

    fn budget_folders(&self) -> [PathBuf; 2] {
        [self.folder.join(BUDGETS), SPARE_BUDGETS.into()]
    }

    /// It differs from that of any other store, and is the same wherever this one is mounted.
    fn budget_prefix(&self) -> io::Result<String> {
        let folder = fs::metadata(&self.folder)?;
        Ok(format!("slipring-budget-{}-{}-", folder.dev(), folder.ino()))
    }

    pub(crate) fn locate(&self, budget: u64) -> io::Result<Location> {
        let prefix = format!("{}{budget}-", self.budget_prefix()?);
        Ok(Location { folders: self.budget_folders(), prefix })
    }
}

fn remove_files(folder: &Path, is_stale: impl Fn(&str) -> bool) {
    for file in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_stale(&file.file_name().to_string_lossy()) {
            let _ = fs::remove_file(file.path());
        }
    }
}
