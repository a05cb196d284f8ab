//! Echoes of 64 bytes on ruapc, between two processes on tokio's default runtime.
//!
//! `ruapc-peer tcp|rdma IN_FLIGHT SECONDS` prints the calls a second.
#![feature(return_type_notation)]

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use ruapc::{Client, Context, Router, Server, SocketPoolConfig, SocketType};
use tokio::task::JoinSet;

#[ruapc::service]
trait Echo {
    // A string is copied whole, where a `Vec<u8>` would be encoded byte by byte.
    async fn echo(&self, context: &Context, text: &String) -> ruapc::Result<String>;
}

struct Echoer;

impl Echo for Echoer {
    async fn echo(&self, _: &Context, text: &String) -> ruapc::Result<String> {
        Ok(text.clone())
    }
}

/// RDMA is set up over TCP, so it needs the pool that has both.
fn pool_for(name: &str) -> SocketPoolConfig {
    SocketPoolConfig {
        socket_type: if name == "rdma" { SocketType::UNIFIED } else { SocketType::TCP },
    }
}

/// Prints its address, and serves until its input ends.
async fn serve(pool: SocketPoolConfig) -> Result<()> {
    let mut router = Router::default();
    Echo::ruapc_export(Arc::new(Echoer), &mut router);
    let server = Server::create(router, &pool)?;
    println!("{}", server.listen("127.0.0.1:0".parse()?).await?);
    std::io::stdin().lines().for_each(drop);
    std::process::exit(0)
}

/// Makes one call after another, and returns how many.
async fn call(context: Context, socket_type: SocketType, until: Instant) -> Result<u64> {
    let client = Client {
        socket_type: Some(socket_type),
        timeout: Duration::from_secs(30),
        ..Client::default()
    };
    let (text, mut count) = ("x".repeat(64), 0);
    while Instant::now() < until {
        ensure!(client.echo(&context, &text).await? == text, "the echo is wrong");
        count += 1;
    }
    Ok(count)
}

/// Warms up for half of `time`, and then measures for all of it.
async fn measure(name: &str, in_flight: usize, time: Duration) -> Result<f64> {
    let socket_type = if name == "rdma" { SocketType::RDMA } else { SocketType::TCP };
    let mut command = Command::new(std::env::current_exe()?);
    let mut server =
        command.args([name, "serve"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let address = BufReader::new(server.stdout.take().context("no output")?).lines().next();
    let context = Context::create(&pool_for(name))?;
    let context = context.with_addr(address.context("the server did not start")??.parse()?);
    let mut rate = 0.0;
    for time in [time / 2, time] {
        let started = Instant::now();
        let callers = (0..in_flight).map(|_| call(context.clone(), socket_type, started + time));
        let count =
            JoinSet::from_iter(callers).join_all().await.into_iter().sum::<Result<u64>>()?;
        rate = count as f64 / started.elapsed().as_secs_f64();
    }
    // Waiting closes its input first.
    server.wait()?;
    Ok(rate)
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [name, "serve"] => serve(pool_for(name)).await?,
        [name @ ("tcp" | "rdma"), in_flight, seconds] => {
            let time = Duration::from_secs_f64(seconds.parse()?);
            println!("{}", measure(name, in_flight.parse()?, time).await?);
        }
        _ => bail!("expected tcp or rdma, IN_FLIGHT and SECONDS"),
    }
    Ok(())
}
