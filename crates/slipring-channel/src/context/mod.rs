//! The context as its user sees it. [`Core`] does the work.

mod chores;
mod control;
mod driver;
mod links;
mod mail;
mod messages;
mod remote;
mod remote_io;
mod waiting;

use std::cell::Cell;
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use driver::Core;
use rustix::event::{PollFd, PollFlags, Timespec};
use slipring_link::Standby;

use crate::connection::Connection;
use crate::host::{ExitProgress, Host, Listening, Os};
use crate::{
    Caller, Channel, CloseError, Config, Error, Event, Progress, Result, Status, Tuning, Usage,
};

/// Any number of channels, driven by one thread at a time.
///
/// Messages move, and acknowledgements return, only during its calls. But it need not be called to stay
/// alive: another thread answers handshakes and sends heartbeats. Only replacing a broken socket needs
/// both ends to be polled within [`Tuning::resume_timeout`].
///
/// Methods that start with `try_` never wait. Those that do wait drive all channels meanwhile, and keep
/// their events for [`poll`](Self::poll).
///
/// Dropping it [releases](Self::release) its channels, and does not wait. The process then delivers their messages
/// before it exits.
///
/// It can move to another thread, but cannot be shared:
///
/// ```compile_fail,E0277
/// fn share(context: &'static slipring_channel::Context) {
///     std::thread::spawn(move || context.usage());
/// }
/// ```
pub struct Context {
    /// Absent only while it is being dropped.
    core: Option<Box<Core>>,
    listeners: Vec<(SocketAddr, Listening)>,
    not_sync: PhantomData<Cell<()>>,
}

impl Context {
    /// A context with [`Config::from_env`].
    pub fn new() -> Result<Self> {
        Self::with(&Config::from_env()?)
    }

    /// A context with `config`. If that requires verbs and no adapter works, it fails here.
    pub fn with(config: &Config) -> Result<Self> {
        config.options.check()?;
        crate::control::check_environment()?;
        Self::on(Os::current()?, config)
    }

    pub(crate) fn on(host: Arc<dyn Host>, config: &Config) -> Result<Self> {
        config.check()?;
        let core = Some(Box::new(Core::new(host, config.clone())?));
        Ok(Self { core, listeners: Vec::new(), not_sync: PhantomData })
    }

    #[inline]
    fn core(&self) -> &Core {
        self.core.as_ref().expect("a context has its core until it is dropped")
    }

    /// The core, unless this is a forked child.
    #[inline]
    fn core_mut(&mut self) -> Result<&mut Core> {
        let core = self.core.as_mut().expect("a context has its core until it is dropped");
        core.owner.check()?;
        Ok(core)
    }

    /// Starts to listen, and returns where. Port zero picks a free one.
    ///
    /// While 1,024 peers wait to be accepted, no more handshakes begin.
    pub fn listen(&mut self, address: impl ToSocketAddrs) -> Result<SocketAddr> {
        let addresses =
            address.to_socket_addrs().map_err(|e| Error::os("resolve the address", e))?;
        let hub = &self.core_mut()?.hub;
        let (address, listening) = hub.host.listen(
            &Vec::from_iter(addresses),
            &hub.config.options,
            false,
            &hub.mailbox,
        )?;
        self.listeners.push((address, listening));
        Ok(address)
    }

    /// Stops listening at an address that [`listen`](Self::listen) returned. Its channels go on, but can
    /// no longer replace a broken socket.
    pub fn stop_listening(&mut self, address: SocketAddr) {
        self.listeners.retain(|listener| listener.0 != address);
    }

    /// Waits for the next peer. It is then not reported as [`Event::Accepted`].
    pub fn accept(&mut self) -> Result<Channel> {
        self.core_mut()?
            .block(|core| core.hub.accepted.pop_front().map(|next| next.0).ok_or(Error::WouldBlock))
    }

    /// Takes a peer from a listener of the caller's own, which may serve other things too. It is then
    /// accepted like any other.
    ///
    /// Returns `false` if it was an existing channel's new socket, which has gone to that channel.
    #[doc(hidden)]
    pub fn adopt(&mut self, standby: Standby) -> Result<bool> {
        let core = self.core_mut()?;
        core.hub.now = core.hub.host.now();
        Ok(core.hub.host.directory().receive(standby).map(|guest| core.admit(*guest)).is_some())
    }

    /// Takes a peer from a [`Listener`](crate::Listener). [`Event::Connected`] or [`Event::Closed`] follows.
    pub fn admit(&mut self, caller: Caller) -> Result<Channel> {
        let core = self.core_mut()?;
        core.hub.now = core.hub.host.now();
        Ok(core.open_for(*caller.0, true))
    }

