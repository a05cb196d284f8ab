//! Delays are staged in each part of a call, and the events must name that part.

mod staging;

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use slipring::rpc::{Client, Error, Request, Response, Router, Running, Server};
use slipring::{Builder, Listener, Stream, Transport};
use staging::log::{Event, events, sampled, seconds};
use staging::{proxy, sampling};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Sleep, sleep, timeout};
use tower_service::Service;
use tracing::Level;

/// Far more than a busy machine adds to the other parts.
const DELAY: Duration = Duration::from_secs(2);
const DELAY_NS: i128 = DELAY.as_nanos() as i128;
/// Just over the slow threshold.
const SLOW: Duration = Duration::from_millis(110);

fn router() -> Router {
    let done = || Ok(Response::One("done".into()));
    let block = move |_| async move {
        std::thread::sleep(SLOW);
        done()
    };
    Router::new()
        .raw("echo", async |request| Ok(Response::One(request.into_body())))
        .raw("wait", move |_| async move {
            sleep(DELAY).await;
            done()
        })
        .raw("block", block)
        .raw("never", |_| std::future::pending())
        .raw("fail", async |_| Err(Error::new(1, "no")))
        .raw("panic", async |_| panic!("as staged"))
        .raw("stream", async |_| Ok(Response::Many(stream::repeat(Ok("item".into())).boxed())))
}

