//! What a TCP service can run under, ours can, and no peer can make it hold more than its budget.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use rustix::process::{Resource, Rlimit, Uid, setrlimit};
use slipring::{Listener, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Net, OURS, Peer, SHM, TCP, bytes, hear, one_thread, runtime};
use crate::liveness::check_echo;
use crate::sandbox;

suite! {
    tests: [
        service_runs_under_each_limit_and_sandbox on [Net::Tokio, Net::Auto],
        nine_hundred_connections_fit_1024_descriptors on [Net::Tokio, SHM, TCP],
        unread_streams_stay_within_the_budget_and_leave_room_for_others on OURS,
        long_messages_wait_at_their_sender_until_someone_reads on OURS,
    ],
    roles: [confined_echo, confined_client, many_connections, echo_only_to_those_who_ask],
}

const CONFINEMENTS: [&str; 7] = [
    "file size",
    "threads",
    "address space",
    "locked memory",
    "no memfd",
    "no Unix sockets",
    "no getrandom",
];

fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) }).unwrap();
}

/// Confines this process, which has one thread so far, and gives it a runtime that needs no other.
fn confine(how: &str) -> tokio::runtime::Runtime {
    let runtime = one_thread();
    let deny = |call| sandbox::deny(call, None, libc::EPERM);
    match how {
        "file size" => limit(Resource::Fsize, 0),
        "threads" => {
            limit(Resource::Nproc, 0);
            // The limit does not bind root.
            if rustix::process::geteuid().is_root() {
                rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
            }
            assert!(std::thread::Builder::new().spawn(|| {}).is_err());
        }
        "address space" => limit(Resource::As, 192 << 20),
        "locked memory" => limit(Resource::Memlock, 0),
        "no memfd" => deny(libc::SYS_memfd_create),
        "no Unix sockets" => sandbox::deny_unix_sockets(),
        "no getrandom" => deny(libc::SYS_getrandom),
        _ => panic!("{how}"),
    }
    runtime
}

fn confined_echo(net: Net, arguments: &[String]) {
    confine(&arguments[0]).block_on(async {
        let listener = net.bind().await;
        println!("{}", listener.address());
        let (mut reader, mut writer) = tokio::io::split(listener.accept().await);
        tokio::io::copy(&mut reader, &mut writer).await.unwrap();
    });
}

fn confined_client(net: Net, arguments: &[String]) {
    confine(&arguments[0]).block_on(async {
        check_echo(&mut net.connect(&arguments[1]).await.unwrap(), 3 << 20).await;
    });
}

async fn service_runs_under_each_limit_and_sandbox(net: Net) {
    for how in CONFINEMENTS {
        let mut server = Peer::start(net, "confined_echo", &[&how]);
        let mut client = Peer::start(net, "confined_client", &[&how, &server.line().await]);
        assert!(client.wait().await.success(), "the client, under {how}");
        assert!(server.wait().await.success(), "the server, under {how}");
    }
}

/// Accepts 900 connections, or with an address makes them. Then it uses each.
fn many_connections(net: Net, arguments: &[String]) {
    limit(Resource::Nofile, 1024);
    let workers = arguments[0].parse().unwrap();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    runtime.unwrap().block_on(async {
        let mut streams = Vec::new();
        if let Some(address) = arguments.get(1) {
            for _ in 0..900 / 6 {
                streams.extend(try_join_all([(); 6].map(|()| net.connect(address))).await.unwrap());
            }
            join_all(streams.iter_mut().map(|stream| check_echo(stream, 20_000))).await;
            return;
        }
        let listener = net.bind().await;
        println!("{}", listener.address());
        for _ in 0..900 {
            streams.push(listener.accept().await);
        }
        let echo = async |stream| {
            let (mut reader, mut writer) = tokio::io::split(stream);
            assert_eq!(tokio::io::copy(&mut reader, &mut writer).await.unwrap(), 20_000);
        };
        join_all(streams.into_iter().map(echo)).await;
    });
}

