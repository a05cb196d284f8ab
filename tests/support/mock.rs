//! A mock client that writes a channel's wire format by hand.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use slipring_channel::{Options, Transport};
use slipring_fabric::{Access, Depths, Domain, Event, Memory, Op, QueueId, Region, Remote, Work};
use slipring_link::{AdmittedSocket, AnyProvider, Call, Meeting, QueueMaker, Sizes};

/// Its channel's secret.
pub const SECRET: [u8; 16] = [9; 16];
/// Its window, and its longest message.
pub const LIMIT: u64 = 1 << 20;
/// On a doorbell, the start of its secret names a channel.
pub const WAKE: &[u8] = &[0, 9, 9, 9, 9, 9, 9, 9, 9];

const PAGE: usize = 4096;

fn receive_at(token: u64) -> usize {
    (2 + token as usize) * PAGE
}

/// Their bytes on the wire.
pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The header of a frame, an item or a part.
pub fn header(kind: u8, position: u64, rest: u32, len: u32) -> Vec<u8> {
    words(&[position, u64::from(rest) | u64::from(len) << 32 | u64::from(kind) << 56])
}

/// The handshake. `resumed` is a server's context, its channel, and the attempt.
pub fn meet(
    address: SocketAddr,
    transport: Transport,
    resumed: [u64; 3],
    resumes: Option<(u128, [u8; 16])>,
) -> AdmittedSocket {
    let introduction =
        [words(&[77, LIMIT, LIMIT]), SECRET.into(), words(&resumed), words(&[u64::MAX])].concat();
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

/// A client that says what it is told to.
#[derive(Debug)]
pub struct Mock {
    /// The handshake's socket.
    pub socket: TcpStream,
    /// The server's.
    pub incarnation: u128,
    /// The body of the server's welcome.
    pub welcome: Vec<u8>,
    /// Its doorbell, its memory and the server's.
    pub shm: Option<(slipring_soft::shm::Socket, Memory, Memory)>,
    /// Its queue pair, with a region whose first page is for its packets, the next for READs, and the rest for receives.
    pub rdma: Option<(Domain<AnyProvider>, QueueId, Region)>,
    packets: u32,
}

impl Mock {
    /// A client on a finished handshake.
    pub fn on(admitted: AdmittedSocket) -> Self {
        let socket = TcpStream::from(admitted.socket.try_clone().unwrap());
        socket
            .set_nonblocking(false)
            .and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(60))))
            .unwrap();
        let shm = admitted.pipe.map(|pipe| pipe.into_parts());
        Self {
            socket,
            incarnation: admitted.peer_incarnation,
            welcome: Vec::new(),
            shm,
            rdma: None,
            packets: 0,
        }
    }

    /// On verbs, its first packet shows the server's token with `flip` added.
    pub fn connect(address: SocketAddr, transport: Transport, flip: u8) -> Self {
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
        let region = domain.register(Memory::new(10 * PAGE).unwrap(), Access::LOCAL_WRITE).unwrap();
        (0..8).for_each(|token| {
            domain.post_receive(queue, region.local(receive_at(token), PAGE), token).unwrap()
        });
        mock.rdma = Some((domain, queue, region));
        mock.expect(6);
        answer[7] ^= flip;
        mock.packet([0; 3], &[header(4, 0, 0, 0), answer[7..23].into()].concat());
        mock
    }

    /// Sends a frame on the socket.
    pub fn say(&mut self, kind: u8, body: &[u8]) {
        self.socket
            .write_all(&[header(kind, 0, 0, body.len() as u32), body.into()].concat())
            .unwrap();
    }

    /// The body of the next frame of `kind`.
    pub fn expect(&mut self, kind: u8) -> Vec<u8> {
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

    /// Sends a packet on the queue pair.
    pub fn packet(&mut self, acks: [u64; 3], items: &[u8]) {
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

    fn next_event(&mut self) -> Event {
        loop {
            if let Some(event) = self.rdma.as_mut().unwrap().0.poll().unwrap() {
                return event;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Waits for a packet whose first item is of `kind`, and gives the place that it names.
    pub fn expect_place(&mut self, kind: u8) -> Remote {
        loop {
            let Event::Received { token, len, .. } = self.next_event() else { continue };
            let packet =
                self.rdma.as_ref().unwrap().2.memory().view(receive_at(token), len).to_vec();
            if packet.get(55) == Some(&kind) {
                let word = |at: usize| u64::from_le_bytes(packet[at..][..8].try_into().unwrap());
                return Remote { address: word(56), key: word(64) as u32 };
            }
        }
    }

    /// READs or WRITEs a page. Gives the bytes, or `None` if the server's adapter refuses, which breaks the queue pair.
    pub fn access(&mut self, op: Op) -> Option<Vec<u8>> {
        let (domain, queue, region) = self.rdma.as_mut().unwrap();
        let (page, work) =
            (region.memory().slice(PAGE, PAGE), Work::new(op, region.local(PAGE, PAGE)));
        domain.post(*queue, &[work.signaled(1)]).unwrap();
        loop {
            match self.next_event() {
                Event::Completed { token: 1, .. } => return Some(page.view(0, PAGE).to_vec()),
                Event::Failed { .. } | Event::Broken { .. } => return None,
                _ => {}
            }
        }
    }

    /// Sends acknowledgements and one part of 16 bytes on the transport's own lane.
    pub fn send(&mut self, Lie { acks, position, rest, len, record, .. }: Lie) {
        let part = [header(1, position, rest, len), words(&[record, 0])].concat();
        if let Some((bell, ours, _)) = &self.shm {
            ours.write(256, &part);
            ours.write(8, &words(&[1, acks[0], acks[1], acks[2]]));
            ours.publish(0, 1);
            bell.send(WAKE, None).unwrap();
        } else if self.rdma.is_some() {
            self.packet(acks, &part);
        } else {
            self.say(2, &[words(&acks), words(&[0])].concat());
            self.socket.write_all(&part).unwrap();
        }
    }
}

/// What a mock claims of one part.
#[derive(Debug, Clone, Copy)]
pub struct Lie {
    /// Held, released, and the limit.
    pub acks: [u64; 3],
    /// Where it lies in the stream.
    pub position: u64,
    /// The bytes from there to the end of its segment.
    pub rest: u32,
    /// Its length.
    pub len: u32,
    /// The header of its record.
    pub record: u64,
}

/// One honest message of eight zeros.
pub const TRUTH: Lie = Lie { acks: [0; 3], position: 0, rest: 16, len: 16, record: 8 };
