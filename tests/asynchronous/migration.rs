//! Old programs with new ones, and restarts under load.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::time::Duration;

use futures_util::future::join_all;
use slipring::rpc::Client;
use slipring::{Builder, Connector, Listener, Stream, Transport};
use slipring_examples::grpc::{EchoServer, Echoer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::common::{Peer, bytes, deadline, on, on_each_runtime, own_address};
use crate::web::{call_in_four_ways, endpoint, serve_grpc};

on_each_transport!(
    rolling_restart_under_load_loses_no_call,
    drain_waits_for_streams_and_their_data
);

fn tolerant() -> Builder {
    Builder::new().plain_tcp(true)
}

#[test]
fn old_and_new_grpc_work_together_in_both_directions() {
    on_each_runtime(async || {
        let listener = tolerant().bind("127.0.0.1:0").await.unwrap();
        serve_grpc(Server::builder(), &listener);
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let servers = [listener.local_addr().unwrap(), incoming.local_addr().unwrap()];
        tokio::spawn(
            Server::builder().add_service(EchoServer::new(Echoer)).serve_with_incoming(incoming),
        );
        for server in servers.map(endpoint) {
            call_in_four_ways(server.connect().await.unwrap()).await;
            call_in_four_ways(
                server.connect_with_connector(Connector::from(tolerant())).await.unwrap(),
            )
            .await;
        }
        assert_eq!(tolerant().connect(servers[0]).await.unwrap().transport(), Transport::Shm);
    });
}

#[test]
fn listener_gives_every_byte_of_a_plain_client_but_only_if_asked() {
    on_each_runtime(async || {
        let listener = tolerant().bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        // A health probe that only connects is not worth a stream.
        drop(TcpStream::connect(address).await.unwrap());
        for first_words in ["GET / HTTP/1.1\r\n\r\n", "SLIPPERY", "SLIP", ""] {
            let mut client = TcpStream::connect(address).await.unwrap();
            client.write_all(first_words.as_bytes()).await.unwrap();
            let ((mut server, peer), mut heard) = (listener.accept().await.unwrap(), String::new());
            assert_eq!(
                (server.is_plain(), server.transport(), peer),
                (true, Transport::Tcp, client.local_addr().unwrap())
            );
            server.write_u8(7).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), 7);
            drop(client);
            server.read_to_string(&mut heard).await.unwrap();
            assert_eq!(heard, first_words);
            assert_eq!(server.into_messages().unwrap_err().kind(), ErrorKind::Unsupported);
        }

        let strict = Listener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(strict.local_addr().unwrap()).await.unwrap();
        client.write_all(b"GET").await.unwrap();
        assert!(client.read_u8().await.is_err());
    });
}

#[test]
fn client_falls_back_from_each_kind_of_plain_server_but_only_if_asked() {
    on_each_runtime(async || {
        for (manner, why) in [
            ("echoes", "does not speak"),
            ("greets", "does not speak"),
            ("hangs up", "hung up"),
            ("ignores", "did not finish connecting"),
        ] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            let serve = move |mut socket: TcpStream| async move {
                if manner == "greets" {
                    socket.write_all(b"hello").await?;
                }
                let mut room = [0; 1000];
                while let len @ 1.. = socket.read(&mut room).await? {
                    if manner == "echoes" || &room[..len] == b"hello" {
                        socket.write_all(&room[..len]).await?;
                    } else if manner == "hangs up" {
                        break;
                    }
                }
                std::io::Result::Ok(())
            };
            tokio::spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    tokio::spawn(serve(socket));
                }
            });
            let builder = Builder::new()
                .connect_timeout(Duration::from_secs(if manner == "ignores" { 1 } else { 60 }));
            for strict in
                [builder.clone(), builder.clone().plain_tcp(true).transport(Transport::Shm)]
            {
                let error = strict.connect(address).await.unwrap_err();
                assert!(error.to_string().contains(why), "{manner}: {error}");
            }
            let (mut stream, mut answer) =
                (builder.plain_tcp(true).connect(address).await.unwrap(), [0; 5]);
            assert!(stream.is_plain() && stream.reason().contains(why), "{}", stream.reason());
            stream.write_all(b"hello").await.unwrap();
            stream.read_exact(&mut answer).await.unwrap();
            assert_eq!(&answer, b"hello");
        }
    });
}

