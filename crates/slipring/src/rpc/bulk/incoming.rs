//! A request's attachments, as its handler has them.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use slipring_channel::runtime::lock;
use tokio::sync::OnceCell;

use super::attachment::not_inline;
use super::wire::Carried;
use crate::Connection;
use crate::remote::{Grant, Pages, Peer, Region, Request, Span};
use crate::rpc::memory::{ConnectionUsage, Reservation};
use crate::rpc::stall::StallTimer;
use crate::rpc::{Error, ErrorKind, Result};

/// What a connection allows one call to fetch into new memory.
#[derive(Debug)]
pub(in crate::rpc) struct Allowance {
    pub(in crate::rpc) usage: Arc<ConnectionUsage>,
    pub(in crate::rpc) max_message_bytes: usize,
    /// The call's request has the connection's one spare place.
    pub(in crate::rpc) has_spare_place: bool,
}

/// What the attachments of one call share.
///
/// The first fetch into new memory reserves that for all of them, as for one request. So calls never wait for each other's part.
#[derive(Debug)]
pub(in crate::rpc) struct Fetcher {
    connection: Connection,
    allowance: Allowance,
    lent_bytes: u64,
    /// It is emptied when the call ends.
    reservation: OnceCell<Mutex<Option<Box<Reservation>>>>,
}

impl Fetcher {
    /// One for `attachments`, and those as the handler has them.
    pub(in crate::rpc) fn new(
        connection: Connection,
        allowance: Allowance,
        attachments: Vec<Carried>,
    ) -> (Arc<Self>, Vec<IncomingAttachment>) {
        let lent_len =
            |carried: &Carried| if let Carried::Lent(grant) = carried { grant.len() } else { 0 };
        let lent_bytes = attachments.iter().map(lent_len).fold(0, u64::saturating_add);
        let fetcher =
            Arc::new(Self { connection, allowance, lent_bytes, reservation: OnceCell::new() });
        let incoming = attachments
            .into_iter()
            .map(|carried| IncomingAttachment { carried, fetcher: fetcher.clone() })
            .collect();
        (fetcher, incoming)
    }

    pub(in crate::rpc) fn end_call(&self) {
        let reservation = self.reservation.get().and_then(|reservation| lock(reservation).take());
        drop(reservation);
    }

    async fn reserve(&self) -> Result<()> {
        let Allowance { usage, max_message_bytes, has_spare_place } = &self.allowance;
        if self.lent_bytes > *max_message_bytes as u64 {
            let why = format!(
                "the attachments come to {} bytes, and `fetch` allows {max_message_bytes}; raise max_message_bytes, or use fetch_into",
                self.lent_bytes
            );
            return Err(Error::after(ErrorKind::TooLong, why));
        }
        let bytes = self.lent_bytes as usize;
        let reserve = || async {
            let reservation = if *has_spare_place {
                usage.reserve_beside_spare_place(bytes)
            } else {
                usage.reserve_for_handler(bytes).await
            };
            Mutex::new(Some(reservation))
        };
        self.reservation.get_or_init(reserve).await;
        Ok(())
    }

    async fn fetch(&self, grant: Grant) -> Result<Bytes> {
        self.reserve().await?;
        let peer = self.connection.remote()?;
        let read = peer.read(grant, 0, vec![0; grant.len() as usize]);
        let region = StallTimer::default().unless_stalled(|| moved_bytes(&peer), read).await??;
        Ok(Bytes::from_owner(region))
    }
}

/// What all transfers on a connection have moved, since one can wait long behind others.
fn moved_bytes(peer: &Peer) -> u64 {
    let stats = peer.stats().unwrap_or_default();
    let started =
        stats.registered_bytes + stats.copied_bytes + stats.mapped_bytes + stats.message_bytes;
    started.saturating_sub(stats.in_flight_bytes as u64)
}

/// An attachment of a request. A long one stays at the caller until it is fetched, and can be fetched until the call ends.
///
/// # Cancel safety
/// A fetch that is dropped can be made again. The memory that it was given is dropped once nothing can land there.
#[derive(Debug, Clone)]
pub struct IncomingAttachment {
    carried: Carried,
    fetcher: Arc<Fetcher>,
}

impl IncomingAttachment {
    /// The number of bytes, by the caller's word. Check it before you find memory for them.
    pub fn len(&self) -> usize {
        match &self.carried {
            Carried::Inline(bytes) => bytes.len(),
            Carried::Lent(grant) => grant.len() as usize,
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fetches it into new memory, once the budget has room. All the call's attachments together may then have up to
    /// [`max_message_bytes`](crate::Builder::max_message_bytes). A short one shares a buffer with its neighbours, so copy one
    /// that you keep.
    pub async fn fetch(&self) -> Result<Bytes> {
        match &self.carried {
            Carried::Inline(bytes) => Ok(bytes.clone()),
            Carried::Lent(grant) => self.fetcher.fetch(*grant).await,
        }
    }

    /// Fetches it into the start of `region`, and gives that back. An adapter puts it straight into a pool's.
    pub async fn fetch_into(&self, mut region: Region) -> Result<Region> {
        self.check_fits(region.len())?;
        match &self.carried {
            Carried::Inline(bytes) => region[..bytes.len()].copy_from_slice(bytes),
            Carried::Lent(grant) => {
                let spans = vec![Span { local: 0, remote: 0, len: self.len() }];
                let read = self
                    .fetcher
                    .connection
                    .remote()?
                    .submit(Request::read_spans(*grant, spans, region));
                region = read.await?.region.expect("a request gives back its region");
            }
        }
        Ok(region)
    }

    /// Fetches it into the start of `pages`.
    pub async fn fetch_into_pages(&self, pages: &Pages) -> Result<()> {
        self.check_fits(pages.len())?;
        match &self.carried {
            Carried::Inline(_) if pages.is_on_device() => return Err(not_inline()),
            Carried::Inline(bytes) => pages.write(0, bytes),
            Carried::Lent(grant) => {
                self.fetcher
                    .connection
                    .remote()?
                    .read_pages(*grant, 0, &pages.slice(..self.len()))
                    .await?
            }
        }
        Ok(())
    }

    fn check_fits(&self, room: usize) -> Result<()> {
        if self.len() <= room {
            return Ok(());
        }
        let why = format!("an attachment of {} bytes does not fit in {room}", self.len());
        Err(Error::after(ErrorKind::TooLong, why))
    }
}
