//! Channels that tasks share with their context, with every step of the tasks, the driver and the peer taken in a random order.
//!
//! A task runs only when it has been woken, the driver only when it has been asked to or its descriptor has had an edge, and no
//! timer expires. So a lost wake-up is a stall.

mod common;

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use common::{World, message};
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use slipring_channel::runtime::{ChannelGuard, Readiness, SharedChannel, SocketLoad, Waiter};
use slipring_channel::sim::Profile;
use slipring_channel::{Channel, Config, Context, Error, Result, Transport};

const LONGEST: usize = 40_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Driver {
    Polling,
    StandingBy,
    Asleep,
}

/// Whether a task may run.
#[derive(Debug)]
struct Runnable(AtomicBool);

impl Wake for Runnable {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// A runtime's watch on a socket that is with its reader.
#[derive(Debug)]
struct Watch {
    socket: Arc<OwnedFd>,
    waker: Mutex<Option<Waker>>,
}

impl Watch {
    /// Wakes the reader if there is input. Returns whether it has.
    fn poll(&self) -> bool {
        let has_input = rustix::event::poll(
            &mut [PollFd::new(&self.socket, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1);
        self.waker.lock().unwrap().take_if(|_| has_input).map(Waker::wake).is_some()
    }
}

impl Readiness for Watch {
    fn wake_for_input(&self, waker: &Waker) {
        *self.waker.lock().unwrap() = Some(waker.clone());
    }

    fn try_read(&self, read: &mut dyn FnMut() -> bool) {
        read();
    }
}

/// One end as an async runtime has it, and a peer that uses its context directly.
struct Rig {
    world: World,
    context: Context,
    id: Channel,
    channel: SharedChannel,
    peer: (usize, Channel),
    driver: Driver,
    /// The runtime's own epoll set, which watches the context's descriptor by edges.
    reactor: OwnedFd,
    tasks: [Arc<Runnable>; 2],
    /// Present once the reader has taken the socket.
    watch: Option<Arc<Watch>>,
    written: u64,
    read: u64,
    /// How often a task has needed the context's lock.
    follow_ups: usize,
}

impl Rig {
    fn new(seed: u64, transport: Transport) -> Self {
        let config =
            Config::default().carrying_streams().options(|options| options.transport(transport));
        let mut world = World::new(seed);
        let [ours, theirs] = [(); 2].map(|()| world.start(Some(Profile::roce()), &config));
        let [(_, id), peer] = world.connect(ours, theirs);
        world.programs[theirs].longest = LONGEST;
        let spare = world.programs[ours].process.context(&config).unwrap();
        let mut context = std::mem::replace(&mut world.programs[ours].context, spare);
        let (channel, reactor) =
            (context.share(id).unwrap(), epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
        epoll::add(
            &reactor,
            &context,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN | epoll::EventFlags::ET,
        )
        .unwrap();
        let tasks = [(); 2].map(|()| Arc::new(Runnable(AtomicBool::new(true))));
        Self {
            world,
            context,
            id,
            channel,
            peer,
            driver: Driver::Polling,
            reactor,
            tasks,
            watch: None,
            written: 0,
            read: 0,
            follow_ups: 0,
        }
    }

    fn wake_tasks(&mut self) {
        let mut wakers = Vec::new();
        self.context.take_woken(&mut wakers);
        wakers.into_iter().for_each(Waker::wake);
        while self.context.next_event().is_some() {}
    }

    /// Lets a task try once, if it is runnable. If it cannot go on it waits, or with `spins` watches its ring and stays runnable.
    fn run_task(
        &mut self,
        waiter: Waiter,
        spins: bool,
        attempt: impl FnOnce(&mut ChannelGuard<'_>) -> Result<()>,
    ) -> bool {
        let task = self.tasks[usize::from(waiter == Waiter::Writer)].clone();
        if !task.0.load(Relaxed) {
            return false;
        }
        let mut channel = self.channel.lock().unwrap();
        channel.stop_waiting(waiter);
        match attempt(&mut channel) {
            Err(Error::WouldBlock) if spins => drop(channel.watch_ring()),
            Err(Error::WouldBlock) => {
                task.0.store(false, Relaxed);
                if waiter == Waiter::Reader && channel.socket_load() != SocketLoad::Light {
                    channel.take_socket(|socket| {
                        Some(
                            self.watch
                                .insert(Arc::new(Watch { socket, waker: Mutex::default() }))
                                .clone(),
                        )
                    });
                }
                let waker = Waker::from(task);
                channel.wait(waiter, &waker);
                if let Some(socket) =
                    channel.socket_readiness().filter(|_| waiter == Waiter::Reader)
                {
                    socket.wake_for_input(&waker);
                }
            }
            result => result.unwrap(),
        }
        if channel.unlock() {
            self.follow_ups += 1;
            self.context.follow_up(self.id).unwrap();
            self.wake_tasks();
            if self.driver == Driver::Asleep || self.context.needs_polling() {
                self.driver = Driver::Polling;
            }
        }
        true
    }

    fn write(&mut self, spins: bool) -> bool {
        let (bytes, mut has_written) = (message(self.written, LONGEST), false);
        let has_run = self.run_task(Waiter::Writer, spins, |channel| {
            channel.send(&bytes).map(|()| has_written = true)
        });
        self.written += u64::from(has_written);
        has_run
    }

    fn read(&mut self, spins: bool) -> bool {
        let mut received = None;
        let has_run = self.run_task(Waiter::Reader, spins, |channel| {
            channel.recv().map(|bytes| received = bytes)
        });
        if let Some(bytes) = received {
            assert!(bytes == message(self.read, LONGEST), "message {} is wrong", self.read);
            self.read += 1;
        }
        has_run
    }

    /// Takes a step of the driver, if it has a reason to run. It then tries to go on as `wanted`.
    fn drive(&mut self, wanted: Driver) -> bool {
        let mut space = [MaybeUninit::uninit()];
        let has_edge = !epoll::wait(&self.reactor, &mut space, Some(&Timespec::default()))
            .unwrap()
            .0
            .is_empty();
        if self.driver != Driver::Polling && !has_edge {
            return false;
        }
        if has_edge {
            self.context.expect_input();
        }
        self.context.start_polling();
        self.context.drive().unwrap();
        self.wake_tasks();
        let may_wait = match wanted {
            Driver::Polling => false,
            Driver::StandingBy => self.context.stand_by().unwrap(),
            Driver::Asleep => self.context.prepare_to_sleep().unwrap(),
        };
        self.wake_tasks();
        self.driver = if may_wait { wanted } else { Driver::Polling };
        true
    }

    /// Lets the peer, the network and the runtime do something. Returns whether they could.
    fn run_others(&mut self) -> bool {
        self.world.simulation.step()
            | self.world.programs[self.peer.0].step()
            | self.watch.as_ref().is_some_and(|watch| watch.poll())
    }

    fn peers_end(&self) -> &common::End {
        &self.world.programs[self.peer.0].ends[&self.peer.1]
    }
}

fn no_wake_up_is_lost(transport: Transport) {
    for seed in 0..150 {
        let (mut rig, mut random) = (Rig::new(seed, transport), fastrand::Rng::with_seed(seed));
        let mut quota = 0;
        for _ in 0..random.usize(..300) {
            match random.u8(..10) {
                0 => quota += random.u64(..8),
                1 | 2 if rig.written < quota => _ = rig.write(random.bool()),
                3 | 4 => _ = rig.read(random.bool()),
                5 | 6 => {
                    _ = rig.drive(
                        random
                            .choice([Driver::Polling, Driver::StandingBy, Driver::Asleep])
                            .unwrap(),
                    )
                }
                7 => rig.world.programs[rig.peer.0].send(rig.peer.1, random.u64(..8)),
                _ => _ = rig.run_others(),
            }
        }
        // Late acknowledgements on verbs are the keeper's to send, so a driver that has none must not rest there.
        let rest = if transport != Transport::Sim && seed % 2 == 0 {
            Driver::StandingBy
        } else {
            Driver::Asleep
        };
        if rig.driver == Driver::StandingBy && rest == Driver::Asleep {
            rig.driver = Driver::Polling;
        }
        // An adapter's packets take time, but all steps together are shorter than any of the channel's timers.
        for _ in 0..if transport == Transport::Sim { 400 } else { 1 } {
            while (rig.written < quota && rig.write(false))
                | rig.read(false)
                | rig.drive(rest)
                | rig.run_others()
            {}
            rig.world.simulation.advance(Duration::from_micros(10));
        }
        let peer = rig.peers_end();
        assert_eq!(
            [rig.written, peer.received, rig.read],
            [quota, quota, peer.quota],
            "seed {seed} stalls"
        );
    }
}

#[test]
fn no_wake_up_is_lost_on_shm() {
    no_wake_up_is_lost(Transport::Shm);
}

#[test]
fn no_wake_up_is_lost_on_tcp() {
    no_wake_up_is_lost(Transport::Tcp);
}

#[test]
fn no_wake_up_is_lost_on_an_adapter() {
    no_wake_up_is_lost(Transport::Sim);
}

#[test]
fn shutdown_on_shm_does_not_wait_for_a_paused_peer() {
    let mut rig = Rig::new(1, Transport::Shm);
    rig.write(false);
    let mut has_finished = false;
    while !has_finished {
        let finish =
            |channel: &mut ChannelGuard<'_>| channel.check_finished().map(|()| has_finished = true);
        assert!(
            rig.run_task(Waiter::Writer, false, finish) | rig.drive(Driver::Asleep),
            "it stalls"
        );
    }
}

#[test]
fn reads_and_writes_on_shm_and_tcp_take_no_lock_but_their_channels() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let mut rig = Rig::new(1, transport);
        // Streams of ours ask for no prompt acknowledgements, which only a context can time.
        let exchange = |rig: &mut Rig| {
            let (bytes, program) = ([7; 100], &mut rig.world.programs[rig.peer.0]);
            program.ends.get_mut(&rig.peer.1).unwrap().paused = true;
            program.call().try_send(rig.peer.1, &bytes).unwrap();
            assert!(rig.run_task(Waiter::Writer, false, |channel| {
                channel.write(&[IoSlice::new(&bytes)]).map(drop)
            }));
            let mut received = Vec::new();
            while rig
                .run_task(Waiter::Reader, false, |channel| channel.read(&mut received).map(drop))
                | rig.drive(Driver::Asleep)
                | rig.run_others()
            {}
            assert_eq!(received, bytes);
            assert!(rig.world.programs[rig.peer.0].call().try_recv(rig.peer.1).is_ok());
        };
        // The first ones start the timer of the channel's review.
        (0..10).for_each(|_| exchange(&mut rig));
        let before = rig.follow_ups;
        (0..1000).for_each(|_| exchange(&mut rig));
        assert_eq!(rig.follow_ups, before, "{transport}");
        assert_eq!(rig.channel.lock().unwrap().reader_has_socket(), transport == Transport::Tcp);
        // On shared memory no byte has passed through memory of ours, so each was copied once on either side.
        assert_eq!(rig.context.usage().cache_bytes == 0, transport == Transport::Shm);
    }
}
