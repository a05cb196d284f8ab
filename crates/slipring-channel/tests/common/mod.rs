//! Simulated programs that send and check numbered messages.
//!
//! A program acts only on events, and sleeps whenever its context lets it. So a lost wake-up or a
//! missing event is a stall.
#![allow(dead_code, reason = "each test file uses a part")]

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use slipring_channel::sim::{Process, Profile, Simulation};
use slipring_channel::{Channel, Config, Context, Error, Event, Status, Transport};

pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// Message `number` of a stream. Most are short, and some are `longest`.
pub(crate) fn message(number: u64, longest: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    let len = match random.u8(..32) {
        0 => longest,
        1 => 0,
        2 | 3 => random.usize(..=longest),
        4..8 => random.usize(..=longest.min(6000)),
        _ => random.usize(..=longest.min(200)),
    };
    let mut bytes = vec![0; len];
    random.fill(&mut bytes);
    bytes
}

/// A RoCE adapter on `subnet`.
pub(crate) fn rail(subnet: u8) -> Profile {
    let mut profile = Profile::roce();
    profile.subnet = subnet;
    profile
}

/// One end of a channel.
#[derive(Debug, Default)]
pub(crate) struct End {
    /// It sends until it has sent this many.
    pub(crate) quota: u64,
    pub(crate) sent: u64,
    pub(crate) received: u64,
    pub(crate) received_bytes: u64,
    pub(crate) paused: bool,
    pub(crate) connected: bool,
    /// It has read the end of the stream.
    pub(crate) finished: bool,
    pub(crate) closed: bool,
    pub(crate) moves: Vec<Option<Transport>>,
}

#[derive(Debug)]
pub(crate) struct Program {
    pub(crate) process: Process,
    pub(crate) context: Context,
    pub(crate) ends: BTreeMap<Channel, End>,
    pub(crate) longest: usize,
    /// It does not poll.
    pub(crate) stalled: bool,
    asleep: bool,
}

impl Program {
    /// The context, for a call that undoes its arming.
    pub(crate) fn call(&mut self) -> &mut Context {
        self.asleep = false;
        &mut self.context
    }

    /// Falls asleep if the context allows.
    pub(crate) fn arm(&mut self) {
        self.asleep = self.context.arm().unwrap();
    }

    pub(crate) fn send(&mut self, channel: Channel, more: u64) {
        self.asleep = false;
        let (end, context) = (self.ends.get_mut(&channel).unwrap(), &mut self.context);
        end.quota += more;
        while end.sent < end.quota {
            let bytes = message(end.sent, self.longest);
            let sent = if end.sent % 7 == 6 {
                let mut buffer = context.allocate(bytes.len()).unwrap();
                buffer.copy_from_slice(&bytes);
                context.try_send_buffer(channel, buffer).map_err(Error::from)
            } else {
                context.try_send(channel, &bytes)
            };
            match sent {
                Ok(()) => end.sent += 1,
                Err(_) => return,
            }
        }
    }

    pub(crate) fn pause(&mut self, channel: Channel, paused: bool) {
        self.ends.get_mut(&channel).unwrap().paused = paused;
        self.read(channel);
    }

    fn read(&mut self, channel: Channel) {
        self.asleep = false;
        let end = self.ends.get_mut(&channel).unwrap();
        while !end.paused
            && let Ok(next) = self.context.try_recv(channel)
        {
            let Some(bytes) = next.map(|message| message.to_vec()) else {
                return end.finished = true;
            };
            assert!(
                bytes == message(end.received, self.longest),
                "message {} is wrong",
                end.received
            );
            end.received += 1;
            end.received_bytes += bytes.len() as u64;
        }
    }

    /// Handles one event, or falls asleep. Returns `false` if it sleeps on.
    pub(crate) fn step(&mut self) -> bool {
        let fds = &mut [PollFd::new(&self.context, PollFlags::IN)];
        if self.stalled
            || self.asleep && rustix::event::poll(fds, Some(&Timespec::default())) == Ok(0)
        {
            return false;
        }
        let Some(event) = self.call().poll().unwrap() else {
            self.arm();
            return true;
        };
        let (channel, end) = (event.channel(), self.ends.entry(event.channel()).or_default());
        match event {
            Event::Accepted(_) | Event::Connected(_) => end.connected = true,
            Event::Moved(_) => end.moves.push(self.context.status(channel).unwrap().transport),
            Event::Closed(_) => end.closed = true,
            _ => {}
        }
        match event {
            Event::Readable(_) => self.read(channel),
            Event::Writable(_) | Event::Connected(_) => self.send(channel, 0),
            _ => {}
        }
        true
    }
}

/// A channel's end, by its program's index.
pub(crate) type Place = (usize, Channel);

