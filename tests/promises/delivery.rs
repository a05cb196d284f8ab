//! What a write has accepted reaches its reader.

use std::io::ErrorKind;
use std::time::Duration;

use futures_util::StreamExt;
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{ALL, AnyStream, Net, OURS, Peer, SHM, TCP, bytes, hear, one_thread, runtime};
use crate::proxy::Proxy;

suite! {
    tests: [
        bytes_and_a_clean_end_outlive_their_writer on ALL,
        bytes_outlive_their_writer_and_wait_for_a_reader_that_starts_later on ALL,
        writer_exits_while_its_readers_runtime_is_blocked on ALL,
        writer_exits_while_its_reader_is_paused on [Net::Tokio, Net::Auto, TCP],
        flushed_bytes_survive_a_kill_and_end_in_an_error on OURS,
        dropped_stream_delivers_over_a_slow_link_for_as_long_as_that_takes on [Net::Tokio, TCP],
        bytes_leave_while_their_writers_runtime_is_blocked on ALL,
        both_ends_write_before_either_reads on ALL,
        both_ends_send_a_short_and_a_long_message_before_either_reads on OURS,
unread_stream_takes_as_much_as_tcp on OURS,
client_that_was_never_accepted_is_reset_when_its_server_exits on ALL,
writer_exits_while_a_reader_with_no_runtime_does_not_poll on [Net::Auto],
        waker_may_drop_the_listener_that_it_waits_on on [SHM],
policy_may_use_a_stream_as_it_is_dropped on [SHM],
    ],
    roles: [write_and_leave, read_when_told, write_then_read, send_then_receive, exit_without_accepting],
}

async fn read_all(stream: &mut AnyStream) -> Vec<u8> {
    let mut received = Vec::new();
    stream.read_to_end(&mut received).await.unwrap();
    received
}

/// Blocks the thread until the test says more.
fn block() {
    std::io::stdin().lines().next().unwrap().unwrap();
}

/// Connects, writes so many bytes, and leaves in the given way.
fn write_and_leave(net: Net, arguments: &[String]) {
    let [address, len, way] = arguments else { panic!() };
    let runtime = if way == "block" { one_thread() } else { runtime() };
    let kept = runtime.block_on(async {
        let mut stream = net.connect(address).await.unwrap();
        if way.starts_with("when told") {
            hear().await;
        }
        stream.write_all(&bytes(1, len.parse().unwrap())).await.unwrap();
        match way.trim_start_matches("when told ") {
            "flush and exit" => stream.flush().await.map(|()| std::process::exit(0)).unwrap(),
            "flush and die" => {
                stream.flush().await.unwrap();
                rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
            }
            "exit" => std::process::exit(0),
            "exit on a worker" => tokio::spawn(async { std::process::exit(0) }).await.unwrap(),
            "return" => {}
            "return before the drop" => return Some(stream),
            "shut down" => stream.shutdown().await.unwrap(),
            "block" => block(),
            "drop and stay" => {
                drop(stream);
                hear().await;
            }
            _ => panic!("{way}"),
        }
        None
    });
    drop(runtime);
    std::mem::forget(kept);
}

const WAYS: [&str; 6] =
    ["flush and exit", "exit", "exit on a worker", "return", "return before the drop", "shut down"];

async fn bytes_and_a_clean_end_outlive_their_writer(net: Net) {
    let listener = net.bind().await;
    for (way, len) in WAYS.into_iter().flat_map(|way| [(way, 5), (way, 1 << 20)]) {
        let mut writer = Peer::start(net, "write_and_leave", &[&listener.address(), &len, &way]);
        assert!(read_all(&mut listener.accept().await).await == bytes(1, len), "{way}, {len}");
        assert!(writer.wait().await.success());
    }
}

async fn bytes_outlive_their_writer_and_wait_for_a_reader_that_starts_later(net: Net) {
    let listener = net.bind().await;
    for (way, len) in WAYS.into_iter().zip([100_000, 1 << 20].repeat(3)) {
        let mut writer = Peer::start(net, "write_and_leave", &[&listener.address(), &len, &way]);
        assert!(writer.wait().await.success());
        assert!(read_all(&mut listener.accept().await).await == bytes(1, len), "{way}, {len}");
    }
}

/// Listens, and blocks its only thread until told, before or after it accepts. Then it checks so many bytes.
fn read_when_told(net: Net, arguments: &[String]) {
    let [len, when] = arguments else { panic!() };
    one_thread().block_on(async {
        let listener = net.bind().await;
        println!("{}", listener.address());
        if when == "before accepting" {
            block();
        }
        let mut stream = listener.accept().await;
        if when == "after accepting" {
            println!("accepted");
            block();
        }
        assert!(read_all(&mut stream).await == bytes(1, len.parse().unwrap()));
    });
}

