//! How far a connection's life has come.

use crate::{Error, Result};

/// The steps that a connection has taken. None is ever undone, except that it stops leaving.
#[derive(Debug, Default)]
pub struct Lifecycle {
    pub(super) is_connected: bool,
    pub(super) has_finished: bool,
    pub(super) peer_has_finished: bool,
    pub(super) is_closing: bool,
    pub(super) is_released: bool,
    /// We have said goodbye, and keep the lanes until the peer answers.
    pub(super) is_leaving: bool,
    /// The time for connecting holds until it is connected, and not only until the handshake is done.
    pub(super) must_connect_in_time: bool,
    pub(super) error: Option<Error>,
}

impl Lifecycle {
    /// Whether the user has been told that it works.
    #[inline]
    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Whether it has not yet connected, and may still be used once it has.
    #[inline]
    pub fn is_connecting(&self) -> bool {
        !self.is_connected && !self.is_closing && !self.has_ended()
    }

    /// Whether it has connected, and has not begun to close.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_connected && !self.is_closing && !self.has_ended()
    }

    /// Whether the end of our stream is in the outbox.
    #[inline]
    pub fn has_finished(&self) -> bool {
        self.has_finished
    }

    /// Whether the user will read no more.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// Whether it has ended. What had arrived can still be read.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.error.is_some()
    }

    /// Whether it has ended and needs no lane any more.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.has_ended() && !self.is_leaving
    }

    /// Gives the first cause of its end, if it has ended.
    #[inline]
    pub fn check_alive(&self) -> Result<()> {
        match &self.error {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }
}
