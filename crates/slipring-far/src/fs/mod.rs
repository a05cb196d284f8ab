//! A file system whose contents are in far memory. Its names and attributes stay in this process.

mod contents;
mod fuse;
mod pages;
mod tree;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use fuse::Fuse;
use fuser::{Config, MountOption, Session, SessionACL};
use rustix::process::{getegid, geteuid};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::oneshot;
use tree::Tree;

use crate::client::Client;

/// A file system that is mounted, and starts empty. Dropping it unmounts it.
#[derive(Debug)]
pub struct Mount {
    unmounter: fuser::SessionUnmounter,
    client: Arc<Client>,
    ended: oneshot::Receiver<io::Result<()>>,
}

impl Mount {
    /// Mounts memory from `server` on `folder`. It takes that memory as files grow, and gives `ENOSPC` when
    /// the server is full. It needs the multi-thread runtime, and root or `fusermount3`.
    ///
    /// Only this user can open it.
    pub async fn new(server: &str, folder: &Path) -> io::Result<Self> {
        Self::mount(server, folder, SessionACL::Owner).await
    }

    /// Like [`new`](Self::new), but other users can open it too, as far as the files' permissions allow. If root
    /// mounts it, its top belongs to `folder`'s owner. Anyone else needs `user_allow_other` in `/etc/fuse.conf`.
    pub async fn for_all_users(server: &str, folder: &Path) -> io::Result<Self> {
        Self::mount(server, folder, SessionACL::All).await
    }

    async fn mount(server: &str, folder: &Path, acl: SessionACL) -> io::Result<Self> {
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
        config.acl = acl;
        let (uid, gid) = if user.is_root() && acl == SessionACL::All {
            (below.uid(), below.gid())
        } else {
            (user.as_raw(), getegid().as_raw())
        };
        config.mount_options = vec![
            MountOption::FSName(server.into()),
            MountOption::Subtype("slipring".into()),
            MountOption::DefaultPermissions,
        ];
        let client = Arc::new(Client::connect(server).await?);
        let mounted = Self::start(runtime, client.clone(), Tree::new(uid, gid), folder, &config);
        if mounted.is_err() {
            client.close().await;
        }
        mounted.map_err(explain)
    }

    fn start(
        runtime: Handle,
        client: Arc<Client>,
        tree: Tree,
        folder: &Path,
        config: &Config,
    ) -> io::Result<Self> {
        let fuse = Fuse::new(runtime.clone(), tree, client.clone())?;
        let invalidator = fuse.invalidator();
        let mut session = Session::new(fuse, folder, config)?;
        runtime.spawn(invalidator.run(session.notifier()));
        let (end, ended) = oneshot::channel();
        let mount = Self { unmounter: session.unmount_callable(), client: client.clone(), ended };
        // It lasts while any file is open, so the runtime's shutdown must not wait for it.
        std::thread::Builder::new().name("slipring-fuse".into()).spawn(move || {
            let result = session.run();
            runtime.block_on(client.close());
            end.send(result)
        })?;
        Ok(mount)
    }

    /// Unmounts it and gives its memory back, even if files are open. It waits a few seconds at most for the server.
    ///
    /// # Cancel safety
    /// If it is dropped, that goes on in the background.
    pub async fn close(self) {
        let client = self.client.clone();
        drop(self);
        client.close().await;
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
