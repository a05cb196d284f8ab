//! Pools that the two ends of a shared-memory channel map from each other, read-only.
//!
//! A mapping outlives the grants in it. So each end also shows one word: how many grants it has closed. It
//! raises that before it reuses their memory, and a reader checks after its copy that it has heard of them all.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use slipring_fabric::{Memory, Placement, Result};
use slipring_soft::shm::Socket;

use super::desk::{Desk, Note};
use crate::View;
use crate::remote::Store;
use crate::remote::wire::{Mapped, Message};

/// The name, in place of a store's, of the page that holds the word.
const PAGE: u64 = u64::MAX;
const PAGE_BYTES: usize = 4096;
/// The word, once the link has ended.
const ENDED: u64 = u64::MAX;
const MAX_MAPPINGS: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Maps {
    page: Option<Memory>,
    closes: u64,
    /// Our stores, each with whether the peer has mapped it.
    offers: BTreeMap<u64, (Weak<Store>, bool)>,
    /// Those not yet passed. One goes at a time, so that a lost file cannot be mistaken for the next.
    unoffered: VecDeque<u64>,
    unanswered: Option<u64>,
    /// The peer cannot map anything.
    off: bool,
    theirs: BTreeMap<u64, Memory>,
}

impl Maps {
    /// Offers `store` if it can be mapped and has not been offered. Returns whether the peer has mapped it.
    pub(super) fn offer(&mut self, store: &Arc<Store>) -> bool {
        if store.file.is_none() || self.off {
            return false;
        }
        let first = || {
            self.unoffered.push_back(store.id);
            (Arc::downgrade(store), false)
        };
        self.offers.entry(store.id).or_insert_with(first).1
    }

    pub(super) fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }

    pub(super) fn unmap(&mut self, store: u64) {
        self.theirs.remove(&store);
    }

    /// Counts a grant as closed, ahead of all that this thread does next.
    pub(super) fn count_close(&mut self) {
        self.closes += 1;
        self.show(self.closes);
    }

    fn show(&self, word: u64) {
        self.page.iter().for_each(|page| _ = page.publish_then_observe(0, word, page, 0));
    }

    pub(super) fn close(&mut self) {
        self.show(ENDED);
        *self = Self { off: true, ..Self::default() };
    }

    /// The peer's word, behind all that this thread has read.
    pub(super) fn peer_closes(&self) -> Option<u64> {
        let word = self.theirs.get(&PAGE)?.observe_after_publishing(0);
        (word != ENDED).then_some(word)
    }

    /// Bytes of the peer's, if they are mapped.
    pub(super) fn view(&self, at: Mapped, skip: u64, len: usize) -> Option<View<'_>> {
        let (memory, offset) = (self.theirs.get(&at.store)?, at.offset.checked_add(skip)?);
        memory.view(0, memory.len()).get(offset.try_into().ok()?, len)
    }

    /// Passes the page if it has not been, and otherwise the next store. Returns its name and length.
    fn pass_next(&mut self, socket: &Socket) -> Result<Option<(u64, usize)>> {
        if self.page.is_none() {
            let (page, file) = Memory::shared(PAGE_BYTES, Placement::default())?;
            self.page.insert(page).publish(0, self.closes);
            return socket.pass_file(file.as_fd()).map(|()| Some((PAGE, PAGE_BYTES)));
        }
        while let Some(id) = self.unoffered.pop_front() {
            if let Some(store) = self.offers.get(&id).and_then(|offer| offer.0.upgrade())
                && let Some(file) = &store.file
            {
                return socket.pass_file(file.as_fd()).map(|()| Some((id, store.memory.len())));
            }
        }
        Ok(None)
    }

    fn stop_offering(&mut self) {
        self.off = true;
        self.unoffered.clear();
    }
}

impl Desk {
    pub(super) fn offer_next_store(&mut self, socket: Option<&mut Socket>) {
        if self.maps.unoffered.is_empty() || self.maps.unanswered.is_some() {
            return;
        }
        let Some(socket) = socket else { return self.maps.stop_offering() };
        match self.maps.pass_next(socket) {
            Ok(None) => {}
            Ok(Some((store, len))) => {
                self.maps.unanswered = Some(store);
                self.say(Message::Map { store, len: len as u64 });
            }
            Err(error) => {
                self.maps.stop_offering();
                self.explain(&error.to_string());
            }
        }
    }

    pub(super) fn handle_map_answer(&mut self, store: u64, mapped: bool) {
        if self.maps.unanswered.take_if(|awaited| *awaited == store).is_none() {
            return;
        }
        self.maps.offers.entry(store).and_modify(|offer| offer.1 = mapped);
        if !mapped {
            self.explain("the peer could not map a pool; check its limit on open files");
        }
        if !mapped && store == PAGE {
            self.maps.stop_offering();
        }
    }

    pub(super) fn map(&mut self, store: u64, len: u64, socket: Option<&mut Socket>) {
        let len = if store == PAGE { PAGE_BYTES } else { len.try_into().unwrap_or(0) };
        let attached = socket.map(|socket| Memory::attach_lazily(socket.take_file()?, len));
        if let Some(Err(error)) = &attached {
            self.explain(&error.to_string());
        }
        let memory = attached
            .and_then(Result::ok)
            .filter(|_| store != 0 && self.maps.theirs.len() < MAX_MAPPINGS);
        self.answer(Note::Say(Message::MapAnswer { store, mapped: memory.is_some() }));
        self.maps.theirs.extend(memory.map(|memory| (store, memory)));
    }

    /// Has the peer unmap the pools that have been dropped, which it alone keeps in memory.
    pub(super) fn review_mappings(&mut self) {
        let dropped = self.maps.offers.extract_if(.., |_, offer| offer.0.strong_count() == 0);
        Vec::from_iter(dropped)
            .into_iter()
            .for_each(|(store, _)| self.say(Message::Unmap { store }));
    }
}
