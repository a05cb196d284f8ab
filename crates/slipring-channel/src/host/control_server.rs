//! The control socket's server.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;

use super::directory::Directory;
use crate::operator::socket::{Answer, PREFIX, Request, read_line, write_line};
use crate::operator::{self, Peer};

const MAX_REQUEST_BYTES: u64 = 64 << 10;
/// Each has a thread while it is answered. More wait in the socket's backlog.
const MAX_CLIENTS: usize = 4;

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
        let opened = operator::wants_socket().is_ok_and(|wanted| wanted).then(bind)?;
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
