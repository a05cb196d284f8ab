//! How a stream behaves. The parent module says which kind it is.

use std::io::{ErrorKind, IoSlice};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::{Stream, bind, connect};
use crate::common::{bytes, drop_after, own_address};

mod passes {
    test!(bytes_flow_both_ways_with_no_flush);
    test!(addresses_agree);
    test!(client_connects_and_writes_before_it_is_accepted);
    test!(half_close_leaves_the_other_direction_open);
    test!(data_written_before_a_drop_arrives);
    test!(dropping_the_write_half_ends_that_direction);
    test!(errors_have_the_usual_kinds);
    test!(writing_to_a_peer_that_has_left_fails);
    test!(empty_reads_and_writes_are_not_the_end);
    test!(vectored_writes_keep_their_order);
    test!(peek_consumes_nothing);
    test!(reader_that_stops_holds_the_writer_up);
    test!(both_directions_are_saturated_at_once);
    test!(dropped_futures_lose_and_repeat_nothing);
    test!(dropped_accepts_and_connects_lose_no_client);
    test!(many_clients_are_served_at_once);
    test!(client_that_is_never_accepted_is_reset);
    test!(port_is_free_once_the_listener_is_dropped);
}

async fn pair() -> (Stream, Stream) {
    let listener = bind("127.0.0.1:0").await.unwrap();
    let client = connect(listener.local_addr().unwrap()).await.unwrap();
    (client, listener.accept().await.unwrap().0)
}

async fn rest(mut reader: impl AsyncReadExt + Unpin) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).await.unwrap();
    bytes
}

