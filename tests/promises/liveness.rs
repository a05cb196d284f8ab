//! A connection lives while its peer's host does.

use std::io::ErrorKind;
use std::time::Duration;

use rustix::process::Signal;
use slipring::control::{self, Trouble};
use slipring_tests::channels::Balancer;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::harness::{ALL, Net, OURS, Peer, SHM, TCP, VERBS, bytes, runtime};
use crate::proxy::Proxy;

suite! {
    tests: [
        paused_peer_keeps_its_connections on ALL,
        paused_peer_is_reported_and_given_up_after_a_timeout_that_was_set on OURS,
        channel_outlives_a_socket_that_cannot_be_replaced on [SHM, VERBS],
host_that_stops_answering_is_an_error on [TCP],
    ],
    roles: [echo],
}

/// The README's server.
fn echo(net: Net, _: &[String]) {
    runtime().block_on(async {
        let listener = net.bind().await;
        println!("{}", listener.address());
        loop {
            let (mut reader, mut writer) = tokio::io::split(listener.accept().await);
            tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
        }
    });
}

pub(crate) async fn check_echo(stream: &mut (impl AsyncRead + AsyncWrite + Unpin), len: usize) {
    let (sent, mut received) = (bytes(len as u64, len), vec![0; len]);
    let (mut reader, mut writer) = tokio::io::split(stream);
    tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received)).unwrap();
    assert!(received == sent);
}

/// One connection is idle. Another has more to say than a paused peer can take.
async fn paused_peer_keeps_its_connections(net: Net) {
    let mut server = Peer::start(net, "echo", &[]);
    let address = server.line().await;
    let (mut idle, mut busy) =
        (net.connect(&address).await.unwrap(), net.connect(&address).await.unwrap());
    check_echo(&mut idle, 10).await;
    check_echo(&mut busy, 10).await;
    server.pause();
    let resume = async {
        tokio::time::sleep(Duration::from_secs(14)).await;
        server.signal(Signal::CONT);
    };
    tokio::join!(resume, check_echo(&mut busy, 2 << 20));
    check_echo(&mut idle, 10).await;
}

async fn paused_peer_is_reported_and_given_up_after_a_timeout_that_was_set(net: Net) {
    let mut server = Peer::start(net, "echo", &[]);
    let address = server.line().await;
    let mut patient = net.builder().connect(&address).await.unwrap();
    let mut impatient =
        net.builder().peer_timeout(Duration::from_secs(4)).connect(&address).await.unwrap();
    check_echo(&mut patient, 10).await;
    server.pause();
    assert_eq!(impatient.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::TimedOut);

    let report = tokio::task::spawn_blocking(control::report).await.unwrap().unwrap();
    let mut channels = report.contexts.iter().flat_map(|context| &context.channels);
    let ours = channels.find(|channel| channel.local_addr == patient.local_addr().ok()).unwrap();
    assert!(ours.peer_silent_seconds >= Some(2), "{ours:?}");
    assert!(report.findings.iter().any(|finding| finding.trouble == Trouble::SilentPeer));

    server.signal(Signal::CONT);
    check_echo(&mut patient, 10).await;
}

async fn channel_outlives_a_socket_that_cannot_be_replaced(net: Net) {
    let mut server = Peer::start(net, "echo", &[]);
    let proxy = Proxy::start(server.line().await.parse().unwrap(), Duration::ZERO);
    let timeout = Duration::from_secs(5);
    let mut stream = net.builder().peer_timeout(timeout).connect(proxy.address).await.unwrap();
    check_echo(&mut stream, 10).await;
    drop(proxy);
    tokio::time::sleep(timeout + Duration::from_secs(2)).await;
    check_echo(&mut stream, 1 << 20).await;

    server.signal(Signal::KILL);
    assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

async fn host_that_stops_answering_is_an_error(net: Net) {
    let mut server = Peer::start(net, "echo", &[]);
    let host = Balancer::start("127.0.0.1:0", vec![server.line().await.parse().unwrap()]);
    let mut stream = net.connect(&host.address.to_string()).await.unwrap();
    check_echo(&mut stream, 10).await;
    server.pause();
    host.forget(0);
    assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::TimedOut);
}
