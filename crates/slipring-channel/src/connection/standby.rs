//! A channel's socket: getting one, and reading its frames.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use slipring_link::Call;
use slotmap::Key;
use zerocopy::IntoBytes;

use super::Connection;
use crate::host::{Dial, Guest};
use crate::hub::{Errand, Hub, Source};
use crate::lane::{FRAME_MESSAGE_BYTES, ShmLane, SocketLane};
use crate::{Channel, Error, Result};
use slipring_proto::wire::Acks;
use slipring_proto::wire::frame::{self, Frame, Introduction, Welcome};

/// More than an honest peer can make us queue, by reading nothing and asking for answers.
const MAX_UNSENT_BYTES: usize = 4 * FRAME_MESSAGE_BYTES;
/// Reads in one go, so that one peer cannot keep the context.
const MAX_READS: usize = 16;

/// What binds a channel to its other end.
#[derive(Debug, Default)]
pub(super) struct Tie {
    pub(super) is_client: bool,
    /// The user had its name before it worked, and waits to hear.
    pub(super) awaited: bool,
    pub(super) peer_addr: Option<SocketAddr>,
    pub(super) local_addr: Option<SocketAddr>,
    /// Why the handshake ruled out each better transport.
    pub(super) reason: String,
    /// Its place in the backlog, until it is accepted.
    pub(super) ticket: Option<Arc<()>>,
    pub(super) incarnation: u128,
    pub(super) pairing: u128,
    /// What the client last said, with the secret.
    pub(super) introduction: Introduction,
    /// What the server's welcome must hold.
    countersign: [u8; 32],
}

impl Tie {
    pub(super) fn for_companion(&self) -> Self {
        let Self { is_client, peer_addr, local_addr, pairing, .. } = *self;
        Self { is_client, awaited: true, peer_addr, local_addr, pairing, ..Self::default() }
    }
}

impl Connection {
    /// The client's end.
    pub(crate) fn connect(
        id: Channel,
        address: String,
        secret: [u8; 16],
        greeting_timeout: Option<Duration>,
        hub: &mut Hub,
    ) -> Self {
        let mut connection = Self::new(id, hub.config.max_message_bytes);
        (connection.tie.is_client, connection.tie.awaited) = (true, true);
        connection.set_deadline(hub.now + hub.config.options.time_limit(), hub);
        connection.tie.introduction = Introduction {
            context: hub.mailbox.id.into(),
            max_message_bytes: (hub.config.max_message_bytes as u64).into(),
            limit: connection.inbox.tell(hub.window_bytes()).limit,
            secret,
            ..Introduction::default()
        };
        let introduction = connection.tie.introduction.as_bytes().to_vec();
        connection.dial(address, Call { introduction, resumes: None, greeting_timeout }, hub);
        connection
    }

    pub(super) fn dial(&self, address: String, call: Call, hub: &Hub) {
        let (options, mailbox) = (hub.config.options.clone(), hub.mailbox.clone());
        hub.host.clone().dial(Dial { address, options, call, mailbox, channel: self.id });
    }

    /// The server's end.
    pub(crate) fn accept(id: Channel, mut guest: Guest, awaited: bool, hub: &mut Hub) -> Self {
        let mut connection = Self::new(id, hub.config.max_message_bytes);
        connection.tie.awaited = awaited;
        (connection.tie.introduction, connection.tie.ticket) =
            (guest.introduction, guest.ticket.take().filter(|_| !awaited));
        connection.limit_messages(guest.introduction.max_message_bytes.get());
        let acks = Acks { limit: guest.introduction.limit, ..Acks::default() };
        let begun =
            connection.take_acks(acks, hub).and_then(|()| connection.take_terms(&mut guest, hub));
        if let Err(error) = begun.and_then(|()| connection.welcome(&guest, hub)) {
            connection.fail(error, hub);
        }
        connection
    }

    fn limit_messages(&mut self, peers_limit: u64) {
        self.max_message_bytes = (self.max_message_bytes as u64).min(peers_limit) as usize;
    }

