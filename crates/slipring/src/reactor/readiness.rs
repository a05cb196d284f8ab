//! A channel's socket as tokio watches it, while the task that reads the channel reads that itself.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use slipring_channel::runtime::Readiness;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::timer::watch_fd;

#[derive(Debug)]
struct Watch(AsyncFd<Arc<OwnedFd>>);

/// Has the current runtime watch `socket`.
pub(super) fn watch_socket(socket: Arc<OwnedFd>) -> Option<Arc<dyn Readiness>> {
    Some(Arc::new(Watch(watch_fd(socket).ok()?)))
}

impl Readiness for Watch {
    fn wake_for_input(&self, waker: &Waker) {
        // An error means that the runtime shuts down, and the shard then wakes every task.
        if let Poll::Ready(Ok(_)) = self.0.poll_read_ready(&mut Context::from_waker(waker)) {
            waker.wake_by_ref();
        }
    }

    fn try_read(&self, read: &mut dyn FnMut() -> bool) {
        let _ = self.0.try_io(Interest::READABLE, |_| {
            if read() { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
        });
    }
}
