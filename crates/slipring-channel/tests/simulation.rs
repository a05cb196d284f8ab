//! Many channels, on one lane or many, under random faults, from a seed. `cargo xtask simulate` runs other seeds.
//!
//! Every message is checked as it is read, and memory all along. Then the faults stop, and every channel
//! must return to its best transport, move data with no help from a timer, and close leaving nothing.

mod common;

use std::ops::Range;
use std::time::Duration;

use common::{MILLISECOND, Place, SECOND, World};
use slipring_channel::policy::{Batch, Policy, Verdict};
use slipring_channel::sim::{CallTimes, Fault, Profile, Switch};
use slipring_channel::{Config, Error, Transport, Usage};

/// How much happens in one schedule.
#[derive(Clone, Copy)]
struct Length {
    processes: usize,
    channels: usize,
    /// Each is a fault, its end, or a burst of messages.
    disturbances: u32,
    most_in_a_burst: u64,
    longest_messages: [usize; 4],
    /// The most time that passes at once while all wait.
    stride: Duration,
    /// How long a peer waits. The faults end sooner.
    patience: Duration,
}

const LONG: Length = Length {
    processes: 3,
    channels: 6,
    disturbances: 300,
    most_in_a_burst: 60,
    longest_messages: [100, 5000, 70_000, 400_000],
    stride: Duration::from_millis(50),
    patience: Duration::from_secs(40),
};

/// Its faults strike a young channel, and many more of these fit into a minute.
const SHORT: Length = Length {
    processes: 2,
    channels: 1,
    disturbances: 16,
    most_in_a_burst: 9,
    longest_messages: [100, 5000, 20_000, 70_000],
    stride: SECOND,
    patience: Duration::from_secs(10),
};

struct Run {
    world: World,
    length: Length,
    channels: Vec<[Place; 2]>,
    best: Transport,
    /// The most that one direction may hold at one end.
    bound: u64,
    budget: usize,
    /// Some queue pair may have hung.
    hung: bool,
}

/// A policy that holds a third of all batches for a moment.
fn fickle(seed: u64) -> impl Policy {
    let mut random = fastrand::Rng::with_seed(seed);
    move |batch: Batch| match random.u8(..3) {
        0 => Verdict::NotBefore(batch.now() + Duration::from_micros(random.u64(..200))),
        _ => Verdict::Allow,
    }
}

impl Run {
    fn new(seed: u64, mut length: Length) -> Self {
        let mut world = World::new(seed);
        let random = &mut world.random;
        let (required, best) = match random.u8(..8) {
            0 | 1 => (Some(Transport::Shm), Transport::Shm),
            2 => (Some(Transport::Sim), Transport::Sim),
            3 => (Some(Transport::Tcp), Transport::Tcp),
            _ => (None, Transport::Sim),
        };
        // Arranged faults can strike one new queue pair after another, for seconds each, with no TCP to go on with.
        if required == Some(Transport::Sim) {
            length.patience = LONG.patience;
        }
        let mut profile = random.choice(Profile::all()).unwrap();
        profile.capabilities.reads_end_early = profile.capabilities.acknowledged && random.bool();
        // As under a broker.
        profile.capabilities.remote_reads =
            !profile.capabilities.acknowledged || random.u8(..4) > 0;
        let (holds, policy_seed) = (random.u8(..3) == 0, random.u64(..));
        let window = random.choice([4 << 10, 64 << 10, 1 << 20]).unwrap();
        let longest = random.choice(length.longest_messages).unwrap();
        let budget = random.choice([768 << 10, 2 << 20, 1 << 30]).unwrap();
        let cap = random.choice([1, 4, 64]).unwrap();
        let (most_adapters, subnets) = (random.choice([1, 2, 3, 3]).unwrap(), random.u8(1..=3));
        if random.u8(..4) == 0 {
            profile.call_times = CallTimes::HARDWARE;
        }
        // On the faster one, a delay makes a rail long.
        let rate = random.choice([1e9, 50e9]).unwrap();
        let carries_streams = seed.is_multiple_of(3);
        for _ in 0..length.processes {
            let random = &mut world.random;
            let adapters = Vec::from_iter(
                (0..random.u8(1..=most_adapters).max(most_adapters - 1)).map(|index| {
                    let (mut profile, mut switch) = (profile.clone(), Switch::default());
                    (switch.bytes_per_second, switch.delay) =
                        (rate, Duration::from_micros(random.u64(..100)));
                    (profile.subnet, profile.switch) =
                        (index % subnets, (random.u8(..4) == 0).then_some(switch));
                    profile
                }),
            );
            let (rails, queue_pairs) =
                (random.choice([1, 2, 3, 3]).unwrap(), random.choice([1, 1, 1, 2]).unwrap());
            let config = Config::default()
                .options(|options| {
                    let options = options.transport(required).rails(rails).queue_pairs(queue_pairs);
                    if holds { options.policy(move |_| fickle(policy_seed)) } else { options }
                })
                .memory_budget(budget)
                .shared_receives(world.random.bool())
                .tuning(|tuning| {
                    tuning.window_bytes(window).max_outstanding(cap).idle_after(100 * MILLISECOND)
                })
                .tuning(|tuning| {
                    tuning.peer_timeout(length.patience).resume_timeout(length.patience)
                });
            let config = if carries_streams { config.carrying_streams() } else { config };
            world.start(adapters, &config);
        }
        world.set_longest(longest);
        let count = length.processes;
        let connect = |index| world.connect(index % count, (index + 1 + index / count) % count);
        let channels = (0..length.channels).map(connect).collect();
        // A stream's window does not count headers and padding, which are up to fifteen bytes for each that it does.
        let window = if carries_streams { 16 * window } else { window };
        let bound = (window + longest + 32) as u64;
        Self { world, length, channels, best, bound, budget, hung: false }
    }

