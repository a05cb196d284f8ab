//! Finding other processes' control sockets, and asking them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::operator::socket::{Answer, PREFIX, Request, read_line, write_line};
use crate::operator::{Command, Outcome, Peer, Report};

const MAX_ANSWER_BYTES: u64 = 64 << 20;
/// An empty object can stand for a whole channel, so the length alone does not bound our memory.
const MAX_ANSWER_OBJECTS: usize = 1 << 20;

/// A process that has a control socket. Anyone can make a socket that looks like one, so what it says is only its word.
#[derive(Debug, Clone)]
pub struct Process {
    pid: u32,
    name: String,
    /// Its network namespace, unless that is ours.
    namespace: Option<Arc<File>>,
}

fn namespace_of(process: &str) -> io::Result<u64> {
    Ok(fs::metadata(format!("/proc/{process}/ns/net"))?.ino())
}

impl Process {
    /// Those in our network namespace, by id.
    pub fn list() -> io::Result<Vec<Self>> {
        Self::beside("thread-self", None)
    }

    /// Those in every network namespace that we may enter, as root may those of containers.
    pub fn list_everywhere() -> io::Result<Vec<Self>> {
        let (mut seen, mut found) = (BTreeSet::from([namespace_of("thread-self")?]), Self::list()?);
        for entry in fs::read_dir("/proc")?.flatten() {
            if let Ok(pid) = entry.file_name().to_string_lossy().parse::<u32>()
                && namespace_of(&pid.to_string()).is_ok_and(|namespace| seen.insert(namespace))
            {
                found.extend(Self::in_namespace_of(pid).unwrap_or_default());
            }
        }
        found.sort_by_key(Self::pid);
        Ok(found)
    }

    /// The one with this id, which can be in another container if we are root.
    pub fn find(pid: u32) -> io::Result<Self> {
        let pick = |found: Vec<Self>| found.into_iter().find(|process| process.pid == pid);
        if let Some(process) = pick(Self::list()?) {
            return Ok(process);
        }
        let elsewhere = Self::in_namespace_of(pid).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                io::Error::new(error.kind(), format!("there is no process {pid}"))
            }
            kind => io::Error::new(
                kind,
                format!("only root can look for process {pid} in its container: {error}"),
            ),
        })?;
        let why = "it has made no Slipring channel or listener, or has SLIPRING_CONTROL=off";
        pick(elsewhere).ok_or_else(|| {
            io::Error::new(
                ErrorKind::NotFound,
                format!("process {pid} has no control socket; {why}"),
            )
        })
    }

    fn in_namespace_of(pid: u32) -> io::Result<Vec<Self>> {
        if namespace_of(&pid.to_string())? == namespace_of("thread-self")? {
            return Self::list();
        }
        let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
        socket_in(Some(&namespace))?;
        Self::beside(&pid.to_string(), Some(namespace.into()))
    }

    fn beside(process: &str, namespace: Option<Arc<File>>) -> io::Result<Vec<Self>> {
        let table = fs::read(format!("/proc/{process}/net/unix"))?;
        let table = String::from_utf8_lossy(&table);
        let names = table.lines().filter_map(|line| line.rsplit(' ').next()?.strip_prefix('@'));
        let found = BTreeSet::from_iter(names.filter(|name| name.starts_with(PREFIX)))
            .into_iter()
            .filter_map(|name| {
                let mut process = Self { pid: 0, name: name.into(), namespace: namespace.clone() };
                process.pid = Peer::of(&process.connect().ok()?).ok()?.pid?;
                // A forked child can keep the socket of a process that has gone.
                let probe =
                    rustix::process::test_kill_process(Pid::from_raw(process.pid.cast_signed())?);
                (probe != Err(Errno::SRCH)).then_some(process)
            });
        let mut found = Vec::from_iter(found);
        found.sort_by_key(Self::pid);
        Ok(found)
    }

    /// Its id in our namespace.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Asks it to describe itself.
    pub fn report(&self) -> io::Result<Report> {
        let Answer::Report(report) = self.ask(&Request::Report)? else {
            return Err(ErrorKind::InvalidData.into());
        };
        Ok(Report { pid: self.pid, ..report })
    }

    /// Has it carry out a command.
    pub fn steer(&self, command: &Command) -> io::Result<Outcome> {
        let Answer::Done(outcome) = self.ask(&Request::Steer(command.clone()))? else {
            return Err(ErrorKind::InvalidData.into());
        };
        Ok(outcome)
    }

    fn connect(&self) -> io::Result<UnixStream> {
        let socket = socket_in(self.namespace.as_deref())?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.name.as_bytes())?)?;
        let stream = UnixStream::from(socket);
        stream.set_nonblocking(false).map(|()| stream)
    }

    fn ask(&self, request: &Request) -> io::Result<Answer> {
        let stream = self.connect()?;
        // A refusal can come before the request has been read.
        let sent = write_line(&stream, request);
        let line = read_line(&stream, MAX_ANSWER_BYTES).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => {
                io::Error::new(ErrorKind::TimedOut, "it does not answer; it may be stopped")
            }
            _ => error,
        })?;
        let objects = line.iter().filter(|byte| matches!(byte, b'{' | b'[')).count();
        if line.len() as u64 == MAX_ANSWER_BYTES || objects > MAX_ANSWER_OBJECTS {
            return Err(io::Error::new(ErrorKind::InvalidData, "its answer is too long"));
        }
        match (serde_json::from_slice(&line), sent) {
            (Ok(Answer::Refused(why)), _) => Err(io::Error::new(ErrorKind::PermissionDenied, why)),
            (Ok(answer), _) => Ok(answer),
            (Err(_), _) if line.is_empty() => {
                Err(io::Error::new(ErrorKind::ConnectionReset, "it has gone"))
            }
            (Err(error), sent) => Err(sent.err().unwrap_or(error.into())),
        }
    }
}

/// A socket belongs to the namespace that it was made in, so only a short-lived thread has to go there.
fn socket_in(namespace: Option<&File>) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let make = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None);
    let Some(namespace) = namespace else { return Ok(make()?) };
    let visit = || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .and_then(|()| make())
    };
    let made = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, visit).map(|thread| thread.join())
    })?;
    Ok(made.map_err(|_| ErrorKind::Other)??)
}
