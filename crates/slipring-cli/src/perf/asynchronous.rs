//! The layers that run on tokio. The job goes over a channel, and the far end then listens on a port of its
//! own for the connection that is measured.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use anyhow::{Context, Result};
use slipring::Builder;
use tokio::runtime::Runtime;

use super::job::{Job, Layer};
use super::progress::Progress;
use super::rounds::{ACCEPT_TIMEOUT, Cost, Length, Near, Round, cpu_time};
use super::transport::TransportReport;
use super::{rpc, stream};

fn runtime(job: &Job) -> Result<Runtime> {
    let mut builder = match job.workers {
        None => tokio::runtime::Builder::new_current_thread(),
        Some(_) => tokio::runtime::Builder::new_multi_thread(),
    };
    Ok(builder.worker_threads(job.workers.unwrap_or(1).max(1).into()).enable_all().build()?)
}

/// Runs `job` against the far end at `address`.
pub(super) fn measure(
    job: &Job,
    address: SocketAddr,
    builder: Builder,
    length: Length,
    progress: &Progress,
) -> Result<(TransportReport, Round)> {
    let (runtime, builder) = (runtime(job)?, builder.spin(job.wait.spin()));
    match job.layer {
        Layer::Rpc => {
            rounds(&runtime, rpc::Caller::connect(job, address, builder), length, progress)
        }
        _ if job.plain => rounds(&runtime, stream::connect_plain(job, address), length, progress),
        _ => rounds(&runtime, stream::connect(job, address, builder), length, progress),
    }
}

fn rounds(
    runtime: &Runtime,
    connect: impl Future<Output = Result<(impl Near, TransportReport)>>,
    length: Length,
    progress: &Progress,
) -> Result<(TransportReport, Round)> {
    let (near, transport_report) = runtime.block_on(connect)?;
    let mut near = Some(near);
    let round = length.measure(progress, |messages| {
        let mut taken = near.take().context("an earlier round failed")?;
        let (round, taken) = runtime
            .block_on(runtime.spawn(async move { (round(&mut taken, messages).await, taken) }))?;
        near = Some(taken);
        round
    })?;
    let _within = runtime.enter();
    drop(near);
    Ok((transport_report, round))
}

async fn round(near: &mut impl Near, messages: u64) -> Result<Round> {
    let mut trips = Round::histogram()?;
    let before = near.exchange(0, &mut trips).await? + cpu_time();
    let started = Instant::now();
    let far_cpu = near.exchange(messages, &mut trips).await?;
    let (elapsed, cpu) = (started.elapsed(), (far_cpu + cpu_time()).saturating_sub(before));
    Ok(Round { messages, elapsed, cost: Cost { cpu, requests: None }, trips })
}

/// The far end of a whole run. It gives its port to `tell`.
pub(super) fn answer(job: &Job, ip: IpAddr, tell: impl FnOnce(u16) -> Result<()>) -> Result<()> {
    runtime(job)?.block_on(async {
        if job.plain {
            let listener = tokio::net::TcpListener::bind((ip, 0)).await?;
            tell(listener.local_addr()?.port())?;
            let (socket, _) = tokio::time::timeout(ACCEPT_TIMEOUT, listener.accept()).await??;
            socket.set_nodelay(true)?;
            return tokio::spawn(stream::End::new(job, socket).answer()).await?;
        }
        let listener = Builder::new().spin(job.wait.spin()).bind((ip, 0)).await?;
        tell(listener.local_addr()?.port())?;
        if job.layer == Layer::Rpc {
            return rpc::answer(job, listener).await;
        }
        let (socket, _) = tokio::time::timeout(ACCEPT_TIMEOUT, listener.accept()).await??;
        tokio::spawn(stream::End::new(job, socket).answer()).await?
    })
}