    fn places(&self) -> impl Iterator<Item = Place> + use<> {
        self.channels.clone().into_iter().flatten()
    }

    fn disturb(&mut self) {
        let World { programs, simulation, random, .. } = &mut self.world;
        let (program, channel) =
            self.channels[random.usize(..self.channels.len())][random.usize(..2)];
        let program = &mut programs[program];
        // A fault strikes all of a host's adapters, or one.
        let adapter = random.usize(..4);
        let inject = |fault| match adapter {
            3 => program.process.inject(fault),
            adapter => program.process.inject_on(adapter, fault),
        };
        match random.u8(..32) {
            0 | 17 => inject(Fault::LinkDown),
            1..4 => program.process.inject(Fault::LinkUp),
            4 => inject(random.choice([Fault::FailMidWrite, Fault::ReadEndsEarly]).unwrap()),
            5 | 18 => inject(Fault::FailAfterDelivery),
            6 => inject(Fault::FullAfter(random.usize(..3))),
            7 | 19 => {
                let faults = [Fault::QueuePairsFatal, Fault::DeviceFatal, Fault::Hang];
                let fault = random.choice(faults).unwrap();
                self.hung |= fault == Fault::Hang;
                inject(fault);
            }
            8 | 9 => simulation.cut_socket(),
            10 => program.process.isolate(random.u8(..3) == 0),
            11 | 12 => _ = program.call().hold_on_tcp(channel, random.u8(..3) == 0),
            13 | 14 => program.pause(channel, random.bool()),
            15 => program.stalled = random.u8(..3) == 0,
            16 => {
                let mut switch = Switch::default();
                (switch.loss, switch.delay) =
                    (random.f64() / 10.0, Duration::from_micros(random.u64(..200)));
                simulation.network().set_switch(switch);
            }
            _ => program.send(channel, random.u64(..self.length.most_in_a_burst)),
        }
    }

    fn check_memory(&self) {
        for status in self.places().map(|place| self.world.status(place)) {
            assert!(status.error.is_none(), "a channel died:\n{}", self.world.describe());
            assert!(
                status.unacknowledged_bytes.max(status.unread_bytes) <= self.bound,
                "{status:?}"
            );
        }
        for usage in self.world.programs.iter().map(|program| program.context.usage()) {
            assert!(usage.locked_bytes <= self.budget, "{usage:?}");
            assert!(usage.cache_bytes as u64 <= 64 * self.bound + (16 << 20), "{usage:?}");
        }
    }

    fn suffer(&mut self) {
        let phase = self.world.random.u32(..30);
        for round in 0..self.length.disturbances {
            self.disturb();
            // Now and then, long enough for retries and timers.
            if round % 30 == phase {
                let time = self.world.random.u32(..1200) * MILLISECOND;
                self.world.stride = 50 * MILLISECOND;
                self.world.run_for(time);
            }
            // All of this must take less than the peers' patience.
            self.world.stride = MILLISECOND;
            (0..self.world.random.u8(..24)).for_each(|_| self.world.step());
            self.check_memory();
        }
    }

    /// It grows with each fault that strikes.
    fn upsets(&self) -> u64 {
        let statuses = self.places().map(|place| self.world.status(place));
        statuses.map(|status| status.moves + status.resent_bytes).sum()
    }

