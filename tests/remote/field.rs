//! The ways in which other libraries have corrupted memory.

use std::time::Duration;

use slipring_channel::remote::{Grant, News, Pool, Refusal, Region, Request, Rights, Span};
use slipring_channel::{Context, Error, Transport};

use crate::on_each_bed;
use crate::rig::{Bed, READ_WRITE, Rig, SECOND, pattern, refusal};

const KIB: usize = 1 << 10;

on_each_bed!(
    timed_out_read_is_quarantined_counted_and_reclaimed,
    abandoned_write_lands_its_own_bytes_or_none,
    late_read_never_sees_the_next_request,
    late_write_never_touches_pages_that_were_granted_again,
    revocation_lets_a_transfer_under_way_finish,
    notice_follows_every_stripe,
    notice_is_withheld_after_a_failure,
    lengths_around_two_and_four_gibibytes_are_never_cut,
    grant_of_an_earlier_connection_is_stale,
    changed_grant_and_bad_range_touch_nothing,
    end_of_the_channel_fails_requests_and_returns_all_memory,
    close_does_not_wait_for_a_borrower_that_never_stops,
);

fn timed_out_read_is_quarantined_counted_and_reclaimed(bed: Bed) {
    let (mut rig, pool) = (Rig::new(bed), Pool::new(256 * KIB).unwrap());
    let (memory, grant) = rig.lend(64 * KIB, Rights::READ);
    memory.write(0, &[0xee; 64 * KIB]);
    let ticket = rig.start(Request::read(grant, 0, pool.take(64 * KIB).unwrap()));
    let early =
        rig.borrower.call(|context, channel| context.try_complete(channel, ticket)).unwrap_err();
    assert!(
        matches!(early.error(), Error::WouldBlock)
            && early.may_have_landed()
            && early.into_region().is_none()
    );
    rig.borrower.call(|context, channel| context.abandon(channel, ticket));
    assert_eq!((rig.borrower.stats().quarantined_bytes, pool.available()), (64 * KIB, 192 * KIB));

    let mut rest = pool.take(192 * KIB).unwrap();
    rest.fill(7);
    assert!(pool.take(1).is_none());
    rig.run_until(|rig| rig.borrower.stats().quarantined_bytes == 0);
    assert!(rest.iter().all(|&byte| byte == 7));
    assert_eq!(pool.available(), 64 * KIB);
}

fn abandoned_write_lands_its_own_bytes_or_none(bed: Bed) {
    let (mut rig, pool) = (Rig::new(bed), Pool::mappable(32 * KIB).unwrap());
    let (memory, grant) = rig.lend(16 * KIB, READ_WRITE);
    for steps in 0..24 {
        let mut source = pool.take(16 * KIB).unwrap();
        source.fill(1);
        let ticket = rig.submit(Request::write(grant, 0, source));
        (0..steps).for_each(|_| rig.step());
        rig.borrower.call(|context, channel| context.abandon(channel, ticket));
        let others = Vec::from_iter(std::iter::from_fn(|| pool.take(16 * KIB)).map(|mut other| {
            other.fill(2);
            other
        }));
        rig.run_until(|rig| rig.borrower.stats().quarantined_bytes == 0);
        assert!(memory.view().chunks::<u8>().all(|byte| byte < 2));
        drop(others);
    }
    assert_eq!(pool.available(), 32 * KIB);
}

/// A client has put request A in its memory, and the server has been slow to fetch it.
fn late_read_never_sees_the_next_request(bed: Bed) {
    let (mut rig, pool) = (Rig::new(bed), Pool::mappable(4 * KIB).unwrap());
    let lend = |rig: &mut Rig, byte| {
        let mut request = pool.take(4 * KIB).unwrap();
        request.fill(byte);
        rig.grant(&request.share(), Rights::READ)
    };
    let a = lend(&mut rig, b'A');
    (0..4).for_each(|_| rig.warm(a));
    rig.borrower.paused = true;
    rig.revoke(a, SECOND / 100);
    let b = lend(&mut rig, b'B');
    rig.run_for(SECOND / 50);

    let late = rig.start(Request::read(a, 0, vec![0; 4 * KIB]));
    rig.borrower.paused = false;
    let failed = rig.wait(late).unwrap_err();
    assert_eq!(failed.refusal(), Some(Refusal::Revoked));
    assert!(!failed.into_region().unwrap().contains(&b'B'));
    assert_eq!(
        *rig.run(Request::read(b, 0, vec![0; 4 * KIB])).unwrap().region.unwrap(),
        [b'B'; 4 * KIB]
    );
    rig.assert_channel_survives();
}

