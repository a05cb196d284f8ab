//! Sockets in a folder, which processes of any network namespace can reach.
//!
//! Whoever can write the folder can put another socket in the place of ours. So a socket is known by its inode, which cannot
//! be used again while it is bound, and is reached through a descriptor of that inode and not by its name.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use slipring_fabric::{Error, PerProcess, Result, lock};

use super::socket::new_socket;

/// Each name is this and 32 hex digits.
pub(super) const NAME_PREFIX: &str = "slipring-";
/// A socket lives for one handshake, so one that a killed process has left is rare.
const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// A younger socket may be bound and not yet listening.
const LEAST_AGE: Duration = Duration::from_secs(1);
const MAX_SWEPT_ENTRIES: usize = 4096;

/// A socket file's device and inode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct FileId(pub(super) [u8; 16]);

/// A path to what `fd` stands for. It is short enough for a socket's address, however deep that lies.
fn path_of(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

fn connect(file: &OwnedFd) -> Result<OwnedFd, Errno> {
    let socket = new_socket()?;
    net::connect(&socket, &SocketAddrUnix::new(path_of(file))?).map(|()| socket)
}

/// An open folder.
#[derive(Debug)]
pub(super) struct Folder(OwnedFd);

impl Folder {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let opened =
            fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let folder = Self(opened.map_err(|e| Error::os("open SLIPRING_SOCKET_DIR", e))?);
        folder.sweep_if_due();
        Ok(folder)
    }

    fn open_socket_file(&self, name: &str) -> Result<(OwnedFd, FileId), Errno> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = fs::openat(&self.0, name, flags, Mode::empty())?;
        let stat = fs::fstat(&file)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::Socket {
            return Err(Errno::NOTSOCK);
        }
        Ok((file, FileId(zerocopy::transmute!([stat.st_dev, stat.st_ino].map(u64::to_le)))))
    }

    /// Connects to the socket called `name`, if that is the file with this `id`. `None` means that there is no such name.
    pub(super) fn dial(&self, name: &str, id: FileId) -> Result<Option<OwnedFd>> {
        let failed = |e| Error::os("reach the peer's socket in SLIPRING_SOCKET_DIR", e);
        match self.open_socket_file(name) {
            Ok((file, found)) if found == id => connect(&file).map(Some).map_err(failed),
            Ok(_) | Err(Errno::NOTSOCK) => Err(replaced()),
            Err(Errno::NOENT) => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    /// Listens under `name`, for processes of any user.
    pub(super) fn listen(self, name: String, backlog: i32) -> Result<FolderSocket> {
        let failed = |e| Error::os("make a socket in SLIPRING_SOCKET_DIR", e);
        let (listener, path) =
            (new_socket().map_err(failed)?, format!("{}/{name}", path_of(&self.0)));
        SocketAddrUnix::new(path)
            .and_then(|address| net::bind(&listener, &address))
            .map_err(failed)?;
        let mut socket = FolderSocket { folder: self, name, listener, id: FileId([0; 16]) };
        net::listen(&socket.listener, backlog).map_err(failed)?;

        // It may have been replaced already. The kernel says who listens on the file that we have found.
        let (file, id) = socket.folder.open_socket_file(&socket.name).map_err(failed)?;
        let listening = getsockopt(&connect(&file).map_err(failed)?, PeerCredentials);
        if listening.map(|peer| peer.pid() as u32) != Ok(std::process::id()) {
            return Err(replaced());
        }
        fs::chmod(path_of(&file), Mode::from_raw_mode(0o666)).map_err(failed)?;
        socket.id = id;
        Ok(socket)
    }

    fn sweep_if_due(&self) {
        static LATEST: PerProcess<Mutex<Option<Instant>>> = PerProcess::new();
        let mut latest = lock(LATEST.get());
        if latest.is_some_and(|time| time.elapsed() < SWEEP_EVERY) {
            return;
        }
        *latest = Some(Instant::now());
        drop(latest);
        self.sweep();
    }

    /// Removes sockets of ours on which nobody listens any more.
    pub(super) fn sweep(&self) {
        let entries = std::fs::read_dir(path_of(&self.0)).into_iter().flatten().flatten();
        for entry in entries.take(MAX_SWEPT_ENTRIES) {
            let age = |time| SystemTime::now().duration_since(time).unwrap_or_default();
            if let Some(name) = entry.file_name().to_str().filter(|name| is_ours(name))
                && entry
                    .metadata()
                    .and_then(|file| file.modified())
                    .is_ok_and(|time| age(time) >= LEAST_AGE)
                && let Ok((file, _)) = self.open_socket_file(name)
                && matches!(connect(&file), Err(Errno::CONNREFUSED))
            {
                // In a sticky folder, another user's is left to that user.
                let _ = fs::unlinkat(&self.0, name, AtFlags::empty());
            }
        }
    }
}

fn is_ours(name: &str) -> bool {
    let digits = name.strip_prefix(NAME_PREFIX).unwrap_or_default();
    digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn replaced() -> Error {
    Error::Unavailable("another process has replaced the socket in SLIPRING_SOCKET_DIR".into())
}

/// A socket that listens in a folder. Dropping it removes its file.
#[derive(Debug)]
pub(super) struct FolderSocket {
    folder: Folder,
    name: String,
    pub(super) listener: OwnedFd,
    pub(super) id: FileId,
}

impl Drop for FolderSocket {
    fn drop(&mut self) {
        let _ = fs::unlinkat(&self.folder.0, &self.name, AtFlags::empty());
    }
}
