//! A request's attachments, as its handler has them.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::OnceCell;

use super::attachment::not_inline;
use super::call_memory::CallMemory;
use super::wire::Carried;
use crate::Connection;
use crate::remote::{Grant, Pages, Region, Request, Span};
use crate::rpc::{Error, ErrorKind, Result};

/// What the attachments of one call share.
///
/// The first fetch into new memory reserves that for all of them, as for one request. So calls never wait for each other's part.
#[derive(Debug)]
struct Fetcher {
    connection: Connection,
    memory: Arc<CallMemory>,
    max_message_bytes: usize,
    lent_bytes: u64,
    reserved: OnceCell<()>,
}

impl Fetcher {
    async fn fetch(&self, grant: Grant) -> Result<Bytes> {
        let Self { connection, memory, max_message_bytes, lent_bytes, reserved } = self;
        if *lent_bytes > *max_message_bytes as u64 {
            let why = format!(
                "the attachments come to {lent_bytes} bytes, and `fetch` allows {max_message_bytes}; raise max_message_bytes, or use fetch_into"
            );
            return Err(Error::after(ErrorKind::TooLong, why));
        }
        reserved.get_or_try_init(|| memory.reserve(*lent_bytes as usize)).await?;
        let peer = connection.remote()?;
        let read = peer.read(grant, 0, vec![0; grant.len() as usize]);
        Ok(Bytes::from_owner(memory.transfer(&peer, read).await?))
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
    /// All the attachments of one call.
    pub(in crate::rpc) fn all(
        attachments: Vec<Carried>,
        connection: Connection,
        memory: Arc<CallMemory>,
        max_message_bytes: usize,
    ) -> Vec<Self> {
        let lent_len =
            |carried: &Carried| if let Carried::Lent(grant) = carried { grant.len() } else { 0 };
        let lent_bytes = attachments.iter().map(lent_len).fold(0, u64::saturating_add);
        let reserved = OnceCell::new();
        let fetcher =
            Arc::new(Fetcher { connection, memory, max_message_bytes, lent_bytes, reserved });
        attachments.into_iter().map(|carried| Self { carried, fetcher: fetcher.clone() }).collect()
    }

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
                let peer = self.fetcher.connection.remote()?;
                let read = peer.submit(Request::read_spans(*grant, spans, region));
                let done = self.fetcher.memory.transfer(&peer, read).await?;
                region = done.region.expect("a request gives back its region");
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
                let peer = self.fetcher.connection.remote()?;
                let read = peer.read_pages(*grant, 0, &pages.slice(..self.len()));
                self.fetcher.memory.transfer(&peer, read).await?;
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
