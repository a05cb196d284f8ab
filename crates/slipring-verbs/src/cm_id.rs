//! An rdma_cm identifier with an event channel of its own.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;

use rustix::net::SocketAddrAny;

use crate::sys::{self, Handle};
use crate::{Port, Result};

/// How long the kernel may take to resolve an address or a route.
const RESOLVE_MS: c_int = 2000;

struct Channel {
    handle: Handle<sys::rdma_event_channel>,
    cm: &'static sys::Cm,
}

impl Channel {
    fn new() -> Result<Self> {
        // librdmacm opens devices, so fork protection must come first.
        let (_, cm) = (sys::verbs()?, sys::cm()?);
        // SAFETY: it has no precondition.
        let raw = unsafe { (cm.rdma_create_event_channel)() };
        let channel = Self { handle: Handle::new(raw, "open rdma_cm; load rdma_ucm")?, cm };
        sys::set_nonblocking(&channel)?;
        Ok(channel)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open while `self` lives.
        unsafe { BorrowedFd::borrow_raw((*self.handle.fields()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if let Ok(raw) = self.handle.get() {
            // SAFETY: the last use. Its one identifier is already gone.
            unsafe { (self.cm.rdma_destroy_event_channel)(raw) };
        }
    }
}

/// An event, copied out so that it could be acknowledged at once (rule 5).
pub(crate) struct Event {
    pub(crate) kind: sys::rdma_cm_event_type,
    pub(crate) status: i32,
    pub(crate) data: Vec<u8>,
    /// The READ depth that the peer allows.
    pub(crate) read_depth: u8,
    /// The new identifier of a connection request.
    pub(crate) request: Option<Id>,
}

pub(crate) struct Id {
    handle: Handle<sys::rdma_cm_id>,
    channel: Channel,
}

impl Id {
    pub(crate) fn new() -> Result<Self> {
        let (channel, mut raw) = (Channel::new()?, null_mut());
        let create = channel.cm.rdma_create_id;
        // SAFETY: the channel is live, and `raw` is writable.
        let status =
            unsafe { create(channel.handle.get()?, &mut raw, null_mut(), sys::RDMA_PS_TCP) };
        let operation = "create an rdma_cm identifier";
        sys::check(status, operation)?;
        Ok(Self { handle: Handle::new(raw, operation)?, channel })
    }

    /// Runs `call`, which gets the function table and this live identifier.
    fn call(
        &self,
        operation: &'static str,
        call: impl FnOnce(&sys::Cm, *mut sys::rdma_cm_id) -> c_int,
    ) -> Result<()> {
        sys::check(call(self.channel.cm, self.handle.get()?), operation)
    }

    /// Listens, and returns the port.
    pub(crate) fn listen(&self, address: SocketAddr) -> Result<u16> {
        let mut address = SocketAddrAny::from(address);
        // SAFETY: the identifier is live, and the address is whole.
        self.call("bind an rdma_cm address", |cm, id| unsafe {
            (cm.rdma_bind_addr)(id, address.as_mut_ptr().cast())
        })?;
        // SAFETY: the identifier is live.
        self.call("listen on rdma_cm", |cm, id| unsafe { (cm.rdma_listen)(id, 128) })?;
        // SAFETY: the identifier is live.
        Ok(u16::from_be(unsafe { (self.channel.cm.rdma_get_src_port)(self.handle.get()?) }))
    }

    pub(crate) fn resolve_address(&self, from: Option<SocketAddr>, to: SocketAddr) -> Result<()> {
        let (mut from, mut to) = (from.map(SocketAddrAny::from), SocketAddrAny::from(to));
        let from = from.as_mut().map_or(null_mut(), SocketAddrAny::as_mut_ptr);
        // SAFETY: the identifier is live, and each address is whole or null.
        self.call("resolve the peer's RDMA address", |cm, id| unsafe {
            (cm.rdma_resolve_addr)(id, from.cast(), to.as_mut_ptr().cast(), RESOLVE_MS)
        })
    }

    /// With no `traffic_class` the host's default holds, which even a class of zero would replace.
    pub(crate) fn resolve_route(&self, traffic_class: Option<u8>) -> Result<()> {
        let (level, name) = (sys::RDMA_OPTION_ID as c_int, sys::RDMA_OPTION_ID_TOS as c_int);
        if let Some(mut class) = traffic_class {
            // SAFETY: the identifier is live, and this option is one byte.
            self.call("set the traffic class", |cm, id| unsafe {
                (cm.rdma_set_option)(id, level, name, (&raw mut class).cast(), 1)
            })?;
        }
        // SAFETY: the identifier is live.
        self.call("resolve a route", |cm, id| unsafe { (cm.rdma_resolve_route)(id, RESOLVE_MS) })
    }

    /// The attributes, and their mask, that take a queue pair to `state` on this connection.
    pub(crate) fn attributes(&self, state: sys::ibv_qp_state) -> Result<(sys::ibv_qp_attr, u32)> {
        let (mut attr, mut mask) = (sys::ibv_qp_attr { qp_state: state, ..Default::default() }, 0);
        // SAFETY: the identifier is live, and both places are writable.
        self.call("get the connection's attributes", |cm, id| unsafe {
            (cm.rdma_init_qp_attr)(id, &mut attr, &mut mask)
        })?;
        Ok((attr, mask as u32))
    }

    /// Sends a request, or with `accept` the answer to one. `data` must be under 256 bytes.
    pub(crate) fn offer(
        &self,
        accept: bool,
        terms: sys::rdma_conn_param,
        data: &[u8],
    ) -> Result<()> {
        let (private_data, private_data_len) = (data.as_ptr().cast(), data.len() as u8);
        let mut terms = sys::rdma_conn_param { private_data, private_data_len, ..terms };
        // SAFETY: the identifier is live, and the call copies at most `data`.
        self.call("connect through rdma_cm", |cm, id| unsafe {
            (if accept { cm.rdma_accept } else { cm.rdma_connect })(id, &mut terms)
        })
    }

    pub(crate) fn establish(&self) -> Result<()> {
        // SAFETY: the identifier is live.
        self.call("establish the connection", |cm, id| unsafe { (cm.rdma_establish)(id) })
    }

    pub(crate) fn reject(&self) -> Result<()> {
        // SAFETY: the identifier is live, and no data is given.
        self.call("reject a connection", |cm, id| unsafe { (cm.rdma_reject)(id, null_mut(), 0) })
    }

    /// Whether the kernel has routed this connection through `port`.
    pub(crate) fn runs_through(&self, port: &Port) -> Result<bool> {
        let id = self.handle.get()?;
        // SAFETY: the identifier is live, and keeps open the context that it has, if any.
        Ok(unsafe {
            !(*id).verbs.is_null()
                && (*id).port_num == port.number()
                && crate::device::name_of(sys::verbs()?, (*(*id).verbs).device)
                    == port.device().name()
        })
    }

    /// The next event, without waiting.
    pub(crate) fn next_event(&mut self) -> Result<Option<Event>> {
        let (cm, mut raw) = (self.channel.cm, null_mut());
        // SAFETY: the channel is live, and `raw` is writable.
        let status = unsafe { (cm.rdma_get_cm_event)(self.channel.handle.get()?, &mut raw) };
        if !sys::check_ready(status, "read an rdma_cm event")? {
            return Ok(None);
        }
        // SAFETY: the event and its private data are live until acknowledged, and on a connected
        // port space the union holds `conn`.
        let (mut event, id) = unsafe {
            let (sys::rdma_cm_event { id, event: kind, status, .. }, conn) =
                (*raw, (*raw).param.conn);
            let data = match conn.private_data.cast::<u8>() {
                start if start.is_null() => Vec::new(),
                start => std::slice::from_raw_parts(start, conn.private_data_len.into()).to_vec(),
            };
            (cm.rdma_ack_cm_event)(raw);
            let read_depth = conn.initiator_depth.min(conn.responder_resources);
            (Event { kind, status, data, read_depth, request: None }, id)
        };
        if event.kind == sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            // SAFETY: a request brings a new identifier, which is now ours alone.
            event.request = Some(unsafe { Self::adopt(cm, id) }?);
        }
        Ok(Some(event))
    }

    /// Moves a request's identifier off its listener's channel.
    ///
    /// # Safety
    /// `raw` must be live, and the caller gives it up.
    unsafe fn adopt(cm: &sys::Cm, raw: *mut sys::rdma_cm_id) -> Result<Self> {
        let handle = Handle::new(raw, "take a connection request")?;
        // SAFETY: the matching destructor, and the handle is dropped with the error.
        let channel = Channel::new().inspect_err(|_| unsafe {
            handle.destroy(cm.rdma_destroy_id, &());
        })?;
        let (to, id) = (channel.handle.get()?, Self { handle, channel });
        // SAFETY: the identifier and its new channel are live.
        id.call("take a connection request", |cm, id| unsafe { (cm.rdma_migrate_id)(id, to) })?;
        Ok(id)
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the matching destructor, on the last use. The channel goes after it.
        unsafe { self.handle.destroy(self.channel.cm.rdma_destroy_id, &()) };
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Id").finish_non_exhaustive()
    }
}
