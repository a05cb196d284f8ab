//! What a peer's grants and notices make a process hold stays within its budget.

use slipring_channel::remote::{Refusal, Region, Request, Rights};
use slipring_channel::sim::Profile;
use slipring_tests::channels::config;

use crate::rig::{Bed, READ_WRITE, Rig, SECOND, refusal};

#[test]
fn grants_that_the_budget_cannot_record_work_in_messages() {
    let config = config(None).memory_budget(1 << 20);
    let mut rig = Rig::with(Bed::Sim(0, vec![Profile::roce()]), &config);
    let (memory, first) = rig.lend(1500, READ_WRITE);
    let grants = Vec::from_iter((0..1500).map(|at| rig.grant(&memory.slice(at..=at), READ_WRITE)));
    rig.run_until(|rig| rig.borrower.stats().reason.contains("memory_budget"));
    rig.run_for(SECOND);

    rig.run(Request::write(first, 0, vec![1])).unwrap();
    assert_eq!(rig.borrower.stats().message_bytes, 0);
    let [.., unused, used] = grants[..] else { unreachable!() };
    rig.run(Request::write(used, 0, vec![7])).unwrap();
    assert_eq!((memory.view().read(1499), rig.borrower.stats().message_bytes), (Some(7_u8), 1));
    for grant in [unused, used] {
        // Only the borrower's answer can end this before the rig gives up.
        rig.revoke(grant, 1000 * SECOND);
        assert_eq!(refusal(rig.run(Request::write(grant, 0, vec![8]))), Some(Refusal::Revoked));
    }
    rig.assert_channel_survives();
}

#[test]
fn notices_beyond_the_budget_are_refused_until_some_are_taken() {
    let mut rig = Rig::with(Bed::Sim(0, Vec::new()), &config(None).memory_budget(128 << 10));
    let memory = Region::new(1).unwrap().share();
    let grants = Vec::from_iter((0..100).map(|_| rig.grant(&memory, Rights::READ)));
    let round = |rig: &mut Rig| {
        let tickets = Vec::from_iter(grants.iter().map(|&to| rig.submit(Request::notify(to, 0))));
        let results = Vec::from_iter(tickets.into_iter().map(|ticket| rig.wait(ticket)));
        results.into_iter().find_map(|result| result.err()?.refusal())
    };
    assert_eq!((0..300).find_map(|_| round(&mut rig)), Some(Refusal::TooMany));
    for &grant in &grants {
        while rig.owner.call(|context, channel| context.try_notified(channel, grant)).is_ok() {}
    }
    assert_eq!(round(&mut rig), None);
}
