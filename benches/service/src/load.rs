//! What the clients ask for.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Error, bail};

const KIB: u32 = 1 << 10;
const MIB: u32 = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Load {
    /// Each has a task that sends a request and waits for its reply, again and again.
    pub(crate) busy_connections: usize,
    /// Each has made one request, and has a task that waits to read.
    pub(crate) quiet_connections: usize,
    /// The lengths of the replies, in turn.
    pub(crate) replies: &'static [u32],
    /// How long the handler computes.
    pub(crate) work_micros: u32,
    /// Between two requests.
    pub(crate) pause: Duration,
    /// Each request has a connection of its own.
    pub(crate) reconnects: bool,
    /// Threads that compute meanwhile, for each CPU.
    pub(crate) crowd: usize,
}

impl FromStr for Load {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let busy = |busy_connections| Self {
            busy_connections,
            quiet_connections: 0,
            replies: &[64],
            work_micros: 0,
            pause: Duration::ZERO,
            reconnects: false,
            crowd: 0,
        };
        Ok(match name {
            "one" => busy(1),
            "busy-64" => busy(64),
            "busy-1000" => busy(1000),
            "replies-16k" => Self { replies: &[16 * KIB], ..busy(32) },
            "replies-1m" => Self { replies: &[MIB], ..busy(32) },
            "mixed" => {
                Self { replies: &[64, 64, KIB, 64, 16 * KIB, 64, KIB, 256 * KIB], ..busy(32) }
            }
            "compute" => Self { work_micros: 50, ..busy(16) },
            "quiet" => Self { quiet_connections: 2000, ..busy(8) },
            "crowded" => Self { crowd: 1, ..busy(8) },
            "sparse" => Self { pause: Duration::from_millis(2), ..busy(1) },
            "paced" => Self { pause: Duration::from_millis(50), ..busy(1000) },
            "connect" => Self { reconnects: true, ..busy(8) },
            _ => bail!("there is no load {name:?}"),
        })
    }
}

/// What a client sends.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Request {
    /// The reply begins and ends with it.
    pub(crate) number: u64,
    pub(crate) reply_bytes: u32,
    pub(crate) work_micros: u32,
}

impl Request {
    pub(crate) const BYTES: usize = 64;

    pub(crate) fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.number.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.reply_bytes.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.work_micros.to_le_bytes());
        bytes
    }

    pub(crate) fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self {
            number: u64::from_le_bytes(std::array::from_fn(|at| bytes[at])),
            reply_bytes: u32::from_le_bytes(std::array::from_fn(|at| bytes[8 + at])),
            work_micros: u32::from_le_bytes(std::array::from_fn(|at| bytes[12 + at])),
        }
    }
}
