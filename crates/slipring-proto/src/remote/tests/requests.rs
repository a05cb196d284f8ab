use proptest::prelude::*;

use super::pair::{LONGEST, Pair};
use crate::Error;
use crate::memory::{Budget, Meters};
use crate::remote::wire::MAX_PIECES;
use crate::remote::*;

fn refused(refusal: Refusal) -> Result<u64, Failure> {
    Err(Failure::Refused(refusal))
}

#[test]
fn notice_reaches_the_owner_only_behind_the_writes_before_it() {
    let mut pair = Pair::new();
    let (grant, memory) = pair.grant(&[0; 100], Rights::WRITE);
    pair.submit(grant, Action::Write, 0, &[5; 100]).unwrap();
    let notice = pair.submit(grant, Action::Notify(9), 0, &[]).unwrap();
    while pair.owner.next_notice(grant) != Ok(Some(9)) {
        pair.dispatch();
        assert!(pair.step_borrower() | pair.step_owner());
    }
    assert_eq!(memory.to_vec(0, 100), [5; 100]);
    pair.settle();
    assert_eq!(pair.result(notice), Ok(0));
}

#[test]
fn notice_is_withheld_once_after_a_request_that_was_refused() {
    let mut pair = Pair::new();
    let (grant, _) = pair.grant(&[0; 8], Rights::WRITE);
    assert_eq!(pair.submit(grant, Action::Write, 1, &[1; 8]), Err(Refusal::OutOfRange));
    let notices = [1, 2].map(|value| pair.submit(grant, Action::Notify(value), 0, &[]).unwrap());
    pair.settle();
    assert_eq!(notices.map(|ticket| pair.result(ticket)), [refused(Refusal::Incomplete), Ok(0)]);
    assert_eq!([(); 2].map(|()| pair.owner.next_notice(grant)), [Ok(Some(2)), Ok(None)]);
}

#[test]
fn notices_that_nobody_takes_are_bounded() {
    let mut pair = Pair::new();
    let (grant, _) = pair.grant(&[0], Rights::READ);
    let results = Vec::from_iter((0..1025).map(|value| {
        let ticket = pair.submit(grant, Action::Notify(value), 0, &[]).unwrap();
        pair.settle();
        pair.result(ticket)
    }));
    assert_eq!(results[1023..], [Ok(0), refused(Refusal::TooMany)]);
}

#[test]
fn atomics_give_what_the_word_held() {
    let mut pair = Pair::new();
    let (grant, memory) = pair.grant(&[0; 16], Rights::ATOMIC);
    assert_eq!(pair.submit(grant, Action::FetchAdd(1), 4, &[]), Err(Refusal::Misaligned));
    let tickets = [Action::FetchAdd(3), Action::CompareSwap(2, 8), Action::CompareSwap(3, 9)]
        .map(|action| pair.submit(grant, action, 8, &[]).unwrap());
    pair.settle();
    assert_eq!(tickets.map(|ticket| pair.result(ticket)), [Ok(0), Ok(3), Ok(3)]);
    assert_eq!(memory.to_vec(8, 8), 9_u64.to_ne_bytes());
}

#[test]
fn grant_that_overtakes_its_opening_works_and_one_never_made_is_stale() {
    let mut pair = Pair::new();
    let (first, _) = pair.grant(&[1], Rights::READ);
    let unknown = pair.submit(Grant { id: 9, ..first }, Action::Read, 0, &[0]).unwrap();
    pair.step_borrower();
    // The answer to that sync is already ahead of this grant's opening.
    let (second, _) = pair.grant(&[2], Rights::READ);
    let early = pair.submit(second, Action::Read, 0, &[0]).unwrap();
    pair.settle();
    assert_eq!(
        [unknown, early].map(|ticket| pair.result(ticket)),
        [refused(Refusal::Stale), Ok(0)]
    );
    let foreign = Grant { incarnation: 1, ..first };
    assert_eq!(pair.submit(foreign, Action::Read, 0, &[0]), Err(Refusal::Stale));
}

#[test]
fn owner_checks_what_a_faulty_borrower_does_not() {
    for (rights, offset, refusal) in
        [(Rights::READ, 0, Refusal::Forbidden), (Rights::WRITE, 1, Refusal::OutOfRange)]
    {
        let mut pair = Pair::new();
        let (grant, memory) = pair.grant(&[0; 8], rights);
        pair.settle();
        let forged = Grant { len: u64::MAX, rights: u8::MAX, ..grant };
        pair.borrower.grants.forge(grant, forged);
        let ticket = pair.submit(forged, Action::Write, offset, &[1; 8]).unwrap();
        pair.settle();
        assert_eq!((pair.result(ticket), memory.to_vec(0, 8)), (refused(refusal), vec![0; 8]));
    }
}

