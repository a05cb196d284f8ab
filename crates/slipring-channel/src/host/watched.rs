//! What the housekeeper does for others: standing in for an event loop that has stopped, as a kernel goes on for a blocked
//! process, and closing the channels of a context that has been dropped.

use std::fmt::Debug;
use std::os::fd::AsFd;

/// What a stand-in should do next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StandIn {
    /// The owner runs, so nothing is needed.
    NotNeeded,
    /// Call again at once.
    PollAgain,
    /// Call again when the descriptor is readable.
    WaitForFd,
}

/// Something that its owner's event loop polls, and that another thread can poll instead.
pub trait Watched: Send + Sync {
    /// Whether the owner has run since the last call. It is asked once a second.
    fn has_run(&self) -> bool;

    /// Does the owner's work, unless the owner has run since it was last asked. It must not block.
    fn stand_in(&self) -> StandIn;

    /// Takes the last turns of a process that is exiting: see [`Context::wind_down`](crate::Context::wind_down).
    fn wind_down(&self) -> ExitProgress {
        ExitProgress { may_sleep: true, may_exit: true, is_done: true }
    }
}

/// How far the channels of a context have come in closing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExitProgress {
    /// There is nothing to do until its descriptor is readable.
    pub may_sleep: bool,
    /// Nothing would be lost if the process exited now.
    pub may_exit: bool,
    /// Every channel has said goodbye, or failed.
    pub is_done: bool,
}

/// A context whose channels have all been released. Its descriptor turns readable when it can go on.
pub(crate) trait Closing: AsFd + Debug + Send {
    /// Takes a turn at delivering their messages.
    fn wind_down(&mut self) -> ExitProgress;
}
