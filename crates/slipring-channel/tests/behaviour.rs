//! What a channel promises, as short stories on a virtual clock.

mod common;

use common::{MILLISECOND, SECOND, World};
use slipring_channel::sim::{Fault, Profile, Switch};
use slipring_channel::{Config, Error, Event, Lane, Transport};

fn requiring(transport: Transport) -> Config {
    Config::default().options(|options| options.transport(transport))
}

const TRANSPORTS: [Transport; 3] = [Transport::Shm, Transport::Sim, Transport::Tcp];

#[test]
fn lane_is_promoted_under_backlog_and_demoted_when_idle() {
    let (mut world, ends @ [near, far]) = World::pair(&Config::default());
    let locked = |world: &World| world.programs[far.0].context.usage().locked_bytes;
    (0..50).for_each(|_| world.exchange(ends, 1));
    assert_eq!(world.status(near).lane, Some(Lane::SendReceive), "a ping-pong needs no ring");
    world.run_for(4 * SECOND);
    let quiet = locked(&world);
    assert!(quiet <= 64 << 10, "{quiet}");

    world.send(near, 20_000);
    world.run_until(SECOND, |world| world.has_delivered(ends));
    assert_eq!(
        (world.status(near).lane, world.status(far).lane),
        (Some(Lane::Ring), Some(Lane::SendReceive))
    );
    world.run_for(5 * SECOND);
    assert_eq!((world.status(near).lane, locked(&world)), (Some(Lane::SendReceive), quiet));
    world.exchange(ends, 100);
    world.assert_lawful();
}

#[test]
fn small_budget_refuses_a_ring_and_streams_a_larger_message_through() {
    for budget in [128 << 10, 512 << 10] {
        let (mut world, ends @ [near, _]) = World::pair(&Config::default().memory_budget(budget));
        world.simulation.network().limit_locked_memory(2 * budget as u64);
        world.exchange(ends, 3000);
        assert_eq!(world.status(near).lane, Some(Lane::SendReceive));
        world.set_longest(2 << 20);
        world.exchange(ends, 40);
        assert_eq!(world.status(near).moves, 0);
        world.assert_lawful();
    }
}

#[test]
fn channel_that_finds_no_memory_to_lock_says_so_and_uses_tcp() {
    let mut world = World::new(1);
    world.simulation.network().limit_locked_memory(16 << 10);
    let [client, server] = [(); 2].map(|()| world.start(Some(Profile::roce()), &Config::default()));
    let ends = world.connect(client, server);
    world.exchange(ends, 10);
    let status = world.status(ends[0]);
    assert!(
        status.transport == Some(Transport::Tcp) && status.reason.contains("ulimit -l"),
        "{status:?}"
    );
}

#[test]
fn shared_receives_halve_the_memory_of_quiet_channels() {
    let locked = [false, true].map(|shared| {
        let mut world = World::new(1);
        let (config, mut profile) = (Config::default().shared_receives(shared), Profile::roce());
        // One adapter then seats them all.
        profile.capabilities.completion_depth = 2048;
        let [client, server] = [(); 2].map(|()| world.start(Some(profile.clone()), &config));
        let channels: Vec<_> = (0..32).map(|_| world.connect(client, server)).collect();
        let quiet = world.programs[server].context.usage().locked_bytes;
        world.programs[server].stalled = true;
        channels.iter().for_each(|ends| world.send(ends[0], 300));
        world.run_for(SECOND);
        world.programs[server].stalled = false;
        world.run_until(SECOND, |world| channels.iter().all(|&ends| world.has_delivered(ends)));
        world.assert_lawful();
        quiet
    });
    assert_eq!(locked, [32 * (32 << 10), 32 * (16 << 10)]);
}

