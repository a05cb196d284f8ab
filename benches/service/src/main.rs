//! A request and reply service as a team would write it: two processes, each on tokio's default runtime, unpinned. Only the
//! socket's type changes between carriers.
//!
//! `service CARRIER LOAD SECONDS` prints JSON as `slipring perf` does. The carriers are `tokio-tcp`, `unix`, `shmipc`, `shm`, `tcp` and `verbs`.
//! `service CARRIER echo stream|raw|typed|tonic|axum BYTES IN_FLIGHT SECONDS` does the same for echoes through a framework.

mod calls;
mod carrier;
mod client;
mod load;
mod server;
#[cfg(feature = "shmipc")]
mod shmipc;

use std::time::Duration;

use anyhow::{Result, bail};
use calls::Echoes;
use carrier::{Carrier, Slipring, TokioTcp, Unix};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use server::Process;
use slipring::{Builder, Transport};

#[tokio::main]
async fn main() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    let builder =
        |name: &str| name.parse::<Transport>().map(|transport| Builder::new().transport(transport));
    match arguments[..] {
        [carrier, "echo", kind, bytes, ref rest @ ..] => {
            let builder = (carrier != "tokio-tcp").then(|| builder(carrier)).transpose()?;
            let echoes = Echoes { builder, kind: kind.into(), bytes: bytes.parse()? };
            let [in_flight, seconds] = *rest else { return tokio::spawn(echoes.serve()).await? };
            let (server, time) =
                (Process::start(&arguments[..4])?, Duration::from_secs_f64(seconds.parse()?));
            println!("{}", tokio::spawn(echoes.measure(server, in_flight.parse()?, time)).await??);
            Ok(())
        }
        ["tokio-tcp", ..] => run(TokioTcp, &arguments).await,
        ["unix", ..] => run(Unix, &arguments).await,
        #[cfg(feature = "shmipc")]
        ["shmipc", ..] => run(shmipc::Shmipc::default(), &arguments).await,
        [transport, ..] => run(Slipring(builder(transport)?), &arguments).await,
        [] => bail!("expected CARRIER LOAD SECONDS"),
    }
}

async fn run(carrier: impl Carrier, arguments: &[&str]) -> Result<()> {
    match *arguments {
        [_, "serve"] => tokio::spawn(server::serve(carrier)).await?,
        [name, load, seconds] => {
            let (load, time) = (load.parse()?, Duration::from_secs_f64(seconds.parse()?));
            let server = Process::start(&[name, "serve"])?;
            println!("{}", client::measure(carrier, server, load, time).await?);
            Ok(())
        }
        _ => bail!("expected CARRIER LOAD SECONDS"),
    }
}
