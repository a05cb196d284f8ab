//! For an async runtime's glue: sharing channels with tasks, and driving a context on their behalf.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use super::poll_loop::PollLoop;
use super::{Context, upkeep};
use crate::channel::{ChannelState, SharedChannel};
use crate::error::Result;
use crate::event::{Channel, Event};
use crate::host::{Closing, ExitProgress};

#[doc(hidden)]
impl Context {
    /// Lets tasks on any thread use a channel, each under that channel's own lock.
    ///
    /// Its messages are then out of this context's reach, and its events wake those tasks: see [`take_woken`](Self::take_woken).
    /// Only [`Event::Memory`] and [`Event::Closed`] are still reported. Messages that are longer than its window stay with the
    /// peer until the first read.
    pub fn share(&mut self, channel: Channel) -> Result<SharedChannel> {
        let channels = &mut self.poll_loop_mut()?.channels;
        channels.owned(channel)?.0.main.protocol_mut().defer_long_messages(true);
        channels.share(channel)
    }

    /// Does what a task could not do under a shared channel's own lock.
    #[inline]
    pub fn follow_up(&mut self, channel: Channel) -> Result<()> {
        let channels = &mut self.poll_loop_mut()?.channels;
        channels.resources.update_time();
        channels.turn_budget.renew();
        channels.visit_with_buffer(channel, ChannelState::handle_frames_from_reader);
        channels.flush();
        Ok(())
    }

    /// Like [`flush`](Self::flush), but what needs memory registered first leaves only as the context is driven.
    #[inline]
    pub fn transmit(&mut self) -> Result<()> {
        let channels = &mut self.poll_loop_mut()?.channels;
        channels.turn_budget.renew();
        channels.flush();
        Ok(())
    }

    /// Takes one turn of the poll loop. Returns whether that found anything to do.
    #[inline]
    pub fn drive(&mut self) -> Result<bool> {
        self.poll_loop_mut()?.turn()
    }

    /// Notes that its descriptor has turned readable, so that the next [`drive`](Self::drive) takes that input.
    pub fn expect_input(&mut self) {
        if let Ok(poll_loop) = self.poll_loop_mut() {
            poll_loop.expect_input();
        }
    }

    /// The next event that is already there.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.poll_loop_mut().ok()?.channels.next_event()
    }

    /// Takes the wakers of the tasks that have news. Wake them once no lock is held.
    #[inline]
    pub fn take_woken(&mut self, wakers: &mut impl Extend<Waker>) {
        if let Ok(poll_loop) = self.poll_loop_mut()
            && !poll_loop.channels.resources.queues.woken.is_empty()
        {
            wakers.extend(poll_loop.channels.resources.queues.woken.drain(..));
        }
    }

    /// Promises to [`drive`](Self::drive) it until [`stand_by`](Self::stand_by) or [`prepare_to_sleep`](Self::prepare_to_sleep)
    /// succeeds. Tasks that wait then leave their rings awake.
    #[inline]
    pub fn start_polling(&self) {
        let is_polling = &self.poll_loop().channels.resources.queues.is_polling;
        if !is_polling.load(Relaxed) {
            is_polling.store(true, Relaxed);
        }
    }

    /// Whether something has come to need polling since the last [`stand_by`](Self::stand_by).
    #[inline]
    pub fn needs_polling(&self) -> bool {
        let resources = &self.poll_loop().channels.resources;
        resources.queues.needs_polling
            || resources.doorbells.logs_are_awake()
            || resources.queues.have_leftovers()
            || resources.rdma.rails.has_new_calls()
    }

    /// Whether a shared channel needs the adapters, or its remote memory, to be polled or armed.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.poll_loop().channels.resources.queues.awaited_channels > 0
    }

    /// Whether it has lanes that can be polled with no system call.
    #[inline]
    pub fn polls_lanes(&self) -> bool {
        let resources = &self.poll_loop().channels.resources;
        resources.queues.polled_rings.len() + resources.rdma.channels > 0
    }

    /// Whether acknowledgements wait for a message to ride on.
    #[inline]
    pub fn has_delayed_acks(&self) -> bool {
        !self.poll_loop().channels.resources.queues.delayed_acks.is_empty()
    }

    /// Prepares to wait for the descriptor while tasks go on using the context. Timers and late acknowledgements then need a
    /// call of [`drive`](Self::drive) every millisecond or so. `false` means: drive it now.
    pub fn stand_by(&mut self) -> Result<bool> {
        let is_quiet = self.poll_loop_mut()?.stop_polling();
        Ok(is_quiet && !self.is_awaited() && self.poll_loop_mut()?.has_taken_all_input())
    }

    /// Like [`arm`](Self::arm), for a caller that watches the descriptor by edges, and passes each on to
    /// [`expect_input`](Self::expect_input). That saves a system call.
    pub fn prepare_to_sleep(&mut self) -> Result<bool> {
        let poll_loop = self.poll_loop_mut()?;
        Ok(poll_loop.arm()? && !poll_loop.channels.has_events() && poll_loop.has_taken_all_input())
    }

    /// How many channels it has, with those that are still saying goodbye.
    pub fn channel_count(&self) -> usize {
        self.poll_loop().channels.len()
    }

    /// Gives up on a channel that is connecting unless it works within `limit`, even if its server has answered and is only
    /// slow to poll.
    pub fn limit_connecting(&mut self, channel: Channel, limit: Duration) -> Result<()> {
        self.call(channel, |state, _| {
            state.main.protocol_mut().limit_connecting(limit);
            Ok(())
        })
    }

    /// Releases every channel, and takes a turn at delivering their messages. It is for a process that is exiting.
    pub fn wind_down(&mut self) -> Result<ExitProgress> {
        let poll_loop = self.poll_loop_mut()?;
        poll_loop.release_all();
        Ok(poll_loop.wind_down())
    }

    /// Has other threads close the adapters that no channel uses, so that dropping it does not wait for them.
    pub fn close_unused_adapters(&mut self) {
        if let Ok(PollLoop { channels, monitor, .. }) = self.poll_loop_mut() {
            upkeep::close_idle_adapters(1, channels, monitor);
            channels.resources.start_slow_calls();
        }
    }

    /// Says whether another thread is polling it for an owner that is blocked, so that operators still learn of that.
    #[inline]
    pub fn note_stalled(&mut self, is_stalled: bool) {
        if let Ok(poll_loop) = self.poll_loop_mut() {
            poll_loop.monitor.note_stalled(is_stalled, poll_loop.channels.resources.now);
        }
    }

    /// Its descriptor, to keep.
    pub fn shared_fd(&self) -> Arc<OwnedFd> {
        self.poll_loop().channels.resources.poller.fd().clone()
    }
}