#[test]
fn message_over_either_ends_limit_is_refused_before_any_allocation() {
    let mut world = World::new(1);
    let client = world.start(None, &Config::default().max_message_bytes(1 << 30));
    let server = world.start(None, &Config::default().max_message_bytes(1000));
    let ends = world.connect(client, server);
    let context = world.programs[client].call();
    for len in [1001, 1 << 31, 1 << 32, usize::MAX] {
        let error = context.try_reserve(ends[0].1, len).unwrap_err();
        assert!(matches!(error, Error::TooLong { limit: 1000, .. }), "{error}");
    }
    assert!(matches!(context.allocate((1 << 30) + 1), Err(Error::TooLong { .. })));
    assert_eq!(context.usage().cache_bytes, 0);
    let buffer = context.allocate(1001).unwrap();
    assert_eq!(context.try_send_buffer(ends[0].1, buffer).unwrap_err().buffer.len(), 1001);
    world.exchange(ends, 100);
}

#[test]
fn ping_pong_carries_its_acknowledgements_and_a_lone_message_gets_its_own() {
    let (mut world, [near, far]) = World::pair(&Config::default());
    world.run_for(MILLISECOND);
    let requests =
        |world: &World| world.programs.iter().map(|p| p.context.usage().work_requests).sum::<u64>();
    let before = requests(&world);
    for (from, to) in [(near, far), (far, near)].into_iter().cycle().take(100) {
        world.programs[from.0].call().try_send(from.1, b"ball").unwrap();
        while world.programs[to.0].call().try_recv(to.1).is_err() {
            world.programs.iter_mut().for_each(|program| _ = program.call().poll().unwrap());
            world.simulation.step();
            world.simulation.advance(MILLISECOND / 1000);
        }
    }
    assert_eq!(requests(&world) - before, 100);

    world.programs[far.0].call().report_acknowledgements(far.1, true).unwrap();
    world.programs[far.0].stalled = true;
    world.run_for(MILLISECOND);
    let context = world.programs[far.0].call();
    assert!(
        std::iter::from_fn(|| context.poll().unwrap())
            .any(|event| event == Event::Acknowledged(far.1))
    );
    assert_eq!(context.acknowledged(far.1).unwrap(), 50);
}

#[test]
fn outstanding_work_is_capped_and_shared_fairly() {
    let mut world = World::new(1);
    let sink = world.start(Some(Profile::roce()), &Config::default());
    world.programs[sink].call().tune(|tuning| tuning.max_outstanding(2)).unwrap();
    let mut switch = Switch::default();
    switch.queue_bytes = 256 << 10;
    world.simulation.network().set_switch(switch);
    let sources: Vec<_> =
        (0..8).map(|_| world.start(Some(Profile::roce()), &Config::default())).collect();
    let channels: Vec<_> = sources.iter().map(|&source| world.connect(source, sink)).collect();
    for [near, far] in &channels {
        world.programs[far.0].pause(far.1, true);
        world.programs[near.0].call().try_send(near.1, &vec![7; 2 << 20]).unwrap();
    }
    world.stride = MILLISECOND / 100;
    let landed = |world: &World| {
        channels.iter().map(|ends| world.status(ends[1]).unread_bytes).collect::<Vec<_>>()
    };
    world.run_until(SECOND, |world| {
        assert!(world.programs[sink].context.usage().outstanding <= 2);
        landed(world).iter().any(|&bytes| bytes >= 2 << 20)
    });
    assert!(landed(&world).iter().all(|&bytes| bytes >= 7 << 18), "{:?}", landed(&world));
    assert_eq!(world.simulation.network().census().drops, 0);
}

#[test]
fn killed_or_unreachable_peer_fails_within_fifteen_seconds() {
    let killed = TRANSPORTS.map(|transport| (transport, true));
    let unreachable = [Transport::Verbs, Transport::Tcp].map(|transport| (transport, false));
    for (transport, is_killed) in killed.into_iter().chain(unreachable) {
        let (mut world, ends @ [near, far]) = World::pair(&requiring(transport));
        world.exchange(ends, 10);
        if is_killed {
            world.programs.remove(far.0).process.kill();
        } else {
            world.programs[far.0].process.isolate(true);
            world.programs[far.0].process.inject(Fault::LinkDown);
        }
        world.run_until(15 * SECOND, |world| world.end(near).closed);
        let error = world.programs[near.0].call().try_recv(near.1).unwrap_err();
        assert!(
            matches!(
                (is_killed, &error),
                (true, Error::PeerGone) | (false, Error::PeerSilent(_) | Error::Transport(_))
            ),
            "{transport} {is_killed}: {error}"
        );
    }
}

