//! What code that was written for tokio's TCP types also uses, beyond reading and writing.

use std::future::poll_fn;
use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use slipring::{Builder, Listener, Stream, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::common::{bytes, current_thread, on, on_each_runtime, pair};

on_each_transport!(
    readiness_drives_a_transfer_through_shared_references,
    a_listener_takes_over_a_socket,
    zero_linger_resets_the_peer,
);

async fn readiness_drives_a_transfer_through_shared_references(transport: Transport) {
    // More than a window, so that the writer has to wait.
    let ((client, server), sent) = (pair(&on(transport)).await, bytes(1, 12 << 20));
    assert_eq!(server.try_read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    let or_nothing = |result: std::io::Result<usize>| {
        result.unwrap_or_else(|error| {
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
            0
        })
    };
    let write = async {
        let mut rest = &sent[..];
        while !rest.is_empty() {
            client.writable().await.unwrap();
            rest = &rest[or_nothing(client.try_write(rest))..];
        }
    };
    let read = async {
        let (mut first, mut received) = ([0], Vec::with_capacity(sent.len()));
        assert_eq!((server.peek(&mut first).await.unwrap(), first[0]), (1, sent[0]));
        while received.len() < sent.len() {
            server.readable().await.unwrap();
            or_nothing(server.try_read_buf(&mut received));
        }
        received
    };
    assert!(tokio::join!(write, read).1 == sent);
}

async fn a_listener_takes_over_a_socket(transport: Transport) {
    let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, builder) = (socket.local_addr().unwrap(), on(transport));
    let listener = builder.listen(socket).unwrap();
    let accept = poll_fn(|cx| listener.poll_accept(cx));
    let (client, (server, peer)) = tokio::try_join!(builder.connect(address), accept).unwrap();
    assert_eq!((server.transport(), peer), (transport, client.local_addr().unwrap()));
    drop(listener);
    assert_eq!(Stream::connect(address).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

async fn zero_linger_resets_the_peer(transport: Transport) {
    let (client, mut server) = pair(&on(transport)).await;
    assert!(server.take_error().unwrap().is_none());
    client.set_zero_linger().unwrap();
    drop(client);
    assert_eq!(server.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(server.take_error().unwrap().unwrap().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_stream_from_a_socket_is_plain_tcp() {
    on_each_runtime(async || {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut theirs = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut ours = Stream::from_std(listener.accept().unwrap().0).unwrap();
        theirs.write_all(&[7]).unwrap();
        assert_eq!((ours.is_plain(), ours.read_u8().await.unwrap()), (true, 7));
        ours.set_zero_linger().unwrap();
        drop(ours);
        assert_eq!(theirs.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn config_has_the_last_word_and_is_checked() {
    on_each_runtime(async || {
        let on_tcp = on(Transport::Shm)
            .config(|config| config.options(|options| options.transport(Transport::Tcp)));
        assert_eq!(pair(&on_tcp).await.0.transport(), Transport::Tcp);
        let narrow = Builder::new().config(|config| config.tuning(|tuning| tuning.window_bytes(1)));
        let error = narrow.bind("127.0.0.1:0").await.unwrap_err();
        assert!(error.to_string().contains("window_bytes"), "{error}");
    });
}

#[test]
fn a_paused_clock_does_not_expire_timeouts() {
    const LIMIT: Duration = Duration::from_secs(5);
    current_thread().block_on(async {
        tokio::time::pause();
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        for _ in 0..50 {
            let connect = Stream::connect(listener.local_addr().unwrap());
            let mut client = timeout(LIMIT, connect).await.unwrap().unwrap();
            let (mut server, _) = timeout(LIMIT, listener.accept()).await.unwrap().unwrap();
            timeout(LIMIT, client.write_u8(7)).await.unwrap().unwrap();
            assert_eq!(timeout(LIMIT, server.read_u8()).await.unwrap().unwrap(), 7);
        }
    });
}
