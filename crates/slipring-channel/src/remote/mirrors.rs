//! Which [mirrors](Mirror) the two ends of a shared-memory channel make for each other, and map.
//!
//! Fresh pages cost more than the copy that they save, so a block of a grant is mirrored only once the peer has
//! read more bytes of it than it has. The peer can do without any mirror, and then reads in messages.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use slipring_fabric::{Error, Result};
use slipring_proto::remote::{MAX_MIRROR_BYTES, MirrorOffer};

use super::io::Environment;
use crate::memory::Charge;
use crate::region::{BLOCK_BYTES, Mirror, Mirrored, Pages, Shared};
use crate::{Channel, View};

// A mirror holds one block.
const _: () = assert!(BLOCK_BYTES <= MAX_MIRROR_BYTES);

/// The most mirrors in one direction of a channel.
const MAX_MIRRORS: usize = 4096;
/// And in a process. That is a quarter of the mappings that Linux allows by default.
const MAX_PROCESS_MIRRORS: usize = 16_384;

static MIRRORS: AtomicUsize = AtomicUsize::new(0);
static MIRROR_BYTES: AtomicUsize = AtomicUsize::new(0);

/// A place among the process's mirrors. They stay for long and only add speed, so they leave as much of the budget
/// free as they take.
#[derive(Debug)]
struct Permit {
    bytes: usize,
    charge: Option<Charge>,
}

impl Permit {
    /// `held` is how many the channel has in that direction.
    fn new(len: usize, held: usize, env: &impl Environment) -> Result<Self> {
        let bytes = len + rustix::param::page_size();
        let (count, total) =
            (MIRRORS.fetch_add(1, Relaxed), MIRROR_BYTES.fetch_add(bytes, Relaxed) + bytes);
        let permit = Self { bytes, charge: env.budget().map(bytes) };
        if held >= MAX_MIRRORS || count >= MAX_PROCESS_MIRRORS {
            Err(Error::Unavailable("too many parts of grants are mapped already".into()))
        } else if permit.charge.is_none()
            || total > env.budget().limit() / 2
            || env.budget().is_nearly_spent()
        {
            Err(Error::Unavailable("memory_budget has no room to map more of a grant".into()))
        } else {
            Ok(permit)
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        MIRRORS.fetch_sub(1, Relaxed);
        MIRROR_BYTES.fetch_sub(self.bytes, Relaxed);
    }
}

/// A grant's id, and an offset there.
type Place = (u64, u64);

fn all_of(id: u64) -> std::ops::RangeInclusive<Place> {
    (id, 0)..=(id, u64::MAX)
}

/// The mirrors of our grants, each by where its block starts.
#[derive(Debug, Default)]
pub(super) struct Exports {
    /// The bytes of each block that have been read in messages, since it was last tried.
    read_bytes: BTreeMap<Place, usize>,
    wanted: BTreeMap<Place, Shared>,
    /// The order in which those are tried.
    turns: VecDeque<Place>,
    made: BTreeMap<Place, (Mirrored, Permit)>,
    serial: u64,
    /// One file is passed at a time, so that the peer holds no more descriptors.
    unanswered: Option<Place>,
}

impl Exports {
    /// Counts a read of `len` bytes at `offset` of grant `id`, which covers `pages`. Those that lie apart get no mirror.
    pub(super) fn note_read(&mut self, id: u64, pages: &Pages, offset: usize, len: usize) {
        if len == 0 || !pages.can_be_mirrored() {
            return;
        }
        let Some(memory) = pages.to_contiguous() else { return };
        let block = memory.block_around(offset);
        let place = (id, block.start as u64);
        if self.made.contains_key(&place) || self.wanted.contains_key(&place) {
            return;
        }
        let read_bytes = self.read_bytes.entry(place).or_default();
        *read_bytes += len.min(block.end - offset);
        if *read_bytes > block.len() {
            self.read_bytes.remove(&place);
            self.wanted.insert(place, memory.slice(block));
            self.turns.push_back(place);
        }
    }

    /// Makes the next mirror that is wanted, and passes its file. Returns what the peer must be told.
    pub(super) fn pass_next(
        &mut self,
        channel: Channel,
        has_shm: bool,
        env: &mut impl Environment,
    ) -> Result<Option<MirrorOffer>> {
        while self.unanswered.is_none()
            && let Some(place) = self.turns.pop_front()
        {
            let Some(block) = self.wanted.remove(&place).filter(|_| has_shm) else {
                continue;
            };
            let (len, serial) = (block.len(), self.serial + 1);
            let permit = Permit::new(len, self.made.len(), env)?;
            let (mirror, file) = Mirror::create(len, serial)?;
            let Some(mirrored) = block.mirror_in(mirror) else { continue };
            env.pass_file(channel, file.as_fd())?;
            self.made.insert(place, (mirrored, permit));
            (self.serial, self.unanswered) = (serial, Some(place));
            return Ok(Some(MirrorOffer { grant: place.0, offset: place.1, len, serial }));
        }
        Ok(None)
    }

    pub(super) fn handle_answer(&mut self, mapped: bool) {
        if let Some(place) = self.unanswered.take()
            && !mapped
        {
            self.made.remove(&place);
        }
    }

    /// Retires a grant's mirrors, and lets go of its memory.
    pub(super) fn close(&mut self, id: u64) {
        self.made.extract_if(all_of(id), |_, _| true).for_each(drop);
        self.read_bytes.extract_if(all_of(id), |_, _| true).for_each(drop);
        if self.wanted.extract_if(all_of(id), |_, _| true).count() > 0 {
            self.turns.retain(|place| place.0 != id);
        }
    }
}

/// The mirrors of the peer's grants.
#[derive(Debug, Default)]
pub(super) struct Imports {
    mapped: BTreeMap<Place, (Mirror, Permit)>,
}

impl Imports {
    /// Maps the file that the peer has just passed.
    pub(super) fn map(
        &mut self,
        offer: MirrorOffer,
        channel: Channel,
        env: &mut impl Environment,
    ) -> Result<()> {
        let file = env.take_file(channel)?;
        let permit = Permit::new(offer.len, self.mapped.len(), env)?;
        let mirror = Mirror::attach(file, offer.len, offer.serial)?;
        if mirror.view().is_some() {
            self.mapped.insert((offer.grant, offer.offset), (mirror, permit));
        }
        Ok(())
    }

    /// The bytes of grant `id` from `offset` to the end of their mirror, if there are any and it is current.
    pub(super) fn view(&self, id: u64, offset: u64) -> Option<View<'_>> {
        let (&(_, start), (mirror, _)) = self.mapped.range((id, 0)..=(id, offset)).next_back()?;
        let (bytes, skipped) = (mirror.view()?, usize::try_from(offset - start).ok()?);
        bytes.get(skipped, bytes.len().checked_sub(skipped)?).filter(|rest| !rest.is_empty())
    }

    pub(super) fn close(&mut self, id: u64) {
        self.mapped.extract_if(all_of(id), |_, _| true).for_each(drop);
    }
}
