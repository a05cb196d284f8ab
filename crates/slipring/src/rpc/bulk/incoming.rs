//! A request's attachments, as its handler has them.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use slipring_channel::runtime::lock;

use super::attachment::not_inline;
use super::wire::Carried;
use crate::Connection;
use crate::remote::{Grant, Pages, Region, Request, Span};
use crate::rpc::memory::{ConnectionUsage, Reservation};
use crate::rpc::stall::StallTimer;
use crate::rpc::{Error, ErrorKind, Result, wire};

/// A fetch into memory of ours is cut into reads of this length, so that a stall shows.
const READ_BYTES: usize = 1 << 20;

/// What the attachments of one call share.
#[derive(Debug)]
pub(in crate::rpc) struct Fetcher {
    connection: Connection,
    usage: Arc<ConnectionUsage>,
    max_message_bytes: usize,
    /// For what has been fetched into memory of ours. As a request does, that counts until its call ends.
    reservations: Mutex<Vec<Reservation>>,
}

impl Fetcher {
    pub(in crate::rpc) fn new(
        connection: Connection,
        usage: Arc<ConnectionUsage>,
        max_message_bytes: usize,
    ) -> Arc<Self> {
        Arc::new(Self { connection, usage, max_message_bytes, reservations: Mutex::default() })
    }

    pub(in crate::rpc) fn attachment(self: &Arc<Self>, carried: Carried) -> IncomingAttachment {
        IncomingAttachment { carried, fetcher: self.clone() }
    }

    pub(in crate::rpc) fn end_call(&self) {
        let reservations = std::mem::take(&mut *lock(&self.reservations));
        drop(reservations);
    }

    async fn fetch(&self, grant: Grant) -> Result<Bytes> {
        let len = grant.len() as usize;
        wire::check_len("fetch", len, self.max_message_bytes).map_err(|why| {
            Error::after(ErrorKind::TooLong, format_args!("{why}, or use fetch_into"))
        })?;
        let mut reservation = self.usage.clone().reserve_in_turn(len).await;
        let (peer, pages) = (self.connection.remote()?, Pages::from(Region::from(vec![0; len])));
        let reads = Vec::from_iter((0..len).step_by(READ_BYTES).map(|start| {
            let part = pages.slice(start..len.min(start + READ_BYTES));
            (start, peer.read_pages(grant, start as u64, &part))
        }));
        let mut timer = StallTimer::default();
        for (start, read) in reads {
            timer.unless_stalled(start, read).await??;
        }
        // The handler may fetch another before it ends.
        reservation.leave_spare_place();
        lock(&self.reservations).push(*reservation);
        let mut regions = pages.try_into_regions().expect("every read has let go");
        Ok(Bytes::from_owner(regions.remove(0)))
    }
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

    /// Fetches it into new memory, once the budget has room. That allows up to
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
