//! One file's bytes. A page that was never written is a hole, and the last page is zeros beyond the size.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use slipring::remote::{Region, Request};

use super::pages::{Page, Pages, Part};
use crate::PAGE;

/// One write of zeros has up to this many pages, which fit our buffers.
const ZERO_PAGES: u64 = 256;

#[derive(Debug, Default)]
pub(super) struct Contents {
    size: u64,
    pages: BTreeMap<u64, Page>,
}

/// For each page that `len` bytes at `offset` touch: its number, where they start in it, how many came before, and
/// how many it has.
fn split_into_pages(
    offset: u64,
    len: usize,
) -> impl Iterator<Item = (u64, usize, usize, usize)> + Clone {
    let (first, skipped) = (offset / PAGE as u64, (offset % PAGE as u64) as usize);
    (0..if len == 0 { 0 } else { (skipped + len).div_ceil(PAGE) }).map(move |index| {
        let (start, end) = (skipped.max(index * PAGE), (skipped + len).min((index + 1) * PAGE));
        (first + index as u64, start % PAGE, start - skipped, end - start)
    })
}

impl Contents {
    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn page_count(&self) -> u64 {
        self.pages.len() as u64
    }

    /// Up to `len` bytes at `offset`.
    pub(super) async fn read(&self, offset: u64, len: usize, far: &Pages) -> io::Result<Region> {
        let len = self.size.saturating_sub(offset).min(len as u64) as usize;
        let (buffer, mut parts) = (far.buffers.take(len), Vec::new());
        for (number, within, local, len) in split_into_pages(offset, len) {
            if let Some(&page) = self.pages.get(&number) {
                parts.push(Part { page, within, local, len });
            }
        }
        far.transfer(parts.into_iter(), buffer, Request::read_spans).await
    }

