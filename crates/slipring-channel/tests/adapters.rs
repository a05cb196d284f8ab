//! Channels on the profiles of real adapters, and on hosts whose adapters change.

mod common;

use common::{End, Place, SECOND, World, rail};
use slipring_channel::sim::{CallTimes, Profile};
use slipring_channel::{Config, Transport};

fn connect(config: &Config, hosts: [Vec<Profile>; 2]) -> (World, [Place; 2]) {
    let mut world = World::new(1);
    let [client, server] = hosts.map(|adapters| world.start(adapters, config));
    let ends = world.connect(client, server);
    (world, ends)
}

fn working_ports(world: &World, end: Place) -> Vec<String> {
    let paths = world.status(end).paths.into_iter();
    paths.filter(|path| path.trouble.is_none()).map(|path| path.port).collect()
}

#[test]
fn each_family_carries_messages_streams_and_one_channel_after_another() {
    let configs = [
        Config::default(),
        Config::default().shared_receives(true),
        Config::default().carrying_streams(),
    ];
    for (profile, config) in Profile::families()
        .iter()
        .flat_map(|profile| configs.iter().map(move |config| (profile, config)))
    {
        let mut world = World::new(1);
        let [client, server] = [(); 2].map(|()| world.start([profile.clone()], config));
        world.set_longest(200_000);
        for _ in 0..3 {
            let ends = world.connect(client, server);
            world.exchange(ends, 100);
            let status = world.status(ends[0]);
            assert_eq!(status.transport, Some(Transport::Sim), "{profile:?} {status:?}");
            assert_eq!(world.end(ends[0]).moves, [], "{profile:?} {status:?}");
            for (program, channel) in ends {
                world.programs[program].call().release(channel);
                world.programs[program].ends.remove(&channel);
            }
            world.run_for(SECOND);
        }
        world.assert_lawful();
    }
}

#[test]
fn efa_is_passed_over_with_a_reason() {
    let (mut world, ends) = connect(&Config::default(), [(); 2].map(|()| vec![Profile::efa()]));
    world.exchange(ends, 10);
    let status = world.status(ends[0]);
    assert_eq!(status.transport, Some(Transport::Tcp));
    assert!(status.reason.contains("no reliable connections"), "{status:?}");

    let (world, ends) =
        connect(&Config::default(), [(); 2].map(|()| vec![Profile::efa(), Profile::mlx5_roce()]));
    assert_eq!(working_ports(&world, ends[0]), ["sim1:1"]);
}

#[test]
fn ends_find_a_partition_of_both_or_say_that_there_is_none() {
    let status = |tables: [&[u16]; 2]| {
        let hosts = tables.map(|keys| {
            let mut profile = Profile::mlx5_infiniband();
            profile.partition_keys = keys.into();
            vec![profile]
        });
        let (mut world, ends) = connect(&Config::default(), hosts);
        world.exchange(ends, 10);
        world.status(ends[0])
    };
    for tables in [
        [&[0x7fff, 0x8012][..], &[0xffff]],
        [&[0xffff], &[0x8012, 0x7fff]],
        [&[0x8020, 0x8012], &[0x8012]],
    ] {
        assert_eq!(status(tables).transport, Some(Transport::Sim), "{tables:x?}");
    }
    let refused = status([&[0x7fff], &[0x7fff]]);
    assert_eq!(refused.transport, Some(Transport::Tcp));
    assert!(refused.reason.contains("SLIPRING_PKEY"), "{refused:?}");
}

#[test]
fn running_channel_takes_up_a_new_adapter_and_outlives_a_removed_one() {
    let (mut world, ends) = connect(&Config::default(), [(); 2].map(|()| vec![rail(0)]));
    world.programs.iter().for_each(|program| program.process.add_adapter(rail(1)));
    world.run_until(60 * SECOND, |world| working_ports(world, ends[0]) == ["sim0:1", "sim1:1"]);

    ends.into_iter().for_each(|end| world.send(end, 1000));
    world.programs[1].process.remove_adapter(0);
    world.exchange(ends, 1000);
    world.run_for(10 * SECOND);
    assert_eq!(working_ports(&world, ends[0]), ["sim1:1"]);
    assert_eq!(world.status(ends[0]).transport, Some(Transport::Sim));
    world.assert_lawful();
}

#[test]
fn slow_calls_of_a_storm_of_channels_are_all_made_by_workers() {
    for (mut profile, shared) in
        [(Profile::mlx5_roce(), false), (Profile::mlx5_roce(), true), (Profile::irdma(), false)]
    {
        profile.call_times = CallTimes::HARDWARE;
        let (mut world, config) = (World::new(1), Config::default().shared_receives(shared));
        let [client, server] = [(); 2].map(|()| world.start([profile.clone()], &config));
        world.set_longest(200_000);
        (0..40).for_each(|_| _ = world.dial(client, World::address(server)));
        let count = |world: &World, has: fn(&End) -> bool| {
            world.places().into_iter().filter(|&end| has(world.end(end))).count()
        };
        let first = world.run_until(SECOND, |world| count(world, |end| end.connected) > 0);
        let rest = world.run_until(SECOND, |world| count(world, |end| end.connected) == 80);
        assert!(first < rest, "the first waited for the set-up of the others: {first:?}, {rest:?}");
        for end in world.places() {
            assert_eq!(world.status(end).transport, Some(Transport::Sim));
            world.send(end, 10);
        }
        world.run_until(SECOND, |world| count(world, |end| end.received == 10) == 80);
        world
            .places()
            .into_iter()
            .for_each(|(program, channel)| world.programs[program].call().release(channel));
        world.programs.iter_mut().for_each(|program| program.ends.clear());
        world.run_until(30 * SECOND, |world| world.simulation.network().locked_memory() == 0);
        assert!(world.simulation.network().call_time() > SECOND / 5);
        world.assert_lawful();
    }
}
