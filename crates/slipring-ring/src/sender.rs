//! The sending end.
//!
//! # Who may touch a slot
//!
//! 1. No peer can write the sender's slots: they are registered without remote access, or sealed.
//!    Those that a broker registers are sealed against it too.
//! 2. The protocol counts a slot as room only when the receiver has released it and the WRITE that
//!    carried it has completed. So no provider reads it, whatever the peer claims.
//! 3. A [`Slot`] borrows the sender mutably, so there is one at a time.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use slipring_link::Link;

use crate::endpoint::Endpoint;
use crate::layout::END;
use crate::protocol::{Goal, SendDriver};
use crate::setup::{self, Role};
use crate::wait::{Wait, Waiter};
use crate::{BatchError, Config, Error, Result};

/// The end of a ring that sends.
///
/// Messages leave in batches, or at [`flush`](Self::flush). Finish with [`close`](Self::close): a
/// sender that is merely dropped tries one flush, and its receiver ends with an error.
#[derive(Debug)]
pub struct Sender {
    pub(crate) driver: SendDriver,
    pub(crate) endpoint: Endpoint,
    waiter: Waiter,
    /// What the current call waits for, or else the latest that was blocked.
    goal: Goal,
    /// The end marker is in the ring.
    closing: bool,
}

impl Sender {
    /// Makes a ring on a fresh link. The peer must call [`Receiver::new`](crate::Receiver::new) within
    /// the link's [timeout](crate::Options::connect_timeout).
    pub fn new(link: Link, config: &Config) -> Result<Self> {
        let (endpoint, shape, routes) = setup::agree(link, config, Role::Sender)?;
        let (driver, waiter) = (SendDriver::new(shape, routes), Waiter::new(config));
        Ok(Self { driver, endpoint, waiter, goal: Goal::Flush, closing: false })
    }

    /// The link that carries the ring.
    pub fn link(&self) -> &Link {
        &self.endpoint.link
    }

    /// The longest message.
    pub fn max_message_bytes(&self) -> usize {
        self.endpoint.layout.max_message_bytes
    }

    /// Changes [`Config::timeout`].
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.waiter.timeout = timeout;
    }

    /// Copies `message` into the ring, waiting for room.
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.reserve(message.len()).map(|slot| slot.commit_copy(message))
    }

    /// Like [`send`](Self::send), without waiting.
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<()> {
        self.try_reserve(message.len()).map(|slot| slot.commit_copy(message))
    }

    /// Sends each of `messages`, and then flushes once.
    pub fn send_batch(
        &mut self,
        messages: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<(), BatchError> {
        let mut sent = 0;
        let result = messages
            .into_iter()
            .try_for_each(|message| self.send(message.as_ref()).map(|()| sent += 1));
        result.and_then(|()| self.flush()).map_err(|error| BatchError { sent, error })
    }

    /// Lends `len` bytes of the ring to fill in place, waiting for room.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        self.lend(len, true)
    }

    /// Like [`reserve`](Self::reserve), without waiting.
    #[inline]
    pub fn try_reserve(&mut self, len: usize) -> Result<Slot<'_>> {
        self.lend(len, false)
    }

    #[inline(always)]
    fn lend(&mut self, len: usize, block: bool) -> Result<Slot<'_>> {
        let count = self.endpoint.layout.slots_for(len);
        if count > self.driver.core.room() || !self.waiter.owner.is_current() {
            self.make_room(len, block)?;
        }
        let offset = self.endpoint.layout.payload_at(self.driver.core.index());
        Ok(Slot { sender: self, offset, len, count })
    }

    #[inline(never)]
    fn make_room(&mut self, len: usize, block: bool) -> Result<()> {
        let limit = self.max_message_bytes();
        if self.closing {
            return Err(Error::Closed);
        } else if len > limit {
            return Err(Error::TooLong { len, limit });
        }
        self.pursue(Goal::Room(self.endpoint.layout.slots_for(len)), block)
    }

    /// Sends on its way all that is committed. While this sender lives, it then arrives with no
    /// further call.
    ///
    /// It waits for the link and for a policy. It can also wait for a receiver that is not being
    /// called: on TCP once the socket's buffers or the send queue are full, and with the tail by
    /// completion after 127 flushes. Two peers that both send much before they read should use
    /// [`try_flush`](Self::try_flush) and read meanwhile.
    #[inline]
    pub fn flush(&mut self) -> Result<()> {
        self.pursue(Goal::Flush, true)
    }

    /// Like [`flush`](Self::flush), without waiting.
    pub fn try_flush(&mut self) -> Result<()> {
        self.pursue(Goal::Flush, false)
    }

    /// Ends the ring, and waits until the receiver has read every message and then seen the end.
    ///
    /// So two peers must not both close before they read; [`try_close`](Self::try_close) serves there.
    pub fn close(mut self) -> Result<()> {
        self.finish(true)
    }

    /// Like [`close`](Self::close), without waiting. Call it again until it succeeds.
    pub fn try_close(&mut self) -> Result<()> {
        self.finish(false)
    }

    fn finish(&mut self, block: bool) -> Result<()> {
        if !self.closing {
            self.pursue(Goal::Room(1), block)?;
            self.endpoint.mark(self.driver.core.index(), END);
            self.driver.core.commit(1);
            self.driver.core.forget_room();
            self.closing = true;
        }
        // The receiver may leave as soon as it has said that it is done.
        match self.pursue(Goal::Farewell, block) {
            Err(_) if self.driver.is_finished() && self.waiter.owner.is_current() => Ok(()),
            result => result,
        }
    }

    /// Prepares to sleep after [`Error::WouldBlock`]. `true` means: wait until the descriptor is
    /// readable, and then repeat the call. `false` means: repeat it now.
    pub fn arm(&mut self) -> Result<bool> {
        // The repeated call reports a failure, after anything that comes before it.
        self.waiter.owner.check()?;
        Ok(self.prepare_sleep().unwrap_or(false))
    }

    #[inline]
    fn pursue(&mut self, goal: Goal, block: bool) -> Result<()> {
        // A call that succeeds must not make `arm` forget one that was blocked.
        let blocked = std::mem::replace(&mut self.goal, goal);
        self.wait(block).map(|()| self.goal = blocked)
    }

    /// Runs a step of the protocol, unless the ring has failed. An error closes it.
    #[inline]
    fn guarded<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.waiter.owner.check()?;
        match &self.waiter.fault {
            Some(fault) => Err(fault.clone()),
            None => step(self).map_err(|error| self.fail(error)),
        }
    }

    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        // A farewell may be waiting behind the news that the receiver has left.
        let _ = self.driver.exchange.poll(&mut self.endpoint);
        self.driver.core.forget_room();
        self.waiter.close(&mut self.endpoint.link, error)
    }

    #[inline(never)]
    fn advance(&mut self) {
        // The next call reports a failure.
        let _ = self.guarded(|sender| sender.driver.advance(&mut sender.endpoint));
    }

    /// Bytes of the slots that are room, or of their headers.
    #[inline]
    #[allow(unsafe_code)]
    fn room_bytes(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: the range is checked, mapped for writing and initialized. By rules 1 and 2 nothing
        // else in this process touches it and no peer writes it, and the slice borrows `self`.
        unsafe { std::slice::from_raw_parts_mut(self.endpoint.slots.pointer_to(offset, len), len) }
    }
}

