//! Permission to use a peer's memory.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::refusal::Refusal;

bitflags::bitflags! {
    /// What a grant allows.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Rights: u8 {
        /// Reads.
        const READ = 1;
        /// Writes.
        const WRITE = 1 << 1;
        /// Atomics, which the owner's processor carries out. They are atomic among all peers on all
        /// transports, and happen exactly once through a failover.
        const ATOMIC = 1 << 2;
        /// Atomics, which the owner's adapter carries out where it can. They need no help from the owner,
        /// but are atomic only among those that this one adapter carries out, and one that is under way when
        /// its queue pair ends fails as [`Refusal::OutcomeUnknown`]. An owner with several adapters must name one
        /// as its device, or its processor does them.
        const ADAPTER_ATOMIC = 1 << 2 | 1 << 3;
    }
}

/// Names bytes that the peer of one channel may use, until their owner revokes it or the channel ends.
///
/// It holds no address and no key, and is worth nothing on another channel. The owner checks every use, so a
/// changed grant gains nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Grant {
    /// Random, for each end of each channel.
    pub(super) incarnation: u64,
    /// Counted from one, and never used again.
    pub(super) id: u64,
    pub(super) len: u64,
    pub(super) rights: u8,
}

impl Serialize for Grant {
    /// It is the bytes of [`to_bytes`](Self::to_bytes).
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_bytes().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Grant {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(Self::from_bytes)
    }
}

impl Grant {
    /// The number by which messages name it.
    #[doc(hidden)]
    pub fn id(self) -> u64 {
        self.id
    }

    /// How many bytes it covers. Offsets count from the first.
    #[expect(clippy::len_without_is_empty, reason = "nothing empty can be granted")]
    pub fn len(self) -> u64 {
        self.len
    }

    /// What it allows.
    pub fn rights(self) -> Rights {
        Rights::from_bits_truncate(self.rights)
    }

    /// Its form for a message.
    pub fn to_bytes(self) -> [u8; 32] {
        zerocopy::transmute!(
            [self.incarnation, self.id, self.len, self.rights.into()].map(u64::to_le)
        )
    }

    /// Reads that form. Nonsense gives a grant on which every request fails.
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        let words: [u64; 4] = zerocopy::transmute!(bytes);
        let [incarnation, id, len, rights] = words.map(u64::from_le);
        Self { incarnation, id, len, rights: rights as u8 }
    }

    /// Whether it allows `need` on `len` bytes at `offset`.
    pub(super) fn check(self, need: Rights, offset: u64, len: u64) -> Result<(), Refusal> {
        if !self.rights().contains(need) {
            Err(Refusal::Forbidden)
        } else if offset.checked_add(len).is_none_or(|end| end > self.len) {
            Err(Refusal::OutOfRange)
        } else if need == Rights::ATOMIC && !offset.is_multiple_of(8) {
            Err(Refusal::Misaligned)
        } else {
            Ok(())
        }
    }
}