    /// Starts to connect to `HOST:PORT`, and does not wait, not even to resolve the name.
    ///
    /// [`Event::Connected`] or [`Event::Closed`] follows, the first only once the server is
    /// polled. Calls that wait can be made at once.
    pub fn connect(&mut self, address: impl Display) -> Result<Channel> {
        self.connect_if_greeted(address, None)
    }

    /// Like [`connect`](Self::connect), but gives up on a server that does not greet within `timeout`.
    #[doc(hidden)]
    pub fn connect_if_greeted(
        &mut self,
        address: impl Display,
        timeout: Option<Duration>,
    ) -> Result<Channel> {
        let address = address.to_string();
        if address
            .rsplit_once(':')
            .is_none_or(|(host, port)| host.is_empty() || port.parse::<u16>().is_err())
        {
            return Err(slipring_fabric::Error::setting(
                "the address",
                format_args!("{address:?}"),
                "HOST:PORT",
            )
            .into());
        }
        let (Core { channels, hub, .. }, secret) = (self.core_mut()?, slipring_link::random()?);
        hub.now = hub.host.now();
        hub.mailbox.note_life(true);
        Ok(channels.insert_with_key(|id| Connection::connect(id, address, secret, timeout, hub)))
    }

    /// Gives up on a channel that is connecting unless it works within `limit`, even if its server has
    /// answered and is only slow to poll.
    #[doc(hidden)]
    pub fn limit_connecting(&mut self, channel: Channel, limit: Duration) -> Result<()> {
        let (connection, hub) = self.core_mut()?.channel(channel)?;
        connection.limit_connecting(limit, hub);
        Ok(())
    }

