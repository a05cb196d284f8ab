//! A channel that tasks use from any thread, under a lock of its own.
//!
//! On shared memory and TCP a read or a write needs nothing else. What does need the context, as any send does on a channel that may have queue pairs, makes
//! [`ChannelGuard::unlock`] return `true`. The task then takes the context's lock and calls
//! [`follow_up`](crate::Context::follow_up). Whoever holds both locks took the context's first.
//!
//! # Why no wake-up is lost
//!
//! 1. A task leaves its waker under the same lock under which it found that it must wait.
//! 2. While a ring is awake its peer rings no doorbell. So a task that comes to depend on an awake ring puts it to sleep,
//!    unless the context is polling.
//! 3. A context first says that it has stopped polling, and then locks each channel with an awake ring and has those ask to be woken
//!    that anything depends on. Either the task sees that it has stopped, or it sees the task's waker.
//! 4. A socket is with its reader only while no other task waits, and that reader then also leaves its waker with its runtime.

use std::io::IoSlice;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::task::Waker;

use crossbeam_utils::CachePadded;
use slipring_fabric::{DeferDrops, OwningProcess, lock};
use slipring_proto::connection::Events;
use smallvec::SmallVec;

use super::ChannelState;
use super::tasks::{Tasks, Waiter};
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::lane::RingWatch;
use crate::message::{Buffer, LentSlot, SendError};
use crate::resources::Resources;

/// A handle to a channel that has been [shared](crate::Context::share). Clones are the same channel.
#[derive(Debug, Clone)]
pub struct SharedChannel {
    state: Arc<CachePadded<Mutex<ChannelState>>>,
    owner: OwningProcess,
}

impl SharedChannel {
    pub(crate) fn new(mut state: ChannelState, resources: &Resources) -> Self {
        state.tasks = Some(Tasks::new(resources.queues.is_polling.clone()));
        state.main.set_disarm_on_send(false);
        Self { state: Arc::new(Mutex::new(state).into()), owner: OwningProcess::current() }
    }

    #[inline]
    pub(crate) fn state(&self) -> MutexGuard<'_, ChannelState> {
        lock(&self.state)
    }

    /// Locks it. That fails in a forked child.
    #[inline]
    pub fn lock(&self) -> Result<ChannelGuard<'_>> {
        self.owner.check()?;
        Ok(ChannelGuard {
            state: self.state(),
            _defer_drops: DeferDrops::enter(),
            old_waker: None,
            may_transmit: false,
            has_parked: false,
        })
    }

    /// Whether some thread holds its lock.
    pub fn is_locked(&self) -> bool {
        matches!(self.state.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// Whether no task waits, or has been woken and has yet to run.
    pub fn has_no_waiter(&self) -> bool {
        self.state()
            .tasks
            .as_ref()
            .is_some_and(|tasks| !tasks.are_waiting() && !tasks.has_pending_wake())
    }

    /// Takes the wakers of all that wait.
    pub fn take_wakers(&self, woken: &mut impl Extend<Waker>) {
        if let Some(tasks) = &mut self.state().tasks {
            tasks.take_woken(Events::all(), woken);
        }
    }
}

/// A locked channel. None of its methods waits: each gives [`Error::WouldBlock`] instead. End with [`unlock`](Self::unlock).
#[derive(Debug)]
#[must_use = "what has been written leaves only at `unlock`"]
pub struct ChannelGuard<'a> {
    pub(super) state: MutexGuard<'a, ChannelState>,
    /// These come after `state`, so that no destructor of the user's runs under the lock. Dropping a waker can drop a task.
    _defer_drops: DeferDrops,
    old_waker: Option<Waker>,
    /// Something may be waiting to be sent: data, or acknowledgements of what has been read from the socket.
    pub(super) may_transmit: bool,
    has_parked: bool,
}

