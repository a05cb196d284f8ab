//! Bytes to send beside a body.

use bytes::Bytes;

use crate::remote::{Pages, Region, Shared};
use crate::rpc::{Error, ErrorKind, Result};

/// Bytes that travel beside a request or a reply, with no encoding. Make one with `into`.
///
/// `Bytes`, a `Vec<u8>` or a [`Region`] is given away, and dropped once the peer cannot reach it any more. [`Pages`] or a [`Shared`]
/// is only shared, so keep a clone to use the memory again.
#[derive(Debug)]
pub struct Attachment(Source);

#[derive(Debug)]
enum Source {
    Bytes(Bytes),
    Region(Region),
    Pages(Pages),
}

impl From<Bytes> for Attachment {
    fn from(bytes: Bytes) -> Self {
        Self(Source::Bytes(bytes))
    }
}

impl From<Vec<u8>> for Attachment {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl From<Region> for Attachment {
    fn from(region: Region) -> Self {
        Self(Source::Region(region))
    }
}

impl From<Shared> for Attachment {
    fn from(shared: Shared) -> Self {
        Pages::from(shared).into()
    }
}

impl From<Pages> for Attachment {
    fn from(pages: Pages) -> Self {
        Self(Source::Pages(pages))
    }
}

impl From<&Pages> for Attachment {
    fn from(pages: &Pages) -> Self {
        pages.clone().into()
    }
}

impl Attachment {
    pub(in crate::rpc) fn len(&self) -> usize {
        match &self.0 {
            Source::Bytes(bytes) => bytes.len(),
            Source::Region(region) => region.len(),
            Source::Pages(pages) => pages.len(),
        }
    }

    /// Whether its giver can go on to change it.
    pub(in crate::rpc) fn is_shared(&self) -> bool {
        matches!(self.0, Source::Pages(_))
    }

    pub(in crate::rpc) fn is_on_device(&self) -> bool {
        matches!(&self.0, Source::Pages(pages) if pages.is_on_device())
    }

    /// Copies it, to travel inline. So a region is free at once.
    pub(in crate::rpc) fn append_to(self, inline: &mut Vec<u8>) -> Result<()> {
        match self.0 {
            Source::Bytes(bytes) => inline.extend_from_slice(&bytes),
            Source::Region(region) => inline.extend_from_slice(&region),
            Source::Pages(pages) if pages.is_on_device() => return Err(not_inline()),
            Source::Pages(pages) => pages.views().for_each(|view| view.append_to(inline)),
        }
        Ok(())
    }

    /// Its form for remote memory. It must not be empty.
    pub(in crate::rpc) fn into_pages(self) -> Result<Pages> {
        match self.0 {
            Source::Bytes(bytes) => Ok(Pages::read_only(bytes)?),
            Source::Region(region) => Ok(region.into()),
            Source::Pages(pages) => Ok(pages),
        }
    }
}

pub(super) fn not_inline() -> Error {
    Error::after(
        ErrorKind::Failed,
        "these bytes travel inline, and only an adapter can reach a dma-buf",
    )
}
