//! Remote memory, against an owner in another process. Contenders take turns, and each figure is a median.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use slipring::remote::{Grant, Peer, Pool, Posting, Region, Rights};
use slipring::rpc::{Client, Method, Router, Server};
use slipring::{Builder, Listener};

use crate::child::{Child, ready};

/// Gives that many bytes of a mappable pool or a private one, until a notice.
const LEND: Method<(usize, bool), Grant> = Method::new("lend");
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn pool(len: usize, mappable: bool) -> std::io::Result<Pool> {
    Ok(if mappable { Pool::mappable(len) } else { Pool::new(len) }?)
}

pub(crate) async fn serve() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0").await?;
    ready(listener.local_addr()?);
    let router = Router::new().method(LEND, |(len, mappable), call| async move {
        let region = pool(len, mappable)?.take(len).expect("a new pool is free");
        let mut lease = call.remote()?.lend(region, Rights::READ | Rights::WRITE)?;
        let grant = lease.grant();
        tokio::spawn(async move { lease.notified().await });
        Ok(grant)
    });
    Server::new(router).serve(listener).await;
    Ok(())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Source {
    Pool,
    /// A buffer that the library has not seen before, for each request.
    Fresh,
}

/// Tasks that each keep one request under way, at the next offset that none has taken.
#[derive(Debug, Clone, Copy)]
struct Load {
    posting: Posting,
    tasks: usize,
    size: usize,
    /// Between the starts of two requests, in sizes.
    stride: usize,
    reads: bool,
    source: Source,
    mappable: bool,
}

impl Load {
    fn writes(tasks: usize, size: usize, posting: Posting) -> Self {
        Self { posting, tasks, size, stride: 1, reads: false, source: Source::Pool, mappable: true }
    }
}

/// Requests a second, and work requests and doorbells for each.
type Figures = [f64; 3];

struct Bench {
    peer: Peer,
    /// The owner's memory and ours, private and mappable.
    memory: [(Grant, Pool); 2],
    time: Duration,
}

impl Bench {
    async fn start(owner: &Child, transport: &str, len: usize, time: Duration) -> Result<Self> {
        let client = Client::lazy(
            &owner.address,
            Builder::new().transport(transport.parse::<slipring::Transport>()?),
        );
        let side = async |mappable| {
            anyhow::Ok((client.call(LEND, &(len, mappable)).await?, pool(len, mappable)?))
        };
        Ok(Self {
            memory: [side(false).await?, side(true).await?],
            peer: client.remote().await?,
            time,
        })
    }

    /// Each request's first word is its offset. Reads check that, and afterwards so does one for the last write.
    async fn run(&self, load: Load) -> Result<Figures> {
        self.peer.set_posting(load.posting)?;
        let ((grant, pool), before) =
            (&self.memory[usize::from(load.mappable)], self.peer.stats()?);
        let (next, started, grant, time) =
            (Arc::new(AtomicU64::new(0)), Instant::now(), *grant, self.time);
        // Many tasks take long to start and to drain.
        let time = time * if load.tasks > 100 { 5 } else { 1 };
        let offset_of = move |number: u64| number * (load.stride * load.size) as u64 % grant.len();
        let tasks = (0..load.tasks).map(|_| {
            let (peer, next, pooled) = (self.peer.clone(), next.clone(), pool.take(load.size));
            tokio::spawn(async move {
                let mut buffer = pooled.context("the pool is too small")?;
                let mut spare = (load.source == Source::Fresh).then(|| Spare::new(load.size));
                while started.elapsed() < time {
                    let offset = offset_of(next.fetch_add(1, Relaxed));
                    if let Some(spare) = &mut spare {
                        buffer = spare.lend()?;
                    }
                    if load.reads {
                        buffer = peer.read(grant, offset, buffer).await?;
                        ensure!(buffer[..8] == offset.to_le_bytes(), "a read is wrong");
                    } else {
                        buffer[..8].copy_from_slice(&offset.to_le_bytes());
                        buffer = peer.write(grant, offset, buffer).await?;
                    }
                }
                Ok(())
            })
        });
        try_join_all(tasks).await?.into_iter().collect::<Result<()>>()?;
        let (seconds, count, after) =
            (started.elapsed().as_secs_f64(), next.load(Relaxed), self.peer.stats()?);
        let last = offset_of(count.saturating_sub(1));
        ensure!(
            *self.peer.read(grant, last, vec![0; 8]).await? == last.to_le_bytes(),
            "a write is missing"
        );
        ensure!(after.reason.is_empty(), "requests took a slower path: {}", after.reason);
        let each = |total: u64| total as f64 / count as f64;
        Ok([
            count as f64 / seconds,
            each(after.work_requests - before.work_requests),
            each(after.doorbells - before.doorbells),
        ])
    }

    /// Prints a table whose ratios are to the first row, or with `baseline` to that.
    async fn compare(
        &self,
        title: &str,
        rounds: usize,
        rows: &[(String, Load)],
        baseline: Option<(&str, &dyn Fn() -> f64)>,
    ) -> Result<()> {
        let mut samples = vec![Vec::new(); rows.len() + 1];
        // The first round only warms up.
        for _ in 0..=rounds {
            samples[0].extend(baseline.map(|(_, run)| [run(), 0.0, 0.0]));
            for (row, samples) in rows.iter().zip(&mut samples[1..]) {
                samples.push(self.run(row.1).await?);
            }
        }
        println!(
            "\n| {title} | Requests a second | Ratio | Work requests each | Doorbells each |\n|---|---|---|---|---|"
        );
        let labels =
            baseline.iter().map(|baseline| baseline.0).chain(rows.iter().map(|row| row.0.as_str()));
        let mut first = None;
        for (label, samples) in labels.zip(samples.iter().filter(|samples| !samples.is_empty())) {
            let [rate, requests, doorbells] = [0, 1, 2]
                .map(|field| median(samples[1..].iter().map(|sample: &Figures| sample[field])));
            println!(
                "| {label} | {rate:.0} | {:.2} | {requests:.3} | {doorbells:.3} |",
                rate / *first.get_or_insert(rate)
            );
        }
        Ok(())
    }
}

