//! What is asked of a peer's memory, and what comes of it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use slipring_proto::remote::{Action, Grant, Location, Refusal, SendQueue, Span, Ticket};

use crate::region::{Pages, Region, Shared, Store};
use crate::{Error, View};

/// Only reads and writes have a buffer.
pub(super) type Borrower = slipring_proto::remote::Borrower<Option<Local>>;

/// Describes `len` bytes of a store to the protocol.
pub(super) fn location(store: &Store, len: usize) -> Location {
    Location { store: store.id, len, on_device: store.is_on_device(), is_scattered: false }
}

/// Our side of a transfer. The request holds it for as long as anything could touch it.
#[derive(Debug)]
#[non_exhaustive]
pub enum Local {
    /// It is given back afterwards.
    Region(Region),
    /// It is let go afterwards.
    Shared(Shared),
    /// They are let go afterwards.
    Pages(Pages),
}

impl From<Region> for Local {
    fn from(region: Region) -> Self {
        Self::Region(region)
    }
}

impl From<Vec<u8>> for Local {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Region(bytes.into())
    }
}

impl From<Shared> for Local {
    fn from(shared: Shared) -> Self {
        Self::Shared(shared)
    }
}

impl From<Pages> for Local {
    fn from(pages: Pages) -> Self {
        Self::Pages(pages)
    }
}

impl Local {
    fn len(&self) -> usize {
        match self {
            Self::Region(region) => region.len,
            Self::Shared(shared) => shared.len(),
            Self::Pages(pages) => pages.len(),
        }
    }

    pub(super) fn store(&self) -> &Arc<Store> {
        match self {
            Self::Region(region) => &region.store,
            Self::Shared(shared) => shared.place().0,
            Self::Pages(pages) => pages.store(),
        }
    }

    /// The range of its store that holds its bytes from `offset` on, as far as they lie together.
    pub(super) fn run_from(&self, offset: usize) -> Range<usize> {
        let start = match self {
            Self::Region(region) => region.offset,
            Self::Shared(shared) => shared.place().1,
            Self::Pages(pages) => return pages.run_from(offset),
        };
        start + offset..start + self.len()
    }

    /// Copies its bytes from `offset` on, until `into` is full.
    pub(super) fn copy_to(&self, offset: usize, into: &mut [u8]) {
        match self {
            Self::Pages(pages) => pages.copy_to(offset, into),
            _ => self.store().memory.view(self.run_from(offset).start, into.len()).copy_to(into),
        }
    }

    /// Copies `bytes` to `offset`.
    pub(super) fn write_view(&self, offset: usize, bytes: View<'_>) {
        match self {
            Self::Region(region) => region.store.memory.write_view(region.offset + offset, bytes),
            Self::Shared(shared) => shared.write_view(offset, bytes),
            Self::Pages(pages) => pages.write_view(offset, bytes),
        }
    }

    /// Must be called before an adapter can write it.
    pub(super) fn expose_to_adapter(&self) {
        match self {
            Self::Region(_) => {}
            Self::Shared(shared) => shared.expose_to_adapter(),
            Self::Pages(pages) => pages.expose_to_adapter(),
        }
    }

    pub(super) fn into_region(self) -> Option<Region> {
        if let Self::Region(region) = self { Some(region) } else { None }
    }
}

/// A list that needs no allocation for one entry.
#[derive(Debug)]
enum Spans {
    One(Span),
    Many(Vec<Span>),
}

impl Spans {
    fn as_slice(&self) -> &[Span] {
        match self {
            Self::One(span) => std::slice::from_ref(span),
            Self::Many(spans) => spans,
        }
    }
}

/// Something to do to a peer's memory. If any of it is out of bounds or not allowed, none of it is done.
#[derive(Debug)]
#[must_use = "a request does nothing until it is submitted"]
pub struct Request {
    grant: Grant,
    action: Action,
    local: Option<Local>,
    spans: Spans,
}

impl Request {
    /// Fills `into` from `offset` of the grant.
    pub fn read(grant: Grant, offset: u64, into: impl Into<Local>) -> Self {
        Self::transfer(grant, Action::Read, offset, into.into())
    }

