//! A peer reaches only the memory that was lent to it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use slipring::Stream;
use slipring::remote::{Grant, Pool, Region, Rights};
use slipring_tests::in_child;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Net, OURS, Peer, SHM, bytes, runtime};

suite! {
    tests: [
        region_from_a_pool_brings_no_old_bytes on OURS,
        peer_maps_only_what_is_lent_and_only_while_it_is on [SHM],
        peer_that_is_written_to_maps_none_of_the_source on [SHM],
        reads_see_every_change_to_lent_memory on OURS,
        forked_child_changes_nothing_of_its_parents on OURS,
        reads_go_on_under_a_file_size_limit on [SHM],
    ],
    roles: [borrow, lend_for_writing, lend_and_fork, lend_under_a_file_size_limit],
}

/// It ends within a page.
const LEN: usize = 100_000;
const LENT: u8 = 0x1e;
const SECRET: u8 = 0x5e;

async fn send_grant(stream: &mut Stream, grant: Grant) {
    stream.write_all(&grant.to_bytes()).await.unwrap();
}

async fn receive_grant(stream: &mut Stream) -> Option<Grant> {
    let mut grant = [0; 32];
    stream.read_exact(&mut grant).await.ok()?;
    Some(Grant::from_bytes(grant))
}

/// Starts a peer that connects to us.
async fn meet(net: Net, role: &str) -> (Peer, Stream) {
    let listener = net.builder().bind("127.0.0.1:0").await.unwrap();
    let peer = Peer::start(net, role, &[&listener.local_addr().unwrap()]);
    (peer, listener.accept().await.unwrap().0)
}

/// Reads all of a grant, often enough for it to be mapped if it can be.
async fn read_often(stream: &Stream, grant: Grant) -> Region {
    let (peer, mut region) = (stream.remote().unwrap(), Region::new(grant.len() as usize).unwrap());
    for _ in 0..6 {
        region = peer.read(grant, 0, region).await.unwrap();
    }
    region
}

/// Reads each grant that it is sent, and sends back the bytes and how many have come through mappings.
fn borrow(net: Net, arguments: &[String]) {
    runtime().block_on(async {
        let mut stream = net.builder().connect(&arguments[0]).await.unwrap();
        while let Some(grant) = receive_grant(&mut stream).await {
            let region = read_often(&stream, grant).await;
            let mapped_bytes = stream.remote().unwrap().stats().unwrap().mapped_bytes;
            stream.write_all(&region).await.unwrap();
            stream.write_u64(mapped_bytes).await.unwrap();
        }
    });
}

/// What a peer that plays [`borrow`] answers.
async fn have_read(stream: &mut Stream, grant: Grant) -> (Vec<u8>, u64) {
    send_grant(stream, grant).await;
    let mut seen = vec![0; grant.len() as usize];
    stream.read_exact(&mut seen).await.unwrap();
    (seen, stream.read_u64().await.unwrap())
}

/// Whether any of the shared memory that `peer` has mapped holds a run of `byte`.
fn maps_a_run_of(peer: &Peer, byte: u8) -> bool {
    let memory = File::open(format!("/proc/{}/mem", peer.id())).unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", peer.id())).unwrap();
    maps.lines().filter(|line| line.contains("memfd:")).any(|line| {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).unwrap());
        let mut mapped = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut mapped, start).unwrap();
        mapped.chunks(16).any(|chunk| chunk == [byte; 16])
    })
}

fn filled(pool: &Pool, byte: u8) -> Region {
    let mut region = pool.take(LEN).unwrap();
    region.fill(byte);
    region
}

async fn region_from_a_pool_brings_no_old_bytes(net: Net) {
    let (_peer, mut stream) = meet(net, "borrow").await;
    let foreign = Pool::from_owner(vec![SECRET; 4 * LEN]);
    for pool in [Pool::new(4 * LEN), Pool::mappable(4 * LEN), foreign] {
        let pool = pool.unwrap();
        drop(filled(&pool, SECRET));
        // Half of it has been used before.
        let mut region = pool.take(2 * LEN).unwrap();
        region[0] = LENT;
        let lease = stream.remote().unwrap().lend(region, Rights::READ).unwrap();
        let (seen, _) = have_read(&mut stream, lease.grant()).await;
        assert!(seen[0] == LENT && seen[1..] == [0; 2 * LEN - 1]);
    }
}

async fn peer_maps_only_what_is_lent_and_only_while_it_is(net: Net) {
    let (peer, mut stream) = meet(net, "borrow").await;
    let pool = Pool::mappable(4 * LEN).unwrap();
    let (_before, memory, _after) =
        (filled(&pool, SECRET), filled(&pool, SECRET).share(), filled(&pool, SECRET));
    let part = memory.slice(100..LEN - 100);
    part.write(0, &[LENT; LEN - 200]);
    let lease = stream.remote().unwrap().lend_shared(&part, Rights::READ).unwrap();
    let (seen, mapped_bytes) = have_read(&mut stream, lease.grant()).await;
    assert!(seen == [LENT; LEN - 200] && mapped_bytes > 0);

    // A peer that is stopped keeps its mappings.
    peer.signal(Signal::STOP);
    assert!(!maps_a_run_of(&peer, SECRET), "it sees the neighbours");
    lease.revoke().await.unwrap();
    part.write(0, &[SECRET; LEN - 200]);
    assert!(!maps_a_run_of(&peer, SECRET), "it sees what is written after the revocation");
    drop((part, memory));
    let _next = filled(&pool, SECRET);
    assert!(!maps_a_run_of(&peer, SECRET), "it sees the next region");
}

