//! An owner and a borrower on one thread. Each acts only on events, and sleeps whenever its context lets it,
//! so a lost wake-up is a stall.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use slipring_channel::remote::{
    Failed, Grant, News, Outcome, Refusal, Region, Request, Rights, Shared, Stats, Ticket,
};
use slipring_channel::sim::{CallTimes, Process, Profile, Simulation};
use slipring_channel::{Channel, Config, Context, Error, Event, Transport};
use slipring_tests::channels::config;
use slipring_verbs::Port;

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const READ_WRITE: Rights = Rights::READ.union(Rights::WRITE);

/// What a test runs on.
#[derive(Debug, Clone)]
pub(crate) enum Bed {
    Real(Transport),
    /// A seed, and each end's adapters.
    Sim(u64, Vec<Profile>),
}

impl Bed {
    /// For each seed, every profile, and RoCE without windows. Two seeds in four have two rails.
    pub(crate) fn simulated(seeds: Range<u64>) -> impl Iterator<Item = Self> {
        let mut no_windows = Profile::roce();
        no_windows.capabilities.memory_windows = false;
        let profiles = [Profile::all(), vec![no_windows]].concat();
        let bed = |seed: u64, mut profile: Profile| {
            if seed % 3 == 1 {
                profile.call_times = CallTimes::HARDWARE;
            }
            Self::Sim(seed, vec![profile; 1 + (seed as usize / 2 % 2)])
        };
        seeds.flat_map(move |seed| {
            profiles.clone().into_iter().map(move |profile| bed(seed, profile))
        })
    }

    pub(crate) fn has_adapter(&self) -> bool {
        matches!(self, Self::Sim(..) | Self::Real(Transport::Verbs))
    }
}

pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn refusal<T: std::fmt::Debug>(result: Result<T, Failed>) -> Option<Refusal> {
    result.unwrap_err().refusal()
}

#[derive(Debug)]
pub(crate) struct End {
    pub(crate) context: Context,
    pub(crate) channel: Channel,
    pub(crate) process: Option<Process>,
    pub(crate) news: BTreeSet<News>,
    /// It does not poll.
    pub(crate) paused: bool,
    connected: bool,
    asleep: bool,
}

impl End {
    /// Makes a call, which undoes the context's arming.
    pub(crate) fn call<T>(&mut self, act: impl FnOnce(&mut Context, Channel) -> T) -> T {
        self.asleep = false;
        act(&mut self.context, self.channel)
    }

    pub(crate) fn stats(&self) -> Stats {
        self.context.remote_stats(self.channel).unwrap()
    }

    /// Returns whether it did anything.
    fn step(&mut self) -> bool {
        let fds = &mut [PollFd::new(&self.context, PollFlags::IN)];
        if self.paused
            || self.asleep && rustix::event::poll(fds, Some(&Timespec::default())) == Ok(0)
        {
            return false;
        }
        match self.call(|context, _| context.poll()).unwrap() {
            None => self.asleep = self.context.arm().unwrap(),
            Some(Event::Accepted(channel) | Event::Connected(channel)) => {
                (self.channel, self.connected) = (channel, true)
            }
            Some(Event::Memory(channel)) => {
                self.news.extend(std::iter::from_fn(|| self.context.next_news(channel)))
            }
            Some(_) => {}
        }
        true
    }
}

#[derive(Debug)]
pub(crate) struct Rig {
    pub(crate) owner: End,
    pub(crate) borrower: End,
    pub(crate) simulation: Option<Simulation>,
    pub(crate) bed: Bed,
    /// The most virtual time that passes at once.
    pub(crate) stride: Duration,
    epoch: Instant,
    idle_steps: u32,
}

impl Rig {
    pub(crate) fn new(bed: Bed) -> Self {
        let transport = if let Bed::Real(transport) = bed { Some(transport) } else { None };
        Self::with(bed, &config(transport))
    }

    /// With one adapter at each end, as adapters' atomics need.
    pub(crate) fn on_one_adapter(bed: Bed) -> Self {
        let Bed::Sim(seed, profiles) = bed else {
            let config = config(Transport::Verbs).options(|options| {
                let port = Port::open(options.verbs_settings(), None).unwrap();
                options.verbs(|verbs| verbs.device(port.device().name()))
            });
            return Self::with(bed, &config);
        };
        Self::new(Bed::Sim(seed, profiles[..1].into()))
    }

    pub(crate) fn with(bed: Bed, config: &Config) -> Self {
        println!("{bed:?}");
        let (simulation, profiles, swapped) = match &bed {
            Bed::Real(_) => (None, &[][..], fastrand::bool()),
            Bed::Sim(seed, profiles) => {
                (Some(Simulation::new(*seed)), &profiles[..], seed % 2 == 1)
            }
        };
        let [mut server, mut client] = [(); 2].map(|()| {
            let process =
                simulation.as_ref().map(|simulation| simulation.process(profiles.to_vec()));
            let context = process
                .as_ref()
                .map_or_else(|| Context::with(config), |process| process.context(config));
            let (channel, news, paused, connected, asleep) = Default::default();
            End { context: context.unwrap(), channel, process, news, paused, connected, asleep }
        });
        client.context.connect(server.context.listen("127.0.0.1:0").unwrap()).unwrap();
        let (owner, borrower) = if swapped { (client, server) } else { (server, client) };
        let mut rig = Self {
            owner,
            borrower,
            simulation,
            bed,
            stride: SECOND,
            epoch: Instant::now(),
            idle_steps: 0,
        };
        rig.run_until(|rig| rig.owner.connected && rig.borrower.connected);
        rig
    }

