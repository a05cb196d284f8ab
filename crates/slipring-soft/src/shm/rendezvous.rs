//! Meeting on an abstract Unix socket.

use std::os::fd::OwnedFd;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use slipring_fabric::{Error, Result};

use super::HalfPipe;

/// Why a rendezvous cannot be dialled. It holds for both ends.
pub const ELSEWHERE: &str = "the peer is on another host or in another network namespace";

/// Callers that can wait to be accepted. Only one of them is invited.
const BACKLOG: i32 = 16;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Whose processes may share memory with this one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admit {
    /// Only those of this user.
    SameUser,
    /// Any that holds the invitation.
    AnyUser,
}

impl Admit {
    fn check(self, socket: &OwnedFd) -> Result<()> {
        // Not through rustix, which cannot hold the process id, zero, of a peer in another namespace.
        let peer = getsockopt(socket, PeerCredentials);
        let user = peer.map_err(|e| Error::os("identify the peer's user", e))?.uid();
        if self == Self::AnyUser || user == rustix::process::geteuid().as_raw() {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "the peer runs as another user (uid {user}); share a key to allow that"
        )))
    }
}

/// Random bytes: the first half names the socket, which anyone on the host can see, and the second
/// half is the password.
#[derive(Debug, Clone, Copy)]
pub struct Invitation(pub [u8; 32]);

impl Invitation {
    fn address(&self) -> Result<SocketAddrUnix, Errno> {
        let digits: String = self.0[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        SocketAddrUnix::new_abstract_name(format!("slipring-{digits}").as_bytes())
    }

    fn password(&self) -> &[u8] {
        &self.0[16..]
    }

    /// Calls the rendezvous, without waiting for an answer.
    pub fn dial(&self, admit: Admit) -> Result<HalfPipe> {
        let socket = new_socket()?;
        match self.address().and_then(|address| net::connect(&socket, &address)) {
            Ok(()) => admit.check(&socket)?,
            Err(Errno::CONNREFUSED) => return Err(Error::Unavailable(ELSEWHERE.into())),
            Err(e) => return Err(Error::os("reach the peer's Unix socket", e)),
        }
        net::send(&socket, self.password(), SendFlags::NOSIGNAL)
            .map_err(|e| Error::os("write to the peer's Unix socket", e))?;
        HalfPipe::offer(socket)
    }
}

fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
        .map_err(|e| Error::os("create a Unix socket", e))
}

/// A socket that waits for one invited caller.
#[derive(Debug)]
pub struct Rendezvous {
    listener: OwnedFd,
    invitation: Invitation,
}

impl Rendezvous {
    /// Listens where `invitation` says.
    pub fn open(invitation: Invitation) -> Result<Self> {
        let listener = new_socket()?;
        let bound = invitation.address().and_then(|address| net::bind(&listener, &address));
        bound
            .and_then(|()| net::listen(&listener, BACKLOG))
            .map_err(|e| Error::os("listen on a Unix socket", e))?;
        Ok(Self { listener, invitation })
    }

    /// Takes the invited caller, which must already have dialled. Others are dropped unanswered.
    pub fn accept(self, admit: Admit) -> Result<HalfPipe> {
        for _ in 0..=BACKLOG {
            let socket = match net::accept_with(&self.listener, FLAGS) {
                Ok(socket) => socket,
                Err(Errno::AGAIN) => break,
                Err(e) => return Err(Error::os("accept on a Unix socket", e)),
            };
            let mut password = [0; 16];
            let read = net::recv(&socket, &mut password, RecvFlags::empty());
            if read == Ok((16, 16)) && password == self.invitation.password() {
                admit.check(&socket)?;
                return HalfPipe::offer(socket);
            }
        }
        Err(Error::Unavailable("the peer did not reach our Unix socket".into()))
    }
}
