//! Reliable queue pairs over byte streams.

mod frame;
#[cfg(test)]
mod golden;
mod incoming;
mod queue;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use queue::{Host, Queue, STAGING_BYTES};
use rustix::event::epoll::{self, EventData, EventFlags};
use slipring_fabric::{
    Access, Capabilities, Depths, Error, Event, Failure, Local, Memory, Placement,
    ProtectionDomainId, Provider, QueueId, Refused, RegionId, Remote, Result, Work,
};
use slotmap::SlotMap;

use crate::keys::Keys;

/// The deepest send or receive queue.
const MAX_DEPTH: usize = 4096;

/// Reads in one poll, so that a fast peer cannot keep the caller for ever. They cover 32 MiB, which is
/// all that a socket can hold unless its host has been tuned for more.
const MAX_READS: usize = 512;

/// A byte stream to one peer. No method blocks.
pub trait Wire: AsFd + Send {
    /// Whether `share` and `attach` work. Such a wire's descriptor is only a doorbell, and turns
    /// readable, not writable, when there is room again.
    const SHARES_MEMORY: bool;

    /// Readies the stream for use.
    fn prepare(&mut self) -> Result<()> {
        Ok(())
    }

    /// Reads what has arrived, which may be nothing.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure>;

    /// Writes what fits, which may be nothing.
    fn write(&mut self, bytes: &[u8]) -> Result<usize, Failure>;

    /// Tells the peer that nothing more will come.
    fn close(&mut self);

    /// Does the checks that need a system call.
    fn inspect(&mut self) {}

    /// Asks the peer to make the descriptor readable when it writes, or makes room.
    fn arm(&mut self) {}

    /// See [`Provider::share`].
    fn share(&mut self, _len: usize, _placement: Placement) -> Result<Memory> {
        Err(Error::Invalid("this provider cannot share memory"))
    }

    /// See [`Provider::attach`].
    fn attach(&mut self, _len: usize) -> Result<Memory> {
        Err(Error::Invalid("this provider cannot share memory"))
    }
}

#[derive(Debug)]
struct Connection<W> {
    queue: Queue,
    wire: W,
    /// What the epoll set waits for. Nothing, once the wire is closed.
    watched: EventFlags,
}

impl<W: Wire> Connection<W> {
    /// Writes until nothing is left or the wire is full, and then watches for room.
    fn transmit(&mut self, host: &mut Host<'_>, epoll: &OwnedFd) {
        loop {
            self.queue.stage(host);
            if self.queue.staged.is_empty() {
                break;
            }
            match self.wire.write(&self.queue.staged) {
                Ok(0) => break,
                Ok(len) => drop(self.queue.staged.drain(..len)),
                Err(cause) => return self.queue.fail(cause, host),
            }
        }
        let mut wanted = EventFlags::IN;
        wanted.set(EventFlags::OUT, !W::SHARES_MEMORY && !self.queue.staged.is_empty());
        if !self.watched.is_empty() && self.watched != wanted {
            self.watched = wanted;
            if epoll::modify(epoll, &self.wire, EventData::new_u64(0), wanted).is_err() {
                self.queue.fail(Failure::Device, host);
            }
        }
    }

    /// Reads until nothing is left, since an edge-triggered sleeper would not hear of the rest.
    fn receive(&mut self, buffer: &mut [u8], host: &mut Host<'_>) {
        for _ in 0..MAX_READS {
            let read = self.wire.read(buffer);
            match read {
                Ok(len) => self.queue.handle_bytes(&buffer[..len], host),
                Err(cause) => self.queue.fail(cause, host),
            }
            if read != Ok(buffer.len()) || self.queue.failed {
                break;
            }
        }
    }

    fn close(&mut self, epoll: &OwnedFd) {
        if !std::mem::replace(&mut self.watched, EventFlags::empty()).is_empty() {
            let _ = epoll::delete(epoll, &self.wire);
            self.wire.close();
        }
        self.queue.staged.clear();
    }
}

/// A provider whose queue pairs are byte streams: see [`Shm`](crate::Shm) and [`Tcp`](crate::Tcp).
#[derive(Debug)]
pub struct Engine<W> {
    connections: SlotMap<QueueId, Connection<W>>,
    keys: Keys,
    /// Keys count up, so that a revoked one stays dead.
    next_key: u32,
    events: VecDeque<Event>,
    buffer: Box<[u8]>,
    capabilities: Capabilities,
    epoll: OwnedFd,
}

const NO_QUEUE: Error = Error::Invalid("the queue pair is closed");

