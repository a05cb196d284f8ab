//! Events that belong to no work request.
#![allow(unsafe_code)]

use crate::{Device, Failure, Result, sys};

/// Something that happened to a device or to one of its objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// A queue pair went into the error state.
    QueuePairFailed {
        /// Its number.
        queue_number: u32,
        /// What went wrong.
        cause: Failure,
    },
    /// A failed queue pair, given by number, will take nothing more from its shared receive queue.
    LastReceiveReached(u32),
    /// A completion queue overran or failed.
    CompletionQueueFailed,
    /// A shared receive queue failed.
    SharedReceiveQueueFailed,
    /// A shared receive queue fell below its limit, which must now be set again.
    SharedReceiveQueueLow,
    /// This port came up.
    PortUp(u8),
    /// This port went down.
    PortDown(u8),
    /// This port's GID table, LID or partitions changed. Open the [`Port`](crate::Port) again.
    AddressChanged(u8),
    /// The device failed or was removed.
    DeviceFailed,
    /// Another `ibv_event_type`, which needs no action.
    Other(u32),
}

impl Device {
    /// The next event, without waiting. Read a device's events in one place only.
    pub fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open, and `raw` is writable.
        let status = unsafe { (self.verbs().ibv_get_async_event)(self.raw()?, &mut raw) };
        if !sys::check_ready(status, "read a device event")? {
            return Ok(None);
        }
        // SAFETY: libibverbs has just filled `raw`, and it is acknowledged once, here (rule 5).
        unsafe {
            let event = translate(&raw);
            (self.verbs().ibv_ack_async_event)(&mut raw);
            Ok(Some(event))
        }
    }
}

/// # Safety
/// `raw` must come from libibverbs and be unacknowledged, which keeps the object in it alive.
unsafe fn translate(raw: &sys::ibv_async_event) -> AsyncEvent {
    // SAFETY: it is called only for the types that carry a queue pair.
    let queue_number = || unsafe { (*raw.element.qp).qp_num };
    // SAFETY: any bytes are a valid integer.
    let port = unsafe { raw.element.port_num } as u8;
    let failed = |cause| AsyncEvent::QueuePairFailed { queue_number: queue_number(), cause };
    match raw.event_type {
        sys::IBV_EVENT_QP_FATAL => failed(Failure::Device),
        sys::IBV_EVENT_QP_REQ_ERR => failed(Failure::InvalidRequest),
        sys::IBV_EVENT_QP_ACCESS_ERR => failed(Failure::RemoteAccess),
        sys::IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::LastReceiveReached(queue_number()),
        sys::IBV_EVENT_CQ_ERR => AsyncEvent::CompletionQueueFailed,
        sys::IBV_EVENT_SRQ_ERR => AsyncEvent::SharedReceiveQueueFailed,
        sys::IBV_EVENT_SRQ_LIMIT_REACHED => AsyncEvent::SharedReceiveQueueLow,
        sys::IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortUp(port),
        sys::IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(port),
        sys::IBV_EVENT_GID_CHANGE | sys::IBV_EVENT_LID_CHANGE | sys::IBV_EVENT_PKEY_CHANGE => {
            AsyncEvent::AddressChanged(port)
        }
        sys::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed,
        other => AsyncEvent::Other(other),
    }
}
