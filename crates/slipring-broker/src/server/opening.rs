//! Answering a tenant's hello, and starting the two threads that serve an open adapter.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use slipring_fabric::{Domain, Error, ProtectionDomainId, Provider, Result};

use super::Adapters;
use super::drafts::Drafts;
use super::making;
use super::quota::ENTRY_BYTES;
use super::relay::Relay;
use super::session::{House, Session};
use super::toll::Toll;
use crate::calls::{self, Abilities, Hello, MAX_COMPLETIONS, Opening, Port, VERSION, Wish};
use crate::exchange::{Exchange, Log};
use crate::records::{Notice, Request};
use crate::socket::{HUNG_UP, Socket};

const HELLO_WITHIN: Duration = Duration::from_secs(5);

impl<A: Adapters> Session<A> {
    /// The socket closes last, when nothing can reach the tenant's memory any more.
    pub(super) fn run(self, socket: Socket) {
        match self.serve(&socket) {
            Err(Error::Unavailable(why)) if why == HUNG_UP => {}
            Err(error) => {
                tracing::info!(pid = self.pid, %error, "dropped a tenant's connection");
                let _ = socket.reply(Err::<(), _>(error));
            }
            Ok(()) => {}
        }
        // That can block on a file that the tenant has passed, so the seat is kept meanwhile.
        drop(socket);
    }

    fn serve(&self, socket: &Socket) -> Result<()> {
        set_socket_timeout(socket, Timeout::Recv, Some(HELLO_WITHIN))
            .map_err(|e| Error::os("limit a wait", e))?;
        let (Hello { version, wish }, files) =
            socket.receive(true)?.ok_or(Error::Invalid("the tenant said nothing"))?;
        if version != VERSION {
            let why = format!("the tenant speaks version {version} and the broker {VERSION}");
            return Err(Error::Unavailable(why));
        }
        match serde_json::from_value(wish).map_err(|_| Error::Invalid("the hello is malformed"))? {
            Wish::Survey => {
                let ports = self.house.adapters.survey()?.into_iter().map(Port::from);
                socket.reply(Ok(Vec::from_iter(ports)))
            }
            Wish::Open(opening) => self.open(socket, &opening, files),
        }
    }

    fn open(&self, socket: &Socket, opening: &Opening, files: Vec<OwnedFd>) -> Result<()> {
        let (House { adapters, limits, .. }, completions) = (&*self.house, opening.completions);
        Error::check_range("the completion queue's depth", completions, 8..=MAX_COMPLETIONS)?;
        let bytes = Log::<Notice>::bytes(completions) + 3 * completions * ENTRY_BYTES;
        let _pinned = self.quota.bytes.take(bytes)?;
        let file =
            files.into_iter().next().ok_or(Error::Invalid("the log of requests is missing"))?;
        let requests = Log::<Request>::attach(file, completions)?;

        let port = opening.port.as_ref().map(|wanted| {
            let mut offered =
                adapters.survey()?.into_iter().filter(|port| calls::names(wanted, port));
            let port = offered.find(|port| !port.subnets.is_empty());
            port.map(|port| port.name)
                .ok_or(Error::Unavailable("it has no such port that works".into()))
        });
        let port = port.transpose()?;
        // Twice the tenant's, since one of its READs can take two entries here.
        let provider = adapters.open(
            (port.as_deref(), opening.local_ip),
            2 * completions,
            opening.shared_receives,
        )?;
        let maker = provider.queue_maker(ProtectionDomainId::FIRST)?;
        let mut domain = Domain::new(provider);
        domain.set_policy(Toll::new(self.account.gate(None)));
        let mut abilities = Abilities::from(domain.capabilities());
        abilities.completion_depth = completions.min(abilities.completion_depth / 2);
        abilities.remote_reads &= limits.remote_reads;

        let ((notices, log), (bell, their_bell), (making, their_making)) =
            (Log::create(completions)?, Socket::pair()?, Socket::pair()?);
        let shared_depth = if opening.shared_receives { completions } else { 0 };
        let drafts = Mutex::new(Drafts::new(maker, shared_depth));
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name(format!("maker-{}", self.pid));
            let (making, drafts) = (&making, &drafts);
            let _hang_up = HangUp(making);
            thread
                .spawn_scoped(scope, move || making::serve(self, making, drafts))
                .map_err(|e| Error::os("start a thread", e))?;
            let files = [log.as_fd(), their_bell.as_fd(), their_making.as_fd()];
            socket.send(&Ok::<_, String>(abilities), &files)?;
            drop((log, their_bell, their_making));
            Relay::new(self, domain, (socket, Exchange::new(notices, requests, bell)), drafts).run()
        })
    }
}

/// Ends the thread that reads this socket.
struct HangUp<'a>(&'a Socket);

impl Drop for HangUp<'_> {
    fn drop(&mut self) {
        self.0.hang_up();
    }
}
