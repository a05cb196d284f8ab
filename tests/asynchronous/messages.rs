//! Whole messages, and what streams have beyond TCP.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::{SinkExt, StreamExt, TryStreamExt, stream};
use slipring::{Builder, Bytes, Key, Transport};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use crate::common::{Peer, bytes, drop_after, on, on_each_runtime, pair};

on_each_transport!(
    sink_and_stream_keep_bounds,
    buffers_are_filled_and_read_in_place,
    dropped_sends_and_receives_lose_and_repeat_nothing,
    lines_are_read_with_no_extra_buffer,
    shutdown_makes_data_outlive_the_process,
    killed_peer_is_an_error_and_never_a_clean_end,
);

async fn sink_and_stream_keep_bounds(transport: Transport) {
    let (client, server) = pair(&on(transport)).await;
    assert_eq!([client.transport(), server.transport()], [transport; 2]);
    let ((sender, _), (_, receiver)) =
        (client.into_messages().unwrap(), server.into_messages().unwrap());
    let sent = [0, 1, 70_000, 0, 3 << 20, 9, 300_000].map(|len| Bytes::from(bytes(4, len)));
    let (forwarded, received) = tokio::join!(
        stream::iter(sent.clone()).map(Ok).forward(sender),
        receiver.try_collect::<Vec<_>>()
    );
    assert!(forwarded.is_ok() && received.unwrap() == sent);
}

async fn buffers_are_filled_and_read_in_place(transport: Transport) {
    let (client, server) = pair(&on(transport).max_message_bytes(100_000)).await;
    let ((mut sender, _), (_, mut receiver)) =
        (client.into_messages().unwrap(), server.into_messages().unwrap());
    let refusal = sender.send(vec![0; 100_001]).await.unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::InvalidInput
            && refusal.to_string().contains("max_message_bytes")
    );
    sender.send_with(4, |room| room.copy_from_slice(b"four")).await.unwrap();
    let mut buffer = sender.allocate(100_000).unwrap();
    std::thread::scope(|scope| _ = scope.spawn(|| buffer.fill(9)));
    sender.send_buffer(buffer).await.unwrap();
    sender.close().await.unwrap();

    assert_eq!(receiver.recv_with(|view| view.read(0)).await.unwrap(), Some(Some(*b"four")));
    let nines = receiver.recv_with(|view| view.chunks::<u8>().filter(|&byte| byte == 9).count());
    assert_eq!(nines.await.unwrap(), Some(100_000));
    assert_eq!(receiver.recv_with(|_| ()).await.unwrap(), None);
}

async fn dropped_sends_and_receives_lose_and_repeat_nothing(transport: Transport) {
    let (client, server) = pair(&on(transport)).await;
    let ((mut sender, _), (_, mut receiver)) =
        (client.into_messages().unwrap(), server.into_messages().unwrap());
    let message = |number| bytes(number, [10, 40_000, 100_000][number as usize % 3]);
    let (stalled, was_stalled) = (tokio::sync::Notify::new(), AtomicBool::new(false));
    let send = async {
        for number in 0..120 {
            let attempt = async |sender: &mut slipring::MessageSender| match number % 4 {
                0 => sender.feed(message(number).into()).await,
                1 => {
                    let mut buffer = sender.allocate(message(number).len())?;
                    buffer.copy_from_slice(&message(number));
                    sender.send_buffer(buffer).await
                }
                _ => sender.send(message(number)).await,
            };
            while drop_after(1, attempt(&mut sender)).await.map(Result::unwrap).is_none() {
                was_stalled.store(true, Relaxed);
                stalled.notify_one();
            }
        }
        while drop_after(1, sender.close()).await.map(Result::unwrap).is_none() {}
    };
    let receive = async {
        stalled.notified().await;
        let mut number = 0;
        loop {
            let next = match number % 2 {
                0 => drop_after(1, receiver.recv_with(|view| view.to_vec())).await,
                _ => drop_after(1, receiver.try_next()).await.map(|next| Ok(next?.map(Vec::from))),
            };
            match next.map(Result::unwrap) {
                Some(None) => return number,
                Some(Some(received)) => assert!(received == message(number), "message {number}"),
                None => continue,
            }
            number += 1;
        }
    };
    assert_eq!((tokio::join!(send, receive).1, was_stalled.load(Relaxed)), (120, true));
}

