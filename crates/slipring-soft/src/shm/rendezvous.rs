//! Meeting on a Unix socket: an abstract one, or one in a folder.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix};
use slipring_fabric::{Error, Result};

use super::HalfPipe;
use super::folder::{FileId, Folder, FolderSocket, NAME_PREFIX};
use super::socket::{self, FLAGS};

/// Why a rendezvous cannot be dialled. It holds for both ends.
pub const ELSEWHERE: &str = "the peer is on another host or in another network namespace \
    (on one host, mount one folder in both containers and name it in SLIPRING_SOCKET_DIR)";

/// Callers that can wait to be accepted. Only one of them is invited.
const BACKLOG: i32 = 16;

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
            "the peer runs as another user (uid {user}); share a key or SLIPRING_SOCKET_DIR to allow that"
        )))
    }
}

/// Random bytes: the first half names the socket, which anyone on the host can see, and the second
/// half is the password.
#[derive(Debug, Clone, Copy)]
pub struct Invitation(pub [u8; 32]);

impl Invitation {
    fn name(&self) -> String {
        let digits: String = self.0[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{NAME_PREFIX}{digits}")
    }

    fn address(&self) -> Result<SocketAddrUnix, Errno> {
        SocketAddrUnix::new_abstract_name(self.name().as_bytes())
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
        greet(socket, self.password())
    }

    /// Like [`dial`](Self::dial), for a rendezvous that is [also in a folder](Rendezvous::also_in). If `folder` is another one, it
    /// tries the abstract socket.
    pub fn dial_in(&self, folder: &Path, ticket: FolderTicket, admit: Admit) -> Result<HalfPipe> {
        match Folder::open(folder)?.dial(&self.name(), ticket.file())? {
            Some(socket) => greet(socket, ticket.password()),
            None => self.dial(admit),
        }
    }
}

fn greet(socket: OwnedFd, password: &[u8]) -> Result<HalfPipe> {
    net::send(&socket, password, SendFlags::NOSIGNAL)
        .map_err(|e| Error::os("write to the peer's Unix socket", e))?;
    HalfPipe::offer(socket)
}

/// What a caller needs to meet in a folder: the identity of the socket's file, and then a password.
///
/// That is not the invitation's, which goes to whoever has the abstract name in the caller's namespace.
#[derive(Debug, Clone, Copy)]
pub struct FolderTicket(pub [u8; 32]);

impl FolderTicket {
    fn file(&self) -> FileId {
        FileId(*self.0.first_chunk().expect("a ticket has 32 bytes"))
    }

    fn password(&self) -> &[u8] {
        &self.0[16..]
    }
}

fn new_socket() -> Result<OwnedFd> {
    socket::new_socket().map_err(|e| Error::os("create a Unix socket", e))
}

/// A socket that waits for one invited caller.
#[derive(Debug)]
pub struct Rendezvous {
    listener: OwnedFd,
    in_folder: Option<(FolderSocket, FolderTicket)>,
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
        Ok(Self { listener, in_folder: None, invitation })
    }

    /// Listens in `folder` too, for a caller of any user. `password` must be random.
    pub fn also_in(&mut self, folder: &Path, password: [u8; 16]) -> Result<FolderTicket> {
        let socket = Folder::open(folder)?.listen(self.invitation.name(), BACKLOG)?;
        let ticket = FolderTicket(zerocopy::transmute!([socket.id.0, password]));
        self.in_folder = Some((socket, ticket));
        Ok(ticket)
    }

    /// Takes the invited caller, which must already have dialled. Others are dropped unanswered.
    pub fn accept(self, admit: Admit) -> Result<HalfPipe> {
        if let Some((socket, ticket)) = &self.in_folder
            && let Some(caller) = find_caller(&socket.listener, ticket.password())?
        {
            return HalfPipe::offer(caller);
        }
        let caller = find_caller(&self.listener, self.invitation.password())?
            .ok_or_else(|| Error::Unavailable("the peer did not reach our Unix socket".into()))?;
        admit.check(&caller)?;
        HalfPipe::offer(caller)
    }
}

/// The first who waits at `listener` and has sent `password`.
fn find_caller(listener: &OwnedFd, password: &[u8]) -> Result<Option<OwnedFd>> {
    for _ in 0..=BACKLOG {
        let socket = match net::accept_with(listener, FLAGS) {
            Ok(socket) => socket,
            Err(Errno::AGAIN) => break,
            Err(e) => return Err(Error::os("accept on a Unix socket", e)),
        };
        let mut said = [0; 16];
        if net::recv(&socket, &mut said, RecvFlags::empty()) == Ok((16, 16)) && said == password {
            return Ok(Some(socket));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixListener, UnixStream};
    use std::time::{Duration, SystemTime};

    use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};

    use super::*;

    fn invitation() -> Invitation {
        Invitation(std::array::from_fn(|_| fastrand::u8(..)))
    }

    #[test]
    fn socket_that_another_has_put_in_our_place_is_told_nothing() {
        let (folder, invitation) = (tempfile::tempdir().unwrap(), invitation());
        let mut rendezvous = Rendezvous::open(invitation).unwrap();
        let ticket = rendezvous.also_in(folder.path(), [7; 16]).unwrap();
        let path = folder.path().join(invitation.name());
        std::fs::rename(&path, folder.path().join("moved")).unwrap();
        let impostor = UnixListener::bind(&path).unwrap();

        let error = invitation.dial_in(folder.path(), ticket, Admit::SameUser).unwrap_err();
        assert!(error.to_string().contains("has replaced the socket"), "{error}");
        impostor.set_nonblocking(true).unwrap();
        assert!(impostor.accept().is_err());
    }

    #[test]
    fn password_of_the_abstract_socket_opens_nothing_in_the_folder() {
        let (folder, invitation) = (tempfile::tempdir().unwrap(), invitation());
        let mut rendezvous = Rendezvous::open(invitation).unwrap();
        rendezvous.also_in(folder.path(), [7; 16]).unwrap();
        let relay = UnixStream::connect(folder.path().join(invitation.name())).unwrap();
        let _relay = greet(relay.into(), invitation.password()).unwrap();
        assert!(rendezvous.accept(Admit::AnyUser).is_err());
    }

    #[test]
    fn only_dead_sockets_of_ours_are_swept_and_a_meeting_leaves_none() {
        let folder = tempfile::tempdir().unwrap();
        let [dead, live, foreign] = [invitation().name(), invitation().name(), "other.sock".into()];
        let _listeners = [&dead, &live, &foreign].map(|name| {
            let (path, long_ago) =
                (folder.path().join(name), SystemTime::now() - Duration::from_secs(5));
            let listener = UnixListener::bind(&path).unwrap();
            let time = Timespec::try_from(long_ago.duration_since(SystemTime::UNIX_EPOCH).unwrap())
                .unwrap();
            let times = Timestamps { last_access: time, last_modification: time };
            utimensat(CWD, &path, &times, AtFlags::empty()).unwrap();
            (*name == live).then_some(listener)
        });

        Folder::open(folder.path()).unwrap().sweep();
        let invitation = invitation();
        let mut rendezvous = Rendezvous::open(invitation).unwrap();
        let ticket = rendezvous.also_in(folder.path(), [7; 16]).unwrap();
        let guest = invitation.dial_in(folder.path(), ticket, Admit::SameUser).unwrap();
        let _pipes = (
            rendezvous.accept(Admit::SameUser).unwrap().finish().unwrap(),
            guest.finish().unwrap(),
        );

        let names =
            std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
        names.sort();
        assert_eq!(names, [foreign, live]);
    }
}
