//! Telling a plain TCP client from one of ours, without taking any of its bytes.

use std::future::poll_fn;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::task::Poll;
use std::time::Duration;

use rustix::net::RecvFlags;

use super::Negotiation;
use crate::stream::MAGIC;
use crate::{Error, Result};

/// Our clients speak at once. One that is silent for this long waits for the server to speak first.
pub(super) const SILENCE_TIMEOUT: Duration = Duration::from_secs(1);

impl Negotiation {
    /// The socket, if plain clients are welcome and this is one.
    pub(super) async fn take_plain_client(&mut self) -> Result<Option<TcpStream>> {
        let (stream, clock) = (self.side.stream.clone(), self.clock.clone());
        let is_plain = poll_fn(|_| {
            let (mut timing, mut first) = (clock.timing(), [0; MAGIC.len()]);
            let Some(plain_at) = timing.plain_at else { return Poll::Ready(Ok(false)) };
            let len = stream.try_read(&mut first, RecvFlags::PEEK)?;
            if MAGIC.starts_with(&first[..len]) && len < MAGIC.len() && timing.now < plain_at {
                // Unread bytes would keep the socket readable.
                timing.polls_adapter = len > 0;
                return Poll::Pending;
            }
            timing.plain_at = None;
            Poll::Ready(Result::<_>::Ok(first != *MAGIC))
        });
        let socket = is_plain.await?.then(|| stream.as_fd().try_clone_to_owned()).transpose();
        Ok(socket.map_err(|e| Error::os("copy a descriptor", e))?.map(TcpStream::from))
    }
}
