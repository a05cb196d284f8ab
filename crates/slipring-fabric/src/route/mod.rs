//! How two adapters find each other: the choice of a port, a GID and a partition, and the terms of a connection.
//!
//! This is plain logic, shared by real and simulated adapters.

mod gid;
mod partition;
mod path;
mod port;

pub use gid::{Gid, GidChoice, GidEntry, GidHints, GidKind, choose_gid};
pub use partition::{Partition, PartitionChoice, Partitions};
pub use path::{Address, Path};
pub use port::{PortSummary, Subnet};