fn late_write_never_touches_pages_that_were_granted_again(bed: Bed) {
    let (mut rig, pool) = (Rig::new(bed), Pool::new(64 * KIB).unwrap());
    let (bystander, other) = rig.lend(KIB, READ_WRITE);
    let pages = pool.take(64 * KIB).unwrap().share();
    let first = rig.grant(&pages, READ_WRITE);
    rig.warm(first);

    rig.borrower.paused = true;
    let asked =
        rig.owner.call(|context, channel| context.try_revoke(channel, first, 1000 * SECOND));
    assert_eq!(
        asked.is_err(),
        rig.bed.has_adapter(),
        "only an adapter can write without the owner"
    );
    assert_eq!(pages.is_unique(), !rig.bed.has_adapter());
    assert_eq!(rig.owner.stats().revoking_bytes > 0, rig.bed.has_adapter());
    rig.revoke(first, Duration::ZERO);
    let mut pages = pages.try_into_region().unwrap();
    pages.fill(5);
    let pages = pages.share();
    let second = rig.grant(&pages, READ_WRITE);
    rig.run_for(SECOND / 50);

    let innocent = rig.submit(Request::write(other, 0, vec![9; KIB]));
    let late = rig.start(Request::write(first, 0, vec![1; 64 * KIB]));
    rig.borrower.paused = false;
    assert_eq!(refusal(rig.wait(late)), Some(Refusal::Revoked));
    rig.wait(innocent).unwrap();
    assert_eq!(
        (pages.view().to_vec(), bystander.view().to_vec()),
        (vec![5; 64 * KIB], vec![9; KIB])
    );
    rig.run(Request::write(second, 0, vec![6])).unwrap();
    rig.assert_channel_survives();
}

fn revocation_lets_a_transfer_under_way_finish(bed: Bed) {
    let mut rig = Rig::new(bed);
    let (memory, grant) = rig.lend(200 * KIB, READ_WRITE);
    // The first write of a size waits for a buffer to be registered.
    rig.run(Request::write(grant, 0, vec![0; 200 * KIB])).unwrap();
    let ticket = rig.start(Request::write(grant, 0, pattern(1, 200 * KIB)));
    rig.revoke(grant, 1000 * SECOND);
    let settled = memory.try_into_region().unwrap();
    let before = settled.to_vec();
    let landed = rig.wait(ticket).is_ok();
    assert!(*settled == before, "it changed after the revocation");
    assert!(
        landed == rig.bed.has_adapter()
            && before == if landed { pattern(1, 200 * KIB) } else { vec![0; 200 * KIB] }
    );
    assert_eq!(rig.borrower.stats().queue_pairs, if landed { 4 } else { 0 });
}

fn notice_follows_every_stripe(bed: Bed) {
    let mut rig = Rig::new(bed);
    let (memory, grant) = rig.lend(1536 * KIB, READ_WRITE);
    for round in 0..3 {
        let stripes = (0..24).map(|index| Span {
            local: index * 64 * KIB,
            remote: (23 - index as u64) << 16,
            len: 64 * KIB,
        });
        let bytes = pattern(round, 1536 * KIB);
        let expected = Vec::from_iter(bytes.chunks(64 * KIB).rev().flatten().copied());
        rig.submit(Request::write_spans(grant, stripes.collect(), bytes));
        rig.submit(Request::notify(grant, round));
        rig.run_until(|rig| rig.owner.news.contains(&News::Notified(grant)));
        assert!(memory.view().to_vec() == expected);
        rig.owner.news.clear();
        assert_eq!(
            rig.owner.call(|context, channel| context.try_notified(channel, grant)).unwrap(),
            round
        );
    }
}