async fn bytes_flow_both_ways_with_no_flush() {
    let (mut client, mut server) = pair().await;
    client.set_nodelay(true).unwrap();
    let echo = tokio::spawn(async move {
        while let Ok(number) = server.read_u32().await {
            server.write_u32(number + 1).await.unwrap();
        }
    });
    for number in 0..300 {
        client.write_u32(number).await.unwrap();
        assert_eq!(client.read_u32().await.unwrap(), number + 1);
        // Now and then all goes to sleep.
        if number % 50 == 0 {
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    }
    drop(client);
    echo.await.unwrap();
}

async fn addresses_agree() {
    let listener = bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    // Only the resolver understands "127.1", and it needs no hosts file for that.
    let client = connect(("127.1", address.port())).await.unwrap();
    let (server, peer) = listener.accept().await.unwrap();
    assert_eq!([client.peer_addr().unwrap(), server.local_addr().unwrap()], [address; 2]);
    assert_eq!([client.local_addr().unwrap(), server.peer_addr().unwrap()], [peer; 2]);
    let (reader, writer) = server.into_split();
    assert_eq!((reader.peer_addr().unwrap(), writer.local_addr().unwrap()), (peer, address));
    let (other_reader, other_writer) = client.into_split();
    let mismatch = reader.reunite(other_writer).unwrap_err();
    assert_eq!(mismatch.0.reunite(writer).unwrap().peer_addr().unwrap(), peer);
    assert!(other_reader.reunite(mismatch.1).is_ok());
}

async fn client_connects_and_writes_before_it_is_accepted() {
    let listener = bind("127.0.0.1:0").await.unwrap();
    let mut client = connect(listener.local_addr().unwrap()).await.unwrap();
    client.write_all(&bytes(1, 50_000)).await.unwrap();
    client.shutdown().await.unwrap();
    drop(client);
    assert!(rest(listener.accept().await.unwrap().0).await == bytes(1, 50_000));
}

async fn half_close_leaves_the_other_direction_open() {
    let (mut client, mut server) = pair().await;
    client.write_all(b"question").await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(client.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(rest(&mut server).await, b"question");
    assert_eq!(server.read(&mut [0]).await.unwrap(), 0, "the end stays");
    server.write_all(b"answer").await.unwrap();
    drop(server);
    assert_eq!(rest(client).await, b"answer");
}

async fn data_written_before_a_drop_arrives() {
    for len in [0, 1, 1 << 20] {
        let (mut client, server) = pair().await;
        let write = async move { client.write_all(&bytes(2, len)).await.unwrap() };
        assert!(tokio::join!(write, rest(server)).1 == bytes(2, len));
    }
}

async fn dropping_the_write_half_ends_that_direction() {
    let (client, mut server) = pair().await;
    let (reader, writer) = client.into_split();
    drop(writer);
    assert_eq!(rest(&mut server).await, b"");
    server.write_all(b"still open").await.unwrap();
    server.shutdown().await.unwrap();
    assert_eq!(rest(reader).await, b"still open");
}

async fn errors_have_the_usual_kinds() {
    let listener = bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    assert_eq!(bind(address).await.unwrap_err().kind(), ErrorKind::AddrInUse);
    assert_eq!(bind("no port").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(connect("no port").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    // The port is bound, so no other test can come to listen on it.
    let deaf = tokio::net::TcpSocket::new_v4().unwrap();
    deaf.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let refused = connect(deaf.local_addr().unwrap()).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    assert!(
        connect(&[deaf.local_addr().unwrap(), address][..]).await.is_ok(),
        "the next address is tried"
    );
}

async fn writing_to_a_peer_that_has_left_fails() {
    let (mut client, server) = pair().await;
    drop(server);
    let error = loop {
        if let Err(error) = client.write(&[0; 1000]).await {
            break error;
        }
    };
    assert!(matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset), "{error}");
}

async fn empty_reads_and_writes_are_not_the_end() {
    let (mut client, mut server) = pair().await;
    assert_eq!(client.write(&[]).await.unwrap(), 0);
    client.write_all(b"x").await.unwrap();
    assert_eq!(server.read(&mut []).await.unwrap(), 0);
    assert_eq!(server.read_u8().await.unwrap(), b'x');
}

async fn vectored_writes_keep_their_order() {
    let (mut client, server) = pair().await;
    assert!(client.is_write_vectored());
    let parts = [3, 0, 70_000, 1, 0, 200_000, 9].map(|len| bytes(len as u64, len));
    let write = async {
        let mut slices = parts.each_ref().map(|part| IoSlice::new(part));
        let mut left = &mut slices[..];
        while !left.is_empty() {
            let len = client.write_vectored(left).await.unwrap();
            IoSlice::advance_slices(&mut left, len);
        }
        client.shutdown().await.unwrap();
    };
    assert!(tokio::join!(write, rest(server)).1 == parts.concat());
}

async fn peek_consumes_nothing() {
    let ((mut client, server), mut seen) = (pair().await, [0; 6]);
    let (mut reader, _writer) = server.into_split();
    client.write_all(b"abc").await.unwrap();
    assert!(reader.peek(&mut seen).await.unwrap() > 0);
    tokio::spawn(async move { client.write_all(b"def").await.unwrap() });
    while reader.peek(&mut seen).await.unwrap() < 6 {}
    assert_eq!((&seen, &rest(&mut reader).await[..]), (b"abcdef", &b"abcdef"[..]));
    assert_eq!(reader.peek(&mut seen).await.unwrap(), 0);
}

async fn reader_that_stops_holds_the_writer_up() {
    let ((mut client, server), mut written) = (pair().await, 0);
    while let Ok(len) = timeout(Duration::from_millis(200), client.write(&[1; 30_000])).await {
        written += len.unwrap();
        assert!(written < 64 << 20, "nothing pushes back");
    }
    let write = async move { client.write_all(&[1; 30_000]).await.unwrap() };
    assert_eq!(tokio::join!(write, rest(server)).1.len(), written + 30_000);
}

async fn both_directions_are_saturated_at_once() {
    const LEN: usize = 9 << 20;
    let ends = <[Stream; 2]>::from(pair().await).into_iter().zip(0..).map(|(stream, seed)| {
        let (reader, mut writer) = stream.into_split();
        tokio::spawn(async move { writer.write_all(&bytes(seed, LEN)).await.unwrap() });
        tokio::spawn(async move { rest(reader).await == bytes(1 - seed, LEN) })
    });
    assert!(join_all(ends).await.into_iter().all(Result::unwrap));
}

async fn dropped_futures_lose_and_repeat_nothing() {
    let ((mut client, mut server), sent) = (pair().await, bytes(3, 6 << 20));
    let mut left = &sent[..];
    assert!(drop_after(1, server.read(&mut [0])).await.is_none());
    // With nobody reading, a write is soon dropped.
    while let Some(len) = drop_after(1, client.write(left)).await {
        left = &left[len.unwrap()..];
        if left.is_empty() {
            break;
        }
    }
    let write = async {
        while !left.is_empty() {
            let part = &left[..left.len().min(1 << fastrand::u32(..19))];
            let len = drop_after(fastrand::usize(1..3), client.write(part)).await;
            left = &left[len.map_or(0, Result::unwrap)..];
        }
        while drop_after(1, client.shutdown()).await.map(Result::unwrap).is_none() {}
    };
    let read = async {
        let (mut received, mut room) = (Vec::<u8>::new(), vec![0; 1 << 18]);
        loop {
            let room = &mut room[..1 << fastrand::u32(..19)];
            match drop_after(fastrand::usize(1..3), server.read(room)).await.map(Result::unwrap) {
                Some(0) => return received,
                Some(len) => received.extend(&room[..len]),
                None => {}
            }
        }
    };
    assert!(tokio::join!(write, read).1 == sent);
}

async fn dropped_accepts_and_connects_lose_no_client() {
    let listener = bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let clients = async {
        for times in 1..8 {
            drop(drop_after(times, connect(address)).await);
            connect(address).await.unwrap().write_u8(times as u8).await.unwrap();
        }
    };
    let server = async {
        let mut heard = Vec::new();
        while heard.len() < 7 {
            if let Some(accepted) = drop_after(1, listener.accept()).await {
                heard.extend(accepted.unwrap().0.read_u8().await);
            }
        }
        heard.sort();
        heard
    };
    assert_eq!(tokio::join!(clients, server).1, [1, 2, 3, 4, 5, 6, 7]);
}

async fn many_clients_are_served_at_once() {
    let listener = bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut reader, mut writer) = stream.split();
                tokio::io::copy(&mut reader, &mut writer).await.unwrap();
            });
        }
    });
    let call = move |seed: u64| async move {
        let (mut stream, mut echo) = (connect(address).await.unwrap(), [0; 500]);
        for round in 0..10 {
            stream.write_all(&bytes(seed + round, 500)).await.unwrap();
            stream.read_exact(&mut echo).await.unwrap();
            assert_eq!(echo[..], bytes(seed + round, 500));
        }
    };
    join_all((0..40).map(|seed| tokio::spawn(call(seed))))
        .await
        .into_iter()
        .for_each(Result::unwrap);
}

async fn port_is_free_once_the_listener_is_dropped() {
    let listener = bind(own_address()).await.unwrap();
    let address = listener.local_addr().unwrap();
    drop(listener);
    assert_eq!(connect(address).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert!(bind(address).await.is_ok());
}

async fn client_that_is_never_accepted_is_reset() {
    let listener = bind("127.0.0.1:0").await.unwrap();
    let mut client = connect(listener.local_addr().unwrap()).await.unwrap();
    client.write_all(b"unheard").await.unwrap();
    drop(listener);
    assert_eq!(client.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}