#[test]
fn paused_peer_is_reported_and_kept_even_if_its_queue_pair_fails_meanwhile() {
    for (transport, paused) in
        TRANSPORTS.into_iter().flat_map(|transport| [(transport, 0), (transport, 1)])
    {
        let (mut world, ends) = World::pair(&requiring(transport));
        world.exchange(ends, 10);
        let set_paused = |world: &mut World, is_paused| {
            world.programs[paused].stalled = is_paused;
            world.programs[paused].process.freeze(is_paused);
        };
        world.programs[0].process.inject(Fault::LinkDown);
        world.run_for(6 * SECOND);
        set_paused(&mut world, true);
        world.programs[0].process.inject(Fault::LinkUp);
        world.send(ends[1 - paused], 10);
        world.run_for(30 * SECOND);
        assert!(world.status(ends[1 - paused]).peer_silent_for > Some(25 * SECOND));
        set_paused(&mut world, false);
        world.exchange(ends, 10);
        assert_eq!(ends.map(|end| world.status(end).peer_silent_for), [None; 2]);
    }
}

#[test]
fn channel_lives_on_rdma_while_tcp_is_cut() {
    let config = Config::default().tuning(|tuning| tuning.peer_timeout(8 * SECOND));
    let (mut world, ends) = World::pair(&config);
    world.programs[1].process.isolate(true);
    world.run_for(40 * SECOND);
    world.exchange(ends, 10);
    assert_eq!(ends.map(|end| world.status(end).moves), [0, 0]);

    // The socket comes back, and can then take over.
    world.programs[1].process.isolate(false);
    world.run_for(20 * SECOND);
    world.programs[1].process.inject(Fault::LinkDown);
    world.exchange(ends, 10);
    assert_eq!(world.status(ends[0]).transport, Some(Transport::Tcp));
}

#[test]
fn live_peer_that_does_not_poll_is_never_dropped() {
    for (transport, sleeper) in
        TRANSPORTS.into_iter().flat_map(|transport| [(transport, 0), (transport, 1)])
    {
        let (mut world, ends) = World::pair(&requiring(transport));
        world.set_longest(300_000);
        world.exchange(ends, 10);
        ends.into_iter().for_each(|end| world.send(end, 300));
        world.step();
        world.programs[sleeper].stalled = true;
        world.run_for(120 * SECOND);
        world.programs[sleeper].stalled = false;
        world.exchange(ends, 10);
        assert_eq!(ends.map(|end| world.status(end).moves), [0, 0]);
    }
}

#[test]
fn keepalive_finds_a_dead_link_under_an_idle_channel() {
    let (mut world, ends) = World::pair(&Config::default());
    let others: Vec<_> = (0..20).map(|_| world.connect(0, 1)).collect();
    world.programs[0].process.inject(Fault::LinkDown);
    let all_on = |world: &World, transport| {
        others
            .iter()
            .chain([&ends])
            .flatten()
            .all(|&end| world.status(end).transport == Some(transport))
    };
    world.run_until(10 * SECOND, |world| all_on(world, Transport::Tcp));
    world.programs[0].process.inject(Fault::LinkUp);
    world.run_until(15 * SECOND, |world| all_on(world, Transport::Sim));
}