fn notice_is_withheld_after_a_failure(bed: Bed) {
    let mut rig = Rig::new(bed);
    // The borrower has the grant before it has heard of it from the owner.
    let grant = rig.grant(&Region::new(KIB).unwrap().share(), READ_WRITE);
    assert!(rig.try_submit(Request::write(grant, 1, vec![0; KIB])).is_err());
    rig.run_for(SECOND / 20);
    assert_eq!(refusal(rig.run(Request::notify(grant, 1))), Some(Refusal::Incomplete));
    let dropped = rig.submit(Request::write(grant, 0, vec![0; KIB]));
    rig.borrower.call(|context, channel| context.abandon(channel, dropped));
    assert_eq!(refusal(rig.run(Request::notify(grant, 2))), Some(Refusal::Incomplete));
    rig.run(Request::notify(grant, 3)).unwrap();
    assert_eq!(rig.owner.call(|context, channel| context.try_notified(channel, grant)).unwrap(), 3);
    assert!(matches!(
        rig.owner.call(|context, channel| context.try_notified(channel, grant)),
        Err(Error::WouldBlock)
    ));
}

fn lengths_around_two_and_four_gibibytes_are_never_cut(bed: Bed) {
    // A real adapter would pin it all, so there only the checks are tried.
    let len: u64 =
        if matches!(bed, Bed::Real(Transport::Verbs)) { 1 << 20 } else { (1 << 32) + 4096 };
    let mut rig = Rig::new(bed);
    let (memory, grant) = rig.lend(len as usize, READ_WRITE);
    assert_eq!(Grant::from_bytes(grant.to_bytes()).len(), len);
    for edge in [1 << 31, 1 << 32, len, u64::MAX] {
        let written = rig.run(Request::write(grant, edge - 4, pattern(edge, 8)));
        if edge < len {
            written.unwrap();
            assert_eq!(memory.view().get(edge as usize - 4, 8).unwrap().to_vec(), pattern(edge, 8));
        } else {
            assert_eq!(refusal(written), Some(Refusal::OutOfRange));
        }
        let too_long = vec![Span { local: 0, remote: 0, len: (edge as usize).saturating_add(4) }];
        assert_eq!(
            refusal(rig.run(Request::write_spans(grant, too_long, vec![1; 8]))),
            Some(Refusal::OutOfRange)
        );
    }
    assert_eq!(memory.view().read(0), Some(0_u64));
}

/// The new owner's first grant has the same number, and in the simulator the same address and key too.
fn grant_of_an_earlier_connection_is_stale(bed: Bed) {
    let old = Rig::new(bed.clone()).lend(KIB, READ_WRITE).1;
    let mut rig = Rig::new(if let Bed::Sim(seed, profiles) = bed {
        Bed::Sim(seed + 100, profiles)
    } else {
        bed
    });
    let memory = Region::new(KIB).unwrap().share();
    let new = rig.grant(&memory, READ_WRITE);
    assert_eq!(old.to_bytes()[8..], new.to_bytes()[8..]);
    // Before the owner has been heard, and after.
    for _ in 0..2 {
        assert_eq!(refusal(rig.run(Request::write(old, 0, vec![1]))), Some(Refusal::Stale));
    }
    assert!(rig.owner.call(|context, channel| context.try_revoke(channel, old, SECOND)).is_err());
    assert_eq!(*rig.run(Request::read(new, 0, vec![1])).unwrap().region.unwrap(), [0]);
}

