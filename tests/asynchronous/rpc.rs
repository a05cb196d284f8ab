//! Calls and replies.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use slipring::rpc::{
    Client, Error, ErrorKind, Method, Request, Response, Router, Running, Server, Streaming,
};
use slipring::{Builder, Transport};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tower::{Service, ServiceBuilder, ServiceExt};

use crate::common::{Peer, bytes, deadline, drop_after, on, on_each_runtime, own_address, until};

on_each_transport!(
    calls_are_answered_out_of_order,
    each_failure_is_named_and_fails_one_call,
    deadline_and_drop_reach_the_handler,
    stream_is_polled_only_as_it_is_read,
    short_replies_pass_a_long_one,
    dropped_calls_leave_the_connection_whole,
    client_reconnects_and_says_whether_a_call_may_have_run,
);

const DOUBLE: Method<String, (String, String)> = Method::new("double");
/// It answers when the gate lets it.
const WAIT: Method<u32, u32> = Method::new("wait");
const COUNT: Streaming<(u64, usize), Vec<u8>> = Streaming::new("count");

/// What a test can see of the handlers, and do to them.
struct Probe {
    gate: Semaphore,
    started: AtomicUsize,
    dropped: AtomicUsize,
    items: AtomicUsize,
}

struct Visit(Arc<Probe>);

impl Visit {
    fn new(probe: &Arc<Probe>) -> Self {
        probe.started.fetch_add(1, SeqCst);
        Self(probe.clone())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.dropped.fetch_add(1, SeqCst);
    }
}

impl Probe {
    async fn reaches(&self, started: usize, dropped: usize) {
        until(|| (self.started.load(SeqCst), self.dropped.load(SeqCst)) == (started, dropped))
            .await;
    }
}

fn router() -> (Router, Arc<Probe>) {
    let (started, dropped, items) = Default::default();
    let probe = Arc::new(Probe { gate: Semaphore::new(0), started, dropped, items });
    let [waiting, counting] = [(); 2].map(|()| probe.clone());
    let router = Router::new()
        .method(DOUBLE, async |text, call| {
            assert!(call.peer_addr().unwrap().ip().is_loopback());
            Ok((text.clone(), text))
        })
        .method(WAIT, move |number, _| {
            let visit = Visit::new(&waiting);
            async move {
                visit.0.gate.acquire().await.unwrap().forget();
                Ok(number)
            }
        })
        .streaming(COUNT, move |(count, len), _| {
            let visit = Visit::new(&counting);
            let item = move |number| {
                visit.0.items.fetch_add(1, SeqCst);
                Ok(bytes(number, len))
            };
            async move { Ok(stream::iter(0..count).map(item)) }
        })
        .raw("echo", async |request| Ok(Response::One(request.into_body())))
        .raw("sized", async |request| {
            Ok(Response::One(
                vec![1; String::from_utf8_lossy(request.body()).parse().unwrap()].into(),
            ))
        });
    (router, probe)
}

async fn start<S>(builder: Builder, server: Server<S>) -> (Client, Running, String)
where
    S: Service<Request, Response = Response, Error = Error, Future: Send> + Clone + Send + 'static,
{
    let listener = builder.bind(own_address()).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (Client::lazy(&address, builder), server.spawn(listener), address)
}

fn wait(client: &Client, number: u32) -> tokio::task::JoinHandle<Result<u32, Error>> {
    let client = client.clone();
    tokio::spawn(async move { client.call(WAIT, &number).await })
}

fn outcome<T>(result: Result<T, Error>) -> (ErrorKind, bool) {
    let error = result.err().expect("the call succeeded");
    (error.kind(), error.may_have_run())
}

