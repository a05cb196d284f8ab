//! Scattered parts of one store, which act as one run of bytes.

use std::collections::VecDeque;
use std::ops::{Range, RangeBounds};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use bytes::Bytes;
use futures_channel::oneshot;
use slipring_fabric::{DeferDrops, Memory};

use super::shared::bounded;
use super::{Region, Shared, Store, lock};
use crate::View;

/// Pages that lie anywhere in one pool or region, as one run of bytes in the order in which they were given.
///
/// One lease lends them all, and one request reads or writes them all. The peer sees offsets from zero, and cannot reach
/// what lies between them. Make them from [regions](Self::try_from) of a pool, or by [number](Shared::pages) or by
/// [layer](Shared::layered_pages) from a cache that you divide yourself.
///
/// Like a [`Shared`], they give copies and views but no slices, and their methods panic on a range that is out of
/// bounds. Clones and [slices](Self::slice) share them, and so do the grants, requests and calls that use them.
///
/// ```
/// use slipring_channel::remote::Region;
///
/// let cache = Region::from(b"..cd....ab".to_vec()).share();
/// let pages = cache.pages(2, [4, 1])?;
/// assert_eq!(pages.to_vec(), b"abcd");
/// assert_eq!(cache.pages(2, [1, 1]).unwrap_err().to_string(), "page 1 is listed twice");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Pages {
    list: Arc<List>,
    /// The part of the list that this stands for.
    start: usize,
    len: usize,
}

struct List {
    /// It also spans bytes that are not ours. It is absent only while the list is taken apart.
    memory: Option<Shared>,
    runs: Vec<Run>,
    /// Those who wait to be the only holder.
    waiters: Mutex<VecDeque<oneshot::Sender<List>>>,
}

/// Neighbouring pages.
#[derive(Debug, Clone, Copy)]
struct Run {
    /// Where it starts in the list.
    start: usize,
    /// Where it starts in the memory.
    offset: usize,
    len: usize,
}

/// Why some pages cannot be used as one.
#[derive(thiserror::Error)]
#[error("{cause}")]
pub struct BadPages {
    cause: String,
    regions: Vec<Region>,
}

impl BadPages {
    fn new(cause: impl fmt::Display) -> Self {
        Self { cause: cause.to_string(), regions: Vec::new() }
    }

    fn too_many() -> Self {
        Self::new(format_args!("a list may have up to {} pages", Pages::MAX_COUNT))
    }

    /// The regions that were given, unchanged.
    pub fn into_regions(self) -> Vec<Region> {
        self.regions
    }
}

impl fmt::Debug for BadPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BadPages").field(&self.cause).finish()
    }
}

impl From<BadPages> for io::Error {
    fn from(bad: BadPages) -> Self {
        Self::new(io::ErrorKind::InvalidInput, bad.cause)
    }
}

impl Shared {
    /// The pages with these `numbers`, where this is an array of pages of `page_bytes` each.
    pub fn pages(
        &self,
        page_bytes: usize,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Result<Pages, BadPages> {
        self.layered_pages(1, page_bytes, numbers)
    }

    /// The pages with these `numbers` in the first layer, then the same in the second, and so on. This must consist of
    /// `layers` arrays of pages, as a model's key-value cache does.
    pub fn layered_pages(
        &self,
        layers: usize,
        page_bytes: usize,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Result<Pages, BadPages> {
        if page_bytes == 0 || layers == 0 || !self.len().is_multiple_of(layers) {
            let len = self.len();
            let cause = format!("{len} bytes are not {layers} layers with pages of {page_bytes}");
            return Err(BadPages::new(cause));
        }
        let (layer_bytes, most) = (self.len() / layers, Pages::MAX_COUNT / layers);
        let numbers = Vec::from_iter(numbers.into_iter().take(most + 1));
        if numbers.len() > most {
            return Err(BadPages::too_many());
        }
        check_numbers(numbers.clone(), layer_bytes / page_bytes)?;
        let in_layer = |layer| {
            numbers
                .iter()
                .map(move |number| (layer * layer_bytes + number * page_bytes, page_bytes))
        };
        let layers = if numbers.is_empty() { 0 } else { layers };
        Ok(Pages::new(self.clone(), join((0..layers).flat_map(in_layer))))
    }
}

/// Whether each number is below `count`, and comes once.
fn check_numbers(mut numbers: Vec<usize>, count: usize) -> Result<(), BadPages> {
    numbers.sort_unstable();
    if let Some(last) = numbers.last().filter(|&&last| last >= count) {
        return Err(BadPages::new(format_args!("there is no page {last} among {count}")));
    }
    match numbers.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(BadPages::new(format_args!("page {} is listed twice", pair[0]))),
        None => Ok(()),
    }
}

/// Makes runs of pages, each of which is an offset and a length.
fn join(pages: impl Iterator<Item = (usize, usize)>) -> Vec<Run> {
    let (mut runs, mut start) = (Vec::<Run>::new(), 0);
    for (offset, len) in pages.filter(|&(_, len)| len > 0) {
        match runs.last_mut() {
            Some(last) if last.offset + last.len == offset => last.len += len,
            _ => runs.push(Run { start, offset, len }),
        }
        start += len;
    }
    runs
}

impl TryFrom<Vec<Region>> for Pages {
    type Error = BadPages;

