//! The direction that writes.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;
use tokio::net::tcp;

use super::{About, Carrier};
use crate::reactor::{Luck, Side};

/// The writing half of a [`Stream`](super::Stream). Dropping it ends that direction.
pub struct OwnedWriteHalf {
    carrier: Carrier<tcp::OwnedWriteHalf>,
    /// After the carrier, so that a drain outlasts that.
    pub(super) about: Arc<About>,
    luck: Luck,
    /// Nothing has been written since the last flush.
    is_flushed: bool,
}

impl OwnedWriteHalf {
    pub(super) fn new(carrier: Carrier<tcp::OwnedWriteHalf>, about: Arc<About>) -> Self {
        Self { carrier, about, luck: Luck::default(), is_flushed: true }
    }

    /// See [`Stream::local_addr`](super::Stream::local_addr).
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.about.local_addr)
    }

    /// See [`Stream::peer_addr`](super::Stream::peer_addr).
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.about.peer_addr)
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
        this.is_flushed = false;
        endpoint.poll(cx, (Side::Writer, &mut this.luck), |context, channel| {
            context.try_write(channel, slices)
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if let (Carrier::Channel(endpoint), false) = (&this.carrier, this.is_flushed) {
            ready!(endpoint.poll_flush(cx, &mut this.luck))?;
            this.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        match &mut this.carrier {
            Carrier::Plain(socket) => Pin::new(socket).poll_shutdown(cx),
            Carrier::Channel(endpoint) => endpoint.poll_finish(cx, &mut this.luck),
        }
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        if let Carrier::Channel(endpoint) = &self.carrier {
            endpoint.end(None);
        }
    }
}

impl fmt::Debug for OwnedWriteHalf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.about.describe("OwnedWriteHalf", f)
    }
}