    /// Takes what the first handshake settled.
    fn take_terms(&mut self, guest: &mut Guest, hub: &mut Hub) -> Result<()> {
        let standby = &mut guest.standby;
        (self.tie.peer_addr, self.tie.local_addr) =
            (Some(standby.peer_addr), Some(standby.local_addr));
        (self.tie.incarnation, self.tie.reason) =
            (standby.peer_incarnation, std::mem::take(&mut standby.reason));
        (self.tie.pairing, self.peer) = (standby.pairing, hub.peers.join(standby.pairing, self.id));
        self.checkpoint = self.new_checkpoint(hub)?;
        self.check_policy(hub)?;
        self.tcp_allowed = standby.tcp;
        self.held[0] &= standby.tcp;
        self.upgrade = standby.rdma.then(Box::default);
        // From here on its host shows whether the peer is there, and it may be slow to poll.
        let lingers = self.life.released && hub.config.tuning.linger.is_some();
        self.life.deadline.take_if(|_| !lingers && !self.life.hurried);
        if let Some(pipe) = standby.pipe.take() {
            let (socket, ours, theirs) = pipe.into_parts();
            self.shm = Some(ShmLane::new(ours, theirs));
            let [tag, _]: [[u8; 8]; 2] = zerocopy::transmute!(self.tie.introduction.secret);
            hub.doorbells.add(self.id, (standby.pairing, tag), socket)?;
            self.heat(hub);
        }
        Ok(())
    }

    fn take_socket(&mut self, guest: &Guest, hub: &mut Hub) -> Result<()> {
        self.tie.countersign = guest.standby.countersign(&self.tie.introduction.secret);
        hub.watch(
            &*self.socket.insert(SocketLane::new(guest.wire.clone())),
            Source::Socket(self.id),
        )
    }

    fn welcome(&mut self, guest: &Guest, hub: &mut Hub) -> Result<()> {
        self.take_socket(guest, hub)?;
        let welcome = Welcome {
            context: hub.mailbox.id.into(),
            channel: self.id.data().as_ffi().into(),
            max_message_bytes: (hub.config.max_message_bytes as u64).into(),
            acks: self.inbox.tell(hub.window_bytes()),
            countersign: self.tie.countersign,
        };
        self.socket.iter_mut().for_each(|socket| _ = socket.say(Frame::Welcome(welcome)));
        self.use_socket(hub);
        Ok(())
    }

    /// Starts to use a socket that both ends have taken, and says again what the last one may have lost.
    pub(super) fn use_socket(&mut self, hub: &mut Hub) {
        self.socket.iter_mut().for_each(|socket| socket.welcomed = true);
        let resumed = self.resume.take().is_some();
        if resumed {
            self.note("resumed on a new socket".into(), hub);
            self.inbox.repeat_acks();
            // A wake-up may have been lost with the old one.
            self.heat(hub);
        }
        if resumed || self.held[0] {
            self.say(Frame::Hold(self.held[0]), hub);
        }
        self.call_for_companion(hub);
        if self.upgrade.is_some() {
            self.continue_upgrade(hub)
        } else {
            self.announce(hub)
        }
        self.mark_dirty(hub);
    }

    /// Handles the end of our own dial.
    pub(crate) fn handle_dialed(
        &mut self,
        result: slipring_link::Result<Box<Guest>>,
        hub: &mut Hub,
    ) {
        if self.life.fate.is_some() {
            return;
        }
        let taken = match (result, &mut self.resume) {
            (Ok(guest), Some(resume)) => {
                // The process is there. Its heartbeats will show whether it stays so.
                resume.note_answer();
                self.take_socket(&guest, hub)
            }
            (Ok(mut guest), None) => {
                self.take_terms(&mut guest, hub).and_then(|()| self.take_socket(&guest, hub))
            }
            (Err(error), Some(resume)) => {
                resume.note_failure(&error);
                return self.redial_later(hub);
            }
            (Err(error), None) => Err(error.into()),
        };
        if let Err(error) = taken {
            self.fail(error, hub);
        }
    }

    /// Gives this channel a client's new socket, if that client is its other end.
    pub(crate) fn handle_resumer(&mut self, guest: &Guest, hub: &mut Hub) -> bool {
        let genuine = !self.tie.is_client
            && !self.is_companion()
            && self.life.fate.is_none()
            && guest.standby.peer_incarnation == self.tie.incarnation
            && guest.standby.client_knows(&self.tie.introduction.secret)
            && guest.introduction.attempt > self.tie.introduction.attempt;
        if !genuine {
            return false;
        }
        self.tie.introduction.attempt = guest.introduction.attempt;
        self.drop_socket(hub);
        if self.life.fate.is_some() {
            return false;
        } else if let Err(error) = self.welcome(guest, hub) {
            self.fail(error, hub);
        }
        true
    }

