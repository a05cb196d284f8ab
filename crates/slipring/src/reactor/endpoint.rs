//! One channel as a task uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::{self, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, io};

use slipring_channel::{Channel, Context, Error, Progress, Result, Section, Status};
use tokio::task::coop;

use super::shard::{Locked, Shard};
use super::{Luck, Side};

/// A task spins in place for about as long as being woken by the driver would take. Nothing else runs on its
/// thread meanwhile.
const SPIN: Duration = Duration::from_micros(4);
/// After this many quick answers in a row, it sits out one slow one: a peer that yields to its runtime.
const STREAK: u8 = 8;
const SPIN_IN_STREAK: Duration = Duration::from_micros(20);
/// A multi-thread runtime's `block_on` has a thread to itself, and waking that is slow. It spins for as long as
/// the settings allow, up to this.
const SPIN_OFF_WORKER: Duration = Duration::from_micros(200);
/// Polls between two readings of the clock.
const POLLS_PER_READING: u32 = 2;

/// Dropping it releases the channel.
pub(crate) struct Endpoint {
    pub(super) shard: Arc<Shard>,
    pub(super) channel: Channel,
    /// Requests for remote memory whose results have not been taken.
    pub(crate) transfers: AtomicUsize,
}

impl Endpoint {
    pub(super) fn new(
        shard: Arc<Shard>,
        make: impl FnOnce(&mut Context) -> Result<Channel>,
    ) -> io::Result<Self> {
        let mut locked = shard.lock();
        locked.note_use();
        let channel = make(locked.context()?)?;
        locked.state.context.defer_long_messages(channel, true).ok();
        locked.enter(channel);
        drop(locked);
        Ok(Self { shard, channel, transfers: AtomicUsize::new(0) })
    }

    /// Does something that never has to wait.
    pub(crate) fn with<T>(
        &self,
        act: impl FnOnce(&mut Context, Channel) -> Result<T>,
    ) -> io::Result<T> {
        let mut shard = self.shard.lock();
        shard.note_use();
        let context = shard.context()?;
        let result = act(context, self.channel);
        context.flush()?;
        shard.note_write(self.channel);
        Ok(result?)
    }

    /// Ends our stream: with an error for the peer if there is a `failure`. It can be called from `drop`.
    pub(crate) fn end(self: &Arc<Self>, failure: Option<&'static str>) {
        let this = self.clone();
        Section::outside(move || this.end_now(failure));
    }

    fn end_now(&self, failure: Option<&'static str>) {
        let mut shard = self.shard.lock();
        shard.note_use();
        let context = &mut shard.state.context;
        let ended = match failure {
            Some(why) => context.abort(self.channel, why),
            None => context.finish(self.channel),
        };
        let _ = ended.and_then(|()| context.flush());
        shard.note_write(self.channel);
    }

    /// Notes that the program has been given the connection. If the process exits before that, the peer is reset.
    pub(crate) fn note_accepted(&self) {
        self.shard.lock().note_accepted(self.channel);
    }

    /// Lets the peer send messages that are longer than the window, now that someone reads.
    #[cold]
    pub(crate) fn start_reading(&self) {
        // If that fails, so does the read.
        let _ = self.with(|context, channel| context.defer_long_messages(channel, false));
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        Ok(self.shard.lock().context()?.status(self.channel)?)
    }

    /// Repeats `attempt` until it gives anything but [`Error::WouldBlock`], and sends what it has written.
    #[inline]
    pub(crate) fn poll<T>(
        &self,
        cx: &mut task::Context<'_>,
        (side, luck): (Side, &mut Luck),
        mut attempt: impl FnMut(&mut Context, Channel) -> Result<T>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(cx));
        // Declared first, so that it is not dropped under the lock.
        let mut old_waker;
        let mut shard = self.shard.lock();
        shard.note_use();
        old_waker = shard.take_waker(self.channel, side);
        if shard.is_exiting() {
            return Poll::Pending;
        }

