//! RPC as the layer that is measured. Each request and each reply is written afresh and checked.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use slipring::rpc::{self, Client, Method, Request, Response, Router, Server};
use slipring::{Builder, Listener};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::job::{Job, Test};
use super::payload;
use super::rounds::{ACCEPT_TIMEOUT, Near, cpu_time};
use super::transport::TransportReport;

const CPU_TIME: Method<(), Duration> = Method::new("cpu time");

/// With many calls in flight, one in this many is timed, so that the clock does not set the rate.
const TIMED_ONE_IN: u64 = 17;

fn message(size: usize, number: u64) -> Vec<u8> {
    let mut bytes = vec![0; size];
    payload::fill(&mut bytes, number);
    bytes
}

#[derive(Debug, Clone)]
pub(super) struct Caller {
    client: Client,
    size: usize,
    in_flight: u64,
    /// Calls in earlier rounds.
    done: u64,
}

impl Caller {
    pub(super) async fn connect(
        job: &Job,
        address: SocketAddr,
        builder: Builder,
    ) -> Result<(Self, TransportReport)> {
        // A client's connection is not a stream that we can ask, but it goes the same way as this one.
        let transport_report = TransportReport::of_stream(&builder.connect(address).await?);
        let in_flight = if job.test == Test::Rate { job.in_flight().into() } else { 1 };
        Ok((
            Self { client: Client::lazy(address, builder), size: job.size, in_flight, done: 0 },
            transport_report,
        ))
    }

    /// Makes one call after another, and returns the times of some in nanoseconds.
    async fn call(self, numbers: impl Iterator<Item = u64>) -> Result<Vec<u64>> {
        let mut times = Vec::new();
        for number in numbers {
            let timed = self.in_flight == 1 || number % TIMED_ONE_IN == 0;
            let (started, request) =
                (timed.then(Instant::now), message(self.size, payload::fit(number, self.size)));
            let reply = self.client.call_raw("echo", request).await?;
            let intact = reply.len() == self.size
                && payload::check_copy(&reply, payload::fit(number, self.size));
            ensure!(intact, "reply {number} arrived with wrong contents");
            times.extend(started.map(|started| started.elapsed().as_nanos() as u64));
        }
        Ok(times)
    }
}

impl Near for Caller {
    async fn exchange(&mut self, messages: u64, trips: &mut Histogram<u64>) -> Result<Duration> {
        let (first, end) = (self.done, self.done + messages);
        let share = |task| (first + task..end).step_by(self.in_flight as usize);
        let mut tasks =
            JoinSet::from_iter((0..self.in_flight).map(|task| self.clone().call(share(task))));
        while let Some(times) = tasks.join_next().await {
            for time in times?? {
                trips.saturating_record(time);
            }
        }
        self.done = end;
        Ok(self.client.call(CPU_TIME, &()).await?)
    }
}

fn echo(request: &Request, size: usize) -> rpc::Result<Response> {
    let number = payload::number_of(request.body());
    if request.body().len() != size || !payload::check_copy(request.body(), number) {
        return Err(rpc::Error::new(1, "a request arrived with wrong contents"));
    }
    Ok(Response::One(message(size, number).into()))
}

/// The far end of a whole run.
pub(super) async fn answer(job: &Job, listener: Listener) -> Result<()> {
    let (size, called) = (job.size, Arc::new(Notify::new()));
    let first_call = called.clone();
    let router = Router::new()
        .raw("echo", move |request| async move { echo(&request, size) })
        .method(CPU_TIME, move |(), _| {
            called.notify_one();
            async { Ok(cpu_time()) }
        });
    let _running = Server::new(router).max_calls(job.in_flight()).spawn(listener.clone());
    tokio::time::timeout(ACCEPT_TIMEOUT, first_call.notified()).await?;
    // This frees the port, and waits for the client to leave.
    Ok(listener.drain(Instant::now() + Duration::from_secs(1 << 30)).await?)
}
