//! The steps in making a queue pair that can block, and so run on another thread.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;

use slipring_fabric::{Depths, Error, Result};
use slipring_link::{Prepared, QueueMaker};

use slipring_proto::Backoff;

/// Between attempts at a queue pair.
pub(crate) const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
pub(crate) const TOO_SLOW: &str = "the queue pair did not connect in time";

#[derive(Debug)]
pub(crate) enum SetupStep {
    /// With `refresh`, the port's addresses are read again first.
    Prepare { maker: QueueMaker, depths: Depths, answering: Option<Vec<u8>>, refresh: bool },
    /// To the peer that made this offer.
    Join(Box<Prepared>, Vec<u8>),
}

impl SetupStep {
    /// Gives the result, or itself to be tried again.
    pub(crate) fn run(self, is_in_time: bool) -> ControlFlow<Result<Box<Prepared>>, Self> {
        match self {
            _ if !is_in_time => Break(Err(Error::Unavailable(TOO_SLOW.into()))),
            Self::Prepare { maker, depths, answering, refresh } => {
                let fresh = if refresh { maker.refresh() } else { Ok(()) };
                Break(
                    fresh.and_then(|()| maker.prepare(depths, answering.as_deref())).map(Box::new),
                )
            }
            Self::Join(queue, offer) => match queue.join(&offer).map(Box::new) {
                Ok(queue) if !queue.is_connected() => Continue(Self::Join(queue, offer)),
                result => Break(result),
            },
        }
    }
}
