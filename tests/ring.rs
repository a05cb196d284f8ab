//! A ring behaves the same on every transport.

use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use slipring_fabric::{Batch, Verdict};
use slipring_ring::{Config, Error, Receiver, Sender, Transport};
use slipring_tests::{in_child, links, message, patient, ring, try_ring};

fn stream(mut sender: Sender, mut receiver: Receiver, count: u64) {
    let longest = sender.max_message_bytes();
    let sending = thread::spawn(move || {
        (0..count).for_each(|number| sender.send(&message(number, longest)).unwrap());
        sender.close().unwrap();
    });
    let mut number = 0;
    let mut check = |view: slipring_ring::View<'_>| {
        assert!(view.to_vec() == message(number, longest), "message {number}");
        number += 1;
    };
    while receiver.recv_batch(5, &mut check).unwrap() > 0 {}
    assert!(receiver.recv().unwrap().is_none(), "the end stays the end");
    drop(receiver);
    sending.join().unwrap();
    assert_eq!(number, count);
}

fn every_length_arrives_with_every_way_of_passing_pointers(transport: Transport) {
    for (completion, pull) in [(false, false), (false, true), (true, false), (true, true)] {
        for spin in [Duration::ZERO, Config::DEFAULT_SPIN] {
            let config =
                patient().slots(37).spin(spin).tail_by_completion(completion).head_by_pull(pull);
            let (sender, receiver) = ring(transport, &config);
            stream(sender, receiver, 300);
        }
    }
}

fn message_can_fill_the_whole_ring(transport: Transport) {
    let config = patient().slots(16).slot_bytes(64 << 10).max_message_bytes((1 << 20) - 8);
    let (sender, receiver) = ring(transport, &config.release_every(16));
    stream(sender, receiver, 12);
}

fn sleeping_ends_ping_pong_without_a_lost_wake_up(transport: Transport) {
    let config = patient().spin(Duration::ZERO);
    let [(mut ping, mut pings), (mut pong, mut pongs)] = [(); 2].map(|()| ring(transport, &config));
    let echo = thread::spawn(move || {
        while let Some(message) = pings.recv().unwrap() {
            pong.send_batch([message.to_vec()]).unwrap();
        }
    });
    for number in 0..1000 {
        ping.send_batch([message(number, 100)]).unwrap();
        assert_eq!(pongs.recv().unwrap().unwrap().to_vec(), message(number, 100));
    }
    ping.close().unwrap();
    echo.join().unwrap();
}

fn is_readable(end: impl AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap();
    rustix::event::poll(&mut [PollFd::new(&end, PollFlags::IN)], Some(&timeout)) == Ok(1)
}

/// Whether a call succeeded. It may fail only because it would block.
fn is_done(result: Result<(), Error>) -> bool {
    assert!(matches!(result, Ok(()) | Err(Error::WouldBlock)), "{result:?}");
    result.is_ok()
}

fn idle_receiver_stays_asleep_until_a_flush(transport: Transport) {
    let (mut sender, mut receiver) = ring(transport, &patient());
    let mut allowed_wake_ups = match transport {
        // The requests that set the ring up, and announce the sleep, have yet to complete.
        Transport::Verbs => 4,
        // One sleep in eight is broken for nothing, on purpose.
        Transport::Sim => 12,
        _ => 0,
    };
    loop {
        assert!(matches!(receiver.try_recv(), Err(Error::WouldBlock)));
        assert!(receiver.arm().unwrap(), "an idle receiver may not sleep");
        if !is_readable(&receiver, Duration::from_millis(500)) {
            break;
        }
        assert!(allowed_wake_ups > 0, "an idle receiver keeps waking");
        allowed_wake_ups -= 1;
    }
    sender.send_batch([b"wake"]).unwrap();
    assert!(is_readable(&receiver, Duration::from_secs(60)));
    assert_eq!(receiver.recv().unwrap().unwrap().to_vec(), b"wake");
}

fn blocked_sender_that_flushes_can_still_sleep(transport: Transport) {
    let (mut sender, _receiver) = ring(transport, &patient().slots(4));
    sender.set_timeout(Some(Duration::from_millis(20)));
    let refused = sender.send_batch([b"more"; 9]).unwrap_err();
    assert!(matches!((refused.sent, refused.error), (4, Error::TimedOut)));
    assert!(matches!(sender.try_send(b"more"), Err(Error::WouldBlock)));
    sender.flush().unwrap();
    assert!(sender.arm().unwrap());
}

