//! Answering a tenant's hello, and starting the two threads that serve an open adapter.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use slipring_fabric::{Domain, Error, ProtectionDomainId, Provider, Result};

use super::Adapters;
use super::pending::PendingQueues;
use super::policy::TenantPolicy;
use super::quota::ENTRY_BYTES;
use super::relay::Relay;
use super::session::{Session, Shared};
use super::setup;
use crate::calls::{
    self, Hello, MAX_COMPLETIONS, OpenRequest, Port, Purpose, VERSION, WireCapabilities,
};
use crate::exchange::{Exchange, Log};
use crate::records::{EventRecord, Request};
use crate::socket::{HUNG_UP, Socket};

const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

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
        // Closing can block on a file that the tenant has passed, so the connection keeps its permit until then.
        drop(socket);
    }

    fn serve(&self, socket: &Socket) -> Result<()> {
        set_socket_timeout(socket, Timeout::Recv, Some(HELLO_TIMEOUT))
            .map_err(|e| Error::os("limit a wait", e))?;
        let (Hello { version, purpose }, files) =
            socket.receive(true)?.ok_or(Error::Invalid("the tenant said nothing"))?;
        if version != VERSION {
            let why = format!("the tenant speaks version {version} and the broker {VERSION}");
            return Err(Error::Unavailable(why));
        }
        match serde_json::from_value(purpose)
            .map_err(|_| Error::Invalid("the hello is malformed"))?
        {
            Purpose::Survey => {
                let ports = self.shared.adapters.survey()?.into_iter().map(Port::from);
                socket.reply(Ok(Vec::from_iter(ports)))
            }
            Purpose::Open(request) => self.open(socket, &request, files),
        }
    }

    fn open(&self, socket: &Socket, request: &OpenRequest, files: Vec<OwnedFd>) -> Result<()> {
        let (Shared { adapters, limits, .. }, completions) = (&*self.shared, request.completions);
        Error::check_range("the completion queue's depth", completions, 8..=MAX_COMPLETIONS)?;
        let bytes = Log::<EventRecord>::bytes(completions) + 3 * completions * ENTRY_BYTES;
        let _pinned = self.quota.bytes.take(bytes)?;
        let file =
            files.into_iter().next().ok_or(Error::Invalid("the log of requests is missing"))?;
        let requests = Log::<Request>::attach(file, completions)?;

        let port = request.port.as_ref().map(|wanted| {
            let mut offered =
                adapters.survey()?.into_iter().filter(|port| calls::matches_port(wanted, port));
            let port = offered.find(|port| !port.subnets.is_empty());
            port.map(|port| port.name)
                .ok_or(Error::Unavailable("it has no such port that works".into()))
        });
        let port = port.transpose()?;
        // Twice the tenant's, since one of its READs can take two entries here.
        let provider = adapters.open(
            (port.as_deref(), request.local_ip),
            2 * completions,
            request.shared_receives,
        )?;
        let maker = provider.queue_maker(ProtectionDomainId::FIRST)?;
        let mut domain = Domain::new(provider);
        domain.set_policy(TenantPolicy::new(self.account.gate(None)));
        let mut capabilities = WireCapabilities::from(domain.capabilities());
        capabilities.completion_depth = completions.min(capabilities.completion_depth / 2);
        capabilities.remote_reads &= limits.remote_reads;

        let ((events, log), (doorbell, their_doorbell), (setup_socket, their_setup_socket)) =
            (Log::create(completions)?, Socket::pair()?, Socket::pair()?);
        let shared_depth = if capabilities.shared_receives { completions } else { 0 };
        let pending_queues = Mutex::new(PendingQueues::new(maker, shared_depth));
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name(format!("maker-{}", self.pid));
            let (setup_socket, pending_queues) = (&setup_socket, &pending_queues);
            let _hang_up = HangUp(setup_socket);
            thread
                .spawn_scoped(scope, move || setup::serve(self, setup_socket, pending_queues))
                .map_err(|e| Error::os("start a thread", e))?;
            let files = [log.as_fd(), their_doorbell.as_fd(), their_setup_socket.as_fd()];
            socket.send(&Ok::<_, String>(capabilities), &files)?;
            drop((log, their_doorbell, their_setup_socket));
            Relay::new(
                self,
                domain,
                (socket, Exchange::new(events, requests, doorbell)),
                pending_queues,
            )
            .run()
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
