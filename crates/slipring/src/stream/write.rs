//! The direction that writes.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use slipring_channel::runtime::{SpinPolicy, Waiter, lock};
use tokio::io::{AsyncWrite, Interest, Ready};
use tokio::net::tcp;

use super::carrier::Carrier;
use super::info::StreamInfo;

/// The writing half of a [`Stream`](super::Stream). Dropping it ends that direction.
pub struct OwnedWriteHalf {
    carrier: Carrier<tcp::OwnedWriteHalf>,
    /// Dropped after `carrier`, so that a listener's drain ends only once that has closed.
    pub(super) info: Arc<StreamInfo>,
    pub(crate) spin_policy: SpinPolicy,
    /// Nothing has been written since the last flush.
    is_flushed: AtomicBool,
}

impl OwnedWriteHalf {
    pub(super) fn new(carrier: Carrier<tcp::OwnedWriteHalf>, info: Arc<StreamInfo>) -> Self {
        Self { carrier, info, spin_policy: SpinPolicy::default(), is_flushed: true.into() }
    }

    /// See [`Stream::local_addr`](super::Stream::local_addr).
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.info.local_addr)
    }

    /// See [`Stream::peer_addr`](super::Stream::peer_addr).
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.info.peer_addr)
    }

    /// See [`Stream::ready`](super::Stream::ready).
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        self.carrier.ready(interest).await
    }

    /// Waits until a write may succeed: unless one has found no room, at once. Any number of tasks can.
    ///
    /// # Cancel safety
    /// It is cancel safe.
    pub async fn writable(&self) -> io::Result<()> {
        self.ready(Interest::WRITABLE).await.map(drop)
    }

    /// Like [`writable`](Self::writable). Only the task that has last polled for a write is woken.
    pub fn poll_write_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.carrier {
            Carrier::Channel(endpoint) => {
                endpoint.poll(cx, Waiter::Writer, None, |channel| channel.check_writable())
            }
            Carrier::Plain(half) => half.as_ref().poll_write_ready(cx),
        }
    }

    /// Writes as much as there is room for, or fails with [`WouldBlock`](io::ErrorKind::WouldBlock).
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.try_write_vectored(&[IoSlice::new(bytes)])
    }

    /// Like [`try_write`](Self::try_write), from `slices` in turn.
    pub fn try_write_vectored(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.carrier {
            Carrier::Plain(half) => half.try_write_vectored(slices),
            Carrier::Channel(_) if slices.iter().all(|slice| slice.is_empty()) => Ok(0),
            Carrier::Channel(endpoint) => {
                self.is_flushed.store(false, Relaxed);
                endpoint.try_now(|channel| channel.write(slices))
            }
        }
    }
}

impl AsyncWrite for OwnedWriteHalf {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let endpoint = match &mut this.carrier {
            Carrier::Plain(socket) => return Pin::new(socket).poll_write_vectored(cx, slices),
            Carrier::Channel(endpoint) => endpoint,
        };
        if slices.iter().all(|slice| slice.is_empty()) {
            return Poll::Ready(Ok(0));
        }
        *this.is_flushed.get_mut() = false;
        endpoint
            .poll(cx, Waiter::Writer, Some(&mut this.spin_policy), |channel| channel.write(slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if let (Carrier::Channel(endpoint), false) = (&this.carrier, *this.is_flushed.get_mut()) {
            ready!(endpoint.poll(cx, Waiter::Writer, Some(&mut this.spin_policy), |channel| {
                channel.check_flushed()
            }))?;
            *this.is_flushed.get_mut() = true;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        match &mut this.carrier {
            Carrier::Plain(socket) => Pin::new(socket).poll_shutdown(cx),
            Carrier::Channel(endpoint) => {
                endpoint.poll(cx, Waiter::Writer, None, |channel| channel.check_finished())
            }
        }
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        // While the reading half lives, dropping this one only ends a direction.
        let resets =
            Arc::strong_count(&self.info) == 1 && *lock(&self.info.linger) == Some(Duration::ZERO);
        match &mut self.carrier {
            Carrier::Channel(endpoint) if resets => {
                endpoint.end(Some("it was dropped with zero linger"))
            }
            // The last holder releases the channel, which ends the stream in the same step.
            Carrier::Channel(endpoint) => {
                if Arc::get_mut(endpoint).is_none() {
                    endpoint.end(None);
                }
            }
            Carrier::Plain(half) if resets => _ = rustix::net::connect_unspec(half.as_ref()),
            Carrier::Plain(_) => {}
        }
    }
}

impl fmt::Debug for OwnedWriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.describe("OwnedWriteHalf", f)
    }
}
