//! Peers that write RPC's frames by hand, and get them wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::StreamExt;
use slipring::rpc::{Client, ErrorKind, Request, Response, Router, Running, Server, Upload};
use slipring::{Builder, Listener, Stream};
use slipring_tests::rpc_frames::{
    ACCEPT, ASK, BEGIN, BULK_CALL, CALL, CANCEL, CREDIT, DATA, END, FAILURE, ITEM, OFFER, REPLY,
    TIMES, UPLOAD_CALL, call, call_of_kind, frame, offer,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::common::{bytes, on_each_runtime, until};

/// From a peer that speaks only `version`, and takes four calls of up to 64 KiB.
fn hello(version: u8) -> Vec<u8> {
    frame(0, 1, false, &[b'S', b'R', b'P', b'C', version, 0, version, 0, 4, 0, 0, 0, 1, 0])
}

/// Its address, and how often it has echoed.
async fn server() -> (Running, String, Arc<AtomicUsize>) {
    server_with(4).await
}

async fn server_with(max_calls: u16) -> (Running, String, Arc<AtomicUsize>) {
    let listener = Builder::new().max_message_bytes(64 << 10).bind("127.0.0.1:0").await.unwrap();
    let (address, echoes) =
        (listener.local_addr().unwrap().to_string(), Arc::new(AtomicUsize::new(0)));
    let counted = echoes.clone();
    let router =
        Router::new().raw("never", |_| std::future::pending()).raw("echo", move |request| {
            counted.fetch_add(1, SeqCst);
            async { Ok(Response::One(request.into_body())) }
        });
    let router = router.upload(Upload::<(), ()>::new("unread"), |_, _| std::future::pending());
    (Server::new(router).max_calls(max_calls).spawn(listener), address, echoes)
}

/// Sends `bytes`, and returns what the server says until it hangs up.
async fn say(address: &str, bytes: &[u8], then_finish: bool) -> Vec<u8> {
    let (mut stream, mut said) = (Stream::connect(address).await.unwrap(), Vec::new());
    let _ = stream.write_all(bytes).await;
    if then_finish {
        let _ = stream.shutdown().await;
    }
    stream.read_to_end(&mut said).await.unwrap();
    said
}

#[test]
fn wire_format_is_as_documented() {
    on_each_runtime(async || {
        let (_server, address, _) = server().await;
        let mut stream = Stream::connect(address).await.unwrap();
        let failure = [&[2, 1, 0, 0, 0, 0][..], b"the server has no method \"x\""].concat();
        for (sent, expected) in [
            (hello(2), hello(2)),
            (call(3, b"echo", b"hi"), frame(3, REPLY, false, b"hi")),
            (offer(1, 15), frame(1, ACCEPT, false, b"")),
            (call(1, b"echo", b"hi"), frame(1, REPLY, false, b"hi")),
            (call(0, b"x", b""), frame(0, FAILURE, false, &failure)),
        ] {
            let mut said = vec![0; expected.len()];
            stream.write_all(&sent).await.unwrap();
            stream.read_exact(&mut said).await.unwrap();
            assert_eq!(said, expected);
        }
        let sampled = [frame(2, ASK, false, &[0xff; 8]), call(2, b"echo", b"hi")].concat();
        let (mut times, mut reply) = ([0; 48], [0; 10]);
        stream.write_all(&sampled).await.unwrap();
        stream.read_exact(&mut times).await.unwrap();
        stream.read_exact(&mut reply).await.unwrap();
        assert_eq!(times[..16], frame(2, TIMES, false, &[0xff; 40])[..16]);
        assert!(times[16..].as_chunks().0.iter().map(|time| u64::from_le_bytes(*time)).is_sorted());
        assert_eq!(reply[..], frame(2, REPLY, false, b"hi"));
    });
}

#[test]
fn server_drops_a_client_that_breaks_the_protocol_and_serves_the_others() {
    on_each_runtime(async || {
        let (_server, address, _) = server().await;
        let honest = Client::connect(&address).await.unwrap();
        assert_eq!(say(&address, b"GET / HTTP/1.1\r\n\r\n", false).await, hello(2));
        assert_eq!(say(&address, &hello(1), false).await, hello(2));
        let upload = call_of_kind(1, UPLOAD_CALL, b"unread", b"");
        for lie in [
            hello(2),
            frame(0, 99, false, b""),
            frame(0, REPLY, false, b""),
            frame(0, REPLY, true, b"x"),
            frame(0, ITEM, true, b"x"),
            frame(0, CALL, false, b"short"),
            frame(0, CALL, false, &[0xff; 10]),
            frame(0, CALL, false, &[0; 32 * 1024 + 1]),
            frame(0, CALL, true, &[0; 30_000]).repeat(3),
            frame(0, CREDIT, false, b"x"),
            frame(0, CREDIT, true, b"four"),
            frame(0, ASK, false, b"x"),
            frame(4, ASK, false, &[0; 8]),
            frame(0, TIMES, false, &[0; 40]),
            frame(0, OFFER, false, b"x"),
            offer(0, 70_000),
            offer(4, 10),
            call(0, b"\xff", b""),
            call(4, b"echo", b""),
            call(1, b"never", b"").repeat(2),
            call_of_kind(0, BULK_CALL, b"echo", &[3]),
            call_of_kind(0, BULK_CALL, b"echo", &[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 9, 0, 0, 0]),
            frame(0, DATA, true, b"x"),
            upload.repeat(2),
            [upload.clone(), frame(1, DATA, false, &[0; 1025])].concat(),
            [upload.clone(), frame(1, END, false, b""), frame(1, DATA, false, b"x")].concat(),
        ] {
            assert_eq!(say(&address, &[hello(2), lie].concat(), false).await, hello(2));
        }
        for seed in 0..100 {
            let random = |part| {
                frame(
                    fastrand::u16(..5),
                    fastrand::u8(2..18),
                    part % 5 == 0,
                    &bytes(seed, part % 20),
                )
            };
            let frames = (0..10).flat_map(|_| random(fastrand::usize(..)));
            assert!(
                say(&address, &Vec::from_iter(hello(2).into_iter().chain(frames)), true)
                    .await
                    .starts_with(&hello(2))
            );
        }
        assert_eq!(honest.call_raw("echo", "still here").await.unwrap(), "still here");
    });
}

#[test]
fn server_drops_a_client_that_sends_more_than_it_may() {
    on_each_runtime(async || {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let router = Router::new().raw("never", |_| std::future::pending());
        let _server = Server::new(router).spawn(listener);
        for lie in [
            (0..9).flat_map(|id| call(id, b"never", &[0; 30_000])).collect(),
            (0..9).flat_map(|id| frame(id, CALL, true, &[0; 30_000])).collect(),
            [offer(0, 100), frame(0, CALL, true, &[0; 101])].concat(),
            offer(0, 100).repeat(2),
        ] {
            let said = say(&address, &[hello(2), lie].concat(), false).await;
            assert!(said.len() <= hello(2).len() + frame(0, ACCEPT, false, b"").len());
        }
    });
}

#[test]
fn control_characters_in_a_servers_failure_are_escaped() {
    on_each_runtime(async || {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::lazy(listener.local_addr().unwrap(), Builder::new());
        let server = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.write_all(&hello(2)).await.unwrap();
            stream.read_exact(&mut vec![0; hello(2).len() + 1]).await.unwrap();
            let failure = frame(0, FAILURE, false, b"\0\0\0\0\0\0a\x1b[2J\n\xc2\x9b");
            stream.write_all(&failure).await.unwrap();
            stream
        };
        let (_stream, reply) = tokio::join!(server, client.call_raw("any", ""));
        assert_eq!(reply.unwrap_err().to_string(), r"a\u{1b}[2J\n\u{9b}");
    });
}

