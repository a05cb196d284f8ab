//! A connection's lane in shared memory, with the way to wake its peer and the state of being woken by it.
//!
//! A ring is *awake* or *asleep*. While it is awake its peer rings no doorbell, so somebody must poll it: it is on its context's
//! list of polled rings, or about to be. While it is asleep its peer rings, so a context never looks at its quiet rings.

use std::os::fd::OwnedFd;

use slipring_fabric::Result;
use slipring_proto::wire::frame::Frame;

use crate::lane::{Doorbell, FileKind, RingWatch, ShmLane};
use crate::memory::{Budget, Protocol};
use crate::resources::Listing;

/// A channel that has been woken so often is there to stay.
const LASTING_WAKEUPS: u8 = 8;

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

    wakeups: u8,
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

            wakeups: 0,
            must_negotiate: false,
        };
        ring.wake();
        ring
    }

    pub(super) fn set_doorbell(&mut self, doorbell: Option<Doorbell>) {
        self.doorbell = doorbell;
    }

    /// Counts a ring of its doorbell. Returns `true` once, when the channel has proved to last.
    pub(super) fn count_wakeup(&mut self) -> bool {
        self.wakeups = self.wakeups.saturating_add(1);
        self.wakeups == LASTING_WAKEUPS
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

    /// Tells the peer that it need not ring. Returns whether the context must learn of that.
    #[inline]
    pub(super) fn wake(&mut self) -> bool {
        self.note_activity();
        if !std::mem::replace(&mut self.is_awake, true) {
            self.lane.wake();
        }
        !self.is_listed
    }

    /// Asks the peer to ring. Returns `false`, and is awake, if there is news already.
    pub(super) fn sleep(&mut self) -> bool {
        self.is_awake = !self.lane.arm();
        !self.is_awake
    }

    /// What the list needs, if the ring is awake and not yet there.
    pub(super) fn take_listing(&mut self) -> Option<RingWatch> {
        (self.is_awake() && !std::mem::replace(&mut self.is_listed, true)).then(|| self.watch())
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

    /// Has it leave the list, unless it has been used since the last call.
    pub(super) fn sweep(&mut self) -> Listing {
        if std::mem::take(&mut self.was_active) { Listing::Stays } else { self.unlist() }
    }

    /// Has it sleep and leave the list, unless it has news.
    pub(super) fn unlist(&mut self) -> Listing {
        self.is_listed = !self.sleep();
        if self.is_listed { Listing::HasNews } else { Listing::Leaves }
    }
}
