//! Making a connection, and giving it the sockets and the memory that handshakes bring.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use slipring_link::{AdmittedSocket, Call};
use slipring_proto::connection::{Role, Terms};
use slipring_proto::wire::frame::Introduction;
use slotmap::Key;
use zerocopy::IntoBytes;

use super::Connection;
use super::identity::Identity;
use super::ring::Ring;
use crate::error::Result;
use crate::event::Channel;
use crate::host::{Dial, NewSocket};
use crate::lane::{EventSource, ShmLane, SocketLane};
use crate::memory::Cache;
use crate::resources::Resources;

impl Connection {
    fn for_channel(channel: Channel, is_client: bool, resources: &mut Resources) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let identity =
            Identity { channel, serial: SERIAL.fetch_add(1, Relaxed), ..Identity::default() };
        Self::new(
            Role { is_client, is_companion: false },
            identity,
            resources.config.max_message_bytes,
            resources,
        )
    }

    /// The client's end, which starts to dial.
    pub(crate) fn connect(
        channel: Channel,
        address: String,
        secret: [u8; 16],
        greeting_timeout: Option<Duration>,
        resources: &mut Resources,
    ) -> Self {
        let mut connection = Self::for_channel(channel, true, resources);

        let introduction = connection.protocol.introduce(resources.mailbox.id, secret);
        let call = Call {
            introduction: introduction.as_bytes().to_vec(),
            resumes: None,
            greeting_timeout,
        };
        connection.dial(address, call, resources);
        connection
    }

    pub(super) fn redial(&self, introduction: Introduction, resources: &Resources) {
        let resumes = Some((self.identity.incarnation, self.protocol.secret()));
        let call = Call {
            introduction: introduction.as_bytes().to_vec(),
            resumes,
            greeting_timeout: None,
        };
        if let Some(address) = self.identity.peer_addr {
            self.dial(address.to_string(), call, resources);
        }
    }

    fn dial(&self, address: String, call: Call, resources: &Resources) {
        let (options, mailbox) = (resources.config.options.clone(), resources.mailbox.clone());
        resources.host.clone().dial(Dial {
            address,
            options,
            call,
            mailbox,
            channel: self.identity.channel,
        });
    }

    /// Takes the result of our own dial.
    pub(crate) fn handle_dialed(
        &mut self,
        result: slipring_link::Result<Box<NewSocket>>,
        resources: &mut Resources,
    ) {
        if self.protocol.lifecycle().has_ended() {
            return;
        }
        let taken = match (result, self.protocol.is_resuming()) {
            (Ok(socket), true) => self.take_socket(&socket, resources),
            (Ok(mut socket), false) => self
                .take_terms(&mut socket.admitted, resources)
                .and_then(|()| self.take_socket(&socket, resources)),
            (Err(error), true) => {
                return self
                    .protocol
                    .handle_redial_failed(matches!(error, slipring_link::Error::OtherProcess));
            }
            (Err(error), false) => Err(error.into()),
        };
        if let Err(error) = taken {
            self.fail(error);
        }
    }

    /// Notes which of the server's contexts has taken our socket.
    pub(super) fn handle_welcome(&mut self, context: u64, resources: &mut Resources) {
        if self.lanes.ring.is_some() {
            resources.doorbells.note_servers_context(self.identity.channel, context);
            self.protocol.plan_review();
            if resources.doorbells.are_many() {
                self.share_doorbell(resources);
            }
        }
        if let Some(socket) = &self.lanes.socket {
            resources
                .host
                .directory()
                .add_reader((self.identity.pairing, context), socket.writer());
        }
    }

    /// Has a client's channel use one doorbell with the others to the same context.
    pub(super) fn share_doorbell(&mut self, resources: &mut Resources) {
        let is_open = !self.protocol.lifecycle().has_ended() && !self.protocol.role().is_companion;
        if let Some(ring) = self.lanes.ring.as_mut().filter(|_| is_open) {
            resources.doorbells.share(self.identity.channel);
            ring.set_doorbell(resources.doorbells.of(self.identity.channel));
        }
    }

    /// The server's end.
    pub(crate) fn accept(
        channel: Channel,
        mut socket: NewSocket,
        resources: &mut Resources,
    ) -> Self {
        let mut connection = Self::for_channel(channel, false, resources);
        let mut begin = || {
            connection.protocol.handle_introduction(socket.introduction)?;
            connection.take_terms(&mut socket.admitted, resources)?;
            connection.welcome(&socket, resources)
        };
        if let Err(error) = begin() {
            connection.fail(error);
        }
        connection
    }

    /// Gives up its socket if the client on a new one is its other end. It must then be [welcomed](Self::welcome).
    pub(crate) fn admit_resumer(&mut self, socket: &NewSocket) -> bool {
        socket.admitted.peer_incarnation == self.identity.incarnation
            && socket.admitted.client_knows(&self.protocol.secret())
            && self.protocol.handle_resume(socket.introduction.attempt.get())
    }

    /// Takes a client's socket, and tells the client so.
    pub(crate) fn welcome(&mut self, socket: &NewSocket, resources: &Resources) -> Result<()> {
        self.take_socket(socket, resources)?;
        self.protocol.welcome(resources.mailbox.id, self.identity.channel.data().as_ffi());
        Ok(())
    }

    fn take_socket(&mut self, socket: &NewSocket, resources: &Resources) -> Result<()> {
        self.protocol.attach_socket(socket.admitted.countersign(&self.protocol.secret()));
        let lane = self.lanes.socket.insert(SocketLane::new(socket.writer.clone()));
        resources.poller.watch(&*lane, EventSource::Socket(self.identity.channel))
    }

    /// Takes what the first handshake settled.
    fn take_terms(
        &mut self,
        admitted: &mut AdmittedSocket,
        resources: &mut Resources,
    ) -> Result<()> {
        let channel = self.identity.channel;
        self.identity = Identity {
            peer: resources.peers.join(admitted.pairing, channel),
            peer_addr: Some(admitted.peer_addr),
            local_addr: Some(admitted.local_addr),
            incarnation: admitted.peer_incarnation,
            pairing: admitted.pairing,
            pipe_name: admitted.pipe_name,
            answers_pings: admitted.peer_answers_pings,
            reason: std::mem::take(&mut admitted.reason),
            ..self.identity
        };
        self.policy.checkpoint = resources.checkpoint_for(self.identity.peer_addr)?;
        self.policy.check(self.lanes.virtual_time())?;
        self.apply_terms(
            Terms { tcp_allowed: admitted.tcp, tries_verbs: admitted.rdma },
            resources,
        );
        if let Some(pipe) = admitted.pipe.take() {
            let (doorbell, ours, theirs) = pipe.into_parts();
            let [tag, _]: [[u8; 8]; 2] = zerocopy::transmute!(self.protocol.secret());
            let added = resources.doorbells.add(channel, (admitted.pairing, tag), doorbell);
            self.take_ring(ShmLane::new(ours, theirs), resources);
            added?;
        }
        Ok(())
    }

    fn apply_terms(&mut self, terms: Terms, resources: &mut Resources) {
        self.protocol.handle_terms(terms);
        if let Some(peer) =
            resources.peers.get_mut(self.identity.peer).filter(|_| terms.tries_verbs)
        {
            self.writer
                .set_cache(Cache::new(peer.pool(&resources.budget), resources.budget.clone()));
            self.lanes.paths = Some(Box::default());
        }
    }

    pub(crate) fn take_ring(&mut self, lane: ShmLane, resources: &Resources) {
        let doorbell = resources.doorbells.of(self.identity.channel);
        self.lanes.ring = Some(Ring::new(lane, doorbell, self.protocol.role().is_companion));
        self.protocol.handle_shm_lane();
        self.has_pending_work = true;
    }

    /// A second connection to the same peer, for messages of up to `max_message_bytes`. It has no lane yet.
    pub(crate) fn make_companion(
        &self,
        max_message_bytes: usize,
        resources: &mut Resources,
    ) -> Self {
        let role = Role { is_companion: true, ..self.protocol.role() };
        let identity = Identity { reason: String::new(), ..self.identity.clone() };
        let mut companion = Self::new(role, identity, max_message_bytes, resources);
        let (router, tries_verbs) = (self.protocol.router(), self.lanes.paths.is_some());
        companion.apply_terms(Terms { tcp_allowed: router.tcp_allowed(), tries_verbs }, resources);
        companion.protocol.hold_on_tcp(router.holds().here);
        companion
    }

    /// Lets a companion that has no socket write to ours. Returns whether it now does.
    pub(crate) fn lend_socket(&self, companion: &mut Self) -> bool {
        let needs_one =
            companion.lanes.socket.is_none() && !companion.protocol.lifecycle().has_ended();
        let Some(socket) = self.lanes.socket.as_ref().filter(|_| needs_one) else { return false };
        companion.lanes.socket = Some(socket.borrow());
        companion.protocol.attach_socket([0; 32]);
        true
    }
}
