//! What a stream's write, its read and a new connection cost, in counts that do not depend on the machine's speed.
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

const ROUND_TRIPS: u64 = 50;
const BATCHES: usize = 10;
const REPEATS: usize = 50;
const STREAMS: usize = 40;
const LONG_BYTES: usize = 1 << 20;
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

async fn echo_all(listener: slipring::Listener) {
    loop {
        let mut stream = listener.accept().await.unwrap().0;
        tokio::spawn(async move {
            let (mut reader, mut writer) = stream.split();
            tokio::io::copy(&mut reader, &mut writer).await
        });
    }
}

async fn round_trips(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    for number in 0..ROUND_TRIPS {
        stream.write_u64(number).await.unwrap();
        assert_eq!(stream.read_u64().await.unwrap(), number);
    }
}

/// Does `work` once, so that caches and queues have their working size, and then `times` more. Each of those lies between two calls
/// of `getppid`, and it prints their allocations.
async fn measure_often(times: usize, mut work: impl AsyncFnMut()) {
    work().await;
    for _ in 0..times {
        let (_mark, before) = (rustix::process::getppid(), ALLOCATIONS.load(Relaxed));
        work().await;
        let (allocations, _mark) = (ALLOCATIONS.load(Relaxed) - before, rustix::process::getppid());
        println!("measured {allocations}");
    }
}

async fn measure(work: impl AsyncFnMut()) {
    measure_often(1, work).await;
}

