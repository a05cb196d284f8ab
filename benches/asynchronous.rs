//! Streams and RPC through their public API, between two threads. `cargo xtask bench` compares processes.
#![allow(missing_docs)]

use std::net::SocketAddr;
use std::time::Instant;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use futures_util::future::join_all;
use slipring::rpc::{Client, Method, Router, Server};
use slipring::{Builder, Listener, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;

const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];
const ECHO: Method<[u64; 8], [u64; 8]> = Method::new("echo");

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `server` on a thread of its own, and returns its address.
fn start(server: impl AsyncFnOnce(Listener) + Send + 'static) -> SocketAddr {
    let runtime = runtime();
    let listener = runtime.block_on(Listener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || runtime.block_on(server(listener)));
    address
}

/// The server reads `size` bytes, and answers with 64.
fn streams(criterion: &mut Criterion) {
    let (mut group, runtime) = (criterion.benchmark_group("stream"), runtime());
    for (transport, size) in
        TRANSPORTS.into_iter().flat_map(|transport| [(transport, 64), (transport, 1 << 20)])
    {
        let address = start(async move |listener| {
            let (mut stream, mut bytes) = (listener.accept().await.unwrap().0, vec![0; size]);
            while stream.read_exact(&mut bytes).await.is_ok() {
                stream.write_all(&bytes[..64]).await.unwrap();
            }
        });
        let mut stream =
            runtime.block_on(Builder::new().transport(transport).connect(address)).unwrap();
        let mut bytes = vec![7; size];
        group.throughput(Throughput::Bytes(size as u64));
        group.bench_function(BenchmarkId::new(transport.to_string(), size), |bencher| {
            bencher.iter_custom(|count| {
                let started = Instant::now();
                runtime.block_on(async {
                    for _ in 0..count {
                        stream.write_all(&bytes).await.unwrap();
                        stream.read_exact(&mut bytes[..64]).await.unwrap();
                    }
                });
                started.elapsed()
            });
        });
    }
}

/// Typed calls, by the number in flight.
fn calls(criterion: &mut Criterion) {
    let (mut group, runtime) = (criterion.benchmark_group("rpc"), runtime());
    let router = Router::new().method(ECHO, |words, _| async move { Ok(words) });
    let address = start(async |listener| Server::new(router).serve(listener).await);
    for (transport, in_flight) in
        TRANSPORTS.into_iter().flat_map(|transport| [(transport, 1), (transport, 64)])
    {
        let client = Client::lazy(address, Builder::new().transport(transport));
        let call = async |client: Client, count| {
            for number in 0..count {
                assert_eq!(client.call(ECHO, &[number; 8]).await.unwrap(), [number; 8]);
            }
        };
        group.throughput(Throughput::Elements(in_flight));
        group.bench_function(BenchmarkId::new(transport.to_string(), in_flight), |bencher| {
            bencher.iter_custom(|count| {
                let started = Instant::now();
                let callers = (0..in_flight).map(|_| runtime.spawn(call(client.clone(), count)));
                runtime.block_on(join_all(callers)).into_iter().for_each(Result::unwrap);
                started.elapsed()
            });
        });
    }
}

criterion_group!(benches, streams, calls);
criterion_main!(benches);
