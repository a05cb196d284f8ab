//! One-sided transfers under a policy.

use slipring_channel::policy::{Account, Rule};
use slipring_channel::remote::Request;
use slipring_tests::channels::config;

use crate::on_each_bed;
use crate::rig::{Bed, READ_WRITE, Rig, SECOND, pattern};

on_each_bed!(reads_and_writes_keep_to_a_limit);

fn reads_and_writes_keep_to_a_limit(bed: Bed) {
    const LEN: usize = 1_000_000;
    let mut rule = Rule::default();
    rule.rate = Some("4MB/s".parse().unwrap());
    let (account, transport) =
        (Account::fixed(rule), if let Bed::Real(transport) = bed { Some(transport) } else { None });
    let mut rig = Rig::with(
        bed,
        &config(transport).options(|options| options.policy(move |peer| account.gate(peer))),
    );
    let (memory, grant) = rig.lend(LEN, READ_WRITE);
    let started = rig.now();
    rig.run(Request::write(grant, 0, pattern(1, LEN))).unwrap();
    rig.run(Request::read(grant, 0, vec![0; LEN])).unwrap();
    let took = rig.now() - started;
    assert!(took > SECOND * 45 / 100 && memory.view().to_vec() == pattern(1, LEN), "{took:?}");
    // Each byte is paid for once, whichever path it takes.
    assert!(rig.simulation.is_none() || took < SECOND * 55 / 100, "{took:?}");
}
