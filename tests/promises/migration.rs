//! Talking to peers that do not have Slipring yet.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use slipring::Key;
use slipring::policy::{Batch, Policy, Verdict};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::harness::{ALL, Net};

suite! {
    tests: [
        server_that_waits_for_a_line_is_greeted_once on [Net::Auto],
        plain_tcp_with_a_key_is_refused on [Net::Auto],
        plain_peer_that_the_policy_denies_is_refused on [Net::Auto],
errors_of_the_system_keep_their_code on ALL,
    ],
    roles: [],
}

async fn server_that_waits_for_a_line_is_greeted_once(net: Net) {
    let (listener, strangers) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicUsize::new(0)));
    let (address, counted) = (listener.local_addr().unwrap(), strangers.clone());
    // It serves one client at a time, and ignores what it does not understand.
    let server = tokio::spawn(async move {
        loop {
            let (mut client, mut line) =
                (BufReader::new(listener.accept().await.unwrap().0), Vec::new());
            while client.read_until(b'\n', &mut line).await.is_ok_and(|len| len > 0)
                && line != b"ping\n"
            {}
            if line == b"ping\n" {
                client.write_all(b"pong\n").await.unwrap();
            } else {
                counted.fetch_add(1, SeqCst);
            }
        }
    });
    // The test would stall if the fallback waited for this.
    let builder = net.builder().plain_tcp(true).connect_timeout(Duration::from_secs(3600));
    for _ in 0..5 {
        let (mut stream, mut line) = (builder.connect(address).await.unwrap(), String::new());
        stream.write_all(b"ping\n").await.unwrap();
        stream.read_line(&mut line).await.unwrap();
        assert!(line == "pong\n" && stream.is_plain() && stream.reason().contains("plain TCP"));
    }
    assert_eq!(strangers.load(SeqCst), 1);

    // Once the old server has been seen to go, a new one there is found at once.
    server.abort();
    server.await.unwrap_err();
    builder.connect(address).await.unwrap_err();
    let _upgraded = net.builder().bind(address).await.unwrap();
    assert!(!builder.connect(address).await.unwrap().is_plain());
}

async fn plain_tcp_with_a_key_is_refused(net: Net) {
    let builder = net.builder().key(Key::new(&[7; 16]).unwrap()).plain_tcp(true);
    let old_server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let connecting = builder.connect(old_server.local_addr().unwrap()).await.unwrap_err();
    for error in [builder.bind("127.0.0.1:0").await.unwrap_err(), connecting] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            error.to_string().contains("plain_tcp is on, but must be off while a key is set"),
            "{error}"
        );
    }
}

async fn plain_peer_that_the_policy_denies_is_refused(net: Net) {
    struct Nobody;
    impl Policy for Nobody {
        fn admit(&mut self, _: Batch) -> Verdict {
            Verdict::Deny
        }
    }
    let builder = net.builder().plain_tcp(true).policy(|_| Nobody);
    let old_server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let error = builder.connect(old_server.local_addr().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);

    let listener = builder.bind("127.0.0.1:0").await.unwrap();
    let mut old_client =
        tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    old_client.write_all(b"GET").await.unwrap();
    assert_eq!(old_client.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

async fn errors_of_the_system_keep_their_code(net: Net) {
    let not_listening = tokio::net::TcpSocket::new_v4().unwrap();
    not_listening.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = not_listening.local_addr().unwrap();
    let refused = net.connect(&address.to_string()).await.err().unwrap();
    assert_eq!(refused.raw_os_error(), Some(libc::ECONNREFUSED));
    let in_use = match net {
        Net::Tokio => TcpListener::bind(address).await.unwrap_err(),
        _ => net.builder().bind(address).await.unwrap_err(),
    };
    assert_eq!(in_use.raw_os_error(), Some(libc::EADDRINUSE));
}
