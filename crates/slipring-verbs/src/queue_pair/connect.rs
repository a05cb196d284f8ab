//! Connecting a queue pair by an exchange of addresses.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use slipring_fabric::route::{Partition, Path};

use super::QueuePair;
use crate::{
    Address, CompletionQueue, Depths, Error, Port, ProtectionDomain, Result, SharedReceiveQueue,
    Slice, sys,
};

/// Resends before a request fails. Soft-RoCE reads the largest value, 7, as "for ever".
pub(crate) const RETRIES: u8 = 6;

/// How long a peer that retries waits after finding no receive: 0.64 ms. Zero would mean 655 ms.
const RNR_TIMER: u8 = 12;

/// Switches choose a path by the UDP source port, which is the flow label folded into 14 bits. So labels stay
/// within those bits and follow each other, from a start that differs among processes. Zero would mean a hash
/// of the queue pairs' numbers, which can be the same for two of one channel.
fn next_flow_label() -> u32 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| getrandom::u32().unwrap_or(0).into());
    1 + NEXT.fetch_add(1, Relaxed) % 0x3fff
}

/// A queue pair that can take receives, but cannot yet send.
#[derive(Debug)]
pub struct UnconnectedQueuePair {
    pub(crate) queue: QueuePair,
    pub(crate) port: Port,
    address: Address,
    /// The partition that it will be connected in. Until then it is in the port's first.
    pub(crate) partition: Partition,
}

impl UnconnectedQueuePair {
    /// Makes a queue pair on `port` that reports to `completions`.
    pub fn new(
        domain: &ProtectionDomain,
        port: &Port,
        completions: &mut CompletionQueue,
        depths: Depths,
    ) -> Result<Self> {
        let queue = QueuePair::create(domain, port, completions.raw(), depths, None)?;
        queue.watch(completions);
        Self::initialize(queue, port)
    }

    /// Makes a queue pair that takes its receives from `shared`.
    pub fn with_shared_receives(
        domain: &ProtectionDomain,
        port: &Port,
        completions: &mut CompletionQueue,
        send_depth: usize,
        shared: &SharedReceiveQueue,
    ) -> Result<Self> {
        let depths = Depths { send: send_depth, receive: 0 };
        let queue = QueuePair::create(domain, port, completions.raw(), depths, Some(shared.raw()))?;
        queue.watch(completions);
        Self::initialize(queue, port)
    }

    pub(crate) fn initialize(mut queue: QueuePair, port: &Port) -> Result<Self> {
        let limits = port.device().limits();
        let atomics = if limits.atomics { sys::IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let attr = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            port_num: port.number(),
            pkey_index: port.partitions.first().index,
            qp_access_flags: sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_REMOTE_READ | atomics,
            ..Default::default()
        };
        let mask = sys::IBV_QP_STATE
            | sys::IBV_QP_PKEY_INDEX
            | sys::IBV_QP_PORT
            | sys::IBV_QP_ACCESS_FLAGS;
        queue.modify(attr, mask, "initialize the queue pair")?;

        // A random start keeps out the packets of an earlier queue pair with this number.
        let random = getrandom::u32()
            .map_err(|e| Error::os("draw a packet number", std::io::Error::other(e.to_string())))?;
        let address = Address {
            queue_number: queue.number(),
            first_packet: random & 0xff_ffff,
            gid: port.gid().entry.gid,
            kind: port.gid().entry.kind,
            lid: port.status().lid,
            needs_global_route: port.status().needs_global_route,
            mtu_bytes: port.status().mtu_bytes.min(port.settings.max_mtu_bytes),
            read_depth: limits.read_depth,
        };
        Ok(Self { queue, port: port.clone(), address, partition: port.partitions.first() })
    }

    /// What the peer must be told.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The port that it runs on.
    pub fn port(&self) -> &Port {
        &self.port
    }

    /// Posts a receive ahead of the peer's first message.
    pub fn post_receive(&mut self, buffer: Slice<'_>, token: u64) -> Result<()> {
        self.queue.post_receive(buffer, token)
    }

    /// Sets the attributes that are the same however the route was found.
    pub(crate) fn set_terms(&self, attr: &mut sys::ibv_qp_attr, read_depth: u8) {
        attr.max_dest_rd_atomic = read_depth;
        attr.max_rd_atomic = read_depth;
        attr.min_rnr_timer = RNR_TIMER;
        attr.timeout = self.port.settings.retry_timeout;
        attr.retry_cnt = RETRIES;
        attr.rnr_retry = 0;
    }

    /// Connects to `peer`. Send nothing until the peer has connected too.
    pub fn connect(mut self, peer: &Address) -> Result<QueuePair> {
        if self.port.device().limits().iwarp {
            return Err(Error::Invalid("iWARP connects only through rdma_cm"));
        }
        let (path, settings) = (Path::between(&self.address, peer)?, &self.port.settings);
        let route = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: peer.gid.0 },
            flow_label: next_flow_label(),
            sgid_index: self.port.gid().entry.index,
            hop_limit: path.hop_limit.unwrap_or(0),
            traffic_class: settings.traffic_class.unwrap_or(0),
        };
        let mut attr = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            ah_attr: sys::ibv_ah_attr {
                grh: route,
                is_global: path.hop_limit.is_some().into(),
                dlid: peer.lid,
                sl: settings.service_level,
                port_num: self.port.number(),
                ..Default::default()
            },
            path_mtu: path.mtu_bytes.ilog2() - 7,
            dest_qp_num: peer.queue_number,
            pkey_index: self.partition.index,
            rq_psn: peer.first_packet,
            sq_psn: self.address.first_packet,
            ..Default::default()
        };
        self.set_terms(&mut attr, path.read_depth);
        let receiving = sys::IBV_QP_STATE
            | sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        let changes_partition = self.partition != self.port.partitions.first();
        let receiving = receiving | if changes_partition { sys::IBV_QP_PKEY_INDEX } else { 0 };
        self.queue.modify(attr, receiving, "find a route to the peer's GID")?;

        attr.qp_state = sys::IBV_QPS_RTS;
        let sending = sys::IBV_QP_STATE
            | sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY;
        self.queue.modify(attr, sending, "make the queue pair ready to send")?;
        Ok(self.queue)
    }
}
