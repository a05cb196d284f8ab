//! Connections that are busy, or follow each other closely. Those take short cuts, which must change nothing.

use std::net::SocketAddr;

use slipring::remote::Rights;
use slipring::{Stream, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::common::{bytes, drop_after, on, on_each_runtime, pair};

on_each_transport!(
    reader_that_stops_does_not_hold_up_a_writer_within_its_window,
    remote_memory_starts_on_a_stream_that_is_busy,
    bytes_of_a_closed_stream_outlast_the_connections_after_it,
    each_of_many_streams_is_woken_for_its_own_bytes,
    peek_waits_after_a_long_message_of_an_odd_length,
);

/// A pair that has made some round trips beside another, so that its readers on TCP have their sockets.
async fn busy_pair(transport: Transport) -> ([Stream; 2], impl Send) {
    let (others, (mut client, mut server)) =
        (pair(&on(transport)).await, pair(&on(transport)).await);
    let ask = async {
        for number in 0..20 {
            client.write_u8(number).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), number);
        }
    };
    let answer = async {
        for _ in 0..20 {
            let number = server.read_u8().await.unwrap();
            server.write_u8(number).await.unwrap();
        }
    };
    tokio::join!(ask, answer);
    ([client, server], others)
}

async fn reader_that_stops_does_not_hold_up_a_writer_within_its_window(transport: Transport) {
    let (([mut client, mut server], _others), sent) =
        (busy_pair(transport).await, bytes(1, 1 << 20));
    assert!(drop_after(1, server.read_u8()).await.is_none());
    client.write_all(&sent).await.unwrap();
    client.shutdown().await.unwrap();
    let mut received = Vec::new();
    server.read_to_end(&mut received).await.unwrap();
    assert!(received == sent);
}

async fn peek_waits_after_a_long_message_of_an_odd_length(transport: Transport) {
    let (([mut client, mut server], _others), mut buffer) =
        (busy_pair(transport).await, vec![0; 50_001]);
    for next in 0..3 {
        client.write_all(&bytes(1, buffer.len())).await.unwrap();
        server.read_exact(&mut buffer).await.unwrap();
        assert_eq!(drop_after(1, server.peek(&mut [0])).await.map(Result::unwrap), None);
        client.write_u8(next).await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), next);
    }
}

async fn remote_memory_starts_on_a_stream_that_is_busy(transport: Transport) {
    let ([mut client, mut server], _others) = busy_pair(transport).await;
    let borrower = server.remote().unwrap();
    let reading = tokio::spawn(async move { server.read_u8().await.unwrap() });
    let lease = client.remote().unwrap().lend(vec![7; 64].into(), Rights::READ).unwrap();
    assert_eq!(*borrower.read(lease.grant(), 0, vec![0; 64]).await.unwrap(), [7; 64]);
    client.write_u8(9).await.unwrap();
    assert_eq!(reading.await.unwrap(), 9);
}

async fn bytes_of_a_closed_stream_outlast_the_connections_after_it(transport: Transport) {
    let (builder, mut unread) = (on(transport), Vec::new());
    let listener = builder.bind("127.0.0.1:0").await.unwrap();
    for seed in 0..12 {
        let mut client = builder.connect(listener.local_addr().unwrap()).await.unwrap();
        let mut server = listener.accept().await.unwrap().0;
        // Either end may be the one that is left with bytes.
        if seed % 2 == 0 {
            std::mem::swap(&mut client, &mut server);
        }
        client.write_all(&bytes(seed, 1000)).await.unwrap();
        drop(client);
        // It fails once both ends have said goodbye.
        while server.write_u8(0).await.is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        unread.extend((seed % 3 == 0).then_some((seed, server)));
    }
    for (seed, mut stream) in unread {
        let mut received = Vec::new();
        stream.read_to_end(&mut received).await.unwrap();
        assert!(received == bytes(seed, 1000), "{seed}");
    }
}

async fn each_of_many_streams_is_woken_for_its_own_bytes(transport: Transport) {
    let (builder, mut tasks) = (on(transport).spin(std::time::Duration::ZERO), JoinSet::new());
    let listener = builder.bind("127.0.0.1:0").await.unwrap();
    let (streams, rounds) = if transport == Transport::Verbs { (4, 20) } else { (24, 200) };
    for index in 0..streams {
        let mut client = builder.connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut reader, mut writer) = listener.accept().await.unwrap().0.into_split();
        tasks.spawn(async move { _ = tokio::io::copy(&mut reader, &mut writer).await.unwrap() });
        tasks.spawn(async move {
            // They end at different times, so that the last ones have nobody to be woken with.
            for number in 0..rounds * (1 + index % 3) {
                client.write_u32(number).await.unwrap();
                assert_eq!(client.read_u32().await.unwrap(), number);
            }
        });
    }
    tasks.join_all().await;
}

/// Passes connections on to `server`, and cuts each once it has carried `limit` bytes from there.
async fn cut_often(listener: TcpListener, server: SocketAddr, limit: u64) {
    loop {
        let (mut near, mut far) =
            (listener.accept().await.unwrap().0, TcpStream::connect(server).await.unwrap());
        near.set_nodelay(true).and_then(|()| far.set_nodelay(true)).unwrap();
        let ((mut from_near, mut to_near), (from_far, mut to_far)) = (near.split(), far.split());
        let mut from_far = from_far.take(limit);
        tokio::select! {
            _ = tokio::io::copy(&mut from_near, &mut to_far) => {}
            _ = tokio::io::copy(&mut from_far, &mut to_near) => {}
        }
    }
}

#[test]
fn reads_of_any_size_give_the_bytes_of_long_writes_though_the_socket_breaks() {
    on_each_runtime(async || {
        let (builder, sent) = (on(Transport::Tcp), bytes(2, 12 << 20));
        let (listener, proxy) = (
            builder.bind("127.0.0.1:0").await.unwrap(),
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
        );
        let (address, mut tasks) = (proxy.local_addr().unwrap(), JoinSet::new());
        tasks.spawn(cut_often(proxy, listener.local_addr().unwrap(), 2_000_003));
        let (mut client, mut server) =
            (builder.connect(address).await.unwrap(), listener.accept().await.unwrap().0);
        let copy = sent.clone();
        tasks.spawn(async move { server.write_all(&copy).await.unwrap() });

        let (mut random, mut buffer, mut rest) =
            (fastrand::Rng::with_seed(3), vec![0; 1 << 19], &sent[..]);
        while !rest.is_empty() {
            let most = 1 << random.u8(..20);
            let (room, peeks) = (&mut buffer[..random.usize(1..=most)], random.u8(..8) == 0);
            let len =
                if peeks { client.peek(room).await } else { client.read(room).await }.unwrap();
            assert!(
                len > 0 && rest.starts_with(&room[..len]),
                "{} bytes before the end",
                rest.len()
            );
            rest = &rest[if peeks { 0 } else { len }..];
        }
        assert_eq!(client.read(&mut buffer).await.unwrap(), 0);
    });
}
