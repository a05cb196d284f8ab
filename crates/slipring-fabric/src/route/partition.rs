//! InfiniBand partitions. Two ports talk only in a partition that both belong to, and of which at least one is a full member.

use crate::{Error, Result};

/// The bit of a key that marks a full member.
const FULL_MEMBER: u16 = 0x8000;

/// One row of a port's partition table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Partition {
    /// Its place in the table.
    pub index: u16,
    /// The partition's number, below the bit for a full member.
    pub key: u16,
}

impl Partition {
    /// The key of a full member of the default partition. It is all that a RoCE port has.
    pub const DEFAULT_KEY: u16 = 0xffff;

    /// Whether the members with these keys can talk to each other.
    pub fn can_talk([a, b]: [u16; 2]) -> bool {
        (a ^ b) & !FULL_MEMBER == 0 && (a | b) & FULL_MEMBER != 0
    }

    fn number(self) -> u16 {
        self.key & !FULL_MEMBER
    }
}

/// Which partition the user wants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PartitionChoice {
    /// Any that reaches the peer.
    #[default]
    Any,
    /// The one at this place in the table.
    Index(u16),
    /// The one with this key, whatever its membership.
    Key(u16),
}

/// The partitions that a port may use, in the order of its table. There is at least one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Partitions(Vec<Partition>);

impl Partitions {
    /// Takes from the keys of a port's table those that `choice` allows.
    pub fn new(table: &[u16], choice: PartitionChoice) -> Result<Self> {
        let rows = table.iter().zip(0..).map(|(&key, index)| Partition { index, key });
        let members = Vec::from_iter(rows.filter(|row| row.number() != 0));
        let allowed = Vec::from_iter(members.iter().copied().filter(|row| match choice {
            PartitionChoice::Any => true,
            PartitionChoice::Index(index) => row.index == index,
            PartitionChoice::Key(key) => row.number() == key & !FULL_MEMBER,
        }));

        if !allowed.is_empty() {
            return Ok(Self(allowed));
        }
        Err(match choice {
            PartitionChoice::Any => Error::NoPartition,
            PartitionChoice::Index(index) => {
                let known = Vec::from_iter(members.iter().map(|row| row.index));
                Error::setting("pkey_index", index, format_args!("one of {known:?}"))
            }
            PartitionChoice::Key(key) => {
                let known = format_args!("one of {}", list(&members));
                Error::setting("pkey", format_args!("{key:#06x}"), known)
            }
        })
    }

    /// The one that ends use which exchange no keys.
    pub fn first(&self) -> Partition {
        self.0[0]
    }

    /// The one to offer to a peer: the first of which the port is a full member, if there is any.
    pub fn best(&self) -> Partition {
        self.0.iter().copied().find(|row| row.key & FULL_MEMBER != 0).unwrap_or(self.first())
    }

    /// The one that reaches a peer with `key`. Zero stands for a peer that exchanges no keys.
    pub fn reaching(&self, key: u16) -> Result<Partition> {
        let found =
            self.0.iter().copied().find(|row| key == 0 || Partition::can_talk([row.key, key]));
        found.ok_or_else(|| {
            Error::Unavailable(format!(
                "the peer's partition key {key:#06x} reaches none of ours ({}); set SLIPRING_PKEY to a \
                 partition of both, of which one is a full member",
                list(&self.0)
            ))
        })
    }
}

fn list(rows: &[Partition]) -> String {
    Vec::from_iter(rows.iter().map(|row| format!("{:#06x}", row.key))).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: [u16; 5] = [0x7fff, 0, 0x8012, 0x8000, 0x0020];

    #[test]
    fn full_membership_is_offered_and_any_is_used_to_reach_a_peer() {
        let partitions = Partitions::new(&TABLE, PartitionChoice::Any).unwrap();
        assert_eq!(partitions.best(), Partition { index: 2, key: 0x8012 });
        let index = |key| partitions.reaching(key).unwrap().index;
        assert_eq!([0, 0x0012, 0xffff, 0x8020].map(index), [0, 2, 0, 4]);
    }

    #[test]
    fn two_limited_members_are_refused_with_their_keys() {
        let partitions = Partitions::new(&TABLE, PartitionChoice::Any).unwrap();
        let error = partitions.reaching(0x0020).unwrap_err().to_string();
        assert!(error.contains("0x0020 reaches none of ours (0x7fff, 0x8012, 0x0020)"), "{error}");
    }

    #[test]
    fn users_choice_is_kept_or_refused_with_what_exists() {
        let chosen = |choice| Partitions::new(&TABLE, choice).map_err(|error| error.to_string());
        assert_eq!(chosen(PartitionChoice::Key(0x12)).unwrap().best().index, 2);
        assert!(chosen(PartitionChoice::Index(0)).unwrap().reaching(0x8012).is_err());
        assert_eq!(
            chosen(PartitionChoice::Key(0x8013)).unwrap_err(),
            "pkey is 0x8013, but must be one of 0x7fff, 0x8012, 0x0020"
        );
        assert_eq!(
            chosen(PartitionChoice::Index(1)).unwrap_err(),
            "pkey_index is 1, but must be one of [0, 2, 4]"
        );
    }
}
