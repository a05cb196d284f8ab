//! A context's epoll set, through which everything announces itself that is not polled.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use slotmap::{Key, KeyData};

use super::adapter::AdapterId;
use crate::error::{Error, Result};
use crate::event::Channel;

slotmap::new_key_type! { pub(crate) struct DoorbellId; }

/// What has made the set readable.
#[derive(Debug, Clone, Copy)]
pub(crate) enum EventSource {
    Socket(Channel),
    Doorbell(DoorbellId),
    Adapter(AdapterId),
    Mailbox,
    Alarm,
}

impl EventSource {
    /// The kind goes in the top of a key's index, which no slot map reaches.
    const SHIFT: u32 = 29;

    fn encode(self) -> EventData {
        let (kind, key) = match self {
            Self::Socket(channel) => (0, channel.data().as_ffi()),
            Self::Doorbell(id) => (1, id.data().as_ffi()),
            Self::Adapter(id) => (2, id.data().as_ffi()),
            Self::Mailbox => (3, 0),
            Self::Alarm => (4, 0),
        };
        EventData::new_u64(key | kind << Self::SHIFT)
    }

    fn decode(data: EventData) -> Self {
        let key = KeyData::from_ffi(data.u64() & !(7 << Self::SHIFT));
        match data.u64() >> Self::SHIFT & 7 {
            0 => Self::Socket(key.into()),
            1 => Self::Doorbell(key.into()),
            2 => Self::Adapter(key.into()),
            3 => Self::Mailbox,
            _ => Self::Alarm,
        }
    }
}

/// What a socket is watched for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Interest {
    pub(crate) input: bool,
    pub(crate) room: bool,
}

/// Clones are the same set.
#[derive(Debug, Clone)]
pub(crate) struct Poller(Arc<OwnedFd>);

impl Poller {
    pub(crate) fn new() -> Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC);
        Ok(Self(Arc::new(set.map_err(|e| Error::os("create an epoll set", e))?)))
    }

    pub(crate) fn fd(&self) -> &Arc<OwnedFd> {
        &self.0
    }

    pub(crate) fn watch(&self, fd: impl AsFd, source: EventSource) -> Result<()> {
        epoll::add(&self.0, fd, source.encode(), EventFlags::IN | EventFlags::RDHUP)
            .map_err(|e| Error::os("watch a descriptor", e))
    }

    /// Changes what makes a channel's socket an event. The peer's hanging up always does.
    pub(crate) fn watch_socket(
        &self,
        socket: impl AsFd,
        channel: Channel,
        interest: Interest,
    ) -> Result<()> {
        let mut flags = EventFlags::RDHUP;
        flags.set(EventFlags::IN, interest.input);
        flags.set(EventFlags::OUT, interest.room);
        epoll::modify(&self.0, socket, EventSource::Socket(channel).encode(), flags)
            .map_err(|e| Error::os("watch a socket", e))
    }

    pub(crate) fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// The sources that are ready, as many as fit `space`, each with whether its peer has hung up. It waits up to `timeout` for the first.
    pub(crate) fn wait<'a>(
        &self,
        space: &'a mut [MaybeUninit<epoll::Event>],
        timeout: Option<Timespec>,
    ) -> Result<impl ExactSizeIterator<Item = (EventSource, bool)> + use<'a>> {
        let ready = match epoll::wait(&self.0, space, timeout.as_ref()) {
            Ok((ready, _)) => ready,
            Err(Errno::INTR) => &mut [],
            Err(error) => return Err(Error::os("wait for events", error)),
        };
        Ok(ready.iter().map(|event| {
            (EventSource::decode(event.data), { event.flags }.contains(EventFlags::RDHUP))
        }))
    }
}