    /// If there is no room for all of `data`, nothing changes.
    pub(super) async fn write(
        &mut self,
        offset: u64,
        data: &[u8],
        far: &mut Pages,
    ) -> io::Result<()> {
        let end = offset.checked_add(data.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        let holes = Vec::from_iter(
            split_into_pages(offset, data.len())
                .map(|part| part.0)
                .filter(|number| !self.pages.contains_key(number)),
        );
        let taken = far.take(holes.len()).await?;
        let mut fresh = BTreeMap::from_iter(holes.into_iter().zip(taken));

        // A fresh page is written whole, since it holds another file's bytes.
        let skipped = (offset % PAGE as u64) as usize;
        let mut buffer = far.buffers.take((skipped + data.len()).next_multiple_of(PAGE));
        buffer[skipped..][..data.len()].copy_from_slice(data);
        let parts = split_into_pages(offset, data.len()).map(|(number, within, before, len)| {
            match fresh.get(&number) {
                Some(&page) => {
                    Part { page, within: 0, local: skipped + before - within, len: PAGE }
                }
                None => Part { page: self.pages[&number], within, local: skipped + before, len },
            }
        });
        if let Err(error) = far.transfer(parts, buffer, Request::write_spans).await {
            far.free_pages(std::mem::take(&mut fresh).into_values()).await;
            return Err(error);
        }
        self.pages.extend(fresh);
        self.size = if data.is_empty() { self.size } else { self.size.max(end) };
        Ok(())
    }

    /// Gives each hole in `range` a page, so that writes there cannot lack room. The size stays.
    pub(super) async fn reserve(&mut self, range: Range<u64>, far: &mut Pages) -> io::Result<()> {
        let (mut first, end) = (range.start / PAGE as u64, range.end.div_ceil(PAGE as u64));
        while first < end {
            let next_used = self.pages.range(first..end).next().map_or(end, |(&number, _)| number);
            let count = (next_used - first).min(ZERO_PAGES);
            self.write_zeros(first * PAGE as u64, count as usize * PAGE, far).await?;
            first += count.max(1);
        }
        Ok(())
    }

    /// Makes `range` zeros, and frees its whole pages. The size stays.
    pub(super) async fn punch_hole(
        &mut self,
        range: Range<u64>,
        far: &mut Pages,
    ) -> io::Result<()> {
        let start = range.start.next_multiple_of(PAGE as u64).min(range.end);
        let end = (range.end - range.end % PAGE as u64).max(start);
        for edge in [range.start..start, end..range.end] {
            if self.pages.contains_key(&(edge.start / PAGE as u64)) {
                self.write_zeros(edge.start, (edge.end - edge.start) as usize, far).await?;
            }
        }
        let whole = self.pages.extract_if(start / PAGE as u64..end / PAGE as u64, |_, _| true);
        far.free_pages(whole.map(|(_, page)| page)).await;
        Ok(())
    }

    /// The size stays.
    async fn write_zeros(&mut self, offset: u64, len: usize, far: &mut Pages) -> io::Result<()> {
        let size = self.size;
        self.write(offset, &vec![0; len], far).await?;
        self.size = size;
        Ok(())
    }

    /// Makes it at least `size` bytes long.
    pub(super) fn extend(&mut self, size: u64) {
        self.size = self.size.max(size);
    }

    pub(super) async fn truncate(&mut self, size: u64, far: &mut Pages) -> io::Result<()> {
        let within = (size % PAGE as u64) as usize;
        if size < self.size && within > 0 && self.pages.contains_key(&(size / PAGE as u64)) {
            self.write(size, &[0; PAGE][within..], far).await?;
        }
        self.size = size;
        far.free_pages(self.pages.split_off(&size.div_ceil(PAGE as u64)).into_values()).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use slipring::Listener;
    use slipring::rpc::{Running, Server};

    use super::*;
    use crate::client::Client;

    async fn pages(capacity: u64) -> (Pages, Running) {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let server = Server::new(crate::router(capacity)).spawn(listener);
        (Pages::new(Client::connect(&address).await.unwrap().into()).unwrap(), server)
    }

    #[tokio::test]
    async fn files_that_reuse_each_others_pages_act_like_vectors() {
        let ((mut far, _server), mut random) = (pages(64 << 20).await, fastrand::Rng::with_seed(1));
        let mut files: [(Contents, Vec<u8>); 3] = Default::default();
        for _ in 0..5000 {
            let (file, model) = &mut files[random.usize(..3)];
            let mut near_a_page = |pages| {
                random.usize(..pages) * PAGE
                    + [0, 0, 1, PAGE - 1, random.usize(..PAGE)][random.usize(..5)]
            };
            let (offset, len) = (near_a_page(700), near_a_page(4) * [1, 1, 1, 50][model.len() % 4]);
            match random.u8(..10) {
                0 => {
                    file.truncate(offset as u64, &mut far).await.unwrap();
                    model.resize(offset, 0);
                }
                1..4 if len > 0 => {
                    let data = vec![random.u8(1..); len];
                    file.write(offset as u64, &data, &mut far).await.unwrap();
                    model.resize(model.len().max(offset + len), 0);
                    model[offset..][..len].copy_from_slice(&data);
                }
                4 => file.reserve(offset as u64..(offset + len) as u64, &mut far).await.unwrap(),
                5 => {
                    file.punch_hole(offset as u64..(offset + len) as u64, &mut far).await.unwrap();
                    model.iter_mut().skip(offset).take(len).for_each(|byte| *byte = 0);
                }
                _ => {
                    let expected = &model[offset.min(model.len())..(offset + len).min(model.len())];
                    assert!(*file.read(offset as u64, len, &far).await.unwrap() == *expected);
                }
            }
            assert_eq!(file.size(), model.len() as u64);
        }
    }

    #[tokio::test]
    async fn full_server_refuses_a_whole_write_and_takes_memory_back() {
        let ((mut far, _server), mut file) = (pages((9 << 20) + 8192).await, Contents::default());
        for index in 0..9 {
            file.write((1 << 40) + (index << 20), &[1; 1 << 20], &mut far).await.unwrap();
        }
        let error = file.write(1, &[2; 8192], &mut far).await.unwrap_err();
        assert!(
            error.kind() == io::ErrorKind::StorageFull && error.to_string().contains("it is full"),
            "{error}"
        );
        assert_eq!(
            (*file.read(0, 8, &far).await.unwrap() == [0; 8], far.counts().await.unwrap()),
            (true, (9 << 8, 2))
        );
        file.write(0, &[2; 8192], &mut far).await.unwrap();

        file.truncate(0, &mut far).await.unwrap();
        assert_eq!(far.counts().await.unwrap(), (0, (9 << 8) + 2));
    }
}
