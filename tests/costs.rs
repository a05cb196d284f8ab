//! What a stream's write and its read cost, in counts that do not depend on the machine's speed.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use slipring::{Builder, Transport};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: it only adds counting to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const ROUND_TRIPS: u64 = 1000;
/// Names the transport, or `socket`, in a process that runs one measurement alone.
const CARRIER: &str = "SLIPRING_TEST_CARRIER";

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

async fn echo(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    while let Ok(number) = stream.read_u64().await {
        stream.write_u64(number).await.unwrap();
    }
}

async fn round_trips(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    for number in 0..ROUND_TRIPS {
        stream.write_u64(number).await.unwrap();
        assert_eq!(stream.read_u64().await.unwrap(), number);
    }
}

/// Prints the allocations of the measured round trips, which lie between two calls of `getppid`.
async fn ping(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    // Caches and queues grow to their working size.
    round_trips(&mut stream).await;
    let (_mark, before) = (rustix::process::getppid(), ALLOCATIONS.load(Relaxed));
    round_trips(&mut stream).await;
    let (allocations, _mark) = (ALLOCATIONS.load(Relaxed) - before, rustix::process::getppid());
    println!("measured {allocations}");
}

/// Runs `task` as a service does, and not as the future of `block_on`, each waking of which costs a system call.
fn run(runtime: Runtime, task: impl Future<Output = ()> + Send + 'static) {
    runtime.block_on(runtime.spawn(task)).unwrap();
}

/// Two threads that sleep whenever they wait, so that every hop has to wake one.
fn ping_pong(carrier: &str) {
    let (near, far) = (runtime(), runtime());
    if carrier == "socket" {
        let listener = far.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(|| {
            run(far, async move { echo(listener.accept().await.unwrap().0).await })
        });
        return run(near, async move { ping(TcpStream::connect(address).await.unwrap()).await });
    }
    let builder =
        Builder::new().transport(carrier.parse::<Transport>().unwrap()).spin(Duration::ZERO);
    let listener = far.block_on(builder.bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(|| run(far, async move { echo(listener.accept().await.unwrap().0).await }));
    run(near, async move { ping(builder.connect(address).await.unwrap()).await });
}

/// The cost of one hop, with the periodic work of the time that it took.
#[derive(Debug)]
struct Cost {
    allocations: f64,
    system_calls: f64,
}

fn measure(carrier: &str) -> Cost {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let mut alone = Command::new("strace");
    alone
        .arg("--follow-forks")
        .arg("--output")
        .arg(trace.path())
        .arg(std::env::current_exe().unwrap());
    let output = alone
        .args(["--exact", "sleeping_hop", "--nocapture"])
        .env(CARRIER, carrier)
        .output()
        .expect("strace runs");
    let printed = String::from_utf8_lossy(&output.stdout);
    let (_, figures) = printed.split_once("measured ").unwrap_or_else(|| panic!("{output:?}"));
    let allocations: f64 = figures.split_whitespace().next().unwrap().parse().unwrap();
    let trace = std::fs::read_to_string(trace).unwrap();
    let is_mark = |line: &&str| line.contains("getppid(");
    let measured =
        trace.lines().skip_while(|line| !is_mark(line)).skip(1).take_while(|line| !is_mark(line));
    let system_calls = measured.filter(|line| !line.contains("resumed>")).count() as f64;
    let hops = 2.0 * ROUND_TRIPS as f64;
    Cost { allocations: allocations / hops, system_calls: system_calls / hops }
}

#[test]
fn sleeping_hop() {
    if let Ok(carrier) = std::env::var(CARRIER) {
        return ping_pong(&carrier);
    }
    let costs = ["socket", "tcp", "shm"].map(measure);
    println!("{costs:?}");
    let [socket, tcp, shm] = &costs;
    // Periodic work, such as a heartbeat, adds a fraction. One more for each hop would add a whole.
    assert!(socket.system_calls > 1.5, "{costs:?}");
    assert!(tcp.system_calls < 4.5 && shm.system_calls < 5.5, "{costs:?}");
    assert!(tcp.allocations < 0.5 && shm.allocations < 0.5, "{costs:?}");
}