    /// Takes regions of one pool, which may differ in length. They return there once nothing holds the pages any more.
    fn try_from(mut regions: Vec<Region>) -> Result<Self, BadPages> {
        let bad = match regions.first() {
            None => BadPages::new("a list of regions needs at least one"),
            Some(_) if regions.len() > Self::MAX_COUNT => BadPages::too_many(),
            Some(first) if regions.iter().any(|other| other.store.id != first.store.id) => {
                BadPages::new("the regions of a list must come from one pool")
            }
            Some(_) => {
                let lowest = regions.iter().map(|region| region.offset).min().unwrap_or(0);
                let runs = join(regions.iter().map(|region| (region.offset - lowest, region.len)));
                return Ok(Self::new(Shared::spanning(regions.remove(0), regions), runs));
            }
        };
        Err(BadPages { regions, ..bad })
    }
}

impl From<Shared> for Pages {
    fn from(memory: Shared) -> Self {
        let runs = join([(0, memory.len())].into_iter());
        Self::new(memory, runs)
    }
}

impl From<Region> for Pages {
    fn from(region: Region) -> Self {
        region.share().into()
    }
}

impl Pages {
    /// The most pages in a list.
    pub const MAX_COUNT: usize = 1 << 20;

    fn new(memory: Shared, runs: Vec<Run>) -> Self {
        let len = runs.last().map_or(0, |last| last.start + last.len);
        let list = List { memory: Some(memory), runs, waiters: Mutex::default() };
        Self { list: list.into(), start: 0, len }
    }

    /// Takes `bytes` where they lie. They cannot be written, or become a region.
    #[doc(hidden)]
    pub fn read_only(bytes: Bytes) -> crate::Result<Self> {
        let len = bytes.len();
        Ok(Region::whole(Memory::read_only(bytes)?, len).into())
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of the bytes, such as one layer's.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let range = bounded(range, self.len);
        Self { list: self.list.clone(), start: self.start + range.start, len: range.len() }
    }

    /// The bytes in order, for reading. Neighbouring pages share a view.
    ///
    /// # Panics
    /// If they are a dma-buf's. So do the methods that copy.
    pub fn views(&self) -> impl Iterator<Item = View<'_>> {
        self.views_of(0, self.len)
    }