async fn lines_are_read_with_no_extra_buffer(transport: Transport) {
    let (mut client, mut server) = pair(&on(transport)).await;
    let long = "x".repeat(20_000);
    for part in ["one\ntw", "o\n", &long, "\nrest"] {
        client.write_all(part.as_bytes()).await.unwrap();
    }
    drop(client);
    let mut lines = (&mut server).lines();
    for expected in ["one", "two", &long] {
        assert_eq!(lines.next_line().await.unwrap().unwrap(), expected);
    }
    assert_eq!(server.read_u8().await.unwrap(), b'r');
    assert_eq!(server.into_messages().unwrap_err().kind(), ErrorKind::InvalidInput);
}

async fn shutdown_makes_data_outlive_the_process(transport: Transport) {
    let listener = on(transport).bind("127.0.0.1:0").await.unwrap();
    let peer = Peer::start(transport, "send-and-exit", listener.local_addr().unwrap());
    let (mut stream, mut received) = (listener.accept().await.unwrap().0, vec![0; 2 << 20]);
    stream.read_exact(&mut received).await.unwrap();
    assert!(peer.finish().await);
    stream.read_to_end(&mut received).await.unwrap();
    assert!(received == vec![7; 3 << 20]);
}

async fn killed_peer_is_an_error_and_never_a_clean_end(transport: Transport) {
    let listener = on(transport).bind("127.0.0.1:0").await.unwrap();
    let peer = Peer::start(transport, "send-and-stay", listener.local_addr().unwrap());
    let (mut stream, mut received) = (listener.accept().await.unwrap().0, Vec::new());
    stream.peek(&mut [0]).await.unwrap();
    drop(peer);
    let error = stream.read_to_end(&mut received).await.unwrap_err();
    assert_eq!(received, b"last words");
    assert!(
        matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted),
        "{error}"
    );
}

#[test]
fn bad_setting_is_named_and_a_wrong_key_is_refused() {
    on_each_runtime(async || {
        for (builder, name) in [
            (Builder::new().memory_budget(1), "memory_budget is 1"),
            (Builder::new().max_message_bytes(9), "max_message_bytes is 9"),
            (Builder::new().peer_timeout(Default::default()), "peer_timeout is 0ns"),
            (Builder::new().connect_timeout(Default::default()), "connect_timeout is 0ns"),
        ] {
            let error = builder.bind("127.0.0.1:0").await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains(name),
                "{error}"
            );
        }
        let with_key = |secret| Builder::new().key(Key::new(&[secret; 16]).unwrap());
        let listener = with_key(1).bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        assert_eq!(
            with_key(2).connect(address).await.unwrap_err().kind(),
            ErrorKind::PermissionDenied
        );
        assert_eq!(with_key(1).connect(address).await.unwrap().transport(), Transport::Shm);
        let moved = with_key(1).transport(Transport::Tcp).connect(address).await.unwrap();
        assert!(moved.reason().contains("shm: tcp is required"), "{}", moved.reason());
    });
}

#[test]
fn closure_that_fills_in_place_may_use_and_drop_other_streams() {
    on_each_runtime(async || {
        let ((client, server), (doomed, mut watcher)) =
            (pair(&Builder::new()).await, pair(&Builder::new()).await);
        let (mut sender, _) = client.into_messages().unwrap();
        sender.send_with(1, |_| drop(doomed)).await.unwrap();
        assert_eq!(watcher.read(&mut [0]).await.unwrap(), 0);
        let transport = watcher.transport();
        sender.send_with(1, |_| assert_eq!(watcher.transport(), transport)).await.unwrap();
        drop(sender);
        assert_eq!(server.into_messages().unwrap().1.count().await, 2);
    });
}

#[test]
fn sink_that_is_dropped_with_a_message_in_it_is_no_clean_end() {
    on_each_runtime(async || {
        let (client, server) = pair(&on(Transport::Tcp)).await;
        let ((mut sender, _), (_, receiver)) =
            (client.into_messages().unwrap(), server.into_messages().unwrap());
        // The first is longer than any window, so the second finds no room.
        for len in [8 << 20, 1] {
            sender.feed(vec![0; len].into()).await.unwrap();
        }
        drop(sender);
        assert_eq!(
            receiver.try_collect::<Vec<_>>().await.unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    });
}