    pub(crate) fn now(&self) -> Duration {
        self.simulation
            .as_ref()
            .map_or(self.epoch.elapsed(), |simulation| simulation.network().now())
    }

    pub(crate) fn step(&mut self) {
        let moved = self.simulation.as_ref().is_some_and(Simulation::step)
            | self.owner.step()
            | self.borrower.step();
        self.idle_steps = if moved { 0 } else { self.idle_steps + 1 };
        let pause = Duration::from_nanos(250 << (2 * self.idle_steps).min(16));
        match &self.simulation {
            Some(simulation) => simulation.advance(pause.min(self.stride)),
            None if !moved => std::thread::sleep(pause.min(SECOND / 2000)),
            None => {}
        }
    }

    #[track_caller]
    pub(crate) fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = self.now() + 120 * SECOND;
        while !done(self) {
            let describe = |end: &End| {
                (end.context.status(end.channel), end.context.remote_stats(end.channel))
            };
            assert!(
                self.now() < deadline,
                "stalled: {:#?}",
                [&self.owner, &self.borrower].map(describe)
            );
            self.step();
        }
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        let end = self.now() + time;
        self.run_until(|rig| rig.now() >= end);
    }

    pub(crate) fn grant(&mut self, memory: &Shared, rights: Rights) -> Grant {
        self.owner
            .call(|context, channel| {
                context.report_news(channel).and_then(|()| context.grant(channel, memory, rights))
            })
            .unwrap()
    }

    /// Grants `len` zeros, and waits until the borrower has all that it needs to use them.
    pub(crate) fn lend(&mut self, len: usize, rights: Rights) -> (Shared, Grant) {
        let memory = Region::new(len).unwrap().share();
        let grant = self.grant(&memory, rights);
        self.warm(grant);
        (memory, grant)
    }

    pub(crate) fn warm(&mut self, grant: Grant) {
        if self.bed.has_adapter() {
            self.run_until(|rig| rig.borrower.stats().queue_pairs == 4);
            self.let_rails_settle();
        }
        if grant.rights().contains(Rights::READ) {
            self.run(Request::read(grant, 0, vec![0])).unwrap();
        }
    }

    /// Waits until a further rail has had the time to be found, and to take its share of the queue pairs.
    fn let_rails_settle(&mut self) {
        let quiet = if self.simulation.is_some() { SECOND / 20 } else { SECOND / 2 };
        let requests = |rig: &Self| rig.borrower.context.usage().work_requests;
        let (mut seen, mut since) = (requests(self), self.now());
        while self.now() < since + quiet {
            self.step();
            if std::mem::replace(&mut seen, requests(self)) != seen
                || self.borrower.stats().queue_pairs < 4
            {
                since = self.now();
            }
        }
    }

    pub(crate) fn try_submit(&mut self, request: Request) -> Result<Ticket, Failed> {
        self.borrower.call(|context, channel| {
            let _ = context.report_news(channel);
            context.submit(channel, request)
        })
    }

    pub(crate) fn submit(&mut self, request: Request) -> Ticket {
        self.try_submit(request).unwrap()
    }

    /// Submits a request and starts it, but takes nothing that has arrived.
    pub(crate) fn start(&mut self, request: Request) -> Ticket {
        let ticket = self.submit(request);
        self.borrower.call(|context, _| context.transmit()).unwrap();
        ticket
    }

    #[track_caller]
    pub(crate) fn wait(&mut self, ticket: Ticket) -> Result<Outcome, Failed> {
        self.run_until(|rig| rig.borrower.news.contains(&News::Completed(ticket)));
        self.borrower.news.remove(&News::Completed(ticket));
        self.borrower.call(|context, channel| context.try_complete(channel, ticket))
    }

    #[track_caller]
    pub(crate) fn run(&mut self, request: Request) -> Result<Outcome, Failed> {
        let ticket = self.try_submit(request)?;
        self.wait(ticket)
    }

    /// Stops at the very step in which the owner learns of a notice.
    #[track_caller]
    pub(crate) fn wait_for_notice(&mut self, grant: Grant) {
        self.run_until(|rig| rig.owner.news.contains(&News::Notified(grant)));
        self.owner.news.remove(&News::Notified(grant));
        self.owner.call(|context, channel| context.try_notified(channel, grant)).unwrap();
    }

    #[track_caller]
    pub(crate) fn revoke(&mut self, grant: Grant, patience: Duration) {
        match self.owner.call(|context, channel| context.try_revoke(channel, grant, patience)) {
            Err(Error::WouldBlock) => {
                self.run_until(|rig| rig.owner.news.contains(&News::Revoked(grant)))
            }
            result => result.unwrap(),
        }
    }

    /// Requires that the channel still carries messages, and on the transport that it began with.
    pub(crate) fn assert_channel_survives(&mut self) {
        self.borrower.call(|context, channel| context.try_send(channel, b"alive")).unwrap();
        self.run_until(|rig| rig.owner.context.status(rig.owner.channel).unwrap().unread_bytes > 0);
        assert_eq!(
            self.owner.call(|context, channel| context
                .try_recv(channel)
                .unwrap()
                .unwrap()
                .to_vec()),
            b"alive"
        );
        assert_eq!(
            [&self.owner, &self.borrower].map(|end| end.context.status(end.channel).unwrap().moves),
            [0, 0]
        );
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let Some(simulation) = self.simulation.as_ref().filter(|_| !std::thread::panicking()) {
            assert_eq!(simulation.network().violations(), [""; 0]);
            assert_eq!(
                simulation.blocked_time(),
                Duration::ZERO,
                "a polling thread made a slow call"
            );
        }
    }
}
