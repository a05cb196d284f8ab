//! Rings, windows and the number of rails follow what the wire holds and what the channel carries.

mod common;

use std::time::Duration;

use common::{MILLISECOND, Place, SECOND, World, rail};
use slipring_channel::Config;
use slipring_channel::sim::{Fault, Profile, Switch};

const CHUNK_BYTES: usize = 64 << 10;
const MIB: usize = 1 << 20;

/// An adapter of 400 Gb/s on `subnet`, with this round trip in microseconds.
fn fast(subnet: u8, round_trip: u64) -> Profile {
    let (mut profile, mut switch) = (rail(subnet), Switch::default());
    (switch.bytes_per_second, switch.queue_bytes) = (50e9, usize::MAX);
    switch.delay = Duration::from_nanos(500 * round_trip);
    profile.switch = Some(switch);
    profile
}

/// One direction of a stream, whose chunks are numbered.
struct Stream {
    world: World,
    ends: [Place; 2],
    sent: usize,
    read: usize,
}

impl Stream {
    fn new(adapters: &[Profile], config: Config) -> Self {
        let (mut world, config) = (World::new(1), config.carrying_streams());
        let [client, server] = [(); 2].map(|()| world.start(adapters.to_vec(), &config));
        world.stride = MILLISECOND / 1000;
        let ends = world.connect(client, server);
        world.programs[server].pause(ends[1].1, true);
        Self { world, ends, sent: 0, read: 0 }
    }

    fn send(&mut self, total_bytes: usize) {
        let (program, channel) = self.ends[0];
        let context = self.world.programs[program].call();
        while self.sent * CHUNK_BYTES < total_bytes
            && context.try_send(channel, &[self.sent as u8; CHUNK_BYTES]).is_ok()
        {
            self.sent += 1;
        }
    }

    /// Sends and reads until `total_bytes` have been read. Returns the most that was ever between the two.
    fn carry(&mut self, total_bytes: usize) -> usize {
        let (deadline, (program, channel), mut most) =
            (self.world.now() + 20 * SECOND, self.ends[1], 0);
        let mut read_at = self.world.now();
        while self.read * CHUNK_BYTES < total_bytes {
            assert!(self.world.now() < deadline, "stalled:\n{}", self.world.describe());
            self.send(usize::MAX);
            most = most.max((self.sent - self.read) * CHUNK_BYTES);
            self.world.step();
            self.world.simulation.network().settle();
            if self.world.now() > read_at + MILLISECOND {
                // Nothing comes, so time may pass in longer steps.
                self.world.simulation.advance(MILLISECOND / 20);
            }
            while let Ok(chunk) = self.world.programs[program].call().try_recv(channel) {
                assert!(
                    chunk.unwrap().to_vec() == [self.read as u8; CHUNK_BYTES],
                    "chunk {} is wrong",
                    self.read
                );
                self.read += 1;
                read_at = self.world.now();
            }
        }
        self.world.assert_lawful();
        most
    }

    fn receivers_locked_bytes(&self) -> usize {
        self.world.programs[self.ends[1].0].context.usage().locked_bytes
    }

    fn working_ports(&self) -> Vec<String> {
        let paths = self.world.status(self.ends[0]).paths.into_iter();
        paths.filter(|path| path.trouble.is_none()).map(|path| path.port).collect()
    }
}

#[test]
fn ring_and_window_grow_only_on_a_long_rail_and_a_window_that_was_set_holds() {
    let set = Config::default().tuning(|tuning| tuning.window_bytes(4 * MIB));
    for (round_trip, config, has_grown, is_wide) in [
        (2, Config::default(), false, false),
        (100, Config::default(), true, true),
        (100, set, true, false),
    ] {
        let mut stream = Stream::new(&[fast(0, round_trip)], config);
        let most = stream.carry(48 * MIB);
        assert_eq!(stream.receivers_locked_bytes() > 8 * MIB, has_grown, "{round_trip} µs");
        assert_eq!(most > 5 * MIB, is_wide, "{round_trip} µs, {most} bytes");
    }
}

#[test]
fn grown_ring_goes_back_when_the_stream_is_idle() {
    let mut stream = Stream::new(&[fast(0, 100)], Config::default());
    stream.carry(16 * MIB);
    let total = stream.sent * CHUNK_BYTES;
    stream.world.stride = SECOND;
    let (program, channel) = stream.ends[1];
    while stream.read * CHUNK_BYTES < total {
        stream.world.step();
        stream.read += usize::from(stream.world.programs[program].call().try_recv(channel).is_ok());
    }
    stream.world.run_for(10 * SECOND);
    assert!(stream.receivers_locked_bytes() < MIB / 2, "{}", stream.receivers_locked_bytes());
}

#[test]
fn stripes_that_wait_for_a_long_rails_ring_do_not_keep_out_those_of_a_rail_that_has_failed() {
    for failing in 0..2 {
        let mut stream = Stream::new(&[fast(0, 60), fast(1, 100)], Config::default());
        stream.carry(12 * MIB);
        assert_eq!(stream.working_ports().len(), 2);
        stream.world.programs[0].process.inject_on(failing, Fault::LinkDown);
        let took = stream.world.now();
        stream.carry(stream.sent * CHUNK_BYTES + MIB);
        assert!(stream.world.now() - took < SECOND, "it waited for the adapter to give up");
    }
}

#[test]
fn light_stream_keeps_to_two_rails_and_a_heavy_one_takes_all_eight_the_nearest_first() {
    let adapters = [0, 1, 2, 3, 4, 5, 6, 7].map(|subnet| {
        let mut profile = fast(subnet, 2);
        profile.capabilities.numa_node = Some(u32::from(subnet < 4));
        profile
    });
    let mut stream = Stream::new(&adapters, Config::default());
    stream.carry(16 * MIB);
    assert_eq!(stream.working_ports(), ["sim4:1", "sim5:1"]);
    stream.carry(128 * MIB);
    assert_eq!(stream.working_ports(), [4, 5, 6, 7, 0, 1, 2, 3].map(|port| format!("sim{port}:1")));
}
