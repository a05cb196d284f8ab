//! The poll loop. A turn costs in proportion to the busy channels, since it looks only at the hot list
//! and the completion queues. Everything else announces itself through one epoll set.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use slipring_fabric::Owner;
use slotmap::{SecondaryMap, SlotMap};

use super::chores::Clock;
use super::control::Gaps;
use crate::connection::Connection;
use crate::host::{ExitProgress, Host};
use crate::hub::{Hub, Source};
use crate::lane::{AdapterId, QueueUser};
use crate::remote::{Loss, RemoteMemory};
use crate::{Channel, CloseError, Config, Error, Event, Result, Usage};

/// What one read of a socket can take.
const BUFFER_BYTES: usize = 128 << 10;
const MAX_READY: usize = 256;

pub(crate) struct Core {
    pub(super) channels: SlotMap<Channel, Connection>,
    pub(super) hub: Hub,
    /// After the hub, so that no memory is let go while a queue pair could touch it.
    pub(super) links: SecondaryMap<Channel, Box<RemoteMemory>>,
    pub(super) clock: Clock,
    pub(super) owner: Owner,
    /// Requests that adapters posted before they were closed.
    pub(super) past_requests: u64,
    pub(super) gaps: Gaps,
    buffer: Box<[u8]>,
}

impl Core {
    pub(super) fn new(host: Arc<dyn Host>, config: Config) -> Result<Self> {
        let hub = Hub::new(host, config)?;
        Ok(Self {
            channels: SlotMap::with_key(),
            clock: Clock::new(&hub)?,
            hub,
            links: SecondaryMap::new(),
            owner: Owner::current(),
            past_requests: 0,
            gaps: Gaps::default(),
            buffer: vec![0; BUFFER_BYTES].into(),
        })
    }

    /// A channel that the user may name.
    #[inline(always)]
    pub(super) fn channel(&mut self, channel: Channel) -> Result<(&mut Connection, &mut Hub)> {
        match self.channels.get_mut(channel) {
            Some(connection) if !connection.is_released() => Ok((connection, &mut self.hub)),
            _ => Err(Error::NoChannel),
        }
    }

    /// Acts on a channel if it exists, and removes it if that was its end.
    #[inline(always)]
    pub(super) fn visit<T>(
        &mut self,
        channel: Channel,
        act: impl FnOnce(&mut Connection, &mut Hub) -> T,
    ) -> Option<T> {
        self.visit_with_buffer(channel, |connection, _, hub| act(connection, hub))
    }

    #[inline(always)]
    fn visit_with_buffer<T>(
        &mut self,
        channel: Channel,
        act: impl FnOnce(&mut Connection, &mut [u8], &mut Hub) -> T,
    ) -> Option<T> {
        let connection = self.channels.get_mut(channel)?;
        let result = act(connection, &mut self.buffer, &mut self.hub);
        if connection.is_spent() {
            self.remove(channel);
        }
        Some(result)
    }

    #[cold]
    fn remove(&mut self, channel: Channel) {
        self.end_link(channel, Error::NoChannel);
        self.links.remove(channel);
        self.channels.remove(channel);
        self.note_if_idle();
        // A user who only makes calls that wait never takes events.
        if self.hub.events.len() > 16 * (self.channels.len() + 1) {
            self.hub.events.retain(|event| self.channels.contains_key(event.channel()));
        }
    }

    pub(super) fn close(&mut self, channel: Channel) -> Result<Result<(), CloseError>> {
        self.channel(channel)?;
        let result = self.visit(channel, Connection::close).flatten();
        self.note_if_idle();
        result.ok_or(Error::WouldBlock)
    }

    pub(super) fn release_all(&mut self) {
        self.hub.now = self.hub.host.now();
        let principals = self.channels.iter().filter(|(_, connection)| !connection.is_companion());
        for channel in Vec::from_iter(principals.map(|(channel, _)| channel)) {
            self.visit(channel, Connection::release);
        }
        self.flush();
    }

    /// Takes a turn for a context whose channels have all been released.
    pub(crate) fn wind_down(&mut self) -> ExitProgress {
        let may_sleep = self.turn().and_then(|_| {
            while let Some(event) = self.next_event() {
                self.visit(event.channel(), Connection::release);
            }
            self.arm()
        });
        let is_done = self.channels.is_empty() || may_sleep.is_err();
        let may_exit = self.channels.values().all(|connection| connection.may_exit(&self.hub));
        ExitProgress { may_sleep: may_sleep.unwrap_or(true), may_exit, is_done }
    }

