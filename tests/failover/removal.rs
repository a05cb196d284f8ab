//! A lone guest removes a device under a channel and a stream, and adds it again.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use slipring::Builder;
use slipring_channel::{Config, Context, Transport};
use slipring_tests::channels::{echo_all, echo_server};
use slipring_tests::{filter_system_calls, message, shell};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const LONGEST: usize = 50_000;

/// What a thread that checks echoes shares with the test.
#[derive(Default)]
struct Traffic {
    /// How many rounds of echoes have begun and ended on verbs, and on TCP.
    on_verbs: AtomicUsize,
    on_tcp: AtomicUsize,
    must_stop: AtomicBool,
}

impl Traffic {
    fn rounds_on(&self, transport: Transport) -> &AtomicUsize {
        match transport {
            Transport::Verbs => &self.on_verbs,
            Transport::Tcp => &self.on_tcp,
            other => panic!("it runs on {other}"),
        }
    }

    fn note_round(&self, before: Option<Transport>, after: Option<Transport>) {
        if let Some(transport) = after.filter(|_| before == after) {
            self.rounds_on(transport).fetch_add(1, SeqCst);
        }
    }
}

fn on_device(config: Config, device: &str) -> Config {
    config.options(|options| options.verbs(|verbs| verbs.device(device)))
}

fn echo_messages(device: &str, traffic: &Traffic) {
    let config = on_device(Config::default(), device).shared_receives(true);
    let (address, server) = echo_server(&config, 1);
    let mut context = Context::with(&config).unwrap();
    let channel = context.connect(address).unwrap();
    while !traffic.must_stop.load(SeqCst) {
        let before = context.status(channel).unwrap();
        echo_all(&mut context, channel, before.sent..before.sent + 4, LONGEST, |_| {});
        traffic.note_round(before.transport, context.status(channel).unwrap().transport);
    }
    context.close(channel).unwrap();
    drop(context);
    server.join().unwrap();
}

#[tokio::main(flavor = "current_thread")]
async fn echo_bytes(device: &str, traffic: &Traffic) {
    let builder = Builder::new().device(device);
    let listener = builder.bind("127.0.0.1:0").await.unwrap();
    let (client, server) =
        tokio::join!(builder.connect(listener.local_addr().unwrap()), listener.accept());
    let (mut client, (mut reader, mut writer)) = (client.unwrap(), server.unwrap().0.into_split());
    let server = tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
    let mut total = 0;
    for number in (0..).take_while(|_| !traffic.must_stop.load(SeqCst)) {
        let (before, sent) = (client.transport(), message(number, LONGEST));
        let mut echoed = vec![0; sent.len()];
        client.write_all(&sent).await.unwrap();
        client.read_exact(&mut echoed).await.unwrap();
        assert!(echoed == sent, "echo {number} is wrong");
        total += sent.len() as u64;
        traffic.note_round(Some(before), Some(client.transport()));
    }
    client.shutdown().await.unwrap();
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(server.await.unwrap().unwrap(), total);
}

/// The descriptors and mappings that this process has of the first device, and its pinned memory.
fn held() -> Vec<String> {
    let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap();
    let links = fs::read_dir("/proc/self/fd").unwrap();
    let files =
        links.filter_map(|link| Some(fs::read_link(link.ok()?.path()).ok()?.display().to_string()));
    let mut held = Vec::from_iter(files.chain(read("maps").lines().map(String::from)));
    // librdmacm may keep the second device open, with one descriptor for its events.
    let others = held.iter().filter(|name| *name == "/dev/infiniband/uverbs1").count();
    let events = held.iter().filter(|name| name.contains("[infinibandevent]")).skip(others);
    let events = Vec::from_iter(events.cloned());
    held.retain(|name| name.contains("/dev/infiniband/uverbs0"));
    held.extend(events);
    let status = read("status");
    let pinned =
        status.lines().filter(|line| line.starts_with("VmPin:") && !line.ends_with(" 0 kB"));
    held.extend(pinned.map(String::from));
    held
}

#[track_caller]
fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(
            started.elapsed() < Duration::from_secs(90),
            "never {what}; it holds {:#?}",
            held()
        );
        std::thread::sleep(Duration::from_millis(50));
    }
    println!("{what} after {:.1?}", started.elapsed());
}

/// `device` is on `eth0`, and its name is its driver's and a digit.
pub(crate) fn remove_and_add(device: &str) {
    // Both ends are on this host, and would otherwise use shared memory.
    let refusal = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
    filter_system_calls(libc::SYS_memfd_create, refusal, libc::SECCOMP_RET_ALLOW);
    let users = [echo_messages, echo_bytes].map(|echo| {
        let (device, traffic) = (device.to_owned(), Arc::<Traffic>::default());
        (traffic.clone(), std::thread::spawn(move || echo(&device, &traffic)))
    });
    let await_traffic_on = |transport| {
        users.iter().for_each(|(traffic, _)| traffic.rounds_on(transport).store(0, SeqCst));
        wait_until(&format!("on {transport}"), || {
            assert!(
                !users.iter().any(|(_, thread)| thread.is_finished()),
                "the traffic has failed"
            );
            users.iter().all(|(traffic, _)| traffic.rounds_on(transport).load(SeqCst) >= 5)
        });
    };
    await_traffic_on(Transport::Verbs);
    assert!(!held().is_empty());

    // This ends only when the process has let go of the device.
    let mut removal = Command::new("rdma").args(["link", "delete", device]).spawn().unwrap();
    wait_until("removed", || removal.try_wait().unwrap().is_some());
    assert!(removal.wait().unwrap().success());
    await_traffic_on(Transport::Tcp);
    wait_until("let go", || held().is_empty());

    shell(&format!("rdma link add {device} type {} netdev eth0", device.trim_end_matches('0')));
    await_traffic_on(Transport::Verbs);
    for (traffic, thread) in users {
        traffic.must_stop.store(true, SeqCst);
        thread.join().unwrap();
    }
}