fn changed_grant_and_bad_range_touch_nothing(bed: Bed) {
    let mut rig = Rig::new(bed);
    let memory = Region::new(3 * KIB).unwrap().share();
    let grant = rig.grant(&memory.slice(KIB..2 * KIB), Rights::READ | Rights::ATOMIC);
    let changed = |index: usize, byte| {
        let mut bytes = grant.to_bytes();
        bytes[index] = byte;
        Grant::from_bytes(bytes)
    };
    let span = |local, remote| Span { local, remote, len: 8 };
    for (request, expected) in [
        (Request::write(grant, 0, vec![1]), Refusal::Forbidden),
        (Request::read(grant, KIB as u64, vec![1]), Refusal::OutOfRange),
        (Request::read_spans(grant, vec![span(0, 0), span(1, 0)], vec![1; 8]), Refusal::OutOfRange),
        (Request::read_spans(grant, vec![span(usize::MAX, 0)], vec![1; 8]), Refusal::OutOfRange),
        (Request::fetch_add(grant, 4, 1), Refusal::Misaligned),
        (Request::fetch_add(changed(8, 77), 0, 1), Refusal::Stale),
        (Request::fetch_add(changed(18, 1), KIB as u64, 1), Refusal::Stale),
        (Request::write(changed(24, 0xff), 0, vec![1]), Refusal::Stale),
    ] {
        let failed = rig.run(request).unwrap_err();
        assert_eq!((failed.refusal(), failed.may_have_landed()), (Some(expected), false));
    }
    assert_eq!(memory.view().to_vec(), [0; 3 * KIB]);
    let odd = rig
        .owner
        .call(|context, channel| context.grant(channel, &memory.slice(1..), Rights::ATOMIC));
    assert!(matches!(odd, Err(Error::Remote(Refusal::Misaligned))));
}

fn end_of_the_channel_fails_requests_and_returns_all_memory(bed: Bed) {
    let (mut rig, pool) = (Rig::new(bed), Pool::new(2048 * KIB).unwrap());
    let (memory, grant) = rig.lend(1024 * KIB, READ_WRITE | Rights::ATOMIC);
    rig.owner.paused = true;
    let abandoned = rig.start(Request::read(grant, 0, pool.take(1024 * KIB).unwrap()));
    rig.borrower.call(|context, channel| context.abandon(channel, abandoned));
    rig.submit(Request::fetch_add(grant, 0, 1));
    let kept = rig.start(Request::write(grant, 0, pool.take(1024 * KIB).unwrap()));
    rig.owner
        .call(|context, channel| context.abort(channel, "enough").and_then(|()| context.transmit()))
        .unwrap();
    // On an adapter another thread destroys the queue pairs first.
    (rig.owner.paused, rig.borrower.paused) = (false, true);
    rig.run_until(|_| memory.is_unique());
    (rig.owner.paused, rig.borrower.paused) = (true, false);

    let failed = rig.wait(kept).unwrap_err();
    assert!(matches!(failed.error(), Error::Aborted(_) | Error::PeerGone), "{failed}");
    assert_eq!(failed.into_region().map(|region| region.len()), Some(1024 * KIB));
    assert_eq!(pool.available(), 2048 * KIB);
    rig.owner.paused = false;
    rig.run_until(|rig| {
        [&rig.owner, &rig.borrower].iter().all(|end| end.context.usage().queue_pairs == 0)
    });
}

fn close_does_not_wait_for_a_borrower_that_never_stops(bed: Bed) {
    let mut rig = Rig::new(bed);
    let (memory, grant) = rig.lend(64, Rights::READ | Rights::ATOMIC);
    for step in 0..100_000 {
        if step == 100 {
            rig.owner.call(|context, channel| context.release(channel));
        }
        if let Err(failed) = rig.try_submit(Request::fetch_add(grant, step % 8 * 8, 1)) {
            assert!(matches!(failed.error(), Error::PeerClosed | Error::PeerGone), "{failed}");
            return rig.run_until(|_| memory.is_unique());
        }
        rig.step();
    }
    panic!("the channel is still open");
}

/// On shared memory the server's first message can overtake its welcome, which takes the socket.
#[test]
fn client_that_has_read_a_message_can_grant_at_once() {
    let [mut server, mut client] = [(); 2].map(|()| Context::new().unwrap());
    let (address, memory) =
        (server.listen("127.0.0.1:0").unwrap(), Region::new(8).unwrap().share());
    for _ in 0..20 {
        let channel = client.connect(address).unwrap();
        let accepted = server.accept().unwrap();
        server.send(accepted, b"hello").unwrap();
        server.flush().unwrap();
        assert_eq!(client.recv(channel).unwrap().unwrap().to_vec(), b"hello");
        client.grant(channel, &memory, Rights::READ).unwrap();
    }
}
