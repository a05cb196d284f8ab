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

/// The words of a channel's ring that waking uses.
#[derive(Default)]
struct Lane {
    stamp: AtomicU64,
    request: AtomicU64,
    nap: AtomicU64,
}

/// A context lets two rings doze, and its peer writes to both but rings once for each nap. `next_nap` numbers those.
fn model_dozing(next_nap: fn(u64) -> u64) {
    loom::model(move || {
        let shared = Arc::new(([Lane::default(), Lane::default()], AtomicU64::new(0)));
        let (theirs, (lanes, doorbell)) = (shared.clone(), &*shared);
        let sending = thread::spawn(move || {
            let ((lanes, doorbell), mut rung_for) = (&*theirs, 0);
            for lane in lanes {
                publish(&lane.stamp, 1);
                if WakeRequests::default().answer(observe_after_publishing(&lane.request)) {
                    let nap = observe(&lane.nap);
                    if std::mem::replace(&mut rung_for, nap) != nap {
                        ordering::update(doorbell, |rings| rings + 1);
                    }
                }
            }
        });
        let (mut requests, mut seen, mut nap) = (<[WakeRequests; 2]>::default(), [0; 2], 0);
        let mut begin_nap = || {
            nap = next_nap(nap);
            for ((lane, requests), seen) in lanes.iter().zip(&mut requests).zip(&mut seen) {
                publish(&lane.nap, nap);
                publish(&lane.request, requests.request());
                *seen = observe_after_publishing(&lane.stamp);
            }
        };
        begin_nap();
        if ordering::update(doorbell, |_| 0) > 0 {
            begin_nap();
        }
        sending.join().unwrap();
        assert!(seen == [1; 2] || observe(doorbell) > 0, "the wake-up was lost");
    });
}

#[test]
fn one_ring_of_the_doorbell_serves_all_rings_that_doze() {
    model_dozing(|nap| nap + 1);
}

#[test]
#[should_panic(expected = "the wake-up was lost")]
fn two_naps_with_one_number_would_lose_the_wake_up() {
    model_dozing(|_| 1);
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
