//! A Unix socket that carries one JSON value in each packet, with descriptors.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use slipring_fabric::{Error, Result};

const MAX_BYTES: usize = 32 << 10;
const MAX_FILES: usize = 3;
/// How long a broker may take to accept, and over its first answer. Until then it holds none of a tenant's memory, so
/// the tenant can give up.
pub(crate) const SOCKET_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const HUNG_UP: &str = "the connection between tenant and broker has ended";

/// What a call gives, or why it was refused.
pub(crate) type Answer<T> = Result<T, String>;

#[derive(Debug)]
pub(crate) struct Socket(pub(crate) OwnedFd);

impl Socket {
    pub(crate) fn new() -> Result<Self, Errno> {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
            .map(Self)
    }

    pub(crate) fn pair() -> Result<(Self, Self)> {
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
            .map(|(a, b)| (Self(a), Self(b)))
            .map_err(|e| Error::os("create a socket pair", e))
    }

    pub(crate) fn connect(path: &Path) -> Result<Self, Errno> {
        let (socket, address) = (Self::new()?, SocketAddrUnix::new(path)?);
        // This limits the wait for a listener whose backlog is full.
        set_socket_timeout(&socket, Timeout::Send, Some(SOCKET_TIMEOUT))?;
        retry_on_intr(|| net::connect(&socket, &address)).map(|()| socket)
    }

    /// Never waits. An honest peer leaves at most one packet unread.
    pub(crate) fn send(&self, value: &impl Serialize, files: &[BorrowedFd<'_>]) -> Result<()> {
        let bytes = serde_json::to_vec(value).map_err(|e| Error::os("encode a call", e))?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        match net::sendmsg(self, &[IoSlice::new(&bytes)], &mut control, flags) {
            Err(Errno::PIPE | Errno::CONNRESET) => Err(Error::Unavailable(HUNG_UP.into())),
            sent => sent.map(drop).map_err(|e| Error::os("write to the broker's socket", e)),
        }
    }

    /// The next packet. Without `wait`, or after a timeout, there may be none.
    pub(crate) fn receive<T: DeserializeOwned>(
        &self,
        wait: bool,
    ) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [0; MAX_BYTES]);
        let flags =
            RecvFlags::CMSG_CLOEXEC | if wait { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        let len = loop {
            match net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags) {
                Err(Errno::AGAIN) => return Ok(None),
                // A reset is reported once, before the packet that may explain it.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Ok(packet) if packet.bytes > 0 => break packet.bytes.min(MAX_BYTES),
                _ => return Err(Error::Unavailable(HUNG_UP.into())),
            }
        };
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = message {
                files.extend(passed);
            }
        }
        let value = serde_json::from_slice(&bytes[..len]);
        value
            .map(|value| Some((value, files)))
            .map_err(|_| Error::Invalid("a call or its answer is malformed"))
    }

    /// Waits for the answer as long as the broker lives, as a system call would.
    pub(crate) fn answer<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        match self.receive::<Answer<T>>(true)? {
            Some((Ok(value), files)) => Ok((value, files)),
            Some((Err(why), _)) => Err(Error::Unavailable(format!("the broker refuses: {why}"))),
            None => Err(Error::Unavailable("the broker does not answer".into())),
        }
    }

    pub(crate) fn reply(&self, result: Result<impl Serialize>) -> Result<()> {
        self.send(&result.map_err(|error| error.to_string()), &[])
    }

    pub(crate) fn hang_up(&self) {
        let _ = net::shutdown(self, net::Shutdown::Both);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