    /// Copies `from` to `offset` of the grant.
    pub fn write(grant: Grant, offset: u64, from: impl Into<Local>) -> Self {
        Self::transfer(grant, Action::Write, offset, from.into())
    }

    /// Reads each of `spans`, whose local ranges should not overlap.
    pub fn read_spans(grant: Grant, spans: Vec<Span>, into: impl Into<Local>) -> Self {
        Self { spans: Spans::Many(spans), ..Self::read(grant, 0, into) }
    }

    /// Writes each of `spans`.
    pub fn write_spans(grant: Grant, spans: Vec<Span>, from: impl Into<Local>) -> Self {
        Self { spans: Spans::Many(spans), ..Self::write(grant, 0, from) }
    }

    /// Adds to the 64-bit word at `offset`, a multiple of 8. The word has the owner's byte order.
    pub fn fetch_add(grant: Grant, offset: u64, add: u64) -> Self {
        Self::bare(grant, Action::FetchAdd(add), offset, 8)
    }

    /// Replaces that word by `swap` if it holds `expect`.
    pub fn compare_swap(grant: Grant, offset: u64, expect: u64, swap: u64) -> Self {
        Self::bare(grant, Action::CompareSwap(expect, swap), offset, 8)
    }

    /// Gives the owner `value`, once every earlier request on this grant has landed.
    ///
    /// If one of those since the last notice has failed or been cut short, this fails as
    /// [`Refusal::Incomplete`], and the owner is told nothing.
    pub fn notify(grant: Grant, value: u64) -> Self {
        Self::bare(grant, Action::Notify(value), 0, 0)
    }

    fn transfer(grant: Grant, action: Action, offset: u64, local: Local) -> Self {
        let len = local.len();
        Self { local: Some(local), ..Self::bare(grant, action, offset, len) }
    }

    fn bare(grant: Grant, action: Action, remote: u64, len: usize) -> Self {
        Self { grant, action, local: None, spans: Spans::One(Span { local: 0, remote, len }) }
    }

    pub(super) fn submit(
        self,
        borrower: &mut Borrower,
        messages: &mut SendQueue,
    ) -> Result<Ticket, Failed> {
        let Self { grant, action, local, spans } = self;
        if action == Action::Read
            && local.as_ref().is_some_and(|it| !it.store().memory.is_writable())
        {
            return Err(Failed::unstarted(Refusal::Forbidden.into(), local));
        }
        let at = local.as_ref().map(|local| location(local.store(), local.len()));
        borrower
            .submit(grant, action, spans.as_slice(), (local, at.unwrap_or_default()), messages)
            .map_err(|(refusal, local)| Failed::unstarted(refusal.into(), local))
    }

    pub(crate) fn refuse(self, error: Error) -> Failed {
        Failed::unstarted(error, self.local)
    }
}

/// What a request gives when it has succeeded.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The region that it was given.
    pub region: Option<Region>,
    /// For an atomic, what the word held before.
    pub previous: u64,
}

/// A request that has not succeeded. It gives its region back only if nothing can touch that any more.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct Failed {
    pub(super) error: Error,
    pub(super) started: bool,
    pub(super) region: Option<Region>,
}

impl Failed {
    fn unstarted(error: Error, local: Option<Local>) -> Self {
        Self { error, started: false, region: local.and_then(Local::into_region) }
    }

    /// For a wait that has ended while its request may go on.
    #[doc(hidden)]
    pub fn cut_short(error: Error) -> Self {
        Self { started: true, ..error.into() }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The cause, unless that is the channel's end.
    pub fn refusal(&self) -> Option<Refusal> {
        if let Error::Remote(refusal) = self.error { Some(refusal) } else { None }
    }

    /// Whether some or all of it may have been done. The bytes that it was to change are then unspecified.
    pub fn may_have_landed(&self) -> bool {
        self.started
    }

    /// The region that it was given.
    pub fn into_region(self) -> Option<Region> {
        self.region
    }
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        Self { error, started: false, region: None }
    }
}

impl From<Failed> for Error {
    fn from(failed: Failed) -> Self {
        failed.error
    }
}

impl From<Failed> for io::Error {
    fn from(failed: Failed) -> Self {
        failed.error.into()
    }
}
