//! A call gives the right value or an error, and a caller cannot harm its server.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use slipring::rpc::{Client, Error, ErrorKind, Method, Response, Router, Server, Streaming};
use slipring_tests::rpc_frames::{
    ACCEPT, BEGIN, CALL, CANCEL, FAILURE, OFFER, REPLY, call, frame, offer,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Barrier, Mutex, Semaphore};
use tokio::time::sleep;
use tower::ServiceBuilder;

use crate::harness::{AnyStream, Net, OURS, Peer, bytes, hear, runtime};

suite! {
    tests: [
        changed_type_gives_the_same_value_or_an_error_that_names_the_method on OURS,
        deep_or_overstated_value_fails_only_its_call on OURS,
        control_characters_reach_no_error_and_no_log on OURS,
        requests_to_a_slow_handler_wait_within_the_budget on OURS,
        cancels_and_credits_pass_requests_that_wait on OURS,
        client_that_never_finishes_its_requests_starves_nobody on OURS,
        clients_that_offer_and_never_send_lose_their_memory_to_others on OURS,
        replies_to_a_client_that_does_not_read_wait_within_the_budget on OURS,
        client_that_does_not_read_keeps_no_lock_and_loses_its_excess_replies on OURS,
        client_that_reads_gets_every_reply_of_a_burst on OURS,
        client_that_does_not_read_gives_back_its_places_in_a_limit on OURS,
        unread_streams_stay_within_the_clients_budget on OURS,
        streams_can_be_read_in_any_order_when_both_ends_are_short_of_memory on OURS,
    ],
    roles: [serve_calls, read_streams_backwards],
}

const MIB: usize = 1 << 20;
const SMALL_BUDGET: usize = 8 * MIB;
/// What a process may grow by under that budget. Each test's peers would make it hold 64 MiB.
const GROWTH: usize = 40 * MIB;
/// Time for a server to do what it should not. On a slow machine it may do less, which fails no test.
const A_WHILE: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Order {
    price: u32,
    count: u32,
    weight: f32,
    note: Option<String>,
    side: Side,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Side {
    Buy,
    Sell,
}

#[derive(Debug, Serialize, Deserialize)]
struct Chain(Option<Box<Chain>>);

const PAIR: Method<(u32, u32), (u32, u32)> = Method::new("pair");
const ORDER: Method<Order, Order> = Method::new("order");
const CHAIN: Method<Chain, ()> = Method::new("chain");
const UNITS: Method<Vec<()>, usize> = Method::new("units");
const SIDE: Method<Side, ()> = Method::new("side");
/// How many calls of `hold` have begun, and how many of `large` have made their reply.
const COUNTS: Method<(), (usize, usize)> = Method::new("counts");
/// Lets `hold` and `large` answer from now on.
const OPEN: Method<(), ()> = Method::new("open");
/// So many replies of so many bytes.
const REPEAT: Streaming<(usize, usize), String> = Streaming::new("repeat");

fn router() -> Router {
    struct Shared {
        gate: Semaphore,
        held: AtomicUsize,
        made: AtomicUsize,
        turn: Mutex<()>,
    }
    let shared = Arc::new(Shared {
        gate: Semaphore::new(0),
        held: 0.into(),
        made: 0.into(),
        turn: Mutex::new(()),
    });
    let [counting, opening, holding] = [(); 3].map(|()| shared.clone());
    let large = move |takes_lock: bool| {
        let shared = shared.clone();
        async move {
            let _turn = if takes_lock { Some(shared.turn.lock().await) } else { None };
            let _ = shared.gate.acquire().await;
            shared.made.fetch_add(1, SeqCst);
            Ok(slipring::Bytes::from(vec![7; MIB]))
        }
    };
    let [locked, locked_item] = [(); 2].map(|()| large.clone());
    let meeting = Arc::new(Barrier::new(12));
    Router::new()
        .method(PAIR, async |pair, _| Ok(pair))
        .method(ORDER, async |order, _| Ok(order))
        .method(CHAIN, async |_, _| Ok(()))
        .method(UNITS, async |units, _| Ok(units.len()))
        .method(SIDE, async |_, _| Ok(()))
        .method(COUNTS, move |(), _| {
            std::future::ready(Ok((counting.held.load(SeqCst), counting.made.load(SeqCst))))
        })
        .method(OPEN, move |(), _| {
            opening.gate.close();
            async { Ok(()) }
        })
        .streaming(REPEAT, async |(count, len), _| {
            Ok(stream::iter(0..count).map(move |_| Ok("7".repeat(len))))
        })
        .raw("echo", async |request| Ok(Response::One(request.into_body())))
        .raw("echo in a stream", async |request| {
            Ok(Response::Many(stream::iter([Ok(request.into_body())]).boxed()))
        })
        .raw("fail", async |request| Err(Error::new(1, String::from_utf8_lossy(request.body()))))
        .raw("panic", async |request| panic!("{}", String::from_utf8_lossy(request.body())))
        .raw("meet", move |_| {
            let meeting = meeting.clone();
            async move {
                meeting.wait().await;
                Ok(Response::One("met".into()))
            }
        })
        .raw("hold", move |request| {
            let shared = holding.clone();
            async move {
                shared.held.fetch_add(1, SeqCst);
                let _ = shared.gate.acquire().await;
                Ok(Response::One(request.body().len().to_string().into()))
            }
        })
        .raw("large", move |_| large(false).map_ok(Response::One))
        .raw("locked", move |_| locked(true).map_ok(Response::One))
        .raw("locked in a stream", move |_| {
            std::future::ready(Ok(Response::Many(stream::once(locked_item(true)).boxed())))
        })
}

/// Its arguments are the budget, a limit on all calls at once, and whether to print its log.
fn serve_calls(net: Net, arguments: &[String]) {
    let [budget, limit, logs] = arguments else { panic!("{arguments:?}") };
    runtime().block_on(async {
        let builder = net.builder().memory_budget(budget.parse().unwrap());
        let listener = builder.bind("127.0.0.1:0").await.unwrap();
        println!("{}", listener.local_addr().unwrap());
        if logs == "true" {
            std::panic::set_hook(Box::new(|_| {}));
            tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::DEBUG).init();
        }
        let limited = ServiceBuilder::new().concurrency_limit(limit.parse().unwrap());
        Server::new(limited.service(router())).serve(listener).await;
    });
}

