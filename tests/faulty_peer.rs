//! A mock client that writes a channel's wire format by hand, and gets it wrong, on each transport.
//!
//! The server must close that channel alone, say why, and allocate nothing for what was claimed.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use slipring_channel::{Context, Error, Event, Options, Transport};
use slipring_fabric::{Access, Depths, Domain, Memory, Op, QueueId, Region, Work};
use slipring_link::{AnyProvider, Call, Meeting, QueueMaker, Sizes, Standby};
use slipring_tests::channels::config;

const SECRET: [u8; 16] = [9; 16];
const LIMIT: u64 = 1 << 20;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn header(kind: u8, position: u64, rest: u32, len: u32) -> Vec<u8> {
    words(&[position, u64::from(rest) | u64::from(len) << 32 | u64::from(kind) << 56])
}

/// The handshake. `resumed` is a server's context, its channel, and the attempt.
fn meet(
    address: SocketAddr,
    transport: Transport,
    resumed: [u64; 3],
    resumes: Option<(u128, [u8; 16])>,
) -> Standby {
    let introduction = [words(&[77, LIMIT, LIMIT]), SECRET.into(), words(&resumed)].concat();
    let mut meeting = Meeting::dial(
        vec![address],
        &Options::default().transport(transport),
        Call { introduction, resumes, greeting_timeout: None },
    );
    loop {
        if let Some(result) = meeting.poll(Instant::now()) {
            return result.unwrap();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

struct Mock {
    socket: TcpStream,
    incarnation: u128,
    /// The body of the server's welcome.
    welcome: Vec<u8>,
    shm: Option<(slipring_soft::shm::Socket, Memory, Memory)>,
    rdma: Option<(Domain<AnyProvider>, QueueId, Region)>,
    packets: u32,
}

impl Mock {
    fn on(standby: Standby) -> Self {
        let socket = TcpStream::from(standby.socket.try_clone().unwrap());
        socket
            .set_nonblocking(false)
            .and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(60))))
            .unwrap();
        let shm = standby.pipe.map(|pipe| pipe.into_parts());
        Self {
            socket,
            incarnation: standby.peer_incarnation,
            welcome: Vec::new(),
            shm,
            rdma: None,
            packets: 0,
        }
    }

    /// On verbs, its first packet shows the server's token with `flip` added.
    fn connect(address: SocketAddr, transport: Transport, flip: u8) -> Self {
        let mut mock = Self::on(meet(address, transport, [0; 3], None));
        mock.welcome = mock.expect(4);
        if transport != Transport::Verbs {
            return mock;
        }
        let sizes = Sizes { completions: 64, shared_receives: false, cached_queues: 0 };
        let (mut provider, maker) =
            QueueMaker::open(&Options::from_env().unwrap(), address.ip(), sizes).unwrap();
        let depths = Depths { send: 8, receive: 8 };
        let prepared = maker.prepare(depths, None).unwrap();
        mock.say(5, &[&[1, 0, 0, 0, 0, 1, 0], &[0; 16][..], prepared.offer()].concat());
        let mut answer = mock.expect(5);
        let queue = provider.add(prepared.join(&answer[23..]).unwrap()).unwrap();
        let mut domain = Domain::new(provider);
        domain.adopt(queue, depths);
        let region = domain.register(Memory::new(8 << 10).unwrap(), Access::LOCAL_WRITE).unwrap();
        (0..8)
            .for_each(|token| domain.post_receive(queue, region.local(4096, 4096), token).unwrap());
        mock.rdma = Some((domain, queue, region));
        mock.expect(6);
        answer[7] ^= flip;
        mock.packet([0; 3], &[header(4, 0, 0, 0), answer[7..23].into()].concat());
        mock
    }

    fn say(&mut self, kind: u8, body: &[u8]) {
        self.socket
            .write_all(&[header(kind, 0, 0, body.len() as u32), body.into()].concat())
            .unwrap();
    }

    /// The body of the next frame of `kind`.
    fn expect(&mut self, kind: u8) -> Vec<u8> {
        loop {
            let mut header = [0; 16];
            self.socket.read_exact(&mut header).unwrap();
            let mut body = vec![0; usize::from(u16::from_le_bytes([header[12], header[13]]))];
            self.socket.read_exact(&mut body).unwrap();
            if header[15] == kind {
                return body;
            }
        }
    }

    fn packet(&mut self, acks: [u64; 3], items: &[u8]) {
        let (domain, queue, region) = self.rdma.as_mut().unwrap();
        let bytes = [
            words(&[u64::from(self.packets + 1) | 7 << 32]),
            words(&acks),
            words(&[0]),
            items.into(),
        ]
        .concat();
        let offset = 512 * self.packets as usize;
        region.memory().write(offset, &bytes);
        domain
            .post(*queue, &[Work::new(Op::Send, region.local(offset, bytes.len())).signaled(0)])
            .unwrap();
        self.packets += 1;
    }

    /// Sends acknowledgements and one part of 16 bytes on the transport's own lane.
    fn send(&mut self, Lie { acks, position, rest, len, record, .. }: Lie) {
        let part = [header(1, position, rest, len), words(&[record, 0])].concat();
        if let Some((bell, ours, _)) = &self.shm {
            ours.write(256, &part);
            ours.write(8, &words(&[1, acks[0], acks[1], acks[2]]));
            ours.publish(0, 1);
            bell.ring();
        } else if self.rdma.is_some() {
            self.packet(acks, &part);
        } else {
            self.say(2, &[words(&acks), words(&[0])].concat());
            self.socket.write_all(&part).unwrap();
        }
    }
}

#[derive(Clone, Copy)]
struct Lie {
    acks: [u64; 3],
    position: u64,
    rest: u32,
    len: u32,
    record: u64,
}

const TRUTH: Lie = Lie { acks: [0; 3], position: 0, rest: 16, len: 16, record: 8 };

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
        bell.ring();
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
    let beyond_ring =
        [header(5, 0, 0, 0), words(&[0, 0]), header(2, 0, 16, 16), words(&[u64::MAX - 7, 0])]
            .concat();
    let label = |number, position| [header(8, position, 16, 16), words(&[number, 0])].concat();
    let bytes = |position| [header(1, position, 16, 16), words(&[8, 0])].concat();
    let striped = [label(1, 16), bytes(16), label(0, 0), bytes(0)].concat();
    assert_eq!(outcome(Transport::Verbs, |mock| mock.packet([0; 3], &striped)).unwrap(), [0; 8]);
    for (items, complaint) in [
        (in_ring, "not lent"),
        (beyond_ring, "outside the ring"),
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