    /// Copies the bytes into a new vector.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        self.views().for_each(|view| view.append_to(&mut bytes));
        bytes
    }

    /// Copies the bytes from `offset` on, until `into` is full.
    pub fn copy_to(&self, offset: usize, mut into: &mut [u8]) {
        for view in self.views_of(offset, into.len()) {
            view.copy_to(into.split_off_mut(..view.len()).expect("the views add up to the buffer"));
        }
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, mut bytes: &[u8]) {
        for part in self.parts(offset, bytes.len()) {
            self.memory().write(part.start, &bytes[..part.len()]);
            bytes = &bytes[part.len()..];
        }
    }

    /// Whether this is all that is left: no clone, slice, grant, request or call. Only then are the pages safe to reuse, unless you
    /// have lent them in another list too.
    pub fn is_unique(&self) -> bool {
        let is_unique = Arc::strong_count(&self.list) == 1;
        // What the last other holder did comes before what the caller does next.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        is_unique
    }

    /// Waits until this [is unique](Self::is_unique). Use it after dropping a lease, a transfer or a call, which let go in the
    /// background.
    ///
    /// # Cancel safety
    /// Dropping it is dropping the pages.
    pub async fn reclaim(self) -> Self {
        let (Self { list, start, len }, (sender, receiver)) = (self, oneshot::channel());
        lock(&list.waiters).push_back(sender);
        drop(list);
        let list = receiver.await.expect("a list goes to those who wait for it");
        Self { list: list.into(), start, len }
    }

    /// All the regions behind the pages, in their order, if nothing else holds any of them and they are no dma-buf.
    pub fn try_into_regions(mut self) -> Result<Vec<Region>, Self> {
        let Some(list) = Arc::get_mut(&mut self.list)
            .filter(|list| lock(&list.waiters).iter().all(oneshot::Sender::is_canceled))
        else {
            return Err(self);
        };
        match list.memory.take().expect("a list has its memory").try_into_regions() {
            Ok((first, mut regions)) => {
                regions.insert(0, first);
                Ok(regions)
            }
            Err(memory) => {
                list.memory = Some(memory);
                Err(self)
            }
        }
    }

    fn memory(&self) -> &Shared {
        self.list.memory.as_ref().expect("a list has its memory")
    }

    /// The ranges of the memory that hold the `len` bytes at `offset`.
    fn parts(&self, offset: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
        let wanted = bounded(offset..offset.saturating_add(len), self.len);
        let (start, end) = (self.start + wanted.start, self.start + wanted.end);
        let first = self.list.runs.partition_point(|run| run.start + run.len <= start);
        let runs = self.list.runs[first..].iter().take_while(move |run| run.start.max(start) < end);
        runs.map(move |run| {
            let (from, to) = (start.max(run.start), end.min(run.start + run.len));
            run.offset + (from - run.start)..run.offset + (to - run.start)
        })
    }

    fn views_of(&self, offset: usize, len: usize) -> impl Iterator<Item = View<'_>> {
        let all = self.memory().view();
        self.parts(offset, len)
            .map(move |part| all.get(part.start, part.len()).expect("a run lies in the memory"))
    }

    /// Like [`write`](Self::write).
    pub(crate) fn write_view(&self, offset: usize, bytes: View<'_>) {
        let mut done = 0;
        for part in self.parts(offset, bytes.len()) {
            let bytes = bytes.get(done, part.len()).expect("the parts add up to the bytes");
            self.memory().write_view(part.start, bytes);
            done += part.len();
        }
    }

    /// The same bytes, unless they lie apart.
    #[doc(hidden)]
    pub fn to_contiguous(&self) -> Option<Shared> {
        let first = self.parts(0, self.len).next().unwrap_or_default();
        (first.len() == self.len).then(|| self.memory().slice(first))
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        self.memory().place().0
    }

    /// The range of the store that holds the bytes from `offset` to the end of their run.
    pub(crate) fn run_from(&self, offset: usize) -> Range<usize> {
        let part = self.parts(offset, self.len - offset).next().unwrap_or_default();
        let start = self.memory().place().1;
        start + part.start..start + part.end
    }

    /// Whether they are a dma-buf's.
    pub fn is_on_device(&self) -> bool {
        self.store().is_on_device()
    }

    pub(crate) fn can_be_mirrored(&self) -> bool {
        self.memory().can_be_mirrored()
    }

    /// Must be called before an adapter can write any of them.
    pub(crate) fn expose_to_adapter(&self) {
        self.memory().expose_to_adapter();
    }
}

