//! A client and a server joined by queues in memory, on a virtual clock. It is for tests and fuzzers.
//!
//! It is also the shortest example of what a caller of [`Connection`] has to do.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Action, Connection, Events, LaneKind, Lanes, Role, Route, Settings, TcpState, Terms};
use crate::memory::{Budget, HeapBlock, HeapPool, Meters};
use crate::wire::frame::{Decoder, Frame, Introduction};
use crate::wire::{Acks, Part, record_bytes};
use crate::{Error, Result};

/// The longest message that the ends allow.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The longest part that a lane carries, so that long messages are cut.
const PART_BYTES: usize = 20_000;
const ACK_BYTES: u64 = 16 << 10;
const COUNTERSIGN: [u8; 32] = [7; 32];

/// The settings of a channel of messages, with a small window.
pub const SETTINGS: Settings = Settings {
    connect_timeout: Duration::from_secs(10),
    window_bytes: 128 << 10,
    window_follows_rails: false,
    outage_timeout: Duration::from_secs(10),
    pause_timeout: None,
    resume_timeout: Duration::from_secs(3),
    idle_after: Duration::from_secs(1),
    linger: None,
    carries_stream: false,
};

/// What a queue pair carries.
#[derive(Debug)]
enum Packet {
    Data(Part, Vec<u8>),
    Acks(Acks),
}

/// What an end's kernel would say of its socket.
#[derive(Debug, Clone, Copy, Default)]
pub struct Kernel(pub Option<TcpState>);

impl Lanes for Kernel {
    fn tcp_state(&self) -> Option<TcpState> {
        self.0
    }

    fn is_congested(&self, _: Route) -> bool {
        false
    }

    fn queue_pairs_have_delivered(&self) -> bool {
        true
    }

    fn queue_pair_waits_for_ring(&self) -> bool {
        false
    }

    fn may_be_holding_back(&self) -> bool {
        false
    }
}

/// One end, with what it has sent and the other has not yet taken.
#[derive(Debug)]
pub struct End {
    /// Its state machine.
    pub connection: Connection<HeapBlock>,
    /// Where its memory comes from.
    pub pool: HeapPool,
    /// The news that its user has had.
    pub events: Events,
    /// Its socket, if it has one.
    pub kernel: Kernel,
    /// How often it has written to its socket.
    pub socket_writes: usize,
    on_socket: Vec<u8>,
    on_queue_pair: VecDeque<Packet>,
    decoder: Decoder,
    redial: Option<Introduction>,
}

impl End {
    fn new(is_client: bool, settings: Settings) -> Self {
        let (role, budget) = (
            Role { is_client, is_companion: false },
            Budget::new(Meters::default(), 1 << 30, None),
        );
        Self {
            connection: Connection::new(role, settings, budget, MAX_MESSAGE_BYTES, 1),
            pool: HeapPool::default(),
            events: Events::empty(),
            kernel: Kernel::default(),
            socket_writes: 0,
            on_socket: Vec::new(),
            on_queue_pair: VecDeque::new(),
            decoder: Decoder::default(),
            redial: None,
        }
    }

