//! Trying an adapter. The proof is a WRITE in each direction.

use std::future::poll_fn;
use std::task::Poll;

use slipring_fabric::{Error, Event, Op, Remote, Result, Work};

use super::{Attempt, COMPLETION_DEPTH, Connection, Negotiation, Role};
use crate::{AnyProvider, Prepared, QueueMaker, Sizes};

impl Negotiation {
    /// Two rounds for the offer and its answer, one to confirm the connection, and one the proof.
    pub(super) async fn try_rdma(&mut self, allowed: Result<()>) -> Attempt<Connection> {
        let (opened, depths) =
            (allowed.and_then(|()| self.open_adapter()), self.side.options.depths());
        let prepare = |(provider, maker): (AnyProvider, QueueMaker), answering| {
            let queue = maker.prepare(depths, answering)?;
            let offer = queue.offer().to_vec();
            Ok(((provider, queue), offer))
        };
        let ((mut provider, queue), theirs) = if self.side.role == Role::Client {
            let (made, _) = self.round(opened.and_then(|opened| prepare(opened, None))).await?;
            self.round(Ok((made, Vec::new()))).await?
        } else {
            let (opened, theirs) = self.round(opened.map(|opened| (opened, Vec::new()))).await?;
            let (made, _) = self.round(prepare(opened, Some(&theirs))).await?;
            (made, theirs)
        };
        let route = queue.route().to_owned();
        let joined = self.join(queue, &theirs).await.and_then(|queue| provider.add(queue));
        let queue = self.confirm(joined).await?;
        let mut connection = self.connection(provider.0, queue, route);

        let probed = self.probe(&mut connection).await;
        let route = &connection.route;
        let explain =
            |error| Error::Unavailable(format!("a test WRITE on {route} failed: {error}"));
        self.confirm(probed.map_err(explain)).await?;
        Ok(connection)
    }

    fn open_adapter(&mut self) -> Result<(AnyProvider, QueueMaker)> {
        let sizes =
            Sizes { completions: COMPLETION_DEPTH, shared_receives: false, cached_queues: 0 };
        match self.side.adapter.take() {
            Some(adapter) => Ok(adapter),
            None => QueueMaker::open(&self.side.options, self.side.local_addr.ip(), sizes),
        }
    }

    async fn join(&mut self, queue: Prepared, theirs: &[u8]) -> Result<Prepared> {
        let mut pending = Some(queue);
        self.poll_until(|| {
            pending = pending.take().map(|queue| queue.join(theirs)).transpose()?;
            Ok(pending.take_if(|queue| queue.is_connected()))
        })
        .await
    }

    async fn probe(&mut self, Connection { domain, queue, .. }: &mut Connection) -> Result<()> {
        domain.post(*queue, &[Work::new(Op::Write(Remote::default()), None).signaled(0)])?;
        self.poll_until(|| match domain.poll()? {
            Some(Event::Failed { cause, .. } | Event::Broken { cause, .. }) => Err(cause.into()),
            event => Ok(event.map(drop)),
        })
        .await
    }

    /// Repeats `check` until it finds something. It stops early enough to leave time for TCP.
    async fn poll_until<T>(&mut self, mut check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let (clock, stream) = (self.clock.clone(), self.side.stream.clone());
        let time_limit = self.side.options.timeout / 3;
        let deadline = clock.timing().now + time_limit;
        poll_fn(|_| {
            let why = match check()? {
                Some(found) => return Poll::Ready(Ok(found)),
                None if stream.peer_gave_up() => "the other end gave up".into(),
                None if clock.timing().now >= deadline => format!("no answer in {time_limit:.1?}"),
                None => {
                    clock.timing().polls_adapter = true;
                    return Poll::Pending;
                }
            };
            Poll::Ready(Err(Error::Unavailable(why)))
        })
        .await
    }
}