/// A server in another process, and a client that is connected to it.
struct Rig {
    net: Net,
    server: Peer,
    address: String,
    client: Client,
}

impl Rig {
    async fn start(net: Net, budget: usize) -> Self {
        Self::with(net, budget, 10_000, false).await
    }

    async fn with(net: Net, budget: usize, limit: usize, logs: bool) -> Self {
        let mut server = Peer::start(net, "serve_calls", &[&budget, &limit, &logs]);
        let address = server.line().await;
        let client = Client::lazy(&address, net.builder());
        client.call_raw("echo", "").await.unwrap();
        Self { net, server, address, client }
    }

    fn another_client(&self) -> Client {
        Client::lazy(&self.address, self.net.builder())
    }

    /// A client that has said hello, and whose further frames the test writes by hand. It takes replies of 2 MiB.
    async fn raw_client(&self) -> AnyStream {
        let mut stream = self.net.connect(&self.address).await.unwrap();
        let hello = frame(0, 1, false, b"SRPC\x02\0\x02\0\0\0\0\0\x20\0");
        stream.write_all(&hello).await.unwrap();
        stream.read_exact(&mut vec![0; hello.len()]).await.unwrap();
        stream
    }

    async fn counts_when(&self, is_enough: impl Fn((usize, usize)) -> bool) -> (usize, usize) {
        while !is_enough(self.client.call(COUNTS, &()).await.unwrap()) {
            sleep(Duration::from_millis(10)).await;
        }
        sleep(A_WHILE).await;
        self.client.call(COUNTS, &()).await.unwrap()
    }

    async fn assert_echoes(&self, len: usize) {
        let body = bytes(1, len);
        assert!(self.client.call_raw("echo", body.clone()).await.unwrap() == body);
    }
}

