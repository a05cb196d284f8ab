//! tonic's unary calls of 64 bytes: on its own TCP, which is `plain`, or on one of our transports.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use slipring::{Builder, Connector, Listener, Transport};
use slipring_examples::grpc::{EchoClient, EchoServer, Echoer, Note};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};

use crate::child::{Child, ready};

const WARM_UP: Duration = Duration::from_millis(50);

pub(crate) async fn serve(carrier: &str) -> Result<()> {
    let server = Server::builder().add_service(EchoServer::new(Echoer));
    if carrier == "plain" {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
        ready(incoming.local_addr()?);
        return Ok(server.serve_with_incoming(incoming).await?);
    }
    let listener = Listener::bind("127.0.0.1:0").await?;
    ready(listener.local_addr()?);
    Ok(server.serve_with_incoming(listener).await?)
}

/// Makes one call after another, and returns their times in nanoseconds.
async fn call(mut client: EchoClient<Channel>, until: Instant) -> Result<Vec<u64>> {
    let (mut times, mut last) = (Vec::new(), Instant::now());
    while last < until {
        let byte = times.len() as u8;
        let reply = client.once(Note { text: vec![byte; 64] }).await?;
        ensure!(reply.get_ref().text == [byte; 64], "a reply is wrong");
        let started = std::mem::replace(&mut last, Instant::now());
        times.push((last - started).as_nanos() as u64);
    }
    Ok(times)
}

pub(crate) async fn measure(
    server: &Child,
    carrier: &str,
    in_flight: usize,
    seconds: f64,
) -> Result<()> {
    let endpoint = Endpoint::from_shared(format!("http://{}", server.address))?;
    let client = EchoClient::new(if carrier == "plain" {
        endpoint.connect().await?
    } else {
        let builder = Builder::new().transport(carrier.parse::<Transport>()?);
        endpoint.connect_with_connector(Connector::from(builder)).await?
    });
    let round = async |time| {
        let until = Instant::now() + time;
        let callers = (0..in_flight).map(|_| tokio::spawn(call(client.clone(), until)));
        try_join_all(callers).await?.into_iter().collect::<Result<Vec<_>>>()
    };
    round(WARM_UP).await?;
    let (before, started) = (server.cpu_seconds()?, Instant::now());
    let times = round(Duration::from_secs_f64(seconds)).await?;
    let (seconds, after) = (started.elapsed().as_secs_f64(), server.cpu_seconds()?);

    let mut trips = Histogram::<u64>::new(3)?;
    times.into_iter().flatten().try_for_each(|time| trips.record(time))?;
    let report = serde_json::json!({
        "messages": trips.len(),
        "msgs_per_sec": trips.len() as f64 / seconds,
        "cpu_seconds": after[0] + after[1] - before[0] - before[1],
        "rtt_ns": { "mean": trips.mean(), "p99": trips.value_at_quantile(0.99) },
    });
    println!("{report}");
    Ok(())
}
