//! An account at a memory server, and the task that keeps it within reach.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use slipring::rpc;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{Session, explain};
use crate::protocol::{
    CLOSE, ExtentId, IDENTIFY, Identity, NO_ACCOUNT, OPEN, RESUME, Secret, WATCH,
};
use crate::sentinel::Sentinel;

const RESUME_INTERVAL: Duration = Duration::from_millis(250);
const SENTINEL_INTERVAL: Duration = Duration::from_secs(60);
/// A server that is paused or cut off must not keep a client from stopping.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub(crate) enum State {
    Up(Arc<Session>),
    /// The server may well have the data, so requests wait.
    Resuming,
    /// The data is certainly gone, for this reason.
    Lost(String),
    /// We have given it back.
    Closed,
}

impl State {
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self, Self::Lost(_) | Self::Closed)
    }

    pub(super) fn is(&self, session: &Arc<Session>) -> bool {
        matches!(self, Self::Up(current) if Arc::ptr_eq(current, session))
    }
}

/// What a [`Client`](super::Client) shares with its task.
pub(super) struct Account {
    /// The server as the user spelt it.
    pub(super) name: String,
    /// It is resolved once, so that another server behind the same name is not taken for a restart.
    address: SocketAddr,
    pub(super) identity: Identity,
    secret: Secret,
    pub(super) rpc: rpc::Client,
    pub(super) state: watch::Sender<State>,
}

impl std::fmt::Debug for Account {
    /// It leaves out the secret.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Account").field("name", &self.name).finish_non_exhaustive()
    }
}

async fn dial(name: &str) -> io::Result<(SocketAddr, rpc::Client)> {
    let unknown =
        |error: io::Error| io::Error::new(error.kind(), format!("cannot reach {name}: {error}"));
    let mut failure = unknown(io::ErrorKind::NotFound.into());
    for address in tokio::net::lookup_host(name).await.map_err(unknown)? {
        match rpc::Client::connect(address).await {
            Ok(rpc) => return Ok((address, rpc)),
            Err(error) => failure = explain(name, &error),
        }
    }
    Err(failure)
}

impl Account {
    /// Also gives the task that must run for it, which ends after the account.
    pub(super) async fn open(
        name: &str,
    ) -> io::Result<(Arc<Self>, impl Future<Output = ()> + use<>)> {
        let (address, rpc) = dial(name).await?;
        let failed = |error| explain(name, &error);
        let peer = rpc.remote().await.map_err(failed)?;
        let identity = rpc.call(IDENTIFY, &()).await.map_err(failed)?;
        let secret = rpc.call(OPEN, &()).await.map_err(failed)?;
        let session = Arc::new(Session::new((secret, 0), peer, Default::default()));
        let state = watch::Sender::new(State::Up(session.clone()));
        let account = Arc::new(Self { name: name.into(), address, identity, secret, rpc, state });
        let sentinel = account.connect_sentinel().await.inspect_err(|error| {
            tracing::warn!(
                server = name,
                %error,
                "no sentinel connection can be made, so if this process is killed, its memory stays \
                 taken until `slipring far free`"
            );
        });
        Ok((account.clone(), Task(account).run(session, sentinel.ok())))
    }

    /// Stops using `session`, and has the next one made.
    pub(super) fn suspend(&self, session: &Arc<Session>, cause: &dyn Display) {
        if self.change_if(|state| state.is(session), State::Resuming) {
            tracing::warn!(server = self.name, %cause, "a memory server is out of reach");
        }
    }

    pub(super) fn close(&self) {
        self.change_if(|state| !state.has_ended(), State::Closed);
    }

    fn lose(&self, cause: &str) {
        if self.change_if(|state| !state.has_ended(), State::Lost(cause.into())) {
            tracing::error!(server = self.name, cause, "the data on a memory server is lost");
        }
    }