#[test]
fn client_cancels_a_request_that_fails_before_it_has_left() {
    /// Reads frames up to one of `kind`.
    async fn skip_to(stream: &mut Stream, kind: u8) {
        let mut header = [0; 8];
        while header[6] != kind {
            stream.read_exact(&mut header).await.unwrap();
            let len = u32::from_le_bytes(*header.first_chunk().unwrap());
            stream.read_exact(&mut vec![0; len as usize]).await.unwrap();
        }
    }
    on_each_runtime(async || {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::lazy(listener.local_addr().unwrap(), Builder::new());
        let server = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            let greeting = frame(0, 1, false, b"SRPC\x02\0\x02\0\x04\0\0\0\0\x04");
            stream.write_all(&greeting).await.unwrap();
            skip_to(&mut stream, OFFER).await;
            stream.write_all(&frame(0, FAILURE, false, &[5, 1, 0, 0, 0, 0])).await.unwrap();
            skip_to(&mut stream, CANCEL).await;
            skip_to(&mut stream, CALL).await;
            stream.write_all(&frame(0, REPLY, false, b"next")).await.unwrap();
            stream
        };
        let calls = async {
            let error = client.call_raw("any", vec![0; 1 << 20]).await.unwrap_err();
            assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::TimedOut, false));
            assert_eq!(client.call_raw("any", "").await.unwrap(), "next");
        };
        tokio::join!(server, calls);
    });
}

