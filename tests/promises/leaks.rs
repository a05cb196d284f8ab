//! No byte that the user did not give for a peer reaches it.

use std::time::Duration;

use futures_util::StreamExt;
use slipring::Transport;
use slipring_fabric::{Op, Remote};
use slipring_tests::mock::{Mock, header, words};
use tokio::io::AsyncWriteExt;

use crate::harness::{Net, OURS, Peer, SHM, TCP, VERBS, one_thread};
use crate::proxy::Proxy;

suite! {
    tests: [
        padding_holds_nothing_of_another_connection on [TCP],
        room_that_is_filled_in_part_holds_nothing_of_another_connection on OURS,
peer_that_uses_every_key_reaches_only_its_own on [VERBS],
forked_child_cannot_write_its_parents_ring on [SHM],
    ],
    roles: [talk_to_two_peers, serve_two_peers],
}

const SECRET: u8 = 0xa5;

/// Whether `bytes` hold more of the secret in a row than a handshake's random bytes would.
fn shows_secret(bytes: &[u8]) -> bool {
    bytes.windows(5).any(|window| window == [SECRET; 5])
}

/// On one context, tells the first address secrets, and then gives the second as little as it can in each way.
fn talk_to_two_peers(net: Net, arguments: &[String]) {
    one_thread().block_on(async {
        let sizes = [1, 100, 4000, 20_000, 60_000];
        let (mut first, _) =
            net.builder().connect(&arguments[0]).await.unwrap().into_messages().unwrap();
        for size in sizes.repeat(8) {
            first.send(vec![SECRET; size]).await.unwrap();
        }
        first.close().await.unwrap();
        drop(first);

        let mut second = net.builder().connect(&arguments[1]).await.unwrap();
        for _ in 0..3200 {
            second.write_all(&[0]).await.unwrap();
        }
        let (mut second, _) = second.into_messages().unwrap();
        for size in sizes.repeat(2) {
            second.send_with(size, |_| {}).await.unwrap();
            second.send_buffer(second.allocate(size).unwrap()).await.unwrap();
        }
        second.close().await.unwrap();
    });
}

async fn padding_holds_nothing_of_another_connection(net: Net) {
    let listeners = [net.bind().await, net.bind().await];
    let wire = Proxy::start(listeners[1].address(), Duration::ZERO);
    let mut talker =
        Peer::start(net, "talk_to_two_peers", &[&listeners[0].address(), &wire.address]);
    assert!(talker.wait().await.success());
    assert!(wire.carried().len() > 3200 * 16 && !shows_secret(&wire.carried()));
}

async fn room_that_is_filled_in_part_holds_nothing_of_another_connection(net: Net) {
    let (first, second) = (net.bind().await, net.builder().bind("127.0.0.1:0").await.unwrap());
    let _talker =
        Peer::start(net, "talk_to_two_peers", &[&first.address(), &second.local_addr().unwrap()]);
    let (_sender, receiver) = second.accept().await.unwrap().0.into_messages().unwrap();
    let messages: Vec<_> = receiver.map(Result::unwrap).collect().await;
    assert_eq!(messages.len(), 3200 + 20);
    assert!(!shows_secret(&messages.concat()));
}

/// On one context, gives each client of its first address a secret to fetch, and each of its second zeros.
fn serve_two_peers(net: Net, _: &[String]) {
    one_thread().block_on(async {
        let serve = async |byte| {
            let (listener, mut streams) = (net.bind().await, Vec::new());
            println!("{}", listener.address());
            loop {
                let mut stream = listener.accept().await;
                stream.write_all(&[byte; 6000]).await.unwrap();
                streams.push(stream);
            }
        };
        tokio::join!(biased; serve(SECRET), serve(0));
    });
}

/// A client, with the keys to its message and to its ring.
fn take_keys(address: &str) -> (Mock, [Remote; 2]) {
    let mut mock = Mock::connect(address.parse().unwrap(), Transport::Verbs, 0);
    // A stream asks for a ring to write to. Refused one, it has its message fetched.
    mock.expect_place(5);
    mock.packet([0; 3], &[header(6, 0, 0, 0), words(&[0, 0])].concat());
    let message = mock.expect_place(3);
    mock.packet([0; 3], &[header(5, 0, 0, 0), words(&[0, 0])].concat());
    let ring = mock.expect_place(6);
    (mock, [message, ring])
}

async fn peer_that_uses_every_key_reaches_only_its_own(net: Net) {
    let mut server = Peer::start(net, "serve_two_peers", &[]);
    let addresses = [server.line().await, server.line().await];
    let scenario = move || {
        let (mut confidant, its_keys @ [secret, ring]) = take_keys(&addresses[0]);
        // It reads its own secret, and writes that to its ring.
        assert!(shows_secret(&confidant.access(Op::Read(secret)).unwrap()));
        confidant.access(Op::Write(ring)).unwrap();

        // Each refusal costs a queue pair.
        let stranger = || Mock::connect(addresses[1].parse().unwrap(), Transport::Verbs, 0);
        let (_holder, own_keys) = take_keys(&addresses[1]);
        for Remote { address, key } in own_keys {
            for step in [4096, -4096] {
                let (mut stranger, mut at, mut pages) = (stranger(), address & !4095, 0);
                while let Some(page) = stranger.access(Op::Read(Remote { address: at, key })) {
                    assert!(!shows_secret(&page));
                    (at, pages) = (at.wrapping_add_signed(step), pages + 1);
                }
                assert!(pages > 0);
            }
        }
        // Keys are easy to guess.
        for op in its_keys.into_iter().flat_map(|at| [Op::Read(at), Op::Write(at)]) {
            assert_eq!(stranger().access(op), None, "{op:?}");
        }
        assert!(shows_secret(&confidant.access(Op::Read(ring)).unwrap()));
    };
    tokio::task::spawn_blocking(scenario).await.unwrap();
}

async fn forked_child_cannot_write_its_parents_ring(net: Net) {
    let listener = net.builder().bind("127.0.0.1:0").await.unwrap();
    let (mut sender, _) = net
        .builder()
        .connect(listener.local_addr().unwrap())
        .await
        .unwrap()
        .into_messages()
        .unwrap();
    let fill = |room: &mut [u8]| {
        room.fill(1);
        assert!(slipring_tests::in_child(|| {
            room.fill(2);
            true
        }));
    };
    sender.send_with(8, fill).await.unwrap();
    let (_sender, mut receiver) = listener.accept().await.unwrap().0.into_messages().unwrap();
    assert_eq!(receiver.next().await.unwrap().unwrap()[..], [1; 8]);
}
