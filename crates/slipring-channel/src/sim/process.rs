//! A simulated process as a context's host. Its housekeeper and its workers run when it is stepped.

use std::collections::BTreeSet;
use std::fmt;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use slipring_fabric::lock;
use slipring_link::{AnyProvider, Meeting, Options, QueueMaker, Sizes};

use super::relay::Relay;
use super::{Fault, Listener, Profile, World};
use crate::host::{
    Alarm, AlarmTime, Closing, Dial, Directory, Host, Job, Listening, Mail, Mailbox, Urgency,
    WORKERS,
};
use crate::lane::{SocketWriter, Survey};
use crate::memory::Meters;
use crate::{Config, Context, Error, Result};
use slipring_proto::connection::{HEARTBEAT, TcpState};

/// A job that has run, and keeps its worker for as long as its slow calls take.
struct BusyWorker {
    until: Instant,
    results: Vec<(Arc<Mailbox>, Mail)>,
}

/// Who gets the result of a handshake.
enum Caller {
    Client(Box<Dial>),
    Server(Weak<Mailbox>),
}

#[derive(Default)]
struct State {
    jobs: Vec<(Urgency, Job)>,
    busy_workers: Vec<BusyWorker>,
    /// What the job that is running has posted.
    results: Vec<(Arc<Mailbox>, Mail)>,
    meetings: Vec<(Meeting, Caller)>,
    orphans: Vec<Box<dyn Closing>>,
    alarms: Vec<(Arc<AlarmTime>, Weak<Mailbox>)>,
    next_beat: Option<Instant>,
    /// Each rail that it opens is an adapter of the network. These are its port, and its index there.
    adapters: Vec<(usize, usize)>,
    links_down: BTreeSet<usize>,
    frozen: bool,
    isolated: bool,
    dead: bool,
}

pub(super) struct Simulated {
    this: Weak<Self>,
    world: Arc<World>,
    /// Each adapter that it has had. One that has been removed keeps its place.
    profiles: Mutex<Vec<Option<Profile>>>,
    incarnation: u128,
    directory: Directory,
    meters: Meters,
    state: Mutex<State>,
}

/// A process in a [`Simulation`](super::Simulation).
#[derive(Debug, Clone)]
pub struct Process(pub(super) Arc<Simulated>);

impl Process {
    pub(super) fn new(world: Arc<World>, profiles: Vec<Profile>) -> Self {
        let (incarnation, (directory, meters, state)) =
            (world.network.random().into(), Default::default());
        Self(Arc::new_cyclic(|this| Simulated {
            this: this.clone(),
            world,
            profiles: Mutex::new(profiles.into_iter().map(Some).collect()),
            incarnation,
            directory,
            meters,
            state,
        }))
    }

    /// Makes a context in it.
    pub fn context(&self, config: &Config) -> Result<Context> {
        Context::on(self.0.clone(), config)
    }

    /// Arranges a fault on each of its adapters.
    pub fn inject(&self, fault: Fault) {
        self.0.ports().into_iter().for_each(|(adapter, _)| self.inject_on(adapter, fault));
    }

    /// Plugs another adapter in.
    pub fn add_adapter(&self, profile: Profile) {
        lock(&self.0.profiles).push(Some(profile));
    }

    /// Takes an adapter away, counted from zero. Whoever has it open sees it fail.
    pub fn remove_adapter(&self, adapter: usize) {
        self.inject_on(adapter, Fault::DeviceFatal);
        lock(&self.0.profiles).get_mut(adapter).map(Option::take);
    }

    /// Arranges a fault on one, counted from zero.
    pub fn inject_on(&self, adapter: usize, fault: Fault) {
        let mut state = lock(&self.0.state);
        match fault {
            Fault::LinkDown => _ = state.links_down.insert(adapter),
            Fault::LinkUp => _ = state.links_down.remove(&adapter),
            _ => {}
        }
        let opened = state.adapters.iter().filter(|(port, _)| *port == adapter);
        opened.for_each(|&(_, index)| self.0.world.network.inject(index, fault));
    }