async fn listen() -> (Listener, SocketAddr) {
    let listener = Listener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn pair(max_calls: u16) -> (Running, Client) {
    let (listener, address) = listen().await;
    let server = Server::new(router()).max_calls(max_calls).spawn(listener);
    (server, Client::connect(address).await.unwrap())
}

#[track_caller]
fn assert_explained(call: &Event) {
    let parts = ["client_queue_ns", "network_ns", "server_queue_ns", "handling_ns"];
    let numbers = &call.numbers;
    assert_eq!(parts.map(|part| numbers[part]).iter().sum::<i128>(), numbers["total_ns"]);
    assert_eq!(numbers["request_ns"] + numbers["reply_ns"], numbers["network_ns"]);
    // Both ends have one clock.
    assert!(numbers["offset_ns"].abs() <= numbers["offset_error_ns"], "{call:?}");
}

#[track_caller]
fn assert_blames(call: &Event, part: &str) {
    assert_explained(call);
    assert_eq!(call.texts["dominant"], part, "{call:?}");
    assert!(call.numbers[&*format!("{part}_ns")] >= DELAY_NS, "{call:?}");
}

#[test]
fn a_slow_handler_is_named() {
    sampling(1, async || {
        let (listener, address) = listen().await;
        let _server = Server::new(router()).spawn(listener);
        Client::connect(address).await.unwrap().call_raw("wait", "").await.unwrap();
        let call = sampled("wait").await;
        assert_blames(&call, "handling");
        assert_eq!(call.texts["peer"], address.to_string());
        assert_eq!(call.texts["outcome"], "replied");
        assert_blames(&events(Level::WARN, "slow call")[0], "handling");
        for part in ["client_queue", "network", "server_queue", "handling"] {
            let nanos = call.numbers[&*format!("{part}_ns")] as u64;
            assert_eq!(seconds(part), [Duration::from_nanos(nanos).as_secs_f64()]);
        }
    });
}

#[test]
fn a_wait_for_a_place_is_named() {
    sampling(1, async || {
        let (_server, client) = pair(1).await;
        let (first, second) =
            tokio::join!(biased; client.call_raw("wait", ""), client.call_raw("echo", ""));
        first.and(second).unwrap();
        assert_blames(&sampled("wait").await, "handling");
        assert_blames(&sampled("echo").await, "client_queue");
    });
}

/// A service that becomes ready some time after it is first asked.
#[derive(Default)]
struct Reluctant(Option<Pin<Box<Sleep>>>);

impl Clone for Reluctant {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Service<Request> for Reluctant {
    type Response = Response;
    type Error = Error;
    type Future = <Router as Service<Request>>::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.0.get_or_insert_with(|| Box::pin(sleep(DELAY))).as_mut().poll(cx).map(Ok)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        router().call(request)
    }
}

#[test]
fn a_wait_for_the_service_is_named() {
    sampling(1, async || {
        let (listener, address) = listen().await;
        let _server = Server::new(Reluctant::default()).spawn(listener);
        let client = Client::connect(address).await.unwrap();
        timeout(SLOW, client.call_raw("never", "")).await.unwrap_err();
        let withdrawn = sampled("never").await;
        assert_explained(&withdrawn);
        assert_eq!(withdrawn.texts["outcome"], "cancelled");

        let client = Client::connect(address).await.unwrap();
        client.call_raw("echo", "").await.unwrap();
        assert_blames(&sampled("echo").await, "server_queue");
    });
}

#[test]
fn a_wait_behind_a_blocking_handler_is_queueing() {
    sampling(1, async || {
        let (_server, client) = pair(4).await;
        // On one thread, both have left before the server reads.
        let (first, second) =
            tokio::join!(biased; client.call_raw("block", ""), client.call_raw("echo", ""));
        first.and(second).unwrap();
        let call = sampled("echo").await;
        assert_explained(&call);
        let queued = call.numbers["client_queue_ns"] + call.numbers["server_queue_ns"];
        assert!(queued >= SLOW.as_nanos() as i128, "{call:?}");
    });
}

#[test]
fn a_slow_network_is_named_with_its_direction() {
    sampling(1, async || {
        let (listener, address) = listen().await;
        let _server = Server::new(router()).spawn(listener);
        let (address, delay) = proxy::start(address).await;
        let client = Client::lazy(address, Builder::new().transport(Transport::Tcp));
        for _ in 0..10 {
            client.call_raw("fail", "").await.unwrap_err();
        }
        delay.send(DELAY).unwrap();
        client.call_raw("echo", "").await.unwrap();
        let call = sampled("echo").await;
        assert_blames(&call, "network");
        let [request, reply, error] =
            ["request_ns", "reply_ns", "offset_error_ns"].map(|field| call.numbers[field]);
        assert!(request + error >= DELAY_NS && request > reply && error < DELAY_NS / 4, "{call:?}");
    });
}

#[test]
fn warnings_are_limited_and_count_those_left_out() {
    const GAP: Duration = Duration::from_secs(10);
    sampling(1, async || {
        let (listener, address) = listen().await;
        let _server = Server::new(router()).spawn(listener);
        // After one slow handler, a connection keeps the next off its task.
        let block = async || {
            Client::connect(address).await.unwrap().call_raw("block", "").await.unwrap();
        };
        let start = Instant::now();
        for _ in 0..5 {
            block().await;
        }
        let allowed = 1 + (start.elapsed().as_secs() / GAP.as_secs()) as usize;
        sleep(GAP).await;
        block().await;
        for message in ["slow call", "slow handler"] {
            let warnings = events(Level::WARN, message);
            assert!((2..=allowed + 1).contains(&warnings.len()), "{warnings:?}");
            let counted = warnings.iter().map(|warning| 1 + warning.numbers["suppressed"]);
            assert_eq!(counted.sum::<i128>(), 6, "{warnings:?}");
            assert_eq!(warnings[0].texts["method"], "block");
        }
    });
}

#[test]
fn control_characters_in_a_name_are_escaped() {
    sampling(1, async || {
        let (_server, client) = pair(1).await;
        client.call_raw("odd\n\x1b[2J", "").await.unwrap_err();
        assert_eq!(sampled(r"odd\n\u{1b}[2J").await.texts["outcome"], "failed");
    });
}

#[test]
fn without_sampling_only_a_blocking_handler_is_reported() {
    sampling(0, async || {
        let (_server, client) = pair(1).await;
        client.call_raw("block", "").await.unwrap();
        let warning = &events(Level::WARN, "slow handler")[0];
        assert!(warning.numbers["blocked_ns"] >= SLOW.as_nanos() as i128);
        assert!(events(Level::INFO, "").is_empty() && events(Level::WARN, "slow call").is_empty());
    });
}

#[test]
fn every_ending_is_reported_once() {
    sampling(1, async || {
        let (server, client) = pair(1).await;
        for method in ["fail", "panic", "absent"] {
            client.call_raw(method, "").await.unwrap_err();
        }
        timeout(SLOW, client.call_raw("never", "")).await.unwrap_err();
        let Ok(Response::Many(mut replies)) = client.send(Request::new("stream", "")).await else {
            panic!("no stream began");
        };
        replies.next().await.unwrap().unwrap();
        timeout(SLOW, client.call_raw("no place", "")).await.unwrap_err();
        drop(replies);
        client.call_raw("echo", vec![0; 1 << 20]).await.unwrap();
        let (lost, ()) = tokio::join!(biased; client.call_raw("wait", ""), async { drop(server) });
        lost.unwrap_err();

        for (method, outcome) in [
            ("fail", "failed"),
            ("panic", "failed"),
            ("absent", "failed"),
            ("never", "cancelled"),
            ("stream", "streaming"),
            ("echo", "replied"),
        ] {
            let call = sampled(method).await;
            assert_eq!(call.texts["outcome"], outcome);
            assert_explained(&call);
        }
        let (unsent, lost) = (sampled("no place").await, sampled("wait").await);
        assert_eq!(unsent.texts["outcome"], "unsent");
        assert_eq!(unsent.texts["dominant"], "client_queue");
        assert_eq!(lost.texts["outcome"], "lost");
        assert_eq!(events(Level::INFO, "").len(), 8);
    });
}

#[test]
fn sampled_calls_among_others_keep_their_own_times() {
    sampling(3, async || {
        let (_server, client) = pair(16).await;
        // The long ones fill the stream, so that timestamps wait in the outbox.
        let echo = async |index: usize| {
            let body = vec![index as u8; if index.is_multiple_of(10) { 600_000 } else { index }];
            assert!(client.call_raw("echo", body.clone()).await.unwrap() == body);
        };
        stream::iter(0..600).for_each_concurrent(32, echo).await;
        let calls = events(Level::INFO, "sampled call");
        assert!((100..300).contains(&calls.len()), "{}", calls.len());
        calls.iter().for_each(assert_explained);
    });
}

#[test]
fn absurd_times_do_not_fail_the_call() {
    sampling(1, async || {
        let frame =
            |kind, body: &[u8]| [&[body.len() as u8, 0, 0, 0, 0, 0, kind, 0], body].concat();
        let (listener, address) = listen().await;
        let server = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            let hello = frame(1, b"SRPC\x02\0\x02\0\x01\0\0\0\x01\0");
            stream.write_all(&hello).await.unwrap();
            let mut said = vec![0; hello.len() + 16];
            stream.read_exact(&mut said).await.unwrap();
            let times = [&said[hello.len() + 8..], &[0; 16], &[0xff; 16]].concat();
            stream.write_all(&[frame(12, &times), frame(3, b"hi")].concat()).await.unwrap();
            stream
        };
        let client = Client::lazy(address, Builder::new());
        let (_stream, reply): (Stream, _) = tokio::join!(server, client.call_raw("any", ""));
        assert_eq!(reply.unwrap(), "hi");
        let call = sampled("any").await;
        assert_eq!(Vec::from_iter(call.numbers.into_keys()), ["client_queue_ns", "total_ns"]);
        assert_eq!(seconds("unknown").len(), 1);
    });
}