/// Heap buffers whose pages exist already, so that only copying or registering them is measured.
struct Spare(usize, std::sync::mpsc::Sender<Vec<u8>>, std::sync::mpsc::Receiver<Vec<u8>>);

struct Lent(Vec<u8>, std::sync::mpsc::Sender<Vec<u8>>);

impl Spare {
    fn new(len: usize) -> Self {
        let (sender, receiver) = std::sync::mpsc::channel();
        Self(len, sender, receiver)
    }

    fn lend(&mut self) -> Result<Region> {
        Ok(Region::from_owner(Lent(
            self.2.try_recv().unwrap_or_else(|_| vec![1; self.0]),
            self.1.clone(),
        ))?)
    }
}

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let _ = self.1.send(std::mem::take(&mut self.0));
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

pub(crate) async fn on_adapter(rounds: usize) -> Result<()> {
    let owner = Child::start(&["remote-owner", "any"])?;
    let bench = Bench::start(&owner, "verbs", 16 * MIB, Duration::from_millis(400)).await?;
    let all = Posting::default();
    let single = all.merging(false).chaining(false);
    let ways = [
        ("Single posts", single),
        ("Chaining", all.merging(false)),
        ("Merging", all.chaining(false)),
        ("Both", all),
    ];
    let rows = ways.map(|(label, posting)| (label.to_owned(), Load::writes(8, 4 * KIB, posting)));
    bench.compare("4 KiB sequential writes from 8 tasks", rounds, &rows, None).await?;
    let lone = [ways[0], ways[3]]
        .map(|(label, posting)| (label.to_owned(), Load::writes(1, 4 * KIB, posting)));
    bench.compare("A lone 4 KiB write", 4 * rounds, &lone, None).await?;

    for (title, stride) in [
        ("4 KiB sequential writes from 2,048 tasks", 1),
        ("4 KiB scattered writes from 2,048 tasks", 7),
    ] {
        let windows = [
            ("No admission window", usize::MAX),
            ("7 MiB, the default", 7 * MIB),
            ("1 MiB", MIB),
            ("64 KiB", 64 * KIB),
        ];
        let rows = windows.map(|(label, bytes)| {
            (
                label.to_owned(),
                Load { stride, ..Load::writes(2048, 4 * KIB, all.window_bytes(bytes)) },
            )
        });
        bench.compare(title, rounds, &rows, None).await?;
    }
    for size in [4, 64, 256, 1024, 4096] {
        let fresh = |from| Load {
            source: Source::Fresh,
            ..Load::writes(1, size * KIB, all.register_bytes(from))
        };
        let rows = [
            ("Copied", fresh(usize::MAX)),
            ("Registered for the request", fresh(0)),
            ("From a pool", Load::writes(1, size * KIB, all)),
        ];
        bench
            .compare(
                &format!("Writes of {size} KiB"),
                rounds,
                &rows.map(|(label, load)| (label.to_owned(), load)),
                None,
            )
            .await?;
    }
    Ok(())
}

/// Like the transfers, `memcpy` goes between one buffer and each mebibyte of a larger one in turn.
pub(crate) async fn on_shm(rounds: usize, [cpu, owners_cpu]: [&str; 2]) -> Result<()> {
    let (owner, time) = (Child::start(&["remote-owner", owners_cpu])?, Duration::from_millis(50));
    slipring_ring::numa::pin_to_cpu(cpu.parse()?)?;
    let bench = Bench::start(&owner, "shm", 4 * MIB, time).await?;
    let memcpy = || {
        let pool = Pool::new(5 * MIB).expect("no memory");
        let [source, mut target] =
            [MIB, 4 * MIB].map(|len| pool.take(len).expect("the pool is free"));
        let (started, mut count) = (Instant::now(), 0);
        while started.elapsed() < time {
            target[count % 4 * MIB..][..MIB].copy_from_slice(std::hint::black_box(&source));
            std::hint::black_box(&mut target);
            count += 1;
        }
        count as f64 / started.elapsed().as_secs_f64()
    };
    let large = |tasks, reads, mappable| Load {
        reads,
        mappable,
        ..Load::writes(tasks, MIB, Posting::default())
    };
    // The writes leave what the reads check.
    let rows = [
        ("Write, mappable pools that are being read", large(1, false, true)),
        ("Write, private pools", large(1, false, false)),
        ("Write, two at a time, private pools", large(2, false, false)),
        ("Read, mappable pools", large(1, true, true)),
        ("Read, private pools", large(1, true, false)),
    ]
    .map(|(label, load)| (label.to_owned(), load));
    bench.compare("1 MiB on shm", rounds, &rows, Some(("`memcpy`", &memcpy))).await?;
    let small = |tasks, reads| Load { reads, ..Load::writes(tasks, 4 * KIB, Posting::default()) };
    let rows =
        [("Write", small(1, false)), ("Write, 8 tasks", small(8, false)), ("Read", small(1, true))];
    bench
        .compare("4 KiB on shm", rounds, &rows.map(|(label, load)| (label.to_owned(), load)), None)
        .await
}
