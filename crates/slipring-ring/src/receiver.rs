//! The receiving end.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use slipring_fabric::View;
use slipring_link::Link;

use crate::endpoint::Endpoint;
use crate::layout::{END, PAD};
use crate::protocol::ReceiveDriver;
use crate::setup::{self, Role};
use crate::wait::{Wait, Waiter};
use crate::{Config, Error, Result};

/// The end of a ring that receives.
///
/// If the sender or the link dies, what had arrived can still be read. Then comes an error, never a
/// clean end.
#[derive(Debug)]
pub struct Receiver {
    pub(crate) driver: ReceiveDriver,
    pub(crate) endpoint: Endpoint,
    waiter: Waiter,
}

/// A checked header: a message's length, and the readable slots that it takes.
#[derive(Debug, Clone, Copy)]
struct Extent {
    len: usize,
    count: u64,
}

impl Receiver {
    /// Makes a ring on a fresh link. The peer must call [`Sender::new`](crate::Sender::new) within the
    /// link's [timeout](crate::Options::connect_timeout).
    pub fn new(link: Link, config: &Config) -> Result<Self> {
        let (endpoint, shape, routes) = setup::agree(link, config, Role::Receiver)?;
        Ok(Self {
            driver: ReceiveDriver::new(shape, routes),
            endpoint,
            waiter: Waiter::new(config),
        })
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

    /// Waits for the next message. `None` means that the sender has closed the ring.
    #[inline]
    pub fn recv(&mut self) -> Result<Option<Message<'_>>> {
        self.lend(true)
    }

    /// Like [`recv`](Self::recv), without waiting.
    #[inline]
    pub fn try_recv(&mut self) -> Result<Option<Message<'_>>> {
        self.lend(false)
    }

    /// Waits for a message, and shows `read` that one and those ready behind it, up to `limit` in
    /// all but at least one. Returns how many: zero means that the sender has closed the ring.
    #[inline]
    pub fn recv_batch(&mut self, limit: usize, mut read: impl FnMut(View<'_>)) -> Result<usize> {
        let (mut next, mut done) = (self.next(true)?, 0);
        while let Some(extent) = next {
            read(Message::new(self, extent).view());
            done += 1;
            next = if done < limit { self.peek() } else { None };
        }
        Ok(done)
    }

    /// Prepares to sleep after [`Error::WouldBlock`]. `true` means: wait until the descriptor is
    /// readable, and then repeat the call. `false` means: repeat it now.
    pub fn arm(&mut self) -> Result<bool> {
        self.prepare_sleep()
    }

    #[inline(always)]
    fn lend(&mut self, block: bool) -> Result<Option<Message<'_>>> {
        Ok(self.next(block)?.map(|extent| Message::new(self, extent)))
    }

    #[inline(always)]
    fn next(&mut self, block: bool) -> Result<Option<Extent>> {
        match self.peek() {
            Some(extent) => Ok(Some(extent)),
            None => self.find(block),
        }
    }

    /// The message at the head, if it is known to be there and is an ordinary one.
    #[inline(always)]
    fn peek(&self) -> Option<Extent> {
        if self.driver.core.readable() == 0 || !self.waiter.owner.is_current() {
            return None;
        }
        self.measure(self.header())
    }

    #[inline(always)]
    fn header(&self) -> u32 {
        let header =
            self.endpoint.slots.view(self.endpoint.layout.header_at(self.driver.core.index()), 4);
        u32::from_le(header.read(0).expect("the view is as long as a header"))
    }

    #[inline(always)]
    fn measure(&self, header: u32) -> Option<Extent> {
        let (len, count) = (header as usize, self.endpoint.layout.slots_for(header as usize));
        (count <= self.driver.core.readable()).then_some(Extent { len, count })
    }

    /// Waits if it must, and deals with markers and bad headers.
    #[inline(never)]
    fn find(&mut self, block: bool) -> Result<Option<Extent>> {
        loop {
            self.wait(block)?;
            if self.driver.has_ended() {
                return Ok(None);
            }
            let header = self.header();
            if let Some(extent) = self.measure(header) {
                return Ok(Some(extent));
            }
            match (header, self.driver.core.padding()) {
                (END, _) => self.driver.end(),
                (PAD, Some(count)) => self.release(count),
                _ => self.fail(Error::Corrupt("a message's length does not fit what it published")),
            }
        }
    }

    #[inline(always)]
    fn release(&mut self, count: u64) {
        if self.driver.core.release(count) {
            self.push();
        }
    }

    #[inline(never)]
    fn push(&mut self) {
        if self.waiter.fault.is_none()
            && self.waiter.owner.is_current()
            && let Err(error) = self.driver.push(&mut self.endpoint)
        {
            self.fail(error);
        }
    }

    /// Closes the ring. What an honest peer had published stays readable.
    #[cold]
    fn fail(&mut self, error: Error) {
        if matches!(error, Error::Corrupt(_)) {
            self.driver.discard();
            self.waiter.fault = None;
        } else {
            let _ = self.driver.exchange.poll(&mut self.endpoint);
            let _ = self.driver.exchange.look(&self.endpoint);
        }
        self.waiter.close(&mut self.endpoint.link, error);
    }

    /// An attempt on a ring that has failed.
    #[cold]
    fn drain(&mut self) -> Result<bool> {
        match &self.waiter.fault {
            // After the end marker nothing is missing, whether or not the sender hears so.
            Some(fault) if !self.driver.has_ended() && !self.driver.find_readable() => {
                Err(fault.clone())
            }
            _ => Ok(true),
        }
    }
}

