//! Ways in which RDMA libraries are known to fail, each with its right result.

mod common;

use common::{MILLISECOND, Place, SECOND, World};
use slipring_channel::sim::{Fault, Profile};
use slipring_channel::{Config, Error, Lane, Transport};

fn on(world: &World, ends: [Place; 2], transport: Transport) -> bool {
    ends.iter().all(|&end| world.status(end).transport == Some(transport))
}

fn inject(world: &World, program: usize, fault: Fault) {
    world.programs[program].process.inject(fault);
}

#[test]
fn crossing_dials_and_late_replies_leave_consistent_pairs_and_no_leak() {
    for seed in 0..8 {
        let mut world = World::new(seed);
        let config = Config::default().options(|options| options.connect_timeout(SECOND));
        let [a, b] = [(); 2].map(|()| world.start(Some(Profile::roce()), &config));
        let dialed = [world.dial(a, World::address(b)), world.dial(b, World::address(a))];
        world.run_until(SECOND, |world| {
            world.places().len() == 4 && dialed.iter().all(|&end| world.end(end).connected)
        });

        // Offers and answers pile up behind a stalled socket while their attempts time out.
        inject(&world, a, Fault::QueuePairsFatal);
        world.run_for(seed as u32 * 15 * MILLISECOND);
        world.programs[b].process.isolate(true);
        world.run_for(3 * SECOND);
        world.programs[b].process.isolate(false);

        let places = world.places();
        places.iter().for_each(|&end| world.send(end, 50));
        world.run_until(20 * SECOND, |world| {
            places.iter().all(|&end| {
                world.end(end).received == 50 && world.status(end).transport == Some(Transport::Sim)
            })
        });
        world.run_for(SECOND);
        assert_eq!(world.simulation.network().census().queue_pairs, 4);
        world.assert_lawful();
    }
}

#[test]
fn stalled_reader_stops_the_sender_with_no_receiver_not_ready_and_is_kept() {
    for shared in [false, true] {
        let (mut world, ends @ [near, far]) =
            World::pair(&Config::default().shared_receives(shared));
        world.programs[far.0].pause(far.1, true);
        world.send(near, 20_000);
        world.programs[far.0].call().tune(|tuning| tuning.window_bytes(256 << 10)).unwrap();
        world.run_for(SECOND);
        let (sent, requests) =
            (world.end(near).sent, world.programs[0].context.usage().work_requests);
        world.run_for(60 * SECOND);
        assert!(sent > 512 && sent == world.end(near).sent, "the sender waits for credit");
        assert_eq!(world.status(near).acknowledged, sent, "held is acknowledged, although unread");
        assert!(world.status(far).unread_bytes < 260 << 10);
        assert!(
            world.programs[0].context.usage().work_requests >= requests + 20,
            "keepalives flow"
        );

        world.programs[far.0].pause(far.1, false);
        world.run_until(SECOND, |world| world.has_delivered(ends));
        assert_eq!(world.status(near).moves, 0);
        world.assert_lawful();
    }
}

#[test]
fn credit_that_returns_before_a_send_slot_does_not_overfill_the_queue() {
    // On iWARP completions and arrivals keep no order between them, and a full queue would show as a move.
    for (seed, profile) in
        [Profile::roce(), Profile::iwarp()].into_iter().cycle().take(8).enumerate()
    {
        let mut world = World::new(seed as u64);
        let [client, server] =
            [(); 2].map(|()| world.start(Some(profile.clone()), &Config::default()));
        world.set_longest(100_000);
        let ends = world.connect(client, server);
        world.exchange(ends, 1500);
        assert_eq!(ends.map(|end| world.status(end).moves), [0, 0]);
        world.assert_lawful();
    }
}

#[test]
fn many_queue_pairs_that_fail_while_nobody_polls_overrun_no_completion_queue() {
    let (mut world, mut profile) = (World::new(1), Profile::roce());
    profile.capabilities.completion_depth = 256;
    let [client, server] = [(); 2].map(|()| world.start(Some(profile.clone()), &Config::default()));
    world.set_longest(100_000);
    let channels: Vec<_> = (0..64).map(|_| world.connect(client, server)).collect();
    channels.iter().flatten().for_each(|&end| world.send(end, 40));
    (0..4).for_each(|_| world.step());
    for program in [client, server] {
        world.programs[program].stalled = true;
        inject(&world, program, Fault::QueuePairsFatal);
    }
    world.run_for(SECOND);
    world.programs.iter_mut().for_each(|program| program.stalled = false);
    world.run_until(20 * SECOND, |world| channels.iter().all(|&ends| world.has_delivered(ends)));
    world.assert_lawful();
}

#[test]
fn list_that_is_refused_midway_is_back_pressure() {
    let (mut world, ends) = World::pair(&Config::default());
    world.set_longest(500_000);
    world.exchange(ends, 10);
    // Refusals come behind a signaled request, whose completion will make room.
    (0..5).for_each(|_| inject(&world, 0, Fault::FullAfter(4)));
    world.exchange(ends, 300);
    assert_eq!(ends.map(|end| world.status(end).moves), [0, 0]);
    world.assert_lawful();
}

#[test]
fn completion_between_an_empty_poll_and_arming_needs_no_timer() {
    for seed in 0..200 {
        let mut world = World::new(seed);
        let [client, server] =
            [(); 2].map(|()| world.start(Some(Profile::roce()), &Config::default()));
        let [near, far] = world.connect(client, server);
        world.run_for(MILLISECOND);
        assert_eq!(world.programs[server].call().poll().unwrap(), None);
        world.send(near, 1);
        world.programs[client].call().flush().unwrap();
        for _ in 0..seed % 20 {
            world.simulation.network().step();
            world.simulation.advance(MILLISECOND / 1000);
        }
        world.programs[server].arm();
        world.stride = MILLISECOND / 100;
        world.run_until(MILLISECOND, |world| world.end(far).received == 1);
    }
}

