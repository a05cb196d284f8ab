//! One channel on several rails, as short stories on a virtual clock.

mod common;

use std::time::Duration;

use common::{MILLISECOND, Place, SECOND, World, rail};
use slipring_channel::sim::{Fault, Profile, Switch};
use slipring_channel::{Config, Options, Transport};

const MICROSECOND: Duration = Duration::from_micros(1);
/// 1 Gb/s.
const RATE: f64 = 125e6;

/// An adapter on `subnet`, behind a switch with this share of [`RATE`] and this delay in microseconds.
fn limited(subnet: u8, share: f64, delay: u32) -> Profile {
    let (mut profile, mut switch) = (rail(subnet), Switch::default());
    (switch.bytes_per_second, switch.delay) = (share * RATE, delay * MICROSECOND);
    profile.switch = Some(switch);
    profile
}

fn with(change: impl FnOnce(Options) -> Options) -> Config {
    Config::default().options(change)
}

/// A channel that has had the time to find its rails.
fn connect(adapters: [&[Profile]; 2], configs: [&Config; 2]) -> (World, [Place; 2]) {
    let mut world = World::new(1);
    let [client, server] = [0, 1].map(|end| world.start(adapters[end].to_vec(), configs[end]));
    world.set_longest(300_000);
    let ends = world.connect(client, server);
    world.run_for(SECOND / 10);
    (world, ends)
}

fn two_rails(adapters: [Profile; 2]) -> (World, [Place; 2]) {
    let (world, ends) = connect([&adapters; 2], [&Config::default(); 2]);
    assert_eq!(working(&world, ends[0]), ["sim0:1", "sim1:1"]);
    (world, ends)
}

fn working(world: &World, end: Place) -> Vec<String> {
    world
        .status(end)
        .paths
        .into_iter()
        .filter(|path| path.trouble.is_none())
        .map(|path| path.port)
        .collect()
}

fn sent(world: &World, end: Place) -> Vec<u64> {
    world.status(end).paths.iter().map(|path| path.sent_bytes).collect()
}

/// Keeps the first end sending for `time`, and returns what arrived as a multiple of [`RATE`].
fn pump(world: &mut World, [near, far]: [Place; 2], time: Duration) -> f64 {
    let arrived = |world: &World| world.end(far).received_bytes + world.status(far).unread_bytes;
    let (before, end) = (arrived(world), world.now() + time);
    world.stride = 20 * MICROSECOND;
    while world.now() < end {
        let waiting = world.end(near).quota - world.end(near).sent;
        world.send(near, 500_u64.saturating_sub(waiting));
        world.run_for(MILLISECOND);
    }
    (arrived(world) - before) as f64 / time.as_secs_f64() / RATE
}

fn inject(world: &World, adapter: usize, fault: Fault) {
    world.programs[0].process.inject_on(adapter, fault);
}

/// Requires that all arrives, and that the channel has never been on TCP.
fn finish(mut world: World, ends: [Place; 2]) {
    world.exchange(ends, 20);
    assert_eq!(ends.map(|end| world.status(end).moves), [0, 0]);
    world.assert_lawful();
}

#[test]
fn channel_with_one_rail_sends_no_stripes() {
    let (mut world, ends) = connect([&[rail(0)]; 2], [&Config::default(); 2]);
    world.exchange(ends, 300);
    assert_eq!(
        (sent(&world, ends[0]), world.simulation.network().census().queue_pairs),
        (vec![0], 2)
    );
}

