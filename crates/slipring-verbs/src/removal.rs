//! Following a device's removal in sysfs.
//!
//! A driver such as mlx5 takes a device from its users: it reports an event, destroys their objects, and fails every later call.
//! Soft-RoCE and Soft-iWARP report nothing, and their removal waits until each user has closed the device.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A folder that was there when the device was opened.
#[derive(Debug)]
struct Folder {
    path: PathBuf,
    /// A new device can take its name at once. There is none if sysfs cannot be seen.
    inode: Option<u64>,
}

impl Folder {
    fn new(path: PathBuf) -> Self {
        Self { inode: path.metadata().ok().map(|folder| folder.ino()), path }
    }

    fn is_deleted(&self) -> bool {
        self.inode.is_some_and(|inode| match self.path.metadata() {
            Ok(folder) => folder.ino() != inode,
            // A process that has changed its root finds no parent either.
            Err(error) => {
                error.kind() == ErrorKind::NotFound
                    && self.path.parent().is_some_and(|parent| parent.exists())
            }
        })
    }
}

/// Tells how far a device's removal has come. Each question costs a system call.
#[derive(Debug)]
pub(crate) struct Removal {
    /// It stands for the file under `/dev/infiniband`, and is deleted first.
    file: Folder,
    /// It is deleted last, or when the device is renamed.
    device: Folder,
}

impl Removal {
    /// Takes the paths of those two folders.
    pub(crate) fn watch([file, device]: [PathBuf; 2]) -> Self {
        Self { file: Folder::new(file), device: Folder::new(device) }
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.file.is_deleted()
    }

    /// Whether the kernel has destroyed all the device's objects, so that it touches no memory any more.
    pub(crate) fn has_ended(&self) -> bool {
        self.has_begun() && self.device.is_deleted()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn removal_is_told_from_a_new_name_and_from_a_hidden_sysfs() {
        let root = tempfile::tempdir().unwrap();
        let path = |name| root.path().join(name);
        let watch = || {
            let paths = ["sys/uverbs0", "sys/mlx5_0"].map(path);
            paths.iter().for_each(|path| fs::create_dir_all(path).unwrap());
            Removal::watch(paths)
        };
        let rename = |from, to| fs::rename(path(from), path(to)).unwrap();
        let state = |removal: &Removal| (removal.has_begun(), removal.has_ended());

        let renamed = watch();
        rename("sys/mlx5_0", "sys/rocep1s0");
        assert_eq!(state(&renamed), (false, false));

        let hidden = watch();
        rename("sys", "hidden");
        assert_eq!(state(&hidden), (false, false));

        let removed = watch();
        rename("sys/uverbs0", "old-file");
        assert_eq!(state(&removed), (true, false));
        rename("sys/mlx5_0", "old-device");
        assert_eq!(state(&removed), (true, true));
        let successor = watch();
        assert_eq!([&removed, &successor].map(state), [(true, true), (false, false)]);
    }
}
