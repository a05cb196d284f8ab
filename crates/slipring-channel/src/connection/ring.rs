//! A connection's lane in shared memory, with the way to wake its peer and the state of being woken by it.
//!
//! While a ring is *awake* its peer rings no doorbell, so somebody must poll it. An awake ring is therefore always on its
//! context's list of polled rings, or about to be put there, and the context puts it to sleep when it has been quiet.

use std::os::fd::OwnedFd;

use slipring_fabric::Result;
use slipring_proto::wire::frame::Frame;

use crate::lane::{Doorbell, FileKind, RingWatch, ShmLane};
use crate::memory::{Budget, Protocol};

#[derive(Debug)]
pub(super) struct Ring {
    pub(super) lane: ShmLane,
    /// Absent if descriptors were short, or the peer has closed it.
    doorbell: Option<Doorbell>,
    file_kind: FileKind,
    is_awake: bool,
    is_listed: bool,
    /// It has been used since its context last swept the list.
    was_active: bool,
    /// The peer has offered a larger ring or answered our offer, and that needs the context's doorbells.
    pub(super) must_negotiate: bool,
}

impl Ring {
    pub(super) fn new(lane: ShmLane, doorbell: Option<Doorbell>, is_companion: bool) -> Self {
        let file_kind = if is_companion { FileKind::CompanionRing } else { FileKind::Ring };
        let mut ring = Self {
            lane,
            doorbell,
            file_kind,
            is_awake: false,
            is_listed: false,
            was_active: false,
            must_negotiate: false,
        };
        ring.wake();
        ring
    }

    pub(super) fn set_doorbell(&mut self, doorbell: Option<Doorbell>) {
        self.doorbell = doorbell;
    }

    /// Wakes a peer that does not poll. A doorbell can be full, or absent, and the socket then does its work.
    pub(super) fn wake_peer(&self, protocol: &mut Protocol) {
        if !self.doorbell.as_ref().is_some_and(Doorbell::ring) {
            protocol.send_frame(Frame::Wake);
        }
    }

    /// Offers a larger ring, for messages of `len` bytes, if one would help. Returns whether an offer is open.
    pub(super) fn grow(&mut self, len: usize, budget: &Budget) -> Result<bool> {
        self.lane.grow(len, budget, |file| {
            Doorbell::pass_file(self.doorbell.as_ref(), self.file_kind, file)
        })
    }

    /// Acts on the peer's offer of a ring, whose file `take_file` gives, and on its answer to ours. No draft may be open.
    pub(super) fn negotiate(&mut self, take_file: impl FnOnce(FileKind) -> Result<OwnedFd>) {
        self.must_negotiate = false;
        self.lane.negotiate(|| take_file(self.file_kind));
    }

    #[inline]
    pub(super) fn is_awake(&self) -> bool {
        self.is_awake
    }

    #[inline]
    pub(super) fn note_activity(&mut self) {
        self.was_active = true;
    }

    /// Tells the peer that it need not ring. Returns whether the ring has yet to be listed.
    #[inline]
    pub(super) fn wake(&mut self) -> bool {
        self.was_active = true;
        if !std::mem::replace(&mut self.is_awake, true) {
            self.lane.wake();
        }
        !self.is_listed
    }

    /// Asks the peer to ring. Returns `false`, and stays awake, if there is news already.
    pub(super) fn sleep(&mut self) -> bool {
        self.is_awake = !self.lane.arm();
        !self.is_awake
    }

    /// What the list needs, if the ring is awake and not yet there.
    pub(super) fn take_listing(&mut self) -> Option<RingWatch> {
        (self.is_awake && !std::mem::replace(&mut self.is_listed, true)).then(|| self.watch())
    }

    /// A watch that misses nothing that the lane has not read.
    #[inline]
    pub(super) fn watch(&self) -> RingWatch {
        let mut watch = self.lane.watch();
        if self.lane.has_news() {
            watch.repeat_change();
        }
        watch
    }

    /// Whether it has been used since the last call.
    pub(super) fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.was_active)
    }

    /// Puts it to sleep, and notes that it leaves the list. Returns `false` if there is news, so that it stays.
    pub(super) fn unlist(&mut self) -> bool {
        self.is_listed = !self.sleep();
        !self.is_listed
    }
}