/// The next frame's call, kind, and whether more follows.
async fn read_frame(stream: &mut AnyStream) -> (u16, u8, bool) {
    let mut header = [0; 8];
    stream.read_exact(&mut header).await.unwrap();
    let [a, b, c, d, e, f, kind, more] = header;
    stream.read_exact(&mut vec![0; u32::from_le_bytes([a, b, c, d]) as usize]).await.unwrap();
    (u16::from_le_bytes([e, f]), kind, more == 1)
}

fn calls_of(name: &str, count: u16) -> Vec<u8> {
    Vec::from_iter((0..count).flat_map(|id| call(id, name.as_bytes(), &[])))
}

#[track_caller]
fn assert_mismatch<T: Debug>(result: Result<T, Error>, method: &str, cause: &str) {
    let error = result.unwrap_err();
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Encoding, "{text}");
    assert!(text.contains(&format!("method {method:?}")) && text.contains(cause), "{text}");
}

/// Has `sent` read as a `T`: as a request to `method`, as a reply, and as a reply in a stream.
async fn assert_read_as<T>(
    client: &Client,
    method: Method<T, T>,
    sent: impl Serialize + Sync,
    expected: Result<T, &str>,
) where
    T: DeserializeOwned + Debug + PartialEq + Send + 'static,
{
    let request = client.call(Method::<_, T>::new(method.name()), &sent).await;
    assert!(request.as_ref().err().is_none_or(|error| !error.may_have_run()));
    let reply = client.call(Method::new("echo"), &sent).await;
    let mut replies = client.stream(Streaming::new("echo in a stream"), &sent).await.unwrap();
    let item = replies.next().await.unwrap();
    for (name, result) in [(method.name(), request), ("echo", reply), ("echo in a stream", item)] {
        match &expected {
            Ok(value) => assert_eq!(&result.unwrap(), value),
            Err(cause) => assert_mismatch(result, name, cause),
        }
    }
}

async fn changed_type_gives_the_same_value_or_an_error_that_names_the_method(net: Net) {
    let rig = Rig::start(net, 1 << 30).await;
    let client = &rig.client;
    assert_read_as(client, PAIR, (1_i32, 2_i32), Ok((1, 2))).await;
    assert_read_as(client, PAIR, (-1_i32, 2_i32), Err("-1 does not fit in u32")).await;
    assert_read_as(client, PAIR, (1_u32, 2_u32, 3_u32), Err("expected End")).await;

    #[derive(Serialize)]
    enum NewSide {
        Sell,
        Hold,
    }
    /// A struct with just these fields, in this order.
    macro_rules! record {
        ($($field:ident: $kind:ty = $value:expr),*) => {{
            #[derive(Serialize)]
            struct Record { $($field: $kind),* }
            Record { $($field: $value),* }
        }};
    }
    macro_rules! order_with {
        ($($more:tt)*) => { record!(count: u64 = 2, price: i16 = 1, $($more)*) };
    }
    let order = Order { price: 1, count: 2, weight: 0.5, note: None, side: Side::Sell };
    let reordered = order_with!(side: NewSide = NewSide::Sell, weight: f64 = 0.5);
    assert_read_as(client, ORDER, reordered, Ok(order)).await;
    let rounded = order_with!(side: Side = Side::Buy, weight: f64 = 0.1);
    assert_read_as(client, ORDER, rounded, Err("0.1 does not fit in f32, in `weight`")).await;
    let retyped = order_with!(side: Side = Side::Buy, weight: u32 = 1);
    assert_read_as(client, ORDER, retyped, Err("expected a float")).await;
    let removed = order_with!(side: Side = Side::Buy);
    assert_read_as(client, ORDER, removed, Err("missing field `weight`")).await;
    let new_variant = order_with!(side: NewSide = NewSide::Hold, weight: f32 = 0.5);
    assert_read_as(client, ORDER, new_variant, Err("unknown variant `Hold`")).await;
    let added = order_with!(side: Side = Side::Buy, weight: f32 = 0.5, dry_run: bool = true);
    assert_read_as(client, ORDER, added, Err("`dry_run`")).await;
    let renamed =
        order_with!(side: Side = Side::Buy, weight: f32 = 0.5, remark: Option<char> = Some('x'));
    assert_read_as(client, ORDER, renamed, Err("`remark`")).await;
}

