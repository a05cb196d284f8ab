//! A client's present connection, and making the next.

use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::Shared;
use slipring_channel::runtime::lock;
use tokio::sync::oneshot;

use super::connection::Connection;
use super::open::open;
use crate::Builder;
use crate::rpc::{Error, ErrorKind, Result};

/// All who need a connection meanwhile share one attempt.
type Attempt = Shared<oneshot::Receiver<Result<Arc<Connection>>>>;

#[derive(Debug)]
enum Line {
    Down,
    Dialing(Attempt),
    Up(Arc<Connection>),
}

#[derive(Debug)]
pub(super) struct Dialer {
    address: String,
    builder: Builder,
    line: Mutex<Line>,
}

impl Dialer {
    pub(super) fn new(address: String, builder: Builder) -> Self {
        // No plain server speaks our RPC.
        Self { address, builder: builder.plain_tcp(false), line: Mutex::new(Line::Down) }
    }

    pub(super) fn address(&self) -> &str {
        &self.address
    }

    /// The latest connection, which may have closed.
    #[inline]
    pub(super) fn current(&self) -> Option<Arc<Connection>> {
        if let Line::Up(connection) = &*lock(&self.line) { Some(connection.clone()) } else { None }
    }

    /// A connection that has just been open.
    pub(super) async fn connection(self: &Arc<Self>) -> Result<Arc<Connection>> {
        let (attempt, to_make) = {
            let mut line = lock(&self.line);
            match &*line {
                Line::Up(connection) if connection.is_open() => return Ok(connection.clone()),
                // One that has a result was lost with its runtime.
                Line::Dialing(attempt) if attempt.peek().is_none() => (attempt.clone(), None),
                _ => {
                    let (sender, receiver) = oneshot::channel();
                    let attempt = receiver.shared();
                    *line = Line::Dialing(attempt.clone());
                    (attempt, Some(sender))
                }
            }
        };
        if let Some(sender) = to_make {
            // In a task, so that it does not depend on any one caller.
            let dialer = self.clone();
            tokio::spawn(async move { sender.send(dialer.dial().await) });
        }
        attempt.await.unwrap_or_else(|_| {
            Err(Error::before(ErrorKind::Unavailable, "the runtime has shut down"))
        })
    }

    async fn dial(&self) -> Result<Arc<Connection>> {
        let opened = open(&self.address, &self.builder).await;
        *lock(&self.line) =
            opened.as_ref().map_or(Line::Down, |connection| Line::Up(connection.clone()));
        opened.map_err(|error| Error::unconnected(&self.address, &error))
    }
}

impl Drop for Dialer {
    fn drop(&mut self) {
        self.current().into_iter().for_each(|connection| connection.retire());
    }
}
