//! Two connections against each other, on a virtual clock.

use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::pair::{self, End, Kernel, MAX_MESSAGE_BYTES, Pair, SETTINGS};
use super::{Events, LaneKind, Progress, Settings, TcpState};
use crate::Error;
use crate::wire::frame::Frame;
use crate::wire::{Acks, Part};

const SECOND: Duration = Duration::from_secs(1);

fn pair() -> Pair {
    Pair::new(Instant::now(), SETTINGS)
}

fn stream_pair() -> Pair {
    Pair::new(Instant::now(), Settings { carries_stream: true, ..SETTINGS })
}

fn cause(end: &End) -> Option<Error> {
    end.connection.lifecycle().check_alive().err()
}

fn acknowledged(end: &End) -> u64 {
    end.connection.outbox().counts().1
}

#[test]
fn message_arrives_and_is_acknowledged_with_no_timer() {
    let mut pair = pair();
    assert_eq!([pair.client.events, pair.server.events], [Events::CONNECTED; 2]);
    pair.client.send(b"hello").unwrap();
    pair.settle();
    assert!(pair.server.events.contains(Events::READABLE));
    assert_eq!(pair.server.recv().unwrap().unwrap(), b"hello");
    assert_eq!(acknowledged(&pair.client), 1);
}

#[test]
fn stream_sends_no_acknowledgement_alone_until_its_review() {
    let mut pair = stream_pair();
    let writes_before = [pair.client.socket_writes, pair.server.socket_writes];
    for _ in 0..100 {
        pair.client.send(b"ping").unwrap();
        pair.settle();
        pair.server.recv().unwrap();
        pair.server.send(b"pong").unwrap();
        pair.settle();
        pair.client.recv().unwrap();
    }
    assert_eq!(
        [pair.client.socket_writes, pair.server.socket_writes],
        writes_before.map(|count| count + 100)
    );
    assert_eq!([acknowledged(&pair.client), acknowledged(&pair.server)], [100, 99]);
    pair.advance(SECOND);
    assert_eq!(acknowledged(&pair.server), 100);
}

#[test]
fn stream_that_finishes_hears_at_once_that_all_has_arrived() {
    let mut pair = stream_pair();
    pair.client.send(b"last words").unwrap();
    pair.client.connection.finish(&mut pair.client.pool).unwrap();
    pair.settle();
    assert_eq!(pair.client.connection.progress(&pair.client.kernel).unwrap(), Progress::Safe);
}

#[test]
fn full_window_accepts_again_once_the_peer_reads() {
    for mut pair in [pair(), stream_pair()] {
        let mut sent = 0;
        while pair.client.send(&[0; 1000]).is_ok() {
            sent += 1;
            pair.settle();
        }
        assert!((130..=140).contains(&sent), "{sent}");
        // A stream gets back what its headers took of the window, and no more.
        pair.advance(10 * SECOND);
        while pair.client.send(&[0; 1000]).is_ok() {
            sent += 1;
            pair.settle();
        }
        assert!(sent <= 142, "{sent}");

        pair.client.events = Events::empty();
        (0..sent).for_each(|_| _ = pair.server.recv().unwrap());
        pair.settle();
        assert!(pair.client.events.contains(Events::WRITABLE));
        pair.client.send(&[0; 1000]).unwrap();
    }
}

#[test]
fn flush_that_waits_for_the_kernel_is_ended_by_the_peer_and_not_by_a_timer() {
    let mut pair = stream_pair();
    pair.client.send(b"stuck in the kernel").unwrap();
    pair.settle();
    pair.client.kernel.0.as_mut().unwrap().has_unsent = true;
    assert!(matches!(
        pair.client.connection.check_flushed(&pair.client.kernel),
        Err(Error::WouldBlock)
    ));
    pair.client.events = Events::empty();
    pair.settle();
    assert!(pair.client.events.contains(Events::WRITABLE));
}

#[test]
fn message_longer_than_the_window_stays_with_its_sender_until_someone_reads() {
    let mut pair = pair();
    pair.server.connection.defer_long_messages(true);
    pair.client.send(&[3; MAX_MESSAGE_BYTES]).unwrap();
    pair.advance(SECOND);
    assert_eq!(pair.server.pool.allocated_bytes, 0);
    pair.server.connection.defer_long_messages(false);
    pair.settle();
    assert_eq!(pair.server.recv().unwrap().unwrap().len(), MAX_MESSAGE_BYTES);
    assert!(matches!(pair.client.send(&[3; MAX_MESSAGE_BYTES + 1]), Err(Error::TooLong { .. })));
}

#[test]
fn broken_socket_is_replaced_and_what_it_lost_is_sent_again() {
    let mut pair = pair();
    pair.client.send(&[1; 1000]).unwrap();
    pair.step(500);
    pair.break_socket();
    pair.advance(Duration::from_millis(10));
    assert_eq!(pair.server.recv().unwrap().unwrap(), [1; 1000]);
    assert!(matches!(pair.server.recv(), Err(Error::WouldBlock)));
    assert_eq!(pair.client.connection.resent_bytes(), 1008);
}

#[test]
fn socket_that_cannot_be_replaced_ends_both_ends_after_the_resume_timeout() {
    let mut pair = pair();
    pair.server_listens = false;
    pair.break_socket();
    pair.advance(SETTINGS.resume_timeout - Duration::from_millis(1));
    assert!(cause(&pair.client).is_none() && cause(&pair.server).is_none());
    pair.advance(Duration::from_millis(1));
    assert!(matches!(
        [cause(&pair.client), cause(&pair.server)],
        [Some(Error::PeerGone), Some(Error::PeerGone)]
    ));
}

