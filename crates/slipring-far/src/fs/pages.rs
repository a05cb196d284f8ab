//! Pages of far memory: taking them from the server, giving them back, and moving their bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use slipring::remote::{Grant, Region, Request, Shared, Span};

use crate::PAGE;
use crate::client::{Buffers, Client};
use crate::protocol::{ExtentId, MAX_EXTENT_BYTES};

const LEAST_EXTENT_PAGES: u64 = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Page {
    extent: u32,
    index: u32,
}

/// Bytes of a page, and where they are in a buffer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Part {
    pub(super) page: Page,
    pub(super) within: usize,
    pub(super) local: usize,
    pub(super) len: usize,
}

#[derive(Debug)]
pub(super) struct Pages {
    client: Arc<Client>,
    pub(super) buffers: Buffers,
    extents: BTreeMap<u32, Extent>,
    /// The lowest go first, so that a file's pages are mostly adjacent.
    free: BTreeSet<Page>,
    used: u64,
}

#[derive(Debug, Clone, Copy)]
struct Extent {
    id: ExtentId,
    page_count: u32,
    used_pages: u32,
}

impl Pages {
    pub(super) fn new(client: Arc<Client>) -> io::Result<Self> {
        Ok(Self {
            client,
            buffers: Buffers::new()?,
            extents: BTreeMap::new(),
            free: BTreeSet::new(),
            used: 0,
        })
    }

    /// The pages that are in use, and that could still be had.
    pub(super) async fn counts(&self) -> io::Result<(u64, u64)> {
        Ok((self.used, self.free.len() as u64 + self.client.available().await? / PAGE as u64))
    }

    /// Takes `count` pages or none. They hold what was last there.
    pub(super) async fn take(&mut self, count: usize) -> io::Result<Vec<Page>> {
        if self.free.len() < count {
            self.grow((count - self.free.len()) as u64).await?;
        }
        let pages = Vec::from_iter(std::iter::from_fn(|| self.free.pop_first()).take(count));
        pages.iter().for_each(|page| {
            _ = self.extents.entry(page.extent).and_modify(|extent| extent.used_pages += 1)
        });
        self.used += count as u64;
        Ok(pages)
    }

    /// Asks for a quarter more than there is, and settles for less, down to `least` pages.
    async fn grow(&mut self, least: u64) -> io::Result<()> {
        let mut count =
            (self.used / 4).clamp(LEAST_EXTENT_PAGES, MAX_EXTENT_BYTES / PAGE as u64).max(least);
        let id = loop {
            match self.client.allocate(count * PAGE as u64).await {
                Err(error) if error.kind() == io::ErrorKind::StorageFull && count > least => {
                    count = least.max(count / 2)
                }
                result => break result?,
            }
        };
        let extent = (0..).find(|number| !self.extents.contains_key(number)).unwrap_or_default();
        self.extents.insert(extent, Extent { id, page_count: count as u32, used_pages: 0 });
        self.free.extend((0..count as u32).map(|index| Page { extent, index }));
        Ok(())
    }

    /// Frees pages. The server gets back each extent that is then unused, except the first.
    pub(super) async fn free_pages(&mut self, pages: impl IntoIterator<Item = Page>) {
        let mut emptied = Vec::new();
        for page in pages {
            let Some(extent) = self.extents.get_mut(&page.extent) else { continue };
            extent.used_pages -= 1;
            self.used -= 1;
            self.free.insert(page);
            if extent.used_pages == 0 && page.extent > 0 {
                emptied.push((page.extent, *extent));
            }
        }
        for (extent, Extent { id, page_count, .. }) in emptied {
            self.extents.remove(&extent);
            (0..page_count).for_each(|index| _ = self.free.remove(&Page { extent, index }));
            self.client.free(id).await;
        }
    }

    /// Makes one scatter list for each extent, and waits for them all.
    pub(super) async fn transfer(
        &self,
        parts: impl Iterator<Item = Part>,
        buffer: Region,
        request: fn(Grant, Vec<Span>, Shared) -> Request,
    ) -> io::Result<Region> {
        let mut lists = BTreeMap::<u32, Vec<Span>>::new();
        for Part { page, within, local, len } in parts {
            let (list, remote) = (
                lists.entry(page.extent).or_default(),
                u64::from(page.index) * PAGE as u64 + within as u64,
            );
            match list.last_mut() {
                Some(last)
                    if (last.remote + last.len as u64, last.local + last.len)
                        == (remote, local) =>
                {
                    last.len += len
                }
                _ => list.push(Span { local, remote, len }),
            }
        }
        let mut buffer = buffer.share();
        loop {
            let session = self.client.session().await?;
            let requests = lists.iter().map(|(extent, spans)| {
                request(session.grant(self.extents[extent].id), spans.clone(), buffer.clone())
            });
            let Err(failed) = session.transfer(requests).await else { break };
            self.client.suspend(&session, &failed);
            // The failed requests may hold the buffer for a while yet.
            let mut copy = self.buffers.take(buffer.len());
            copy.copy_from_slice(&buffer.view().to_vec());
            buffer = copy.share();
        }
        buffer.try_into_region().map_err(|_| io::Error::other("a transfer has kept its buffer"))
    }
}