impl<W: Wire> Engine<W> {
    /// Makes a provider whose completion queue has `completion_depth` entries.
    pub fn new(completion_depth: usize) -> Result<Self> {
        Error::check_range("completion depth", completion_depth, 1..=1 << 20)?;
        let mut capabilities = Capabilities::new(completion_depth);
        capabilities.direct_mapping = W::SHARES_MEMORY;
        capabilities.ordered_placement = true;
        capabilities.acknowledged = true;
        capabilities.immediate_data = true;
        capabilities.atomics = true;
        capabilities.polled_target = true;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC);
        Ok(Self {
            connections: SlotMap::with_key(),
            keys: Keys::default(),
            next_key: 1,
            events: VecDeque::with_capacity(completion_depth),
            buffer: vec![0; STAGING_BYTES].into(),
            capabilities,
            epoll: epoll.map_err(|e| Error::os("create an epoll set", e))?,
        })
    }

    /// Makes a queue pair over `wire`. No byte moves until the next post or poll.
    pub fn add(&mut self, mut wire: W, depths: Depths) -> Result<QueueId> {
        Error::check_range("send depth", depths.send, 1..=MAX_DEPTH)?;
        Error::check_range("receive depth", depths.receive, 0..=MAX_DEPTH)?;
        wire.prepare()?;
        let watched = EventFlags::IN;
        epoll::add(&self.epoll, &wire, EventData::new_u64(0), watched)
            .map_err(|e| Error::os("watch the connection", e))?;
        let connection = |id| Connection { queue: Queue::new(id, depths), wire, watched };
        Ok(self.connections.insert_with_key(connection))
    }

    fn parts(&mut self, queue: QueueId) -> Result<(&mut Connection<W>, Host<'_>)> {
        let host = Host { keys: &self.keys, events: &mut self.events };
        Ok((self.connections.get_mut(queue).ok_or(NO_QUEUE)?, host))
    }
}

impl<W: Wire> Provider for Engine<W> {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn register(
        &mut self,
        id: ProtectionDomainId,
        memory: &Memory,
        access: Access,
    ) -> Result<(RegionId, Remote)> {
        if id != ProtectionDomainId::FIRST {
            return Err(ProtectionDomainId::UNKNOWN);
        }
        let (region, remote) = self.keys.insert(id, memory, access, self.next_key)?;
        self.next_key = remote.key.wrapping_add(1);
        Ok((region, remote))
    }

    fn deregister(&mut self, region: RegionId) -> Result<()> {
        self.keys.remove(region)
    }

    fn post(&mut self, queue: QueueId, works: &[Work]) -> Result<(), Refused> {
        let connection = self.connections.get_mut(queue);
        let connection = connection.ok_or(Refused { accepted: 0, error: NO_QUEUE })?;
        let mut host = Host { keys: &self.keys, events: &mut self.events };
        let posted = works.iter().enumerate().try_for_each(|(accepted, work)| {
            connection.queue.post(work, &mut host).map_err(|error| Refused { accepted, error })
        });
        connection.transmit(&mut host, &self.epoll);
        posted
    }

    fn post_receive(&mut self, queue: QueueId, buffer: Local, token: u64) -> Result<()> {
        let (connection, mut host) = self.parts(queue)?;
        connection.queue.post_receive(buffer, token, &mut host)
    }

    fn destroy(&mut self, queue: QueueId) {
        if let Some(mut connection) = self.connections.remove(queue) {
            connection.close(&self.epoll);
        }
    }

    fn poll(&mut self) -> Result<Option<Event>> {
        if !self.events.is_empty() {
            return Ok(self.events.pop_front());
        }
        let mut host = Host { keys: &self.keys, events: &mut self.events };
        for connection in self.connections.values_mut() {
            if !connection.queue.failed {
                connection.receive(&mut self.buffer, &mut host);
            }
            connection.transmit(&mut host, &self.epoll);
            if connection.queue.failed {
                connection.close(&self.epoll);
            }
        }
        Ok(self.events.pop_front())
    }

    fn inspect(&mut self) -> Result<()> {
        self.connections.values_mut().for_each(|connection| connection.wire.inspect());
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        for connection in self.connections.values_mut().filter(|c| !c.watched.is_empty()) {
            connection.wire.inspect();
            connection.wire.arm();
        }
        Ok(())
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn has_unsent(&self, queue: QueueId) -> bool {
        self.connections.get(queue).is_some_and(|connection| connection.queue.has_unsent())
    }

    fn share(&mut self, queue: QueueId, len: usize, placement: Placement) -> Result<Memory> {
        self.parts(queue)?.0.wire.share(len, placement)
    }

    fn attach(&mut self, queue: QueueId, len: usize) -> Result<Memory> {
        self.parts(queue)?.0.wire.attach(len)
    }
}