#[test]
fn slow_rail_gets_less_and_both_stay_full() {
    for shares in [[1.0, 1.0], [1.0, 0.25], [0.1, 1.0]] {
        let (mut world, ends) =
            two_rails([0, 1].map(|index| limited(index, shares[index as usize], 10)));
        pump(&mut world, ends, 100 * MILLISECOND);
        let (before, rate) = (sent(&world, ends[0]), pump(&mut world, ends, 200 * MILLISECOND));
        let [first, second] =
            [0, 1].map(|index| (sent(&world, ends[0])[index] - before[index]) as f64);
        assert!((second / first / (shares[1] / shares[0]) - 1.0).abs() < 0.15, "{first} {second}");
        assert!(rate > 0.95 * (shares[0] + shares[1]), "{rate} of {shares:?}");
        let readings = (0..20).map(|_| {
            pump(&mut world, ends, 5 * MILLISECOND);
            world.status(ends[0]).paths[1].bytes_per_sec
        });
        let measured = readings.sum::<f64>() / 20.0;
        assert!((measured / RATE / shares[1] - 1.0).abs() < 0.25, "{measured}");
        assert_eq!(world.status(ends[0]).resent_bytes, 0);
        finish(world, ends);
    }
}

#[test]
fn rail_with_thirty_two_times_the_delay_is_filled_too() {
    for delays in [[30, 960], [960, 30]] {
        let (mut world, ends) =
            two_rails([0, 1].map(|index| limited(index, 1.0, delays[index as usize])));
        pump(&mut world, ends, 100 * MILLISECOND);
        let rate = pump(&mut world, ends, 200 * MILLISECOND);
        assert!(rate > 0.94 * 2.0, "{rate}");
        finish(world, ends);
    }
}

#[test]
fn ping_pong_keeps_to_the_near_rail_and_needs_no_packet_more() {
    let (mut world, [near, far]) = two_rails([limited(0, 1.0, 64), limited(1, 1.0, 2)]);
    let mut play = |count| {
        let requests = |world: &World| {
            world.programs.iter().map(|p| p.context.usage().work_requests).sum::<u64>()
        };
        let (started, before) = (world.now(), requests(&world));
        for (from, to) in [(near, far), (far, near)].into_iter().cycle().take(count) {
            world.programs[from.0].call().try_send(from.1, b"ball").unwrap();
            while world.programs[to.0].call().try_recv(to.1).is_err() {
                world.programs.iter_mut().for_each(|program| _ = program.call().poll().unwrap());
                world.simulation.step();
                world.simulation.advance(MICROSECOND);
            }
        }
        (world.now() - started, requests(&world) - before)
    };
    play(100);
    let (time, requests) = play(100);
    assert!(time < 100 * 10 * MICROSECOND && requests == 100, "{time:?} {requests}");
}

#[test]
fn silent_rail_is_ridden_out_long_before_its_adapter_gives_up_and_only_its_bytes_go_again() {
    for dead in [0, 1] {
        let (mut world, ends) = two_rails([0, 1].map(|index| limited(index, 1.0, 10)));
        pump(&mut world, ends, 100 * MILLISECOND);
        let held = world.status(ends[0]).unacknowledged_bytes;
        inject(&world, dead, Fault::LinkDown);
        pump(&mut world, ends, 100 * MILLISECOND);
        let rate = pump(&mut world, ends, 100 * MILLISECOND);
        assert!((0.9..1.1).contains(&rate) && working(&world, ends[0]).len() == 1, "{rate}");
        let resent = world.status(ends[0]).resent_bytes;
        assert!(resent > 0 && resent < held * 2 / 3, "{resent} of {held}");

        world.stride = MILLISECOND;
        world.run_until(3 * SECOND, |world| world.simulation.network().census().queue_pairs < 4);
        assert_eq!(world.status(ends[0]).resent_bytes, resent, "they do not go a third time");
        finish(world, ends);
    }
}

