//! Profiles of the adapters that people buy, with the limits and refusals of their drivers in Linux and rdma-core.
//!
//! None of them promises the order of WRITEs, since no query shows that. Limits that only firmware knows have their usual values.

use super::{Kind, Profile};

impl Profile {
    /// The stingy profiles, RoCE also with WRITEs that pass each other, and then the [`families`](Self::families).
    pub fn all() -> Vec<Self> {
        let stingy = [Self::roce(), Self::infiniband(), Self::iwarp(), Self::roce().unordered()];
        stingy.into_iter().chain(Self::families()).collect()
    }

    /// One profile for each family that can carry a connection, and for each of its links.
    pub fn families() -> [Self; 5] {
        [
            Self::mlx5_infiniband(),
            Self::mlx5_roce(),
            Self::irdma(),
            Self::irdma_iwarp(),
            Self::bnxt_re(),
        ]
    }

    /// An NVIDIA ConnectX on RoCE, with the firmware that registers memory only for relaxed ordering.
    pub fn mlx5_roce() -> Self {
        Self { needs_relaxed_order: true, ..Self::hardware(128, 16) }
    }

    /// An NVIDIA ConnectX on InfiniBand, which is only a limited member of the default partition.
    pub fn mlx5_infiniband() -> Self {
        Self {
            kind: Kind::InfiniBand,
            partition_keys: vec![0x7fff, 0x8012],
            ..Self::hardware(128, 16)
        }
    }

    /// An Intel E810 on RoCE. It has no atomics, type 2 windows or shared receives, and cannot use a queue pair again.
    pub fn irdma() -> Self {
        let mut profile = Self::hardware(101, 127);
        (profile.capabilities.atomics, profile.capabilities.memory_windows) = (false, false);
        Self { has_shared_receives: false, resets_queue_pairs: false, ..profile }
    }

    /// The same adapter on iWARP.
    pub fn irdma_iwarp() -> Self {
        Self::irdma().on_iwarp()
    }

    /// A Broadcom Thor. Its kernel driver claims memory windows, but its library has none.
    pub fn bnxt_re() -> Self {
        let mut profile = Self::hardware(96, 126);
        profile.capabilities.memory_windows = false;
        profile
    }

    /// An AWS Elastic Fabric Adapter. Its port is always active, but it has no reliable connections.
    pub fn efa() -> Self {
        Self { kind: Kind::InfiniBand, has_reliable_connections: false, ..Self::hardware(32, 0) }
    }

    fn hardware(inline_bytes: usize, read_depth: u8) -> Self {
        let mut profile = Self { mtu_bytes: 4096, read_depth, ..Self::roce().unordered() };
        profile.capabilities.inline_bytes = inline_bytes;
        (profile.capabilities.gather_ranges, profile.capabilities.scatter_ranges) = (8, 8);
        profile.capabilities.max_message_bytes = 1 << 30;
        profile
    }
}
