//! Channels under a policy, in the simulator.

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use common::{MILLISECOND, Place, SECOND, World, rail};
use slipring_channel::policy::{Account, Batch, Rule, Verdict};
use slipring_channel::{Config, Options, Transport};

/// The transport, and how many rails.
const BEDS: [(Transport, u8); 4] =
    [(Transport::Shm, 1), (Transport::Tcp, 1), (Transport::Sim, 1), (Transport::Sim, 2)];

/// Channels from a program with a policy to one with none.
fn connect(
    (transport, rails): (Transport, u8),
    count: usize,
    police: impl FnOnce(Options) -> Options,
) -> (World, Vec<[Place; 2]>) {
    let (mut world, config) =
        (World::new(1), Config::default().options(|options| options.transport(transport)));
    let client = world.start((0..rails).map(rail), &config.clone().options(police));
    let server = world.start((0..rails).map(rail), &config);
    world.stride = MILLISECOND;
    let channels = (0..count).map(|_| world.connect(client, server)).collect();
    (world, channels)
}

#[test]
fn a_limit_holds_and_a_processs_channels_all_move() {
    for bed in BEDS {
        let mut rule = Rule::default();
        rule.rate = Some("4MB/s".parse().unwrap());
        let account = Account::fixed(rule);
        let (mut world, channels) =
            connect(bed, 3, |options| options.policy(move |peer| account.gate(peer)));
        world.set_longest(100_000);
        channels.iter().for_each(|[near, _]| world.send(*near, 1 << 30));
        world.run_for(3 * SECOND);
        let received =
            Vec::from_iter(channels.iter().map(|[_, far]| world.end(*far).received_bytes));
        assert!(
            received.iter().sum::<u64>().abs_diff(12_000_000) < 400_000,
            "{bed:?}: {received:?}"
        );
        assert!(received.iter().all(|&bytes| bytes > 2_000_000), "{bed:?}: {received:?}");
        world.assert_lawful();
    }
}

#[test]
fn a_held_sender_still_acknowledges_and_stays_alive() {
    for bed in BEDS {
        let held = Arc::new(AtomicBool::new(true));
        let flag = held.clone();
        let policy = move |batch: Batch| {
            if flag.load(Relaxed) {
                Verdict::NotBefore(batch.now() + SECOND)
            } else {
                Verdict::Allow
            }
        };
        let (mut world, channels) =
            connect(bed, 1, |options| options.policy(move |_| policy.clone()));
        let [near, far] = channels[0];
        world.set_longest(400_000);
        world.stride = 50 * MILLISECOND;
        world.send(near, 50);
        world.send(far, 600);
        world.run_until(SECOND, |world| world.status(far).acknowledged == 600);
        world.run_for(30 * SECOND);
        assert_eq!((world.end(far).received, world.status(near).moves), (0, 0), "{bed:?}");
        held.store(false, Relaxed);
        world.run_until(2 * SECOND, |world| world.has_delivered([near, far]));
    }
}

#[test]
fn a_denial_ends_a_channel_at_both_ends_whether_it_sends_or_not() {
    for (bed, messages) in BEDS.into_iter().flat_map(|bed| [(bed, 0), (bed, 1)]) {
        let denied = Arc::new(AtomicBool::new(false));
        let flag = denied.clone();
        let policy =
            move |_: Batch| if flag.load(Relaxed) { Verdict::Deny } else { Verdict::Allow };
        let (mut world, channels) =
            connect(bed, 1, |options| options.policy(move |_| policy.clone()));
        let [near, far] = channels[0];
        world.exchange([near, far], 5);
        denied.store(true, Relaxed);
        world.send(near, messages);
        world.run_until(2 * SECOND, |world| world.end(near).closed && world.end(far).closed);
        assert_eq!(world.end(far).received, 5);
        let again = world.dial(near.0, World::address(far.0));
        world.run_until(SECOND, |world| world.end(again).closed);
        for end in [near, again] {
            assert!(
                world.status(end).error.unwrap().to_string().contains("the policy denied"),
                "{bed:?}"
            );
        }
    }
}

#[test]
fn a_released_channel_lingers_for_as_long_as_its_limit_needs() {
    let mut rule = Rule::default();
    rule.rate = Some("100kbit".parse().unwrap());
    let account = Account::fixed(rule);
    let (mut world, channels) =
        connect(BEDS[2], 1, |options| options.policy(move |peer| account.gate(peer)));
    let [(client, near), far] = channels[0];
    world.stride = 50 * MILLISECOND;
    world.programs[far.0].pause(far.1, true);
    world.programs[client].call().try_send(near, &[1; 600_000]).unwrap();
    world.programs[client].call().release(near);
    let took = world.run_until(60 * SECOND, |world| world.status(far).unread_bytes >= 600_000);
    assert!(took > 45 * SECOND, "{took:?}");
}