#[test]
fn late_read_on_a_rail_that_returns_does_not_change_a_message_that_has_arrived() {
    let (mut world, ends @ [near, far]) = two_rails([0, 1].map(|index| limited(index, 1.0, 10)));
    pump(&mut world, ends, 50 * MILLISECOND);
    world.programs[far.0].pause(far.1, true);
    inject(&world, 1, Fault::LinkDown);
    world.run_until(SECOND / 5, |world| world.status(near).unacknowledged_bytes == 0);
    // The sender uses all memory again that it has let go.
    let context = world.programs[near.0].call();
    let buffers = (1..=75)
        .flat_map(|pages| [pages; 8])
        .map(|pages| context.allocate(pages * 4096 - 8).unwrap());
    Vec::from_iter(buffers).iter_mut().for_each(|buffer| buffer.fill(0xee));
    inject(&world, 1, Fault::LinkUp);
    world.run_until(SECOND, |world| working(world, near).len() == 2);
    world.run_for(50 * MILLISECOND);
    world.programs[far.0].pause(far.1, false);
    finish(world, ends);
}

#[test]
fn each_rail_flaps_twenty_times_and_the_rate_recovers() {
    // Slow rails keep the bytes few.
    let (mut world, ends @ [near, _]) = two_rails([0, 1].map(|index| limited(index, 0.02, 100)));
    world
        .programs
        .iter_mut()
        .for_each(|program| program.call().tune(|t| t.window_bytes(512 << 10)).unwrap());
    world.set_longest(40_000);
    let run = |world: &mut World, time: Duration| {
        let (before, end) = (world.end(ends[1]).received_bytes, world.now() + time);
        world.stride = MILLISECOND;
        while world.now() < end {
            world.send(near, 500_u64.saturating_sub(world.end(near).quota - world.end(near).sent));
            world.run_for(10 * MILLISECOND);
        }
        (world.end(ends[1]).received_bytes - before) as f64 / time.as_secs_f64() / (0.02 * RATE)
    };
    for flap in 0..40 {
        // Some outages end before the adapter gives up.
        inject(&world, flap % 2, Fault::LinkDown);
        let during = run(&mut world, [2500, 2500, 300, 1000][flap / 2 % 4] * MILLISECOND);
        inject(&world, flap % 2, Fault::LinkUp);
        let deadline = world.now() + 3 * SECOND;
        while working(&world, near).len() < 2 && world.now() < deadline {
            run(&mut world, SECOND / 10);
        }
        run(&mut world, SECOND / 2);
        let after = run(&mut world, SECOND);
        assert!(during < 1.3 && after > 1.75, "flap {flap}: {during} and then {after}");
    }
    finish(world, ends);
}

#[test]
fn tcp_is_used_only_while_no_rail_works() {
    let (mut world, ends @ [near, _]) = two_rails([0, 1].map(rail));
    for (adapter, fault, transport) in [
        (0, Fault::LinkDown, Transport::Sim),
        (1, Fault::LinkDown, Transport::Tcp),
        (0, Fault::LinkUp, Transport::Sim),
    ] {
        ends.into_iter().for_each(|end| world.send(end, 100));
        (0..20).for_each(|_| world.step());
        inject(&world, adapter, fault);
        world.exchange(ends, 100);
        world.run_for(12 * SECOND);
        world.exchange(ends, 100);
        assert_eq!(world.status(near).transport, Some(transport));
    }
    assert_eq!(world.end(near).moves, [Some(Transport::Tcp), Some(Transport::Sim)]);
    world.assert_lawful();
}

#[test]
fn rail_that_goes_quiet_with_no_error_is_rebuilt_and_carries_nothing_until_it_is_proven() {
    let (mut world, ends @ [near, _]) = two_rails([0, 1].map(rail));
    world.exchange(ends, 200);
    world.run_for(MILLISECOND);
    [Fault::Hang, Fault::LinkDown].into_iter().for_each(|fault| inject(&world, 1, fault));
    for _ in 0..3 {
        world.exchange(ends, 200);
    }
    let before = world.status(near);
    // New queue pairs connect all the while, since that needs no packet.
    for _ in 0..30 {
        world.run_for(SECOND / 2);
        world.stride = MILLISECOND / 10;
        ends.into_iter().for_each(|end| world.send(end, 50));
        world.run_until(5 * MILLISECOND, |world| world.has_delivered(ends));
        world.stride = 50 * MILLISECOND;
    }
    assert_eq!(world.status(near).resent_bytes, before.resent_bytes);
    assert!(world.status(near).paths[1].trouble.as_ref().unwrap().contains("does not answer"));

    inject(&world, 1, Fault::LinkUp);
    world.run_until(13 * SECOND, |world| working(world, near).len() == 2);
    world.exchange(ends, 500);
    assert!(sent(&world, near)[1] > before.paths[1].sent_bytes + (1 << 20));
    finish(world, ends);
}