#[test]
fn abandoned_request_starts_no_more_and_holds_its_buffer_while_in_flight() {
    let mut pair = Pair::new();
    pair.window_bytes = LONGEST;
    let (grant, memory) = pair.grant(&[0; 2 * LONGEST], Rights::WRITE);
    pair.settle();
    let ticket = pair.submit(grant, Action::Write, 0, &[1; 2 * LONGEST]).unwrap();
    pair.dispatch();
    pair.borrower.requests.abandon(ticket);
    pair.dispatch();
    assert_eq!(pair.borrower.requests.quarantined_bytes(), 2 * LONGEST);
    pair.settle();
    assert_eq!(pair.borrower.requests.quarantined_bytes(), 0);
    assert_eq!(memory.to_vec(0, 2 * LONGEST), [[1; LONGEST], [0; LONGEST]].concat());
}

#[test]
fn end_of_the_channel_fails_requests_and_releases_grants() {
    let mut pair = Pair::new();
    let (grant, _) = pair.grant(&[0], Rights::READ);
    pair.settle();
    let ticket = pair.submit(grant, Action::Read, 0, &[0]).unwrap();
    pair.dispatch();
    pair.borrower.end();
    pair.owner.end();
    let finished = pair.borrower.requests.take_finished(ticket).unwrap();
    assert_eq!((finished.result, finished.started), (Err(Failure::Ended), true));
    assert_eq!(pair.owner.poll_released().unwrap().0, grant);
}

#[test]
fn grants_beyond_the_budget_work_without_a_record() {
    let mut pair = Pair::new();
    pair.budget = Budget::new(Meters::default(), 0, None);
    let grants = Vec::from_iter((0..2000).map(|_| pair.grant(&[4], Rights::READ).0));
    let [.., revoked, open] = grants[..] else { unreachable!() };
    pair.owner.revoke(revoked, None, &mut pair.from_owner).unwrap();
    pair.settle();
    assert!(pair.borrower.grants.keys(open.id).is_none());
    let tickets = [revoked, open].map(|grant| pair.submit(grant, Action::Read, 0, &[0]).unwrap());
    pair.settle();
    assert_eq!(tickets.map(|ticket| pair.result(ticket)), [refused(Refusal::Revoked), Ok(0)]);
}

#[test]
fn stale_duplicate_and_early_messages_are_errors() {
    let grant = Grant { incarnation: 77, id: 1, len: 8, rights: Rights::READ.bits() };
    let write = Operation { action: Action::Write, grant: 1, offset: 0, len: 8 };
    for (message, payload_len) in [
        (Message::Open(grant), 0),
        (Message::Close(2), 0),
        (Message::Synced, 0),
        (Message::Operation(write), 7),
        // It answers the read, which has not been sent.
        (Message::Done(Ok(0)), 8),
    ] {
        let mut pair = Pair::new();
        assert_eq!(pair.grant(&[0; 8], Rights::READ).0, grant);
        pair.settle();
        pair.submit(grant, Action::Read, 0, &[0; 8]).unwrap();
        pair.dispatch();
        let result = pair.receive(message, &vec![0; payload_len]);
        assert!(matches!(result, Err(Error::Protocol(_))), "{message:?}");
    }
}

#[test]
fn peer_that_passes_the_limit_on_unanswered_requests_is_cut_off() {
    let mut pair = Pair::new();
    let read = Message::Operation(Operation { action: Action::Read, grant: 1, offset: 0, len: 1 });
    let accepted = (0..2 * MAX_PIECES).take_while(|_| pair.receive(read, &[]).is_ok()).count();
    assert_eq!(accepted, MAX_PIECES + 2);
}

proptest! {
    /// However the two ends interleave, the requests act as if each had waited for the one before.
    #[test]
    fn overlapping_requests_take_effect_in_order(
        window_bytes in 0..100_usize,
        steps in prop::collection::vec((0..5_u8, 0..40_usize, 0..40_usize, any::<u8>()), 0..80),
    ) {
        let (mut pair, mut model, mut requests) = (Pair::new(), [0; 80], Vec::new());
        pair.window_bytes = window_bytes;
        let (grant, memory) = pair.grant(&model, Rights::READ | Rights::WRITE);
        for (step, offset, len, byte) in steps {
            match step {
                0 => _ = pair.dispatch(),
                1 => _ = pair.step_owner(),
                2 => _ = pair.step_borrower(),
                _ => {
                    let action = if step == 3 { Action::Read } else { Action::Write };
                    if action == Action::Write {
                        model[offset..][..len].fill(byte);
                    }
                    let ticket = pair.submit(grant, action, offset as u64, &vec![byte; len]).unwrap();
                    requests.push((ticket, model[offset..][..len].to_vec()));
                }
            }
            prop_assert!(pair.borrower.window.bytes() <= window_bytes.max(LONGEST));
        }
        pair.settle();
        for (ticket, expected) in requests {
            let Finished { buffer, result, .. } = pair.borrower.requests.take_finished(ticket).unwrap();
            prop_assert_eq!((result, buffer.to_vec(0, expected.len())), (Ok(0), expected));
        }
        prop_assert_eq!(memory.to_vec(0, model.len()), model);
    }
}
