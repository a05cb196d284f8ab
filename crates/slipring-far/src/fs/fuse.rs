//! The kernel's requests, one at a time.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, KernelConfig, LockOwner, Notifier, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request,
    TimeOrNow, WriteFlags,
};
use rustix::fs::FallocateFlags;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::pages::Pages;
use super::tree::{Entry, MAX_NAME_BYTES, Node, Result, Tree};
use crate::client::{Client, State};
use crate::{PAGE, lock};

/// How long the kernel may cache entries and attributes. Every change comes through it, so its cache stays true.
const CACHE_TTL: Duration = Duration::from_secs(3600);
/// The count of free inodes that is reported. There is no limit but this process's memory, and some programs
/// take zero for full.
const FREE_NODES: u64 = 1 << 32;
/// It fits our buffers. With 64 KiB pages the kernel would ask for 16 times as much.
const MAX_REQUEST_BYTES: u32 = 1 << 20;

#[derive(Debug)]
pub(super) struct Fuse {
    runtime: Handle,
    client: Arc<Client>,
    state: Arc<Mutex<(Tree, Pages)>>,
    /// For each open folder, the newest place when its listing began. A reader that makes entries still comes to an end.
    listings: Mutex<HashMap<u64, u64>>,
    folders_opened: AtomicU64,
    failure_logged: AtomicBool,
}

/// Has the kernel forget all attributes once the data is lost, so that even `stat` has to ask, and fails.
#[derive(Debug)]
pub(super) struct Invalidator {
    states: watch::Receiver<State>,
    state: Weak<Mutex<(Tree, Pages)>>,
}

impl Invalidator {
    pub(super) async fn run(mut self, notifier: Notifier) {
        let ended = self.states.wait_for(State::has_ended).await;
        if !ended.is_ok_and(|state| matches!(*state, State::Lost(_))) {
            return;
        }
        let Some(state) = self.state.upgrade() else { return };
        tokio::task::spawn_blocking(move || {
            let inodes = lock(&state).0.inodes();
            for inode in inodes {
                // A negative offset leaves the cached pages alone. It fails for a node that the kernel has forgotten.
                let _ = notifier.inval_inode(inode, -1, 0);
            }
        });
    }
}

fn reply_entry(reply: ReplyEntry, result: Result<FileAttr>) {
    match result {
        Ok(attr) => reply.entry(&CACHE_TTL, &attr, Generation(0)),
        Err(errno) => reply.error(errno),
    }
}

fn reply_attr(reply: ReplyAttr, result: Result<FileAttr>) {
    match result {
        Ok(attr) => reply.attr(&CACHE_TTL, &attr),
        Err(errno) => reply.error(errno),
    }
}

fn reply_empty(reply: ReplyEmpty, result: Result<()>) {
    match result {
        Ok(()) => reply.ok(),
        Err(errno) => reply.error(errno),
    }
}

impl Fuse {
    pub(super) fn new(runtime: Handle, tree: Tree, client: Arc<Client>) -> io::Result<Self> {
        let state = Arc::new(Mutex::new((tree, Pages::new(client.clone())?)));
        let (listings, folders_opened, failure_logged) = Default::default();
        Ok(Self { runtime, client, state, listings, folders_opened, failure_logged })
    }

    pub(super) fn invalidator(&self) -> Invalidator {
        Invalidator { states: self.client.subscribe(), state: Arc::downgrade(&self.state) }
    }

    fn state(&self) -> MutexGuard<'_, (Tree, Pages)> {
        let mut state = lock(&self.state);
        if self.client.has_ended() {
            state.0.mark_lost();
        }
        state
    }

    /// Waits while the server is out of reach, and fails if the data is lost.
    fn await_server(&self) -> Result<()> {
        self.wait(self.client.session()).map(drop)
    }

    /// Waits for work on far memory.
    fn wait<T>(&self, work: impl Future<Output = io::Result<T>>) -> Result<T> {
        self.runtime.block_on(work).map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => Errno::ENOSPC,
            io::ErrorKind::FileTooLarge => Errno::EFBIG,
            _ => {
                if !self.failure_logged.swap(true, Relaxed) {
                    tracing::error!(%error, "the files' contents cannot be reached");
                }
                Errno::EIO
            }
        })
    }

    fn make(
        &self,
        entry: Entry<'_>,
        (kind, mode, owner): (FileType, u32, Owner),
        reply: ReplyEntry,
        fill: impl FnOnce(&mut Node),
    ) {
        let tree = &mut self.state().0;
        let made = tree.create(entry, kind, mode, (owner.uid, owner.gid)).map(|node| {
            fill(node);
            node.attr()
        });
        reply_entry(reply, made);
    }
}

