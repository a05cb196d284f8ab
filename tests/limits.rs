//! Bad settings and scarce resources give quick, clear errors at both ends.

use slipring_fabric::{Op, Work};
use slipring_ring::{Config, Link, Options, Sender, Transport};
use slipring_soft::sim::{Fault, Network, Profile};
use slipring_tests::{filter_system_calls, links, message, patient, try_ring};

fn simulated(network: &Network, profile: Profile) -> (Link, Link) {
    Link::simulated(network, [profile.clone(), profile], &Options::default()).unwrap()
}

fn errors(links: (Link, Link), sender: &Config, receiver: &Config) -> [String; 2] {
    let (sender, receiver) = try_ring(links, [sender, receiver]);
    [sender.unwrap_err().to_string(), receiver.unwrap_err().to_string()]
}

#[test]
fn bad_setting_is_refused_with_its_name_value_and_range() {
    let eight = || patient().slots(8);
    for (config, expected) in [
        (patient().slots(1), "slots is 1, but must be from 2 to 4194304"),
        (patient().slots(0), "slots is 0, but must be from 2 to 4194304"),
        (patient().slot_bytes(0), "slot_bytes is 0, but must be a multiple of 8"),
        (patient().slot_bytes(100), "slot_bytes is 100, but must be a multiple of 8"),
        (patient().slot_bytes(usize::MAX), "slot_bytes is 18446744073709551615, but"),
        (patient().slots(usize::MAX), "slots is 18446744073709551615, but"),
        (eight().publish_every(9), "publish_every is 9, but must be from 1 to 8"),
        (eight().publish_every(0), "publish_every is 0, but must be from 1 to 8"),
        (
            eight().publish_every(2).transmit_every(3),
            "transmit_every is 3, but must be from 1 to 2",
        ),
        (eight().transmit_every(9), "transmit_every is 9, but must be from 1 to 8"),
        (eight().release_every(9), "release_every is 9, but must be from 1 to 8"),
        (eight().max_message_bytes(513), "max_message_bytes is 513, but must be from 0 to 512"),
        (Config::for_messages(usize::MAX), "message size is 18446744073709551615, but"),
        (patient().numa_node(999), "numa_node is 999, but must be"),
    ] {
        let [ours, theirs] = errors(links(Transport::Shm), &config, &patient());
        assert!(ours.starts_with(expected), "{ours}");
        assert_eq!(theirs, format!("the peer declined: {ours}"));
    }
}

#[test]
fn receiver_refuses_a_ring_over_its_limit_before_it_allocates() {
    let network = Network::new(1);
    let [theirs, ours] =
        errors(simulated(&network, Profile::roce()), &patient(), &patient().memory_limit(4096));
    assert_eq!(
        ours,
        "slots × slot_bytes is 262144, but must be at most memory_limit, which is 4096"
    );
    assert!(theirs.ends_with(&ours));
}

#[test]
fn receiver_accepts_a_huge_ring_only_if_it_asked_for_one() {
    let huge = Config::for_messages(20 << 20);
    let [_, ours] = errors(links(Transport::Shm), &huge, &patient());
    assert!(ours.ends_with("at most memory_limit, which is 67108864"), "{ours}");
    assert!(try_ring(links(Transport::Shm), [&huge; 2]).1.is_ok());
}

#[test]
fn link_with_other_work_in_flight_is_refused() {
    let (mut near, far) = simulated(&Network::new(1), Profile::roce());
    let (queue, stray) = (near.queue(), Work::new(Op::Write(Default::default()), None).signaled(0));
    near.domain_mut().post(queue, &[stray]).unwrap();
    for error in errors((near, far), &patient(), &patient()) {
        assert!(error.ends_with("the link has other work in flight"), "{error}");
    }
}

#[test]
fn two_senders_are_told_so() {
    let (a, b) = links(Transport::Tcp);
    let other = std::thread::spawn(|| Sender::new(b, &patient()).unwrap_err());
    for error in [Sender::new(a, &patient()).unwrap_err(), other.join().unwrap()] {
        assert!(error.to_string().ends_with("both ends are senders"), "{error}");
    }
}

