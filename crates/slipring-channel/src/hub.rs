//! All that a context's channels share.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};
use slipring_link::Sizes;
use slotmap::{Key, KeyData};

use crate::control::FilterRule;
use crate::event::Throttles;
use crate::host::{Host, Mail, Mailbox, Urgency, lock};
use crate::lane::{AdapterId, DoorbellId, Doorbells, LanePermit, Rails};
use crate::lane::{Ports, RailEnd};
use crate::memory::{Budget, Pool};
use crate::peer::Peers;
use crate::{Channel, Config, Error, Event, Result, Tuning};
use slipring_proto::stripe::Reorderers;
use slipring_proto::wire::frame::Frame;

/// The depth of a context's first completion queue. Each further one is four times as deep. We ask for one less, or mlx5
/// would pin twice the memory.
const FIRST_COMPLETIONS: usize = 1024;
/// The window while the memory budget is spent.
const LEAN_WINDOW_BYTES: usize = 64 << 10;

/// Something to do for a channel's companion or link, which its connection cannot reach.
#[derive(Debug)]
pub(crate) enum Errand {
    Run,
    /// The peer has offered or accepted the companion, or with `false` wants one.
    Greet(bool),
    /// Whole frames for the companion.
    Relay(Vec<u8>),
    FollowSocket,
    /// The socket may have room for what the companion has to send.
    Write,
    CheckSocket,
}

/// What made the epoll set readable.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Source {
    Socket(Channel),
    Doorbell(DoorbellId),
    Adapter(AdapterId),
    Mailbox,
    Alarm,
}

impl Source {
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

    pub(crate) fn decode(data: EventData) -> Self {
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

#[derive(Debug)]
pub(crate) struct Hub {
    pub(crate) host: Arc<dyn Host>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) config: Config,
    /// The time of the latest chores.
    pub(crate) now: Instant,
    pub(crate) is_simulated: bool,
    pub(crate) random: fastrand::Rng,
    pub(crate) epoll: Arc<OwnedFd>,

    pub(crate) budget: Budget,
    pub(crate) pool: Pool,
    pub(crate) throttles: Throttles,
    pub(crate) reorderers: Reorderers,
    /// The filter's rules, each with its end.
    pub(crate) rules: Vec<(FilterRule, Instant)>,
    pub(crate) ports: Ports,
    /// A path has failed since the ports were last surveyed.
    pub(crate) ports_in_doubt: bool,
    /// The channels that wait for the survey that is under way.
    pub(crate) port_waiters: Option<BTreeSet<Channel>>,
    /// How many channels have a queue pair.
    pub(crate) channels_on_rails: usize,
    pub(crate) rails: Rails,
    pub(crate) doorbells: Doorbells,
    /// The channels that wait for the adapter that is being opened.
    pub(crate) rail_waiters: Option<BTreeSet<Channel>>,
    pub(crate) peers: Peers,

    pub(crate) events: VecDeque<Event>,
    /// Each with its place in the backlog.
    pub(crate) accepted: VecDeque<(Channel, Option<Arc<()>>)>,
    /// Channels with something to send or to report.
    pub(crate) dirty: Vec<Channel>,
    pub(crate) errands: VecDeque<(Channel, Errand)>,
    /// An empty buffer for the next [`Errand::Relay`].
    pub(crate) spare_frames: Vec<u8>,
    /// Shared-memory channels that are polled.
    pub(crate) hot: Vec<Channel>,
    /// Channels whose acknowledgements wait for a message to ride on.
    pub(crate) owing: Vec<Channel>,
    /// Channels with work that their provider had no room for.
    pub(crate) backlogged: Vec<Channel>,
    /// Channels with stripes that have landed in this turn.
    pub(crate) sorting: Vec<Channel>,
    pub(crate) timers: BTreeSet<(Instant, Channel)>,
    /// A socket has carried more than heartbeats since the last chores.
    pub(crate) sockets_used: bool,
    /// See [`Usage::undelivered`](crate::Usage::undelivered).
    pub(crate) undelivered: u64,
}

impl Hub {
    pub(crate) fn new(host: Arc<dyn Host>, config: Config) -> Result<Self> {
        let epoll = Arc::new(
            epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|e| Error::os("create an epoll set", e))?,
        );
        let (mailbox, mut budget) = (Mailbox::new(host.random()?)?, config.budget_on(&*host));
        budget.lends = config.options.has_broker();
        // In this order, no operator's change is missed.
        let mut post = lock(&mailbox.post);
        host.directory().enter(&mailbox);
        post.tuning = host.directory().desk.overrule(config.tuning);
        drop(post);
        let mut hub = Self {
            now: host.now(),
            is_simulated: host.is_simulated(),
            rules: host.directory().desk.rules(host.now()),
            random: fastrand::Rng::with_seed(host.random()?),
            pool: Pool::new(budget.clone()),
            ports: Ports::new(config.options.spread()),
            host,
            mailbox,
            config,
            doorbells: Doorbells::new(epoll.clone(), |id| Source::Doorbell(id).encode()),
            epoll,
            budget,
            throttles: Throttles::default(),
            reorderers: Reorderers::default(),
            ports_in_doubt: false,
            port_waiters: None,
            channels_on_rails: 0,
            rails: Rails::default(),
            rail_waiters: None,
            peers: Peers::default(),
            events: VecDeque::new(),
            accepted: VecDeque::new(),
            dirty: Vec::new(),
            errands: VecDeque::new(),
            spare_frames: Vec::new(),
            hot: Vec::new(),
            owing: Vec::new(),
            backlogged: Vec::new(),
            sorting: Vec::new(),
            timers: BTreeSet::new(),
            sockets_used: false,
            undelivered: 0,
        };
        hub.retune(|tuning| tuning);
        hub.watch(&*hub.mailbox, Source::Mailbox)?;
        Ok(hub)
    }

