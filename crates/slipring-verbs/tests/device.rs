//! What the safe bindings offer beyond the provider contract, on a real device.

mod common;

use std::os::fd::AsFd;

use common::{advance, connect, connect_through_cm, eventually, listen, port};
use rustix::event::{PollFd, PollFlags, Timespec};
use slipring_fabric::conformance::pattern;
use slipring_verbs::cm::{Connecting, Progress};
use slipring_verbs::*;

const DEPTHS: Depths = Depths { send: 8, receive: 8 };

struct Host {
    port: Port,
    domain: ProtectionDomain,
    completions: CompletionQueue,
}

impl Host {
    fn with(settings: impl FnOnce(Settings) -> Settings) -> Self {
        let port = Port::open(&settings(Settings::from_env().unwrap()), None).unwrap();
        let domain = ProtectionDomain::new(port.device()).unwrap();
        Self { completions: CompletionQueue::new(port.device(), 256).unwrap(), port, domain }
    }

    fn new() -> Self {
        Self::with(|settings| settings)
    }

    fn queue(&mut self) -> UnconnectedQueuePair {
        UnconnectedQueuePair::new(&self.domain, &self.port, &mut self.completions, DEPTHS).unwrap()
    }

    fn pair(&mut self) -> [QueuePair; 2] {
        connect([self.queue(), self.queue()])
    }

    fn region(&self, bytes: &[u8], access: Access) -> MemoryRegion {
        let region = self.domain.register(Memory::new(bytes.len()).unwrap(), access).unwrap();
        region.memory().write(0, bytes);
        region
    }

    fn next(&mut self) -> Completion {
        eventually(|| self.completions.poll().unwrap())
    }

    fn run(&mut self, queue: &mut QueuePair, request: Request<'_>) -> Result<Outcome, Failure> {
        queue.post([request.signaled(0)]).unwrap();
        self.next().outcome
    }
}

fn probe() -> Request<'static> {
    Request::new(Op::Write(Remote::default()), None)
}

fn wait_until_readable(fd: impl AsFd) {
    let timeout = Timespec { tv_sec: 30, tv_nsec: 0 };
    assert_eq!(rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)), Ok(1));
}

