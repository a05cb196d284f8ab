//! What the channels of one context share. A channel on shared memory or TCP needs none of it to read or write.

mod census;
mod peers;
mod queues;
mod rdma;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use census::{Census, Counts};
pub(crate) use peers::{PeerId, Peers};
pub(crate) use queues::{Listing, PolledRing, WorkQueues};
pub(crate) use rdma::Rdma;
use slipring_fabric::{Checkpoint, OwningProcess, Result as FabricResult, lock};
use slipring_link::{Prepared, Sizes};

use crate::config::{Config, Tuning};
use crate::error::{Error, Result};
use crate::event::Channel;
use crate::host::{Host, Mail, Mailbox, Urgency};
use crate::lane::{
    CallKind, Doorbells, EventSource, LanePermit, NewQueuePair, Poller, RailEnd, Seat, SetupStep,
};
use crate::memory::{Budget, Pool, SharedPool};
use crate::operator::FilterRule;

/// The depth of a context's first completion queue. Each further one is four times as deep. We ask for one less, or mlx5
/// would pin twice the memory.
const FIRST_COMPLETIONS: usize = 1024;

#[derive(Debug)]
pub(crate) struct Resources {
    pub(crate) host: Arc<dyn Host>,
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) config: Config,
    /// The latest reading of the clock.
    pub(crate) now: Instant,
    pub(crate) random: fastrand::Rng,
    pub(crate) poller: Poller,
    pub(crate) budget: Budget,
    /// Memory that no peer can reach.
    pub(crate) pool: SharedPool,
    /// The filter's rules, each with its end.
    pub(crate) filter_rules: Vec<(FilterRule, Instant)>,
    pub(crate) rdma: Rdma,
    pub(crate) doorbells: Doorbells,
    pub(crate) peers: Peers,
    pub(crate) queues: WorkQueues,
    pub(crate) census: Census,
    /// See [`Usage::undelivered`](crate::Usage::undelivered).
    pub(crate) undelivered: u64,
}

impl Resources {
    pub(crate) fn new(host: Arc<dyn Host>, mut config: Config) -> Result<Self> {
        let (poller, mailbox) = (Poller::new()?, Mailbox::new(host.random()?)?);
        poller.watch(&*mailbox, EventSource::Mailbox)?;
        let mut budget = host.budget(config.memory_budget);
        budget.lends = config.options.has_broker();
        // In this order, no operator's change is missed.
        let mut published = lock(&mailbox.published);
        host.directory().enter(&mailbox);
        config.tuning = host.directory().overrides.apply_to(config.tuning);
        published.tuning = config.tuning;
        drop(published);
        Ok(Self {
            now: host.now(),
            filter_rules: host.directory().overrides.rules(host.now()),
            random: fastrand::Rng::with_seed(host.random()?),
            pool: Pool::new(budget.clone()).shared(),
            rdma: Rdma::new(config.options.spread(), config.tuning.max_outstanding),
            doorbells: Doorbells::new(poller.clone()),
            peers: Peers::default(),
            queues: WorkQueues::default(),
            census: Census::default(),
            undelivered: 0,
            host,
            mailbox,
            config,
            poller,
            budget,
        })
    }

    /// Reads the clock.
    #[inline]
    pub(crate) fn update_time(&mut self) -> Instant {
        self.now = self.host.now();
        self.now
    }

    pub(crate) fn timer_is_due(&self) -> bool {
        self.queues.timers.first().is_some_and(|timer| timer.0 <= self.now)
    }

    /// Changes the live settings. They are kept where an operator can change them too.
    pub(crate) fn retune(&mut self, change: impl FnOnce(Tuning) -> Tuning) {
        let tuning = &mut lock(&self.mailbox.published).tuning;
        *tuning = change(*tuning);
        self.config.tuning = *tuning;
        self.rdma.throttles.set_limit(tuning.max_outstanding);
    }

    /// A policy for one sender to `peer`.
    pub(crate) fn checkpoint_for(&self, peer: Option<std::net::SocketAddr>) -> Result<Checkpoint> {
        let policy =
            peer.map(|peer| self.config.options.policy_for(peer.ip(), self.host.is_simulated()));
        Ok(Checkpoint::new(policy.transpose()?.flatten()))
    }

    /// The memory that its caches hold, other than those of its rails.
    pub(crate) fn cache_bytes(&self) -> usize {
        lock(&self.pool).bytes() + self.peers.cache_bytes()
    }

    /// Has the host's ports looked at, and `waiter` called back.
    pub(crate) fn survey(&mut self, waiter: Option<Channel>) {
        if self.rdma.survey_waiters.is_none() {
            let (options, cpu) = (self.config.options.clone(), rustix::thread::sched_getcpu());
            self.run_elsewhere(move |host| Mail::Surveyed(host.survey(&options, cpu)));
        }
        self.rdma.survey_waiters.get_or_insert_default().extend(waiter);
    }