    pub(super) fn has_events(&self) -> bool {
        !self.hub.events.is_empty() || !self.hub.accepted.is_empty()
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Event> {
        if let Some((channel, _)) = self.hub.accepted.pop_front() {
            return Some(Event::Accepted(channel));
        }
        loop {
            let event = self.hub.events.pop_front()?;
            if let Ok((connection, _)) = self.channel(event.channel()) {
                connection.forget(event);
                return Some(event);
            }
        }
    }

    /// Sends all that can go.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if !self.hub.dirty.is_empty()
            || !self.hub.errands.is_empty()
            || self.hub.doorbells.have_rung()
            || self.hub.throttles.has_waiters()
        {
            self.service();
        }
    }

    fn service(&mut self) {
        loop {
            // Errands first, so that a link's answers and its companion's acknowledgements leave together.
            if let Some((channel, errand)) = self.hub.errands.pop_front() {
                self.do_errand(channel, errand);
            } else if self.hub.doorbells.have_rung() {
                self.answer_doorbells();
            } else if let Some(channel) =
                self.hub.throttles.next_admitted().or_else(|| self.hub.dirty.pop())
            {
                self.visit(channel, Connection::service);
            } else {
                return;
            }
        }
    }

    fn answer_doorbells(&mut self) {
        while let Some(channel) = self.hub.doorbells.next_rung() {
            if let Some(companion) = self.links.get(channel).map(|link| link.companion()) {
                self.visit_with_buffer(companion, Connection::handle_doorbell);
            }
            self.visit_with_buffer(channel, Connection::handle_doorbell);
        }
    }

    /// Does all that can be done without waiting. Returns whether a lane had anything for us.
    #[inline]
    pub(super) fn turn(&mut self) -> Result<bool> {
        self.flush();
        let chores = self.clock.chores_are_due();
        if chores {
            self.begin_chores();
        }
        let mut progress = self.poll_lanes();
        self.clock.worked |= progress;
        if self.clock.must_look(&self.hub) {
            progress |= self.look(Some(Timespec::default()))?;
        }
        if chores {
            self.finish_chores();
        }
        self.flush();
        Ok(progress)
    }

    #[inline]
    pub(super) fn poll_lanes(&mut self) -> bool {
        self.poll_hot() | (!self.hub.rails.adapters.is_empty() && self.poll_adapters())
    }

    #[inline]
    pub(super) fn poll_hot(&mut self) -> bool {
        let mut progress = false;
        for index in 0..self.hub.hot.len() {
            let channel = self.hub.hot[index];
            if self.channels.get(channel).is_some_and(Connection::has_shm_news) {
                self.visit(channel, Connection::read_shm);
                progress = true;
            }
        }
        progress
    }

    fn poll_adapters(&mut self) -> bool {
        let mut progress = false;
        for index in 0..self.hub.rails.adapters.len() {
            let Some(id) = self.hub.rails.adapters.keys().nth(index) else { break };
            // This ends, since peers get no new credits until the next flush.
            while let Some(adapter) =
                self.hub.rails.adapters.get_mut(id).filter(|adapter| !adapter.failed)
            {
                match adapter.poll(&mut self.buffer) {
                    Ok(Some(event)) => {
                        if let Some(user) = adapter.user_of(event.queue()) {
                            self.handle_completion(user, event);
                        }
                        progress = true;
                    }
                    Ok(None) => break,
                    Err(error) => self.fail_adapter(id, &error),
                }
            }
        }
        // The queues are empty, so nothing is gained by gathering longer.
        if !self.hub.sorting.is_empty() {
            self.hub.reorderers.flush();
            while let Some(channel) = self.hub.sorting.pop() {
                self.visit(channel, Connection::sort);
            }
        }
        for _ in 0..self.hub.backlogged.len() {
            let channel = self.hub.backlogged.remove(0);
            self.visit(channel, Connection::retry);
        }
        progress
    }