    /// Sends what has been batched, makes progress, and returns the next event. It never waits.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        let core = self.core_mut()?;
        core.flush();
        if let Some(event) = core.next_event() {
            return Ok(Some(event));
        }
        core.turn()?;
        Ok(core.next_event())
    }

    /// Spins on busy shared-memory channels for up to a microsecond, which notices a message sooner than
    /// [`poll`](Self::poll) does. Returns whether something came. It does not replace polling.
    #[inline]
    #[doc(hidden)]
    pub fn watch(&mut self) -> Result<bool> {
        Ok(self.core_mut()?.watch_hot())
    }

    /// Like [`poll`](Self::poll), but waits for an event, or until `timeout` has passed.
    #[inline]
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Option<Event>> {
        let core = self.core_mut()?;
        core.flush();
        match core.block_for(timeout.into(), |core| core.next_event().ok_or(Error::WouldBlock)) {
            Err(Error::TimedOut) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Prepares to sleep in the caller's own event loop. `true` means: wait until this context's
    /// descriptor is readable, and then poll. `false` means: poll now.
    ///
    /// Any other call on the context undoes it, so call it last.
    pub fn arm(&mut self) -> Result<bool> {
        let core = self.core_mut()?;
        // A descriptor that is readable already would give an edge-triggered loop no new edge.
        let is_clear = |fd| {
            rustix::event::poll(
                &mut [PollFd::from_borrowed_fd(fd, PollFlags::IN)],
                Some(&Timespec::default()),
            ) == Ok(0)
        };
        Ok(core.arm()? && !core.has_events() && is_clear(Core::as_fd(core)))
    }

    /// Says that we will send no more. The peer reads the end of the stream, and can go on sending.
    pub fn finish(&mut self, channel: Channel) -> Result<()> {
        let (connection, hub) = self.core_mut()?.channel(channel)?;
        connection.finish(hub)
    }

    /// Finishes, drops what is unread, and waits until the peer's library has every message.
    ///
    /// Only a close that succeeds promises that they outlive this process. The channel is then gone, and
    /// so it is after any error but [`Error::TimedOut`].
    pub fn close(&mut self, channel: Channel) -> Result<(), CloseError> {
        let closed = self.core_mut().and_then(|core| core.block(|core| core.close(channel)));
        closed.unwrap_or_else(|error| Err(self.close_error(channel, error)))
    }

    /// Like [`close`](Self::close), without waiting. After [`Error::WouldBlock`], call it again at
    /// [`Event::Closed`].
    pub fn try_close(&mut self, channel: Channel) -> Result<(), CloseError> {
        let closed = self.core_mut().and_then(|core| core.close(channel));
        closed.unwrap_or_else(|error| Err(self.close_error(channel, error)))
    }

    fn close_error(&self, channel: Channel, error: Error) -> CloseError {
        CloseError { acknowledged: self.acknowledged(channel).unwrap_or(0), error }
    }

    /// Closes a channel in the background, for as long as the peer lives or [`Tuning::linger`] allows. It is gone at once.
    pub fn release(&mut self, channel: Channel) {
        if let Ok(core) = self.core_mut() {
            core.hub.now = core.hub.host.now();
            core.visit(channel, Connection::release);
            core.note_if_idle();
        }
    }

    /// Makes a channel fail at both ends, so that the peer does not take what it has for the whole. What it
    /// lacks is lost. The channel must still be closed or released.
    pub fn abort(&mut self, channel: Channel, reason: &str) -> Result<()> {
        let (connection, hub) = self.core_mut()?.channel(channel)?;
        connection.abort(reason, hub);
        Ok(())
    }

    /// Moves a channel to TCP in both directions, or with `false` withdraws that wish. No message is lost.
    pub fn hold_on_tcp(&mut self, channel: Channel, held: bool) -> Result<()> {
        let core = self.core_mut()?;
        core.channel(channel)?;
        core.hold_on_tcp(channel, held)
    }

    /// Turns a channel's [`Event::Acknowledged`] on or off.
    pub fn report_acknowledgements(&mut self, channel: Channel, wanted: bool) -> Result<()> {
        self.core_mut()?.channel(channel)?.0.reports_acks = wanted;
        Ok(())
    }

    #[inline]
    fn connection(&self, channel: Channel) -> Result<&Connection> {
        self.core()
            .channels
            .get(channel)
            .filter(|connection| !connection.is_released())
            .ok_or(Error::NoChannel)
    }

    /// How many messages, counted from the first, the peer's library is known to have. That does not mean
    /// that the peer's program has read them.
    pub fn acknowledged(&self, channel: Channel) -> Result<u64> {
        self.connection(channel).map(Connection::acknowledged)
    }

    /// How far a channel's messages have come. If some will never arrive, it gives the cause.
    #[inline]
    pub fn progress(&self, channel: Channel) -> Result<Progress> {
        self.connection(channel)?.progress()
    }

    /// Sends what has been batched, and fails with [`Error::WouldBlock`] until all of a channel's messages would survive
    /// `kill -9`. [`Event::Writable`] then follows.
    #[inline]
    #[doc(hidden)]
    pub fn try_flush(&mut self, channel: Channel) -> Result<()> {
        let core = self.core_mut()?;
        core.flush();
        let (connection, hub) = core.channel(channel)?;
        connection.check_flushed(hub)
    }

    /// Says whether a channel's messages that are longer than its window should stay with the peer, since nobody reads yet.
    #[doc(hidden)]
    pub fn defer_long_messages(&mut self, channel: Channel, defers: bool) -> Result<()> {
        let (connection, hub) = self.core_mut()?.channel(channel)?;
        connection.defer_long_messages(defers, hub);
        Ok(())
    }

    /// Releases every channel, and takes a turn at delivering their messages. It is for a process that is exiting.
    #[doc(hidden)]
    pub fn wind_down(&mut self) -> Result<ExitProgress> {
        let core = self.core_mut()?;
        core.release_all();
        Ok(core.wind_down())
    }

    /// Its descriptor, to keep.
    #[doc(hidden)]
    pub fn shared_fd(&self) -> Arc<OwnedFd> {
        self.core().hub.epoll.clone()
    }

    /// The state of a channel.
    pub fn status(&self, channel: Channel) -> Result<Status> {
        self.connection(channel).map(|connection| connection.status(&self.core().hub))
    }

    /// What the context holds now.
    pub fn usage(&self) -> Usage {
        self.core().usage()
    }

    /// Changes the live settings. If one is out of range, none changes.
    pub fn tune(&mut self, change: impl FnOnce(Tuning) -> Tuning) -> Result<()> {
        let hub = &mut self.core_mut()?.hub;
        hub.retune(|tuning| tuning);
        let (before, host) = (hub.config.tuning, hub.host.clone());
        let tuning = change(before);
        tuning.check()?;
        // An operator may have set something meanwhile.
        hub.retune(
            |now| if now == before { tuning } else { host.directory().desk.overrule(tuning) },
        );
        Ok(())
    }
}

impl AsFd for Context {
    /// The descriptor to sleep on after [`arm`](Context::arm).
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.core().as_fd()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.listeners.clear();
        if let Some(mut core) =
            self.core.take().filter(|core| core.owner.is_current() && !core.hub.host.is_dead())
        {
            core.release_all();
            if !core.channels.is_empty() {
                core.hub.host.clone().adopt(core);
            }
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("usage", &self.usage()).finish_non_exhaustive()
    }
}