async fn ping(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    measure_often(BATCHES, async move || round_trips(&mut stream).await).await;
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

/// What the measured part of a test did, with the periodic work of the time that it took.
struct Trace {
    allocations: f64,
    /// Each as strace shows it. The arguments of `recvfrom` are numbers.
    system_calls: Vec<String>,
    printed: String,
}

impl Trace {
    /// Runs `test` on `carrier`, in a process of its own.
    fn of(test: &str, carrier: &str) -> Self {
        Self::each_of(test, carrier).remove(0)
    }

    /// The same for a test that measures several times.
    fn each_of(test: &str, carrier: &str) -> Vec<Self> {
        let (folder, mut alone) = (tempfile::tempdir().unwrap(), Command::new("strace"));
        let file = folder.path().join("trace");
        alone
            .args(["--follow-forks", "--status=successful,failed", "--raw=recvfrom", "--output"])
            .arg(&file);
        alone.arg(std::env::current_exe().unwrap()).args([
            "--exact",
            test,
            "--include-ignored",
            "--nocapture",
        ]);
        let output = alone.env(CARRIER, carrier).output().expect("strace runs");
        let printed = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(printed.contains("measured "), "{output:?}");
        let trace = std::fs::read_to_string(file).unwrap();
        let lines = Vec::from_iter(trace.lines().map(String::from));
        let measured = lines.split(|line| line.contains("getppid(")).skip(1).step_by(2);
        let traces =
            measured.zip(printed.split("measured ").skip(1)).map(|(calls, figures)| Self {
                allocations: figures.split_whitespace().next().unwrap().parse().unwrap(),
                system_calls: calls.to_vec(),
                printed: printed.clone(),
            });
        traces.collect()
    }

    fn count(&self, name: &str) -> usize {
        self.system_calls.iter().filter(|call| call.contains(&format!(" {name}("))).count()
    }
}

#[test]
fn sleeping_hop() {
    if let Ok(carrier) = std::env::var(CARRIER) {
        return ping_pong(&carrier);
    }
    let costs = ["socket", "tcp", "shm"].map(|carrier| {
        // A cost of each hop is in every batch, but periodic work is only in some.
        let batches = Trace::each_of("sleeping_hop", carrier);
        let least = |count: fn(&Trace) -> f64| batches.iter().map(count).fold(f64::MAX, f64::min);
        [least(|batch| batch.system_calls.len() as f64), least(|batch| batch.allocations)]
            .map(|count| count / (2 * ROUND_TRIPS) as f64)
    });
    println!("{costs:?}");
    let [[socket, _], [tcp, tcp_allocations], [shm, shm_allocations]] = costs;
    // One more for each hop would add a whole.
    assert!(socket > 1.5 && tcp < 3.5 && shm < 4.5, "{costs:?}");
    assert!(tcp_allocations < 0.5 && shm_allocations < 0.5, "{costs:?}");
}

/// Asks for one long reply after another, into a buffer whose addresses it prints.
async fn fetch_long_replies(builder: Builder) {
    let listener = builder.bind("127.0.0.1:0").await.unwrap();
    let mut client = builder.connect(listener.local_addr().unwrap()).await.unwrap();
    let (mut server, mut buffer) = (listener.accept().await.unwrap().0, vec![0; LONG_BYTES]);
    println!("buffer {}", buffer.as_ptr().addr());
    tokio::spawn(async move {
        let reply = vec![1; LONG_BYTES];
        while server.read_u8().await.is_ok() {
            server.write_all(&reply).await.unwrap();
        }
    });
    measure(async move || {
        for _ in 0..REPEATS {
            client.write_u8(0).await.unwrap();
            client.read_exact(&mut buffer).await.unwrap();
        }
    })
    .await;
}

#[test]
fn bulk_on_tcp_goes_from_the_kernel_straight_into_the_readers_buffer() {
    if std::env::var(CARRIER).is_ok() {
        return run(runtime(), fetch_long_replies(Builder::new().transport(Transport::Tcp)));
    }
    let trace =
        Trace::of("bulk_on_tcp_goes_from_the_kernel_straight_into_the_readers_buffer", "tcp");
    let start: usize =
        trace.printed.split_once("buffer ").unwrap().1.lines().next().unwrap().parse().unwrap();
    let number = |text: &str| usize::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    let direct = trace.system_calls.iter().filter_map(|call| {
        let (arguments, result) = call.split_once(" recvfrom(")?.1.split_once(" = ")?;
        let address = number(arguments.split(", ").nth(1)?)?;
        (start..start + LONG_BYTES).contains(&address).then(|| number(result))?
    });
    let share = direct.sum::<usize>() as f64 / (REPEATS * LONG_BYTES) as f64;
    println!("{share}");
    assert!(share > 0.75, "{share}");
}

/// Makes connections that carry one round trip each.
async fn reconnect(builder: Builder) {
    let listener = builder.bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(echo_all(listener));
    measure(async move || {
        for _ in 0..REPEATS {
            let mut stream = builder.connect(address).await.unwrap();
            stream.write_u64(7).await.unwrap();
            assert_eq!(stream.read_u64().await.unwrap(), 7);
        }
    })
    .await;
}

#[test]
fn repeat_connection_takes_few_packets_and_no_new_shared_memory() {
    if let Ok(carrier) = std::env::var(CARRIER) {
        return run(
            runtime(),
            reconnect(Builder::new().transport(carrier.parse::<Transport>().unwrap())),
        );
    }
    for carrier in ["tcp", "shm"] {
        let trace =
            Trace::of("repeat_connection_takes_few_packets_and_no_new_shared_memory", carrier);
        let (sends, files) = (trace.count("sendto"), trace.count("memfd_create"));
        println!("{carrier}: {sends} sends, {files} files");
        assert!(
            (2 * REPEATS..11 * REPEATS).contains(&sends) && files < REPEATS / 4,
            "{carrier}: {sends} sends, {files} files"
        );
    }
}

/// Soft-RoCE maps each queue pair that it makes, and each region that is registered has guard pages.
#[test]
#[ignore = "needs Soft-RoCE"]
fn repeat_connection_on_verbs_makes_no_queue_pair_and_registers_nothing() {
    if std::env::var(CARRIER).is_ok() {
        return run(runtime(), reconnect(Builder::new().transport(Transport::Verbs)));
    }
    let trace =
        Trace::of("repeat_connection_on_verbs_makes_no_queue_pair_and_registers_nothing", "verbs");
    let with = |text| trace.system_calls.iter().filter(|call| call.contains(text)).count();
    let (mappings, guards, requests) =
        (with("MAP_SHARED"), with("PROT_NONE"), trace.count("ioctl"));
    println!("{mappings} mappings, {guards} guard pages, {requests} requests");
    assert!(
        requests > REPEATS && mappings + guards < REPEATS / 4,
        "{mappings}, {guards}, {requests}"
    );
}

/// Makes round trips on many streams at once, to a server that has a thread of its own.
fn many_streams(measure_them: impl AsyncFnOnce(&mut [slipring::Stream])) {
    let (builder, far) = (Builder::new().transport(Transport::Shm).spin(Duration::ZERO), runtime());
    let listener = far.block_on(builder.bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(|| run(far, echo_all(listener)));
    runtime().block_on(async move {
        let mut streams = Vec::new();
        for _ in 0..STREAMS {
            streams.push(builder.connect(address).await.unwrap());
        }
        measure_them(&mut streams).await;
    });
}

async fn ask_all(streams: &mut [slipring::Stream]) {
    for number in 0..REPEATS as u8 {
        let ask = |stream| async move {
            let (stream, mut reply): (&mut slipring::Stream, _) = (stream, [0; 64]);
            stream.write_all(&[number; 64]).await.unwrap();
            stream.read_exact(&mut reply).await.unwrap();
            assert_eq!(reply, [number; 64]);
        };
        futures_util::future::join_all(streams.iter_mut().map(ask)).await;
    }
}

#[test]
fn streams_to_one_peer_share_the_packets_that_wake_it() {
    if std::env::var(CARRIER).is_ok() {
        return many_streams(async |streams| measure(async || ask_all(streams).await).await);
    }
    let trace = Trace::of("streams_to_one_peer_share_the_packets_that_wake_it", "shm");
    // Each hop would take one. So would each write, if a server were always quick enough to fall asleep again.
    let (packets, hops) = (trace.count("sendmsg"), 2 * STREAMS * REPEATS);
    println!("{packets} packets for {hops} hops");
    assert!(packets > 0 && packets < hops * 3 / 4, "{packets} packets for {hops} hops");
}

#[test]
fn stream_of_short_requests_keeps_one_page_of_shared_memory() {
    if std::env::var(CARRIER).is_ok() {
        return many_streams(async |streams| {
            measure(async || ask_all(streams).await).await;
            let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
            let rings = maps.split("/memfd:slipring (deleted)").skip(1);
            let resident = |ring: &str| {
                ring.split("Rss:").nth(1)?.split_whitespace().next()?.parse::<usize>().ok()
            };
            println!("resident {}", rings.filter_map(resident).sum::<usize>() << 10);
        });
    }
    let trace = Trace::of("stream_of_short_requests_keeps_one_page_of_shared_memory", "shm");
    let bytes: usize =
        trace.printed.split_once("resident ").unwrap().1.lines().next().unwrap().parse().unwrap();
    // Both ends are in one process, and each maps its own ring and the peer's.
    assert_eq!(bytes / (4 * STREAMS) / rustix::param::page_size(), 1, "{bytes}");
}
