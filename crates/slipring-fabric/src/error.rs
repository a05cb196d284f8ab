use std::fmt::Display;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

/// The result of a call on a provider or on memory.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call on a provider or on memory failed.
///
/// It is `Clone` so that every later caller can be given the first cause.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range.
    #[error("{name} is {value}, but must be {allowed}")]
    Setting {
        /// The setting's name.
        name: &'static str,
        /// The value that was given.
        value: String,
        /// The values that would do.
        allowed: String,
    },
    /// Registering memory would pass the process's limit on locked memory.
    #[error(
        "cannot lock {need} more bytes for the adapter: the memlock limit is {limit} bytes; raise \
         it with `ulimit -l`, systemd's LimitMEMLOCK or `docker run --ulimit memlock=-1`"
    )]
    MemoryLock {
        /// The bytes that this registration needs.
        need: u64,
        /// The limit for all registrations together.
        limit: u64,
    },
    /// The operating system or the device refused an operation.
    #[error("cannot {operation}: {cause}")]
    Os {
        /// What was attempted.
        operation: &'static str,
        /// What the system answered.
        cause: Arc<io::Error>,
    },
    /// A library, device, route or feature is missing. The text says which, and the remedy.
    #[error("{0}")]
    Unavailable(String),
    /// The device is of a kind that cannot be used, such as EFA.
    #[error("the device has no reliable connections (RC), which Slipring needs")]
    NoReliableConnections,
    /// The InfiniBand port's partition table is empty.
    #[error("the port is in no partition; see its subnet manager")]
    NoPartition,
    /// The adapter has refused to register memory in which WRITEs keep their order. This holds its refusal.
    #[error("{0}; if the adapter allows only relaxed ordering, unset SLIPRING_ORDERED_PLACEMENT")]
    OrderRefused(Box<Error>),
    /// The request is malformed, and nothing was done.
    #[error("invalid request: {0}")]
    Invalid(&'static str),
    /// The queue has no room until completions are polled.
    #[error("the queue is full until completions are polled")]
    Full,
    /// Work in flight still uses the region.
    #[error("the region is in use by work in flight")]
    RegionBusy,
    /// The policy denied the work.
    #[error("the policy denied this traffic; see `slipring policy show`")]
    Denied,
    /// The queue pair has failed and will carry nothing more.
    #[error(transparent)]
    Broken(#[from] Failure),
    /// The handle was inherited through `fork`.
    #[error("this handle belongs to the parent process; connect again after fork")]
    Forked,
}

impl Error {
    /// A refusal by the operating system. `operation` completes the words "cannot ...".
    #[doc(hidden)]
    pub fn os(operation: &'static str, cause: impl Into<io::Error>) -> Self {
        Self::Os { operation, cause: Arc::new(cause.into()) }
    }

    /// Whether a driver has said that it cannot do this at all.
    #[doc(hidden)]
    pub fn is_unsupported(&self) -> bool {
        matches!(self, Self::Os { cause, .. } if cause.raw_os_error() == Some(libc::EOPNOTSUPP))
    }

    /// A bad setting. `allowed` completes the words "must be ...".
    #[doc(hidden)]
    pub fn setting(name: &'static str, value: impl Display, allowed: impl Display) -> Self {
        Self::Setting { name, value: value.to_string(), allowed: allowed.to_string() }
    }

    /// Refuses a setting that lies outside `range`.
    #[doc(hidden)]
    pub fn check_range<T>(name: &'static str, value: T, range: RangeInclusive<T>) -> Result<()>
    where
        T: PartialOrd + Display,
    {
        if range.contains(&value) {
            return Ok(());
        }
        Err(Self::setting(name, value, format_args!("from {} to {}", range.start(), range.end())))
    }
}

/// Why work failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The key, the range or the rights did not match the target's region.
    #[error("a remote access was refused: wrong key, range or rights")]
    RemoteAccess,
    /// A request was malformed, or a SEND was longer than the receive.
    #[error("a request was malformed, or too long for its receive")]
    InvalidRequest,
    /// A SEND or immediate found no posted receive.
    #[error("a message arrived while no receive was posted")]
    ReceiverNotReady,
    /// The peer's adapter stopped answering.
    #[error("the peer's adapter does not answer; check the link, route, GID and MTU")]
    Unreachable,
    /// The peer closed the connection, or exited.
    #[error("the peer closed the connection or exited")]
    Disconnected,
    /// The peer sent bytes that make no sense.
    #[error("the peer broke the protocol")]
    Protocol,
    /// The queue pair had already failed.
    #[error("the queue pair has failed")]
    Flushed,
    /// The local device, its port or its completion queue failed.
    #[error("the local device failed")]
    Device,
    /// A broker has ended it, or will not connect it.
    #[error("the policy denies this peer")]
    Denied,
    /// Another `ibv_wc_status`.
    #[error("the adapter reported completion status {0}")]
    Other(u32),
}