async fn writer_exits_while_its_readers_runtime_is_blocked(net: Net) {
    let len = 1 << 20;
    let mut reader = Peer::start(net, "read_when_told", &[&len, &"before accepting"]);
    let address = reader.line().await;
    let mut writer = Peer::start(net, "write_and_leave", &[&address, &len, &"flush and exit"]);
    assert!(writer.wait().await.success());
    reader.tell("read").await;
    assert!(reader.wait().await.success());
}

async fn writer_exits_while_its_reader_is_paused(net: Net) {
    let len = 200_000;
    let mut reader = Peer::start(net, "read_when_told", &[&len, &"after accepting"]);
    let address = reader.line().await;
    let mut writer =
        Peer::start(net, "write_and_leave", &[&address, &len, &"when told flush and exit"]);
    reader.line().await;
    reader.pause();
    writer.tell("write").await;
    assert!(writer.wait().await.success());
    reader.signal(Signal::CONT);
    reader.tell("read").await;
    assert!(reader.wait().await.success());
}

async fn flushed_bytes_survive_a_kill_and_end_in_an_error(net: Net) {
    let listener = net.bind().await;
    let lens = [5, 100_000, 3 << 20];
    let mut streams = Vec::new();
    for len in lens {
        let mut writer =
            Peer::start(net, "write_and_leave", &[&listener.address(), &len, &"flush and die"]);
        assert!(!writer.wait().await.success());
        streams.push(listener.accept().await);
    }
    for (mut stream, len) in streams.into_iter().zip(lens) {
        let mut received = Vec::new();
        let error = stream.read_to_end(&mut received).await.unwrap_err();
        assert_eq!((received.len(), error.kind()), (len, ErrorKind::ConnectionReset));
        assert!(received == bytes(1, len));
    }
}

/// It takes 35 s, so that any fixed time that a stream might linger for has passed.
async fn dropped_stream_delivers_over_a_slow_link_for_as_long_as_that_takes(net: Net) {
    let (listener, len) = (net.bind().await, 2_100_000);
    let link = Proxy::start(listener.address(), Duration::from_millis(100));
    let _writer = Peer::start(net, "write_and_leave", &[&link.address, &len, &"drop and stay"]);
    assert!(read_all(&mut listener.accept().await).await == bytes(1, len));
}

async fn bytes_leave_while_their_writers_runtime_is_blocked(net: Net) {
    let (listener, len) = (net.bind().await, 200_000);
    let _writer = Peer::start(net, "write_and_leave", &[&listener.address(), &len, &"block"]);
    let mut received = vec![0; len];
    listener.accept().await.read_exact(&mut received).await.unwrap();
    assert!(received == bytes(1, len));
}

async fn exchange(mut stream: AnyStream) {
    let (sent, mut received) = (bytes(2, 2 << 20), vec![0; 2 << 20]);
    stream.write_all(&sent).await.unwrap();
    stream.read_exact(&mut received).await.unwrap();
    assert!(received == sent);
}

fn write_then_read(net: Net, arguments: &[String]) {
    runtime().block_on(async { exchange(net.connect(&arguments[0]).await.unwrap()).await });
}

async fn both_ends_write_before_either_reads(net: Net) {
    let listener = net.bind().await;
    let mut peer = Peer::start(net, "write_then_read", &[&listener.address()]);
    exchange(listener.accept().await).await;
    assert!(peer.wait().await.success());
}

async fn exchange_messages(stream: slipring::Stream) {
    let ((mut sender, mut receiver), messages) =
        (stream.into_messages().unwrap(), [bytes(1, 8), bytes(2, 2 << 20)]);
    for message in &messages {
        sender.send(message).await.unwrap();
    }
    for message in &messages {
        assert!(receiver.next().await.unwrap().unwrap() == message[..]);
    }
}

fn send_then_receive(net: Net, arguments: &[String]) {
    runtime().block_on(async {
        exchange_messages(net.builder().connect(&arguments[0]).await.unwrap()).await
    });
}

async fn both_ends_send_a_short_and_a_long_message_before_either_reads(net: Net) {
    let listener = net.builder().bind("127.0.0.1:0").await.unwrap();
    let mut peer = Peer::start(net, "send_then_receive", &[&listener.local_addr().unwrap()]);
    exchange_messages(listener.accept().await.unwrap().0).await;
    assert!(peer.wait().await.success());
}

