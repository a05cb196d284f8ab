//! Connecting by IP address through the kernel's connection manager, which iWARP requires.
//!
//! Nothing here blocks. Each type has a descriptor that becomes readable when it can go on. On iWARP
//! the side that connected must send first.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use crate::cm_id::Id;
use crate::queue_pair::RETRIES;
use crate::{Error, QueuePair, Result, UnconnectedQueuePair, sys};

/// The most private data that every transport carries with a request or its answer.
pub const MAX_DATA_BYTES: usize = 56;

/// Waits for connection requests.
#[derive(Debug)]
pub struct Listener {
    id: Id,
    address: SocketAddr,
}

impl Listener {
    /// Listens on an adapter's address, or on a wildcard. Port zero picks a free one.
    pub fn bind(mut address: SocketAddr) -> Result<Self> {
        let id = Id::new()?;
        address.set_port(id.listen(address)?);
        Ok(Self { id, address })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next request, without waiting.
    pub fn next_request(&mut self) -> Result<Option<ConnectionRequest>> {
        while let Some(event) = self.id.next_event()? {
            if let Some(id) = event.request {
                let (data, read_depth) = (event.data, event.read_depth);
                return Ok(Some(ConnectionRequest { id, data, read_depth }));
            } else if event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(crate::Failure::Device.into());
            }
        }
        Ok(None)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

/// A peer that wants to connect.
#[derive(Debug)]
pub struct ConnectionRequest {
    id: Id,
    data: Vec<u8>,
    read_depth: u8,
}

impl ConnectionRequest {
    /// The peer's private data, which may have been padded with zeros.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// Refuses the connection.
    pub fn reject(self) -> Result<()> {
        self.id.reject()
    }

    /// Connects `queue` to the peer, and answers with `data`. Post its receives first.
    pub fn accept(self, queue: UnconnectedQueuePair, data: &[u8]) -> Result<Connecting> {
        let mut connecting = Connecting::new(self.id, queue, data)?;
        connecting.read_depth = connecting.read_depth.min(self.read_depth);
        connecting.check_route()?;
        connecting.make_ready()?;
        connecting.offer(true)?;
        connecting.data = self.data;
        Ok(connecting)
    }
}

/// A connection on its way. Call [`advance`](Self::advance) until it is done.
#[derive(Debug)]
pub struct Connecting {
    // Declared first, so that it is destroyed before the identifier.
    queue: UnconnectedQueuePair,
    id: Id,
    /// Ours until it is sent, and then the peer's.
    data: Vec<u8>,
    read_depth: u8,
}

/// How far a connection has come.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is moved a few times for each connection")]
pub enum Progress {
    /// Wait for its descriptor, and advance it again.
    Pending(Connecting),
    /// The connected queue pair, and the peer's private data.
    Connected(QueuePair, Vec<u8>),
}

impl Connecting {
    /// Starts to connect `queue` to the listener at `peer`, with `data` in the request.
    pub fn start(queue: UnconnectedQueuePair, peer: SocketAddr, data: &[u8]) -> Result<Self> {
        let connecting = Self::new(Id::new()?, queue, data)?;
        let from =
            connecting.queue.port.gid().entry.ip().filter(|ip| ip.is_ipv4() == peer.is_ipv4());
        connecting.id.resolve_address(from.map(|ip| SocketAddr::new(ip, 0)), peer)?;
        Ok(connecting)
    }

    fn new(id: Id, queue: UnconnectedQueuePair, data: &[u8]) -> Result<Self> {
        Error::check_range("the private data's length", data.len(), 0..=MAX_DATA_BYTES)?;
        Ok(Self { read_depth: queue.address().read_depth, queue, id, data: data.to_vec() })
    }

    /// Handles what has happened, without waiting.
    pub fn advance(mut self) -> Result<Progress> {
        while let Some(event) = self.id.next_event()? {
            match event.kind {
                sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                    self.check_route()?;
                    self.id.resolve_route(self.queue.port.settings.traffic_class)?;
                }
                sys::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                    self.offer(false)?;
                    self.data.clear();
                }
                // On iWARP the kernel readies the queue pair, and this step does not occur.
                sys::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                    self.read_depth = self.read_depth.min(event.read_depth);
                    self.make_ready()?;
                    self.id.establish()?;
                    return Ok(self.finish(event.data));
                }
                sys::RDMA_CM_EVENT_ESTABLISHED => return Ok(self.finish(event.data)),
                kind => return Err(failure(kind, event.status)),
            }
        }
        Ok(Progress::Pending(self))
    }

    fn finish(self, latest_data: Vec<u8>) -> Progress {
        let mut queue = self.queue.queue;
        queue.connection = Some(self.id);
        Progress::Connected(queue, if self.data.is_empty() { latest_data } else { self.data })
    }

    fn check_route(&self) -> Result<()> {
        let port = &self.queue.port;
        if self.id.runs_through(port)? {
            return Ok(());
        }
        Err(Error::Unavailable(format!("the route to the peer does not run through {port}")))
    }

    fn offer(&self, accept: bool) -> Result<()> {
        let terms = sys::rdma_conn_param {
            responder_resources: self.read_depth,
            initiator_depth: self.read_depth,
            retry_count: RETRIES,
            srq: self.queue.queue.has_shared_receives().into(),
            qp_num: self.queue.queue.number(),
            ..Default::default()
        };
        self.id.offer(accept, terms, &self.data)
    }

    fn make_ready(&mut self) -> Result<()> {
        for state in [sys::IBV_QPS_INIT, sys::IBV_QPS_RTR, sys::IBV_QPS_RTS] {
            let (mut attr, mask) = self.id.attributes(state)?;
            self.queue.set_terms(&mut attr, self.read_depth);
            self.queue.queue.modify(attr, mask, "ready the queue pair")?;
        }
        Ok(())
    }
}

impl AsFd for Connecting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl QueuePair {
    /// If it was connected through rdma_cm, a descriptor that becomes readable when the peer leaves.
    pub fn connection_fd(&self) -> Option<BorrowedFd<'_>> {
        self.connection.as_ref().map(Id::as_fd)
    }

    /// Whether rdma_cm has just reported that the peer left. If so, the queue pair is
    /// [failed](Self::fail), which flushes its receives.
    pub fn notice_disconnect(&mut self) -> Result<bool> {
        let ended = [sys::RDMA_CM_EVENT_DISCONNECTED, sys::RDMA_CM_EVENT_DEVICE_REMOVAL];
        while let Some(event) = self.connection.as_mut().map_or(Ok(None), Id::next_event)? {
            if ended.contains(&event.kind) {
                return self.fail().map(|()| true);
            }
        }
        Ok(false)
    }
}

fn failure(kind: sys::rdma_cm_event_type, status: i32) -> Error {
    let what = match kind {
        sys::RDMA_CM_EVENT_ADDR_ERROR => "no RDMA device reaches the peer's address",
        sys::RDMA_CM_EVENT_ROUTE_ERROR => "there is no route to the peer",
        sys::RDMA_CM_EVENT_REJECTED => "the peer rejected the connection, or is not listening",
        sys::RDMA_CM_EVENT_UNREACHABLE => "the peer does not answer",
        sys::RDMA_CM_EVENT_DEVICE_REMOVAL => "the device was removed",
        _ => "the connection failed",
    };
    Error::Unavailable(format!("rdma_cm: {what} (event {kind}, status {status})"))
}