impl Wait for Receiver {
    fn parts(&mut self) -> (&mut Waiter, &Link) {
        (&mut self.waiter, &self.endpoint.link)
    }

    #[inline]
    fn attempt(&mut self, thorough: bool) -> Result<bool> {
        self.waiter.owner.check()?;
        if self.waiter.fault.is_none() {
            let Self { driver, endpoint, waiter } = self;
            // Fetching these beside the tail, and not after it, saves a cache miss on each message.
            endpoint.slots.prefetch(endpoint.layout.header_at(driver.core.index()));
            endpoint.slots.prefetch(endpoint.layout.payload_at(driver.core.index()));
            let attempted = driver.attempt(thorough, endpoint).and_then(|found| {
                if thorough && !found {
                    waiter.inspect_if_still(&mut endpoint.link, driver.core.head())?;
                }
                Ok(found)
            });
            match attempted {
                Ok(found) => return Ok(found),
                Err(error) => self.fail(error),
            }
        }
        self.drain()
    }

    fn prepare_sleep(&mut self) -> Result<bool> {
        self.waiter.owner.check()?;
        if self.waiter.fault.is_some() {
            return Ok(false);
        }
        let armed = self.endpoint.arm(|wire| self.driver.may_sleep(wire));
        // The repeated call reports a failure, after the messages that came before it.
        Ok(armed.map_err(|error| self.fail(error)).unwrap_or(false))
    }
}

impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link().as_fd()
    }
}

/// A message, where it lies in the ring. Dropping it frees its slots, which go back to the sender
/// in batches.
///
/// Its view cannot outlive it:
///
/// ```compile_fail,E0505
/// # fn f(message: slipring_ring::Message<'_>) {
/// let view = message.view();
/// drop(message);
/// view.to_vec();
/// # }
/// ```
#[derive(Debug)]
pub struct Message<'a> {
    receiver: &'a mut Receiver,
    extent: Extent,
}

impl<'a> Message<'a> {
    #[inline(always)]
    fn new(receiver: &'a mut Receiver, extent: Extent) -> Self {
        Self { receiver, extent }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.extent.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.extent.len == 0
    }

    /// Its bytes, to read in place.
    #[inline]
    pub fn view(&self) -> View<'_> {
        let Receiver { driver, endpoint, .. } = &*self.receiver;
        endpoint.slots.view(endpoint.layout.payload_at(driver.core.index()), self.extent.len)
    }

    /// A copy of its bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        self.view().to_vec()
    }
}

impl Drop for Message<'_> {
    #[inline]
    fn drop(&mut self) {
        self.receiver.release(self.extent.count);
    }
}
