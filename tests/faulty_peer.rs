//! A mock client that writes a channel's wire format by hand, and gets it wrong, on each transport.
//!
//! The server must close that channel alone, say why, and allocate nothing for what was claimed.

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use slipring_channel::{Context, Error, Event, Transport};
use slipring_tests::channels::config;
use slipring_tests::mock::{LIMIT, Lie, Mock, SECRET, TRUTH, WAKE, header, meet, words};

/// Lets a mock act on a new channel, and returns what the server's user then reads.
fn outcome(transport: Transport, act: impl FnOnce(&mut Mock) + Send) -> Result<Vec<u8>, Error> {
    let mut server = Context::with(&config(transport).max_message_bytes(LIMIT as usize)).unwrap();
    let address = server.listen("127.0.0.1:0").unwrap();
    let (channel, mut mock) = std::thread::scope(|scope| {
        let mock = scope.spawn(|| Mock::connect(address, transport, 0));
        (server.accept().unwrap(), mock.join().unwrap())
    });
    let honest = slipring_tests::channels::echo_server(&config(transport), 1);
    let other = server.connect(honest.0).unwrap();
    act(&mut mock);
    let read = server.recv(channel).map(|message| message.unwrap().to_vec());
    slipring_tests::channels::echo_all(&mut server, other, 0..5, 1000, |_| {});
    assert!(server.usage().cache_bytes < LIMIT as usize, "{:?}", server.usage());
    if matches!(read, Err(Error::Protocol(_))) {
        assert!(String::from_utf8_lossy(&mock.expect(9)).contains("broke the protocol"));
    }
    server.close(other).unwrap();
    honest.1.join().unwrap();
    read
}

fn lies_are_refused(transport: Transport) {
    assert_eq!(outcome(transport, |mock| mock.send(TRUTH)).unwrap(), [0; 8]);
    for (lie, complaint) in [
        (Lie { position: 8, ..TRUTH }, "skipped"),
        (Lie { position: u64::MAX - 7, ..TRUTH }, ""),
        (Lie { rest: u32::MAX, ..TRUTH }, "over the limit"),
        (Lie { rest: 1 << 19, ..TRUTH }, "beyond the window"),
        (Lie { rest: 8, ..TRUTH }, ""),
        (Lie { len: 0xff_ffff, ..TRUTH }, ""),
        (Lie { record: 9, ..TRUTH }, "overruns"),
        (Lie { record: 0xffff_fffe, ..TRUTH }, "overruns"),
        (Lie { acks: [8, 0, 0], len: 0, rest: 0, ..TRUTH }, ""),
        (Lie { acks: [0, 8, 0], len: 0, rest: 0, ..TRUTH }, ""),
    ] {
        let error = outcome(transport, |mock| mock.send(lie)).unwrap_err();
        assert!(matches!(error, Error::Protocol(why) if why.contains(complaint)), "{error}");
    }
}

#[test]
fn lies_are_refused_on_shm() {
    lies_are_refused(Transport::Shm);
}

#[test]
fn endless_headers_in_shared_memory_are_refused() {
    let read = outcome(Transport::Shm, |mock| {
        let (bell, ours, _) = mock.shm.as_ref().unwrap();
        ours.write(256, &header(2, 0, 0, 0));
        ours.write(0, &words(&[1, 1 << 62]));
        bell.send(WAKE, None).unwrap();
    });
    assert!(read.unwrap_err().to_string().contains("more parts than"));
}

#[test]
fn lies_are_refused_on_tcp() {
    lies_are_refused(Transport::Tcp);
}

