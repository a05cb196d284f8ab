//! Checks the orderings on shared words under every interleaving that the memory model allows.

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{self, AtomicU64};
use loom::thread;

#[path = "../src/memory/ordering.rs"]
mod ordering;

use ordering::{observe, observe_after_publishing, publish};

#[derive(Default)]
struct Ring {
    slot: UnsafeCell<u64>,
    tail: AtomicU64,
    head: AtomicU64,
    asleep: AtomicU64,
}

/// Loom fails the test if an access to the slot races with another.
#[test]
#[allow(unsafe_code)]
fn slot_is_never_read_and_written_at_once() {
    loom::model(|| {
        let ring = Arc::new(Ring::default());
        let sender = ring.clone();
        let sending = thread::spawn(move || {
            for message in 1..=2 {
                while observe(&sender.head) != message - 1 {
                    thread::yield_now();
                }
                // SAFETY: the head says that the receiver is done with the slot.
                sender.slot.with_mut(|slot| unsafe { *slot = message });
                publish(&sender.tail, message);
            }
        });
        for message in 1..=2 {
            while observe(&ring.tail) != message {
                thread::yield_now();
            }
            // SAFETY: the tail says that the sender is done with the slot.
            assert_eq!(ring.slot.with(|slot| unsafe { *slot }), message);
            publish(&ring.head, message);
        }
        sending.join().unwrap();
    });
}

fn model_falling_asleep(step: fn(&AtomicU64, u64, &AtomicU64) -> u64) {
    loom::model(move || {
        let ring = Arc::new(Ring::default());
        let sender = ring.clone();
        let sending = thread::spawn(move || step(&sender.tail, 1, &sender.asleep) == 1);
        let saw_message = step(&ring.asleep, 1, &ring.tail) == 1;
        let sent_wake_up = sending.join().unwrap();
        assert!(saw_message || sent_wake_up, "the wake-up was lost");
    });
}

#[test]
fn sleeper_sees_the_message_or_is_woken() {
    model_falling_asleep(|mine, value, theirs| {
        publish(mine, value);
        observe_after_publishing(theirs)
    });
}

#[test]
#[should_panic(expected = "the wake-up was lost")]
fn release_and_acquire_alone_would_lose_the_wake_up() {
    model_falling_asleep(|mine, value, theirs| {
        publish(mine, value);
        observe(theirs)
    });
}

#[test]
fn two_updates_of_one_word_both_count() {
    loom::model(|| {
        let word = Arc::new(AtomicU64::new(0));
        let theirs = word.clone();
        let other = thread::spawn(move || ordering::update(&theirs, |old| old + 1));
        let seen = ordering::update(&word, |old| old + 1) + other.join().unwrap();
        assert_eq!((seen, ordering::observe(&word)), (1, 2));
    });
}
