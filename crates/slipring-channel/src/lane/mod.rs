//! The ways in which a stream's bytes can travel. None keeps anything that the outbox does not.

mod adapter;
mod doorbell;
mod making;
mod rail;
mod rdma;
mod registry;
mod shm;
mod socket;
mod tcp;
#[cfg(test)]
mod tests;

pub(crate) use adapter::{AdapterId, QueueUser, Rails};
pub(crate) use doorbell::{DoorbellId, Doorbells, FileKind};
pub(crate) use making::{Making, RETRY, TOO_SLOW};
pub(crate) use rail::{Ending, ONE_SIDED_DEPTHS, Rail, RailId, Seat};
pub(crate) use rdma::{Cargo, Load, RdmaLane, Sink};
pub(crate) use shm::{FIRST_BYTES, ShmLane};
pub(crate) use socket::{FRAME_MESSAGE_BYTES, SocketLane, Wire};
pub(crate) use tcp::{TcpState, widen_receive_buffer};