#[test]
fn rail_whose_first_write_always_fails_is_retried_ever_more_slowly_while_the_other_works() {
    let (mut world, ends @ [near, _]) = two_rails([0, 1].map(rail));
    let (mut returns, mut causes) = (Vec::new(), Vec::new());
    for fault in [Fault::FailAfterDelivery].into_iter().chain([Fault::QueuePairsFatal; 9]) {
        world.run_until(11 * SECOND, |world| working(world, near).len() == 2);
        returns.push(world.now());
        inject(&world, 1, fault);
        world.exchange(ends, 60);
        causes.extend(world.status(near).paths[1].trouble.clone());
    }
    let gaps = Vec::from_iter(returns.windows(2).map(|pair| pair[1] - pair[0]));
    assert!(gaps[0] < SECOND && gaps[7..].iter().all(|&gap| gap > 4 * SECOND), "{gaps:?}");
    assert!(causes.len() == 10 && causes.iter().all(|cause| *cause == causes[0]), "{causes:?}");
    finish(world, ends);
}

#[test]
fn rails_are_paired_by_subnet_and_one_with_no_partner_gives_way() {
    let (mut world, ends) =
        connect([&[0, 9, 1].map(rail), &[1, 5, 0].map(rail)], [&Config::default(); 2]);
    assert_eq!(ends.map(|end| working(&world, end)), [["sim0:1", "sim2:1"], ["sim2:1", "sim0:1"]]);
    assert!(
        world.status(ends[0]).paths[1]
            .trouble
            .as_ref()
            .unwrap()
            .contains("no port is on the subnet")
    );
    world.run_for(SECOND);
    assert_eq!(world.simulation.network().census().queue_pairs, 4);
    finish(world, ends);
}

#[test]
fn nearest_rails_are_used_unless_others_are_named_and_a_spare_one_steps_in() {
    let adapters = [(0, 3), (1, 0), (2, 2), (3, 1)].map(|(subnet, node)| {
        let mut profile = rail(subnet);
        profile.capabilities.numa_node = Some(node);
        profile
    });
    let wide = with(|options| options.rails(4));
    for (client, server, expected) in [
        (&Config::default(), &wide, &["sim1:1", "sim3:1"][..]),
        (&wide, &wide, &["sim1:1", "sim3:1", "sim2:1", "sim0:1"]),
        (&wide, &with(|options| options.rails(1)), &["sim1:1"]),
        (
            &with(|options| options.verbs(|verbs| verbs.device("sim2,sim0,sim1"))),
            &wide,
            &["sim2:1", "sim0:1", "sim1:1"],
        ),
        (&with(|options| options.rails(1).queue_pairs(3)), &wide, &["sim1:1"; 3]),
    ] {
        let (mut world, ends) = connect([&adapters; 2], [client, server]);
        assert_eq!(working(&world, ends[0]), expected);
        world.exchange(ends, 500);
        let carried = sent(&world, ends[0]).iter().filter(|&&bytes| bytes > 0).count();
        assert_eq!(carried, if expected.len() == 1 { 0 } else { expected.len() });
    }
    let (mut world, ends) = connect([&adapters; 2], [&Config::default(); 2]);
    inject(&world, 1, Fault::LinkDown);
    world.run_until(10 * SECOND, |world| working(world, ends[0]) == ["sim3:1", "sim2:1"]);
    finish(world, ends);
}