async fn calls_are_answered_out_of_order(transport: Transport) {
    let (router, probe) = router();
    let (client, _server, _) = start(on(transport), Server::new(router)).await;
    let slow = wait(&client, 7);
    probe.reaches(1, 0).await;
    let echo = |seed: u64| {
        let (client, body) =
            (client.clone(), bytes(seed, [0, 64, 32_768, 100_000][seed.min(40) as usize % 4]));
        tokio::spawn(async move { client.call_raw("echo", body.clone()).await.unwrap() == body })
    };
    assert!(join_all((0..1000).map(echo)).await.into_iter().all(Result::unwrap));
    assert_eq!(client.call(DOUBLE, &"é".into()).await.unwrap(), ("é".into(), "é".into()));
    assert!(!slow.is_finished());
    probe.gate.add_permits(1);
    assert_eq!(slow.await.unwrap().unwrap(), 7);
}

async fn each_failure_is_named_and_fails_one_call(transport: Transport) {
    use ErrorKind::*;
    let (router, probe) = router();
    let relay = Client::lazy("no port", Builder::new());
    let failing = |last: fn() -> Result<slipring::Bytes, Error>| async move {
        Ok(Response::Many(
            stream::once(async { Ok("first".into()) })
                .chain(stream::once(async move { last() }))
                .boxed(),
        ))
    };
    let router = router
        .raw("refuse", async |_| Err(Error::new(42, "é".repeat(5000))))
        .raw("panic at once", |_| -> std::future::Ready<_> { panic!("a secret") })
        .raw("panic when polled", async |_| panic!("a secret"))
        .raw("panic later", |_| tokio::task::yield_now().map(|()| panic!("a secret")))
        .raw("panic in a stream", move |_| failing(|| panic!("a secret")))
        .raw("fail in a stream", move |_| failing(|| Err(Error::new(1, "no more"))))
        .raw("relay", move |request| relay.clone().oneshot(request))
        .raw("route again", |request| Router::new().oneshot(request));
    let (client, _server, _) =
        start(on(transport).max_message_bytes(100_000), Server::new(router)).await;
    let bystander = wait(&client, 1);

    let refused = client.call_raw("refuse", "").await.unwrap_err();
    assert_eq!((refused.code(), refused.to_string()), (Some(42), "é".repeat(2048)));
    for (name, body, expected) in [
        ("refuse", vec![], (Failed, true)),
        ("panic at once", vec![], (Panicked, true)),
        ("panic when polled", vec![], (Panicked, true)),
        ("panic later", vec![], (Panicked, true)),
        ("absent", vec![], (UnknownMethod, false)),
        ("double", vec![200], (Encoding, false)),
        ("count", vec![20, 4, 0, 4, 0, 0], (Encoding, true)),
        ("echo", vec![0; 100_001], (TooLong, false)),
        ("sized", b"100001".to_vec(), (TooLong, true)),
        // Its own call was not sent, but the handler did run.
        ("relay", vec![], (Failed, true)),
        ("route again", vec![], (Failed, true)),
    ] {
        let error = client.call_raw(name, body).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_run()), expected, "{name}: {error}");
        assert!(!error.to_string().contains("secret"));
    }
    assert_eq!(outcome(client.send(Request::new("x".repeat(256), "")).await), (TooLong, false));
    assert_eq!(
        outcome(client.call(Method::<_, u8>::new("double"), &"text").await),
        (Encoding, true)
    );
    for (name, kind) in [("panic in a stream", Panicked), ("fail in a stream", Failed)] {
        let Ok(Response::Many(replies)) = client.send(Request::new(name, "")).await else {
            panic!("no stream")
        };
        let replies = replies.map_err(|error| error.kind()).collect::<Vec<_>>().await;
        assert_eq!(replies, [Ok("first".into()), Err(kind)]);
    }
    assert_eq!(client.call_raw("echo", vec![0; 100_000]).await.unwrap().len(), 100_000);
    probe.gate.add_permits(1);
    assert_eq!(bystander.await.unwrap().unwrap(), 1);
}

