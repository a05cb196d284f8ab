//! A file system whose contents are in far memory. Its names and attributes stay in this process.

mod contents;
mod fuse;
mod pages;
mod tree;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fuser::{Config, MountOption, Session, SessionACL};
use pages::Pages;
use rustix::process::{getegid, geteuid};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::oneshot;

use crate::client::Client;

/// A file system that is mounted, and starts empty. Dropping it unmounts it.
#[derive(Debug)]
pub struct Mount {
    unmounter: fuser::SessionUnmounter,
    ended: oneshot::Receiver<io::Result<()>>,
}

impl Mount {
    /// Mounts memory from `server` on `folder`. It takes that memory as files grow, and gives `ENOSPC` when
    /// the server is full. It needs the multi-thread runtime, and root or `fusermount3`.
    pub async fn new(server: &str, folder: &Path) -> io::Result<Self> {
        let runtime = Handle::current();
        if runtime.runtime_flavor() == RuntimeFlavor::CurrentThread {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "a mount needs tokio's multi-thread runtime",
            ));
        }
        let explain = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot mount on {}: {error}", folder.display()))
        };
        let below = std::fs::metadata(folder.join(".")).map_err(explain)?;
        let (user, mut config) = (geteuid(), Config::default());
        // Root mounts it for all, and the permissions decide. Anyone else's mount is theirs alone.
        config.acl = if user.is_root() { SessionACL::All } else { SessionACL::Owner };
        let (uid, gid) = if user.is_root() {
            (below.uid(), below.gid())
        } else {
            (user.as_raw(), getegid().as_raw())
        };
        let (pages, tree) =
            (Pages::new(Client::connect(server).await?)?, tree::Tree::new(uid, gid));
        config.mount_options = vec![
            MountOption::FSName(server.into()),
            MountOption::Subtype("slipring".into()),
            MountOption::DefaultPermissions,
        ];
        let mut session = Session::new(fuse::Fuse::new(runtime, tree, pages), folder, &config)
            .map_err(explain)?;
        let (unmounter, (end, ended)) = (session.unmount_callable(), oneshot::channel());
        // It lasts while any file is open, so the runtime's shutdown must not wait for it.
        std::thread::Builder::new()
            .name("slipring-fuse".into())
            .spawn(|| end.send(session.run()))?;
        Ok(Self { unmounter, ended })
    }

    /// Waits until someone else has unmounted it. Once that has returned, it must not be called again.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn unmounted(&mut self) -> io::Result<()> {
        (&mut self.ended).await.map_err(io::Error::other)?
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if let Err(error) = self.unmounter.unmount() {
            tracing::warn!(%error, "cannot unmount");
        }
    }
}
