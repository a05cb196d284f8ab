//! Remote memory on two rails.

use std::time::Duration;

use slipring_channel::remote::{Grant, Region, Request, Rights};
use slipring_channel::sim::{Fault, Profile, Switch};

use crate::rig::{Bed, READ_WRITE, Rig, SECOND, pattern};

const LEN: usize = 4 << 20;

/// Each rail is its bytes a second, and its delay in microseconds.
fn rig(seed: u64, rails: [(f64, u64); 2]) -> Rig {
    let profiles = rails.into_iter().zip(0..).map(|((rate, delay), subnet)| {
        let (mut profile, mut switch) = (Profile::roce(), Switch::default());
        (switch.bytes_per_second, switch.delay, switch.queue_bytes) =
            (rate, Duration::from_micros(delay), 16 << 20);
        (profile.subnet, profile.switch) = (subnet, Some(switch));
        profile
    });
    let mut rig = Rig::new(Bed::Sim(seed, profiles.collect()));
    rig.stride = SECOND / 20_000;
    rig
}

fn inject(rig: &Rig, adapter: usize, fault: Fault) {
    rig.borrower.process.as_ref().unwrap().inject_on(adapter, fault);
}

/// Writes all of a grant `count` times over, and returns the bytes a second.
fn write(rig: &mut Rig, grant: Grant, count: usize) -> f64 {
    let (started, source) = (rig.now(), Region::new(LEN).unwrap().share());
    let tickets =
        Vec::from_iter((0..count).map(|_| rig.submit(Request::write(grant, 0, source.clone()))));
    tickets.into_iter().for_each(|ticket| _ = rig.wait(ticket).unwrap());
    (count * LEN) as f64 / (rig.now() - started).as_secs_f64()
}

#[test]
fn slow_rail_gets_less_of_a_transfer() {
    for slow in [100e6, 20e6] {
        let mut rig = rig(0, [(100e6, 10), (slow, 10)]);
        let (_memory, grant) = rig.lend(LEN, READ_WRITE);
        write(&mut rig, grant, 4);
        let rate = write(&mut rig, grant, 8);
        assert!(rate > 0.9 * (100e6 + slow), "{rate} with {slow}");
    }
}

#[test]
fn notice_comes_only_after_the_stripes_on_a_delayed_rail_have_landed() {
    for seed in 0..4 {
        let mut rig = rig(seed, [(1e9, 2), (1e9, 2)]);
        let (memory, grant) = rig.lend(LEN, READ_WRITE);
        write(&mut rig, grant, 2);
        let delayed = seed as usize % 2;
        inject(&rig, delayed, Fault::LinkDown);
        rig.submit(Request::write(grant, 0, pattern(seed, LEN)));
        rig.submit(Request::notify(grant, 7));
        rig.run_for(SECOND / 5);
        let landed = memory.view().to_vec();
        assert!(landed != pattern(seed, LEN) && landed != vec![0; LEN], "each rail has stripes");
        assert!(rig.owner.call(|context, channel| context.try_notified(channel, grant)).is_err());
        inject(&rig, delayed, Fault::LinkUp);
        rig.wait_for_notice(grant);
        assert!(memory.view().to_vec() == pattern(seed, LEN));
    }
}

#[test]
fn notice_waits_for_stripes_that_an_adapter_has_acknowledged_but_not_placed() {
    for seed in 0..4 {
        let mut profiles = vec![Profile::roce(); 2];
        profiles[seed as usize / 2].write_lag = SECOND;
        let mut rig = Rig::new(Bed::Sim(seed, profiles));
        let (memory, grant) = rig.lend(LEN, Rights::WRITE);
        for round in 0..4 {
            rig.submit(Request::write(grant, 0, pattern(round, LEN)));
            rig.submit(Request::notify(grant, 7));
            rig.wait_for_notice(grant);
            assert!(memory.view().to_vec() == pattern(round, LEN));
        }
    }
}

#[test]
fn overlapping_writes_keep_their_order_when_one_is_stuck_on_a_rail_that_dies_and_returns() {
    for seed in 0..4 {
        let mut rig = rig(seed, [(100e6, 10), (100e6, 10)]);
        let (memory, grant) = rig.lend(LEN, READ_WRITE);
        write(&mut rig, grant, 2);
        let dead = seed as usize % 2;
        inject(&rig, dead, Fault::LinkDown);
        rig.stride = SECOND / 1000;
        let tickets =
            [1, 2, 3].map(|number| rig.submit(Request::write(grant, 0, pattern(number, LEN))));
        tickets.into_iter().for_each(|ticket| _ = rig.wait(ticket).unwrap());
        rig.run_for(5 * SECOND);
        assert_eq!((rig.borrower.stats().queue_pairs, rig.borrower.stats().message_bytes), (4, 0));

        inject(&rig, dead, Fault::LinkUp);
        rig.run_for(12 * SECOND);
        assert!(memory.view().to_vec() == pattern(3, LEN));
        rig.stride = SECOND / 20_000;
        write(&mut rig, grant, 2);
        assert!(write(&mut rig, grant, 4) > 180e6, "the rail is used again");
        rig.assert_channel_survives();
    }
}

#[test]
fn atomics_are_never_split_between_adapters_nor_repeated() {
    let mut rig = rig(0, [(1e9, 2), (1e9, 2)]);
    let (memory, grant) = rig.lend(LEN, Rights::READ | Rights::ADAPTER_ATOMIC);
    let posted = rig.borrower.stats().work_requests;
    rig.stride = SECOND / 100;
    for count in 0..8 {
        inject(&rig, count as usize % 2, Fault::FailAfterDelivery);
        assert_eq!(rig.run(Request::fetch_add(grant, 0, 1)).unwrap().previous, count);
    }
    rig.run_for(5 * SECOND);
    assert_eq!((memory.view().read(0), rig.borrower.stats().work_requests), (Some(8_u64), posted));
    assert!(rig.borrower.stats().reason.contains("several adapters"));
}

#[test]
fn grant_that_one_adapter_cannot_register_is_reached_through_the_other() {
    let mut profiles = vec![Profile::roce(); 2];
    profiles[1].capabilities.max_region_bytes = 128 << 10;
    let mut rig = Rig::new(Bed::Sim(0, profiles));
    for len in [LEN, 200 << 10, 200 << 10, 200 << 10, 200 << 10] {
        let (memory, grant) = rig.lend(len, READ_WRITE);
        rig.run(Request::write(grant, 0, pattern(1, len))).unwrap();
        assert!(memory.view().to_vec() == pattern(1, len));
    }
    assert_eq!(rig.borrower.stats().message_bytes, 0);
}
