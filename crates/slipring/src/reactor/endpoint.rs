//! One channel as a task uses it.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll, Wake, Waker, ready};

use std::{fmt, io};

use slipring_channel::runtime::{ChannelGuard, DeferDrops, SharedChannel, SpinPolicy, Waiter};
use slipring_channel::{Channel, Context, Error, Result, Status};
use tokio::sync::Notify;
use tokio::task::coop;

use super::paused_clock::hold_paused_clock;
use super::readiness::watch_socket;
use super::shard::Shard;
use super::spin::SpinBudget;

/// Looks at a ring between two readings of the clock.
const LOOKS_PER_READING: u32 = 32;

/// Wakes all tasks that wait for a channel's readiness.
#[derive(Debug, Default)]
struct Broadcast(Notify);

impl Wake for Broadcast {
    fn wake(self: Arc<Self>) {
        self.0.notify_waiters();
    }
}

/// Dropping it releases the channel.
pub(crate) struct Endpoint {
    channel: SharedChannel,
    pub(super) id: Channel,
    pub(super) shard: Arc<Shard>,
    readiness: OnceLock<Arc<Broadcast>>,
    /// Requests for remote memory whose results have not been taken.
    pub(crate) transfers: AtomicUsize,
}

impl Endpoint {
    pub(super) fn new(
        shard: Arc<Shard>,
        make: impl FnOnce(&mut Context) -> Result<Channel>,
    ) -> io::Result<Self> {
        let mut locked = shard.lock_for_task();
        let context = locked.context()?;
        let id = make(context)?;
        let channel = context.share(id)?;
        context.transmit()?;
        locked.add(id, channel.clone());
        drop(locked);
        Ok(Self { channel, id, shard, readiness: OnceLock::new(), transfers: AtomicUsize::new(0) })
    }

    /// Does something that needs the context, and never has to wait.
    pub(crate) fn with_context<T>(
        &self,
        act: impl FnOnce(&mut Context, Channel) -> Result<T>,
    ) -> io::Result<T> {
        let mut shard = self.shard.lock_for_task();
        let context = shard.context()?;
        let result = act(context, self.id);
        context.transmit()?;
        Ok(result?)
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        Ok(self.shard.lock().context()?.status(self.id)?)
    }

    /// Notes that the program has been given the connection. If the process exits before that, the peer is reset.
    pub(crate) fn note_accepted(&self) {
        self.shard.lock().note_accepted(self.id);
    }

    /// Ends our stream: with an error for the peer if there is a `failure`. It can be called from `drop`.
    pub(crate) fn end(self: &Arc<Self>, failure: Option<&'static str>) {
        let this = self.clone();
        DeferDrops::outside(move || {
            let mut shard = this.shard.lock_for_task();
            let context = shard.context_at_any_time();
            let ended = match failure {
                Some(why) => context.abort(this.id, why),
                None => context.finish(this.id),
            };
            // The channel may have ended already.
            let _ = ended.and_then(|()| context.transmit());
        });
    }

    /// Unlocks the channel, and has the context do what could not be done without it.
    #[inline(always)]
    fn unlock(&self, channel: ChannelGuard<'_>) {
        if channel.unlock() {
            self.follow_up();
        }
    }

    #[inline(never)]
    fn follow_up(&self) {
        let mut shard = self.shard.lock_for_task();
        // That fails only in a forked child, which could not have locked the channel.
        let _ = shard.context_at_any_time().follow_up(self.id);
    }