impl Filesystem for Fuse {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config
            .set_max_write(MAX_REQUEST_BYTES)
            .map(drop)
            .map_err(|_| io::ErrorKind::InvalidInput.into())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        reply_entry(reply, self.state().0.look_up((parent, name)));
    }

    fn forget(&self, _: &Request, ino: INodeNo, count: u64) {
        let (tree, pages) = &mut *self.state();
        if let Some(mut contents) = tree.forget(ino, count) {
            let _ = self.wait(contents.truncate(0, pages));
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply_attr(reply, self.state().0.node(ino).map(|node| node.attr()));
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let ((tree, pages), now) = (&mut *self.state(), SystemTime::now());
        let settle = |time| if let TimeOrNow::SpecificTime(time) = time { time } else { now };
        let changed = tree.node(ino).and_then(|node| {
            if let Some(size) = size {
                self.wait(node.contents.truncate(size, pages))?;
                node.touch();
            }
            let attr = &mut node.attr;
            attr.perm = mode.map_or(attr.perm, |mode| mode as u16 & 0o7777);
            (attr.uid, attr.gid) = (uid.unwrap_or(attr.uid), gid.unwrap_or(attr.gid));
            (attr.atime, attr.mtime, attr.ctime) =
                (atime.map_or(attr.atime, settle), mtime.map_or(attr.mtime, settle), now);
            Ok(node.attr())
        });
        reply_attr(reply, changed);
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        match self.state().0.node(ino) {
            Ok(node) => reply.data(node.target.as_bytes()),
            Err(errno) => reply.error(errno),
        }
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        rdev: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let kind = match mode >> 12 {
            0o10 => FileType::RegularFile,
            0o01 => FileType::NamedPipe,
            0o02 => FileType::CharDevice,
            0o06 => FileType::BlockDevice,
            0o14 => FileType::Socket,
            _ => return reply.error(Errno::EPERM),
        };
        self.make((parent, name), (kind, mode, owner), reply, |node| node.attr.rdev = rdev);
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make((parent, name), (FileType::Directory, mode, owner), reply, |_| {});
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make((parent, name), (FileType::Symlink, 0o777, owner), reply, |node| {
            node.target = target.into()
        });
    }

    fn link(&self, _: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        reply_entry(reply, self.state().0.link(ino, (parent, name)));
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        reply_empty(reply, self.state().0.remove((parent, name)));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.unlink(request, parent, name, reply);
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        reply_empty(reply, self.state().0.rename((parent, name), (new_parent, new_name), flags));
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (tree, pages) = &mut *self.state();
        match tree
            .node(ino)
            .and_then(|node| self.wait(node.contents.read(offset, len as usize, pages)))
        {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        }
    }

    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (tree, pages) = &mut *self.state();
        match tree.node(ino).and_then(|node| {
            self.wait(node.contents.write(offset, data, pages)).map(|()| node.touch())
        }) {
            Ok(()) => reply.written(data.len() as u32),
            Err(errno) => reply.error(errno),
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (tree, pages) = &mut *self.state();
        let (range, mode) = (offset..offset + len, FallocateFlags::from_bits_retain(mode as u32));
        let done = tree.node(ino).and_then(|node| {
            if mode == FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE {
                self.wait(node.contents.punch_hole(range, pages))?;
            } else if mode == FallocateFlags::KEEP_SIZE {
                self.wait(node.contents.reserve(range, pages))?;
            } else if mode.is_empty() {
                self.wait(node.contents.reserve(range, pages))?;
                node.contents.extend(offset + len);
            } else {
                return Err(Errno::EOPNOTSUPP);
            }
            node.touch();
            Ok(())
        });
        reply_empty(reply, done);
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply_empty(reply, self.await_server());
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if let Err(errno) = self.await_server() {
            return reply.error(errno);
        }
        reply.opened(FileHandle(self.folders_opened.fetch_add(1, Relaxed)), FopenFlags::empty());
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        lock(&self.listings).remove(&handle.0);
        reply.ok();
    }

    fn readdir(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        if let Err(errno) = self.await_server() {
            return reply.error(errno);
        }
        let (tree, mut listings) = (&self.state().0, lock(&self.listings));
        if after == 0 {
            listings.remove(&handle.0);
        }
        let end = *listings.entry(handle.0).or_insert(tree.latest());
        match tree.list(ino, after).map(|entries| {
            entries
                .take_while(|entry| entry.0 <= end)
                .any(|(place, ino, kind, name)| reply.add(ino, place, kind, name))
        }) {
            Ok(_) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let (tree, pages) = &*self.state();
        let (nodes, page) = (tree.len() as u64 + FREE_NODES, PAGE as u32);
        match self.wait(pages.counts()) {
            Ok((used, free)) => reply.statfs(
                used + free,
                free,
                free,
                nodes,
                FREE_NODES,
                page,
                MAX_NAME_BYTES as u32,
                page,
            ),
            Err(errno) => reply.error(errno),
        }
    }
}