    /// Has the host's devices listed, which costs much less than a survey. One follows if there is a new device.
    pub(crate) fn look_for_devices(&self) {
        let options = self.config.options.clone();
        self.run_elsewhere(move |host| Mail::DeviceNames(host.device_names(&options)));
    }

    /// A permit for a lane on a rail to `channel`'s peer. If there is none, an adapter is opened or a rail is made, and `channel` is
    /// called back.
    pub(crate) fn permit(&mut self, channel: Channel, end: RailEnd) -> Result<Option<LanePermit>> {
        let pairing = self.peers.pairing_of(channel).ok_or(Error::NoChannel)?;
        match self.rdma.rails.seat((channel, pairing), end, &self.budget) {
            Seat::Given(permit) => return Ok(Some(permit)),
            Seat::AwaitsRail => return Ok(None),
            Seat::NeedsAdapter => {}
        }
        if self.rdma.adapter_waiters.is_none() {
            let adapters = self.rdma.rails.adapters.values();
            let on_port =
                adapters.filter(|adapter| !adapter.failed && adapter.site.port == end.port).count();
            let sizes = Sizes {
                completions: (FIRST_COMPLETIONS << (2 * on_port.min(3))) - 1,
                shared_receives: self.config.shared_receives,
                cached_queues: self.config.cached_queue_pairs,
            };
            let (options, port) =
                (self.config.options.clone(), self.rdma.ports.name(end.port).to_owned());
            self.run_elsewhere(move |host| {
                Mail::Opened(end, host.open_adapter(&options, (&port, end.ip), sizes))
            });
        }
        self.rdma.adapter_waiters.get_or_insert_default().insert(channel);
        Ok(None)
    }

    /// Has another thread take a step in making a queue pair, until `deadline` at most, and post the result as `mail`.
    pub(crate) fn start_setup(
        &self,
        step: SetupStep,
        deadline: Instant,
        urgency: Urgency,
        mail: impl Fn(FabricResult<NewQueuePair>) -> Mail + Send + 'static,
    ) {
        let finishes = matches!(step, SetupStep::Join(..)) && urgency == Urgency::Needed;
        let (host, mailbox, mut pending) = (self.host.clone(), self.mailbox.clone(), Some(step));
        let job = move || {
            let Some(step) = pending.take() else { return true };
            match step.run(host.now() < deadline) {
                std::ops::ControlFlow::Break(result) => {
                    host.post_result(
                        &mailbox,
                        mail(result.map(|prepared| disposable(prepared, &host))),
                    );
                }
                std::ops::ControlFlow::Continue(again) => pending = Some(again),
            }
            pending.is_none()
        };
        self.host.run(if finishes { Urgency::First } else { urgency }, Box::new(job));
    }

    /// Gives the adapters' new slow calls to other threads.
    #[cold]
    pub(crate) fn start_slow_calls(&mut self) {
        for (id, call) in self.rdma.rails.take_new_calls() {
            let (kind, host, mailbox) = (call.kind(), self.host.clone(), self.mailbox.clone());
            let job = Box::new(move || {
                call.run();
                host.post_result(&mailbox, Mail::CallEnded(id));
                true
            });
            match kind {
                CallKind::Awaited => self.host.run(Urgency::First, job),
                CallKind::CleanUp => self.host.run(Urgency::Needed, job),
                CallKind::Lengthy => self.host.run_apart(job),
            }
        }
    }

    /// Has the poll loop tell `channels` that their wait for the ports, or with `end` for a rail, is over. `failure` is why there is none.
    pub(crate) fn call_back(
        &mut self,
        channels: impl IntoIterator<Item = Channel>,
        end: Option<RailEnd>,
        failure: Option<&str>,
    ) {
        let failure = failure.map(Arc::<str>::from);
        self.queues.mail.extend(
            channels.into_iter().map(|channel| Mail::Callback(channel, end, failure.clone())),
        );
    }

    /// Has another thread do something that can block, and post its result.
    fn run_elsewhere(&self, job: impl Fn(&dyn Host) -> Mail + Send + 'static) {
        let (host, mailbox) = (self.host.clone(), self.mailbox.clone());
        let job = move || {
            host.post_result(&mailbox, job(&*host));
            true
        };
        self.host.run(Urgency::First, Box::new(job));
    }
}

/// Wraps a queue pair, so that whoever drops it does not wait for its destruction.
fn disposable(prepared: Prepared, host: &Arc<dyn Host>) -> NewQueuePair {
    let (host, owner) = (host.clone(), OwningProcess::current());
    NewQueuePair::new(prepared, move |prepared| {
        let mut prepared = Some(prepared);
        let destroy = move || {
            drop(prepared.take());
            true
        };
        // A forked child has no workers.
        if owner.is_current() {
            host.run(Urgency::Needed, Box::new(destroy));
        }
    })
}
