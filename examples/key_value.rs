//! A key-value store under YCSB-C for a second: only reads, of 128-byte values by 16-byte keys with Zipfian
//! popularity.
//!
//! Run it with no argument, or on two hosts as `--listen HOST:PORT` and `HOST:PORT`.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_distr::{Distribution, Zipf};
use slipring::rpc::{Client, Error, Response, Router, Server};
use slipring::{Builder, Bytes, Listener};

const RECORDS: u64 = 100_000;
/// YCSB's default.
const SKEW: f64 = 0.99;
const IN_FLIGHT: u64 = 64;
const NOT_FOUND: u32 = 1;

/// The key of the record with this rank. Popular ones are spread over the key space.
fn key(rank: u64) -> [u8; 16] {
    u128::from(rank).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835).to_le_bytes()
}

async fn serve(listener: Listener) -> Result<()> {
    let records = (1..=RECORDS).map(key).map(|key| (key.to_vec(), key.repeat(8).into()));
    let store: HashMap<Vec<u8>, Bytes> = records.collect();
    let router = Router::new().raw("get", move |request| {
        let value = store.get(&request.body()[..]).cloned();
        async { value.map(Response::One).ok_or_else(|| Error::new(NOT_FOUND, "no such key")) }
    });
    Server::new(router).serve(listener).await;
    Ok(())
}

/// Reads until the second is over, and returns how often.
async fn read(client: Client, seed: u64, started: Instant) -> Result<u64> {
    let ranks = Zipf::new(RECORDS as f64, SKEW).map_err(anyhow::Error::msg)?;
    let (mut random, mut reads) = (SmallRng::seed_from_u64(seed), 0);
    while started.elapsed().as_secs() < 1 {
        let key = key(ranks.sample(&mut random) as u64);
        let value = client.call_raw("get", key.to_vec()).await?;
        ensure!(value.chunks(16).eq([key; 8]), "a value is wrong");
        reads += 1;
    }
    Ok(reads)
}

async fn load(address: &str) -> Result<()> {
    let (client, started) = (Client::connect(address).await?, Instant::now());
    let readers = (0..IN_FLIGHT).map(|seed| tokio::spawn(read(client.clone(), seed, started)));
    let reads: u64 = try_join_all(readers).await?.into_iter().sum::<Result<_>>()?;
    println!("{reads} reads in {:.1?}, {IN_FLIGHT} at a time", started.elapsed());
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    slipring_examples::run(Builder::new(), serve, load).await
}
