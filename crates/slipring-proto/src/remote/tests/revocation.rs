use std::time::Duration;

use super::pair::Pair;
use crate::remote::*;

const PATIENCE: Duration = Duration::from_secs(1);
const FIRST: QueuePairId = QueuePairId { index: 0, generation: 1 };
const KEY: Key = Key { address: 4096, rkey: 7, atomics: false };

/// A pair with one queue pair, and a grant whose key the owner has made with `outcome`.
fn with_key(outcome: KeyOutcome) -> (Pair, Grant) {
    let mut pair = Pair::new();
    pair.owner.handle_connected(FIRST, 0, &mut pair.from_owner);
    let (grant, _) = pair.grant(&[0; 8], Rights::WRITE);
    assert!(matches!(pair.owner.poll_key_task(0), Some(KeyTask::Make(asked, _)) if asked == grant));
    pair.owner.handle_key_outcome(0, outcome, &mut pair.from_owner);
    (pair, grant)
}

/// The same with a memory window, through which a write is in flight.
fn with_write_in_flight() -> (Pair, Grant, Piece) {
    let (mut pair, grant) = with_key(KeyOutcome::Binding(KEY));
    pair.owner.handle_key_completion(0, grant.id, &mut pair.from_owner);
    pair.settle();
    pair.submit(grant, Action::Write, 0, &[1; 8]).unwrap();
    let piece = pair.settle()[0];
    (pair, grant, piece)
}

fn revoke(pair: &mut Pair, grant: Grant, patience: Duration) {
    pair.owner.revoke(grant, Some(pair.now + patience), &mut pair.from_owner).unwrap();
}

fn released(pair: &mut Pair) -> Option<Grant> {
    let (grant, _) = pair.owner.poll_released()?;
    pair.owner.handle_released(grant);
    Some(grant)
}

/// Invalidates the window, and checks that the memory comes back only with the completion.
fn invalidate(pair: &mut Pair, grant: Grant) {
    assert!(matches!(pair.owner.poll_key_task(0), Some(KeyTask::Invalidate { rkey: 7, .. })));
    pair.owner.handle_key_outcome(0, KeyOutcome::Invalidating, &mut pair.from_owner);
    assert_eq!(released(pair), None);
    pair.owner.handle_key_completion(0, grant.id, &mut pair.from_owner);
    assert!(pair.owner.holds(grant));
    assert_eq!(released(pair), Some(grant));
    assert!(!pair.owner.holds(grant));
}

#[test]
fn grant_without_keys_comes_back_at_once_and_late_operations_touch_nothing() {
    let mut pair = Pair::new();
    let (grant, memory) = pair.grant(&[3; 2], Rights::READ | Rights::WRITE);
    pair.settle();
    let read = pair.submit(grant, Action::Read, 0, &[0]).unwrap();
    let write = pair.submit(grant, Action::Write, 1, &[9]).unwrap();
    pair.dispatch();
    // The read has been accepted, but its answer has not left.
    pair.step_borrower();
    revoke(&mut pair, grant, PATIENCE);
    assert_eq!((released(&mut pair), pair.owner.poll_timeout()), (Some(grant), None));
    pair.settle();
    let revoked = Err(Failure::Refused(Refusal::Revoked));
    assert_eq!([read, write].map(|ticket| pair.result(ticket)), [revoked; 2]);
    assert_eq!(memory.to_vec(0, 2), [3; 2]);
    assert_eq!(pair.submit(grant, Action::Read, 0, &[0]), Err(Refusal::Revoked));
}

#[test]
fn window_is_invalidated_only_after_the_peer_has_finished() {
    let (mut pair, grant, piece) = with_write_in_flight();
    revoke(&mut pair, grant, PATIENCE);
    pair.settle();
    assert!(pair.owner.poll_key_task(0).is_none());
    assert_eq!((released(&mut pair), pair.owner.revoking_bytes()), (None, 8));

    pair.borrower.finish(&piece, Ok(0));
    pair.settle();
    assert_eq!(pair.owner.poll_timeout(), None);
    invalidate(&mut pair, grant);
    assert_eq!(pair.result(piece.ticket), Ok(0));
}

#[test]
fn silent_peer_loses_its_queue_pair_at_the_earliest_deadline() {
    let (mut pair, grant, piece) = with_write_in_flight();
    for patience in [2 * PATIENCE, PATIENCE, 3 * PATIENCE] {
        revoke(&mut pair, grant, patience);
    }
    assert_eq!(pair.owner.poll_timeout(), Some(pair.now + PATIENCE));
    pair.now += PATIENCE / 2;
    assert_eq!(pair.owner.overdue_queue_pairs(pair.now).next(), None);
    pair.now += PATIENCE / 2;
    assert!(pair.owner.overdue_queue_pairs(pair.now).eq([0]));
    assert_eq!(released(&mut pair), None);

    pair.owner.handle_destroyed(FIRST, "", &mut pair.from_owner);
    assert_eq!((pair.owner.poll_timeout(), released(&mut pair)), (None, Some(grant)));
    pair.settle();
    pair.borrower.repeat(piece);
    assert_eq!(pair.settle(), []);
    assert_eq!(pair.result(piece.ticket), Err(Failure::Refused(Refusal::Revoked)));
}

#[test]
fn window_that_is_bound_after_the_revocation_is_never_given_out() {
    let (mut pair, grant) = with_key(KeyOutcome::Binding(KEY));
    revoke(&mut pair, grant, PATIENCE);
    pair.owner.handle_key_completion(0, grant.id, &mut pair.from_owner);
    assert!(!pair.from_owner.withdraw(|message| matches!(message, Message::Key(..))));
    invalidate(&mut pair, grant);
}

#[test]
fn registration_comes_back_with_the_peers_answer() {
    let (mut pair, grant) = with_key(KeyOutcome::Registered(KEY));
    revoke(&mut pair, grant, PATIENCE);
    assert_eq!(released(&mut pair), None);
    pair.settle();
    assert_eq!(released(&mut pair), Some(grant));
}

#[test]
fn refused_grant_is_tried_again_only_on_another_port() {
    let (mut pair, grant) = with_key(KeyOutcome::Refused("no room".into()));
    pair.settle();
    assert!(pair.borrower.grants.keys(grant.id).unwrap().is_final);
    for (index, port) in [(1, 0), (2, 1)] {
        pair.owner.handle_connected(QueuePairId { index, ..FIRST }, port, &mut pair.from_owner);
    }
    assert_eq!(
        [0, 1, 2].map(|index| pair.owner.poll_key_task(index).is_some()),
        [false, false, true]
    );
}

#[test]
fn answers_to_closes_and_offers_do_not_pile_up() {
    let mut pair = Pair::new();
    for generation in 1..1000 {
        let (grant, _) = pair.grant(&[0], Rights::READ);
        revoke(&mut pair, grant, PATIENCE);
        while pair.step_owner() {
            pair.dispatch();
        }
        assert_eq!(pair.from_borrower.len(), 1, "after {generation} closes");
    }
    let front = pair.from_borrower.front();
    assert!(matches!(front, Some(Unsent::Message(Message::Closed { count: 999 }, _))));

    for generation in 1..1000 {
        pair.owner.handle_destroyed(QueuePairId { generation, ..FIRST }, "", &mut pair.from_owner);
    }
    assert_eq!(pair.from_owner.len(), 1);
}
