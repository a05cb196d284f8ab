//! The ring through its public API, between two threads. `cargo xtask bench` compares processes.
#![allow(missing_docs)]

use std::hint::black_box;
use std::thread;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use slipring_ring::{Config, Link, Listener, Options, Receiver, Sender, Transport, View};

fn ring(transport: Transport, size: usize) -> (Sender, Receiver) {
    let (options, config) = (Options::default().transport(transport), Config::for_messages(size));
    let mut listener = Listener::bind_with("127.0.0.1:0", &options).unwrap();
    let address = listener.local_addr();
    thread::scope(|scope| {
        let receiver = scope.spawn(|| Receiver::new(listener.accept().unwrap(), &config).unwrap());
        let sender = Sender::new(Link::connect_with(address, &options).unwrap(), &config).unwrap();
        (sender, receiver.join().unwrap())
    })
}

fn write(sender: &mut Sender, size: usize) {
    let mut slot = sender.reserve(size).unwrap();
    slot.fill(black_box(7));
    slot.commit();
}

fn read(message: View<'_>) {
    let add =
        |sums: [u64; 8], line: [u64; 8]| std::array::from_fn(|i| sums[i].wrapping_add(line[i]));
    black_box(message.chunks().fold([0; 8], add));
}

fn rate(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("rate");
    for transport in [Transport::Shm, Transport::Tcp] {
        for size in [64, 4 << 10, 1 << 20] {
            let (mut sender, mut receiver) = ring(transport, size);
            let reader = thread::spawn(move || while receiver.recv_batch(64, read).unwrap() > 0 {});
            group.throughput(Throughput::Bytes(size as u64));
            group.bench_function(BenchmarkId::new(transport.to_string(), size), |bencher| {
                bencher.iter(|| write(&mut sender, size));
            });
            sender.close().unwrap();
            reader.join().unwrap();
        }
    }
}

fn round_trip(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("round trip");
    for transport in [Transport::Shm, Transport::Tcp] {
        let [(mut ping, mut pings), (mut pong, mut pongs)] = [(); 2].map(|()| ring(transport, 64));
        let echo = thread::spawn(move || {
            while pings.recv_batch(1, read).unwrap() > 0 {
                write(&mut pong, 64);
                pong.flush().unwrap();
            }
        });
        group.bench_function(BenchmarkId::new(transport.to_string(), 64), |bencher| {
            bencher.iter(|| {
                write(&mut ping, 64);
                ping.flush().unwrap();
                pongs.recv_batch(1, read).unwrap()
            });
        });
        ping.close().unwrap();
        echo.join().unwrap();
    }
}

criterion_group!(benches, rate, round_trip);
criterion_main!(benches);
