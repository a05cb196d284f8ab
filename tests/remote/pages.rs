//! One grant over scattered pages: the peer reaches those alone, and none changes once it has been given back.

use fastrand::Rng;
use slipring_channel::remote::{Grant, Pages, Pool, Refusal, Request, Rights, Shared};
use slipring_channel::sim::Fault;

use crate::on_each_bed;
use crate::rig::{Bed, READ_WRITE, Rig, SECOND, pattern, refusal};

on_each_bed!(
    peer_reaches_the_listed_pages_and_no_other,
    many_pages_are_lent_and_revoked_with_no_registration,
    own_scattered_pages_meet_a_contiguous_grant_with_no_copy,
);

/// A cache of `count` pages that holds a pattern.
fn cache(seed: u64, count: usize, page_bytes: usize) -> Shared {
    let mut region = Pool::new(count * page_bytes + 64).unwrap().take(count * page_bytes).unwrap();
    region.copy_from_slice(&pattern(seed, count * page_bytes));
    region.share()
}

/// Half of the numbers below `count`, in random order.
fn half_of(count: usize, random: &mut Rng) -> Vec<usize> {
    let mut numbers = Vec::from_iter(0..count);
    random.shuffle(&mut numbers);
    numbers[..count / 2].to_vec()
}

fn lend(rig: &mut Rig, pages: &Pages, rights: Rights) -> Grant {
    rig.owner
        .call(|context, channel| {
            context.report_news(channel).and_then(|()| context.grant_pages(channel, pages, rights))
        })
        .unwrap()
}

/// Requires that `cache` holds `before` outside the pages with these `numbers`.
fn assert_others_unchanged(cache: &Shared, before: &[u8], page_bytes: usize, numbers: &[usize]) {
    let after = cache.view().to_vec();
    let pages = after.chunks(page_bytes).zip(before.chunks(page_bytes)).enumerate();
    assert!(
        pages
            .into_iter()
            .all(|(number, (after, before))| after == before || numbers.contains(&number))
    );
}

fn peer_reaches_the_listed_pages_and_no_other(bed: Bed) {
    let (mut rig, mut random) = (Rig::new(bed), Rng::with_seed(1));
    for (ours_bytes, theirs_bytes) in [(4096, 4096), (24, 1000), (70_000, 4096)] {
        let len = 12 * theirs_bytes;
        let (theirs, numbers) = (cache(2, 24, theirs_bytes), half_of(24, &mut random));
        let (before, lent) =
            (theirs.view().to_vec(), theirs.pages(theirs_bytes, numbers.clone()).unwrap());
        let count = 2 * len.div_ceil(ours_bytes);
        let ours = cache(3, count, ours_bytes)
            .pages(ours_bytes, half_of(count, &mut random))
            .unwrap()
            .slice(..len);
        let grant = lend(&mut rig, &lent, READ_WRITE);
        assert_eq!((grant.len(), rig.owner.stats().lent_bytes), (len as u64, len as u64));

        rig.run(Request::read(grant, 0, ours.clone())).unwrap();
        assert!(ours.to_vec() == lent.to_vec());
        ours.write(0, &pattern(4, len));
        rig.run(Request::write(grant, 0, ours.clone())).unwrap();
        assert_eq!(
            refusal(rig.run(Request::write(grant, 1, ours.clone()))),
            Some(Refusal::OutOfRange)
        );
        assert_eq!(refusal(rig.run(Request::fetch_add(grant, 0, 1))), Some(Refusal::Forbidden));
        rig.revoke(grant, SECOND);
        assert_eq!(refusal(rig.run(Request::read(grant, 0, ours.clone()))), Some(Refusal::Revoked));
        assert!(lent.to_vec() == pattern(4, len) && lent.is_unique() && ours.is_unique());
        assert_others_unchanged(&theirs, &before, theirs_bytes, &numbers);

        let atomic =
            rig.owner.call(|context, channel| context.grant_pages(channel, &lent, Rights::ATOMIC));
        assert!(atomic.unwrap_err().to_string().contains("atomics need pages that lie together"));
    }
    assert_eq!(rig.owner.stats().lent_bytes, 0);
    rig.assert_channel_survives();
}

