//! The work requests that a stream's chunks cost on an adapter.

mod common;

use common::{MILLISECOND, Place, SECOND, World};
use slipring_channel::{Config, Lane};

const CHUNK_BYTES: usize = 64 << 10;

/// A channel that is ready, and whose receiver reads only when the test does.
fn pair(config: &Config) -> (World, [Place; 2]) {
    let (mut world, ends @ [_, far]) = World::pair(config);
    world.programs[far.0].pause(far.1, true);
    world.stride = MILLISECOND / 100;
    world.run_for(MILLISECOND);
    (world, ends)
}

/// The work requests that each end has posted.
fn requests(world: &World, ends: [Place; 2]) -> [u64; 2] {
    ends.map(|end| world.programs[end.0].context.usage().work_requests)
}

fn try_send(world: &mut World, (program, channel): Place, number: u8) -> bool {
    world.programs[program].call().try_send(channel, &[number; CHUNK_BYTES]).is_ok()
}

fn try_read(world: &mut World, (program, channel): Place, number: u8) -> bool {
    let Ok(message) = world.programs[program].call().try_recv(channel) else { return false };
    assert!(message.unwrap().to_vec() == [number; CHUNK_BYTES], "chunk {number} is wrong");
    true
}

/// Sends one chunk and reads it. Returns the work requests that it cost each end.
fn cost_of_a_chunk(world: &mut World, ends @ [near, far]: [Place; 2]) -> [u64; 2] {
    let before = requests(world, ends);
    assert!(try_send(world, near, 1));
    world.run_for(MILLISECOND);
    assert!(try_read(world, far, 1));
    world.run_for(MILLISECOND);
    let after = requests(world, ends);
    [after[0] - before[0], after[1] - before[1]]
}

#[test]
fn chunk_of_a_stream_is_one_write_and_its_tail() {
    let (mut world, ends @ [near, _]) = pair(&Config::default().carrying_streams());
    // The receiver's two are acknowledgements: that it has landed, and that it has been read.
    assert_eq!(cost_of_a_chunk(&mut world, ends), [3, 3], "the first also asks for the ring");
    assert_eq!(world.status(near).lane, Some(Lane::Ring));
    for _ in 0..20 {
        assert_eq!(cost_of_a_chunk(&mut world, ends), [2, 2]);
    }
    world.assert_lawful();
}

#[test]
fn lone_message_of_that_length_is_one_read() {
    let (mut world, ends) = pair(&Config::default());
    assert_eq!(cost_of_a_chunk(&mut world, ends), [1, 3]);
}

#[test]
fn stream_fills_the_window_of_a_reader_that_has_stopped() {
    let config = Config::default().carrying_streams().tuning(|tuning| tuning.window_bytes(2 << 20));
    let (mut world, [near, far]) = pair(&config);
    world.stride = MILLISECOND;
    let mut sent = 0;
    for _ in 0..200 {
        while try_send(&mut world, near, sent) {
            sent += 1;
        }
        world.run_for(MILLISECOND);
    }
    assert_eq!((sent, world.status(far).unread_bytes), (32, 32 * (CHUNK_BYTES as u64 + 8)));
    (0..sent).for_each(|number| assert!(try_read(&mut world, far, number)));
    world.run_for(SECOND);
    assert!(try_send(&mut world, near, 0));
    world.assert_lawful();
}

#[test]
fn stream_that_is_refused_a_ring_is_fetched() {
    let (mut world, ends @ [near, _]) =
        pair(&Config::default().carrying_streams().memory_budget(512 << 10));
    cost_of_a_chunk(&mut world, ends);
    assert_eq!(world.status(near).lane, Some(Lane::SendReceive));
    world.assert_lawful();
}