/// It is encoded as a [`Chain`] of 20,000 links would be.
fn long_chain() -> Vec<u8> {
    const SOME: u8 = 19;
    const NONE: u8 = 18;
    [vec![SOME; 20_000], vec![NONE]].concat()
}

async fn deep_or_overstated_value_fails_only_its_call(net: Net) {
    let rig = Rig::start(net, 1 << 30).await;
    let client = rig.client.clone();
    let bystander = tokio::spawn(async move { client.call_raw("hold", "abc").await });
    rig.counts_when(|(held, _)| held == 1).await;
    let too_deep = "deeper than 256 levels";
    assert_mismatch(rig.client.call_raw("chain", long_chain()).await, "chain", too_deep);
    let claim = vec![17, 0xff, 0xff, 0xff, 0xff];
    assert_mismatch(rig.client.call_raw("units", claim).await, "units", "cut short");
    let chain = |links| (0..links).fold(Chain(None), |rest, _| Chain(Some(rest.into())));
    rig.client.call(CHAIN, &chain(127)).await.unwrap();
    assert_mismatch(rig.client.call(CHAIN, &chain(128)).await, "chain", too_deep);
    rig.client.call(OPEN, &()).await.unwrap();
    assert_eq!(bystander.await.unwrap().unwrap(), "3");

    let listener = net.builder().bind("127.0.0.1:0").await.unwrap();
    let client = Client::lazy(listener.local_addr().unwrap(), net.builder());
    let router = Router::new().raw("deep", async |_| Ok(Response::One(long_chain().into())));
    let _server = Server::new(router).spawn(listener);
    assert_mismatch(client.call(Method::<(), Chain>::new("deep"), &()).await, "deep", too_deep);
}

async fn control_characters_reach_no_error_and_no_log(net: Net) {
    const TEXT: &str = "\x1b[2J\r\u{9b}\u{202e}\nforged";
    #[derive(Serialize)]
    enum Odd {
        #[serde(rename = "\x1b[2J\r\u{9b}\u{202e}\nforged")]
        Variant,
    }
    let is_clean = |text: &str| !text.contains(|c: char| c.is_control() || c == '\u{202e}');
    let mut rig = Rig::with(net, 1 << 30, 10_000, true).await;
    for error in [
        rig.client.call_raw("fail", TEXT).await.unwrap_err(),
        rig.client.call_raw(TEXT, "").await.unwrap_err(),
        rig.client.call(Method::<Odd, ()>::new("side"), &Odd::Variant).await.unwrap_err(),
    ] {
        let text = error.to_string();
        assert!(is_clean(&text) && text.contains(r"\u{202e}\nforged"), "{text:?}");
    }
    rig.client.call_raw("panic", TEXT).await.unwrap_err();
    rig.client.call_raw("fail", "the last").await.unwrap_err();
    let mut quotes = 0;
    loop {
        let line = rig.server.line().await;
        assert!(is_clean(&line) && !line.starts_with("forged"), "{line:?}");
        quotes += usize::from(line.contains("forged"));
        if line.contains("the last") {
            break assert_eq!(quotes, 4);
        }
    }
}

fn hold(client: &Client, len: usize) -> tokio::task::JoinHandle<()> {
    let client = client.clone();
    tokio::spawn(async move {
        assert_eq!(client.call_raw("hold", vec![7; len]).await.unwrap(), len.to_string());
    })
}

async fn requests_to_a_slow_handler_wait_within_the_budget(net: Net) {
    let rig = Rig::start(net, SMALL_BUDGET).await;
    let before = rig.server.peak_memory();
    let clients = [rig.another_client(), rig.another_client()];
    let mut calls = Vec::from_iter((0..64).map(|number| hold(&clients[number % 2], MIB)));
    let (held, _) = rig.counts_when(|(held, _)| held >= 3).await;
    assert!(held * MIB <= SMALL_BUDGET, "the handlers hold {held} requests");
    // The two have left room for a third.
    rig.assert_echoes(MIB / 2).await;
    // More than were held are enough to show that the others go on.
    calls.drain(held + 2..).for_each(|call| call.abort());
    rig.client.call(OPEN, &()).await.unwrap();
    join_all(calls).await.into_iter().for_each(Result::unwrap);
    let growth = rig.server.peak_memory() - before;
    assert!(growth < GROWTH, "the server grew by {growth} bytes");
}

