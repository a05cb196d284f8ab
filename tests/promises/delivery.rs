//! What a write has accepted reaches its reader.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{ALL, Net, Peer, bytes, runtime};

suite! {
    tests: [bytes_outlive_a_process_that_shuts_down on ALL],
    roles: [write_and_shut_down],
}

fn write_and_shut_down(net: Net, arguments: &[String]) {
    runtime().block_on(async {
        let mut stream = net.connect(&arguments[0]).await.unwrap();
        stream.write_all(&bytes(1, 1 << 20)).await.unwrap();
        stream.shutdown().await.unwrap();
    });
}

async fn bytes_outlive_a_process_that_shuts_down(net: Net) {
    let listener = net.bind().await;
    let mut writer = Peer::start(net, "write_and_shut_down", &[&listener.address()]);
    let mut received = Vec::new();
    listener.accept().await.read_to_end(&mut received).await.unwrap();
    assert!(received == bytes(1, 1 << 20));
    assert!(writer.wait().await.success());
}