#[test]
fn restarted_peer_is_an_error_although_its_address_and_keys_are_the_same() {
    let (mut world, ends @ [near, _]) = World::pair(&Config::default());
    world.exchange(ends, 20);
    world.run_for(MILLISECOND);
    world.programs[1].process.kill();
    world.programs.pop();
    let restarted = world.start(Some(Profile::roce()), &Config::default());
    world.send(near, 5);
    world.run_until(15 * SECOND, |world| world.end(near).closed);

    assert!(matches!(world.status(near).error, Some(Error::PeerRestarted)));
    assert!(matches!(world.programs[0].call().try_recv(near.1), Err(Error::PeerRestarted)));
    let closed = world.programs[0].call().try_close(near.1).unwrap_err();
    assert_eq!((closed.acknowledged, world.programs[restarted].ends.len()), (20, 0));
    world.programs[0].ends.clear();
    let fresh = world.connect(0, restarted);
    world.exchange(fresh, 20);
}

#[test]
fn rail_that_goes_quiet_with_no_error_is_timed_out_rebuilt_and_proven() {
    let (mut world, ends) = World::pair(&Config::default());
    world.set_longest(100_000);
    world.exchange(ends, 100);
    inject(&world, 0, Fault::Hang);
    world.exchange(ends, 100);
    world.run_until(5 * SECOND, |world| on(world, ends, Transport::Sim));
    assert_eq!(world.end(ends[0]).moves, [Some(Transport::Tcp), Some(Transport::Sim)]);
    ends.into_iter().for_each(|end| world.send(end, 500));
    world.stride = MILLISECOND / 100;
    world.run_until(50 * MILLISECOND, |world| world.has_delivered(ends));
    world.assert_lawful();
}

#[test]
fn lane_that_always_fails_at_once_is_retried_ever_more_slowly_and_keeps_its_first_cause() {
    let (mut world, ends @ [near, _]) = World::pair(&Config::default());
    inject(&world, 0, Fault::LinkDown);
    world.run_until(10 * SECOND, |world| on(world, ends, Transport::Tcp));
    let (first_cause, mut returns) = (world.status(near).reason, Vec::new());
    assert!(first_cause.contains("does not answer"), "{first_cause}");
    inject(&world, 0, Fault::LinkUp);
    for _ in 0..12 {
        world.run_until(11 * SECOND, |world| on(world, ends, Transport::Sim));
        returns.push(world.now());
        inject(&world, 0, Fault::QueuePairsFatal);
        world.exchange(ends, 3);
        assert_eq!(world.status(near).reason, first_cause);
    }
    let gaps: Vec<_> = returns.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(gaps[0] < SECOND && gaps[7..].iter().all(|&gap| gap > 4 * SECOND), "{gaps:?}");
    assert!(
        gaps[7..].iter().any(|gap| gap.abs_diff(gaps[7]) > SECOND / 5),
        "no jitter in {gaps:?}"
    );

    // Real progress resets the backoff.
    world.run_until(11 * SECOND, |world| on(world, ends, Transport::Sim));
    world.exchange(ends, 10);
    world.run_for(2 * SECOND);
    inject(&world, 0, Fault::QueuePairsFatal);
    world.run_until(SECOND, |world| on(world, ends, Transport::Tcp));
    world.run_until(SECOND / 2, |world| on(world, ends, Transport::Sim));
}

#[test]
fn failed_peers_give_everything_back_with_nothing_new_opened() {
    let (mut world, mut profile) = (World::new(1), Profile::roce());
    profile.max_queues = 64;
    let server = world.start(Some(profile), &Config::default());
    for _wave in 0..50 {
        let clients: Vec<_> =
            (0..20).map(|_| world.start(Some(Profile::roce()), &Config::default())).collect();
        let dialed: Vec<_> =
            clients.iter().map(|&client| world.dial(client, World::address(server))).collect();
        dialed.iter().for_each(|&end| world.send(end, 2));
        world.run_until(SECOND, |world| {
            world.programs[server].ends.values().filter(|end| end.received == 2).count() == 20
        });
        assert!(dialed.iter().all(|&end| world.status(end).lane == Some(Lane::SendReceive)));
        world.programs.drain(1..).for_each(|program| program.process.kill());
        world.run_until(15 * SECOND, |world| {
            world.programs[server].ends.values().all(|end| end.closed)
        });
        assert_eq!(world.simulation.network().census().queue_pairs, 0);
        for channel in std::mem::take(&mut world.programs[server].ends).into_keys() {
            world.programs[server].call().release(channel);
        }
    }
    world.run_for(12 * SECOND);
    let usage = world.programs[server].context.usage();
    assert_eq!(
        (usage.channels, usage.cache_bytes, world.simulation.network().locked_memory()),
        (0, 0, 0)
    );
}

#[test]
fn read_that_an_adapter_wrongly_calls_a_success_is_not_delivered() {
    let (mut world, mut profile) = (World::new(1), Profile::roce());
    profile.capabilities.reads_end_early = true;
    let [client, server] = [(); 2].map(|()| world.start(Some(profile.clone()), &Config::default()));
    let [near, far] = world.connect(client, server);
    inject(&world, server, Fault::ReadEndsEarly);
    world.programs[server].pause(far.1, true);
    world.programs[client].call().try_send(near.1, &[7; 10_000]).unwrap();
    world.run_until(SECOND, |world| world.status(near).acknowledged == 1);
    assert!(
        world.programs[server].call().try_recv(far.1).unwrap().unwrap().to_vec() == [7; 10_000]
    );
    assert!(world.status(near).moves > 0);
}