impl Wait for Sender {
    fn parts(&mut self) -> (&mut Waiter, &Link) {
        (&mut self.waiter, &self.endpoint.link)
    }

    #[inline]
    fn attempt(&mut self, thorough: bool) -> Result<bool> {
        self.guarded(|Self { driver, endpoint, waiter, goal, .. }| {
            let reached = driver.attempt(*goal, thorough, endpoint)?;
            if thorough && !reached {
                waiter.inspect_if_still(&mut endpoint.link, driver.core.tail())?;
            }
            Ok(reached)
        })
    }

    fn prepare_sleep(&mut self) -> Result<bool> {
        self.guarded(|Self { driver, endpoint, goal, .. }| {
            endpoint.arm(|wire| driver.may_sleep(*goal, wire))
        })
    }
}

impl AsFd for Sender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link().as_fd()
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.guarded(|sender| sender.driver.flush(&mut sender.endpoint));
    }
}

/// Bytes in the ring, lent for one message. They hold whatever was there before.
///
/// Nothing is sent unless it is committed. It cannot outlive its place:
///
/// ```compile_fail,E0499
/// # fn f(sender: &mut slipring_ring::Sender) -> slipring_ring::Result<()> {
/// let first = sender.reserve(8)?;
/// let second = sender.reserve(8)?;
/// first.commit();
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a slot sends nothing until it is committed"]
pub struct Slot<'a> {
    sender: &'a mut Sender,
    offset: usize,
    len: usize,
    /// The slots that `len` takes, all of which are room.
    count: u64,
}

impl Slot<'_> {
    /// Shortens the message to at most `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.count = self.sender.endpoint.layout.slots_for(self.len);
    }

    /// Adds the message to the ring. It never waits.
    #[inline]
    pub fn commit(self) {
        let Self { sender, offset, len, count } = self;
        let header = sender.endpoint.layout.header_at(sender.driver.core.index());
        sender.room_bytes(header, 4).copy_from_slice(&(len as u32).to_le_bytes());
        sender.endpoint.filled_to = offset + len;
        if sender.driver.core.commit(count) {
            sender.advance();
        }
    }

    #[inline]
    fn commit_copy(mut self, message: &[u8]) {
        self.copy_from_slice(message);
        self.commit();
    }
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline]
    #[allow(unsafe_code)]
    fn deref(&self) -> &[u8] {
        // SAFETY: by rules 1 to 3 only this slot can write these bytes, and it is borrowed.
        unsafe { self.sender.endpoint.slots.view(self.offset, self.len).as_slice() }
    }
}

impl DerefMut for Slot<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.sender.room_bytes(self.offset, self.len)
    }
}
