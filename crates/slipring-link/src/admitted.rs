//! What a channel asks for in its handshake, and what it gets.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use slipring_soft::shm::Pipe;

use crate::key::Secret;
use crate::spare::PipeName;

/// What a client says when it asks for a channel.
#[derive(Debug, Clone, Default)]
pub struct Call {
    /// Up to 900 bytes for the server.
    pub introduction: Vec<u8>,
    /// To resume a channel: the incarnation that must answer, and the channel's secret.
    pub resumes: Option<(u128, [u8; 16])>,
    /// How long the server has to greet, beyond the network's round trips, if that is less than the whole handshake has.
    pub greeting_timeout: Option<Duration>,
}

/// An admitted peer's socket, and the transports that both ends allow. A channel is built on it.
#[derive(Debug)]
#[non_exhaustive]
pub struct AdmittedSocket {
    /// The handshake's socket.
    pub socket: Arc<OwnedFd>,
    /// Our end of it.
    pub local_addr: SocketAddr,
    /// The peer's end.
    pub peer_addr: SocketAddr,
    /// The peer process's random identity.
    pub peer_incarnation: u128,
    /// The same for all connections that one process makes to one address of another. Unlike an incarnation, which
    /// anyone may learn and claim, it rests on a token that the client shows only to what answers at that address. So it
    /// says which channels may share memory and keys.
    pub pairing: u128,
    /// The peer echoes what `slipring ping` sends.
    pub peer_answers_pings: bool,
    /// The client's [`Call::introduction`].
    pub introduction: Vec<u8>,
    /// Shared memory, if that works.
    pub pipe: Option<Pipe>,
    /// Present if that may be [kept](crate::SparePipe::keep) for another channel.
    pub pipe_name: Option<PipeName>,
    /// Whether both ends have an adapter, and there is no shared memory.
    pub rdma: bool,
    /// Whether messages may travel on the socket.
    pub tcp: bool,
    /// Why each better transport is not possible.
    pub reason: String,
    pub(crate) proof: Option<[u8; 32]>,
    pub(crate) transcript: Vec<u8>,
}

impl AdmittedSocket {
    /// Whether it is to replace a channel's lost socket. Then it says nothing about transports.
    pub fn resumes(&self) -> bool {
        self.proof.is_some()
    }

    /// Whether the client has proved, in this handshake, that it knows `secret`.
    pub fn client_knows(&self, secret: &[u8; 16]) -> bool {
        self.proof
            .is_some_and(|proof| Secret::new(secret).verify("client", &self.transcript, &proof))
    }

    /// What a server that knows `secret` can answer, in this handshake only.
    pub fn countersign(&self, secret: &[u8; 16]) -> [u8; 32] {
        Secret::new(secret).prove("server", &self.transcript)
    }
}