async fn deadline_and_drop_reach_the_handler(transport: Transport) {
    const LEFT: Method<(), Option<Duration>> = Method::new("left");
    let (router, probe) = router();
    let router =
        router.method(LEFT, async |(), call| Ok(call.deadline().map(|end| end - Instant::now())));
    let (client, _server, _) = start(on(transport), Server::new(router)).await;
    let hour = Duration::from_secs(3600);
    assert_eq!(client.with_timeout(Duration::MAX).call(LEFT, &()).await.unwrap(), None);
    assert!(
        (hour / 2..=hour)
            .contains(&client.with_timeout(hour).call(LEFT, &()).await.unwrap().unwrap())
    );

    let call = wait(&client, 0);
    probe.reaches(1, 0).await;
    call.abort();
    probe.reaches(1, 1).await;
    let late = client.with_timeout(Duration::from_secs(2)).call(WAIT, &0).await;
    assert_eq!(outcome(late), (ErrorKind::TimedOut, true));
    probe.reaches(2, 2).await;
    assert_eq!(
        outcome(client.with_deadline(Instant::now()).call(WAIT, &0).await),
        (ErrorKind::TimedOut, false)
    );

    let replies = client.stream(COUNT, &(u64::MAX, 100_000)).await.unwrap();
    drop(client);
    probe.reaches(3, 2).await;
    drop(replies);
    probe.reaches(3, 3).await;
}

async fn stream_is_polled_only_as_it_is_read(transport: Transport) {
    let (router, probe) = router();
    let (client, _server, _) = start(on(transport), Server::new(router)).await;
    let unread = client.stream(COUNT, &(1000, 1000)).await.unwrap();
    until(|| probe.items.load(SeqCst) > 200).await;
    for _ in 0..20 {
        client.call_raw("echo", "others go on").await.unwrap();
    }
    assert!(probe.items.load(SeqCst) < 260);
    assert!(
        unread
            .try_collect::<Vec<_>>()
            .await
            .unwrap()
            .into_iter()
            .eq((0..1000).map(|n| bytes(n, 1000)))
    );
    for (count, len) in [(0, 0), (6000, 0), (5, 400_000)] {
        let items =
            client.stream(COUNT, &(count, len)).await.unwrap().try_collect::<Vec<_>>().await;
        assert!(items.unwrap().into_iter().eq((0..count).map(|n| bytes(n, len))));
    }
}

async fn short_replies_pass_a_long_one(transport: Transport) {
    let (client, _server, _) = start(on(transport), Server::new(router().0)).await;
    client.call_raw("echo", "connect").await.unwrap();
    let mut long = client.call_raw("sized", (48 << 20).to_string()).boxed();
    // With workers, the long one can arrive at any time while this thread is kept waiting.
    if Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread {
        assert!((&mut long).now_or_never().is_none());
        client.call_raw("echo", "short").await.unwrap();
        assert!((&mut long).now_or_never().is_none(), "the short reply waited for the long one");
    } else {
        drop_after(2, &mut long).await;
    }
    drop(long);
    assert_eq!(client.call_raw("sized", "3000000").await.unwrap().len(), 3_000_000);
}

async fn dropped_calls_leave_the_connection_whole(transport: Transport) {
    let (router, probe) = router();
    let (client, _server, _) = start(on(transport), Server::new(router).max_calls(3)).await;
    let drop_all_kinds = async |times| {
        for len in [10, 500_000] {
            let echoed = drop_after(times, client.call_raw("echo", bytes(5, len))).await;
            assert!(echoed.is_none_or(|echoed| echoed.unwrap() == bytes(5, len)));
            let collect =
                async { client.stream(COUNT, &(3, len)).await?.try_collect::<Vec<_>>().await };
            let items = drop_after(times, collect).await;
            assert!(items.is_none_or(|items| {
                items.unwrap().into_iter().eq((0..3).map(|n| bytes(n, len)))
            }));
        }
    };
    let bystander = wait(&client, 9);
    join_all((1..7).map(drop_all_kinds)).await;
    until(|| probe.started.load(SeqCst) == probe.dropped.load(SeqCst) + 1).await;
    // Every place has come back.
    let others = [wait(&client, 9), wait(&client, 9)];
    until(|| probe.started.load(SeqCst) == probe.dropped.load(SeqCst) + 3).await;
    probe.gate.add_permits(3);
    assert!(
        join_all(others.into_iter().chain([bystander]))
            .await
            .into_iter()
            .all(|call| call.unwrap().unwrap() == 9)
    );
}

