//! Spreading calls over endpoints.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response, Uri};
use slipring_channel::runtime::lock;
use tokio::sync::Notify;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint};
use tower_service::Service;

use crate::Connector;

/// The pause before trying an endpoint again starts at the first and doubles up to the second.
const RETRY: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(2)];

/// Spreads calls over several endpoints in turn. Give it to a generated client in place of a `Channel`.
///
/// It stands in for `Channel::balance_list` and `balance_channel`, which take no connector. A call that
/// finds its endpoint gone fails, and the endpoint is passed over until it can be reached again. If none
/// can, calls try them all the same. Clones share the endpoints.
#[derive(Debug, Clone)]
pub struct Balancer(Arc<Members>);

#[derive(Debug)]
struct Members {
    connector: Connector,
    backends: Mutex<Vec<Arc<Backend>>>,
    turn: AtomicUsize,
    /// A first attempt has ended, or no longer matters.
    settled: Arc<Notify>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Health {
    /// The first attempt to reach it is under way.
    New,
    Up,
    /// A task is trying to reach it.
    Down,
}

#[derive(Debug)]
struct Backend {
    endpoint: Endpoint,
    connector: Connector,
    line: Mutex<Line>,
}

#[derive(Debug)]
struct Line {
    channel: Channel,
    health: Health,
    /// Before the next attempt. Only a call that gets through resets it.
    pause: Duration,
}

impl Balancer {
    /// One with these endpoints. It must be made within a runtime.
    pub fn new(endpoints: impl IntoIterator<Item = Endpoint>, connector: Connector) -> Self {
        let (backends, turn, settled) = Default::default();
        let balancer = Self(Arc::new(Members { connector, backends, turn, settled }));
        endpoints.into_iter().for_each(|endpoint| balancer.insert(endpoint));
        balancer
    }

    /// Adds an endpoint, in place of any with the same URI. It gets calls once it has been reached.
    pub fn insert(&self, endpoint: Endpoint) {
        let connector = self.0.connector.clone();
        let channel = endpoint.connect_with_connector_lazy(connector.clone());
        let line = Mutex::new(Line { channel, health: Health::New, pause: Duration::ZERO });
        let backend = Arc::new(Backend { endpoint, connector, line });
        let mut backends = lock(&self.0.backends);
        backends.retain(|other| other.endpoint.uri() != backend.endpoint.uri());
        backends.push(backend.clone());
        drop(backends);
        tokio::spawn(Backend::reach(Arc::downgrade(&backend), self.0.settled.clone()));
    }

    /// Sends no more calls to an endpoint. Those under way go on.
    pub fn remove(&self, uri: &Uri) {
        lock(&self.0.backends).retain(|backend| backend.endpoint.uri() != uri);
        self.0.settled.notify_waiters();
    }
}

impl Members {
    /// The next endpoint that is up. With none, it waits for first attempts, and then takes any.
    async fn pick(&self) -> Option<Arc<Backend>> {
        let turn = self.turn.fetch_add(1, Relaxed);
        loop {
            let settled = self.settled.notified();
            {
                let backends = lock(&self.backends);
                let healths =
                    Vec::from_iter(backends.iter().map(|backend| lock(&backend.line).health));
                let up = Vec::from_iter(
                    (0..backends.len()).filter(|&index| healths[index] == Health::Up),
                );
                if let Some(place) = turn.checked_rem(up.len()) {
                    return Some(backends[up[place]].clone());
                } else if !healths.contains(&Health::New) {
                    return Some(backends[turn.checked_rem(backends.len())?].clone());
                }
            }
            settled.await;
        }
    }
}

impl Backend {
    /// Connects again and again, until that works or the endpoint is removed.
    async fn reach(this: Weak<Self>, settled: Arc<Notify>) -> Option<()> {
        loop {
            let pause = lock(&this.upgrade()?.line).next_pause();
            tokio::time::sleep(pause).await;
            let backend = this.upgrade()?;
            let reached = backend.endpoint.connect_with_connector(backend.connector.clone()).await;
            let mut line = lock(&backend.line);
            line.health = if reached.is_ok() { Health::Up } else { Health::Down };
            settled.notify_waiters();
            match reached {
                Ok(channel) => {
                    line.channel = channel;
                    return Some(());
                }
                Err(error) => {
                    tracing::debug!(target: "slipring", uri = %backend.endpoint.uri(), ?error, "cannot connect")
                }
            }
        }
    }
}

impl Line {
    fn next_pause(&mut self) -> Duration {
        let longer = (2 * self.pause).clamp(RETRY[0], RETRY[1]);
        std::mem::replace(&mut self.pause, longer)
    }
}

impl Service<Request<Body>> for Balancer {
    type Response = Response<Body>;
    type Error = Box<dyn std::error::Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let members = self.0.clone();
        Box::pin(async move {
            let backend = members
                .pick()
                .await
                .ok_or_else(|| Status::unavailable("the balancer has no endpoints"))?;
            let mut channel = lock(&backend.line).channel.clone();
            let send = async {
                std::future::poll_fn(|cx| channel.poll_ready(cx)).await?;
                channel.call(request).await
            };
            let result = send.await;
            let mut line = lock(&backend.line);
            match result.as_ref().map_err(std::error::Error::source) {
                Ok(_) => line.pause = RETRY[0],
                // The call's own deadline says nothing about the endpoint.
                Err(Some(cause)) if cause.is::<tonic::TimeoutExpired>() => {}
                Err(_) if line.health == Health::Up => {
                    line.health = Health::Down;
                    tokio::spawn(Backend::reach(Arc::downgrade(&backend), members.settled.clone()));
                }
                Err(_) => {}
            }
            Ok(result?)
        })
    }
}