impl ChannelGuard<'_> {
    #[inline]
    pub(super) fn tasks(&mut self) -> &mut Tasks {
        self.state.tasks.as_mut().expect("a shared channel has tasks")
    }

    /// Sends what has been written, unlocks, and wakes the tasks that have news. Returns whether the context must
    /// [follow up](crate::Context::follow_up).
    #[inline]
    #[must_use]
    pub fn unlock(mut self) -> bool {
        let state = &mut *self.state;
        let mut needs_context = self.has_parked && state.main.paths().is_some();
        if state.main.protocol().wants_transmit()
            && (self.may_transmit || self.has_parked || state.main.owes_credit())
        {
            if state.main.transmits_alone() {
                // The context times acknowledgements that may wait only a moment. It finds those for a ring when it next looks there.
                if state.main.transmit(None) && state.main.socket_is_with_reader() {
                    state.main.protocol_mut().request_transmit();
                    needs_context = true;
                }
            } else {
                needs_context = true;
            }
        }
        state.reclaim_socket_if_needed();
        let is_unwatched = state.main.ring_is_awake()
            && state.depends_on_context()
            && state.tasks.as_ref().is_some_and(|tasks| !tasks.context_is_polling());
        if is_unwatched && !state.main.arm_doorbell() {
            needs_context = true;
        }
        if state.main.needs_attention() || state.memory_awaits_teardown() {
            // The context reports the events too, among which may be the end.
            return true;
        }
        let events = state.main.protocol_mut().take_events();
        if !events.is_empty() && self.tasks().are_waiting() {
            let mut woken = SmallVec::<[Waker; 4]>::new();
            self.tasks().take_woken(events, &mut woken);
            drop(self);
            woken.into_iter().for_each(Waker::wake);
        }
        needs_context
    }

    /// Notes that the task in a place is running, and so is not to be woken.
    #[inline]
    pub fn stop_waiting(&mut self, waiter: Waiter) {
        self.old_waker = self.tasks().replace(waiter, None);
    }

    /// Has `waker` woken when a call that would have blocked may succeed. Call [`stop_waiting`](Self::stop_waiting) first.
    #[inline]
    pub fn wait(&mut self, waiter: Waiter, waker: &Waker) {
        let waker =
            self.old_waker.take_if(|old| old.will_wake(waker)).unwrap_or_else(|| waker.clone());
        self.tasks().replace(waiter, Some(waker));
        self.has_parked = true;
    }

    /// If the peer answers through shared memory, tells it that no doorbell is needed, and gives a way to watch for its answer
    /// with no lock.
    #[inline]
    pub fn watch_ring(&mut self) -> Option<RingWatch> {
        self.state.main.watch_ring().inspect(|_| self.state.main.disarm_doorbell())
    }

    /// Whether a task that waited now would have the peer ring the doorbell, since nobody polls its ring.
    #[inline]
    pub fn ring_is_unpolled(&mut self) -> bool {
        self.state.main.ring_is_awake() && !self.tasks().context_is_polling()
    }

    /// Whether the peer can answer only through the socket.
    #[inline]
    pub fn has_only_socket(&self) -> bool {
        self.state.main.protocol().router().fast_lane().is_none()
    }

    /// Tries `attempt`, and again after each look at the ring that brings something.
    #[inline(always)]
    pub(super) fn retry<T>(
        &mut self,
        mut attempt: impl FnMut(&mut ChannelState) -> Result<T>,
    ) -> Result<T> {
        // One look can leave the peer's acknowledgements for the next. More would let a peer keep the thread.
        for _ in 0..2 {
            match attempt(&mut self.state) {
                Err(Error::WouldBlock) if self.state.main.ring_has_news() => {
                    self.state.main.read_ring()
                }
                result => return result,
            }
        }
        attempt(&mut self.state)
    }

    /// Fails with [`Error::WouldBlock`] while it connects, and with the cause if that has failed. It still succeeds
    /// once a connected channel has ended.
    pub fn check_established(&self) -> Result<()> {
        if self.state.main.protocol().lifecycle().is_connected() {
            Ok(())
        } else {
            self.state.main.check_connected()
        }
    }

    /// Gives the first cause of its end, if it has ended.
    pub fn check_alive(&self) -> Result<()> {
        self.state.main.check_alive()
    }
}

/// Writing.
impl ChannelGuard<'_> {
    /// The connection, with fresh word of how much room its ring has unless the draft has room for `len` bytes.
    #[inline]
    fn writer(&mut self, len: usize) -> &mut Connection {
        self.may_transmit = true;
        if !self.state.main.has_slot_for(len) {
            self.state.main.catch_up_with_ring();
        }
        &mut self.state.main
    }

    /// Copies `slices` into one message, and returns its length. Beyond 64 KiB it may take only a part, sized for the current lane.
    #[inline]
    pub fn write(&mut self, slices: &[IoSlice<'_>]) -> Result<usize> {
        self.writer(slices.iter().fold(0, |len: usize, slice| len.saturating_add(slice.len())))
            .write(slices)
    }

    /// Succeeds unless a write has found no room, and none has come since.
    pub fn check_writable(&mut self) -> Result<()> {
        self.retry(|state| {
            let protocol = state.main.protocol();
            if protocol.waits_for_room() && !protocol.lifecycle().has_ended() {
                Err(Error::WouldBlock)
            } else {
                Ok(())
            }
        })
    }

    /// Copies `message` into the channel.
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        let connection = self.writer(message.len());
        connection.make_room(message.len())?;
        connection.slot(message.len()).commit_copy(message);
        Ok(())
    }

    /// Sends a buffer as one message.
    pub fn send_buffer(&mut self, buffer: Buffer) -> Result<(), SendError> {
        let connection = self.writer(usize::MAX);
        match connection.admit_buffer(buffer.len()) {
            Ok(()) => {
                connection.push_buffer(buffer);
                Ok(())
            }
            Err(error) => Err(SendError { buffer, error }),
        }
    }

    /// Lends room for a message of `len` bytes, to be filled with no lock held. Nothing else can be written until it is returned.
    #[inline]
    pub fn lend_slot(&mut self, len: usize) -> Result<LentSlot> {
        let slot = self.writer(len).lend_slot(len);
        self.may_transmit = slot.is_err();
        slot
    }

    /// Takes a slot back, and with `sends` adds its message to the channel.
    ///
    /// # Panics
    /// If it is another channel's.
    #[inline]
    pub fn return_slot(&mut self, slot: LentSlot, sends: bool) -> Result<()> {
        self.may_transmit = true;
        self.state.main.return_slot(slot, sends)
    }

    /// Fails with [`Error::WouldBlock`] until all that has been written would survive `kill -9`.
    #[inline]
    pub fn check_flushed(&mut self) -> Result<()> {
        self.retry(|state| state.main.check_flushed())
    }

    /// Ends our stream.
    pub fn finish(&mut self) -> Result<()> {
        self.may_transmit = true;
        self.state.main.finish()
    }

    /// Ends our stream, and fails with [`Error::WouldBlock`] until all of it would outlive this process.
    pub fn check_finished(&mut self) -> Result<()> {
        let finished = self.finish();
        self.retry(|state| match finished.clone().and_then(|()| state.main.check_safe()) {
            result @ (Ok(()) | Err(Error::WouldBlock)) => result,
            Err(error) => {
                // A peer that has left with every message does not miss the end.
                let (sent, acknowledged) = state.main.protocol().outbox().counts();
                if state.main.check_alive().is_err() && sent == acknowledged {
                    Ok(())
                } else {
                    Err(error)
                }
            }
        })
    }
}