#[test]
fn memlock_error_gives_limit_need_and_remedy_and_leaves_nothing_locked() {
    let network = Network::new(1);
    network.limit_locked_memory(400 << 10);
    for error in errors(simulated(&network, Profile::roce()), &patient(), &patient()) {
        for part in ["lock 262144 more bytes", "limit is 409600 bytes", "ulimit -l"] {
            assert!(error.contains(part), "{error}");
        }
    }
    assert_eq!(network.locked_memory(), 0);
}

#[test]
fn thirty_default_ring_ends_fit_the_usual_memlock_limit() {
    let network = Network::new(1);
    network.limit_locked_memory(8 << 20);
    let make = |_| try_ring(simulated(&network, Profile::roce()), [&patient(); 2]);
    // Each end's control block takes a whole page, so with those of 64 KiB only 24 ends fit.
    let count = if rustix::param::page_size() <= 8 << 10 { 15 } else { 12 };
    let rings: Vec<_> = (0..count).map(make).collect();
    assert!(rings.iter().all(|(sender, receiver)| sender.is_ok() && receiver.is_ok()));
}

#[test]
fn long_message_is_split_for_the_device_or_refused_and_never_truncated() {
    let (network, config) = (Network::new(1), patient().max_message_bytes(5 << 20));
    let (sender, receiver) = try_ring(simulated(&network, Profile::roce()), [&config; 2]);
    let (mut sender, mut receiver) = (sender.unwrap(), receiver.unwrap());
    let bytes = (0..).map(|n| message(n, 5 << 20)).find(|bytes| bytes.len() == 5 << 20).unwrap();
    sender.send_batch([&bytes]).unwrap();
    assert!(receiver.recv().unwrap().unwrap().to_vec() == bytes);

    let mut small_regions = Profile::roce();
    small_regions.capabilities.max_region_bytes = 1 << 20;
    let [error, _] = errors(simulated(&network, small_regions), &config, &config);
    assert!(error.ends_with("but must be from 1 to 1048576"), "{error}");
}

#[test]
fn full_backing_store_is_an_error_and_not_a_later_signal() {
    let links = links(Transport::Shm);
    let no_space = libc::SECCOMP_RET_ERRNO | libc::ENOSPC as u32;
    filter_system_calls(libc::SYS_fallocate, no_space, libc::SECCOMP_RET_ALLOW);
    for error in errors(links, &patient(), &patient()) {
        assert!(error.starts_with("cannot reserve shared memory: No space left"), "{error}");
    }
}

#[test]
fn failed_adapter_ends_the_ring_with_an_error_and_no_partial_message() {
    use Fault::*;
    for fault in [FailMidWrite, LinkDown, QueuePairsFatal, DeviceFatal] {
        let network = Network::new(1);
        let (sender, receiver) = try_ring(simulated(&network, Profile::roce()), [&patient(); 2]);
        let (mut sender, mut receiver) = (sender.unwrap(), receiver.unwrap());
        network.inject(0, fault);
        let sent = sender.send(&[1; 5000]).and_then(|()| sender.close());
        assert!(matches!(sent, Err(slipring_ring::Error::Fabric(_))), "{fault:?}: {sent:?}");
        let received = receiver.recv().map(|message| message.map(|message| message.len()));
        assert!(matches!(received, Err(slipring_ring::Error::PeerGone)), "{fault:?}: {received:?}");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn lack_of_descriptors_is_not_taken_for_lack_of_a_device() {
    assert!(!slipring_verbs::Device::names().unwrap().is_empty());
    assert!(slipring_tests::in_child(|| {
        let limit = rustix::process::Rlimit { current: Some(64), maximum: Some(64) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
        let mut files =
            Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
        std::iter::from_fn(|| files.pop()).take(8).all(|_still_open| {
            match slipring_verbs::Device::names() {
                Ok(names) => !names.is_empty(),
                Err(error) => error.to_string().contains("Too many open files"),
            }
        })
    }));
}
