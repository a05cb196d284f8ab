//! One guest's part in breaking and restoring the RDMA link under a checked transfer.
//!
//! Guest 1 runs two backends behind a load balancer on `eth1`. Guest 2 has a channel to each, with RDMA
//! on `eth0`. `cargo xtask vm test` runs it; it changes network settings, and belongs in a guest.
//! A lone guest runs it to change a port's settings, and to remove a device.

mod port;
mod removal;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use slipring_channel::{Channel, Config, Context, Transport};
use slipring_tests::channels::{Balancer, echo, echo_all};
use slipring_tests::shell;
use slipring_verbs::Device;

const FRONT: &str = "198.51.100.1:7480";
const BACKENDS: [&str; 2] = ["198.51.100.1:7481", "198.51.100.1:7482"];

/// The device on `eth0`: rxe0, or siw0.
fn first_device() -> String {
    Device::names().unwrap().remove(0)
}

fn context(shared_receives: bool) -> Context {
    let config = Config::default()
        .options(|options| options.verbs(|verbs| verbs.device(first_device()).retry_timeout(15)));
    Context::with(&config.shared_receives(shared_receives)).unwrap()
}

fn serve() {
    let backend = |address| {
        Command::new(std::env::current_exe().unwrap())
            .arg(address)
            .stdin(Stdio::null())
            .spawn()
            .unwrap()
    };
    let backends = BACKENDS.map(backend);
    for address in BACKENDS {
        while std::net::TcpStream::connect(address).is_err() {
            std::thread::sleep(Duration::from_millis(100));
        }
    }
    let _balancer = Balancer::start(FRONT, BACKENDS.map(|address| address.parse().unwrap()).into());
    assert!(backends.into_iter().all(|mut backend| backend.wait().unwrap().success()));
}

/// Runs `script` in mid-transfer, and goes on until both channels have carried data on `transport`.
fn transfer(context: &mut Context, channels: [Channel; 2], script: &str, transport: Transport) {
    let (started, mut calls) = (Instant::now(), 0);
    let mut arrived = false;
    while !std::mem::replace(
        &mut arrived,
        calls > 0
            && channels.iter().all(|&c| context.status(c).unwrap().transport == Some(transport)),
    ) {
        assert!(
            started.elapsed() < Duration::from_secs(90),
            "{:#?}",
            channels.map(|channel| context.status(channel))
        );
        for channel in channels {
            let first = context.status(channel).unwrap().sent;
            echo_all(context, channel, first..first + 30, 100_000, |_| {
                calls += 1;
                if calls == 20 {
                    println!("{script}");
                    shell(script);
                }
            });
        }
    }
    let status = context.status(channels[0]).unwrap();
    println!(
        "on {transport} after {:.1?}, {} messages in all; {}",
        started.elapsed(),
        status.sent,
        status.reason
    );
}

fn main() {
    let usage = "say server, client, readdress, default-class, remove, or a backend's address";
    match &*std::env::args().nth(1).expect(usage) {
        "server" => serve(),
        "client" => break_and_restore(),
        "readdress" => port::readdress(),
        "default-class" => port::keep_default_class(),
        "remove" => removal::remove_and_add(&first_device()),
        backend => {
            let mut context = context(backend == BACKENDS[1]);
            context.listen(backend).unwrap();
            echo(context, 1);
        }
    }
}

fn break_and_restore() {
    while std::net::TcpStream::connect(FRONT).is_err() {
        std::thread::sleep(Duration::from_millis(100));
    }
    let mut context = context(false);
    let channels = [(); 2].map(|()| context.connect(FRONT).unwrap());
    for (script, transport) in [
        ("true", Transport::Verbs),
        ("tc qdisc replace dev eth0 root netem loss 100%", Transport::Tcp),
        ("tc qdisc del dev eth0 root", Transport::Verbs),
        ("ip link set eth0 down", Transport::Tcp),
        // Adding an address first moves the GID to another index.
        (
            "ip address flush dev eth0; ip link set eth0 up; ip address add fd00::2/64 dev eth0 nodad; ip address add 192.0.2.2/24 dev eth0",
            Transport::Verbs,
        ),
    ] {
        transfer(&mut context, channels, script, transport);
    }
    channels.into_iter().for_each(|channel| context.close(channel).unwrap());
    // The goodbyes must cross before this guest stops.
    while context.usage().channels > 0 {
        context.wait(Duration::from_millis(100)).unwrap();
    }
}
