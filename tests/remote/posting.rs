//! Which path a request takes, and how many work requests, doorbells and registrations that costs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use slipring_channel::Transport;
use slipring_channel::remote::{
    Grant, Pool, Posting, Refusal, Region, Request, Rights, Shared, Span, Stats,
};
use slipring_channel::sim::{CallTimes, Profile, Switch};
use slipring_fabric::Provider;
use slipring_verbs::{Port, Settings, Verbs};

use crate::on_each_bed;
use crate::rig::{Bed, READ_WRITE, Rig, SECOND, pattern, refusal};

on_each_bed!(
    window_and_policy_bound_what_is_in_flight,
    other_allocators_memory_is_used_in_place_and_given_back
);

macro_rules! on_adapters {
    ($($test:ident),*) => {$(
        mod $test {
            use super::*;

            #[test]
            fn sim() {
                super::$test(Bed::Sim(0, vec![Profile::roce()]));
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn verbs() {
                super::$test(Bed::Real(Transport::Verbs));
            }
        }
    )*};
}

on_adapters!(
    neighbours_merge_and_others_chain,
    scattered_pages_are_gathered_in_place_and_scattered_words_copied,
    long_buffer_is_registered_and_short_one_copied,
    grants_come_and_go_without_registering_more,
    owner_need_not_poll
);

fn set(rig: &mut Rig, posting: Posting) {
    rig.borrower.call(|context, channel| context.set_posting(channel, posting)).unwrap();
}

/// Writes a page at each offset, all at once. Returns the work requests and doorbells that that took.
fn write_pages(rig: &mut Rig, grant: Grant, offsets: impl Iterator<Item = u64>) -> (u64, u64) {
    let before = rig.borrower.stats();
    let tickets = Vec::from_iter(
        offsets.map(|offset| rig.submit(Request::write(grant, offset, pattern(offset, 4096)))),
    );
    tickets.into_iter().for_each(|ticket| _ = rig.wait(ticket).unwrap());
    let after = rig.borrower.stats();
    (after.work_requests - before.work_requests, after.doorbells - before.doorbells)
}

fn neighbours_merge_and_others_chain(bed: Bed) {
    // Where WRITEs can pass each other, or complete before they land, a READ ends each chain.
    let flushes = matches!(bed, Bed::Real(_)) && {
        let provider =
            Verbs::new(Port::open(&Settings::from_env().unwrap(), None).unwrap(), 8).unwrap();
        !(provider.capabilities().ordered_placement && provider.capabilities().acknowledged)
    };
    let mut rig = Rig::new(bed);
    let (memory, grant) = rig.lend(64 << 10, READ_WRITE);
    let pages = || [0, 1, 2, 3, 11, 10, 9, 8].into_iter().map(|page| page * 4096);
    for (merging, chaining, (requests, doorbells)) in
        [(false, false, (8, 8)), (false, true, (8, 1)), (true, false, (2, 2)), (true, true, (2, 1))]
    {
        memory.write(0, &[0; 64 << 10]);
        set(&mut rig, Posting::default().merging(merging).chaining(chaining));
        let expected = (requests + if flushes { doorbells } else { 0 }, doorbells);
        assert_eq!(write_pages(&mut rig, grant, pages()), expected);
        assert!(
            pages()
                .all(|at| memory.view().get(at as usize, 4096).unwrap().to_vec()
                    == pattern(at, 4096))
        );
    }
    let before = rig.borrower.stats().doorbells;
    rig.start(Request::write(grant, 0, vec![1]));
    assert_eq!(rig.borrower.stats().doorbells, before + 1, "a lone request waits for nothing");
}

fn scattered_pages_are_gathered_in_place_and_scattered_words_copied(bed: Bed) {
    let mut rig = Rig::new(bed);
    let (memory, grant) = rig.lend(64 << 10, READ_WRITE);
    let ours = Pool::new(1 << 20).unwrap().take(1 << 20).unwrap().share();
    // The first use of a pool waits for its registration, and that of a size for a buffer to copy through.
    for (len, is_warm) in [(4096, false), (16, false), (4096, true), (16, true)] {
        let spans = Vec::from_iter((0..12).map(|index| Span {
            remote: (index * len) as u64,
            local: (100 - 7 * index) * 4096,
            len,
        }));
        let expected = pattern(len as u64 + u64::from(is_warm), 12 * len);
        spans
            .iter()
            .for_each(|span| ours.write(span.local, &expected[span.remote as usize..][..len]));
        let before = rig.borrower.stats();
        rig.run(Request::write_spans(grant, spans.clone(), ours.clone())).unwrap();
        let after = rig.borrower.stats();

        ours.write(0, &vec![0; 1 << 20]);
        rig.run(Request::read_spans(grant, spans.clone(), ours.clone())).unwrap();
        assert!(memory.view().get(0, 12 * len).unwrap().to_vec() == expected);
        assert!(
            spans
                .iter()
                .flat_map(|span| ours.view().get(span.local, len).unwrap().to_vec())
                .eq(expected)
        );
        if is_warm {
            assert_eq!(
                after.copied_bytes - before.copied_bytes,
                if len == 16 { 12 * 16 } else { 0 }
            );
            assert!(after.work_requests - before.work_requests <= 4, "{before:?} {after:?}");
        }
    }
}

#[test]
fn burst_that_needs_several_doorbells_waits_for_no_timer() {
    let (mut profile, mut switch) = (Profile::roce(), Switch::default());
    switch.bytes_per_second = 50e9;
    profile.switch = Some(switch);
    let mut rig = Rig::new(Bed::Sim(0, vec![profile]));
    let (_memory, grant) = rig.lend(64 << 10, READ_WRITE);
    let ours = Pool::new(4096).unwrap().take(4096).unwrap().share();
    rig.run(Request::write(grant, 0, ours.clone())).unwrap();
    let before = rig.borrower.stats().work_requests;
    let spans = (0..100).map(|index| Span { local: 0, remote: 64 * index, len: 8 });
    rig.start(Request::write_spans(grant, spans.collect(), ours));
    assert_eq!(rig.borrower.stats().work_requests - before, 100);
}

#[test]
fn grant_that_is_revoked_while_its_registration_fails_comes_back() {
    for seed in 0..16 {
        let mut profile = Profile::irdma();
        profile.call_times = CallTimes::HARDWARE;
        let mut rig = Rig::new(Bed::Sim(seed, vec![profile]));
        rig.lend(4096, READ_WRITE);
        let network = rig.simulation.as_ref().unwrap().network().clone();
        network.limit_locked_memory(network.locked_memory() + 8192);
        // The short one's registration ends first.
        let memories = [4096, 16 << 20].map(|len| Region::new(len).unwrap().share());
        let grants = memories.each_ref().map(|memory| rig.grant(memory, READ_WRITE));
        rig.owner.call(|context, _| context.transmit()).unwrap();
        rig.revoke(grants[1], SECOND);
        assert!(memories[1].is_unique());
    }
}

fn window_and_policy_bound_what_is_in_flight(bed: Bed) {
    let mut rig = Rig::new(bed);
    let (_memory, grant) = rig.lend(256 << 10, READ_WRITE);
    set(&mut rig, Posting::default().window_bytes(16 << 10));
    let tickets = Vec::from_iter(
        (0..64).map(|page| rig.start(Request::write(grant, page << 12, vec![1; 4096]))),
    );
    assert_eq!(rig.borrower.stats().in_flight_bytes, 16 << 10);
    rig.run_until(|rig| {
        assert!(rig.borrower.stats().in_flight_bytes <= 16 << 10);
        rig.borrower.news.len() == tickets.len()
    });

    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    let one_at_a_time =
        move |in_flight, _| count.fetch_add(1, Relaxed) == usize::MAX || in_flight == 0;
    rig.borrower.call(|context, channel| context.set_admission(channel, one_at_a_time)).unwrap();
    let tickets = [0, 1, 2].map(|page| rig.start(Request::write(grant, page << 12, vec![1; 4096])));
    assert!(rig.borrower.stats().in_flight_bytes == 4096 && asked.load(Relaxed) > 0);
    tickets.into_iter().for_each(|ticket| _ = rig.wait(ticket).unwrap());
}

fn long_buffer_is_registered_and_short_one_copied(bed: Bed) {
    let mut rig = Rig::new(bed);
    let (memory, grant) = rig.lend(1 << 20, READ_WRITE);
    set(&mut rig, Posting::default().register_bytes(100_000));
    let locked = rig.borrower.context.usage().locked_bytes;
    for (len, copied, registered) in
        [(99_999, 99_999, 0), (100_000, 0, 100_000)].into_iter().cycle().take(40)
    {
        let before = rig.borrower.stats();
        rig.run(Request::write(grant, 0, pattern(1, len))).unwrap();
        let Stats { copied_bytes, registered_bytes, .. } = rig.borrower.stats();
        assert_eq!(
            (copied_bytes - before.copied_bytes, registered_bytes - before.registered_bytes),
            (copied, registered)
        );
        assert!(memory.view().get(0, len).unwrap().to_vec() == pattern(1, len));
    }
    assert!(
        rig.borrower.context.usage().locked_bytes < locked + 500_000,
        "used buffers stay pinned"
    );
}

fn grants_come_and_go_without_registering_more(bed: Bed) {
    // Soft-RoCE's windows reach their whole region, so there a part of a pool would not get one.
    let len = if matches!(bed, Bed::Sim(..)) { 4096 } else { 4 << 20 };
    // Each adapter would register the pool once.
    let (mut rig, pool) = (Rig::on_one_adapter(bed), Pool::new(4 << 20).unwrap());
    let (_memory, first) = rig.lend(8, READ_WRITE);
    // Grants that are long take a window on each queue pair. Each window runs through all its keys.
    for number in 0..if len == 4096 { 1100 } else { 300 } {
        let page = pool.take(len).unwrap().share();
        let grant = rig.grant(&page, Rights::WRITE);
        rig.run(Request::write(grant, 0, pattern(number, 64))).unwrap();
        assert!((4 << 20..6 << 20).contains(&rig.owner.context.usage().locked_bytes));
        rig.revoke(grant, 100 * SECOND);
        assert_eq!(page.try_into_region().unwrap()[..64], pattern(number, 64));
    }
    assert_eq!(rig.borrower.stats().message_bytes, 0);
    drop(pool);
    rig.revoke(first, SECOND);
    rig.run_until(|rig| rig.owner.context.usage().locked_bytes < 2 << 20);
}

fn owner_need_not_poll(bed: Bed) {
    let mut rig = Rig::on_one_adapter(bed);
    let (memory, grant) = rig.lend(16, READ_WRITE | Rights::ADAPTER_ATOMIC);
    rig.owner.paused = true;
    rig.run(Request::write(grant, 8, 5_u64.to_ne_bytes().to_vec())).unwrap();
    assert_eq!(rig.run(Request::fetch_add(grant, 8, 2)).unwrap().previous, 5);
    assert_eq!(rig.run(Request::compare_swap(grant, 8, 7, 9)).unwrap().previous, 7);
    assert_eq!(memory.view().read(8), Some(9_u64));
}

fn other_allocators_memory_is_used_in_place_and_given_back(bed: Bed) {
    struct Arena(Box<[u8]>, #[expect(dead_code, reason = "it is counted")] Arc<()>);

    impl AsMut<[u8]> for Arena {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0[3..]
        }
    }

    let (mut rig, alive) = (Rig::new(bed), Arc::new(()));
    let arena = || Arena(vec![4; 10_000].into(), alive.clone());
    let (theirs, ours) = (arena(), Pool::from_owner(arena()).unwrap());
    let address = theirs.0[3..].as_ptr();
    let memory = Region::from_owner(theirs).unwrap().share();
    let grant = rig.grant(&memory, READ_WRITE);
    rig.run(Request::write(grant, 9000, vec![5; 997])).unwrap();
    assert_eq!(
        *rig.run(Request::read(grant, 8999, ours.take(2).unwrap())).unwrap().region.unwrap(),
        [4, 5]
    );
    rig.revoke(grant, 100 * SECOND);
    assert_eq!(memory.try_into_region().unwrap().as_ptr(), address);
    drop(ours);
    rig.run_until(|_| Arc::strong_count(&alive) == 1);
}

#[test]
fn transfer_beyond_the_devices_limits_is_split_or_takes_another_path() {
    let mut profile = Profile::roce();
    (profile.capabilities.max_region_bytes, profile.capabilities.max_message_bytes) =
        (1 << 20, 100 << 10);
    let (mut rig, pool) = (Rig::new(Bed::Sim(0, vec![profile])), Pool::new(5 << 20).unwrap());
    let mut source = pool.take(5 << 20).unwrap();
    source.copy_from_slice(&pattern(1, 5 << 20));
    let (source, target) = (source.share(), Region::new(5 << 20).unwrap().share());
    for start in (0..5).map(|index| index << 20) {
        let grant = rig.grant(&target.slice(start..start + (1 << 20)), Rights::WRITE);
        rig.run(Request::write(grant, 0, source.slice(start..start + (1 << 20)))).unwrap();
    }
    assert!(target.view().to_vec() == pattern(1, 5 << 20));
    assert_eq!(rig.borrower.stats().message_bytes, 0);

    let whole = rig.grant(&target, Rights::READ);
    assert!(
        *rig.run(Request::read(whole, 0, vec![0; 5 << 20])).unwrap().region.unwrap()
            == pattern(1, 5 << 20)
    );
    let stats = rig.borrower.stats();
    assert!(
        stats.message_bytes == 5 << 20 && stats.reason.contains("from 1 to 1048576"),
        "{stats:?}"
    );
}

#[test]
fn mappable_pools_are_read_with_one_copy_and_private_memory_is_never_mapped() {
    let mut rig = Rig::new(Bed::Real(Transport::Shm));
    for mappable in [true, false] {
        let region = || {
            if mappable { Pool::mappable(4096) } else { Pool::new(4096) }
                .unwrap()
                .take(4096)
                .unwrap()
                .share()
        };
        let (ours, grant) = (region(), rig.grant(&region(), READ_WRITE));
        let mut both = || {
            let before = rig.borrower.stats().mapped_bytes;
            rig.run(Request::write(grant, 0, ours.clone())).unwrap();
            rig.run(Request::read(grant, 0, ours.clone())).unwrap();
            rig.borrower.stats().mapped_bytes - before
        };
        assert_eq!([both(), both(), both(), both()][3], if mappable { 4096 } else { 0 });
    }
}

/// The simulator takes a memfd for a dma-buf.
fn dma_buf(bytes: &[u8]) -> (Shared, std::fs::File) {
    let file = memfd_create("gpu", MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&file, 5000 + bytes.len() as u64).unwrap();
    fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    rustix::io::pwrite(&file, bytes, 5000).unwrap();
    assert!(Shared::dma_buf(file.try_clone().unwrap(), 5001, bytes.len()).is_err());
    (Shared::dma_buf(file.try_clone().unwrap(), 5000, bytes.len()).unwrap(), file.into())
}

#[test]
fn dma_buf_is_reached_by_adapters_alone() {
    for bed in
        [Bed::Sim(0, vec![Profile::roce()]), Bed::Real(Transport::Shm), Bed::Real(Transport::Tcp)]
    {
        let mut rig = Rig::new(bed);
        let ((source, _), (target, file)) = (dma_buf(&pattern(1, 300_000)), dma_buf(&[0; 400_000]));
        let grant = rig.grant(&target.slice(100_000..), READ_WRITE);
        let (written, read) = (
            rig.run(Request::write(grant, 0, source)),
            rig.run(Request::read(grant, 7, vec![0; 20])),
        );
        if rig.bed.has_adapter() {
            let mut landed = vec![0; 300_000];
            rustix::io::pread(&file, &mut landed[..], 105_000).unwrap();
            assert!(
                written.is_ok()
                    && landed == pattern(1, 300_000)
                    && *read.unwrap().region.unwrap() == landed[7..27]
            );
        } else {
            assert_eq!([refusal(written), refusal(read)], [Some(Refusal::Unreachable); 2]);
        }
        rig.revoke(grant, SECOND);
        assert!(target.is_unique() && target.try_into_region().is_err());
    }
}