#[test]
fn server_stops_answering_a_client_that_does_not_read() {
    on_each_runtime(async || {
        let (_server, address, echoes) = server_with(400).await;
        let mut stream = Stream::connect(address).await.unwrap();
        stream.write_all(&hello(2)).await.unwrap();
        // Each has its own number and follows the last one's handler, so that only the lack of reading is wrong.
        for sent in 1..400 {
            stream.write_all(&call(sent, b"echo", &[0; 30_000])).await.unwrap();
            let answered = until(|| echoes.load(SeqCst) == usize::from(sent));
            if sent <= 8 {
                answered.await;
            } else if tokio::time::timeout(Duration::from_secs(1), answered).await.is_err() {
                return;
            }
        }
        panic!("its answers pile up");
    });
}

#[test]
fn client_fails_its_calls_when_the_server_breaks_the_protocol() {
    on_each_runtime(async || {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::lazy(listener.local_addr().unwrap(), Builder::new());
        let flood =
            [frame(0, BEGIN, false, b""), frame(0, ITEM, false, &[0; 30_000]).repeat(20)].concat();
        for (greeting, lie, expected) in [
            (b"220 mail.example ready\r\n".to_vec(), vec![], "does not speak Slipring's RPC"),
            (hello(1), vec![], "upgrade the older end"),
            (hello(2), frame(1, REPLY, false, b""), "it answered no call"),
            (hello(2), frame(1, REPLY, true, b""), "it answered no call"),
            (hello(2), frame(0, ITEM, false, b""), "out of turn"),
            (hello(2), frame(0, CALL, true, b"x"), "out of turn"),
            (hello(2), frame(0, FAILURE, false, b"x"), "a failure is malformed"),
            (hello(2), frame(0, TIMES, false, &[0; 41]), "its times are malformed"),
            (hello(2), offer(0, 10), "it offered a short reply"),
            (hello(2), offer(0, u32::MAX), "over the limit"),
            (hello(2), offer(0, 1 << 20).repeat(2), "two messages of one call"),
            (hello(2), frame(0, REPLY, true, &[0; 30_000]).repeat(9), "over the limit"),
            (hello(2), flood, "out of turn"),
        ] {
            let server = async {
                let (mut stream, _) = listener.accept().await.unwrap();
                stream.write_all(&greeting).await.unwrap();
                if stream.read_exact(&mut vec![0; hello(2).len() + 1]).await.is_ok() {
                    let _ = stream.write_all(&lie).await;
                    let _ = stream.read_to_end(&mut Vec::new()).await;
                }
            };
            let error = match tokio::join!(server, client.send(Request::new("any", ""))).1 {
                Ok(Response::Many(replies)) => {
                    replies.collect::<Vec<_>>().await.pop().unwrap().unwrap_err()
                }
                result => result.unwrap_err(),
            };
            let has_greeted = greeting == hello(2);
            let kind = if has_greeted { ErrorKind::Unavailable } else { ErrorKind::Misconfigured };
            assert!(error.kind() == kind && error.to_string().contains(expected), "{error}");
            assert_eq!(error.may_have_run(), has_greeted);
        }
    });
}

#[test]
fn long_replies_finish_in_turn_and_a_shorter_one_passes_them() {
    const LONG: u16 = 3;
    on_each_runtime(async || {
        let listener = Builder::new().bind("127.0.0.1:0").await.unwrap();
        let mut stream = Stream::connect(listener.local_addr().unwrap()).await.unwrap();
        let router = Router::new().raw("mebibytes", |request| async move {
            Ok(Response::One(vec![0; usize::from(request.body()[0]) << 20].into()))
        });
        let _server = Server::new(router).spawn(listener);
        let hello = frame(0, 1, false, &[b'S', b'R', b'P', b'C', 2, 0, 2, 0, 0, 0, 0, 0, 0, 1]);
        let calls = (0..=LONG).map(|id| call(id, b"mebibytes", &[if id < LONG { 4 } else { 1 }]));
        stream.write_all(&[hello, calls.flatten().collect()].concat()).await.unwrap();

        // Each reply's number, and the bytes that had come of all of them when it was whole.
        let (mut offers, mut total, mut finished) = (0, 0, Vec::new());
        while finished.len() <= usize::from(LONG) {
            let (len, id) =
                (stream.read_u32_le().await.unwrap(), stream.read_u16_le().await.unwrap());
            let (kind, more) = (stream.read_u8().await.unwrap(), stream.read_u8().await.unwrap());
            stream.read_exact(&mut vec![0; len as usize]).await.unwrap();
            if kind == REPLY {
                total += len;
                finished.extend((more == 0).then_some((id, total >> 20)));
            } else if kind == OFFER {
                offers += 1;
                let accepts = (0..=LONG)
                    .filter(|_| offers > LONG)
                    .flat_map(|id| frame(id, ACCEPT, false, b""));
                stream.write_all(&Vec::from_iter(accepts)).await.unwrap();
            }
        }
        assert_eq!((finished[0].0, &finished[1..]), (LONG, &[(0, 5), (1, 9), (2, 13)][..]));
    });
}
