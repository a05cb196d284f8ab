//! What becomes of grants and requests when the path under them changes.

use slipring_channel::remote::{Refusal, Region, Request, Rights};
use slipring_channel::sim::{Fault, Profile};
use slipring_channel::{Config, Transport};

use crate::rig::{Bed, READ_WRITE, Rig, SECOND, pattern, refusal};

fn inject(rig: &Rig, fault: Fault) {
    rig.borrower.process.as_ref().unwrap().inject(fault);
}

fn grant_follows_the_channel_to_tcp_and_back(bed: Bed, mut switch: impl FnMut(&mut Rig, bool)) {
    let mut rig = Rig::with(bed, &slipring_tests::channels::config(None));
    let (memory, grant) = rig.lend(1 << 20, READ_WRITE);
    for (seed, broken) in [(1, true), (2, false)] {
        let ticket = rig.start(Request::write(grant, 0, pattern(seed, 1 << 20)));
        switch(&mut rig, broken);
        rig.wait(ticket).unwrap();
        assert!(memory.view().to_vec() == pattern(seed, 1 << 20));
        rig.run_until(|rig| rig.borrower.stats().queue_pairs == if broken { 0 } else { 4 });
        let before = rig.borrower.stats().message_bytes;
        rig.run(Request::read(grant, 0, vec![0; 100])).unwrap();
        assert_eq!(rig.borrower.stats().message_bytes - before, if broken { 100 } else { 0 });
    }
}

#[test]
fn grant_outlives_a_link_that_goes_down_and_comes_back() {
    for bed in Bed::simulated(0..2) {
        grant_follows_the_channel_to_tcp_and_back(bed, |rig, broken| {
            inject(rig, if broken { Fault::LinkDown } else { Fault::LinkUp })
        });
    }
}

#[test]
fn channel_that_is_held_on_tcp_uses_no_adapter() {
    grant_follows_the_channel_to_tcp_and_back(Bed::Sim(0, vec![Profile::roce()]), |rig, held| {
        rig.owner.call(|context, channel| context.hold_on_tcp(channel, held)).unwrap();
    });
}

#[test]
fn write_that_is_delayed_past_a_forced_revocation_never_lands() {
    for bed in Bed::simulated(0..8) {
        let mut rig = Rig::new(bed);
        let (memory, grant) = rig.lend(4096, READ_WRITE);
        inject(&rig, Fault::LinkDown);
        let late = rig.start(Request::write(grant, 0, vec![1; 4096]));
        rig.revoke(grant, SECOND / 10);
        // Its key is given out again at once.
        let again = rig.grant(&memory, READ_WRITE);
        rig.run_for(SECOND / 10);
        inject(&rig, Fault::LinkUp);
        let failed = rig.wait(late).unwrap_err();
        assert!(failed.refusal() == Some(Refusal::Revoked) && failed.may_have_landed());
        assert_eq!(
            *rig.run(Request::read(again, 0, vec![2; 4096])).unwrap().region.unwrap(),
            [0; 4096]
        );
    }
}

#[test]
fn atomic_is_never_done_twice() {
    for (rights, expected) in
        [(Rights::ADAPTER_ATOMIC, Some(Refusal::OutcomeUnknown)), (Rights::ATOMIC, None)]
    {
        let mut rig = Rig::new(Bed::Sim(0, vec![Profile::roce()]));
        let (memory, grant) = rig.lend(8, Rights::READ | rights);
        rig.run_for(SECOND / 10);
        inject(&rig, Fault::FailAfterDelivery);
        assert_eq!(
            rig.run(Request::fetch_add(grant, 0, 1)).err().and_then(|failed| failed.refusal()),
            expected
        );
        rig.run_for(5 * SECOND);
        assert_eq!(memory.view().read(0), Some(1_u64));
    }
}

#[test]
fn killed_owner_fails_every_request_and_frees_every_queue_pair() {
    let mut rig = Rig::new(Bed::Sim(0, vec![Profile::roce()]));
    let (_memory, grant) = rig.lend(8, Rights::READ | Rights::ATOMIC);
    rig.owner.paused = true;
    rig.owner.process.as_ref().unwrap().kill();
    // Until its context is dropped, its adapter answers as a paused process's would.
    let bystander = rig.simulation.as_ref().unwrap().process(None);
    rig.owner.context = bystander.context(&Config::default()).unwrap();
    assert_eq!(refusal(rig.run(Request::fetch_add(grant, 0, 1))), None);
    assert_eq!(rig.borrower.context.usage().queue_pairs, 0);
}

/// The owner's answer must not be lost behind its goodbye.
#[test]
fn notice_succeeds_although_the_owner_closes_at_once() {
    for bed in Bed::simulated(0..8).chain([Transport::Shm, Transport::Tcp].map(Bed::Real)) {
        let mut rig = Rig::new(bed);
        let (_memory, grant) = rig.lend(8, READ_WRITE);
        let ticket = rig.start(Request::notify(grant, 1));
        rig.wait_for_notice(grant);
        rig.owner.call(|context, channel| context.release(channel));
        rig.wait(ticket).unwrap();
        rig.run_until(|rig| rig.owner.context.usage().channels == 0);
    }
}

#[test]
fn first_use_during_an_outage_does_not_end_a_channel_that_requires_verbs() {
    for seed in 0..16 {
        let mut rig = Rig::with(
            Bed::Sim(seed, vec![Profile::roce()]),
            &slipring_tests::channels::config(Transport::Verbs),
        );
        inject(&rig, Fault::LinkDown);
        let grant = rig.grant(&Region::new(8).unwrap().share(), READ_WRITE);
        (0..8 * seed).for_each(|_| rig.step());
        rig.simulation.as_ref().unwrap().cut_socket();
        rig.run_for(3 * SECOND);
        inject(&rig, Fault::LinkUp);
        rig.run(Request::write(grant, 0, vec![1])).unwrap();
    }
}

#[test]
fn notice_follows_its_write_while_only_the_messages_are_on_tcp() {
    for seed in 0..4 {
        let mut profile = Profile::roce();
        profile.write_lag = 100 * SECOND;
        let config = slipring_tests::channels::config(None);
        let mut rig = Rig::with(Bed::Sim(seed, vec![profile]), &config);
        let (memory, grant) = rig.lend(4096, READ_WRITE);
        for round in 0..8 {
            // The first notice breaks the queue pair that carries messages, and spares the others.
            inject(&rig, Fault::FailAfterDelivery);
            rig.run(Request::notify(grant, 0)).unwrap();
            rig.wait_for_notice(grant);
            rig.submit(Request::write(grant, 0, pattern(round, 4096)));
            rig.submit(Request::notify(grant, 1));
            rig.wait_for_notice(grant);
            assert!(memory.view().to_vec() == pattern(round, 4096));
        }
    }
}
