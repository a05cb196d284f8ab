//! The control socket. A request is one line of JSON, and so is its answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::peer::Peer;
use super::{Command, Outcome, Report, live};
use crate::host::Directory;

/// The start of every control socket's abstract name.
pub(super) const PREFIX: &str = "slipring-control-";
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: u64 = 64 << 10;
/// Each has a thread while it is answered. More wait in the socket's backlog.
const MAX_CLIENTS: usize = 4;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Report,
    Steer(Command),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer {
    Report(Report),
    Done(Outcome),
    Refused(String),
}

/// A stream that times out as a whole, however its peer trickles.
struct Timed<'a>(&'a UnixStream, Instant);

impl Timed<'_> {
    fn left(&self) -> io::Result<Option<Duration>> {
        let left = self.1.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(Some(left)) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(self.left()?).and_then(|()| self.0.read(bytes))
    }
}

impl Write for Timed<'_> {
    /// The standard library sends without raising SIGPIPE.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(self.left()?).and_then(|()| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn write_line(stream: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Timed(stream, Instant::now() + PATIENCE).write_all(&line)
}

pub(super) fn read_line(stream: &UnixStream, limit: u64) -> io::Result<Vec<u8>> {
    let (stream, mut line) = (Timed(stream, Instant::now() + PATIENCE), Vec::new());
    BufReader::new(stream.take(limit)).read_until(b'\n', &mut line).map(|_| line)
}

#[derive(Debug)]
pub(crate) struct Server {
    listener: UnixListener,
    /// Each client's thread holds a clone.
    clients: Arc<()>,
}

impl Server {
    /// A process works without one, as in a sandbox that forbids it.
    pub(crate) fn open() -> Option<Self> {
        let bind = || {
            let number = u64::from_le_bytes(slipring_link::random().map_err(io::Error::other)?);
            let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!(
                "{PREFIX}{number:016x}"
            ))?)?;
            listener.set_nonblocking(true).map(|()| Self { listener, clients: Arc::default() })
        };
        let opened = live::wants_socket().is_ok_and(|wanted| wanted).then(bind)?;
        opened.inspect_err(|error| tracing::warn!(%error, "there is no control socket")).ok()
    }

    /// Takes a client if there is one. Returns `false` if the socket should rest before the next.
    pub(crate) fn accept(&self, directory: &Arc<Directory>) -> bool {
        if Arc::strong_count(&self.clients) > MAX_CLIENTS {
            return false;
        }
        let stream = match self.listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
        };
        if !Peer::of(&stream).is_ok_and(Peer::is_trusted) {
            // Nothing of a stranger's is read, and nothing waits for it.
            let refusal = Answer::Refused("only its own user and root may ask".into());
            let _ = stream.set_nonblocking(true).and_then(|()| write_line(&stream, &refusal));
            return true;
        }
        let (directory, place) = (directory.clone(), self.clients.clone());
        let thread = std::thread::Builder::new().name("slipring-control".into());
        thread.spawn(move || (serve(&stream, &directory).ok(), drop(place))).is_ok()
    }
}

fn serve(stream: &UnixStream, directory: &Directory) -> io::Result<()> {
    let answer = match serde_json::from_slice(&read_line(stream, MAX_REQUEST_BYTES)?) {
        Ok(Request::Report) => Answer::Report(directory.report()),
        Ok(Request::Steer(command)) => directory
            .steer(&command)
            .map_or_else(|error| Answer::Refused(error.to_string()), Answer::Done),
        Err(error) => Answer::Refused(format!("it does not know this request: {error}")),
    };
    write_line(stream, &answer)
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
