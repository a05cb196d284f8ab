//! The tasks that wait on a shared channel.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Waker;

use slipring_proto::connection::Events;

/// A place for one waker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waiter {
    /// The task that reads.
    Reader,
    /// The task that writes.
    Writer,
    /// Those that only want to know when a read would succeed.
    ReadReadiness,
    /// The same for a write.
    WriteReadiness,
}

/// The events that wake each [`Waiter`].
const INTERESTS: [Events; 4] = {
    let writing = Events::WRITABLE.union(Events::ACKNOWLEDGED);
    let (reader, writer) = (writing.complement(), Events::READABLE.complement());
    [reader, writer, reader, writer]
};

#[derive(Debug)]
pub(super) struct Tasks {
    wakers: [Option<Waker>; 4],
    /// One has been woken and has not yet come back, and so may soon wait again.
    has_pending_wake: bool,
    /// See [`WorkQueues::is_polling`](crate::resources::WorkQueues::is_polling).
    context_is_polling: Arc<AtomicBool>,
    /// How much of the next message has been read as bytes.
    pub(super) read_offset: usize,
    /// The length of the last message that was read as bytes. The next is often like it.
    pub(super) last_read_len: usize,
}

impl Tasks {
    pub(super) fn new(context_is_polling: Arc<AtomicBool>) -> Self {
        Self {
            wakers: Default::default(),
            has_pending_wake: false,
            context_is_polling,
            read_offset: 0,
            last_read_len: 0,
        }
    }

    #[inline]
    pub(super) fn are_waiting(&self) -> bool {
        self.wakers.iter().any(Option::is_some)
    }

    /// Whether any waits but the one that reads.
    #[inline]
    pub(super) fn others_than_reader_wait(&self) -> bool {
        let [_reader, others @ ..] = &self.wakers;
        others.iter().any(Option::is_some)
    }

    pub(super) fn has_pending_wake(&self) -> bool {
        self.has_pending_wake
    }

    /// The channel's lock orders this with the context's own look at the channel before it sleeps.
    #[inline]
    pub(super) fn context_is_polling(&self) -> bool {
        self.context_is_polling.load(Relaxed)
    }

    /// Changes the waker of a task that is running. Returns the one that was there.
    #[inline]
    pub(super) fn replace(&mut self, waiter: Waiter, waker: Option<Waker>) -> Option<Waker> {
        self.has_pending_wake = false;
        std::mem::replace(&mut self.wakers[waiter as usize], waker)
    }

    /// Takes the wakers of those that wait for any of `events`.
    #[inline]
    pub(super) fn take_woken(&mut self, events: Events, woken: &mut impl Extend<Waker>) {
        for (slot, interest) in self.wakers.iter_mut().zip(INTERESTS) {
            if slot.is_some() && events.intersects(interest) {
                woken.extend(slot.take());
                self.has_pending_wake = true;
            }
        }
    }
}
