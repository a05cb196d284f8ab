//! How other threads reach a context.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use slipring_link::{AnyProvider, Prepared, QueueMaker, Standby};

use super::lock;
use crate::lane::Wire;
use crate::protocol::frame::Introduction;
use crate::{Channel, Error, Result};

/// A finished handshake, whose socket already carries heartbeats.
#[derive(Debug)]
pub(crate) struct Guest {
    pub(crate) standby: Standby,
    pub(crate) introduction: Introduction,
    pub(crate) wire: Arc<Wire>,
}

#[derive(Debug)]
pub(crate) enum Mail {
    Arrived(Box<Guest>),
    Dialed(Channel, slipring_link::Result<Box<Guest>>),
    Opened(IpAddr, slipring_fabric::Result<(AnyProvider, QueueMaker)>),
    /// The queue pair of this generation has been made, or connected.
    Prepared(Channel, u32, slipring_fabric::Result<Box<Prepared>>),
}

#[derive(Debug)]
pub(crate) struct Mailbox {
    /// Names its context to peers.
    pub(crate) id: u64,
    /// Heartbeats since its context, which then had channels, was last polled. Zero if it had none.
    pub(crate) unpolled_beats: AtomicU32,
    mail: Mutex<Vec<Mail>>,
    bell: OwnedFd,
}

impl Mailbox {
    pub(crate) fn new(id: u64) -> Result<Arc<Self>> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = bell.map_err(|e| Error::os("create an event descriptor", e))?;
        Ok(Arc::new(Self { id, unpolled_beats: AtomicU32::new(0), mail: Mutex::default(), bell }))
    }

    pub(crate) fn post(&self, mail: Mail) {
        lock(&self.mail).push(mail);
        self.ring();
    }

    pub(crate) fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    pub(crate) fn collect(&self) -> Vec<Mail> {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        std::mem::take(&mut lock(&self.mail))
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