    /// Adds a message to the stream, if there is room.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.connection.admit(message.len())?;
        self.connection.admit_to_send_buffer()?;
        let mut record = [&(message.len() as u64).to_le_bytes(), message].concat();
        record.resize(record_bytes(message.len()), 0);
        self.connection.push(&HeapBlock::new(record), 0, record_bytes(message.len()), 1);
        Ok(())
    }

    /// The next message, or `None` at the end of the stream.
    pub fn recv(&mut self) -> Result<Option<Vec<u8>>> {
        let Some(len) = self.connection.next_message()? else { return Ok(None) };
        let (block, offset) = self.connection.take_message(len);
        Ok(Some(block.to_vec(offset, len)))
    }

    /// Takes bytes from its socket, which need not end with a frame.
    pub fn read_socket(&mut self, bytes: &[u8]) {
        let bytes = [&std::mem::take(&mut self.decoder.leftover), bytes].concat();
        let mut rest = &bytes[..];
        let mut read_frames = || {
            while !self.connection.lifecycle().is_closed()
                && let Some(frame) = self.decoder.next(&mut rest)?
            {
                self.connection.handle_frame(frame, &mut self.pool)?;
            }
            Ok(())
        };
        match read_frames() {
            Ok(()) => self.decoder.leftover.extend(rest),
            Err(error) => self.connection.fail(error),
        }
        self.connection.handle_arrivals();
        self.connection.request_transmit();
    }

    fn read_packet(&mut self, packet: Packet) {
        let result = match packet {
            _ if self.connection.lifecycle().has_ended() => Ok(()),
            Packet::Data(part, bytes) => {
                self.connection.streams_mut().1.copy(part, &bytes, &mut self.pool)
            }
            Packet::Acks(acks) => self.connection.handle_acks(acks),
        };
        result.unwrap_or_else(|error| self.connection.fail(error));
        self.connection.handle_arrivals();
        self.connection.request_transmit();
    }

    fn attach_socket(&mut self) {
        (self.kernel, self.decoder) = (Kernel(Some(TcpState::default())), Decoder::default());
        self.on_socket.clear();
        self.connection.attach_socket(COUNTERSIGN);
    }

    fn write_socket(&mut self, bytes: &[u8]) {
        self.socket_writes += usize::from(!bytes.is_empty());
        self.on_socket.extend(bytes);
    }

    /// Does what the state machine asks for, until it asks for nothing.
    fn run(&mut self) {
        loop {
            match self.connection.poll_action() {
                Some(Action::Send(frames)) => self.write_socket(&frames),
                Some(Action::Redial(introduction)) => self.redial = Some(introduction),
                Some(Action::CloseSocket { .. }) => self.kernel = Kernel(None),
                Some(Action::CloseLanes { .. }) => {
                    self.kernel = Kernel(None);
                    self.connection.free_buffers();
                }
                Some(_) => {}
                None if self.connection.wants_transmit() => self.transmit(),
                None => return self.events |= self.connection.take_events(),
            }
        }
    }

    fn transmit(&mut self) {
        if !self.connection.lifecycle().has_ended() {
            let outbox = self.connection.outbox();
            self.connection.allow(outbox.sendable_end().saturating_sub(outbox.allowed));
            let plan = self.connection.plan_transmit(ACK_BYTES);
            let is_on_socket = plan.data == Some(Route::Socket) && self.connection.socket_is_open();
            let is_on_queue_pair =
                plan.data == Some(Route::Fast) && self.connection.router().fast_lane().is_some();
            let mut frames = Vec::new();
            while let Some(piece) =
                self.connection.outbox().peek().filter(|_| is_on_socket || is_on_queue_pair)
            {
                let part = Part { len: piece.part.len.min(PART_BYTES), ..piece.part };
                let bytes = piece.block.to_vec(piece.offset, part.len);
                if is_on_socket {
                    Frame::Data(part, &bytes).encode(0, &mut frames);
                } else {
                    self.on_queue_pair.push_back(Packet::Data(part, bytes));
                }
                self.connection.streams_mut().0.advance(part.len);
            }
            if plan.acks == Some(LaneKind::Verbs) {
                self.on_queue_pair.push_back(Packet::Acks(self.connection.take_acks()));
            } else if self.connection.socket_is_open()
                && (plan.acks.is_some() || !frames.is_empty())
            {
                Frame::Acks(self.connection.take_acks()).encode(0, &mut frames);
            }
            self.write_socket(&frames);
        }
        // No time passes here, so there is none to wait for a message that they could ride on.
        if self.connection.finish_transmit(false, &self.kernel) {
            self.connection.stop_delaying_acks();
        }
        if self.connection.lifecycle().is_closing() {
            self.connection.try_leave();
        }
    }

    /// Gives `other` up to `limit` bytes of the socket, and one packet. Returns whether there was anything.
    fn deliver_to(&mut self, other: &mut Self, limit: usize) -> bool {
        let bytes = Vec::from_iter(self.on_socket.drain(..limit.min(self.on_socket.len())));
        let packet = self.on_queue_pair.pop_front();
        let has_moved = !bytes.is_empty() || packet.is_some();
        if !bytes.is_empty() && other.kernel.0.is_some() {
            other.read_socket(&bytes);
        }
        packet.into_iter().for_each(|packet| other.read_packet(packet));
        has_moved
    }
}

/// Two ends, and the network between them.
#[derive(Debug)]
pub struct Pair {
    /// The end that dials.
    pub client: End,
    /// The other.
    pub server: End,
    /// Whether the client's redials reach the server.
    pub server_listens: bool,
    now: Instant,
}

impl Pair {
    /// Two ends that are connected by a socket.
    pub fn new(start: Instant, settings: Settings) -> Self {
        let (client, server) = (End::new(true, settings), End::new(false, settings));
        let mut pair = Self { client, server, server_listens: true, now: start };
        let introduction = pair.client.connection.introduce(1, [5; 16]);
        pair.server
            .connection
            .handle_introduction(introduction)
            .expect("a client of ours says nothing wrong");
        for end in [&mut pair.client, &mut pair.server] {
            end.connection.handle_terms(Terms { tcp_allowed: true, tries_verbs: false });
            end.attach_socket();
        }
        pair.server.connection.welcome(2, 3);
        pair.settle();
        pair
    }

    /// Moves up to `limit` bytes and one packet in each direction. Returns whether anything happened.
    pub fn step(&mut self, limit: usize) -> bool {
        self.client.run();
        self.server.run();
        let redial = self.client.redial.take();
        redial.into_iter().for_each(|introduction| self.answer_redial(introduction));
        let has_moved = self.client.deliver_to(&mut self.server, limit)
            | self.server.deliver_to(&mut self.client, limit);
        has_moved || redial.is_some()
    }