#[test]
fn either_end_can_hold_a_channel_on_tcp_in_mid_transfer() {
    let (mut world, ends) = World::pair(&Config::default());
    world.set_longest(200_000);
    for (program, channel) in ends {
        for (held, transport) in [(true, Transport::Tcp), (false, Transport::Sim)] {
            ends.into_iter().for_each(|end| world.send(end, 100));
            (0..20).for_each(|_| world.step());
            world.programs[program].call().hold_on_tcp(channel, held).unwrap();
            world.run_until(SECOND, |world| {
                world.has_delivered(ends)
                    && ends.iter().all(|&end| world.end(end).moves.last() == Some(&Some(transport)))
            });
            assert_eq!(world.status(ends[0]).reason.contains("on TCP"), held);
        }
    }
}

#[test]
fn required_transport_is_waited_for_and_never_replaced() {
    let (mut world, ends @ [near, _]) = World::pair(&requiring(Transport::Sim));
    assert!(world.programs[0].call().hold_on_tcp(near.1, true).is_err());
    world.programs[0].process.inject(Fault::LinkDown);
    world.send(near, 10);
    world.run_for(4 * SECOND);
    assert_eq!(world.end(ends[1]).received, 0);
    world.programs[0].process.inject(Fault::LinkUp);
    world.exchange(ends, 10);
    assert_eq!(world.end(near).moves, [None, Some(Transport::Sim)]);

    world.programs[0].process.inject(Fault::LinkDown);
    world.send(near, 10);
    world.run_until(15 * SECOND, |world| world.end(near).closed);
    let error = world.status(near).error.unwrap().to_string();
    assert!(
        error.contains("check the link") && error.contains("SLIPRING_TRANSPORT=auto"),
        "{error}"
    );
}

#[test]
fn broken_socket_is_resumed_with_its_own_backend_behind_a_load_balancer() {
    for adapter in [None, Some(Profile::roce())] {
        let (mut world, front) = (World::new(3), World::address(99));
        let [client, one, two] = [(); 3].map(|()| world.start(adapter.clone(), &Config::default()));
        world.simulation.balance(front, &[one, two].map(World::address));
        let channels: Vec<_> = (0..6).map(|_| world.connect_at(client, front)).collect();
        assert!([one, two].iter().all(|&backend| !world.programs[backend].ends.is_empty()));
        for _ in 0..30 {
            channels.iter().flatten().for_each(|&end| world.send(end, 20));
            world.step();
            world.simulation.cut_socket();
            world.run_for(SECOND);
        }
        world.run_until(SECOND, |world| channels.iter().all(|&ends| world.has_delivered(ends)));
        assert_eq!(world.places().len(), 12, "no backend took a resume for a new channel");
    }
}

#[test]
fn close_succeeds_once_the_peer_holds_everything_even_if_it_reads_nothing() {
    for transport in TRANSPORTS {
        let (mut world, [near, far]) = World::pair(&requiring(transport));
        world.programs[far.0].pause(far.1, true);
        world.send(near, 100_000);
        world.run_for(SECOND / 2);
        let sent = world.end(near).sent;
        assert!(matches!(
            world.programs[0].call().try_close(near.1).unwrap_err().error,
            Error::WouldBlock
        ));
        world.run_until(SECOND, |world| world.end(near).closed);
        world.programs[0].call().try_close(near.1).unwrap();
        world.programs[0].process.kill();

        world.run_for(5 * SECOND);
        world.programs[far.0].pause(far.1, false);
        assert!(world.end(far).received == sent && world.end(far).finished, "{transport}");
    }
}

#[test]
fn dropped_context_still_delivers_and_then_leaves_nothing() {
    for transport in TRANSPORTS {
        let mut world = World::new(1);
        let [server, client] =
            [(); 2].map(|()| world.start(Some(Profile::roce()), &requiring(transport)));
        let [near, far] = world.connect(client, server);
        world.send(near, 200);
        world.programs.pop();
        world.run_until(SECOND, |world| world.end(far).finished && world.end(far).closed);
        assert_eq!(world.end(far).received, 200);
        assert!(matches!(
            world.programs[server].call().try_send(far.1, b"late"),
            Err(Error::PeerClosed)
        ));
        world.run_for(SECOND);
        assert_eq!(world.simulation.network().census().queue_pairs, 0);
    }
}

