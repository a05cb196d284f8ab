//! The ways in which a stream's bytes can travel. None keeps anything that the outbox does not.

mod adapter;
mod doorbell;
mod poller;
mod ports;
mod rail;
mod rails;
mod rdma;
mod registry;
mod ring_space;
mod ring_watch;
mod setup_step;
mod shm;
mod sizing;
mod slow_calls;
mod socket;
mod tcp;
#[cfg(test)]
mod tests;
mod wake_log;

pub(crate) use adapter::{AdapterId, QueueUser, RailId};
pub(crate) use doorbell::{Doorbell, Doorbells, FileKind};
pub(crate) use poller::{EventSource, Poller};
pub(crate) use ports::{PortRequest, Ports, RailEnd, Survey};
pub(crate) use rail::{Ending, LanePermit, ONE_SIDED_SEAT, Rail};
pub(crate) use rails::{Callbacks, Rails, Seat};
pub(crate) use rdma::{Outgoing, RdmaLane, Sink, Source};
pub(crate) use registry::Registration;
pub(crate) use ring_watch::NEWS_PER_POLL;
pub use ring_watch::RingWatch;
pub(crate) use setup_step::{NewQueuePair, RETRY, SetupStep, TOO_SLOW};
pub(crate) use shm::{FIRST_BYTES, ShmLane};
pub(crate) use sizing::BandwidthDelay;
pub(crate) use slow_calls::{CallId, CallKind, Receipt};
pub(crate) use socket::{FRAME_MESSAGE_BYTES, SOCKET_SWEEP, SocketInput, SocketLane, SocketWriter};
pub use socket::{Readiness, SocketLoad};
pub(crate) use tcp::{tcp_state, widen_receive_buffer};
