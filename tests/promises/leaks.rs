//! No byte that the user did not give for a peer reaches it.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;

use crate::harness::{Net, OURS, Peer, TCP};
use crate::proxy::Proxy;

suite! {
    tests: [
        padding_holds_nothing_of_another_connection on [TCP],
        room_that_is_filled_in_part_holds_nothing_of_another_connection on OURS,
    ],
    roles: [talk_to_two_peers],
}

pub(crate) const SECRET: u8 = 0xa5;

/// Whether `bytes` hold more of the secret in a row than a handshake's random bytes would.
pub(crate) fn shows_secret(bytes: &[u8]) -> bool {
    bytes.windows(5).any(|window| window == [SECRET; 5])
}

/// On one context, tells the first address secrets, and then gives the second as little as it can in each way.
fn talk_to_two_peers(net: Net, arguments: &[String]) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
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