    /// Changes the live settings. They are kept where an operator can change them too.
    pub(crate) fn retune(&mut self, change: impl FnOnce(Tuning) -> Tuning) {
        let tuning = &mut lock(&self.mailbox.post).tuning;
        *tuning = change(*tuning);
        self.config.tuning = *tuning;
        self.throttles.set_limit(tuning.max_outstanding);
    }

    #[inline]
    pub(crate) fn virtual_time(&self) -> Option<Instant> {
        self.is_simulated.then(|| self.host.now())
    }

    /// How far a peer may run ahead of our reading.
    #[inline]
    pub(crate) fn window_bytes(&self) -> usize {
        let window = self.config.tuning.window_bytes;
        if self.budget.is_spent() { window.min(LEAN_WINDOW_BYTES) } else { window }
    }

    pub(crate) fn watch(&self, fd: impl AsFd, source: Source) -> Result<()> {
        epoll::add(&self.epoll, fd, source.encode(), EventFlags::IN)
            .map_err(|e| Error::os("watch a descriptor", e))
    }

    /// Changes whether the socket of a principal `channel` having room is an event too.
    pub(crate) fn watch_room(
        &self,
        socket: impl AsFd,
        channel: Channel,
        wanted: bool,
    ) -> Result<()> {
        let flags = if wanted { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        epoll::modify(&self.epoll, socket, Source::Socket(channel).encode(), flags)
            .map_err(|e| Error::os("watch a socket", e))
    }

    /// Passes on a frame that is for `channel`'s companion.
    pub(crate) fn relay(&mut self, channel: Channel, frame: Frame<'_>) {
        if let Some((last, Errand::Relay(frames))) = self.errands.back_mut()
            && *last == channel
        {
            return frame.encode(0, frames);
        }
        let mut frames = std::mem::take(&mut self.spare_frames);
        frame.encode(0, &mut frames);
        self.errands.push_back((channel, Errand::Relay(frames)));
    }

    pub(crate) fn unwatch(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Has the host's ports looked at, and `waiter` called back.
    pub(crate) fn survey(&mut self, waiter: Option<Channel>) {
        if self.port_waiters.is_none() {
            let (options, cpu) = (self.config.options.clone(), rustix::thread::sched_getcpu());
            self.ask(move |host| Mail::Surveyed(host.survey(&options, cpu)));
        }
        self.port_waiters.get_or_insert_default().extend(waiter);
    }

    /// A permit on a rail of `channel`'s peer. If no adapter has one, one is opened, and `channel` is called back.
    pub(crate) fn permit(&mut self, channel: Channel, site: RailEnd) -> Result<Option<LanePermit>> {
        let pairing = self.peers.pairing_of(channel).ok_or(Error::NoChannel)?;
        if let Some(permit) = self.rails.permit(pairing, site, &self.budget)? {
            return Ok(Some(permit));
        }
        if self.rail_waiters.is_none() {
            let beside = self
                .rails
                .adapters
                .values()
                .filter(|adapter| !adapter.failed && adapter.site.port == site.port);
            let sizes = Sizes {
                completions: (FIRST_COMPLETIONS << (2 * beside.count().min(3))) - 1,
                shared_receives: self.config.shared_receives,
                cached_queues: self.config.cached_queue_pairs,
            };
            let (options, port) =
                (self.config.options.clone(), self.ports.name(site.port).to_owned());
            self.ask(move |host| {
                Mail::Opened(site, host.open_adapter(&options, (&port, site.ip), sizes))
            });
        }
        self.rail_waiters.get_or_insert_default().insert(channel);
        Ok(None)
    }

    /// Has another thread do something that can block, and post its result.
    fn ask(&self, job: impl Fn(&dyn Host) -> Mail + Send + 'static) {
        let (host, mailbox) = (self.host.clone(), self.mailbox.clone());
        let job = move || {
            mailbox.post(job(&*host));
            true
        };
        self.host.run(Urgency::Needed, Box::new(job));
    }
}