    /// Sends a control frame, if there is a socket. A new one is told all that matters again.
    pub(super) fn say(&mut self, frame: Frame<'_>, hub: &mut Hub) {
        let unsent =
            self.socket.as_mut().filter(|socket| socket.welcomed).map(|socket| socket.say(frame));
        hub.sockets_used = true;
        self.mark_dirty(hub);
        if unsent > Some(MAX_UNSENT_BYTES) {
            self.end(Error::Protocol("it asks for answers and does not read them"), false, hub);
        }
    }

    /// Reads the socket, and goes on writing to it.
    pub(crate) fn handle_socket(&mut self, buffer: &mut [u8], hub: &mut Hub) {
        if self.kin.has_companion && self.socket.as_ref().is_some_and(SocketLane::companion_waits) {
            hub.errands.push_back((self.id, Errand::Write));
        }
        for _ in 0..MAX_READS {
            let Some(socket) = &mut self.socket else { return };
            let known = socket.decoder.leftover.len();
            let len = match socket.read(buffer) {
                Ok(len) => len,
                Err(error) => {
                    return self
                        .lose_socket(![Errno::PIPE, Errno::CONNRESET].contains(&error), hub);
                }
            };
            let result = self.take_frames(&buffer[..len], hub);
            if len > known {
                self.note_input(hub);
            }
            self.mark_dirty(hub);
            if let Err(error) = result {
                return self.fail(error, hub);
            } else if len < buffer.len() {
                return;
            }
        }
    }

    pub(super) fn take_frames(&mut self, mut bytes: &[u8], hub: &mut Hub) -> Result<()> {
        while let Some(socket) = &mut self.socket {
            let Some(frame) = socket.decoder.next(&mut bytes)? else {
                socket.decoder.leftover.extend(bytes);
                break;
            };
            hub.sockets_used |= !matches!(frame, Frame::Heartbeat);
            let (welcomed, tagged) = (socket.welcomed, socket.decoder.tagged);
            match frame {
                _ if tagged && welcomed && self.kin.has_companion => hub.relay(self.id, frame),
                _ if tagged => {
                    return Err(Error::Protocol(
                        "it sent a frame for a companion that there is not",
                    ));
                }
                Frame::Goodbye { acks, reason } => {
                    // Until it has shown that it is our peer, its word on what it holds is worth nothing.
                    self.handle_goodbye(
                        if welcomed { acks } else { Acks::default() },
                        reason,
                        hub,
                    )?;
                }
                Frame::Heartbeat => {}
                _ if self.life.fate.is_some() => {}
                Frame::Welcome(welcome) if !welcomed => self.handle_welcome(&welcome, hub)?,
                Frame::Welcome(_) => return Err(Error::Protocol("it sent a second welcome")),
                Frame::Companion(has_shm) if self.is_companion() => {
                    self.settle_companion(has_shm, hub)?
                }
                _ if !welcomed => return Err(Error::Protocol("it sent no welcome")),
                Frame::Data(part, bytes) => {
                    // While we were paused, the peer may have gone on here from where its ring ends.
                    self.drain_shm(hub);
                    self.inbox.copy(part, bytes, &mut hub.pool)?;
                }
                Frame::Wake => hub.doorbells.note_rung(self.principal()),
                Frame::Acks(acks) => self.take_acks(acks, hub)?,
                Frame::Hold(held) => {
                    self.held[1] = held;
                    self.stir(hub);
                }

                Frame::Companion(offered) => {
                    hub.errands.push_back((self.id, Errand::Greet(offered)))
                }
                Frame::Offer { id, hints, token, offer } => {
                    self.handle_offer(id, (hints, token), offer, hub)?
                }
                Frame::Ready(id) => self.handle_ready(id),
                Frame::Down { id, reason } => self.handle_down(id, &frame::text(reason), hub),
            }
        }
        Ok(())
    }

    fn handle_welcome(&mut self, welcome: &Welcome, hub: &mut Hub) -> Result<()> {
        if welcome.countersign != self.tie.countersign {
            return Err(Error::Protocol("it does not know the channel's secret"));
        }
        let introduction = &mut self.tie.introduction;
        (introduction.server_context, introduction.server_channel) =
            (welcome.context, welcome.channel);
        self.limit_messages(welcome.max_message_bytes.get());
        if self.resume.is_none() {
            hub.doorbells.share(self.id, welcome.context.get());
        }
        if let Some(socket) = &self.socket {
            hub.host.directory().welcome((self.tie.pairing, welcome.context.get()), &socket.wire);
        }
        self.take_acks(welcome.acks, hub)?;
        self.use_socket(hub);
        Ok(())
    }
}
