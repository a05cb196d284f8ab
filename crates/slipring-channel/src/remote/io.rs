//! What remote memory needs of the channel that carries its messages, and of the context around it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::lane::{LanePermit, RailEnd, Rails, SetupStep};
use crate::memory::Budget;
use crate::{Channel, Result, Slot, View};

/// Whether the peer can be reached through an adapter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AdapterUse {
    Working,
    Down,
    Unwanted,
}

/// One of the companion's paths. Remote memory makes its queue pairs between the same ports.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CompanionPath {
    /// Our end of it, once that has been chosen.
    pub(crate) site: Option<RailEnd>,
    /// It has answered since it was last in doubt.
    pub(crate) sound: bool,
}

/// The hidden channel that carries remote memory's messages, once and in order.
pub(crate) trait Companion<E> {
    /// The length of the next message, or `None` at the end of the stream. It fails with `WouldBlock` if none has come.
    fn next_message(&mut self, env: &mut E) -> Result<Option<usize>>;

    /// Takes the message whose length [`next_message`](Self::next_message) has just given.
    fn take_message(&mut self, len: usize, env: &mut E) -> View<'_>;

    /// Room for a message of `len` bytes. After `WouldBlock`, remote memory runs again when there may be some.
    fn reserve(&mut self, len: usize, env: &mut E) -> Result<Slot<'_>>;

    /// Sends what has been committed, without waiting for the next flush.
    fn send_now(&mut self, env: &mut E);

    /// Its paths, in the order by which both ends number them.
    fn paths(&self) -> impl Iterator<Item = CompanionPath>;

    /// Whether its messages can take any of several paths.
    fn is_striped(&self) -> bool;

    /// What its rails carry in the longest of their round trips.
    fn bdp_bytes(&self) -> usize;

    fn has_shared_memory(&self) -> bool;

    fn adapter_use(&self) -> AdapterUse;

    /// Counts no path as sound until it has answered again.
    fn doubt_paths(&mut self, env: &mut E);

    /// Has remote memory run again at `time`, or earlier.
    fn run_again_at(&mut self, time: Instant, env: &mut E);
}

/// The context's clock, settings and adapters. Each `channel` is the user's, and not its companion.
pub(crate) trait Environment {
    /// The time when the context last looked. It costs nothing, and may be a little old.
    fn now(&self) -> Instant;

    /// The exact time.
    fn read_clock(&self) -> Instant;

    /// The exact time in a simulation, and otherwise `None`.
    fn virtual_time(&self) -> Option<Instant>;

    fn random(&mut self) -> &mut fastrand::Rng;

    fn budget(&self) -> &Budget;

    /// How long a queue pair may take to connect.
    fn setup_timeout(&self) -> Duration;

    /// How long posted work may go with neither a completion nor an error, if there is a limit.
    fn stall_timeout(&self) -> Option<Duration>;

    fn rails(&self) -> &Rails;

    fn rails_mut(&mut self) -> &mut Rails;

    /// Whether all of the host's ports belong to one adapter.
    fn has_one_adapter(&self) -> bool;

    /// A place for a queue pair at `site`. After `None` a rail is made, and remote memory then runs again.
    fn permit(&mut self, channel: Channel, site: RailEnd) -> Result<Option<LanePermit>>;

    /// Runs `step` on another thread. Its result comes to `RemoteMemory::handle_prepared`, with `setup_id`.
    fn start_setup(&mut self, channel: Channel, setup_id: u64, step: SetupStep, deadline: Instant);

    /// Passes the file of a mirror to a peer on this host.
    fn pass_file(&mut self, channel: Channel, file: BorrowedFd<'_>) -> slipring_fabric::Result<()>;

    /// Takes the file that the peer has passed.
    fn take_file(&mut self, channel: Channel) -> slipring_fabric::Result<OwnedFd>;
}