fn lend_for_writing(net: Net, arguments: &[String]) {
    runtime().block_on(async {
        let mut stream = net.builder().connect(&arguments[0]).await.unwrap();
        let region = Region::new(LEN).unwrap();
        let lease = stream.remote().unwrap().lend(region, Rights::WRITE).unwrap();
        send_grant(&mut stream, lease.grant()).await;
        stream.read_u8().await.unwrap_err();
    });
}

async fn peer_that_is_written_to_maps_none_of_the_source(net: Net) {
    let (peer, mut stream) = meet(net, "lend_for_writing").await;
    let grant = receive_grant(&mut stream).await.unwrap();
    let pool = Pool::mappable(4 * LEN).unwrap();
    let (_beside, mut source) = (filled(&pool, SECRET), filled(&pool, LENT));
    for _ in 0..6 {
        source = stream.remote().unwrap().write(grant, 0, source).await.unwrap();
    }
    source.fill(SECRET);
    peer.signal(Signal::STOP);
    assert!(!maps_a_run_of(&peer, SECRET));
}

async fn reads_see_every_change_to_lent_memory(net: Net) {
    let (_peer, mut stream) = meet(net, "borrow").await;
    // The part lies across a mebibyte's end.
    let memory = Pool::mappable(2 << 20).unwrap().take(2 << 20).unwrap().share();
    let part = memory.slice((1 << 20) - 777..).slice(..LEN);
    let lease = stream.remote().unwrap().lend_shared(&part, Rights::READ).unwrap();
    for seed in 0..3 {
        memory.write(0, &bytes(seed, 2 << 20));
        let (seen, mapped_bytes) = have_read(&mut stream, lease.grant()).await;
        assert!(seen == part.view().to_vec());
        assert_eq!(mapped_bytes > 0, net == SHM);
    }
}

/// Forks once its grant has been read. Where huge pages are reserved, its pools are long enough to take them.
fn lend_and_fork(net: Net, arguments: &[String]) {
    runtime().block_on(async {
        let mut stream = net.builder().connect(&arguments[0]).await.unwrap();
        let pools = [Pool::new(2 << 20).unwrap(), Pool::mappable(2 << 20).unwrap()];
        let mut regions = pools.each_ref().map(|pool| filled(pool, LENT));
        let shared = filled(&pools[1], LENT).share();
        let lease = stream.remote().unwrap().lend_shared(&shared, Rights::READ).unwrap();
        send_grant(&mut stream, lease.grant()).await;
        stream.read_u8().await.unwrap();
        let survived = in_child(|| {
            regions.iter_mut().for_each(|region| region.fill(SECRET));
            shared.write(0, &[SECRET; LEN]);
            shared.view().to_vec() == [SECRET; LEN]
        });
        assert!(survived, "the child could not use its copies");
        assert!(regions.iter().all(|region| **region == [LENT; LEN]), "the child wrote ours");
        stream.write_u8(0).await.unwrap();
        stream.read_u8().await.unwrap_err();
    });
}

async fn forked_child_changes_nothing_of_its_parents(net: Net) {
    let (_peer, mut stream) = meet(net, "lend_and_fork").await;
    let grant = receive_grant(&mut stream).await.unwrap();
    read_often(&stream, grant).await;
    stream.write_u8(0).await.unwrap();
    stream.read_u8().await.unwrap();
    assert!(*read_often(&stream, grant).await == [LENT; LEN]);
}

fn lend_under_a_file_size_limit(net: Net, arguments: &[String]) {
    runtime().block_on(async {
        let mut stream = net.builder().connect(&arguments[0]).await.unwrap();
        let limit = Some(512 << 10);
        setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
        let mut region = Pool::mappable(1 << 20).unwrap().take(1 << 20).unwrap();
        region.copy_from_slice(&bytes(1, 1 << 20));
        let lease = stream.remote().unwrap().lend(region, Rights::READ).unwrap();
        send_grant(&mut stream, lease.grant()).await;
        stream.read_u8().await.unwrap();
        println!("{}", stream.remote().unwrap().stats().unwrap().reason);
    });
}

async fn reads_go_on_under_a_file_size_limit(net: Net) {
    let (mut peer, mut stream) = meet(net, "lend_under_a_file_size_limit").await;
    let grant = receive_grant(&mut stream).await.unwrap();
    assert!(*read_often(&stream, grant).await == bytes(1, 1 << 20));
    stream.write_u8(0).await.unwrap();
    assert!(peer.line().await.contains("RLIMIT_FSIZE"));
}