    /// Sends with too little time for timers to rescue more than a few stalls. Only an arranged fault that has been
    /// waiting for such a message excuses a delay.
    fn is_prompt(&mut self) -> bool {
        let (before, deadline) = (self.upsets(), self.world.now() + 500 * MILLISECOND);
        let count = self.length.most_in_a_burst * 5 / 3;
        let done = |world: &World| self.channels.iter().all(|&ends| world.has_delivered(ends));
        self.world.stride = MILLISECOND / 10;
        self.places().for_each(|place| self.world.send(place, count));
        self.world.run_until(SECOND, |world| done(world) || world.now() >= deadline);
        self.world.stride = self.length.stride;
        self.check_memory();
        assert!(done(&self.world) || self.upsets() > before, "stalled:\n{}", self.world.describe());
        done(&self.world)
    }

    fn heal(&mut self) {
        for (program, channel) in self.places() {
            let program = &mut self.world.programs[program];
            program.process.inject(Fault::LinkUp);
            program.process.isolate(false);
            program.stalled = false;
            program.pause(channel, false);
            program.call().hold_on_tcp(channel, false).unwrap();
        }
        self.world.simulation.network().set_switch(Switch::default());
        self.world.stride = self.length.stride;
        // Arranged faults show only under traffic, so it takes a round with none.
        for _ in 0..20 {
            let (before, places, best) =
                (self.upsets(), Vec::from_iter(self.places()), Some(self.best));
            self.deliver(self.length.most_in_a_burst * 2 / 3, 60 * SECOND);
            // Traffic can go round a hung queue pair, which then lasts until its probe times out.
            if std::mem::take(&mut self.hung) {
                self.world.run_for(self.length.patience + 12 * SECOND);
            }
            self.world.run_until(60 * SECOND, |world| {
                places.iter().all(|&place| world.status(place).transport == best)
            });
            self.world.run_for(SECOND);
            if self.upsets() == before && self.is_prompt() {
                return;
            }
        }
        panic!("the channels never settled:\n{}", self.world.describe());
    }

    #[track_caller]
    fn deliver(&mut self, count: u64, limit: Duration) {
        self.places().for_each(|place| self.world.send(place, count));
        self.world
            .run_until(limit, |world| self.channels.iter().all(|&ends| world.has_delivered(ends)));
        self.check_memory();
    }

    fn close(mut self) {
        for [near, _] in &self.channels {
            self.world.programs[near.0].call().finish(near.1).unwrap();
        }
        self.world.run_until(60 * SECOND, |world| {
            self.channels.iter().all(|ends| world.end(ends[1]).finished)
        });
        let mut open = Vec::from_iter(self.places());
        open.retain(|&(program, channel)| {
            let closed = self.world.programs[program].call().try_close(channel);
            closed.is_err_and(|close| {
                assert!(matches!(close.error, Error::WouldBlock), "{close:?}");
                true
            })
        });
        self.world.run_until(20 * SECOND, |world| open.iter().all(|&end| world.end(end).closed));
        for (program, channel) in open {
            self.world.programs[program].call().try_close(channel).unwrap();
        }
        self.world.run_until(30 * SECOND, |world| {
            world.programs.iter().map(|program| program.context.usage()).all(|usage| {
                let Usage { channels, queue_pairs, cache_bytes, locked_bytes, outstanding, .. } =
                    usage;
                [channels, queue_pairs, cache_bytes, locked_bytes, outstanding] == [0; 5]
            })
        });
        self.world.run_until(SECOND, |world| {
            let network = world.simulation.network();
            (network.census().queue_pairs, network.locked_memory()) == (0, 0)
        });
        self.world.assert_lawful();
    }
}

/// Returns a summary of how the run went.
fn run(seed: u64, length: Length) -> String {
    let mut run = Run::new(seed, length);
    run.suffer();
    run.heal();
    let summary = format!("{:?} {}", run.world.now(), run.world.describe());
    run.close();
    summary
}

fn seeds(count: u64) -> Range<u64> {
    let Ok(text) = std::env::var("SLIPRING_SEEDS") else { return 0..count };
    let (first, end) = text.split_once("..").expect("SLIPRING_SEEDS is like 100..200");
    first.parse().unwrap()..end.parse().unwrap()
}

fn run_all(mut seeds: Range<u64>, length: Length, flag: &str) {
    let fails = |&seed: &u64| std::panic::catch_unwind(|| run(seed, length)).is_err();
    if let Some(seed) = seeds.find(fails) {
        panic!("seed {seed} failed; repeat it with `cargo xtask simulate{flag} --seed {seed}`");
    }
}

#[test]
fn every_message_arrives_once_and_in_order_on_long_schedules() {
    run_all(seeds(16), LONG, "");
}

#[test]
fn every_message_arrives_once_and_in_order_on_short_schedules() {
    run_all(seeds(500), SHORT, " --short");
}

#[test]
fn required_transport_outlasts_four_failed_queue_pairs_in_a_row() {
    run(1_896_026, SHORT);
}

#[test]
fn same_seed_gives_the_same_run() {
    assert_eq!(run(5, LONG), run(5, LONG));
}