#[derive(Debug)]
pub(crate) struct World {
    pub(crate) programs: Vec<Program>,
    pub(crate) simulation: Simulation,
    pub(crate) random: fastrand::Rng,
    /// The most time that passes at once, when nothing can happen.
    pub(crate) stride: Duration,
    idle_steps: u32,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let (simulation, random) = (Simulation::new(seed), fastrand::Rng::with_seed(seed));
        Self { programs: Vec::new(), simulation, random, stride: 50 * MILLISECOND, idle_steps: 0 }
    }

    /// Two programs on RoCE adapters, and a channel from the first to the second.
    pub(crate) fn pair(config: &Config) -> (Self, [Place; 2]) {
        let mut world = Self::new(1);
        let [client, server] = [(); 2].map(|()| world.start(Some(Profile::roce()), config));
        let ends = world.connect(client, server);
        (world, ends)
    }

    pub(crate) fn address(program: usize) -> SocketAddr {
        ([10, 0, 0, 1], 7000 + program as u16).into()
    }

    /// Starts a program that listens at its [address](Self::address).
    pub(crate) fn start(
        &mut self,
        adapters: impl IntoIterator<Item = Profile>,
        config: &Config,
    ) -> usize {
        let process = self.simulation.process(adapters);
        let mut context = process.context(config).unwrap();
        context.listen(Self::address(self.programs.len())).unwrap();
        self.programs.push(Program {
            process,
            context,
            ends: BTreeMap::new(),
            longest: 1000,
            stalled: false,
            asleep: false,
        });
        self.programs.len() - 1
    }

    pub(crate) fn dial(&mut self, client: usize, address: SocketAddr) -> Place {
        let channel = self.programs[client].call().connect(address).unwrap();
        self.programs[client].ends.insert(channel, End::default());
        (client, channel)
    }

    pub(crate) fn connect(&mut self, client: usize, server: usize) -> [Place; 2] {
        self.connect_at(client, Self::address(server))
    }

    pub(crate) fn connect_at(&mut self, client: usize, address: SocketAddr) -> [Place; 2] {
        let (near, known) = (self.dial(client, address), self.places());
        let accepted =
            |world: &Self| world.places().into_iter().find(|place| !known.contains(place));
        self.run_until(20 * SECOND, |world| world.end(near).connected && accepted(world).is_some());
        [near, accepted(self).unwrap()]
    }

    pub(crate) fn places(&self) -> Vec<Place> {
        let programs = self.programs.iter().enumerate();
        programs
            .flat_map(|(index, program)| program.ends.keys().map(move |&channel| (index, channel)))
            .collect()
    }

    pub(crate) fn end(&self, (program, channel): Place) -> &End {
        &self.programs[program].ends[&channel]
    }

    pub(crate) fn status(&self, (program, channel): Place) -> Status {
        self.programs[program].context.status(channel).unwrap()
    }

    pub(crate) fn send(&mut self, (program, channel): Place, more: u64) {
        self.programs[program].send(channel, more);
    }

    pub(crate) fn set_longest(&mut self, longest: usize) {
        self.programs.iter_mut().for_each(|program| program.longest = longest);
    }

    /// Whether each end has read all that the other was told to send.
    pub(crate) fn has_delivered(&self, [a, b]: [Place; 2]) -> bool {
        self.end(a).quota == self.end(b).received && self.end(b).quota == self.end(a).received
    }

    /// Sends `count` more messages each way, and waits for them.
    pub(crate) fn exchange(&mut self, ends: [Place; 2], count: u64) {
        ends.into_iter().for_each(|end| self.send(end, count));
        self.run_until(20 * SECOND, |world| world.has_delivered(ends));
    }

    pub(crate) fn now(&self) -> Duration {
        self.simulation.network().now()
    }

    pub(crate) fn step(&mut self) {
        let mut moved = self.simulation.step();
        for program in &mut self.programs {
            // Some programs are slow, but time passes only when all have had their turn.
            moved |= if self.idle_steps > 0 || self.random.u8(..4) > 0 {
                program.step()
            } else {
                !program.asleep && !program.stalled
            };
        }
        self.idle_steps = if moved { 0 } else { self.idle_steps + 1 };
        let growth = if self.stride >= SECOND { 6 } else { 2 };
        let pause = Duration::from_nanos(250 << (growth * self.idle_steps.min(10)).min(22));
        self.simulation.advance(pause.min(self.stride));
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        let end = self.now() + time;
        while self.now() < end {
            self.step();
        }
    }

    /// Returns how long it took.
    #[track_caller]
    pub(crate) fn run_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> Duration {
        let start = self.now();
        while !done(self) {
            assert!(self.now() < start + limit, "stalled for {limit:?}:\n{}", self.describe());
            self.step();
        }
        self.now() - start
    }

    pub(crate) fn describe(&self) -> String {
        let line = |place: Place| {
            format!(
                "{place:?} {:?}\n    {:?}\n",
                self.end(place),
                self.programs[place.0].context.status(place.1)
            )
        };
        self.places().into_iter().take(20).map(line).collect()
    }

    #[track_caller]
    pub(crate) fn assert_lawful(&self) {
        assert_eq!(self.simulation.network().violations(), [""; 0]);
        assert_eq!(self.simulation.network().census().not_ready, 0, "a SEND found no receive");
        assert_eq!(
            self.simulation.blocked_time(),
            Duration::ZERO,
            "a polling thread made a slow call"
        );
    }
}