fn exit_without_accepting(net: Net, _: &[String]) {
    runtime().block_on(async {
        let listener = net.bind().await;
        println!("{}", listener.address());
        hear().await;
        std::process::exit(0);
    });
}

async fn client_that_was_never_accepted_is_reset_when_its_server_exits(net: Net) {
    let mut server = Peer::start(net, "exit_without_accepting", &[]);
    let mut stream = net.connect(&server.line().await).await.unwrap();
    server.tell("exit").await;
    assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

async fn writer_exits_while_a_reader_with_no_runtime_does_not_poll(net: Net) {
    let (mut context, len) = (slipring_channel::Context::new().unwrap(), 200_000);
    let address = context.listen("127.0.0.1:0").unwrap();
    let mut writer = Peer::start(net, "write_and_leave", &[&address, &len, &"when told return"]);
    let channel = tokio::task::block_in_place(|| context.accept()).unwrap();
    context.flush().unwrap();
    writer.tell("write").await;
    assert!(writer.wait().await.success());
    let mut received = Vec::new();
    while let Some(message) = tokio::task::block_in_place(|| context.recv(channel)).unwrap() {
        received.extend(message.to_vec());
    }
    assert!(received == bytes(1, len));
}

/// The most that Linux's defaults take: a send buffer of 4 MiB, and a receive buffer of 128 KiB.
const TCP_TAKES: usize = (4 << 20) + (128 << 10);

async fn unread_stream_takes_as_much_as_tcp(net: Net) {
    // Headers and padding make the short writes longer than any window that would hold the long one.
    for piece in [TCP_TAKES, 49] {
        let mut reader = Peer::start(net, "read_when_told", &[&TCP_TAKES, &"after accepting"]);
        let mut stream = net.connect(&reader.line().await).await.unwrap();
        for piece in bytes(1, TCP_TAKES).chunks(piece) {
            stream.write_all(piece).await.unwrap();
        }
        stream.shutdown().await.unwrap();
        reader.tell("read").await;
        assert!(reader.wait().await.success());
    }
}

/// A task whose waker owns it, so that waking drops the listener that it waits on.
async fn waker_may_drop_the_listener_that_it_waits_on(net: Net) {
    use std::pin::Pin;
    use std::sync::{Arc, Mutex};
    use std::task::{Context, Wake, Waker};

    struct Task(Mutex<Pin<Box<dyn Future<Output = ()> + Send>>>);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }

    let scenario = move || {
        let runtime = one_thread();
        let listener = runtime.block_on(net.builder().bind("127.0.0.1:0")).unwrap();
        let task =
            Arc::new(Task(Mutex::new(Box::pin(async move { drop(listener.accept().await) }))));
        let waker = Waker::from(task.clone());
        assert!(
            task.0.lock().unwrap().as_mut().poll(&mut Context::from_waker(&waker)).is_pending()
        );
        let alive = Arc::downgrade(&task);
        drop((task, waker, runtime));
        assert_eq!(alive.strong_count(), 0);
    };
    tokio::task::spawn_blocking(scenario).await.unwrap();
}

/// A policy is dropped when its connection ends, which the library finds out under a lock.
async fn policy_may_use_a_stream_as_it_is_dropped(net: Net) {
    use std::sync::{Arc, Mutex};

    use slipring::Stream;
    use slipring::policy::{Batch, Policy, Verdict};

    struct Reporter(Arc<Mutex<Option<Stream>>>);
    impl Policy for Reporter {
        fn admit(&mut self, _: Batch) -> Verdict {
            Verdict::Allow
        }
    }
    impl Drop for Reporter {
        fn drop(&mut self) {
            let stream = self.0.lock().unwrap().take();
            assert!(stream.is_none_or(|stream| stream.reason().is_empty()));
        }
    }

    let scenario = async move {
        let (listener, other) = (net.bind().await, Arc::<Mutex<Option<Stream>>>::default());
        let shared = other.clone();
        let builder = net.builder().policy(move |_| Reporter(shared.clone()));
        let second = builder.connect(listener.address()).await.unwrap();
        *other.lock().unwrap() = Some(second);
        drop(builder.connect(listener.address()).await.unwrap());
        assert!(read_all(&mut listener.accept().await).await.is_empty());
    };
    // On one thread, both streams have the same lock.
    tokio::task::spawn_blocking(move || one_thread().block_on(scenario)).await.unwrap();
}
