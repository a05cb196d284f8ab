//! What shared memory can do without Slipring, between two pinned threads.
//!
//! `peers NAME SIZE SECONDS CPU CPU` prints one number: nanoseconds for a round trip of `line` or `iceoryx2-echo`, or
//! messages a second for `bare`, `rtrb` or `iceoryx2`. Every byte is filled and summed. `unwritten` is `bare` with a sender that
//! fills nothing, as that of `ucx_perftest`.
#![allow(unsafe_code)]

#[cfg(feature = "iceoryx2")]
mod iceoryx;

use std::cell::UnsafeCell;
use std::hint::{black_box, spin_loop};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use crossbeam_utils::CachePadded;
use slipring_ring::numa::pin_to_cpu;

type Counter = CachePadded<AtomicU64>;

#[derive(Debug, Clone, Copy)]
#[repr(C, align(64))]
struct Line([u64; 8]);

fn sum(lines: &[Line]) -> u64 {
    let add =
        |sums: [u64; 8], line: &Line| std::array::from_fn(|i| sums[i].wrapping_add(line.0[i]));
    lines.iter().fold([0; 8], add).into_iter().fold(0, u64::wrapping_add)
}

/// Times two closures that run side by side.
fn race(cpus: [usize; 2], near: impl FnOnce(), far: impl FnOnce() + Send) -> Duration {
    let ready = std::sync::Barrier::new(2);
    let start = |cpu| {
        pin_to_cpu(cpu).expect("the CPU exists");
        ready.wait();
        Instant::now()
    };
    std::thread::scope(|scope| {
        let far = scope.spawn(|| {
            start(cpus[1]);
            far();
            Instant::now()
        });
        let started = start(cpus[0]);
        near();
        far.join().expect("the far thread failed") - started
    })
}

fn line(cpus: [usize; 2], trips: u64) -> Duration {
    let word = Counter::default();
    let bounce = |parity| {
        for trip in 0..trips {
            while word.load(Acquire) != 2 * trip + parity {}
            word.store(2 * trip + parity + 1, Release);
        }
    };
    race(cpus, || bounce(0), || bounce(1))
}

/// A ring with no lengths, no checks and no way to sleep.
struct Bare {
    lines: Box<[UnsafeCell<Line>]>,
    head: Counter,
    tail: Counter,
}

// SAFETY: the two counters give each slot to one thread at a time.
unsafe impl Sync for Bare {}

impl Bare {
    fn new(bytes: usize) -> Self {
        let lines = (0..bytes / 64).map(|_| UnsafeCell::new(Line([1; 8]))).collect();
        Self { lines, head: Counter::default(), tail: Counter::default() }
    }

    /// `LINES` to a message, `SLOTS` messages, and both counters published every `BATCH`.
    fn run<const LINES: usize, const SLOTS: u64, const BATCH: u64, const FILLS: bool>(
        &self,
        cpus: [usize; 2],
        messages: u64,
    ) -> Duration {
        assert!(self.lines.len() >= LINES * SLOTS as usize);
        let send = || {
            let mut head = 0;
            for first in (0..messages).step_by(BATCH as usize) {
                while first + BATCH > head + SLOTS {
                    head = self.head.load(Acquire);
                    spin_loop();
                }
                for number in (first..first + BATCH).filter(|_| FILLS) {
                    // SAFETY: the slot is in bounds, and the head says that it has been read.
                    unsafe { &mut *self.slot::<LINES, SLOTS>(number) }.fill(Line([number; 8]));
                }
                self.tail.store(first + BATCH, Release);
            }
        };
        race(cpus, send, || self.receive::<LINES, SLOTS, BATCH>(messages))
    }

    fn receive<const LINES: usize, const SLOTS: u64, const BATCH: u64>(&self, messages: u64) {
        let mut tail = 0;
        for first in (0..messages).step_by(BATCH as usize) {
            while first == tail {
                tail = self.tail.load(Acquire);
                spin_loop();
            }
            for number in first..first + BATCH {
                // SAFETY: the slot is in bounds, and the tail says that it has been written.
                black_box(sum(unsafe { &*self.slot::<LINES, SLOTS>(number) }));
            }
            self.head.store(first + BATCH, Release);
        }
    }

    fn slot<const LINES: usize, const SLOTS: u64>(&self, number: u64) -> *mut [Line; LINES] {
        let first = self.lines.as_ptr().wrapping_add((number % SLOTS) as usize * LINES);
        UnsafeCell::raw_get(first).cast()
    }
}

fn rtrb(cpus: [usize; 2], messages: u64) -> Duration {
    let (mut producer, mut consumer) = rtrb::RingBuffer::new(4096);
    let send = || {
        for number in 0..messages {
            while producer.push(Line([number; 8])).is_err() {
                spin_loop();
            }
        }
    };
    race(cpus, send, move || {
        for _ in 0..messages {
            let line = loop {
                match consumer.pop() {
                    Ok(line) => break line,
                    Err(_) => spin_loop(),
                }
            };
            black_box(sum(&[line]));
        }
    })
}

/// Warms up with growing runs, then runs for about `seconds`. Returns the count a second.
fn per_second(seconds: f64, run: impl Fn(u64) -> Duration) -> f64 {
    let rate = |count: u64| count as f64 / run(count).as_secs_f64();
    let mut count = 64;
    while run(count).as_secs_f64() < seconds / 8.0 {
        count *= 2;
    }
    rate(((rate(count) * seconds) as u64 + 1).next_multiple_of(64))
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [peer, size, seconds, near, far] = &arguments[..] else {
        bail!("usage: peers NAME SIZE SECONDS CPU CPU");
    };
    let (seconds, cpus) = (seconds.parse()?, [near.parse()?, far.parse()?]);
    let bare = |bytes, run: fn(&Bare, [usize; 2], u64) -> Duration| {
        let ring = Bare::new(bytes);
        per_second(seconds, |messages| {
            [&ring.head, &ring.tail].into_iter().for_each(|counter| counter.store(0, Release));
            run(&ring, cpus, messages)
        })
    };
    let figure = match (peer.as_str(), size.parse()?) {
        ("line", _) => 1e9 / per_second(seconds, |trips| line(cpus, trips)),
        ("rtrb", 64) => per_second(seconds, |messages| rtrb(cpus, messages)),
        ("bare", 64) => bare(256 << 10, Bare::run::<1, 4096, 64, true>),
        ("bare", 512) => bare(1 << 20, Bare::run::<8, 2048, 32, true>),
        ("bare", 4096) => bare(2 << 20, Bare::run::<64, 512, 4, true>),
        ("bare", 1_048_576) => bare(8 << 20, Bare::run::<16384, 8, 1, true>),
        ("unwritten", 1_048_576) => bare(8 << 20, Bare::run::<16384, 8, 1, false>),
        #[cfg(feature = "iceoryx2")]
        ("iceoryx2", size) => iceoryx::run(cpus, size, false, seconds)?,
        #[cfg(feature = "iceoryx2")]
        ("iceoryx2-echo", size) => 1e9 / iceoryx::run(cpus, size, true, seconds)?,
        _ => bail!("there is no peer {peer} for {size} bytes"),
    };
    println!("{figure:.1}");
    Ok(())
}
