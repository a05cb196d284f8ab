//! Checks the orderings on shared words, and the ways of waking that rest on them, under every interleaving that the memory model allows.

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicBool, AtomicU64, Ordering::Relaxed};
use loom::sync::{Arc, Mutex};
use loom::thread;
use slipring_ring_core::WakeRequests;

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

/// The words of a doorbell's log, and the packets on that doorbell.
#[derive(Default)]
struct Words {
    log_tail: AtomicU64,
    log_request: AtomicU64,
    packets: AtomicU64,
}

/// A context goes to sleep while its peer names two rings in the log.
fn model_log(looks_at_log_again: bool) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let words = Arc::new(Words::default());

        let theirs = words.clone();
        let sending = thread::spawn(move || {
            let mut log_requests = WakeRequests::default();
            for tail in 1..=2 {
                publish(&theirs.log_tail, tail);
                if log_requests.answer(observe_after_publishing(&theirs.log_request)) {
                    ordering::update(&theirs.packets, |count| count + 1);
                }
            }
        });
        let (mut requests, mut head) = (WakeRequests::default(), 0);
        let mut sleep = || loop {
            head = observe(&words.log_tail);

            publish(&words.log_request, requests.request());
            if !looks_at_log_again || observe_after_publishing(&words.log_tail) == head {
                break;
            }
        };
        sleep();
        if ordering::update(&words.packets, |_| 0) > 0 {
            sleep();
        }
        sending.join().unwrap();
        assert!(head == 2 || observe(&words.packets) > 0, "the wake-up was lost");
    });
}

#[test]
fn one_packet_serves_all_rings_that_are_named_in_the_log() {
    model_log(true);
}

#[test]
#[should_panic(expected = "the wake-up was lost")]
fn sleeping_with_no_last_look_at_the_log_would_lose_the_wake_up() {
    model_log(false);
}

/// A task starts to wait on an awake ring while its context stops polling. One of them must ask the peer to ring.
fn model_waiting(says_so_first: bool) {
    #[derive(Default)]
    struct Channel {
        task_waits: bool,
        is_armed: bool,
    }
    loom::model(move || {
        let shared = Arc::new((Mutex::new(Channel::default()), AtomicBool::new(true)));
        let (theirs, (channel, is_polling)) = (shared.clone(), &*shared);
        let task = thread::spawn(move || {
            let mut channel = theirs.0.lock().unwrap();
            channel.task_waits = true;
            channel.is_armed |= !theirs.1.load(Relaxed);
        });
        is_polling.store(!says_so_first, Relaxed);
        let mut locked = channel.lock().unwrap();
        locked.is_armed |= locked.task_waits;
        drop(locked);
        is_polling.store(false, Relaxed);
        task.join().unwrap();
        assert!(channel.lock().unwrap().is_armed, "the wake-up was lost");
    });
}

#[test]
fn task_or_its_context_arms_the_ring() {
    model_waiting(true);
}

#[test]
#[should_panic(expected = "the wake-up was lost")]
fn context_that_looked_before_it_said_so_would_lose_the_wake_up() {
    model_waiting(false);
}
