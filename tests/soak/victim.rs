//! The process that is in trouble.

use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal, Uid};
use tokio::time::sleep;

use crate::Trouble;
use crate::resources::Resources;
use crate::traffic::Traffic;

/// Must come before any thread starts.
pub(crate) fn confine(trouble: Trouble) {
    let lower = |resource, limit: u64| {
        let limit = Some(limit.min(process::getrlimit(resource).current.unwrap_or(u64::MAX)));
        process::setrlimit(resource, Rlimit { current: limit, maximum: limit }).unwrap();
    };
    match trouble {
        Trouble::NoDescriptors => lower(Resource::Nofile, 200),
        Trouble::LowMemlock => lower(Resource::Memlock, 1 << 20),
        Trouble::Unprivileged => lower(Resource::Memlock, 8 << 20),
        Trouble::Killed | Trouble::Stopped => {}
    }
    // Root has no memlock limit.
    if matches!(trouble, Trouble::LowMemlock | Trouble::Unprivileged) && process::getuid().is_root()
    {
        rustix::thread::set_thread_uid(Uid::from_raw(65_534)).unwrap();
        process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    }
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

/// Again and again takes all descriptors, gives them back one by one, and rests.
async fn hoard_descriptors(mut random: fastrand::Rng) {
    loop {
        let mut files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
        for _ in 0..random.u8(..12) {
            sleep(Duration::from_millis(random.u64(..40))).await;
            files.pop();
        }
        drop(files);
        sleep(Duration::from_millis(random.u64(..600))).await;
    }
}

/// Prints where it listens, and works until its input closes.
pub(crate) async fn run(traffic: Traffic, trouble: Trouble, seed: u64, parent: SocketAddr) {
    let baseline = Resources::baseline(&traffic).await;
    let server = traffic.serve().await;
    println!("{}", server.address);
    let churn = traffic.churn(parent, seed);
    let input = tokio::task::spawn_blocking(|| std::io::stdin().read_to_end(&mut Vec::new()));
    tokio::select! {
        _ = input => {}
        () = hoard_descriptors(fastrand::Rng::with_seed(seed)), if trouble == Trouble::NoDescriptors => {}
    }
    churn.stop().await;
    traffic.until_one_is_whole(parent).await;
    baseline.await_return(server).await;
}
