//! Choosing the route.
//!
//! A connection takes data from every lane, but sends by one route. To change routes by choice it waits until all is
//! acknowledged. When it loses a lane, it changes at once and sends again what is not.

use super::lanes::{LaneKind, Route};

/// Who wants a connection on TCP although it has a fast lane.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Holds {
    /// Our user or an operator.
    pub here: bool,
    /// The peer.
    pub by_peer: bool,
    /// It has left shared memory until a paused peer runs again.
    pub for_paused_peer: bool,
}

impl Holds {
    /// Whether either end has asked for TCP.
    #[inline]
    pub fn by_choice(self) -> bool {
        self.here || self.by_peer
    }
}

/// Which lanes a connection may use, and which it does.
#[derive(Debug)]
pub struct Router {
    route: Route,
    fast_lane: Option<LaneKind>,
    is_striped: bool,
    tcp_allowed: bool,
    holds: Holds,
    /// The kind of lane that the user was last told of.
    reported: Option<LaneKind>,
    moves: u64,
}

impl Router {
    pub(super) fn new() -> Self {
        Self {
            route: Route::Socket,
            fast_lane: None,
            is_striped: false,
            tcp_allowed: true,
            holds: Holds::default(),
            reported: None,
            moves: 0,
        }
    }

    /// Where new bytes go.
    #[inline]
    pub fn route(&self) -> Route {
        self.route
    }

    /// Where they should go.
    #[inline]
    pub fn wanted_route(&self) -> Route {
        let prefers_fast = self.holds == Holds::default() && self.fast_lane.is_some();
        match (prefers_fast || !self.tcp_allowed, self.is_striped) {
            (false, _) => Route::Socket,
            (true, false) => Route::Fast,
            (true, true) => Route::Striped,
        }
    }

    /// Whether it sends on `route`, and is not about to leave it.
    #[inline]
    pub fn stays_on(&self, route: Route) -> bool {
        self.route == route && self.wanted_route() == route
    }

    /// The kind of its working lane beside the socket, if it has one.
    #[inline]
    pub fn fast_lane(&self) -> Option<LaneKind> {
        self.fast_lane
    }

    /// Whether it sends on shared memory.
    #[inline]
    pub fn is_on_shm(&self) -> bool {
        self.route == Route::Fast && self.fast_lane == Some(LaneKind::Shm)
    }

    /// Whether its data travels on a lane that needs no socket.
    pub(super) fn runs_without_socket(&self) -> bool {
        self.fast_lane.is_some()
            && self.route != Route::Socket
            && self.wanted_route() != Route::Socket
    }

    /// Whether data may go on the socket. It may not if either end requires another transport.
    pub fn tcp_allowed(&self) -> bool {
        self.tcp_allowed
    }

    /// Who wants it on TCP.
    pub fn holds(&self) -> Holds {
        self.holds
    }

    /// What it sends on, as the user was last told. There is none while it connects, or waits for a required lane.
    pub fn reported(&self) -> Option<LaneKind> {
        self.reported
    }

    /// How often that has changed since it connected.
    pub fn moves(&self) -> u64 {
        self.moves
    }

    pub(super) fn holds_mut(&mut self) -> &mut Holds {
        &mut self.holds
    }

    pub(super) fn allow_tcp(&mut self, allowed: bool) {
        self.tcp_allowed = allowed;
        self.holds.here &= allowed;
    }

    pub(super) fn set_fast_lane(&mut self, kind: Option<LaneKind>) {
        self.fast_lane = kind;
    }

    /// From now on the fast route is striped. If the first path does not work, nothing can be on its way there.
    pub(super) fn start_striping(&mut self, first_path_works: bool) {
        self.is_striped = true;
        if !first_path_works && self.route == Route::Fast {
            self.take_wanted_route();
        }
    }

    /// Whether the route has lost its last lane with that of `path`.
    pub(super) fn is_stranded_without(&self, path: usize) -> bool {
        match self.route {
            Route::Fast => path == 0,
            Route::Striped => self.wanted_route() == Route::Socket && self.fast_lane.is_none(),
            Route::Socket => false,
        }
    }

    pub(super) fn take_wanted_route(&mut self) {
        self.route = self.wanted_route();
    }

    fn lane_in_use(&self) -> Option<LaneKind> {
        if self.route == Route::Socket { Some(LaneKind::Socket) } else { self.fast_lane }
    }

    /// Takes the route of a connection that has just come to work.
    pub(super) fn begin(&mut self) {
        self.take_wanted_route();
        self.reported = self.lane_in_use();
    }

    /// Returns whether the kind of lane has changed since the last call.
    pub(super) fn take_move(&mut self) -> bool {
        let has_moved = self.reported != self.lane_in_use();
        self.reported = self.lane_in_use();
        self.moves += u64::from(has_moved);
        has_moved
    }
}
