//! What a connection needs to know of the lanes that carry it.

use std::time::Duration;

/// The kinds of lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LaneKind {
    /// The handshake's TCP socket, which every connection has or is replacing.
    Socket,
    /// A ring in shared memory.
    Shm,
    /// A queue pair. A connection can have one on each of several paths.
    Verbs,
}

/// Where a connection's new bytes go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// On the socket.
    Socket,
    /// On shared memory, or on the queue pair of the first path.
    Fast,
    /// On all queue pairs, once any other than the first has worked.
    Striped,
}

/// What the kernel knows of a TCP connection.
#[derive(Debug, Clone, Copy, Default)]
pub struct TcpState {
    /// If the kernel is repeating itself, how long it has had no answer. The host of a peer that is paused, or merely
    /// does not read, still answers.
    pub unanswered_for: Option<Duration>,
    /// Some of what was written has never left this host.
    pub has_unsent: bool,
    /// The other end's kernel has all that was written.
    pub is_acknowledged: bool,
    /// How much more that kernel would take. Linux says so from version 5.4.
    pub room: Option<usize>,
}

/// Facts that no event reports, so that a connection has to ask for them. Asking changes nothing.
pub trait Lanes {
    /// The state of the socket, if there is one.
    fn tcp_state(&self) -> Option<TcpState>;

    /// Whether `route` holds bytes that leave only when its lanes are polled again.
    fn is_congested(&self, route: Route) -> bool;

    /// Whether all that the queue pairs have taken lies in the peer's memory.
    fn queue_pairs_have_delivered(&self) -> bool;

    /// Whether a queue pair's next bytes wait for room in the peer's ring.
    fn queue_pair_waits_for_ring(&self) -> bool;

    /// Whether something of ours, such as a busy adapter, could explain a stream that does not move.
    fn may_be_holding_back(&self) -> bool;
}