    /// Stops or continues its heartbeats and handshakes. The caller stops polling its contexts.
    pub fn freeze(&self, frozen: bool) {
        lock(&self.0.state).frozen = frozen;
    }

    /// Holds up all its TCP traffic, or lets it through again.
    pub fn isolate(&self, isolated: bool) {
        lock(&self.0.state).isolated = isolated;
    }

    /// Ends it with no goodbye. The caller then drops its contexts.
    pub fn kill(&self) {
        self.0.kill();
    }
}

fn is_ready(fd: PollFd<'_>) -> bool {
    rustix::event::poll(&mut [fd], Some(&Timespec::default())) == Ok(1)
}

impl Simulated {
    pub(super) fn is_isolated(&self) -> bool {
        lock(&self.state).isolated
    }

    pub(super) fn kill(&self) {
        let state =
            std::mem::replace(&mut *lock(&self.state), State { dead: true, ..State::default() });
        drop(state);
        lock(&self.world.relays)
            .retain(|relay| !relay.processes.iter().any(|process| process.ptr_eq(&self.this)));
    }

    /// Returns whether anything happened, or waits only for its turn.
    pub(super) fn step(&self) -> bool {
        let (now, mut state) = (self.world.now(), lock(&self.state));
        if state.frozen || state.dead {
            return false;
        }
        let beats = state.next_beat.is_none_or(|time| time <= now);
        if beats {
            state.next_beat = Some(now + HEARTBEAT);
            self.directory.beat();
        }
        let done = Vec::from_iter(state.busy_workers.extract_if(.., |worker| worker.until <= now));
        let mut free_workers = WORKERS - state.busy_workers.len();
        let mut moved = beats || !done.is_empty() || !state.jobs.is_empty() && free_workers > 0;
        state.alarms.retain(|(alarm, mailbox)| {
            let rings = lock(alarm).take_if(|time| *time <= now).is_some();
            moved |= rings;
            mailbox.upgrade().inspect(|mailbox| _ = rings.then(|| mailbox.ring())).is_some()
        });
        state.meetings.retain_mut(|(meeting, caller)| {
            moved |= meeting.interest().0.is_none_or(is_ready);
            meeting.poll(now).map(|result| self.conclude(caller, result)).is_none()
        });

        // These call back into the host.
        let (mut jobs, mut orphans) =
            (std::mem::take(&mut state.jobs), std::mem::take(&mut state.orphans));
        drop(state);
        done.into_iter()
            .flat_map(|worker| worker.results)
            .for_each(|(mailbox, mail)| mailbox.post(mail));
        jobs.sort_by_key(|(urgency, _)| *urgency);
        jobs.retain_mut(|(_, job)| {
            free_workers == 0 || self.world.below(3) > 0 || !self.run_job(job, &mut free_workers)
        });
        orphans.retain_mut(|context| {
            moved |= is_ready(PollFd::new(&context, PollFlags::IN));
            let leaving = context.wind_down();
            moved |= !leaving.may_sleep;
            !leaving.is_done
        });
        let mut state = lock(&self.state);
        state.jobs.splice(..0, jobs);
        state.orphans.append(&mut orphans);
        moved
    }

    /// Returns whether it has finished.
    fn run_job(&self, job: &mut Job, free_workers: &mut usize) -> bool {
        let before = self.world.network.call_time();
        let has_finished = job();
        let took = self.world.network.call_time() - before;
        *lock(&self.world.workers_call_time) += took;
        let results = std::mem::take(&mut lock(&self.state).results);
        if took == Duration::ZERO {
            results.into_iter().for_each(|(mailbox, mail)| mailbox.post(mail));
        } else {
            *free_workers -= 1;
            lock(&self.state)
                .busy_workers
                .push(BusyWorker { until: self.world.now() + took, results });
        }
        has_finished
    }