#[test]
fn our_own_pause_is_not_counted_against_the_search_for_a_socket() {
    let mut pair = pair();
    pair.server_listens = false;
    pair.break_socket();
    pair.advance(SECOND);
    pair.client.connection.forgive_pause(60 * SECOND);
    pair.advance(60 * SECOND);
    assert!(cause(&pair.client).is_none());
    pair.advance(2 * SECOND);
    assert!(matches!(cause(&pair.client), Some(Error::PeerGone)));
}

#[test]
fn queue_pair_keeps_the_connection_alive_without_a_socket_until_it_fails_too() {
    let mut pair = pair();
    pair.set_queue_pair(true);
    pair.settle();
    pair.server_listens = false;
    pair.break_socket();
    pair.advance(100 * SECOND);
    pair.client.send(b"still here").unwrap();
    pair.settle();
    assert_eq!(pair.server.recv().unwrap().unwrap(), b"still here");
    pair.set_queue_pair(false);
    pair.advance(SECOND);
    assert!(matches!(cause(&pair.client), Some(Error::PeerGone)));
}

#[test]
fn either_end_can_hold_both_directions_on_tcp() {
    let mut pair = pair();
    let lanes = |pair: &Pair| {
        [&pair.client, &pair.server].map(|end| end.connection.router().reported().unwrap())
    };
    pair.set_queue_pair(true);
    pair.settle();
    assert_eq!(lanes(&pair), [LaneKind::Verbs; 2]);
    for (held, kind) in [(true, LaneKind::Socket), (false, LaneKind::Verbs)] {
        pair.server.connection.hold_on_tcp(held);
        pair.settle();
        assert_eq!(lanes(&pair), [kind; 2]);
    }
    assert_eq!(pair.client.connection.router().moves(), 3);
}

#[test]
fn silent_peer_is_kept_while_its_host_answers_unless_the_user_set_a_limit() {
    let unreachable =
        Kernel(Some(TcpState { unanswered_for: Some(10 * SECOND), ..TcpState::default() }));
    let Pair { mut client, .. } = pair();
    client.connection.handle_silence(3600 * SECOND, &client.kernel);
    assert!(cause(&client).is_none());
    client.connection.handle_silence(3600 * SECOND, &unreachable);
    assert!(matches!(cause(&client), Some(Error::PeerSilent(time)) if time == 10 * SECOND));

    let Pair { mut client, .. } =
        Pair::new(Instant::now(), Settings { pause_timeout: Some(5 * SECOND), ..SETTINGS });
    client.connection.handle_silence(5 * SECOND, &client.kernel);
    assert!(matches!(cause(&client), Some(Error::PeerSilent(time)) if time == 5 * SECOND));
}

#[test]
fn abort_gives_the_peer_what_had_arrived_and_then_the_reason_as_plain_text() {
    let mut pair = pair();
    pair.client.send(b"first").unwrap();
    pair.settle();
    pair.client.connection.abort("out of\x1b[31m disk");
    pair.settle();
    assert_eq!(pair.server.recv().unwrap().unwrap(), b"first");
    assert!(
        matches!(pair.server.recv(), Err(Error::Aborted(reason)) if reason == "out of [31m disk")
    );
}

#[test]
fn released_connection_gives_up_after_its_linger() {
    let mut pair = Pair::new(Instant::now(), Settings { linger: Some(SECOND), ..SETTINGS });
    pair.server.connection.defer_long_messages(true);
    pair.client.send(&[3; MAX_MESSAGE_BYTES]).unwrap();
    pair.client.connection.release(&mut pair.client.pool);
    assert!(pair.client.connection.is_lingering());
    pair.advance(SECOND);
    assert!(matches!(cause(&pair.client), Some(Error::TimedOut)));
}

#[test]
fn impossible_frames_end_the_connection_and_tell_the_peer_why() {
    let frames = [
        Frame::Acks(Acks { landed: 1.into(), ..Acks::default() }),
        Frame::Data(Part { position: 8, rest: 8, len: 8 }, &[0; 8]),
        Frame::Data(Part { position: 0, rest: 900_000, len: 8 }, &[0; 8]),
    ];
    for frame in frames {
        let (mut pair, mut bytes) = (pair(), Vec::new());
        frame.encode(0, &mut bytes);
        pair.server.read_socket(&bytes);
        pair.settle();
        assert!(matches!(cause(&pair.server), Some(Error::Protocol(_))), "{frame:?}");
        assert!(
            matches!(cause(&pair.client), Some(Error::Aborted(reason)) if reason.contains("broke the protocol"))
        );
    }
}

proptest! {
    #[test]
    fn fuzz_every_message_arrives_once_whatever_happens_to_the_lanes(schedule in prop::collection::vec(any::<u8>(), 0..200)) {
        pair::check_schedule(Instant::now(), &schedule);
    }

    #[test]
    fn fuzz_a_peers_bytes_cause_no_panic(frames in prop::collection::vec((1..13_u8, 0..70_u8, any::<[u8; 8]>()), 0..20)) {
        let mut bytes = Vec::new();
        for (kind, len, body) in frames {
            let len = usize::from(len);
            bytes.extend(Part { position: u64::from(body[0] & 24), rest: len, len }.to_bytes(kind));
            bytes.extend(body.iter().map(|byte| byte & 3).cycle().take(len));
        }
        pair::check_peers_bytes(Instant::now(), &bytes);
    }
}
