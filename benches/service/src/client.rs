//! The clients, and what they measure.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;

use crate::carrier::Carrier;
use crate::load::{Load, Request};
use crate::server;

/// The phases of a run.
const WARMING_UP: u8 = 0;
const MEASURING: u8 = 1;
const OVER: u8 = 2;

/// What all tasks of a run share.
struct Run<C> {
    carrier: C,
    address: String,
    load: Load,
    phase: AtomicU8,
}

async fn call<C: Carrier>(
    stream: &mut C::Stream,
    request: Request,
    buffer: &mut [u8],
) -> Result<()> {
    let (reply, number) =
        (&mut buffer[..request.reply_bytes as usize], request.number.to_le_bytes());
    C::send(stream, &request.to_bytes()).await?;
    stream.read_exact(reply).await?;
    ensure!(reply.starts_with(&number) && reply.ends_with(&number), "the reply is wrong");
    Ok(())
}

impl<C: Carrier> Run<C> {
    /// A connection that has carried one request.
    async fn open(self: Arc<Self>) -> Result<C::Stream> {
        let mut stream = self.carrier.connect(&self.address).await?;
        call::<C>(
            &mut stream,
            Request { number: 0, reply_bytes: 64, work_micros: 0 },
            &mut [0; 64],
        )
        .await?;
        Ok(stream)
    }

    async fn open_many(self: &Arc<Self>, count: usize) -> Result<Vec<C::Stream>> {
        JoinSet::from_iter((0..count).map(|_| self.clone().open()))
            .join_all()
            .await
            .into_iter()
            .collect()
    }

    /// Returns the times of the requests that ended while the run was measuring, in nanoseconds.
    async fn keep_busy(
        self: Arc<Self>,
        mut stream: C::Stream,
        first: u64,
    ) -> Result<Histogram<u32>> {
        let Load { replies, work_micros, pause, reconnects, .. } = self.load;
        let longest = replies.iter().copied().max().unwrap_or(0);
        let (mut times, mut buffer) = (Histogram::new(2)?, vec![0; longest as usize]);
        for number in first.. {
            let (started, reply_bytes) = (Instant::now(), replies[number as usize % replies.len()]);
            if reconnects {
                drop(stream);
                stream = self.carrier.connect(&self.address).await?;
            }
            call::<C>(&mut stream, Request { number, reply_bytes, work_micros }, &mut buffer)
                .await?;
            match self.phase.load(Relaxed) {
                WARMING_UP => {}
                MEASURING => times.record(started.elapsed().as_nanos() as u64)?,
                _ => break,
            }
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
        }
        Ok(times)
    }

    /// Computes until the run is over. Returns the CPU seconds that it used while that was measuring.
    fn crowd(&self) -> f64 {
        let [start, end] = [WARMING_UP, MEASURING].map(|phase| {
            while self.phase.load(Relaxed) == phase {}
            Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
        });
        (end - start).as_secs_f64()
    }
}

/// Warms up for half of `time`, and then measures for all of it.
pub(crate) async fn measure(
    carrier: impl Carrier,
    mut server: server::Process,
    load: Load,
    time: Duration,
) -> Result<Value> {
    let run =
        Arc::new(Run { carrier, address: server.address.clone(), load, phase: WARMING_UP.into() });
    let quiet = run.open_many(load.quiet_connections).await?.into_iter();
    let mut quiet =
        JoinSet::from_iter(quiet.map(|mut stream| async move { stream.read_u8().await }));
    let busy = run.open_many(load.busy_connections).await?.into_iter().zip(0..);
    let busy = JoinSet::from_iter(busy.map(|(stream, first)| run.clone().keep_busy(stream, first)));
    let crowd = (0..load.crowd * std::thread::available_parallelism()?.get()).map(|_| run.clone());
    let crowd = Vec::from_iter(crowd.map(|run| std::thread::spawn(move || run.crowd())));

    // This is the main thread, which runs no task.
    std::thread::sleep(time / 2);
    let (before, started) = (server.cost()?, Instant::now());
    run.phase.store(MEASURING, Relaxed);
    std::thread::sleep(time);
    run.phase.store(OVER, Relaxed);
    let (time, after) = (started.elapsed(), server.cost()?);

    let crowds_cpu: f64 = crowd.into_iter().flat_map(|thread| thread.join()).sum();
    let mut times = Histogram::<u32>::new(2)?;
    for each in busy.join_all().await {
        times.add(each?)?;
    }
    ensure!(quiet.try_join_next().is_none(), "a quiet connection ended");
    let mut report = after.report(before, times.len(), time);
    report["cpu_seconds"] = json!(report["cpu_seconds"].as_f64().map(|cpu| cpu - crowds_cpu));
    report["rtt_ns"] = json!({ "mean": times.mean(), "p99": times.value_at_quantile(0.99) });
    Ok(report)
}