    fn conclude(
        &self,
        caller: &Caller,
        result: slipring_link::Result<slipring_link::AdmittedSocket>,
    ) {
        match caller {
            Caller::Client(dial) => self.directory.dialed(dial, result),
            Caller::Server(mailbox) => {
                let socket = result.ok().and_then(|admitted| self.directory.receive(admitted));
                socket
                    .zip(mailbox.upgrade())
                    .into_iter()
                    .for_each(|(socket, mailbox)| mailbox.post_client(socket));
            }
        }
    }

    fn meet(
        &self,
        socket: std::os::fd::OwnedFd,
        options: &Options,
        address: SocketAddr,
        caller: Caller,
    ) {
        let call = if let Caller::Client(dial) = &caller { Some(dial.call.clone()) } else { None };
        let identity = (self.incarnation, !self.ports().is_empty());
        let meeting =
            Meeting::simulated((socket, address), options, call, identity, self.world.now());
        lock(&self.state).meetings.push((meeting, caller));
    }

    /// The adapters that it has now, each with its number.
    fn ports(&self) -> Vec<(usize, Profile)> {
        let profiles = lock(&self.profiles).clone().into_iter().enumerate();
        profiles.filter_map(|(port, profile)| Some((port, profile?))).collect()
    }

    /// The port with this name, if it can be used.
    fn port(&self, name: &str) -> slipring_fabric::Result<(usize, Profile)> {
        match self.ports().into_iter().find(|(port, _)| name == format!("sim{port}:1")) {
            Some((_, profile)) if !profile.has_reliable_connections => {
                Err(slipring_fabric::Error::NoReliableConnections)
            }
            Some(found) => Ok(found),
            None => {
                Err(slipring_fabric::Error::Unavailable(format!("this host has no port {name}")))
            }
        }
    }

    /// The live listener that a call to `address` reaches.
    fn find(&self, address: SocketAddr) -> Option<(Listener, Arc<Self>)> {
        let backends = lock(&self.world.balancers).get(&address).cloned().unwrap_or(vec![address]);
        let backend = backends.get(self.world.below(backends.len().max(1)))?;
        let listener = lock(&self.world.listeners)
            .get(backend)
            .filter(|listener| listener.alive.strong_count() > 0)?
            .clone();
        let process = listener.process.upgrade().filter(|process| !lock(&process.state).dead)?;
        Some((listener, process))
    }
}

impl Host for Simulated {
    fn now(&self) -> Instant {
        self.world.now()
    }

    fn is_simulated(&self) -> bool {
        true
    }

    fn is_dead(&self) -> bool {
        lock(&self.state).dead
    }

    fn alarm(&self, mailbox: &Arc<Mailbox>) -> Result<Alarm> {
        let alarm = Arc::<Mutex<_>>::default();
        lock(&self.state).alarms.push((alarm.clone(), Arc::downgrade(mailbox)));
        Ok(Alarm::Virtual(alarm))
    }

    fn random(&self) -> Result<u64> {
        Ok(self.world.network.random())
    }

    fn memory(&self) -> (Meters, Option<usize>) {
        (self.meters.clone(), None)
    }

    fn tcp_state(&self, writer: &SocketWriter) -> TcpState {
        let inode = rustix::fs::fstat(writer).map_or(0, |stat| stat.st_ino);
        let cut_since = lock(&self.world.relays).iter().find_map(|relay| relay.cut_since(inode));
        TcpState { unanswered_for: cut_since.map(|time| self.now() - time), ..TcpState::default() }
    }

    fn directory(&self) -> &Directory {
        &self.directory
    }

    fn listen(
        &self,
        addresses: &[SocketAddr],
        options: &Options,
        mailbox: &Arc<Mailbox>,
    ) -> Result<(SocketAddr, Listening)> {
        let (&address, alive) =
            (addresses.first().ok_or(Error::os("listen", ErrorKind::NotFound))?, Arc::new(()));
        let (process, options) = (self.this.clone(), options.clone());
        let listener = Listener {
            process,
            options,
            mailbox: Arc::downgrade(mailbox),
            alive: Arc::downgrade(&alive),
        };
        lock(&self.world.listeners).insert(address, listener);
        Ok((address, Box::new(alive)))
    }

