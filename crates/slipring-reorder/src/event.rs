//! What the reorderer tells its caller.

use crate::Flow;

/// What became of a number.
///
/// Every number given to an open flow causes exactly one of the first four: at once, or when its
/// gather queue is released. A call for one flow can release another's queue, so look at `flow`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The expected number came, and a run of numbers is now in order.
    Ready {
        /// The flow that moved on.
        flow: Flow,
        /// The first of the run, which follows the flow's last run.
        first: u32,
        /// The length of the run, at least 1. It may wrap past `u32::MAX`.
        count: u32,
    },
    /// The number came early and has been recorded, so the sender need not send it again.
    Held {
        /// The number's flow.
        flow: Flow,
        /// The number.
        number: u32,
    },
    /// The number is held already, or is one of the 2³¹ before the expected one.
    Duplicate {
        /// The number's flow.
        flow: Flow,
        /// The number.
        number: u32,
    },
    /// The number has been dropped, as it is beyond the window or the pool has no block for it.
    Refused {
        /// The number's flow.
        flow: Flow,
        /// The number, which must be sent again.
        number: u32,
    },
    /// The sender should repair the flow's gap: a number was refused, or the bitmap is over
    /// [`longest_bitmap`](crate::Config::longest_bitmap). It is raised once for each gap.
    ///
    /// [`missing`](crate::Reorderer::missing) lists the later gaps too.
    Nack {
        /// The flow that is stuck.
        flow: Flow,
        /// The number that it waits for.
        expected: u32,
    },
}
