use std::fmt::Display;
use std::io;

use super::text::printable;
use crate::remote::{BadPages, Failed, NotLent};
use crate::{ChannelError, ConnectError};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The handler, or a layer around it, gave an error.
    Failed,
    /// The handler panicked.
    Panicked,
    /// The server has no such method.
    UnknownMethod,
    /// A value could not be encoded or decoded: the two ends disagree about the method.
    Encoding,
    /// A message is over [`max_message_bytes`](crate::Builder::max_message_bytes), or a name over 255 bytes.
    TooLong,
    /// The deadline passed.
    TimedOut,
    /// No connection could be made, or it was lost.
    Unavailable,
    /// No connection can be made until something is changed: a key, a setting, a rule, a version, or the address, at which
    /// another kind of server answers. Trying again is of no use.
    Misconfigured,
}

/// Why a call failed. Its text has an escape, such as `\n`, in place of each control character.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(pub(super) Box<Details>);

#[derive(Debug, Clone)]
pub(super) struct Details {
    pub(super) kind: ErrorKind,
    pub(super) code: Option<u32>,
    pub(super) message: String,
    pub(super) may_have_run: bool,
    /// It comes from a client or from a handler. So what it says about running is not about the call being answered.
    pub(super) passed_on: bool,
}

impl Error {
    /// A handler's error. The meaning of `code` is yours. The caller gets the message's first 4 KiB.
    pub fn new(code: u32, message: impl Display) -> Self {
        let mut error = Self::after(ErrorKind::Failed, message);
        error.0.code = Some(code);
        error
    }

    /// One for a call that may have run.
    pub(super) fn after(kind: ErrorKind, message: impl Display) -> Self {
        let message = printable(&message.to_string());
        Self(Box::new(Details { kind, code: None, message, may_have_run: true, passed_on: false }))
    }

    /// One for a call that has not run and never will.
    pub(super) fn before(kind: ErrorKind, message: impl Display) -> Self {
        let mut error = Self::after(kind, message);
        error.0.may_have_run = false;
        error
    }

    /// One for a call that could not be sent, since connecting to `address` has failed.
    pub(super) fn unconnected(address: &str, error: &io::Error) -> Self {
        use io::ErrorKind::{InvalidData, InvalidInput, PermissionDenied, Unsupported};

        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        let is_lasting =
            matches!(error.kind(), InvalidData | InvalidInput | PermissionDenied | Unsupported)
                || matches!(cause, Some(ChannelError::Connect(ConnectError::Service)));
        let kind = if is_lasting { ErrorKind::Misconfigured } else { ErrorKind::Unavailable };
        Self::before(kind, format_args!("cannot reach {address}: {error}"))
    }

    /// The same, with the name of the method that it is about.
    pub(super) fn in_method(mut self, method: &str) -> Self {
        self.0.message = format!("method {method:?}: {}", self.0.message);
        self
    }

    /// Marks it as it leaves a client or a handler.
    pub(super) fn given(mut self) -> Self {
        self.0.passed_on = true;
        self
    }

    /// What to tell the caller of a service that gave `error`.
    pub(super) fn of_service(error: Box<dyn std::error::Error + Send + Sync>) -> Self {
        match error.downcast::<Self>() {
            Ok(mut error) => {
                if error.0.passed_on {
                    (error.0.kind, error.0.may_have_run) = (ErrorKind::Failed, true);
                }
                *error
            }
            Err(other) => Self::after(ErrorKind::Failed, other),
        }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The code that the handler gave to [`new`](Self::new).
    pub fn code(&self) -> Option<u32> {
        self.0.code
    }

    /// `false` means that no handler has seen the call or ever will, so it is safe to repeat.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }
}

impl From<io::Error> for Error {
    /// Lets a handler use `?` on I/O.
    fn from(error: io::Error) -> Self {
        Self::after(ErrorKind::Failed, error)
    }
}

impl From<Failed> for Error {
    /// Lets a handler use `?` on remote memory.
    fn from(failed: Failed) -> Self {
        Self::after(ErrorKind::Failed, failed)
    }
}

impl From<BadPages> for Error {
    fn from(bad: BadPages) -> Self {
        Self::after(ErrorKind::Failed, bad)
    }
}

impl From<ChannelError> for Error {
    /// Lets a handler use `?` on a pool.
    fn from(error: ChannelError) -> Self {
        Self::after(ErrorKind::Failed, error)
    }
}

impl From<NotLent> for Error {
    fn from(refused: NotLent) -> Self {
        refused.error.into()
    }
}