async fn cancels_and_credits_pass_requests_that_wait(net: Net) {
    let rig = Rig::start(net, SMALL_BUDGET).await;
    let first = hold(&rig.client, SMALL_BUDGET + 1);
    rig.counts_when(|(held, _)| held == 1).await;
    let [second, third] = [(); 2].map(|()| hold(&rig.client, SMALL_BUDGET + 1));
    let replies = rig.client.stream(REPEAT, &(100, 10_000)).await.unwrap();
    assert_eq!(replies.try_collect::<Vec<_>>().await.unwrap().len(), 100);
    assert_eq!(rig.counts_when(|_| true).await, (1, 0));
    second.abort();
    assert!(second.await.unwrap_err().is_cancelled());
    first.abort();
    assert_eq!(rig.counts_when(|(held, _)| held > 1).await, (2, 0));
    rig.client.call(OPEN, &()).await.unwrap();
    third.await.unwrap();
}

async fn client_that_never_finishes_its_requests_starves_nobody(net: Net) {
    let rig = Rig::start(net, SMALL_BUDGET).await;
    let mut greedy = rig.raw_client().await;
    for (id, len) in (0..).zip([MIB, MIB, 60 * MIB].into_iter().chain([MIB; 200])) {
        greedy.write_all(&offer(id, len as u32)).await.unwrap();
    }
    for id in 0..3 {
        assert_eq!(read_frame(&mut greedy).await, (id, ACCEPT, false));
        greedy.write_all(&frame(id, CALL, true, &[0; 30_000])).await.unwrap();
    }
    join_all([10, MIB, SMALL_BUDGET + 1, MIB, MIB].map(|len| rig.assert_echoes(len))).await;
}

async fn clients_that_offer_and_never_send_lose_their_memory_to_others(net: Net) {
    let rig = Rig::start(net, SMALL_BUDGET).await;
    let mut stalled = [rig.raw_client().await, rig.raw_client().await];
    for stream in &mut stalled {
        stream.write_all(&offer(0, SMALL_BUDGET as u32)).await.unwrap();
        assert_eq!(read_frame(stream).await, (0, ACCEPT, false));
    }
    // These need both of the places beyond the share.
    let calls = [(); 2].map(|()| hold(&rig.another_client(), SMALL_BUDGET));
    rig.counts_when(|(held, _)| held == 2).await;
    let late = frame(0, CALL, true, &[0; 30_000]).repeat(10);
    for (stream, last) in stalled.iter_mut().zip([CALL, CANCEL]) {
        assert_eq!(read_frame(stream).await, (0, FAILURE, false));
        let frames = [&late[..], &frame(0, last, false, b""), &call(0, b"echo", &[])].concat();
        stream.write_all(&frames).await.unwrap();
        assert_eq!(read_frame(stream).await, (0, REPLY, false));
    }
    rig.client.call(OPEN, &()).await.unwrap();
    join_all(calls).await.into_iter().for_each(Result::unwrap);
}

async fn client_that_does_not_read_keeps_no_lock_and_loses_its_excess_replies(net: Net) {
    let rig = Rig::start(net, SMALL_BUDGET).await;
    let mut slow = rig.raw_client().await;
    // All of these hold the lock, or are queued for it, before the first has a reply.
    slow.write_all(&calls_of("locked", 10)).await.unwrap();
    for id in 10..16 {
        slow.write_all(&call(id, b"locked in a stream", &[])).await.unwrap();
        assert_eq!(read_frame(&mut slow).await, (id, BEGIN, false));
    }
    sleep(A_WHILE).await;
    rig.client.call(OPEN, &()).await.unwrap();
    assert_eq!(rig.client.call_raw("locked", "").await.unwrap().len(), MIB);
    // Two replies fit in its part of the share, and two in its overdraft.
    let mut failures = 0;
    while failures < 12 {
        failures += usize::from(read_frame(&mut slow).await.1 == FAILURE);
    }
}