#[test]
fn misspelt_rail_is_reported_while_the_other_is_used() {
    let config = with(|options| options.verbs(|verbs| verbs.device("smi0,sim1")));
    let (world, ends) = connect([&[0, 1].map(rail); 2], [&config, &Config::default()]);
    assert_eq!(working(&world, ends[0]), ["sim1:1"]);
    assert!(world.status(ends[0]).paths[1].trouble.as_ref().unwrap().contains("no port smi0"));
}

#[test]
fn channel_whose_best_rail_is_dead_starts_on_the_next() {
    for required in [None, Some(Transport::Sim)] {
        let (mut world, config) =
            (World::new(1), with(|options| options.transport(required).rails(1)));
        let [client, server] = [(); 2].map(|()| world.start([0, 1].map(rail), &config));
        inject(&world, 0, Fault::LinkDown);
        let ends = world.connect(client, server);
        assert_eq!(
            (working(&world, ends[0]), world.status(ends[0]).moves),
            (vec!["sim1:1".into()], 0)
        );
        world.exchange(ends, 100);
    }
}

#[test]
fn stream_takes_a_second_rail_once_it_is_busy_or_has_lasted() {
    let (adapters, config) = ([0, 1].map(rail), Config::default().carrying_streams());
    for (messages, time) in [(20, SECOND / 10), (0, SECOND)] {
        let (mut world, ends) = connect([&adapters; 2], [&config; 2]);
        assert_eq!(working(&world, ends[0]), ["sim0:1"]);
        world.send(ends[1], messages);
        world.run_for(time);
        assert_eq!(working(&world, ends[0]), ["sim0:1", "sim1:1"]);
    }
}

#[test]
fn further_rails_leave_half_the_budget_for_first_ones() {
    let (mut world, config) = (World::new(1), Config::default().memory_budget(512 << 10));
    let [client, server] = [(); 2].map(|()| world.start([0, 1].map(rail), &config));
    let counts = (0..12).map(|_| {
        let ends = world.connect(client, server);
        world.run_for(SECOND / 10);
        working(&world, ends[0]).len()
    });
    assert_eq!(Vec::from_iter(counts), [2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1]);
}

#[test]
fn server_tries_each_of_its_ports_on_the_subnet_until_one_works() {
    let (mut world, ends) = connect([&[rail(0)], &[0; 4].map(rail)], [&Config::default(); 2]);
    (0..3).for_each(|adapter| world.programs[1].process.inject_on(adapter, Fault::LinkDown));
    world.run_until(30 * SECOND, |world| working(world, ends[1]) == ["sim3:1"]);
    world.exchange(ends, 100);
}

#[test]
fn port_with_no_partner_is_tried_by_one_channel_for_all() {
    let mut world = World::new(1);
    let [client, server] = [&[0, 1][..], &[0]]
        .map(|subnets| world.start(subnets.iter().copied().map(rail), &Config::default()));
    let channels = Vec::from_iter((0..30).map(|_| world.connect(client, server)));
    world.run_for(60 * SECOND);
    let tried = channels.iter().filter(|ends| world.status(ends[0]).paths.len() == 2).count();
    assert!((1..12).contains(&tried), "{tried}");
}

#[test]
fn short_message_behind_a_long_one_leaves_with_one_flush() {
    let (mut world, [near, far]) = two_rails([limited(0, 1.0, 2), limited(1, 0.01, 500)]);
    world.exchange([near, far], 100);
    world.run_for(SECOND / 10);
    world.programs[far.0].pause(far.1, true);
    world.programs[near.0].stalled = true;
    let context = world.programs[near.0].call();
    [&[0; 20_000][..], b"end"]
        .into_iter()
        .for_each(|message| context.try_send(near.1, message).unwrap());
    context.flush().unwrap();
    world.run_until(SECOND, |world| world.status(far).unread_bytes == 20_024);
}
