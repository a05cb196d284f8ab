//! Measurements of the tokio layer that `slipring perf` does not make. Each runs against other processes.
//!
//! `services grpc plain|shm|tcp IN_FLIGHT SECONDS CPU SERVER_CPU` prints JSON as `slipring perf` does.
//! `services bulk TRANSPORT WAY PAGES PAGE_BYTES IN_FLIGHT SECONDS` prints one number.
//! `services idle`, `timers`, `remote-shm ROUNDS CPU OWNER_CPU` and `remote-verbs ROUNDS` print Markdown.

mod bulk;
mod child;
mod grpc;
mod remote;
mod streams;

use anyhow::{Result, bail};
use slipring_ring::numa::pin_to_cpu;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["grpc", carrier, in_flight, seconds, cpu, server_cpu] => {
            let server = child::Child::start(&["grpc-server", carrier, server_cpu])?;
            pin_to_cpu(cpu.parse()?)?;
            grpc::measure(&server, carrier, in_flight.parse()?, seconds.parse()?).await
        }
        ["grpc-server", carrier, cpu] => {
            pin_to_cpu(cpu.parse()?)?;
            grpc::serve(carrier).await
        }
        ["remote-shm", rounds, cpu, owners_cpu] => {
            remote::on_shm(rounds.parse()?, [cpu, owners_cpu]).await
        }
        ["remote-verbs", rounds] => remote::on_adapter(rounds.parse()?).await,
        ["remote-owner", cpu] => {
            cpu.parse().map_or(Ok(()), pin_to_cpu)?;
            remote::serve().await
        }
        ["bulk", transport, way, count, page_bytes, in_flight, seconds] => {
            bulk::measure(transport.parse()?, way, [count, page_bytes, in_flight], seconds.parse()?)
                .await
        }
        ["bulk-server", count, page_bytes, slots] => {
            bulk::serve(count.parse()?, page_bytes.parse()?, slots.parse()?).await
        }
        ["idle"] => streams::idle().await,
        ["timers"] => streams::timers().await,
        ["echo-server"] => streams::serve().await,
        ["busy-client", carrier, address] => streams::keep_busy(carrier, address).await,
        _ => bail!(
            "expected bulk, grpc, idle, timers, remote-shm or remote-verbs, with its arguments"
        ),
    }
}
