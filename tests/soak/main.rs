//! Checked traffic with peers in trouble, after which nothing may be left: `soak TRANSPORT SECONDS SEED`.
//!
//! In each round this process starts a victim for each [`Trouble`], and both ends open and close connections
//! to each other all the while. A wrong byte, a panic or a hang in any process fails the run.

mod resources;
mod traffic;
mod victim;

use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use resources::Resources;
use rustix::process::{Pid, Signal, kill_process};
use slipring::{Builder, Key, Transport};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use traffic::Traffic;

/// Anything that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(120);
const PEER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Trouble {
    Killed,
    Stopped,
    NoDescriptors,
    LowMemlock,
    Unprivileged,
}

const TROUBLES: [Trouble; 5] = {
    use Trouble::*;
    [Killed, Stopped, NoDescriptors, LowMemlock, Unprivileged]
};

fn builder(transport: Transport) -> Builder {
    let key = Key::new(b"lets other users share memory").unwrap();
    Builder::new().transport(transport).key(key).peer_timeout(PEER_TIMEOUT).linger(PEER_TIMEOUT)
}

/// Runs one victim to its end.
async fn afflict(traffic: Traffic, ours: SocketAddr, trouble: usize, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args([traffic.transport().to_string(), trouble.to_string(), seed.to_string()])
        .arg(ours.to_string())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let theirs = lines.next_line().await.unwrap().expect("a victim did not start").parse().unwrap();
    let pid = Pid::from_raw(child.id().unwrap().cast_signed()).unwrap();

    traffic.until_one_is_whole(theirs).await;
    let churn = traffic.churn(theirs, random.u64(..));
    sleep(Duration::from_millis(random.u64(500..1500))).await;
    match TROUBLES[trouble] {
        Trouble::Killed => {
            child.kill().await.unwrap();
            let signal = child.wait().await.unwrap().signal();
            assert_eq!(signal, Some(Signal::KILL.as_raw()), "a victim ended by itself");
            return churn.stop().await;
        }
        Trouble::Stopped => {
            kill_process(pid, Signal::STOP).unwrap();
            sleep(PEER_TIMEOUT.mul_f64(2.0 * random.f64())).await;
            kill_process(pid, Signal::CONT).unwrap();
        }
        _ => sleep(PEER_TIMEOUT).await,
    }
    churn.stop().await;
    traffic.until_one_is_whole(theirs).await;
    // That closes its input, and so has it check its own resources.
    let status = child.wait().await.unwrap();
    assert!(status.success(), "the victim for {:?} ended with {status}", TROUBLES[trouble]);
}

async fn soak(transport: Transport, seconds: u64, seed: u64) {
    let traffic = Traffic::new(transport);
    // The first child makes tokio open descriptors of its own.
    Command::new("true").status().await.unwrap();
    let baseline = Resources::baseline(&traffic).await;
    let server = traffic.serve().await;
    let (started, mut random, mut rounds) = (Instant::now(), fastrand::Rng::with_seed(seed), 0);
    while rounds == 0 || started.elapsed().as_secs() < seconds {
        let victims = (0..TROUBLES.len())
            .map(|trouble| afflict(traffic.clone(), server.address, trouble, random.u64(..)));
        timeout(3 * PATIENCE, JoinSet::from_iter(victims).join_all()).await.expect("a round hung");
        rounds += 1;
    }
    baseline.await_return(server).await;
    println!("{transport}, seed {seed}: {} victims, {traffic}", rounds * TROUBLES.len());
}

fn main() {
    // A task's panic would otherwise end only that task.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(70);
    }));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [transport, seconds, seed] => runtime().block_on(soak(
            transport.parse().unwrap(),
            seconds.parse().unwrap(),
            seed.parse().unwrap(),
        )),
        [transport, trouble, seed, parent] => {
            let trouble = TROUBLES[trouble.parse::<usize>().unwrap()];
            victim::confine(trouble);
            let traffic = Traffic::new(transport.parse().unwrap());
            let (seed, parent) = (seed.parse().unwrap(), parent.parse().unwrap());
            runtime().block_on(victim::run(traffic, trouble, seed, parent));
        }
        _ => panic!("usage: soak TRANSPORT SECONDS SEED"),
    }
}
