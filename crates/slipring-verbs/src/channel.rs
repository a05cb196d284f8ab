//! Sleeping until a completion arrives.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use crate::sys::{self, Handle};
use crate::{Device, Error, Result};

#[derive(Debug)]
struct Channel {
    handle: Handle<sys::ibv_comp_channel>,
    device: Device,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the matching destructor, on the last use.
        match unsafe { self.handle.try_destroy(self.device.verbs().ibv_destroy_comp_channel) } {
            Ok(()) => {}
            // libibverbs still counts the completion queues that went with the device.
            Err(Error::Os { .. }) if self.device.removal().has_ended() => {
                // SAFETY: the channel has been left whole, with its descriptor open, and nothing uses either again.
                drop(unsafe { OwnedFd::from_raw_fd((*self.handle.fields()).fd) });
            }
            Err(error) => self.handle.leak(&error, &self.device),
        }
    }
}

/// A descriptor that armed completion queues make readable. Clones share it.
///
/// To sleep: take every event, arm each queue, poll each until empty, then wait on the descriptor.
#[derive(Debug, Clone)]
pub struct CompletionChannel(Arc<Channel>);

impl CompletionChannel {
    /// Makes a channel.
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = unsafe { (device.verbs().ibv_create_comp_channel)(device.raw()?) };
        let handle = Handle::new(raw, "create a completion channel")?;
        let channel = Self(Arc::new(Channel { handle, device: device.clone() }));
        sys::set_nonblocking(&channel)?;
        Ok(channel)
    }

    /// The tag of the next completion queue that fired, without waiting. It may be empty.
    pub fn next_event(&self) -> Result<Option<usize>> {
        let (verbs, mut queue, mut tag) = (self.device().verbs(), null_mut(), null_mut());
        // SAFETY: the channel is live, and both places are writable.
        let status = unsafe { (verbs.ibv_get_cq_event)(self.raw()?, &mut queue, &mut tag) };
        if !sys::check_ready(status, "read a completion event")? {
            return Ok(None);
        }
        // SAFETY: this is the queue that fired. Its destruction waits for this call (rule 5).
        unsafe { (verbs.ibv_ack_cq_events)(queue, 1) };
        Ok(Some(tag.addr()))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn raw(&self) -> Result<*mut sys::ibv_comp_channel> {
        self.0.handle.get()
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open while `self` lives.
        unsafe { BorrowedFd::borrow_raw((*self.0.handle.fields()).fd) }
    }
}
