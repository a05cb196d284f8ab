//! Remote memory under tokio.

use std::time::Duration;

use futures_util::future::try_join_all;
use slipring::remote::{Grant, Peer, Pool, Refusal, Region, Request, Rights};
use slipring::rpc::{Client, Method, Router, Server};
use slipring::{Stream, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::common::{bytes, current_thread, drop_after, on, pair, until};

const READ_WRITE: Rights = Rights::READ.union(Rights::WRITE);

on_each_transport!(
    dropped_or_forgotten_transfer_never_frees_memory_in_use,
    dropped_lease_returns_to_its_pool_only_after_its_revocation,
    grants_travel_in_calls_both_ways,
    tasks_share_a_queue_and_a_counter,
    unread_stream_does_not_hold_up_memory,
    lease_comes_back_from_a_peer_that_is_stuck_or_gone,
);

async fn peers(transport: Transport) -> ([Peer; 2], [Stream; 2]) {
    let (client, server) = pair(&on(transport)).await;
    ([client.remote().unwrap(), server.remote().unwrap()], [client, server])
}

async fn dropped_or_forgotten_transfer_never_frees_memory_in_use(transport: Transport) {
    let (([borrower, owner], _streams), pool) =
        (peers(transport).await, Pool::new(512 << 10).unwrap());
    let lease = owner.lend(vec![0xee; 256 << 10].into(), Rights::READ).unwrap();
    borrower.read(lease.grant(), 0, vec![0]).await.unwrap();
    for polls in 0..6 {
        let read = borrower.read(lease.grant(), 0, pool.take(256 << 10).unwrap());
        if polls == 0 {
            drop(read)
        } else {
            drop(drop_after(polls, read).await)
        }
        let mut others = Vec::from_iter(std::iter::from_fn(|| pool.take(256 << 10)));
        others.iter_mut().for_each(|other| other.fill(7));
        until(|| borrower.stats().unwrap().quarantined_bytes == 0).await;
        assert!(others.iter().all(|other| **other == [7; 256 << 10]));
        drop(others);
        assert_eq!(pool.available(), 512 << 10);
    }
    std::mem::forget(borrower.read(lease.grant(), 0, pool.take(64).unwrap()));
    borrower.notify(lease.grant(), 0).await.unwrap_or(());
    borrower.read(lease.grant(), 0, vec![0]).await.unwrap();
    assert_eq!(pool.available(), (512 << 10) - 64);
}

async fn dropped_lease_returns_to_its_pool_only_after_its_revocation(transport: Transport) {
    let (([borrower, owner], _streams), pool) =
        (peers(transport).await, Pool::new(512 << 10).unwrap());
    for polls in 0..4 {
        let lease = owner.lend(pool.take(512 << 10).unwrap(), READ_WRITE).unwrap();
        let grant = lease.grant();
        borrower.read(grant, 0, vec![0]).await.unwrap();
        let write = borrower.write(grant, 0, vec![1; 512 << 10]);
        if polls == 0 {
            drop(lease)
        } else {
            drop(drop_after(polls, lease.revoke()).await)
        }
        until(|| pool.available() > 0).await;
        let mut again = pool.take(512 << 10).unwrap();
        again.fill(7);
        assert!(write.await.err().is_none_or(|failed| failed.refusal() == Some(Refusal::Revoked)));
        assert_eq!(
            borrower.write(grant, 0, vec![1]).await.unwrap_err().refusal(),
            Some(Refusal::Revoked)
        );
        assert!(again.iter().all(|&byte| byte == 7));
    }
}

async fn grants_travel_in_calls_both_ways(transport: Transport) {
    const REVERSE: Method<Grant, ()> = Method::new("reverse");
    const LEND: Method<(), Grant> = Method::new("lend");
    let router = Router::new()
        .method(REVERSE, |grant, call| async move {
            let caller = call.remote()?;
            let mut bytes = caller.read(grant, 0, vec![0; grant.len() as usize]).await?;
            bytes.reverse();
            caller.write(grant, 0, bytes).await?;
            Ok(())
        })
        .method(LEND, |(), call| async move {
            let mut lease = call.remote()?.lend(b"lent".to_vec().into(), Rights::READ)?;
            let grant = lease.grant();
            tokio::spawn(async move { lease.notified().await });
            Ok(grant)
        });
    let listener = on(transport).bind("127.0.0.1:0").await.unwrap();
    let client = Client::lazy(listener.local_addr().unwrap(), on(transport));
    let _server = Server::new(router).spawn(listener);
    let server = client.remote().await.unwrap();

    let calls = (1..20).map(async |seed| {
        let lease = server.lend(bytes(seed, 30_000 * seed as usize).into(), READ_WRITE)?;
        client.call(REVERSE, &lease.grant()).await.unwrap();
        assert!(lease.revoke().await?.iter().rev().eq(&bytes(seed, 30_000 * seed as usize)));
        std::io::Result::Ok(())
    });
    try_join_all(calls).await.unwrap();
    let grant = client.call(LEND, &()).await.unwrap();
    assert_eq!(*server.read(grant, 0, vec![0; 4]).await.unwrap(), *b"lent");
    server.notify(grant, 0).await.unwrap();
    while server.read(grant, 0, vec![0]).await.is_ok() {}
}

async fn tasks_share_a_queue_and_a_counter(transport: Transport) {
    let (([first, first_owner], _streams), ([second, second_owner], _more)) =
        (peers(transport).await, peers(transport).await);
    let memory = Region::new(8 + 400 * 512).unwrap().share();
    let leases = [first_owner, second_owner]
        .map(|owner| owner.lend_shared(&memory, Rights::WRITE | Rights::ATOMIC).unwrap());
    let tasks = (0..8).map(|task| {
        let (peer, grant) = ([&first, &second][task % 2].clone(), leases[task % 2].grant());
        tokio::spawn(async move {
            for _ in 0..50 {
                let slot = peer.fetch_add(grant, 0, 1).await.unwrap();
                peer.submit(Request::write(grant, 8 + slot * 512, bytes(slot, 512))).await.unwrap();
            }
        })
    });
    try_join_all(tasks).await.unwrap();
    assert_eq!(first.compare_swap(leases[0].grant(), 0, 400, 0).await.unwrap(), 400);
    for lease in leases {
        assert!(!memory.is_unique());
        lease.revoke().await.unwrap();
    }
    let region = memory.try_into_region().unwrap();
    assert!(region[8..].chunks(512).zip(0..).all(|(slot, number)| slot == bytes(number, 512)));
}

async fn unread_stream_does_not_hold_up_memory(transport: Transport) {
    let ([borrower, owner], [mut client, mut server]) = peers(transport).await;
    let mut sent = 0;
    while let Ok(written) =
        tokio::time::timeout(Duration::from_millis(100), client.write(&[1; 60_000])).await
    {
        sent += written.unwrap();
    }
    let mut lease = owner.lend(Region::new(2 << 20).unwrap(), Rights::WRITE).unwrap();
    tokio::try_join!(
        borrower.write(lease.grant(), 0, bytes(1, 2 << 20)),
        borrower.notify(lease.grant(), 9)
    )
    .unwrap();
    assert_eq!(lease.notified().await.unwrap(), 9);
    assert!(*lease.revoke().await.unwrap() == bytes(1, 2 << 20));
    server.read_exact(&mut vec![0; sent]).await.unwrap();
}

async fn lease_comes_back_from_a_peer_that_is_stuck_or_gone(transport: Transport) {
    let listener = on(transport).bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let ((go_on, stuck), (give, given)) =
        (std::sync::mpsc::channel(), tokio::sync::oneshot::channel());
    let borrower = std::thread::spawn(move || {
        current_thread().block_on(async {
            let stream = on(transport).connect(address).await.unwrap();
            let (peer, grant) = (stream.remote().unwrap(), given.await.unwrap());
            peer.write(grant, 0, vec![1]).await.unwrap();
            peer.notify(grant, 0).await.unwrap();
            stuck.recv().unwrap();
            peer.write(grant, 0, vec![2]).await.unwrap_err().refusal()
        })
    });
    let (stream, _) = listener.accept().await.unwrap();
    let owner = stream.remote().unwrap();
    let [mut first, mut second] =
        [(); 2].map(|()| owner.lend(vec![0].into(), Rights::WRITE).unwrap());
    give.send(first.grant()).unwrap();
    first.notified().await.unwrap();
    tokio::time::sleep(Duration::from_millis(200)).await;
    first.set_patience(Duration::from_millis(20));
    let region = first.revoke().await.unwrap();
    go_on.send(()).unwrap();

    assert!(second.notified().await.is_err());
    owner.closed().await;
    assert_eq!((borrower.join().unwrap(), region[0]), (Some(Refusal::Revoked), 1));
    let refused = owner.lend(second.revoke().await.unwrap(), Rights::READ).unwrap_err();
    assert_eq!(*refused.region, [0]);
}
