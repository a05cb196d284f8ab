//! Waiting for a channel's remote memory. Any number of tasks can, each for its own news.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{self, Poll, ready};

use slipring_channel::remote::News;
use slipring_channel::{Channel, Context, Error, Result, Section};
use tokio::task::coop;

use super::Endpoint;

/// What a task waits for. The channel's end wakes them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    News(News),
    /// Only that end.
    End(u64),
}

impl Topic {
    pub(crate) fn end() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self::End(NEXT.fetch_add(1, Relaxed))
    }
}

impl Endpoint {
    /// Does something to the channel's remote memory that never has to wait. Unless it is `urgent`, the driver
    /// sends it, after the tasks that are ready have added their own.
    pub(crate) fn with_memory<T>(
        &self,
        urgent: bool,
        act: impl FnOnce(&mut Context, Channel) -> T,
    ) -> io::Result<T> {
        let mut shard = self.shard.lock();
        shard.note_use();
        shard.context()?;
        let result = act(&mut shard.state.context, self.channel);
        shard.use_memory(self.channel);
        if urgent {
            // It fails only where `act` has.
            let _ = shard.state.context.flush();
        }
        Ok(result)
    }

    /// Repeats `attempt` until it gives anything but [`Error::WouldBlock`]. A task that is `alone` may spin.
    pub(crate) fn poll_memory<T>(
        &self,
        cx: &mut task::Context<'_>,
        (topic, alone): (Topic, bool),
        mut attempt: impl FnMut(&mut Context, Channel) -> Result<T>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(cx));
        // Declared first, so that it is not dropped under the lock.
        let _old_waker;
        let mut shard = self.shard.lock();
        shard.note_use();
        _old_waker = shard.take_memory_waker(self.channel, topic);
        if shard.is_exiting() {
            return Poll::Pending;
        }
        let mut result = attempt(shard.context()?, self.channel);
        if matches!(result, Err(Error::WouldBlock)) && (alone || self.is_off_worker()) {
            let mut luck = std::mem::take(shard.memory_luck(self.channel));
            (shard, result) = self.try_luck(shard, &mut luck, attempt)?;
            *shard.memory_luck(self.channel) = luck;
        }
        if matches!(result, Err(Error::WouldBlock)) {
            shard.wait_for_memory(self.channel, topic, cx.waker().clone());
            return Poll::Pending;
        }
        budget.made_progress();
        Poll::Ready(Ok(result?))
    }

    /// Stops waiting for `topics`, and has the last word on them. It can be called from `drop`.
    pub(crate) fn stop_waiting<const N: usize>(
        self: &std::sync::Arc<Self>,
        topics: [Topic; N],
        act: impl FnOnce(&mut Context, Channel) + 'static,
    ) {
        let this = self.clone();
        Section::outside(move || {
            let _old_wakers;
            let mut shard = this.shard.lock();
            shard.note_use();
            _old_wakers = topics.map(|topic| shard.take_memory_waker(this.channel, topic));
            act(&mut shard.state.context, this.channel);
        });
    }
}