async fn nine_hundred_connections_fit_1024_descriptors(net: Net) {
    for workers in [2, 32] {
        let mut server = Peer::start(net, "many_connections", &[&workers]);
        let mut client = Peer::start(net, "many_connections", &[&workers, &server.line().await]);
        assert!(
            client.wait().await.success() && server.wait().await.success(),
            "with {workers} workers"
        );
    }
}

const BUDGET: usize = 16 << 20;

/// Reads a stream's first byte. If that asks for it, it echoes the rest. If not, it counts the rest when told to.
fn echo_only_to_those_who_ask(net: Net, _: &[String]) {
    runtime().block_on(async {
        let listener: Listener =
            net.builder().memory_budget(BUDGET).bind("127.0.0.1:0").await.unwrap();
        println!("{}", listener.local_addr().unwrap());
        let (told, listening) = tokio::sync::watch::channel(());
        tokio::spawn(async move {
            hear().await;
            told.send(())
        });
        loop {
            let (mut stream, mut listening) =
                (listener.accept().await.unwrap().0, listening.clone());
            tokio::spawn(async move {
                let asks = stream.read_u8().await? == b'e';
                let (mut reader, mut writer) = stream.into_split();
                if asks {
                    return tokio::io::copy(&mut reader, &mut writer).await.map(drop);
                }
                listening.changed().await.unwrap();
                writer.write_u64(tokio::io::copy(&mut reader, &mut tokio::io::sink()).await?).await
            });
        }
    });
}

/// A stream that is echoed, and what the server holds with only that.
async fn start_server(net: Net) -> (Peer, String, Stream, usize) {
    let mut server = Peer::start(net, "echo_only_to_those_who_ask", &[]);
    let address = server.line().await;
    let mut modest = net.builder().connect(&address).await.unwrap();
    modest.write_u8(b'e').await.unwrap();
    check_echo(&mut modest, 10).await;
    let before = server.peak_memory();
    (server, address, modest, before)
}

async fn unread_streams_stay_within_the_budget_and_leave_room_for_others(net: Net) {
    let (server, address, mut modest, _) = start_server(net).await;
    let before = server.private_memory();
    let flood = async |_| {
        let (mut stream, chunk) =
            (net.builder().connect(&address).await.unwrap(), bytes(3, 64 << 10));
        stream.write_u8(b'-').await.unwrap();
        while let Ok(written) =
            tokio::time::timeout(Duration::from_secs(2), stream.write(&chunk)).await
        {
            written.unwrap();
        }
        stream
    };
    // Their windows come to 80 MiB.
    let _greedy = join_all((0..16).map(flood)).await;
    check_echo(&mut modest, 1 << 20).await;
    // Beyond the budget, each has a smallest window.
    let grown = server.private_memory() - before;
    assert!(grown < BUDGET + 17 * (512 << 10), "it grew by {grown} bytes");
}

async fn long_messages_wait_at_their_sender_until_someone_reads(net: Net) {
    const LONG: usize = 24 << 20;
    let (mut server, address, mut modest, before) = start_server(net).await;
    let mut greedy = Vec::new();
    for _ in 0..4 {
        let (mut sender, receiver) =
            net.builder().connect(&address).await.unwrap().into_messages().unwrap();
        sender.send("-unread").await.unwrap();
        let sending = tokio::spawn(async move {
            sender.send_with(LONG, |_| {}).await.unwrap();
            sender.close().await.unwrap();
        });
        greedy.push((sending, receiver));
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    check_echo(&mut modest, 10).await;
    let grown = server.peak_memory() - before;
    assert!(grown < LONG / 2, "it grew by {grown} bytes");

    // Each is longer than the budget, so they must come two at a time.
    server.tell("read").await;
    for (sending, mut receiver) in greedy {
        assert_eq!(receiver.next().await.unwrap().unwrap()[..], (LONG as u64 + 6).to_be_bytes());
        sending.await.unwrap();
    }
    let grown = server.peak_memory() - before;
    assert!(grown < 3 * LONG, "it grew by {grown} bytes");
}
