//! The steps in making a queue pair that can block, and so run on another thread.

use std::fmt;
use std::ops::ControlFlow::{self, Break, Continue};
use std::ops::Deref;
use std::time::Duration;

use slipring_fabric::{Depths, Error, Result};
use slipring_link::{Prepared, QueueMaker};

use slipring_proto::Backoff;

/// Between attempts at a queue pair.
pub(crate) const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
pub(crate) const TOO_SLOW: &str = "the queue pair did not connect in time";

/// A queue pair that its rail does not have yet. If it is dropped, another thread destroys it.
pub(crate) struct NewQueuePair(Option<Box<(Prepared, Dispose)>>);

type Dispose = Box<dyn FnOnce(Prepared) + Send>;

impl NewQueuePair {
    pub(crate) fn new(prepared: Prepared, dispose: impl FnOnce(Prepared) + Send + 'static) -> Self {
        Self(Some(Box::new((prepared, Box::new(dispose)))))
    }

    pub(crate) fn into_prepared(mut self) -> Prepared {
        self.0.take().expect("it is emptied only as it ends").0
    }
}

impl Deref for NewQueuePair {
    type Target = Prepared;

    fn deref(&self) -> &Prepared {
        &self.0.as_ref().expect("it is emptied only as it ends").0
    }
}

impl Drop for NewQueuePair {
    fn drop(&mut self) {
        if let Some((prepared, dispose)) = self.0.take().map(|parts| *parts) {
            dispose(prepared);
        }
    }
}

impl fmt::Debug for NewQueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

#[derive(Debug)]
pub(crate) enum SetupStep {
    /// With `refresh`, the port's addresses are read again first.
    Prepare { maker: QueueMaker, depths: Depths, answering: Option<Vec<u8>>, refresh: bool },
    /// To the peer that made this offer.
    Join(Box<Prepared>, Vec<u8>),
}

impl SetupStep {
    pub(crate) fn join(queue: NewQueuePair, offer: Vec<u8>) -> Self {
        Self::Join(queue.into_prepared().into(), offer)
    }

    /// Gives the result, or itself to be tried again.
    pub(crate) fn run(self, is_in_time: bool) -> ControlFlow<Result<Prepared>, Self> {
        match self {
            _ if !is_in_time => Break(Err(Error::Unavailable(TOO_SLOW.into()))),
            Self::Prepare { maker, depths, answering, refresh } => {
                let fresh = if refresh { maker.refresh() } else { Ok(()) };
                Break(fresh.and_then(|()| maker.prepare(depths, answering.as_deref())))
            }
            Self::Join(queue, offer) => match queue.join(&offer) {
                Ok(queue) if !queue.is_connected() => Continue(Self::Join(queue.into(), offer)),
                result => Break(result),
            },
        }
    }
}