impl Drop for List {
    /// Hands the pages to the first who waits. If that has given up, they are dropped again, for the next.
    fn drop(&mut self) {
        let mut waiters = std::mem::take(&mut *lock(&self.waiters));
        waiters.retain(|waiter| !waiter.is_canceled());
        if let Some(first) = waiters.pop_front() {
            let (memory, runs) = (self.memory.take(), std::mem::take(&mut self.runs));
            let list = Self { memory, runs, waiters: waiters.into() };
            DeferDrops::outside(move || drop(first.send(list)));
        }
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("len", &self.len).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::remote::Pool;

    #[test]
    fn bad_lists_are_refused_by_their_cause_and_regions_come_back() {
        let cache = Region::new(64).unwrap().share();
        let cause = |result: Result<Pages, BadPages>| result.unwrap_err().to_string();
        assert_eq!(cause(cache.pages(8, [3, 0, 3])), "page 3 is listed twice");
        assert_eq!(cause(cache.pages(8, [0, 8])), "there is no page 8 among 8");
        assert_eq!(cause(cache.layered_pages(2, 8, [4])), "there is no page 4 among 4");
        assert!(cause(cache.pages(8, [usize::MAX])).starts_with("there is no page"));
        assert_eq!(cause(cache.pages(8, 0..)), "a list may have up to 1048576 pages");
        assert_eq!(cause(cache.pages(0, [0])), "64 bytes are not 1 layers with pages of 0");
        assert_eq!(
            cause(cache.layered_pages(3, 8, [0])),
            "64 bytes are not 3 layers with pages of 8"
        );

        let regions = vec![Pool::new(64).unwrap().take(1).unwrap(), vec![7].into()];
        let bad = Pages::try_from(regions).unwrap_err();
        assert_eq!(bad.to_string(), "the regions of a list must come from one pool");
        assert_eq!(*bad.into_regions()[1], [7]);
    }

    #[test]
    fn regions_come_back_in_order_and_only_from_the_last_holder() {
        let pool = Pool::new(4096).unwrap();
        let [a, between, b] = [3, 64, 2].map(|len| pool.take(len).unwrap());
        let pages = Pages::try_from(vec![b, a]).unwrap();
        pages.write(0, b"12345");
        let slice = pages.slice(1..3);
        let pages = pages.try_into_regions().unwrap_err();
        assert_eq!(slice.to_vec(), b"23");
        drop(slice);
        let regions = pages.try_into_regions().unwrap();
        assert_eq!(
            (&*regions[0], &*regions[1], &*between),
            (&b"12"[..], &b"345"[..], &[0; 64][..])
        );
    }

    #[test]
    fn read_only_bytes_never_become_a_region() {
        let pages = Pages::read_only(Bytes::from_static(b"fixed")).unwrap();
        assert!(pages.to_contiguous().unwrap().try_into_region().is_err());
        assert_eq!(pages.try_into_regions().unwrap_err().to_vec(), b"fixed");
    }

    proptest! {
        #[test]
        fn a_write_changes_its_own_bytes_of_the_listed_pages_and_no_other(
            numbers in Just(Vec::from_iter(0..8_usize)).prop_shuffle(),
            (layers, page_bytes, count) in (1..4_usize, 1..6_usize, 0..=8_usize),
            cuts in prop::array::uniform3(any::<prop::sample::Index>()),
        ) {
            let cache = Region::new(layers * 8 * page_bytes).unwrap().share();
            let pages = cache.layered_pages(layers, page_bytes, numbers[..count].to_vec()).unwrap();
            let mut cuts = cuts.map(|cut| cut.index(pages.len() + 1));
            cuts.sort_unstable();
            let [skipped, start, end] = cuts;
            let bytes = Vec::from_iter((start..end).map(|index| index as u8 + 1));
            pages.slice(skipped..).write(start - skipped, &bytes);

            let mut expected = vec![0; cache.len()];
            for index in start..end {
                let (layer, page) = (index / page_bytes / count, index / page_bytes % count);
                expected[(layer * 8 + numbers[page]) * page_bytes + index % page_bytes] = index as u8 + 1;
            }
            prop_assert_eq!(cache.view().to_vec(), expected);
            prop_assert_eq!(pages.slice(start..end).to_vec(), bytes);
        }
    }
}
