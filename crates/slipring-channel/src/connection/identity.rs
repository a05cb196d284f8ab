use std::net::SocketAddr;

use crate::event::Channel;
use crate::resources::PeerId;

/// Who a connection is, and whom it leads to. A companion has the same as the connection that it accompanies.
#[derive(Debug, Clone, Default)]
pub(crate) struct Identity {
    pub(crate) channel: Channel,
    /// Names the channel to operators.
    pub(crate) serial: u64,
    pub(crate) peer: PeerId,
    pub(crate) peer_addr: Option<SocketAddr>,
    pub(crate) local_addr: Option<SocketAddr>,
    /// Names the peer's process, which a resumed socket must reach again.
    pub(crate) incarnation: u128,
    /// Names the two processes together.
    pub(crate) pairing: u128,
    /// The peer echoes what `slipring ping` sends.
    pub(crate) answers_pings: bool,
    /// Why the handshake ruled out each better transport.
    pub(crate) reason: String,
    /// Present if its shared memory can serve another channel afterwards.
    pub(crate) pipe_name: Option<slipring_link::PipeName>,
}
