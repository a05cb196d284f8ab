//! What streams cost when they are idle, and what busy ones do to a runtime's timers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use slipring::{Builder, Transport};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::child::{Child, ready};

const IDLE_STREAMS: usize = 1000;
const WATCH: Duration = Duration::from_secs(10);

pub(crate) async fn serve() -> Result<()> {
    let listener = Builder::new().plain_tcp(true).bind("127.0.0.1:0").await?;
    ready(listener.local_addr()?);
    loop {
        let (mut reader, mut writer) = listener.accept().await?.0.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
    }
}

async fn ping(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<()> {
    stream.write_u64(7).await?;
    ensure!(stream.read_u64().await? == 7, "the echo is wrong");
    Ok(())
}

pub(crate) async fn idle() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    println!(
        "\n| 1,000 idle streams, each with a task that waits to read | Share of a core, at the busier end |\n|---|---|"
    );
    for transport in [Transport::Shm, Transport::Tcp] {
        let (server, builder) =
            (Child::start(&["echo-server"])?, Builder::new().transport(transport));
        let mut streams =
            try_join_all((0..IDLE_STREAMS).map(|_| builder.connect(&server.address))).await?;
        try_join_all(streams.iter_mut().map(ping)).await?;
        let readers = tokio::task::JoinSet::from_iter(
            streams.into_iter().map(|mut stream| async move { stream.read_u8().await }),
        );
        tokio::time::sleep(Duration::from_secs(3)).await;
        let before = server.cpu_seconds()?;
        tokio::time::sleep(WATCH).await;
        let (after, mut readers) = (server.cpu_seconds()?, readers);
        ensure!(readers.try_join_next().is_none(), "an idle stream ended");
        let seconds = f64::max(after[0] - before[0], after[1] - before[1]);
        println!("| {transport} | {:.2}% |", 100.0 * seconds / WATCH.as_secs_f64());
    }
    Ok(())
}

/// Plays ping-pong until that fails, on tokio's TCP if `carrier` is `plain`.
async fn play(carrier: String, address: String) -> Result<()> {
    if carrier == "plain" {
        let mut socket = tokio::net::TcpStream::connect(address).await?;
        loop {
            ping(&mut socket).await?;
        }
    }
    let mut stream =
        Builder::new().transport(carrier.parse::<Transport>()?).connect(address).await?;
    loop {
        ping(&mut stream).await?;
    }
}

pub(crate) async fn keep_busy(carrier: &str, address: &str) -> Result<()> {
    ready(address);
    play(carrier.into(), address.into()).await
}

pub(crate) async fn timers() -> Result<()> {
    println!(
        "\n| A 1 ms sleep beside a ping-pong on its thread | Busy processes | Median | p99 |\n|---|---|---|---|"
    );
    for (pairs, carrier) in [1, 4].into_iter().flat_map(|pairs| [(pairs, "plain"), (pairs, "shm")])
    {
        let servers =
            (0..pairs).map(|_| Child::start(&["echo-server"])).collect::<Result<Vec<_>>>()?;
        let others = servers[1..]
            .iter()
            .map(|server| Child::start(&["busy-client", carrier, &server.address]));
        let _others = others.collect::<Result<Vec<_>>>()?;
        let (player, mut sleeps) =
            (tokio::spawn(play(carrier.into(), servers[0].address.clone())), Vec::new());
        for _ in 0..1000 {
            let started = Instant::now();
            tokio::time::sleep(Duration::from_millis(1)).await;
            sleeps.push(started.elapsed());
        }
        ensure!(!player.is_finished(), "the ping-pong stopped");
        player.abort();
        sleeps.sort();
        let name = if carrier == "plain" { "tokio TCP" } else { "Stream, shm" };
        println!("| {name} | {} | {:.1?} | {:.1?} |", 2 * pairs, sleeps[500], sleeps[990]);
    }
    Ok(())
}