async fn drain_waits_for_streams_and_their_data(transport: Transport) {
    let listener = on(transport).bind(own_address()).await.unwrap();
    let address = listener.local_addr().unwrap();
    let mut client = on(transport).connect(address).await.unwrap();
    let soon = tokio::time::Instant::now() + Duration::from_millis(20);
    assert_eq!(listener.clone().drain(soon).await.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(
        on(transport).connect(address).await.unwrap_err().kind(),
        ErrorKind::ConnectionRefused
    );

    let (mut server, _) = listener.accept().await.unwrap();
    assert_eq!(listener.accept().await.unwrap_err().kind(), ErrorKind::NotConnected);
    server.write_all(&bytes(6, 200_000)).await.unwrap();
    drop(server);
    listener.drain(deadline()).await.unwrap();
    let mut received = Vec::new();
    client.read_to_end(&mut received).await.unwrap();
    assert!(received == bytes(6, 200_000));
}

/// Each of two servers in turn drains, exits and is replaced, twice over. Callers take a call elsewhere only
/// if it has certainly not run.
async fn rolling_restart_under_load_loses_no_call(transport: Transport) {
    let mut servers = Vec::new();
    for _ in 0..2 {
        servers.push(Peer::serve(transport, &own_address()).await.unwrap());
    }
    let clients =
        Vec::from_iter(servers.iter().map(|server| Client::lazy(&server.1, on(transport))));
    let (seen, stop) = (watch::Sender::new(HashSet::new()), watch::Sender::new(false));
    let call = |first: usize| {
        let (clients, seen, stop) = (clients.clone(), seen.clone(), stop.subscribe());
        tokio::spawn(async move {
            for client in clients.iter().cycle().skip(first).take_while(|_| !*stop.borrow()) {
                match client.call_raw("who", "").await {
                    Ok(who) => _ = seen.send_if_modified(|seen| seen.insert(who)),
                    Err(error) => assert!(!error.may_have_run(), "{error}"),
                }
            }
        })
    };
    let callers = Vec::from_iter((0..16).map(call));
    for processes in 2..=6 {
        let mut seen = seen.subscribe();
        seen.wait_for(|seen| seen.len() == processes).await.unwrap();
        if processes < 6 {
            let (old, address) = servers.remove(0);
            assert!(old.finish().await, "the drain failed");
            servers.push(Peer::serve(transport, &address).await.unwrap());
        }
    }
    stop.send_replace(true);
    join_all(callers).await.into_iter().for_each(Result::unwrap);
}

/// The server's stream, and a client whose runtime has stopped, so that it acknowledges nothing.
async fn accept_stalled(listener: &Listener) -> (Stream, (Stream, tokio::runtime::Runtime)) {
    let address = listener.local_addr().unwrap();
    let stalled = tokio::task::spawn_blocking(move || {
        let runtime = crate::common::current_thread();
        (runtime.block_on(Stream::connect(address)).unwrap(), runtime)
    });
    let stalled = stalled.await.unwrap();
    (listener.accept().await.unwrap().0, stalled)
}

#[test]
fn drain_reports_data_that_could_not_be_delivered() {
    on_each_runtime(async || {
        let listener = on(Transport::Tcp)
            .linger(Duration::from_millis(500))
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        let (mut server, stalled) = accept_stalled(&listener).await;
        server.write_all(b"unheard").await.unwrap();
        drop(server);
        assert_eq!(listener.drain(deadline()).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        stalled.1.shutdown_background();
    });
}

#[test]
fn drain_waits_for_data_whose_connection_a_peer_handle_keeps_open() {
    on_each_runtime(async || {
        let listener = on(Transport::Tcp).bind("127.0.0.1:0").await.unwrap();
        let (mut server, stalled) = accept_stalled(&listener).await;
        let _peer = server.remote().unwrap();
        server.write_all(b"unheard").await.unwrap();
        drop(server);
        let soon = tokio::time::Instant::now() + Duration::from_millis(300);
        assert_eq!(listener.drain(soon).await.unwrap_err().kind(), ErrorKind::TimedOut);
        stalled.1.shutdown_background();
    });
}

#[test]
fn reset_that_a_peek_meets_on_a_plain_stream_is_not_a_clean_end() {
    on_each_runtime(async || {
        let listener = tolerant().bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        client.write_all(b"abc").await.unwrap();
        let (mut server, _) = listener.accept().await.unwrap();
        assert_eq!(server.peek(&mut [0; 6]).await.unwrap(), 3);
        rustix::net::connect_unspec(&client).unwrap();
        for _ in 0..20 {
            tokio::time::sleep(Duration::from_millis(1)).await;
            assert_eq!(server.peek(&mut [0; 6]).await.unwrap(), 3);
        }
        let mut received = Vec::new();
        let error = server.read_to_end(&mut received).await.unwrap_err();
        assert_eq!((error.kind(), &received[..]), (ErrorKind::ConnectionReset, &b"abc"[..]));
    });
}