fn both_directions_full_at_once_do_not_deadlock(transport: Transport) {
    let config = patient().slots(8);
    let [(a_out, b_in), (b_out, a_in)] = [(); 2].map(|()| ring(transport, &config));
    let peers = [(a_out, a_in), (b_out, b_in)].map(|(mut sender, mut receiver)| {
        thread::spawn(move || {
            let (mut sent, mut received, mut ended, mut closed) = (0, 0, false, false);
            while !(ended && closed) {
                // Each side writes until it is blocked before it reads anything.
                while sent < 200 && is_done(sender.try_send(&message(sent, 200))) {
                    sent += 1;
                }
                closed = closed || sent == 200 && is_done(sender.try_close());
                while !ended {
                    let next = match receiver.try_recv() {
                        Err(Error::WouldBlock) => break,
                        result => result.unwrap(),
                    };
                    ended = next.is_none();
                    assert_eq!(
                        next.map(|m| m.to_vec()),
                        (received < 200).then(|| message(received, 200))
                    );
                    received += 1;
                }
                let mut fds = Vec::new();
                let sleepy =
                    (closed || sender.arm().unwrap()) && (ended || receiver.arm().unwrap());
                fds.extend((!closed).then(|| PollFd::new(&sender, PollFlags::IN)));
                fds.extend((!ended).then(|| PollFd::new(&receiver, PollFlags::IN)));
                if sleepy && !fds.is_empty() {
                    let timeout = Timespec { tv_sec: 60, tv_nsec: 0 };
                    assert_ne!(rustix::event::poll(&mut fds, Some(&timeout)), Ok(0), "deadlock");
                }
            }
        })
    });
    peers.into_iter().for_each(|peer| peer.join().unwrap());
}

fn held_message_is_never_overwritten_and_a_forgotten_one_comes_again(transport: Transport) {
    let (mut sender, mut receiver) = ring(transport, &patient().slots(4).release_every(1));
    sender.send_batch([b"first"]).unwrap();
    std::mem::forget(receiver.recv().unwrap());
    let held = receiver.recv().unwrap().unwrap();
    sender.set_timeout(Some(Duration::from_millis(50)));
    let refused = sender.send_batch([b"later"; 10]).unwrap_err();
    assert!(matches!((refused.sent, refused.error), (3, Error::TimedOut)));
    assert_eq!(held.to_vec(), b"first");
}

fn refusals_leave_the_ring_as_it_was(transport: Transport) {
    let (mut sender, mut receiver) = ring(transport, &patient().max_message_bytes(100));
    for len in [101, 1 << 31, (1 << 32) + 1, usize::MAX] {
        assert!(matches!(sender.reserve(len), Err(Error::TooLong { limit: 100, .. })));
    }
    sender.reserve(100).unwrap().fill(1);
    receiver.set_timeout(Some(Duration::from_millis(5)));
    assert!(matches!(receiver.recv(), Err(Error::TimedOut)));
    receiver.set_timeout(Some(Duration::from_secs(60)));
    sender.send_batch([b"only"]).unwrap();
    assert_eq!(receiver.recv().unwrap().unwrap().to_vec(), b"only");
    assert!(matches!(sender.try_close(), Err(Error::WouldBlock)));
    assert!(matches!(sender.try_send(b""), Err(Error::Closed)));
}

fn dropped_sender_gives_what_arrived_and_then_an_error(transport: Transport) {
    for spin in [Duration::ZERO, Duration::MAX] {
        let (mut sender, mut receiver) = ring(transport, &patient().spin(spin));
        sender.send_batch([b"one", b"two"]).unwrap();
        assert_eq!(receiver.recv().unwrap().unwrap().to_vec(), b"one");
        drop(sender);
        assert_eq!(receiver.recv().unwrap().unwrap().to_vec(), b"two");
        for _first_and_again in 0..2 {
            assert!(matches!(receiver.recv(), Err(Error::PeerGone)));
        }
    }
}

fn close_fails_unless_the_receiver_read_everything(transport: Transport) {
    let (mut sender, mut receiver) = ring(transport, &patient());
    sender.send_batch([b"read", b"lost"]).unwrap();
    receiver.recv().unwrap();
    drop(receiver);
    let closed = sender.close();
    assert!(matches!(closed, Err(Error::PeerGone)), "{closed:?}");
}