async fn client_that_reads_gets_every_reply_of_a_burst(net: Net) {
    let rig = Rig::start(net, SMALL_BUDGET).await;
    let client = Client::lazy(&rig.address, net.builder().max_message_bytes(MIB));
    client.call_raw("echo", "").await.unwrap();
    let calls = join_all([(); 12].map(|()| client.call_raw("large", "")));
    let (replies, opened) = tokio::join!(biased; calls, client.call(OPEN, &()));
    opened.unwrap();
    assert!(replies.into_iter().all(|reply| reply.unwrap().len() == MIB));
}

async fn replies_to_a_client_that_does_not_read_wait_within_the_budget(net: Net) {
    let rig = Rig::start(net, SMALL_BUDGET).await;
    let before = rig.server.peak_memory();
    let mut slow = rig.raw_client().await;
    rig.client.call(OPEN, &()).await.unwrap();
    slow.write_all(&calls_of("large", 64)).await.unwrap();
    let (_, made) = rig.counts_when(|(_, made)| made >= 3).await;
    assert!(made * MIB <= SMALL_BUDGET, "the server holds {made} replies");
    rig.assert_echoes(MIB).await;
    let mut answered = 0;
    while answered < made + 2 {
        match read_frame(&mut slow).await {
            (id, OFFER, _) => slow.write_all(&frame(id, ACCEPT, false, b"")).await.unwrap(),
            (_, REPLY, more) => answered += usize::from(!more),
            other => panic!("{other:?}"),
        }
    }
    let growth = rig.server.peak_memory() - before;
    assert!(growth < GROWTH, "the server grew by {growth} bytes");
}

async fn client_that_does_not_read_gives_back_its_places_in_a_limit(net: Net) {
    let rig = Rig::with(net, SMALL_BUDGET, 12, false).await;
    let mut greedy = rig.raw_client().await;
    rig.client.call(OPEN, &()).await.unwrap();
    greedy.write_all(&calls_of("large", 64)).await.unwrap();
    let (_, made) = rig.counts_when(|(_, made)| made >= 3).await;
    assert!(made < 64);
    // These need every place at once.
    let calls = [(); 12].map(|()| rig.client.call_raw("meet", ""));
    assert!(join_all(calls).await.iter().all(Result::is_ok));
}

/// When it is told to, it opens streams of one long reply each, and only then reads the last few.
fn read_streams_backwards(net: Net, arguments: &[String]) {
    runtime().block_on(async {
        let client = Client::lazy(&arguments[0], net.builder().memory_budget(SMALL_BUDGET));
        client.call_raw("echo", "").await.unwrap();
        println!("connected");
        hear().await;
        let mut streams = Vec::new();
        for _ in 0..arguments[1].parse().unwrap() {
            streams.push(client.stream(REPEAT, &(1, MIB)).await.unwrap());
        }
        sleep(A_WHILE).await;
        for replies in streams.into_iter().rev().take(4) {
            assert!(replies.try_collect::<Vec<_>>().await.unwrap() == ["7".repeat(MIB)]);
        }
        println!("done");
        hear().await;
    });
}

/// How much the reader has grown by.
async fn read_backwards(rig: &Rig, streams: usize) -> usize {
    let mut reader = Peer::start(rig.net, "read_streams_backwards", &[&rig.address, &streams]);
    assert_eq!(reader.line().await, "connected");
    let before = reader.peak_memory();
    reader.tell("go").await;
    assert_eq!(reader.line().await, "done");
    reader.peak_memory() - before
}

async fn unread_streams_stay_within_the_clients_budget(net: Net) {
    let growth = read_backwards(&Rig::start(net, 1 << 30).await, 64).await;
    assert!(growth < GROWTH, "the client grew by {growth} bytes");
}

async fn streams_can_be_read_in_any_order_when_both_ends_are_short_of_memory(net: Net) {
    read_backwards(&Rig::start(net, SMALL_BUDGET).await, 8).await;
}
