//! Streams under a policy.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use slipring::Transport;
use slipring::policy::{Batch, Verdict};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::common::{bytes, on};

on_each_transport!(
    held_sender_waits_without_its_runtime_and_then_needs_no_call,
    denied_peer_is_refused
);

async fn held_sender_waits_without_its_runtime_and_then_needs_no_call(transport: Transport) {
    let held = Arc::new(AtomicBool::new(true));
    let flag = held.clone();
    let policy = move |batch: Batch| match flag.load(Relaxed) {
        true => Verdict::NotBefore(batch.now() + Duration::from_millis(20)),
        false => Verdict::Allow,
    };
    let listener = on(transport).bind("127.0.0.1:0").await.unwrap();
    let limited = on(transport).policy(move |_| policy.clone());
    let mut client = limited.connect(listener.local_addr().unwrap()).await.unwrap();
    let (mut server, download) = (listener.accept().await.unwrap().0, bytes(1, 6 << 20));

    client.write_all(b"held").await.unwrap();
    // More than a window, so the held end's acknowledgements must flow.
    let mut received = vec![0; download.len()];
    tokio::try_join!(server.write_all(&download), client.read_exact(&mut received)).unwrap();
    assert!(received == download);
    let mut word = [0; 4];
    assert!(
        tokio::time::timeout(Duration::from_millis(100), server.read(&mut word)).await.is_err()
    );
    held.store(false, Relaxed);
    server.read_exact(&mut word).await.unwrap();
    assert_eq!(&word, b"held");
}

async fn denied_peer_is_refused(transport: Transport) {
    let listener = on(transport).bind("127.0.0.1:0").await.unwrap();
    let denying = on(transport).policy(|_| |_: Batch| Verdict::Deny);
    let error = denying.connect(listener.local_addr().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
}