    fn change_if(&self, condition: impl FnOnce(&State) -> bool, next: State) -> bool {
        let mut other = next;
        self.state.send_if_modified(|state| {
            let changes = condition(state);
            if changes {
                std::mem::swap(state, &mut other);
            }
            changes
        })
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Follows each session with the next, for as long as the data may exist.
    async fn keep_session(&self, mut session: Arc<Session>) {
        loop {
            tokio::select! {
                cause = session.peer().closed() => self.suspend(&session, &cause),
                () = self.until(|state| !state.is(&session)) => {}
            }
            let (extents, (_, mut epoch)) = (session.extents(), session.ticket());
            drop(session);
            session = loop {
                sleep(RESUME_INTERVAL).await;
                epoch += 1;
                match self.resume(epoch, &extents).await {
                    Ok(session) => break Arc::new(session),
                    Err(error) if error.code() == Some(NO_ACCOUNT) => {
                        return self.lose(&error.to_string());
                    }
                    Err(error) => tracing::debug!(server = self.name, %error, "cannot resume"),
                }
            };
            if self.change_if(|state| !state.has_ended(), State::Up(session.clone())) {
                tracing::warn!(server = self.name, "a memory server is back, with its data");
            }
        }
    }

    async fn resume(&self, epoch: u64, extents: &[ExtentId]) -> rpc::Result<Session> {
        let (peer, ticket) = (self.rpc.remote().await?, (self.secret, epoch));
        // This comes first, so that no other server learns the secret.
        self.check_identity().await?;
        let grants = self.rpc.call(RESUME, &(ticket, extents.to_vec())).await?;
        if grants.len() != extents.len() {
            return Err(io::Error::other("it did not grant each extent").into());
        }
        Ok(Session::new(ticket, peer, extents.iter().copied().zip(grants).collect()))
    }

    async fn check_identity(&self) -> rpc::Result<()> {
        if self.rpc.call(IDENTIFY, &()).await? != self.identity {
            return Err(rpc::Error::new(NO_ACCOUNT, "it has restarted"));
        }
        Ok(())
    }

    /// Replaces each sentinel that ends, until the server has closed one and takes no other.
    async fn keep_sentinel(&self, mut sentinel: Option<Sentinel>) {
        loop {
            let closed = match sentinel {
                Some(sentinel) => sentinel.closed().await.is_ok(),
                None => {
                    sleep(SENTINEL_INTERVAL).await;
                    false
                }
            };
            if closed {
                // Requests must wait while we find out whether the server has gone.
                self.change_if(|state| !state.has_ended(), State::Resuming);
            } else {
                self.until(|state| matches!(state, State::Up(_))).await;
            }
            sentinel = loop {
                match self.connect_sentinel().await {
                    Ok(sentinel) => break Some(sentinel),
                    Err(_) if !closed => break None,
                    // A middlebox can close a sentinel too, and we can be short of descriptors.
                    Err(error) if error.code() == Some(NO_ACCOUNT) || self.is_refused().await => {
                        return self.lose("it has stopped, or has freed this client's memory");
                    }
                    Err(_) => sleep(RESUME_INTERVAL).await,
                }
            };
        }
    }

    /// Whether the server's host says that nothing listens on its port.
    async fn is_refused(&self) -> bool {
        let connected = timeout(CLOSE_TIMEOUT, tokio::net::TcpStream::connect(self.address)).await;
        matches!(connected, Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused)
    }

    async fn connect_sentinel(&self) -> rpc::Result<Sentinel> {
        self.check_identity().await?;
        let (mut server, socket) = (self.address, Sentinel::socket(self.address.ip())?);
        let request = (self.secret, server.ip(), socket.local_addr()?.port());
        server.set_port(self.rpc.call(WATCH, &request).await?);
        Ok(Sentinel::connect(socket, server).await?)
    }
}

/// If the runtime drops it, the account ends, so that nothing waits for ever.
struct Task(Arc<Account>);

impl Task {
    async fn run(self, session: Arc<Session>, sentinel: Option<Sentinel>) {
        let account = &self.0;
        tokio::select! {
            () = account.keep_session(session) => {}
            () = account.keep_sentinel(sentinel) => {}
            () = account.until(State::has_ended) => {}
        }
        if matches!(*account.state.borrow(), State::Closed) {
            let goodbye = async {
                account.check_identity().await?;
                account.rpc.call(CLOSE, &account.secret).await
            };
            let _ = timeout(CLOSE_TIMEOUT, goodbye).await;
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.close();
    }
}