    fn answer_redial(&mut self, introduction: Introduction) {
        if !self.server_listens || !self.server.connection.handle_resume(introduction.attempt.get())
        {
            return self.client.connection.handle_redial_failed(false);
        }
        self.server.run();
        self.server.attach_socket();
        self.server.connection.welcome(2, 3);
        self.client.attach_socket();
    }

    /// Steps until nothing happens. No time passes.
    pub fn settle(&mut self) {
        while self.step(usize::MAX) {}
    }

    /// Lets `time` pass, and settles at each timer on the way.
    pub fn advance(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            self.settle();
            let timeouts = [&mut self.client, &mut self.server]
                .map(|each| each.connection.poll_timeout(self.now));
            let Some(next) = timeouts.into_iter().flatten().min().filter(|&next| next <= end)
            else {
                break;
            };
            self.now = self.now.max(next);
            for each in [&mut self.client, &mut self.server] {
                each.connection.handle_timeout(self.now, &each.kernel);
            }
        }
        self.now = end;
    }

    /// Resets the TCP connection. What was on its way is lost.
    pub fn break_socket(&mut self) {
        for end in [&mut self.client, &mut self.server] {
            end.run();
            end.on_socket.clear();
            if end.kernel.0.is_some() {
                end.connection.handle_socket_lost(false);
                end.run();
            }
        }
    }

    /// Gives the ends a queue pair, or with `false` destroys theirs and loses what was on its way.
    pub fn set_queue_pair(&mut self, works: bool) {
        for end in [&mut self.client, &mut self.server] {
            let has_one = end.connection.router().fast_lane().is_some();
            if works && !has_one && !end.connection.lifecycle().has_ended() {
                end.connection.handle_path_up(0, true);
                end.connection.request_transmit();
            } else if !works && has_one {
                end.on_queue_pair.clear();
                end.connection.streams_mut().1.rewind();
                end.connection.handle_path_down(0, false);
            }
        }
    }
}

/// The message with this `number` in a schedule. Now and then one is longer than the window.
fn message(number: usize) -> Vec<u8> {
    vec![number as u8; [0, 1, 100, 9000, 70_000, 7, 30, 300_000][number % 8]]
}

/// Sends messages both ways while lanes come and go as `schedule` says, and then lets the faults stop.
///
/// # Panics
/// Unless every message arrives once and in order, and both ends then close cleanly.
pub fn check_schedule(start: Instant, schedule: &[u8]) {
    let carries_stream = schedule.len().is_multiple_of(2);
    let mut pair = Pair::new(start, Settings { carries_stream, ..SETTINGS });
    let (mut sent, mut received) = ([0; 2], [0; 2]);
    let mut read = |end: &mut End, side: usize| match end.recv() {
        Err(Error::WouldBlock) => received[side],
        result => {
            assert!(
                result.expect("no fault here ends a connection") == Some(message(received[side]))
            );
            received[side] += 1;
            received[side]
        }
    };
    for &byte in schedule {
        let (side, amount) = (usize::from(byte & 1), usize::from(byte >> 4));
        let end = if side == 0 { &mut pair.client } else { &mut pair.server };
        match byte >> 1 & 7 {
            0 | 1 => sent[side] += usize::from(end.send(&message(sent[side])).is_ok()),
            2 => _ = read(end, side),
            3 | 4 => _ = pair.step(1 << (amount + 3)),
            5 => pair.advance(Duration::from_millis(20 * amount as u64)),
            6 if amount < 8 => end.connection.hold_on_tcp(amount < 3),
            6 => pair.break_socket(),
            _ => pair.set_queue_pair(side == 0),
        }
    }
    // Only a redial may need a timer.
    pair.advance(Duration::from_millis(500));
    for _ in 0..2 * (sent[0] + sent[1]) {
        read(&mut pair.client, 0);
        read(&mut pair.server, 1);
        pair.settle();
    }
    assert_eq!(
        [read(&mut pair.server, 1), read(&mut pair.client, 0)],
        sent,
        "messages are missing"
    );
    pair.client.connection.close(&mut pair.client.pool);
    pair.settle();
    assert!(matches!(pair.server.recv(), Ok(None)));
    assert!(matches!(pair.client.connection.lifecycle().check_alive(), Err(Error::Finished)));
    assert!([&pair.client, &pair.server].iter().all(|end| end.connection.lifecycle().is_closed()));
}

/// Has a connected server that holds some unacknowledged messages read `bytes` from its socket.
///
/// # Panics
/// If they make it hold more than its window and one message allow.
pub fn check_peers_bytes(start: Instant, bytes: &[u8]) {
    let mut pair = Pair::new(start, SETTINGS);
    let server = &mut pair.server;
    server.send(&[1; 5000]).expect("a new connection has room");
    server.run();
    for piece in bytes.chunks(97) {
        server.read_socket(piece);
        server.run();
    }
    while let Ok(Some(message)) = server.recv() {
        assert!(message.len() <= MAX_MESSAGE_BYTES);
    }
    assert!(server.pool.allocated_bytes <= 4 * MAX_MESSAGE_BYTES + 2 * bytes.len());
}