    fn dial(self: Arc<Self>, dial: Dial) {
        let found =
            dial.address.parse().ok().and_then(|address| Some((address, self.find(address)?)));
        let connected = found.ok_or(ErrorKind::ConnectionRefused.into()).and_then(
            |(address, (listener, server))| {
                let (relay, [near, far]) = Relay::new([self.this.clone(), server.this.clone()])?;
                lock(&self.world.relays).push(relay);
                server.meet(
                    far,
                    &listener.options,
                    ([127, 0, 0, 1], 0).into(),
                    Caller::Server(listener.mailbox),
                );
                std::io::Result::Ok((near, address))
            },
        );
        match connected {
            Ok((socket, address)) => {
                self.meet(socket, &dial.options.clone(), address, Caller::Client(dial.into()))
            }
            Err(error) => self
                .directory
                .dialed(&dial, Err(slipring_fabric::Error::os("connect", error).into())),
        }
    }

    fn run(&self, urgency: Urgency, job: Job) {
        let mut state = lock(&self.state);
        if !state.dead {
            state.jobs.push((urgency, job));
        }
    }

    fn post_result(&self, mailbox: &Arc<Mailbox>, mail: Mail) {
        lock(&self.state).results.push((mailbox.clone(), mail));
    }

    fn survey(&self, options: &Options, _: usize) -> slipring_fabric::Result<Survey> {
        let named = options.verbs_settings().ports()?;
        let names = match &named[..] {
            [] => Vec::from_iter(self.ports().iter().map(|(port, _)| format!("sim{port}:1"))),
            named => named
                .iter()
                .map(|(name, number)| format!("{name}:{}", number.unwrap_or(1)))
                .collect(),
        };
        if names.iter().all(|name| self.port(name).is_err()) {
            let name = names.first().map_or("sim0:1", String::as_str);
            self.port(name)
                .map_err(|error| slipring_fabric::Error::Unavailable(format!("{name}: {error}")))?;
        }
        let ports = names.into_iter().map(|name| {
            let mut summary =
                self.port(&name).map(|(_, profile)| profile.summary()).unwrap_or_default();
            summary.name = name;
            summary
        });
        let nodes =
            self.ports().into_iter().filter_map(|(_, profile)| profile.capabilities.numa_node);
        Ok((ports.collect(), nodes.map(|node| (node, node.saturating_add(10))).collect()))
    }

    fn device_names(&self, _: &Options) -> Vec<String> {
        self.ports().iter().map(|(port, _)| format!("sim{port}")).collect()
    }

    fn open_adapter(
        &self,
        _: &Options,
        (name, _): (&str, IpAddr),
        sizes: Sizes,
    ) -> slipring_fabric::Result<(AnyProvider, QueueMaker)> {
        let (port, profile) = self.port(name)?;
        let shared =
            if sizes.shared_receives { profile.capabilities.completion_depth / 2 } else { 0 };
        let (adapter, mut state) = (
            self.world
                .network
                .adapter(profile)
                .with_shared_receives(shared)
                .with_queue_cache(sizes.cached_queues),
            lock(&self.state),
        );
        state.adapters.push((port, adapter.index()));
        if state.links_down.contains(&port) {
            self.world.network.inject(adapter.index(), Fault::LinkDown);
        }
        Ok(QueueMaker::simulated(adapter))
    }

    fn finish_in_background(&self, context: Box<dyn Closing>) {
        if !lock(&self.state).dead {
            lock(&self.state).orphans.push(context);
        }
    }
}

impl fmt::Debug for Simulated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulated").field("incarnation", &self.incarnation).finish_non_exhaustive()
    }
}