    /// Does something under the channel's own lock, once.
    #[inline]
    pub(crate) fn try_now<T>(
        &self,
        attempt: impl FnOnce(&mut ChannelGuard<'_>) -> Result<T>,
    ) -> io::Result<T> {
        let mut channel = self.channel.lock()?;
        if self.shard.is_exiting() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.shard.check_running()?;
        let result = attempt(&mut channel);
        self.unlock(channel);
        match result {
            // Callers that retry see this often, and it needs no text.
            Err(Error::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
            result => Ok(result?),
        }
    }

    /// Gives back what the channel has lent, even if the runtime has shut down meanwhile.
    #[inline]
    pub(crate) fn give_back<T>(
        &self,
        act: impl FnOnce(&mut ChannelGuard<'_>) -> Result<T>,
    ) -> io::Result<T> {
        let mut channel = self.channel.lock()?;
        let result = act(&mut channel);
        self.unlock(channel);
        Ok(result?)
    }

    /// Repeats `attempt` until it gives anything but [`Error::WouldBlock`], and sends what it has written. It spins first if
    /// there is a `policy`, and that allows.
    #[inline]
    pub(crate) fn poll<T>(
        &self,
        cx: &mut task::Context<'_>,
        waiter: Waiter,
        mut policy: Option<&mut SpinPolicy>,
        mut attempt: impl FnMut(&mut ChannelGuard<'_>) -> Result<T>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(cx));
        let mut spin = None;
        loop {
            let mut channel = self.channel.lock()?;
            channel.stop_waiting(waiter);
            if self.shard.is_exiting() {
                return Poll::Pending;
            }
            self.shard.check_running()?;
            let result = attempt(&mut channel);
            if !matches!(result, Err(Error::WouldBlock)) {
                self.unlock(channel);
                if let (Some(policy), Some(_)) = (policy, spin) {
                    policy.record(true);
                }
                budget.made_progress();
                return Poll::Ready(Ok(result?));
            }
            if waiter == Waiter::Reader && self.shard.lets_reader_have(channel.socket_load()) {
                channel.take_socket(watch_socket);
            }
            if channel.reader_has_socket() {
                policy = None;
            }
            if let (Some(policy), None) = (&mut policy, &spin) {
                spin = SpinBudget::new(&self.shard, channel.has_only_socket(), policy);
            }
            // The driver spins in its place, so that the peer need not ring, unless traffic is sparse.
            let wants_driver = spin.is_none() && !self.shard.is_sparse();
            if policy.take_if(|_| wants_driver && channel.ring_is_unpolled()).is_some() {
                self.unlock(channel);
                self.shard.lock_for_task().request_spin();
                continue;
            }
            let (Some(spin_policy), Some(time)) = (&mut policy, &mut spin) else {
                channel.wait(waiter, cx.waker());
                let socket =
                    (waiter == Waiter::Reader).then(|| channel.socket_readiness()).flatten();
                self.unlock(channel);
                socket.iter().for_each(|socket| socket.wake_for_input(cx.waker()));
                return Poll::Pending;
            };
            if !self.spin(channel, time, spin_policy)? {
                spin_policy.record(false);
                self.shard.lock_for_task().request_spin();
                policy = None;
            }
        }
    }

    /// Unlocks the channel, and spins until it may have news. Returns `false` if the task should wait instead.
    #[inline]
    fn spin(
        &self,
        mut channel: ChannelGuard<'_>,
        time: &mut SpinBudget<'_>,
        policy: &mut SpinPolicy,
    ) -> io::Result<bool> {
        let ring = channel.watch_ring();
        self.unlock(channel);
        if !time.may_repeat(policy) {
            return Ok(false);
        }
        let Some(mut ring) = ring else {
            let mut shard = self.shard.lock_for_task();
            shard.poll()?;
            return Ok(!shard.has_woken() && !self.shard.is_contended());
        };
        loop {
            for _ in 0..LOOKS_PER_READING {
                ring.prefetch();
                if ring.take_change() {
                    return Ok(true);
                }
                std::hint::spin_loop();
            }
            if !time.has_time(policy) {
                return Ok(false);
            }
        }
    }

    /// Like [`poll`](Self::poll), for any number of tasks at once. `waiters` holds either or both of those for readiness.
    pub(crate) async fn when_ready<T>(
        &self,
        waiters: &[Waiter],
        mut attempt: impl FnMut(&mut ChannelGuard<'_>) -> Result<T>,
    ) -> io::Result<T> {
        let broadcast = self.readiness.get_or_init(Arc::default);
        let waker = Waker::from(broadcast.clone());
        loop {
            // Made first, so that it misses no news after the attempt.
            let news = broadcast.0.notified();
            let result = self.try_now(|channel| {
                let result = attempt(channel);
                if matches!(result, Err(Error::WouldBlock)) {
                    waiters.iter().for_each(|&waiter| channel.wait(waiter, &waker));
                }
                result
            });
            match result {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => news.await,
                result => return result,
            }
        }
    }

    /// Waits until the channel works.
    pub(crate) async fn established(&self) -> io::Result<Status> {
        let _hold = hold_paused_clock();
        std::future::poll_fn(|cx| {
            self.poll(cx, Waiter::Writer, None, |channel| channel.check_established())
        })
        .await?;
        self.status()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let (shard, id) = (self.shard.clone(), self.id);
        DeferDrops::outside(move || shard.lock_for_task().release(id));
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}