#[test]
#[ignore = "needs an RDMA device"]
fn misspelt_device_is_refused_with_those_that_exist() {
    let error = Port::open(&Settings::default().device("mxl5_0"), None).unwrap_err().to_string();
    assert!(error.contains("\"mxl5_0\"") && error.contains(port().device().name()), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn gid_is_chosen_with_a_reason_and_can_be_overridden() {
    let port = port();
    let table = port.device().gid_table(port.number()).unwrap();
    assert!(table.contains(&port.gid().entry));
    assert!(port.to_string().contains(port.gid().reason));

    let settings = Settings::default().device(port.device().name());
    let first = Port::open(&settings.clone().gid_index(table[0].index), None).unwrap();
    assert_eq!(first.gid().entry, table[0]);
    let error = Port::open(&settings.gid_index(255), None).unwrap_err().to_string();
    assert!(error.contains("gid_index is 255, but must be one of"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn port_with_the_address_that_reaches_the_peer_is_preferred() {
    let last = Device::names().unwrap().pop().unwrap();
    let wanted = Port::open(&Settings::default().device(&last), None).unwrap();
    let chosen = Port::open(&Settings::default(), Some(wanted.gid().entry.gid.ip())).unwrap();
    assert_eq!(chosen.device().name(), last);
}

#[test]
#[ignore = "needs an RDMA device"]
fn survey_gives_each_port_a_subnet_and_keeps_a_misspelt_name() {
    let (port, ports) = (port(), Port::survey(&Settings::default()).unwrap());
    let name = format!("{}:{}", port.device().name(), port.number());
    let subnet = ports.iter().find(|summary| summary.name == name).unwrap().subnets[0];
    assert!(subnet.ip == port.gid().entry.gid.ip() && subnet.prefix <= 127, "{subnet:?}");
    let named = Port::survey(&Settings::default().device(format!("mxl5_0,{name}"))).unwrap();
    let usable = named.iter().map(|summary| (&*summary.name, !summary.subnets.is_empty()));
    assert_eq!(Vec::from_iter(usable), [("mxl5_0:1", false), (&*name, true)]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn queue_pairs_on_one_adapter_differ_in_flow_label() {
    let mut hosts = [(); 2].map(|()| Host::with(|settings| settings));
    let queues = (0..8).flat_map(|_| connect(hosts.each_mut().map(Host::queue)));
    let labels: std::collections::BTreeSet<_> =
        queues.map(|queue| queue.status().unwrap().flow_label).collect();
    assert!(
        labels.len() == 16 && labels.iter().all(|label| (1..1 << 14).contains(label)),
        "{labels:?}"
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn unequal_mtus_settle_on_the_smaller_and_carry_every_size_both_ways() {
    let mut hosts = [4096, 1024].map(|mtu| Host::with(|settings| settings.max_mtu_bytes(mtu)));
    let mut queues = connect(hosts.each_mut().map(Host::queue));
    for (near, far) in [(0, 1), (1, 0)] {
        assert_eq!(queues[near].status().unwrap().mtu_bytes, 1024);
        for len in [1, 1024, 1025, 1 << 20] {
            let source = hosts[near].region(&pattern(len), Access::empty());
            let target = hosts[far].region(&vec![0; len], Access::REMOTE_WRITE);
            let write = Request::new(Op::Write(target.remote()), source.slice(0, len));
            hosts[near].run(&mut queues[near], write).unwrap();
            assert!(target.memory().view(0, len).to_vec() == pattern(len));
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn traffic_class_reaches_the_device_however_it_connects() {
    let mut host = Host::with(|settings| settings.traffic_class(104));
    for connect in [connect, connect_through_cm] {
        let [mut near, _far] = connect([host.queue(), host.queue()]);
        assert_eq!(near.status().unwrap().traffic_class, 104);
        host.run(&mut near, probe()).unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn inline_source_is_copied_when_it_is_posted() {
    let mut host = Host::new();
    let [mut near, _far] = host.pair();
    let len = near.inline_bytes();
    let source = host.region(&pattern(len), Access::empty());
    let target = host.region(&vec![0; len], Access::REMOTE_WRITE);
    near.post([Request::new(Op::Write(target.remote()), source.slice(0, len))]).unwrap();
    source.memory().write(0, &vec![0; len]);
    host.run(&mut near, probe()).unwrap();
    assert_eq!(target.memory().view(0, len).to_vec(), pattern(len));
}

#[test]
#[ignore = "needs an RDMA device"]
fn chain_stops_where_the_queue_is_full_or_could_clog() {
    let mut host = Host::new();
    let [mut near, _far] = host.pair();
    let clogging = near.post([probe(); 8]).unwrap_err();
    assert!(matches!(clogging, Refused { accepted: 7, error: Error::Invalid(_) }), "{clogging:?}");
    let full = near.post([probe().signaled(1), probe().signaled(2)]).unwrap_err();
    assert!(matches!(full, Refused { accepted: 1, error: Error::Full }), "{full:?}");
    assert_eq!(host.next().token, 1);
    near.post([probe().signaled(3); 8]).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn queue_holds_a_region_until_its_work_completes() {
    let mut host = Host::new();
    let [mut near, mut far] = host.pair();
    let inbox = host.region(&[0; 4096], Access::LOCAL_WRITE);
    far.post_receive(inbox.slice(0, 4096), 1).unwrap();
    assert!(matches!(inbox.clone().deregister(), Err(Error::RegionBusy)));
    let source = host.region(&pattern(4096), Access::empty());
    near.post([Request::new(Op::Send, source.slice(0, 4096))]).unwrap();
    drop(source);
    assert_eq!(host.next().outcome, Ok(Outcome::Received { len: 4096, immediate: None }));
    far.release_finished();
    assert_eq!(inbox.deregister().unwrap().view(0, 4096).to_vec(), pattern(4096));
}

#[test]
#[ignore = "needs an RDMA device"]
fn objects_of_different_domains_do_not_mix() {
    let (mut host, mut other) = (Host::new(), Host::new());
    let foreign = other.region(&[0; 8], Access::LOCAL_WRITE);
    assert!(matches!(host.queue().post_receive(foreign.slice(0, 8), 0), Err(Error::Invalid(_))));
    let mixed = UnconnectedQueuePair::new(&host.domain, &host.port, &mut other.completions, DEPTHS);
    assert!(matches!(mixed, Err(Error::Invalid(_))));
}

#[test]
#[ignore = "needs an RDMA device"]
fn window_opens_part_of_a_region_until_it_is_invalidated() {
    let mut host = Host::new();
    let [mut guest, mut owner] = host.pair();
    let source = host.region(&[7; 8], Access::empty());
    let pool = host.region(&[0; 64], Access::LOCAL_WRITE | Access::BIND);
    let mut window = MemoryWindow::new(&mut owner).unwrap();
    let mut keys = Vec::new();
    for offset in [8, 16] {
        let at = window.bind(&mut owner, pool.slice(offset, 8), Access::REMOTE_WRITE, 1).unwrap();
        host.next().outcome.unwrap();
        host.run(&mut guest, Request::new(Op::Write(at), source.slice(0, 8))).unwrap();
        window.invalidate(&mut owner, 2).unwrap();
        host.next().outcome.unwrap();
        keys.push(at);
    }
    assert_ne!(keys[0].key, keys[1].key);
    source.memory().write(0, &[9; 8]);
    let late = Request::new(Op::Write(keys[1]), source.slice(0, 8));
    assert_eq!(host.run(&mut guest, late), Err(Failure::RemoteAccess));
    assert_eq!(pool.memory().view(0, 32).to_vec(), [[0; 8], [7; 8], [7; 8], [0; 8]].concat());
}

#[test]
#[ignore = "needs an RDMA device"]
fn bound_window_keeps_to_its_queue_pair_and_ends_with_it() {
    let mut host = Host::new();
    let [mut other, mut owner] = host.pair();
    let pool = host.region(&[0; 8], Access::BIND);
    let mut window = MemoryWindow::new(&mut owner).unwrap();
    window.bind(&mut owner, pool.slice(0, 8), Access::REMOTE_READ, 1).unwrap();
    host.next().outcome.unwrap();
    assert!(matches!(window.invalidate(&mut other, 2), Err(Error::Invalid(_))));
    drop(owner);
    pool.deregister().unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn peer_that_leaves_an_rdma_cm_connection_flushes_our_receives() {
    let mut host = Host::new();
    let [near, mut far] = connect_through_cm([host.queue(), host.queue()]);
    far.post_receive(host.region(&[0; 8], Access::LOCAL_WRITE).slice(0, 8), 1).unwrap();
    drop(near);
    wait_until_readable(far.connection_fd().unwrap());
    assert!(far.notice_disconnect().unwrap());
    assert_eq!(host.next().outcome, Err(Failure::Flushed));
}

#[test]
#[ignore = "needs an RDMA device"]
fn shared_receives_serve_two_queue_pairs_and_raise_their_events() {
    let mut host = Host::new();
    let mut shared = SharedReceiveQueue::new(&host.domain, 4).unwrap();
    let inbox = host.region(&[0; 32], Access::LOCAL_WRITE);
    for index in 0..4 {
        shared.post_receive(inbox.slice(index * 8, 8), index as u64).unwrap();
    }
    assert!(matches!(shared.post_receive(inbox.slice(0, 8), 4), Err(Error::Full)));
    shared.warn_below(3).unwrap();

    let source = host.region(&pattern(8), Access::empty());
    let mut pairs = [0, 1].map(|token| {
        let Host { domain, port, completions } = &mut host;
        let far = UnconnectedQueuePair::with_shared_receives(domain, port, completions, 1, &shared);
        let [mut near, far] = connect([host.queue(), far.unwrap()]);
        near.post([Request::new(Op::Send, source.slice(0, 8))]).unwrap();
        let completion = host.next();
        assert_eq!((completion.token, completion.queue_number), (token, far.number()));
        (near, far)
    });
    assert_eq!(inbox.memory().view(0, 16).to_vec(), pattern(8).repeat(2));

    let device = host.port.device();
    wait_until_readable(device);
    assert_eq!(device.next_event().unwrap(), Some(AsyncEvent::SharedReceiveQueueLow));
    pairs[0].1.fail().unwrap();
    let event = eventually(|| device.next_event().unwrap());
    assert_eq!(event, AsyncEvent::LastReceiveReached(pairs[0].1.number()));
    assert!(pairs[0].1.status().unwrap().failed);
}

#[test]
#[ignore = "needs an RDMA device"]
fn two_queues_on_one_channel_drop_with_events_taken_and_pending() {
    let Host { port, domain, .. } = Host::new();
    let channel = CompletionChannel::new(port.device()).unwrap();
    let mut completions =
        [1, 2].map(|tag| CompletionQueue::with_channel(&channel, 32, tag).unwrap());
    let make =
        |completions| UnconnectedQueuePair::new(&domain, &port, completions, DEPTHS).unwrap();
    let mut queues = connect(completions.each_mut().map(make));
    for (index, take_event) in [(0, true), (1, true), (1, true), (0, false), (1, false)] {
        completions[index].arm().unwrap();
        queues[index].post([probe().signaled(0)]).unwrap();
        eventually(|| completions[index].poll().unwrap());
        wait_until_readable(&channel);
        if take_event {
            assert_eq!(channel.next_event().unwrap(), Some(index + 1));
        }
    }
    // An unbalanced acknowledgement would hang this thread.
    let dropping = std::thread::spawn(move || drop((completions, queues, channel)));
    eventually(|| dropping.is_finished().then_some(()));
}

#[test]
#[ignore = "needs an RDMA device"]
fn rejected_connection_says_so() {
    let mut listener = listen();
    let client = Connecting::start(Host::new().queue(), listener.local_addr(), &[]).unwrap();
    let mut client = Some(Progress::Pending(client));
    let error = eventually(|| {
        if let Some(request) = listener.next_request().unwrap() {
            request.reject().unwrap();
        }
        advance(&mut client).err()
    });
    assert!(error.to_string().contains("rejected"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
#[allow(unsafe_code)]
fn forked_child_is_refused_and_leaves_the_parent_unharmed() {
    let mut host = Host::new();
    let [mut near, far] = host.pair();
    let neighbour = pattern(100);
    let region = host.region(&[1; 100], Access::REMOTE_WRITE);
    // SAFETY: the child uses only the allocator, which glibc keeps usable, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let posted = near.post([probe().signaled(9)]);
        let refused = matches!(posted, Err(Refused { accepted: 0, error: Error::Forked }))
            && matches!(host.completions.poll(), Err(Error::Forked));
        drop((near, far, region, host));
        // SAFETY: it ends the child without running the test harness's handlers.
        unsafe { libc::_exit((!refused || neighbour != pattern(100)).into()) };
    }
    let mut status = -1;
    // SAFETY: the child is ours, and `status` is writable.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0);

    region.memory().write(0, &pattern(50));
    let write = Request::new(Op::Write(region.remote().at(50)), region.slice(0, 50));
    host.run(&mut near, write).unwrap();
    assert_eq!(region.memory().view(50, 50).to_vec(), pattern(50));
}
