//! Waiting for a channel's remote memory. Any number of tasks can, each for its own news.

use std::io;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use slipring_channel::runtime::DeferDrops;
use slipring_channel::{Channel, Context, Error, Result};
use tokio::task::coop;

use super::endpoint::Endpoint;
use super::shard::Topic;
use super::spin::SpinBudget;

impl Endpoint {
    /// Does something to the channel's remote memory that never has to wait. Unless it is `urgent`, the driver
    /// sends it, after the tasks that are ready have added their own.
    pub(crate) fn with_memory<T>(
        &self,
        urgent: bool,
        act: impl FnOnce(&mut Context, Channel) -> T,
    ) -> io::Result<T> {
        let mut shard = self.shard.lock_for_task();
        let result = act(shard.context()?, self.id);
        shard.use_memory(self.id);
        if urgent {
            // It fails only where `act` has.
            let _ = shard.context_at_any_time().transmit();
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
        let mut shard = self.shard.lock_for_task();
        _old_waker = shard.take_memory_waker(self.id, topic);
        if self.shard.is_exiting() {
            return Poll::Pending;
        }
        let mut result = attempt(shard.context()?, self.id);
        if matches!(result, Err(Error::WouldBlock))
            && (alone || self.shard.caller_is_off_worker())
            && let Some(mut time) =
                SpinBudget::new(&self.shard, false, shard.memory_spin_policy(self.id))
        {
            let mut policy = std::mem::take(shard.memory_spin_policy(self.id));
            while matches!(result, Err(Error::WouldBlock)) && !shard.has_woken() {
                // Others may need the lock, and so may the peer if it is in this process.
                drop(shard);
                let has_time = time.may_repeat(&mut policy) && !self.shard.is_contended();
                shard = self.shard.lock_for_task();
                if self.shard.is_exiting() {
                    return Poll::Pending;
                }
                shard.poll()?;
                result = attempt(shard.context()?, self.id);
                if !has_time {
                    break;
                }
            }
            policy.record(!matches!(result, Err(Error::WouldBlock)));
            *shard.memory_spin_policy(self.id) = policy;
        }
        if matches!(result, Err(Error::WouldBlock)) {
            shard.wait_for_memory(self.id, topic, cx.waker().clone());
            return Poll::Pending;
        }
        budget.made_progress();
        Poll::Ready(Ok(result?))
    }

    /// Stops waiting for `topics`, and has the last word on them. It can be called from `drop`.
    pub(crate) fn stop_waiting<const N: usize>(
        self: &Arc<Self>,
        topics: [Topic; N],
        act: impl FnOnce(&mut Context, Channel) + 'static,
    ) {
        let this = self.clone();
        DeferDrops::outside(move || {
            let _old_wakers;
            let mut shard = this.shard.lock_for_task();
            _old_wakers = topics.map(|topic| shard.take_memory_waker(this.id, topic));
            act(shard.context_at_any_time(), this.id);
        });
    }
}
