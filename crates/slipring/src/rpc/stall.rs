//! Noticing that a client has stopped sending, or stopped reading.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::memory::Waiting;
use super::wire::FRAME_BYTES;
use super::{Error, ErrorKind, Result};
use crate::reactor::within;

const TICK: Duration = Duration::from_secs(1);
/// The first may come at once, so these take at least three seconds. We count ticks and do not read the clock, so
/// that a time for which our own thread is held up counts as only one.
const STALLED_TICKS: u32 = 4;

/// Watches one direction of a connection. It has stalled when less than a frame moves in three seconds.
#[derive(Default)]
pub(super) struct StallTimer {
    /// It outlasts a wait, so that a busy connection makes only one for each tick.
    tick: Option<BoxFuture<'static, io::Result<Option<()>>>>,
    quiet_ticks: u32,
    /// The bytes that had moved when those ticks began.
    start_bytes: u64,
}

impl StallTimer {
    /// Whether a tick has just found the direction stalled. `moved_bytes` is a running total.
    #[inline]
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        is_waiting: bool,
        moved_bytes: u64,
    ) -> bool {
        (is_waiting || self.tick.is_some()) && self.poll_ticks(cx, is_waiting, moved_bytes)
    }

    /// Waits for the next `step` of something that the client sends, for which memory is held. It gives up if the client stalls while
    /// others wait for memory.
    pub(super) async fn unless_stalled<T>(
        &mut self,
        moved_bytes: impl Fn() -> u64,
        step: impl Future<Output = T>,
    ) -> Result<T> {
        let mut step = pin!(step);
        poll_fn(|cx| {
            if let Poll::Ready(value) = step.as_mut().poll(cx) {
                Poll::Ready(Ok(value))
            } else if self.poll(cx, true, moved_bytes()) && Waiting::count() > 0 {
                let why = "the client stopped sending while others waited for the server's memory";
                Poll::Ready(Err(Error::after(ErrorKind::TimedOut, why)))
            } else {
                Poll::Pending
            }
        })
        .await
    }

    fn poll_ticks(&mut self, cx: &mut Context<'_>, is_waiting: bool, moved_bytes: u64) -> bool {
        if !is_waiting || moved_bytes.saturating_sub(self.start_bytes) >= FRAME_BYTES as u64 {
            (self.quiet_ticks, self.start_bytes) = (0, moved_bytes);
        }
        let mut has_stalled = false;
        loop {
            let tick = self.tick.get_or_insert_with(|| within(TICK, pending()).boxed());
            let Poll::Ready(ticked) = tick.poll_unpin(cx) else { return has_stalled };
            self.tick = None;
            // If there is no descriptor for a timer, the next poll tries again.
            if !is_waiting || ticked.is_err() {
                return has_stalled;
            }
            self.quiet_ticks = self.quiet_ticks.saturating_add(1);
            has_stalled = self.quiet_ticks >= STALLED_TICKS;
        }
    }
}
