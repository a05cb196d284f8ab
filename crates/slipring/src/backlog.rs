//! The streams that wait to be accepted. No task is woken, and nothing is dropped, under its lock.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, ready};

use slipring_channel::runtime::lock;
use tokio::sync::futures::OwnedNotified;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::Stream;
use crate::reactor::UNACCEPTED;

/// Streams that are ready to be accepted. About as many again can be on their way.
pub(crate) const BACKLOG: usize = 1024;

#[derive(Debug, Default)]
struct State {
    streams: VecDeque<(Stream, OwnedSemaphorePermit)>,
    /// No more will come.
    ended: bool,
}

/// The end that listeners share.
#[derive(Debug)]
pub(crate) struct Backlog {
    state: Mutex<State>,
    changed: Arc<Notify>,
    abandoned: Arc<Notify>,
}

/// A wait for the backlog to change.
pub(crate) type Waiting = Option<Pin<Box<OwnedNotified>>>;

impl Backlog {
    pub(crate) fn new() -> (Arc<Self>, Feeder) {
        let (state, changed, abandoned) = Default::default();
        let backlog = Arc::new(Self { state, changed, abandoned });
        let (room, abandoned) = (Arc::new(Semaphore::new(BACKLOG)), backlog.abandoned.clone());
        let feeder = Feeder { backlog: Arc::downgrade(&backlog), room, abandoned };
        (backlog, feeder)
    }

    /// The next stream, or `None` if no more will come.
    pub(crate) fn poll_next(
        &self,
        cx: &mut Context<'_>,
        waiting: &mut Waiting,
    ) -> Poll<Option<Stream>> {
        loop {
            // Made first, so that it misses no change after the look.
            let changed =
                waiting.get_or_insert_with(|| Box::pin(self.changed.clone().notified_owned()));
            let mut state = lock(&self.state);
            let (next, ended) = (state.streams.pop_front(), state.ended);
            drop(state);
            if next.is_some() || ended {
                *waiting = None;
                return Poll::Ready(
                    next.map(|(stream, _room)| stream).inspect(Stream::note_accepted),
                );
            }
            ready!(changed.as_mut().poll(cx));
            *waiting = None;
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        let streams = std::mem::take(&mut lock(&self.state).streams);
        streams.into_iter().for_each(|(stream, _room)| stream.abort(UNACCEPTED));
        self.abandoned.notify_one();
    }
}

/// The end that adds streams. Dropping it says that no more will come.
#[derive(Debug)]
pub(crate) struct Feeder {
    backlog: Weak<Backlog>,
    room: Arc<Semaphore>,
    abandoned: Arc<Notify>,
}

impl Feeder {
    /// Waits for room for one more stream.
    pub(crate) async fn reserve(&self) -> OwnedSemaphorePermit {
        self.room.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    pub(crate) fn push(&self, stream: Stream, room: OwnedSemaphorePermit) {
        let Some(backlog) = self.backlog.upgrade() else { return stream.abort(UNACCEPTED) };
        lock(&backlog.state).streams.push_back((stream, room));
        backlog.changed.notify_waiters();
    }

    /// Waits until no listener is left.
    pub(crate) async fn abandoned(&self) {
        self.abandoned.notified().await;
    }
}

impl Drop for Feeder {
    fn drop(&mut self) {
        if let Some(backlog) = self.backlog.upgrade() {
            lock(&backlog.state).ended = true;
            backlog.changed.notify_waiters();
        }
    }
}