        let mut result = attempt(shard.context()?, self.channel);
        if matches!(result, Err(Error::WouldBlock)) {
            (shard, result) = self.try_luck(shard, luck, attempt)?;
        }
        if matches!(result, Err(Error::WouldBlock)) {
            let waker = old_waker.take_if(|waker| waker.will_wake(cx.waker()));
            shard.wait(self.channel, side, waker.unwrap_or_else(|| cx.waker().clone()));
            return Poll::Pending;
        }
        if side == Side::Writer {
            shard.state.context.flush()?;
            shard.note_write(self.channel);
        } else {
            shard.state.context.flush_credit(self.channel)?;
        }
        budget.made_progress();
        Poll::Ready(Ok(result?))
    }

    /// Spins for an attempt that would block, if that has been paying.
    #[inline(always)]
    pub(super) fn try_luck<'a, T>(
        &'a self,
        mut shard: Locked<'a>,
        luck: &mut Luck,
        mut attempt: impl FnMut(&mut Context, Channel) -> Result<T>,
    ) -> io::Result<(Locked<'a>, Result<T>)> {
        let mut result = Err(Error::WouldBlock);
        if luck.dares() {
            result = self.spin(&mut shard, luck, &mut attempt)?;
            if matches!(result, Err(Error::WouldBlock)) && self.is_off_worker() {
                (shard, result) = self.spin_on(shard, attempt)?;
            }
            luck.note(!matches!(result, Err(Error::WouldBlock)));
        }
        Ok((shard, result))
    }

    /// Polls the context for a moment, unless another task has something to do.
    #[inline]
    fn spin<T>(
        &self,
        shard: &mut Locked<'_>,
        luck: &mut Luck,
        mut attempt: impl FnMut(&mut Context, Channel) -> Result<T>,
    ) -> io::Result<Result<T>> {
        let mut deadline = None;
        loop {
            for _ in 0..POLLS_PER_READING {
                let polled = shard.poll()?;
                if polled == Some(self.channel)
                    || polled.is_none() && shard.state.context.watch()?
                {
                    match attempt(&mut shard.state.context, self.channel) {
                        Err(Error::WouldBlock) => {}
                        result => return Ok(result),
                    }
                }
                if shard.has_woken() || self.shard.is_wanted() {
                    return Ok(Err(Error::WouldBlock));
                }
            }
            let now = Instant::now();
            let end = deadline.get_or_insert_with(|| now + SPIN.min(self.shard.pool.settings.spin));
            if now >= *end {
                if std::mem::take(&mut luck.streak) < STREAK {
                    return Ok(Err(Error::WouldBlock));
                }
                *end += SPIN_IN_STREAK.min(self.shard.pool.settings.spin);
            }
        }
    }

    pub(super) fn is_off_worker(&self) -> bool {
        self.shard.pool.has_workers && tokio::task::try_id().is_none()
    }

    /// Goes on spinning, and in between lets go of the lock and the core. The peer may need either.
    #[cold]
    fn spin_on<'a, T>(
        &'a self,
        mut shard: Locked<'a>,
        mut attempt: impl FnMut(&mut Context, Channel) -> Result<T>,
    ) -> io::Result<(Locked<'a>, Result<T>)> {
        let deadline = Instant::now() + SPIN_OFF_WORKER.min(self.shard.pool.settings.spin);
        while !shard.has_woken() && Instant::now() < deadline {
            drop(shard);
            std::thread::yield_now();
            shard = self.shard.lock();
            if shard.is_exiting() {
                break;
            }
            shard.note_use();
            // Another thread may have taken our event.
            let result = match attempt(shard.context()?, self.channel) {
                Err(Error::WouldBlock) => {
                    self.spin(&mut shard, &mut Luck::default(), &mut attempt)?
                }
                result => result,
            };
            if !matches!(result, Err(Error::WouldBlock)) {
                return Ok((shard, result));
            }
        }
        Ok((shard, Err(Error::WouldBlock)))
    }

    /// Waits until the channel works.
    pub(crate) async fn established(&self) -> io::Result<Status> {
        let mut luck = Luck::default();
        let check = |context: &mut Context, channel| match context.status(channel)? {
            status @ Status { transport: Some(_), .. } => Ok(status),
            status => Err(status.error.unwrap_or(Error::WouldBlock)),
        };
        std::future::poll_fn(|cx| self.poll(cx, (Side::Writer, &mut luck), check)).await
    }

    /// Waits until all that has been written would survive `kill -9`.
    #[inline]
    pub(crate) fn poll_flush(
        &self,
        cx: &mut task::Context<'_>,
        luck: &mut Luck,
    ) -> Poll<io::Result<()>> {
        self.poll(cx, (Side::Writer, luck), |context, channel| context.try_flush(channel))
    }

    /// Ends our stream, and waits until all of it would outlive this process.
    pub(crate) fn poll_finish(
        &self,
        cx: &mut task::Context<'_>,
        luck: &mut Luck,
    ) -> Poll<io::Result<()>> {
        self.poll(cx, (Side::Writer, luck), |context, channel| {
            let finished = context.finish(channel).and_then(|()| context.flush());
            context.report_acknowledgements(channel, true)?;
            match finished.and_then(|()| context.progress(channel)) {
                Ok(Progress::Safe) => Ok(()),
                Ok(_) => Err(Error::WouldBlock),
                // A peer that has left with every message does not miss the end.
                Err(error) => {
                    let status = context.status(channel)?;
                    if status.error.is_some() && status.acknowledged == status.sent {
                        Ok(())
                    } else {
                        Err(error)
                    }
                }
            }
        })
    }
}

fn release(shard: &Shard, channel: Channel) {
    let mut shard = shard.lock();
    shard.note_use();
    shard.leave(channel);
    shard.state.context.release(channel);
    let _ = shard.state.context.flush();
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let (shard, channel) = (self.shard.clone(), self.channel);
        Section::outside(move || release(&shard, channel));
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.channel.fmt(f)
    }
}