async fn client_reconnects_and_says_whether_a_call_may_have_run(transport: Transport) {
    let (first, address) = Peer::serve(transport, &own_address()).await.unwrap();
    let client = Client::lazy(&address, on(transport));
    let before = client.call_raw("who", "").await.unwrap();
    let mut doomed = client.call_raw("never", "").boxed();
    assert!((&mut doomed).now_or_never().is_none());
    drop(first);
    assert_eq!(outcome(doomed.await), (ErrorKind::Unavailable, true));
    assert_eq!(outcome(client.call_raw("who", "").await), (ErrorKind::Unavailable, false));
    let _second = Peer::serve(transport, &address).await.unwrap();
    assert_ne!(client.call_raw("who", "").await.unwrap(), before);
}

#[test]
fn calls_beyond_the_bound_wait_at_the_client() {
    on_each_runtime(async || {
        let (router, probe) = router();
        let (client, _server, _) = start(Builder::new(), Server::new(router).max_calls(4)).await;
        let calls = Vec::from_iter((0..10).map(|number| wait(&client, number)));
        probe.reaches(4, 0).await;
        let late = client.with_timeout(Duration::from_millis(100)).call(WAIT, &0).await;
        assert_eq!((outcome(late), probe.started.load(SeqCst)), ((ErrorKind::TimedOut, false), 4));
        probe.gate.add_permits(10);
        assert!(join_all(calls).await.into_iter().map(|call| call.unwrap().unwrap()).eq(0..10));
    });
}

#[test]
fn tower_layers_wrap_both_ends_and_a_shared_limit_leaks_no_place() {
    on_each_runtime(async || {
        let (router, probe) = router();
        let (first, _server, address) = start(
            Builder::new(),
            Server::new(ServiceBuilder::new().concurrency_limit(1).service(router)),
        )
        .await;
        let [second, third] = [(); 2].map(|()| Client::lazy(&address, Builder::new()));
        second.call_raw("echo", "connect").await.unwrap();
        let holder = wait(&first, 1);
        probe.reaches(1, 0).await;
        let late = second.with_timeout(Duration::from_millis(100)).call(WAIT, &2).await;
        assert_eq!((outcome(late).0, probe.started.load(SeqCst)), (ErrorKind::TimedOut, 1));
        probe.gate.add_permits(1);
        holder.await.unwrap().unwrap();

        let layered =
            ServiceBuilder::new().map_request(|text| Request::new("echo", text)).service(third);
        let reply = layered.oneshot(String::from("layered")).await;
        assert!(matches!(reply, Ok(Response::One(text)) if text == "layered"));
    });
}

#[test]
fn drain_finishes_calls_and_at_its_deadline_cancels_them() {
    on_each_runtime(async || {
        let (router, probe) = router();
        let (client, server, _) = start(Builder::new(), Server::new(router.clone())).await;
        let call = wait(&client, 1);
        probe.reaches(1, 0).await;
        let drained = tokio::spawn(server.drain(deadline()));
        while client.call_raw("echo", "").await.is_ok() {}
        assert!(!drained.is_finished());
        probe.gate.add_permits(1);
        assert_eq!(call.await.unwrap().unwrap(), 1);
        drained.await.unwrap().unwrap();

        let (client, server, _) = start(Builder::new(), Server::new(router)).await;
        let call = wait(&client, 2);
        probe.reaches(2, 1).await;
        let error = server.drain(Instant::now() + Duration::from_millis(50)).await.unwrap_err();
        assert!(error.to_string().contains("streams still open: 1"), "{error}");
        assert_eq!(outcome(call.await.unwrap()), (ErrorKind::Unavailable, true));
        probe.reaches(2, 2).await;
    });
}

