//! What each process and thread has sent.
//!
//! A process counts in a sealed memfd, which a reader finds among its descriptors. So reading costs it nothing,
//! works while it is stopped, and is open to its own user and to root.

mod meter;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(crate) use meter::{Meter, own_posts, table};
use serde::Serialize;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Cgroup;

const NAME: &str = "slipring-traffic";
const ROWS: usize = 512;
/// Row 0 is the header: its kind is this, its id is the process's, and it has the counts that have no row.
const VERSION: u64 = u64::from_le_bytes(*b"traffic1");
const THREAD: u64 = 1;
const TENANT: u64 = 2;

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Row {
    /// Zero while it is free.
    kind: u64,
    id: u64,
    bytes: u64,
    posts: u64,
    name: [u8; 16],
    _rest: [u64; 2],
}

/// What a process has sent.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its name.
    pub program: String,
    /// Its cgroup now.
    pub cgroup: Cgroup,
    /// The broker that has counted this, or none if the process has.
    pub broker: Option<u32>,
    /// Bytes, with those of threads that have ended.
    pub bytes: u64,
    /// Work requests, or a channel's batches.
    pub posts: u64,
    /// Its living threads that have sent. A broker cannot tell them apart.
    pub threads: Vec<Thread>,
}

/// What a thread has sent.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Thread {
    /// Its id, in its own PID namespace.
    pub tid: u32,
    /// Its name.
    pub name: String,
    /// Bytes.
    pub bytes: u64,
    /// Work requests, or a channel's batches.
    pub posts: u64,
}

/// Reads the counts of every process that we may look into, and those that such a broker keeps.
pub fn read() -> Vec<Process> {
    let folders = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok());
    pids.flat_map(|pid| counted_by(pid).unwrap_or_default()).collect()
}

fn folder(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

fn counted_by(pid: u32) -> Option<Vec<Process>> {
    let wanted = PathBuf::from(format!("/memfd:{NAME} (deleted)"));
    let paths = fs::read_dir(folder(pid).join("fd")).ok()?.flatten().map(|file| file.path());
    let mut tables = paths.filter(|path| fs::read_link(path).is_ok_and(|target| target == wanted));
    // A forked child also has its parent's.
    let rows =
        tables.find_map(|path| rows(&path).filter(|rows| Some(rows[0].id) == inner_pid(pid)))?;

    let threads = rows.iter().filter(|row| row.kind == THREAD);
    let mut own = describe(pid, None, &rows[0])?;
    for Row { id, bytes, posts, name, .. } in threads.copied() {
        let name = String::from_utf8_lossy(name.split(|&byte| byte == 0).next()?).into();
        (own.bytes, own.posts) = (own.bytes.wrapping_add(bytes), own.posts.wrapping_add(posts));
        own.threads.push(Thread { tid: id as u32, name, bytes, posts });
    }
    let tenants = rows.iter().filter(|row| row.kind == TENANT);
    let tenants = tenants.filter_map(|row| describe(row.id as u32, Some(pid), row));
    Some(std::iter::once(own).chain(tenants).filter(|process| process.posts > 0).collect())
}

fn rows(path: &Path) -> Option<Vec<Row>> {
    let nonblocking = rustix::fs::OFlags::NONBLOCK.bits() as i32;
    let file = File::options().read(true).custom_flags(nonblocking).open(path).ok()?;
    // Only memory has seals, so reading cannot hang.
    rustix::fs::fcntl_get_seals(&file).ok()?;
    let mut rows = vec![Row::new_zeroed(); ROWS];
    file.read_exact_at(rows.as_mut_bytes(), 0).ok()?;
    (rows[0].kind == VERSION).then_some(rows)
}

/// A process's id in its own namespace.
fn inner_pid(pid: u32) -> Option<u64> {
    let status = String::from_utf8_lossy(&fs::read(folder(pid).join("status")).ok()?).into_owned();
    let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    ids.map_or(Some(pid.into()), |ids| ids.split_whitespace().last()?.parse().ok())
}

fn describe(pid: u32, broker: Option<u32>, row: &Row) -> Option<Process> {
    let program =
        String::from_utf8_lossy(&fs::read(folder(pid).join("comm")).ok()?).trim_end().into();
    let (cgroup, Row { bytes, posts, .. }) = (Cgroup::of(&folder(pid)).ok()?, *row);
    Some(Process { pid, program, cgroup, broker, bytes, posts, threads: Vec::new() })
}
