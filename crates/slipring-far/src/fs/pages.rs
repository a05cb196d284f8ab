//! Pages of far memory: taking them from the server, giving them back, and moving their bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use futures_util::FutureExt;
use futures_util::future::join_all;
use slipring::remote::{Grant, Region, Request, Shared, Span};

use crate::PAGE;
use crate::client::{Buffers, Client};
use crate::server::MAX_EXTENT_BYTES;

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
    client: Client,
    pub(super) buffers: Buffers,
    /// Each with the number of its pages that are in use.
    extents: BTreeMap<u32, (Grant, u32)>,
    /// The lowest go first, so that a file's pages are mostly adjacent.
    free: BTreeSet<Page>,
    used: u64,
}

fn page_count(extent: Grant) -> u32 {
    (extent.len() / PAGE as u64) as u32
}

impl Pages {
    /// Whether the server has gone, with every page.
    pub(super) fn are_lost(&self) -> bool {
        self.client.peer.closed().now_or_never().is_some()
    }

    pub(super) fn new(client: Client) -> io::Result<Self> {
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
            _ = self.extents.entry(page.extent).and_modify(|extent| extent.1 += 1)
        });
        self.used += count as u64;
        Ok(pages)
    }

    /// Asks for a quarter more than there is, and settles for less, down to `least` pages.
    async fn grow(&mut self, least: u64) -> io::Result<()> {
        let mut count =
            (self.used / 4).clamp(LEAST_EXTENT_PAGES, MAX_EXTENT_BYTES / PAGE as u64).max(least);
        let grant = loop {
            match self.client.allocate(count * PAGE as u64).await {
                Err(error) if error.kind() == io::ErrorKind::StorageFull && count > least => {
                    count = least.max(count / 2)
                }
                result => break result?,
            }
        };
        let extent = (0..).find(|number| !self.extents.contains_key(number)).unwrap_or_default();
        self.extents.insert(extent, (grant, 0));
        self.free.extend((0..page_count(grant)).map(|index| Page { extent, index }));
        Ok(())
    }

    /// Frees pages. The server gets back each extent that is then unused, except the first.
    pub(super) async fn give(&mut self, pages: impl IntoIterator<Item = Page>) {
        let mut emptied = Vec::new();
        for page in pages {
            let Some((grant, in_use)) = self.extents.get_mut(&page.extent) else { continue };
            (*in_use, self.used) = (*in_use - 1, self.used - 1);
            self.free.insert(page);
            emptied.extend((*in_use == 0 && page.extent > 0).then_some((page.extent, *grant)));
        }
        for (extent, grant) in emptied {
            self.extents.remove(&extent);
            (0..page_count(grant)).for_each(|index| _ = self.free.remove(&Page { extent, index }));
            self.client.free(grant).await;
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
        let buffer = buffer.share();
        let submit = |(extent, spans)| {
            self.client.peer.submit(request(self.extents[&extent].0, spans, buffer.clone()))
        };
        join_all(lists.into_iter().map(submit))
            .await
            .into_iter()
            .try_for_each(|result| result.map(drop))?;
        buffer.try_into_region().map_err(|_| io::Error::other("a transfer has kept its buffer"))
    }
}
