//! Conversations whose every byte follows from a seed, and is checked at both ends.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};
use std::{fmt, io};

use slipring::remote::{Grant, Region, Rights};
use slipring::{Builder, Stream, Transport};
use slipring_tests::message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::PATIENCE;

/// Conversations that one churn has at once.
const CALLERS: usize = 2;

#[derive(Default)]
struct Counts {
    whole: AtomicU64,
    dropped: AtomicU64,
    failed: AtomicU64,
    bytes: AtomicU64,
}

#[derive(Clone)]
pub(crate) struct Traffic {
    transport: Transport,
    builder: Builder,
    counts: Arc<Counts>,
}

pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    task: JoinHandle<()>,
}

impl Server {
    pub(crate) async fn stop(self) {
        self.task.abort();
        self.task.await.unwrap_err();
    }
}

pub(crate) struct Churn(Arc<AtomicBool>, JoinSet<()>);

impl Churn {
    /// Lets the conversations that are under way end as they will.
    pub(crate) async fn stop(self) {
        self.0.store(true, Relaxed);
        self.1.join_all().await;
    }
}

/// A conversation's messages, and whether each goes by remote memory.
fn script(seed: u64) -> impl Iterator<Item = (Vec<u8>, bool)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let longest = random.choice([100, 5000, 70_000, 400_000]).unwrap();
    (0..random.u8(2..8)).map(move |_| {
        let bytes = message(random.u64(..), longest);
        let remote = !bytes.is_empty() && random.u8(..4) == 0;
        (bytes, remote)
    })
}

async fn expect(stream: &mut Stream, bytes: &[u8]) -> io::Result<()> {
    let mut read = vec![0; bytes.len()];
    stream.read_exact(&mut read).await?;
    assert!(read == bytes, "a stream gave a wrong byte");
    Ok(())
}

async fn answer(mut stream: Stream) -> io::Result<()> {
    for (bytes, remote) in script(stream.read_u64().await?) {
        if remote {
            let region = Region::new(bytes.len())?;
            let lease = stream.remote()?.lend(region, Rights::READ | Rights::WRITE)?;
            stream.write_all(&lease.grant().to_bytes()).await?;
            expect(&mut stream, b"done").await?;
            assert!(*lease.revoke().await? == bytes, "a write left a wrong byte");
        } else {
            expect(&mut stream, &bytes).await?;
            stream.write_all(&bytes).await?;
        }
    }
    assert_eq!(stream.read(&mut [0]).await?, 0, "a stream gave a byte too many");
    stream.shutdown().await
}

impl Traffic {
    pub(crate) fn new(transport: Transport) -> Self {
        Self { transport, builder: crate::builder(transport), counts: Arc::default() }
    }

    pub(crate) fn transport(&self) -> Transport {
        self.transport
    }

    pub(crate) async fn serve(&self) -> Server {
        let listener = self.builder.bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let task = tokio::spawn(async move {
            loop {
                let Ok((stream, _)) = listener.accept().await else { continue };
                tokio::spawn(async {
                    _ = timeout(PATIENCE, answer(stream)).await.expect("a server hung")
                });
            }
        });
        Server { address, task }
    }

    async fn converse(&self, address: SocketAddr, seed: u64) -> io::Result<()> {
        let mut stream = self.builder.connect(address).await?;
        stream.write_u64(seed).await?;
        for (bytes, remote) in script(seed) {
            if remote {
                let (peer, mut grant) = (stream.remote()?, [0; 32]);
                stream.read_exact(&mut grant).await?;
                peer.write(Grant::from_bytes(grant), 0, bytes.clone()).await?;
                let read = peer.read(Grant::from_bytes(grant), 0, vec![0; bytes.len()]).await?;
                assert!(*read == bytes, "a read gave a wrong byte");
                stream.write_all(b"done").await?;
            } else {
                stream.write_all(&bytes).await?;
                expect(&mut stream, &bytes).await?;
            }
            self.counts.bytes.fetch_add(2 * bytes.len() as u64, Relaxed);
        }
        stream.shutdown().await?;
        assert_eq!(stream.read(&mut [0]).await?, 0, "a stream gave a byte too many");
        Ok(())
    }

    async fn count(&self, address: SocketAddr, seed: u64) -> io::Result<()> {
        let result = timeout(PATIENCE, self.converse(address, seed)).await.expect("a client hung");
        if result.is_ok() { &self.counts.whole } else { &self.counts.failed }.fetch_add(1, Relaxed);
        result
    }

    pub(crate) async fn until_one_is_whole(&self, address: SocketAddr) {
        let started = Instant::now();
        for seed in 0.. {
            let Err(error) = self.count(address, seed).await else { return };
            assert!(started.elapsed() < PATIENCE, "conversations go on failing: {error}");
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Has conversations until it is stopped, and drops a third of them somewhere in the middle.
    pub(crate) fn churn(&self, address: SocketAddr, seed: u64) -> Churn {
        let (stopped, mut random) = (Arc::<AtomicBool>::default(), fastrand::Rng::with_seed(seed));
        let callers = (0..CALLERS).map(|_| {
            let (traffic, stopped, mut random) = (self.clone(), stopped.clone(), random.fork());
            async move {
                let mut usual = Duration::ZERO;
                while !stopped.load(Relaxed) {
                    let (started, cut) = (Instant::now(), usual.mul_f64(random.f64()));
                    let conversation = traffic.count(address, random.u64(..));
                    if random.u8(..3) > 0 {
                        usual = conversation.await.map_or(usual, |()| started.elapsed());
                    } else if timeout(cut, conversation).await.is_err() {
                        traffic.counts.dropped.fetch_add(1, Relaxed);
                    }
                    sleep(Duration::from_millis(random.u64(..20))).await;
                }
            }
        });
        let callers = JoinSet::from_iter(callers);
        Churn(stopped, callers)
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts { whole, dropped, failed, bytes } = &*self.counts;
        let megabytes = bytes.load(Relaxed) / 1_000_000;
        write!(
            f,
            "{whole:?} conversations whole, {dropped:?} dropped, {failed:?} failed, {megabytes} MB checked"
        )
    }
}