/// It is ready once, and then fails.
#[derive(Clone)]
struct Brittle(Router, bool);

impl Service<Request> for Brittle {
    type Response = Response;
    type Error = Error;
    type Future = <Router as Service<Request>>::Future;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), Error>> {
        if self.1 { Err(Error::new(0, "worn out")) } else { Ok(()) }.into()
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.1 = true;
        self.0.call(request)
    }
}

#[test]
fn service_that_stops_being_ready_finishes_its_calls_and_is_replaced() {
    on_each_runtime(async || {
        let (router, probe) = router();
        let (client, _server, _) = start(Builder::new(), Server::new(Brittle(router, false))).await;
        let under_way = wait(&client, 1);
        probe.reaches(1, 0).await;
        assert_eq!(outcome(client.call_raw("echo", "").await), (ErrorKind::Failed, false));
        assert_eq!(client.call_raw("echo", "anew").await.unwrap(), "anew");
        probe.gate.add_permits(1);
        assert_eq!(under_way.await.unwrap().unwrap(), 1);
    });
}

#[test]
fn long_reply_is_not_starved_by_endless_short_ones() {
    on_each_runtime(async || {
        let (client, _server, _) = start(on(Transport::Tcp), Server::new(router().0)).await;
        for _ in 0..32 {
            let replies = client.stream(COUNT, &(u64::MAX, 30_000)).await.unwrap();
            tokio::spawn(replies.count());
        }
        assert_eq!(client.call_raw("sized", "500000").await.unwrap().len(), 500_000);
    });
}

/// It uses a client when it is woken, and when it is dropped.
struct Reentrant {
    /// A call under way, which locks its connection when it is polled.
    call: Mutex<BoxFuture<'static, Result<u32, Error>>>,
    visit: Visit,
}

impl Reentrant {
    fn new(client: &Client, probe: &Arc<Probe>) -> Self {
        let client = client.clone();
        let call = Mutex::new(async move { client.call(WAIT, &0).await }.boxed());
        let this = Self { call, visit: Visit::new(probe) };
        this.poll_call();
        this
    }

    fn poll_call(&self) {
        assert!(self.call.lock().unwrap().as_mut().now_or_never().is_none());
    }
}

impl Wake for Reentrant {
    fn wake(self: Arc<Self>) {
        self.poll_call();
        self.visit.0.items.fetch_add(1, SeqCst);
    }
}

#[test]
fn waker_may_use_the_client_when_it_is_woken_or_dropped() {
    on_each_runtime(async || {
        let (client, _server, _) =
            start(Builder::new(), Server::new(router().0).max_calls(8)).await;
        client.call_raw("echo", "connect").await.unwrap();
        let probe = router().1;

        // The connection is the last to hold this call's waker.
        let mut dropped = client.call(WAIT, &0).boxed();
        let waker = Waker::from(Arc::new(Reentrant::new(&client, &probe)));
        assert!(dropped.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
        drop(waker);
        drop(dropped);
        probe.reaches(1, 1).await;

        // The place of a dropped call goes to one that waits for it.
        let (client, _server, _) =
            start(Builder::new(), Server::new(router().0).max_calls(2)).await;
        client.call_raw("echo", "connect").await.unwrap();
        let waker = Waker::from(Arc::new(Reentrant::new(&client, &probe)));
        let [mut first, mut second] = [(); 2].map(|()| client.call(WAIT, &0).boxed());
        assert!((&mut first).now_or_never().is_none());
        assert!(second.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
        drop(first);
        until(|| probe.items.load(SeqCst) > 0).await;
    });
}