#[test]
fn bad_live_setting_is_refused_by_name_and_changes_nothing() {
    let (mut world, ends @ [near, far]) = World::pair(&Config::default());
    let context = world.programs[far.0].call();
    let error =
        context.tune(|tuning| tuning.window_bytes(1 << 20).peer_timeout(SECOND)).unwrap_err();
    assert_eq!(error.to_string(), "peer_timeout is 1s, but must be from 3s to 1 hour");
    context.tune(|tuning| tuning.window_bytes(8 << 10)).unwrap();
    world.exchange(ends, 3000);
    world.programs[far.0].pause(far.1, true);
    world.send(near, 3000);
    world.run_for(SECOND);
    assert!(world.status(far).unread_bytes <= 10 << 10);
}

#[test]
fn idle_shared_ring_is_not_used_again_while_a_message_in_it_is_unread() {
    let (mut world, [near, far]) = World::pair(&requiring(Transport::Shm));
    world.programs[far.0].pause(far.1, true);
    let messages = [vec![1; 100], vec![2; 100 << 10], vec![3; 100]];
    for (message, pause) in messages.iter().zip([0, 5, 1]) {
        world.programs[near.0].call().try_send(near.1, message).unwrap();
        world.run_for(pause * SECOND);
    }
    for message in messages {
        assert!(world.programs[far.0].call().try_recv(far.1).unwrap().unwrap().to_vec() == message);
    }
}

#[test]
fn send_that_blocks_while_connecting_is_followed_by_writable() {
    for transport in TRANSPORTS {
        let mut world = World::new(1);
        let [client, server] =
            [(); 2].map(|()| world.start(Some(Profile::roce()), &requiring(transport)));
        let (_, channel) = world.dial(client, World::address(server));
        assert!(matches!(
            world.programs[client].call().try_send(channel, b""),
            Err(Error::WouldBlock)
        ));
        world.programs[client].stalled = true;
        for steps in 0.. {
            assert!(steps < 10_000, "no Writable came on {transport}");
            world.step();
            if world.programs[client].call().poll().unwrap() == Some(Event::Writable(channel)) {
                break;
            }
        }
    }
}

#[test]
fn peer_that_does_not_poll_while_connecting_is_waited_for() {
    for (transport, sleeper) in
        TRANSPORTS.into_iter().flat_map(|transport| [(transport, 0), (transport, 1)])
    {
        let mut world = World::new(1);
        let [client, server] =
            [(); 2].map(|()| world.start(Some(Profile::roce()), &requiring(transport)));
        let near = world.dial(client, World::address(server));
        world.programs[sleeper].stalled = true;
        world.run_for(60 * SECOND);
        world.programs[sleeper].stalled = false;
        world.run_until(SECOND, |world| world.end(near).connected && world.places().len() == 2);
        world.exchange(world.places().try_into().unwrap(), 10);
    }
}

#[test]
fn dead_link_does_not_keep_the_cap_from_other_channels() {
    let (mut world, config) =
        (World::new(1), Config::default().tuning(|tuning| tuning.max_outstanding(4)));
    let [sink, doomed, sound] = [(); 3].map(|()| world.start(Some(Profile::roce()), &config));
    let ([stuck, _], ends) = (world.connect(doomed, sink), world.connect(sound, sink));
    world.programs[doomed].call().try_send(stuck.1, &vec![0; 8 << 20]).unwrap();
    world.run_until(SECOND, |world| world.programs[sink].context.usage().outstanding == 4);
    world.programs[doomed].process.inject(Fault::LinkDown);
    world.set_longest(200_000);
    world.send(ends[0], 100);
    world.stride = MILLISECOND;
    world.run_until(200 * MILLISECOND, |world| world.has_delivered(ends));
}