fn policy_delays_a_sleeping_sender_or_denies_it(transport: Transport) {
    let with_policy = |mut verdict: Box<dyn FnMut() -> Verdict + Send>| {
        let mut links = links(transport);
        links.0.domain_mut().set_policy(move |_: Batch| verdict());
        let (sender, receiver) = try_ring(links, [&patient().spin(Duration::ZERO); 2]);
        (sender.unwrap(), receiver.unwrap())
    };
    let mut release = None;
    let (mut sender, mut receiver) = with_policy(Box::new(move || {
        let time = *release.get_or_insert(Instant::now() + Duration::from_millis(30));
        if Instant::now() < time { Verdict::NotBefore(time) } else { Verdict::Allow }
    }));
    let started = Instant::now();
    sender.send_batch([b"late"]).unwrap();
    assert!(started.elapsed() >= Duration::from_millis(30));
    assert_eq!(receiver.recv().unwrap().unwrap().to_vec(), b"late");

    let (mut sender, mut receiver) = with_policy(Box::new(|| Verdict::Deny));
    assert_eq!(
        sender.send_batch([b"no"]).unwrap_err().to_string(),
        "the policy denied this traffic; see `slipring policy show`"
    );
    assert!(matches!(receiver.recv(), Err(Error::PeerGone)));
}

fn forked_child_is_refused_and_the_parent_goes_on(transport: Transport) {
    let (mut sender, mut receiver) = ring(transport, &patient());
    sender.send_batch([b"one", b"two"]).unwrap();
    receiver.recv().unwrap();
    let mut ends = Some((sender, receiver));
    assert!(in_child(|| {
        let (mut sender, mut receiver) = ends.take().unwrap();
        let errors = [sender.send(b"child").err(), sender.flush().err(), receiver.recv().err()];
        errors.iter().all(|e| matches!(e, Some(Error::Fabric(slipring_fabric::Error::Forked))))
    }));
    let (sender, mut receiver) = ends.unwrap();
    assert_eq!(receiver.recv().unwrap().unwrap().to_vec(), b"two");
    stream(sender, receiver, 5);
}

#[test]
fn tcp_receiver_leaves_nothing_unread_that_an_edge_triggered_loop_would_miss() {
    let (mut sender, mut receiver) = ring(Transport::Tcp, &patient().max_message_bytes(1 << 20));
    let edges = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(&edges, &receiver, epoll::EventData::new_u64(0), flags).unwrap();
    sender.send(&vec![1; 1 << 20]).unwrap();
    loop {
        match receiver.try_recv() {
            Err(Error::WouldBlock) => {}
            result => break assert!(result.unwrap().unwrap().to_vec() == [1; 1 << 20]),
        }
        let flushed = is_done(sender.try_flush());
        if receiver.arm().unwrap() && flushed {
            let (mut events, timeout) =
                (Vec::with_capacity(1), Timespec { tv_sec: 10, tv_nsec: 0 });
            let events = rustix::buffer::spare_capacity(&mut events);
            assert_eq!(epoll::wait(&edges, events, Some(&timeout)), Ok(1), "the wake-up was lost");
        }
    }
}

macro_rules! on_every_transport {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::Transport;

            #[test]
            fn shm() {
                super::$test(Transport::Shm);
            }

            #[test]
            fn tcp() {
                super::$test(Transport::Tcp);
            }

            #[test]
            fn sim() {
                super::$test(Transport::Sim);
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn verbs() {
                super::$test(Transport::Verbs);
            }
        }
    )*};
}

on_every_transport!(
    every_length_arrives_with_every_way_of_passing_pointers,
    message_can_fill_the_whole_ring,
    sleeping_ends_ping_pong_without_a_lost_wake_up,
    idle_receiver_stays_asleep_until_a_flush,
    blocked_sender_that_flushes_can_still_sleep,
    both_directions_full_at_once_do_not_deadlock,
    held_message_is_never_overwritten_and_a_forgotten_one_comes_again,
    refusals_leave_the_ring_as_it_was,
    dropped_sender_gives_what_arrived_and_then_an_error,
    close_fails_unless_the_receiver_read_everything,
    policy_delays_a_sleeping_sender_or_denies_it,
    forked_child_is_refused_and_the_parent_goes_on,
);