#[test]
#[ignore = "needs an RDMA device"]
fn lies_are_refused_on_verbs() {
    lies_are_refused(Transport::Verbs);
    let in_ring = [header(2, 0, 16, 16), words(&[0, 0])].concat();
    let label = |number, position| [header(8, position, 16, 16), words(&[number, 0])].concat();
    let bytes = |position| [header(1, position, 16, 16), words(&[8, 0])].concat();
    let striped = [label(1, 16), bytes(16), label(0, 0), bytes(0)].concat();
    assert_eq!(outcome(Transport::Verbs, |mock| mock.packet([0; 3], &striped)).unwrap(), [0; 8]);
    for (items, complaint) in [
        (in_ring, "not lent"),
        (label(1024, 0), "beyond the window"),
        (label(0, u64::MAX - 7), "beyond the window"),
        ([label(0, 0), label(1, 16)].concat(), "out of turn"),
        ([label(0, 0), bytes(16)].concat(), "not the next"),
        ([label(1, 16), bytes(16), label(2, 24), bytes(24)].concat(), "overlap"),
        ([label(0, 16), bytes(16)].concat(), "skipped"),
        ([header(9, 0, 0, 0), words(&[1, 0])].concat(), "never sent"),
    ] {
        let error = outcome(Transport::Verbs, |mock| mock.packet([0; 3], &items)).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn fetch_with_an_unknown_key_or_without_the_right_brings_nothing() {
    for known in [false, true] {
        let read = outcome(Transport::Verbs, |mock| {
            let remote = mock.rdma.as_ref().unwrap().2.remote();
            let key = u64::from(remote.key) ^ if known { 0 } else { 0x5500 };
            mock.packet([0; 3], &[header(3, 0, 16, 16), words(&[remote.address, key])].concat());
            mock.socket.shutdown(std::net::Shutdown::Write).unwrap();
        });
        assert!(matches!(read, Err(Error::PeerGone)), "{read:?}");
    }
}

/// Runs `client` while a new server is polled.
fn against_server(transport: Transport, client: impl FnOnce(SocketAddr) + Send) -> Vec<Event> {
    let mut server = Context::with(&config(transport)).unwrap();
    let (address, mut events) = (server.listen("127.0.0.1:0").unwrap(), Vec::new());
    std::thread::scope(|scope| {
        let client = scope.spawn(|| client(address));
        while !client.is_finished() {
            events.extend(server.wait(Duration::from_millis(1)).unwrap());
        }
    });
    events
}

#[test]
#[ignore = "needs an RDMA device"]
fn bytes_beyond_the_ring_that_was_lent_are_refused() {
    against_server(Transport::Verbs, |address| {
        let mut mock = Mock::connect(address, Transport::Verbs, 0);
        mock.packet([0; 3], &[header(5, 0, 0, 0), words(&[0, 0])].concat());
        mock.expect_place(6);
        mock.packet([0; 3], &[header(2, 0, 16, 16), words(&[u64::MAX - 7, 0])].concat());
        assert!(String::from_utf8_lossy(&mock.expect(9)).contains("outside the ring"));
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn queue_pair_that_shows_the_wrong_token_carries_nothing() {
    let events = against_server(Transport::Verbs, |address| {
        let down = Mock::connect(address, Transport::Verbs, 1).expect(7);
        assert!(String::from_utf8_lossy(&down).contains("did not prove"));
    });
    assert_eq!(events, []);
}

#[test]
fn socket_is_replaced_only_by_a_newer_attempt_that_knows_the_secret() {
    let events = against_server(Transport::Tcp, |address| {
        let first = Mock::connect(address, Transport::Tcp, 0);
        let [context, channel] =
            [0, 8].map(|at| u64::from_le_bytes(first.welcome[at..][..8].try_into().unwrap()));
        let resume = |attempt, secret| {
            Mock::on(meet(
                address,
                Transport::Tcp,
                [context, channel, attempt],
                Some((first.incarnation, secret)),
            ))
        };
        assert!(resume(1, [8; 16]).expect(9).ends_with(b"no longer has this channel"));
        let mut genuine = resume(2, SECRET);
        genuine.expect(4);
        assert!(resume(1, SECRET).expect(9).ends_with(b"no longer has this channel"));
        genuine.send(TRUTH);
        while genuine.expect(2)[0] != 16 {}
    });
    assert!(matches!(events[..], [Event::Accepted(_), Event::Readable(_)]), "{events:?}");
}

/// A companion has no secret of its own, and its name is easy to guess.
#[test]
fn companion_cannot_be_resumed_and_ends_its_channel_on_nonsense() {
    let events = against_server(Transport::Tcp, |address| {
        let mut first = Mock::connect(address, Transport::Tcp, 0);
        let [context, channel] =
            [0, 8].map(|at| u64::from_le_bytes(first.welcome[at..][..8].try_into().unwrap()));
        first.say(10, &[1]);
        assert_eq!(first.expect(10), [1]);
        let thief = meet(
            address,
            Transport::Tcp,
            [context, channel + 1, 1],
            Some((first.incarnation, [0; 16])),
        );
        assert!(Mock::on(thief).expect(9).ends_with(b"no longer has this channel"));

        let unknown_kind = [header(0x81, 0, 56, 56), words(&[48, 99, 0, 0, 0, 0, 0])].concat();
        first.socket.write_all(&unknown_kind).unwrap();
        assert!(first.expect(9).ends_with(b"malformed message about remote memory"));
    });
    assert!(matches!(events[..], [Event::Accepted(_), ..]), "{events:?}");
}

#[test]
fn sender_keeps_no_more_than_its_own_window_for_a_peer_that_claims_an_endless_one() {
    let mut server = Context::with(&config(Transport::Tcp)).unwrap();
    let address = server.listen("127.0.0.1:0").unwrap();
    let (channel, mut mock) = std::thread::scope(|scope| {
        let mock = scope.spawn(|| Mock::connect(address, Transport::Tcp, 0));
        (server.accept().unwrap(), mock.join().unwrap())
    });
    mock.send(Lie { acks: [0, 0, u64::MAX], ..TRUTH });
    server.recv(channel).unwrap();
    let taken = (0..1000).take_while(|_| server.try_send(channel, &[0; 64 << 10]).is_ok()).count();
    assert_eq!(taken, 64, "4 MiB");
}
