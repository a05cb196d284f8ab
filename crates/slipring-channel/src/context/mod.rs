//! The context as its user sees it. [`PollLoop`] does the work.

mod channels;
mod clock;
mod driving;
mod lanes;
mod mail;
mod messages;
mod monitor;
mod poll_loop;
mod remote;
mod table;
mod turn_budget;
mod upkeep;

use std::cell::Cell;
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use poll_loop::PollLoop;
use slipring_link::AdmittedSocket;
use slipring_proto::connection::Progress;

use crate::channel::{ChannelState, Origin};
use crate::config::{Config, Tuning};
use crate::connection::Connection;
use crate::error::{CloseError, Error, Result};
use crate::event::{Channel, Event};
use crate::host::{Host, Listening, Os};
use crate::listener::Caller;
use crate::operator::ContextReport;
use crate::resources::Resources;
use crate::status::{Status, Usage};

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
    poll_loop: Option<Box<PollLoop>>,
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
        crate::operator::check_environment()?;
        Self::on(Os::current()?, config)
    }

    pub(crate) fn on(host: Arc<dyn Host>, config: &Config) -> Result<Self> {
        config.check()?;
        let poll_loop = Some(Box::new(PollLoop::new(host, config.clone())?));
        Ok(Self { poll_loop, listeners: Vec::new(), not_sync: PhantomData })
    }

    #[inline]
    fn poll_loop(&self) -> &PollLoop {
        self.poll_loop.as_ref().expect("a context has its poll loop until it is dropped")
    }

    /// Its poll loop, unless this is a forked child.
    #[inline]
    fn poll_loop_mut(&mut self) -> Result<&mut PollLoop> {
        let poll_loop =
            self.poll_loop.as_mut().expect("a context has its poll loop until it is dropped");
        poll_loop.owner.check()?;
        Ok(poll_loop)
    }

    /// Acts on a channel that the user may name.
    #[inline]
    fn call<T>(
        &mut self,
        channel: Channel,
        act: impl FnOnce(&mut ChannelState, &mut Resources) -> Result<T>,
    ) -> Result<T> {
        self.poll_loop_mut()?.channels.call(channel, act)
    }

    /// Starts to listen, and returns where. Port zero picks a free one.
    ///
    /// While 1,024 peers wait to be accepted, no more handshakes begin.
    pub fn listen(&mut self, address: impl ToSocketAddrs) -> Result<SocketAddr> {
        let addresses =
            address.to_socket_addrs().map_err(|e| Error::os("resolve the address", e))?;
        let Resources { host, config, mailbox, .. } = &self.poll_loop_mut()?.channels.resources;
        let (address, listening) =
            host.listen(&Vec::from_iter(addresses), &config.options, mailbox)?;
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
        self.poll_loop_mut()?.block(|poll_loop| {
            poll_loop
                .channels
                .resources
                .queues
                .accepted
                .pop_front()
                .map(|next| next.0)
                .ok_or(Error::WouldBlock)
        })
    }

    /// Takes a peer from a listener of the caller's own, which may serve other things too. It is then
    /// accepted like any other.
    ///
    /// Returns `false` if it was an existing channel's new socket, which has gone to that channel.
    #[doc(hidden)]
    pub fn admit_socket(&mut self, admitted: AdmittedSocket) -> Result<bool> {
        let channels = &mut self.poll_loop_mut()?.channels;
        let socket = channels.resources.host.directory().receive(admitted);
        Ok(socket.map(|socket| mail::admit(*socket, channels)).is_some())
    }

    /// Takes a peer from a [`Listener`](crate::Listener). [`Event::Connected`] or [`Event::Closed`] follows.
    pub fn admit(&mut self, caller: Caller) -> Result<Channel> {
        let accept = |channel, resources: &mut _| Connection::accept(channel, *caller.0, resources);
        Ok(self.poll_loop_mut()?.channels.insert(Origin::Requested, accept))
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
        let secret = slipring_link::random()?;
        let connect = |channel, resources: &mut _| {
            Connection::connect(channel, address, secret, timeout, resources)
        };
        Ok(self.poll_loop_mut()?.channels.insert(Origin::Requested, connect))
    }

    /// Sends what has been batched, makes progress, and returns the next event. It never waits.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        let poll_loop = self.poll_loop_mut()?;
        poll_loop.channels.flush();
        if let Some(event) = poll_loop.channels.next_event() {
            return Ok(Some(event));
        }
        poll_loop.turn()?;
        Ok(poll_loop.channels.next_event())
    }

    /// Like [`poll`](Self::poll), but waits for an event, or until `timeout` has passed.
    #[inline]
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Option<Event>> {
        let poll_loop = self.poll_loop_mut()?;
        poll_loop.channels.flush();
        match poll_loop.block_for(timeout.into(), None, |poll_loop| {
            poll_loop.channels.next_event().ok_or(Error::WouldBlock)
        }) {
            Err(Error::TimedOut) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Prepares to sleep in the caller's own event loop. `true` means: wait until this context's
    /// descriptor is readable, and then poll. `false` means: poll now.
    ///
    /// Any other call on the context undoes it, so call it last.
    pub fn arm(&mut self) -> Result<bool> {
        let poll_loop = self.poll_loop_mut()?;
        poll_loop.expect_input();
        // A descriptor that is readable already would give an edge-triggered loop no new edge.
        Ok(poll_loop.arm()? && !poll_loop.channels.has_events() && poll_loop.is_clear())
    }

    /// Says that we will send no more. The peer reads the end of the stream, and can go on sending.
    pub fn finish(&mut self, channel: Channel) -> Result<()> {
        self.call(channel, |state, _| state.main.finish())
    }

    /// Finishes, drops what is unread, and waits until the peer's library has every message.
    ///
    /// Only a close that succeeds promises that they outlive this process. The channel is then gone, and
    /// so it is after any error but [`Error::TimedOut`].
    pub fn close(&mut self, channel: Channel) -> Result<(), CloseError> {
        let closed = self
            .poll_loop_mut()
            .and_then(|poll_loop| poll_loop.block(|poll_loop| try_close(poll_loop, channel)));
        closed.unwrap_or_else(|error| Err(self.close_error(channel, error)))
    }

    /// Like [`close`](Self::close), without waiting. After [`Error::WouldBlock`], call it again at
    /// [`Event::Closed`].
    pub fn try_close(&mut self, channel: Channel) -> Result<(), CloseError> {
        let closed = self.poll_loop_mut().and_then(|poll_loop| try_close(poll_loop, channel));
        closed.unwrap_or_else(|error| Err(self.close_error(channel, error)))
    }

    fn close_error(&self, channel: Channel, error: Error) -> CloseError {
        CloseError { acknowledged: self.acknowledged(channel).unwrap_or(0), error }
    }

    /// Closes a channel in the background, for as long as the peer lives or [`Tuning::linger`] allows. It is gone at once.
    pub fn release(&mut self, channel: Channel) {
        if let Ok(poll_loop) = self.poll_loop_mut() {
            poll_loop.channels.resources.update_time();
            poll_loop.channels.visit(channel, |state, _| state.release());
            poll_loop.note_if_idle();
        }
    }

    /// Makes a channel fail at both ends, so that the peer does not take what it has for the whole. What it
    /// lacks is lost. The channel must still be closed or released.
    pub fn abort(&mut self, channel: Channel, reason: &str) -> Result<()> {
        self.call(channel, |state, _| {
            state.main.abort(reason);
            Ok(())
        })
    }

    /// Moves a channel to TCP in both directions, or with `false` withdraws that wish. No message is lost.
    pub fn hold_on_tcp(&mut self, channel: Channel, held: bool) -> Result<()> {
        self.call(channel, |state, _| state.hold_on_tcp(held))
    }

    /// Turns a channel's [`Event::Acknowledged`] on or off.
    pub fn report_acknowledgements(&mut self, channel: Channel, wanted: bool) -> Result<()> {
        self.call(channel, |state, _| {
            state.main.protocol_mut().report_acks(wanted);
            Ok(())
        })
    }

    /// How many messages, counted from the first, the peer's library is known to have. That does not mean
    /// that the peer's program has read them.
    pub fn acknowledged(&self, channel: Channel) -> Result<u64> {
        self.poll_loop()
            .channels
            .inspect(channel, |state| state.main.protocol().outbox().counts().1)
    }

    /// How far a channel's messages have come. If some will never arrive, it gives the cause.
    #[inline]
    pub fn progress(&self, channel: Channel) -> Result<Progress> {
        self.poll_loop().channels.inspect(channel, |state| state.main.progress())?
    }

    /// The state of a channel.
    pub fn status(&self, channel: Channel) -> Result<Status> {
        let channels = &self.poll_loop().channels;
        channels.inspect(channel, |state| state.main.status(&channels.resources))
    }

    /// What the context holds now.
    pub fn usage(&self) -> Usage {
        let PollLoop { channels, monitor, .. } = self.poll_loop();
        let lingering =
            channels.entries().filter(|entry| entry.state().main.protocol().is_lingering()).count();
        Usage { lingering, ..monitor.usage(channels) }
    }

    /// Describes it and its channels, as `slipring stat` does.
    pub fn report(&mut self) -> Result<ContextReport> {
        let PollLoop { channels, monitor, .. } = self.poll_loop_mut()?;
        Ok(monitor.report(channels))
    }

    /// Changes the live settings. If one is out of range, none changes.
    pub fn tune(&mut self, change: impl FnOnce(Tuning) -> Tuning) -> Result<()> {
        let channels = &mut self.poll_loop_mut()?.channels;
        channels.resources.retune(|tuning| tuning);
        let (before, host) = (channels.resources.config.tuning, channels.resources.host.clone());
        let tuning = change(before);
        tuning.check()?;
        // An operator may have set something meanwhile.
        monitor::retune(channels, |now| {
            if now == before { tuning } else { host.directory().overrides.apply_to(tuning) }
        });
        Ok(())
    }
}

/// Fails with [`Error::WouldBlock`] until the channel has closed, and then says how that went.
fn try_close(poll_loop: &mut PollLoop, channel: Channel) -> Result<Result<(), CloseError>> {
    let result = poll_loop.channels.call(channel, |state, _| Ok(state.close()))?;
    poll_loop.note_if_idle();
    result.ok_or(Error::WouldBlock)
}

impl AsFd for Context {
    /// The descriptor to sleep on after [`arm`](Context::arm).
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poll_loop().as_fd()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.listeners.clear();
        if let Some(mut poll_loop) = self.poll_loop.take().filter(|poll_loop| {
            poll_loop.owner.is_current() && !poll_loop.channels.resources.host.is_dead()
        }) {
            poll_loop.release_all();
            if !poll_loop.channels.is_empty() {
                poll_loop.channels.resources.host.clone().finish_in_background(poll_loop);
            }
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("usage", &self.usage()).finish_non_exhaustive()
    }
}