fn many_pages_are_lent_and_revoked_with_no_registration(bed: Bed) {
    let mut rig = Rig::new(bed);
    let (_, warm) = rig.lend(64, Rights::READ);
    let pages = cache(1, 20_000, 64).pages(64, (0..10_000).map(|number| 2 * number)).unwrap();
    let before = rig.owner.context.usage();
    let grant = lend(&mut rig, &pages, Rights::READ);
    let last = rig.run(Request::read(grant, 639_936, vec![0; 64])).unwrap().region.unwrap();
    assert_eq!(*last, pages.slice(639_936..).to_vec());
    // It is complete at once, with no word from the peer.
    rig.owner.call(|context, channel| context.try_revoke(channel, grant, SECOND)).unwrap();
    let after = rig.owner.context.usage();
    assert!(after.work_requests - before.work_requests < 20, "{before:?} {after:?}");
    assert!(after.locked_bytes < before.locked_bytes + pages.len() / 2, "{before:?} {after:?}");
    rig.revoke(warm, SECOND);
}

fn own_scattered_pages_meet_a_contiguous_grant_with_no_copy(bed: Bed) {
    let (mut rig, mut random) = (Rig::new(bed), Rng::with_seed(2));
    let (theirs, grant) = rig.lend(32 * 4096, READ_WRITE);
    let (cache, numbers) = (cache(5, 64, 4096), half_of(64, &mut random));
    let (before, ours) = (cache.view().to_vec(), cache.pages(4096, numbers.clone()).unwrap());
    let copied_bytes = rig.borrower.stats().copied_bytes;
    rig.submit(Request::write(grant, 0, ours.clone()));
    rig.submit(Request::notify(grant, 0));
    rig.wait_for_notice(grant);
    assert!(theirs.view().to_vec() == ours.to_vec());
    if rig.bed.has_adapter() {
        let stats = rig.borrower.stats();
        assert_eq!((stats.registered_bytes, stats.copied_bytes), (32 * 4096, copied_bytes));
    }
    theirs.write(0, &pattern(6, theirs.len()));
    rig.run(Request::read(grant, 0, ours.clone())).unwrap();
    assert!(ours.to_vec() == pattern(6, theirs.len()));
    assert_others_unchanged(&cache, &before, 4096, &numbers);
}

/// Each round lets a transfer get some way, strikes a rail, and then cancels at one end or the other. `SLIPRING_SEEDS` chooses others.
#[test]
fn no_page_changes_after_it_was_given_back_wherever_a_transfer_is_cancelled() {
    const PAGE_BYTES: usize = 12 << 10;
    let seeds = std::env::var("SLIPRING_SEEDS").unwrap_or("0..4".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for (index, bed) in Bed::simulated(first.parse().unwrap()..end.parse().unwrap()).enumerate() {
        let mut rig = Rig::new(bed);
        let mut random =
            Rng::with_seed(rig.simulation.as_ref().unwrap().network().random() ^ index as u64);
        rig.lend(64, Rights::READ);
        let (theirs, ours) = (cache(1, 32, PAGE_BYTES), cache(2, 32, PAGE_BYTES));
        let mut given_back = Vec::new();
        for steps in (0..24).map(|round| round * round / 4) {
            // Pages that lie together get a key, so the adapter moves them.
            let numbers =
                if random.bool() { half_of(32, &mut random) } else { Vec::from_iter(8..24) };
            let lent = theirs.pages(PAGE_BYTES, numbers).unwrap();
            let local = ours.pages(PAGE_BYTES, half_of(32, &mut random)).unwrap();
            let (grant, reads) = (lend(&mut rig, &lent, READ_WRITE), random.bool());
            let ticket = rig.start(if reads {
                Request::read(grant, 0, local.clone())
            } else {
                Request::write(grant, 0, local.clone())
            });
            (0..steps).for_each(|_| rig.step());
            let process =
                if random.bool() { &rig.owner } else { &rig.borrower }.process.clone().unwrap();
            let faults =
                [Fault::FailMidWrite, Fault::QueuePairsFatal, Fault::Hang, Fault::LinkDown];
            faults
                .get(random.usize(..10))
                .into_iter()
                .for_each(|&fault| process.inject_on(random.usize(..2), fault));

            let pages = if reads {
                rig.borrower.call(|context, channel| context.abandon(channel, ticket));
                rig.run_until(|_| local.is_unique());
                &local
            } else {
                rig.revoke(grant, [SECOND, SECOND / 1000][random.usize(..2)]);
                &lent
            };
            pages.write(0, &pattern(steps, pages.len()));
            given_back = [&theirs, &ours].map(|cache| cache.view().to_vec()).into();
            process.inject(Fault::LinkUp);
            rig.run_for(SECOND / 10);
            rig.borrower.call(|context, channel| context.abandon(channel, ticket));
            rig.revoke(grant, SECOND);
            rig.run_until(|_| local.is_unique());
            assert!(
                given_back == [&theirs, &ours].map(|cache| cache.view().to_vec()),
                "after {steps} steps"
            );
        }
        rig.run_for(10 * SECOND);
        assert!(given_back == [&theirs, &ours].map(|cache| cache.view().to_vec()));
    }
}