    #[inline]
    fn handle_completion(&mut self, user: QueueUser, event: slipring_fabric::Event) {
        if !user.is_one_sided {
            self.visit_with_buffer(user.channel, |connection, buffer, hub| {
                connection.handle_completion(user.rail, event, buffer, hub)
            });
        } else if let Some((link, hub)) = self.stir(user.channel) {
            link.handle_completion(user.rail, event, hub);
        }
    }

    #[cold]
    pub(super) fn fail_adapter(&mut self, id: AdapterId, error: &slipring_fabric::Error) {
        self.hub.rails.adapters[id].failed = true;
        let (adapter, cause) = (&self.hub.rails.adapters[id], error.to_string());
        self.hub.unwatch(&adapter.domain);
        for user in adapter.users() {
            if !user.is_one_sided {
                self.visit(user.channel, |connection, hub| {
                    connection.lose_rail(user.rail, &cause, hub)
                });
            } else if let Some((link, hub)) = self.stir(user.channel) {
                link.lose_rail(Loss::Rail(user.rail), &cause, hub);
            }
        }
    }

    /// Handles what the epoll set has, waiting up to `timeout` for something. Returns whether that was
    /// more than a heartbeat or a timer.
    pub(super) fn look(&mut self, timeout: Option<Timespec>) -> Result<bool> {
        let mut space = [MaybeUninit::uninit(); MAX_READY];
        let ready = match epoll::wait(&self.hub.epoll, &mut space, timeout.as_ref()) {
            Ok((ready, _)) => ready,
            Err(Errno::INTR) => &mut [],
            Err(error) => return Err(Error::os("wait for events", error)),
        };
        if timeout != Some(Timespec::default()) || !ready.is_empty() {
            self.hub.now = self.hub.host.now();
        }
        let (used_before, mut progress) = (std::mem::take(&mut self.hub.sockets_used), false);
        for event in ready {
            match Source::decode(event.data) {
                Source::Socket(channel) => {
                    _ = self.visit_with_buffer(channel, Connection::handle_socket)
                }
                Source::Doorbell(id) => {
                    self.hub.doorbells.read(id);
                    progress |= self.hub.doorbells.have_rung();
                    self.answer_doorbells();
                }
                Source::Adapter(id) => {
                    if let Some(Err(error)) =
                        self.hub.rails.adapters.get_mut(id).map(|adapter| adapter.domain.inspect())
                    {
                        self.fail_adapter(id, &error);
                    }
                }
                Source::Mailbox => self.section("connecting", |core| {
                    core.hub.mailbox.collect().into_iter().for_each(|mail| core.handle_mail(mail))
                }),
                Source::Alarm => {}
            }
        }
        progress |= self.hub.sockets_used;
        self.hub.sockets_used |= used_before;
        Ok(progress)
    }

    pub(super) fn usage(&self) -> Usage {
        Usage {
            channels: self.channels.values().filter(|channel| !channel.is_companion()).count(),
            lingering: self.channels.values().filter(|channel| channel.is_lingering()).count(),
            ..self.shared_usage()
        }
    }

    /// The part of [`usage`](Self::usage) that needs no look at each channel.
    pub(super) fn shared_usage(&self) -> Usage {
        let (cached, locked_bytes) = self.hub.rails.bytes();
        let mut usage = Usage {
            locked_bytes,
            undelivered: self.hub.undelivered,
            polled_channels: self.hub.hot.len(),
            cache_bytes: self.hub.pool.bytes() + self.hub.peers.cache_bytes() + cached,
            outstanding: self.hub.throttles.outstanding(),
            work_requests: self.past_requests,
            ..Usage::default()
        };
        for adapter in self.hub.rails.adapters.values() {
            let (in_use, cached) = adapter.queue_pairs();
            usage.queue_pairs += in_use;
            usage.cached_queue_pairs += cached;
            usage.work_requests += adapter.domain.counters().requests;
        }
        usage
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        // A job on another thread can keep the mailbox a little longer. A forked child must take no lock.
        if self.owner.is_current() {
            self.hub.mailbox.note_life(false);
            self.hub.host.directory().leave(&self.hub.mailbox);
        }
    }
}

impl AsFd for Core {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.hub.epoll.as_fd()
    }
}

impl std::fmt::Debug for Core {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.usage().fmt(f)
    }
}
