//! Channels between real threads and processes, on each transport.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use slipring_channel::{Config, Context, Error, Event, Key, Lane, Polling, Transport};
use slipring_tests::channels::{Balancer, config, echo_all, echo_server, pair};
use slipring_tests::{in_child, message};

macro_rules! on_each_transport {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::Transport;
            #[test]
            fn shm() {
                super::$test(Transport::Shm);
            }
            #[test]
            fn tcp() {
                super::$test(Transport::Tcp);
            }
            #[test]
            #[ignore = "needs an RDMA device"]
            fn verbs() {
                super::$test(Transport::Verbs);
            }
        }
    )*};
}

on_each_transport!(
    mixed_messages_come_back_in_order_however_the_ends_wait,
    edge_triggered_loop_misses_nothing,
    message_larger_than_the_budget_streams_through_it,
    data_sent_before_a_drop_arrives,
    killed_peer_is_an_error_after_its_last_message,
    frozen_peer_is_dropped_and_one_that_does_not_poll_is_kept,
    idle_channels_are_not_polled_and_a_burst_is_spun_for,
);

fn mixed_messages_come_back_in_order_however_the_ends_wait(transport: Transport) {
    for (polling, shared) in
        [(Polling::Event, false), (Polling::default(), true), (Polling::Busy, false)]
    {
        let config =
            config(transport).shared_receives(shared).tuning(|tuning| tuning.polling(polling));
        let (address, server) = echo_server(&config, 1);
        let mut context = Context::with(&config).unwrap();
        let channel = context.connect(address).unwrap();
        echo_all(&mut context, channel, 0..400, 5000, |_| {});
        echo_all(&mut context, channel, 0..20, 1 << 20, |_| {});
        // The last acknowledgement may come after the last echo.
        let deadline = Instant::now() + Duration::from_secs(60);
        while context.status(channel).unwrap().acknowledged < 420 && Instant::now() < deadline {
            context.wait(Duration::from_millis(10)).unwrap();
        }
        let status = context.status(channel).unwrap();
        assert_eq!(
            (status.transport, status.moves, status.acknowledged),
            (Some(transport), 0, 420)
        );
        context.close(channel).unwrap();
        server.join().unwrap();
    }
}

fn edge_triggered_loop_misses_nothing(transport: Transport) {
    let config =
        config(transport).tuning(|tuning| tuning.polling(Polling::Event).window_bytes(8 << 10));
    let (address, server) = echo_server(&config, 1);
    let (mut context, outer) =
        (Context::with(&config).unwrap(), epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
    epoll::add(
        &outer,
        &context,
        epoll::EventData::new_u64(0),
        epoll::EventFlags::IN | epoll::EventFlags::ET,
    )
    .unwrap();
    let (channel, mut sent, mut received, mut sleeps) =
        (context.connect(address).unwrap(), 0, 0, 0);
    while received < 600 {
        match context.poll().unwrap() {
            Some(Event::Connected(_) | Event::Writable(_)) => {
                while sent < 600 && context.try_send(channel, &message(sent, 20_000)).is_ok() {
                    sent += 1;
                }
            }
            Some(Event::Readable(_)) => {
                while let Ok(Some(echo)) = context.try_recv(channel) {
                    assert!(echo.to_vec() == message(received, 20_000));
                    received += 1;
                }
            }
            Some(event) => panic!("{event:?}"),
            None if context.arm().unwrap() => {
                let patience = Duration::from_secs(30).try_into().unwrap();
                let mut ready = [std::mem::MaybeUninit::uninit()];
                assert_eq!(epoll::wait(&outer, &mut ready, Some(&patience)).unwrap().0.len(), 1);
                sleeps += 1;
            }
            None => {}
        }
    }
    assert!(sleeps > 0);
    context.close(channel).unwrap();
    server.join().unwrap();
}

/// Pages of random bytes, which differ in a number at each end.
fn numbered_pages() -> impl Iterator<Item = [u8; 4096]> {
    let mut page = [0; 4096];
    fastrand::Rng::with_seed(1).fill(&mut page);
    (0_u64..).map(move |number| {
        page[..8].copy_from_slice(&number.to_ne_bytes());
        page[4088..].copy_from_slice(&number.to_ne_bytes());
        page
    })
}

fn message_larger_than_the_budget_streams_through_it(transport: Transport) {
    // An emulated adapter would take minutes over a gibibyte.
    let len = if transport == Transport::Verbs { 24 << 20 } else { 1 << 30 };
    let config = config(transport).max_message_bytes(len).memory_budget(4 << 20);
    let ((mut client, near), (mut server, far)) = pair(&config);
    let sender = std::thread::spawn(move || {
        let mut buffer = client.allocate(len).unwrap();
        for (place, page) in buffer.as_chunks_mut().0.iter_mut().zip(numbered_pages()) {
            *place = page;
        }
        client.send_buffer(near, buffer).unwrap();
        client.send(near, b"").unwrap();
        client.close(near).unwrap();
    });
    let large = server.recv(far).unwrap().unwrap();
    assert_eq!(large.len(), len);
    assert!(large.view().chunks::<[u8; 4096]>().eq(numbered_pages().take(len / 4096)));
    assert!(server.usage().locked_bytes <= 4 << 20);
    assert!(server.recv(far).unwrap().unwrap().is_empty() && server.recv(far).unwrap().is_none());
    server.close(far).unwrap();
    sender.join().unwrap();
}

fn data_sent_before_a_drop_arrives(transport: Transport) {
    let ((mut client, near), (mut server, far)) = pair(&config(transport));
    (0..50).for_each(|number| client.send(near, &message(number, 3000)).unwrap());
    drop(client);
    (0..50).for_each(|number| {
        assert!(server.recv(far).unwrap().unwrap().to_vec() == message(number, 3000))
    });
    assert!(server.recv(far).unwrap().is_none());
}

/// This program again, as a peer that greets and then never polls.
struct Peer(Child);

impl Peer {
    fn start(test: &str, transport: Transport) -> (Self, SocketAddr) {
        if std::env::var_os("SLIPRING_TEST_PEER").is_some() {
            let mut context = Context::with(&config(transport)).unwrap();
            println!("\n@{}", context.listen("127.0.0.1:0").unwrap());
            let channel = context.accept().unwrap();
            context.send(channel, b"hello").unwrap();
            context.flush().unwrap();
            std::io::stdin().lines().count();
            std::process::exit(0);
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([
            "--exact",
            &format!("{test}::{transport}"),
            "--include-ignored",
            "--nocapture",
        ]);
        let mut child = command
            .env("SLIPRING_TEST_PEER", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let address = lines.find_map(|line| line.unwrap().strip_prefix('@')?.parse().ok()).unwrap();
        (Self(child), address)
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.0.wait().unwrap();
    }
}

fn killed_peer_is_an_error_after_its_last_message(transport: Transport) {
    let (peer, address) = Peer::start("killed_peer_is_an_error_after_its_last_message", transport);
    let mut context = Context::with(&config(transport)).unwrap();
    let channel = context.connect(address).unwrap();
    while context.wait(None).unwrap() != Some(Event::Readable(channel)) {}
    context.send(channel, b"never acknowledged").unwrap();
    drop(peer);
    while context.wait(None).unwrap() != Some(Event::Closed(channel)) {}
    assert_eq!(context.recv(channel).unwrap().unwrap().to_vec(), b"hello");
    assert!(matches!(context.recv(channel), Err(Error::PeerGone | Error::PeerRestarted)));
    assert_eq!(context.close(channel).unwrap_err().acknowledged, 0);
    assert_eq!((context.usage().channels, context.usage().queue_pairs), (0, 0));
}

fn frozen_peer_is_dropped_and_one_that_does_not_poll_is_kept(transport: Transport) {
    let (peer, address) =
        Peer::start("frozen_peer_is_dropped_and_one_that_does_not_poll_is_kept", transport);
    let patience = Duration::from_secs(4);
    let mut context =
        Context::with(&config(transport).tuning(|tuning| tuning.peer_timeout(patience))).unwrap();
    let channel = context.connect(address).unwrap();
    context.recv(channel).unwrap();
    context.tune(|tuning| tuning.timeout(patience * 3 / 2)).unwrap();
    while context.try_send(channel, &[0; 4000]).is_ok() {}
    assert!(matches!(context.recv(channel), Err(Error::TimedOut)));
    peer.signal(Signal::STOP);
    context.tune(|tuning| tuning.timeout(4 * patience)).unwrap();
    assert!(matches!(
        context.send(channel, b"").and(context.recv(channel).map(drop)),
        Err(Error::PeerSilent(_))
    ));
}

fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

/// How often this thread has gone to sleep.
fn sleeps() -> u64 {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
        .unwrap()
}

fn idle_channels_are_not_polled_and_a_burst_is_spun_for(transport: Transport) {
    raise_descriptor_limit();
    let count = if transport == Transport::Verbs { 100 } else { 1000 };
    let (address, server) = echo_server(&config(transport), count);
    let mut context = Context::with(&config(transport)).unwrap();
    let channels = Vec::from_iter((0..count).map(|_| {
        let channel = context.connect(address).unwrap();
        echo_all(&mut context, channel, 0..1, 64, |_| {});
        channel
    }));
    // A transfer that stalls, since nobody reads its echo.
    while context.wait(Duration::from_millis(300)).unwrap().is_some() {
        while context.try_send(channels[0], &[0; 60_000]).is_ok() {}
    }
    while context.wait(Duration::from_secs(2)).unwrap().is_some() {}

    let before = sleeps();
    assert_eq!(context.wait(Duration::from_secs(2)).unwrap(), None);
    assert!((1..40).contains(&(sleeps() - before)), "it woke {} times", sleeps() - before);
    assert_eq!(context.usage().polled_channels, 0);

    context.tune(|tuning| tuning.polling(Polling::Adaptive(Duration::from_secs(20)))).unwrap();
    echo_all(&mut context, channels[1], 0..1, 64, |_| {});
    let before = sleeps();
    (0..100).for_each(|number| echo_all(&mut context, channels[1], number..number + 1, 64, |_| {}));
    assert!(sleeps() - before < 50, "it slept during a burst");
    drop(context);
    server.join().unwrap();
}

#[test]
fn channel_moves_between_shared_memory_and_tcp_in_mid_transfer() {
    let (address, server) = echo_server(&config(None), 1);
    let mut context = Context::with(&config(None)).unwrap();
    let (channel, mut random) = (context.connect(address).unwrap(), fastrand::Rng::with_seed(1));
    while context.status(channel).unwrap().moves < 20 {
        echo_all(&mut context, channel, 0..500, 100_000, |context| {
            if random.u8(..) < 2 {
                context.hold_on_tcp(channel, random.bool()).unwrap();
            }
        });
    }
    context.close(channel).unwrap();
    server.join().unwrap();
}

#[test]
fn channels_outlive_their_sockets_behind_a_load_balancer() {
    let backends = [(); 2].map(|()| echo_server(&config(Transport::Tcp), 1));
    let balancer =
        Balancer::start("127.0.0.1:0", backends.iter().map(|backend| backend.0).collect());
    let mut context = Context::with(&config(None)).unwrap();
    let channels = [(); 2].map(|()| context.connect(balancer.address).unwrap());
    for channel in channels {
        echo_all(&mut context, channel, 0..1, 64, |_| {});
    }
    for (round, channel) in channels.into_iter().cycle().take(10).enumerate() {
        let mut calls = 0;
        echo_all(&mut context, channel, 0..300, 50_000, |_| {
            calls += 1;
            if calls == 3 + round {
                balancer.cut();
            }
        });
    }
    assert!(balancer.connections() > 10);
    channels.into_iter().for_each(|channel| context.close(channel).unwrap());
    backends.into_iter().for_each(|backend| backend.1.join().unwrap());
}

#[test]
fn socket_that_a_middlebox_has_forgotten_is_replaced() {
    let (address, server) = echo_server(&config(Transport::Tcp), 3);
    let balancer = Balancer::start("127.0.0.1:0", vec![address]);
    let mut context =
        Context::with(&config(None).tuning(|tuning| tuning.peer_timeout(Duration::from_secs(4))))
            .unwrap();
    let channels = [(); 3].map(|()| {
        let channel = context.connect(balancer.address).unwrap();
        echo_all(&mut context, channel, 0..1, 64, |_| {});
        channel
    });
    balancer.forget(2);
    echo_all(&mut context, channels[2], 0..10, 64, |_| {});
    assert_eq!(balancer.connections(), 4);
    drop(context);
    server.join().unwrap();
}

#[test]
fn slow_connect_holds_up_neither_the_caller_nor_other_channels() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, server) = echo_server(&config(None), 1);
    let mut context = Context::with(
        &config(None).options(|options| options.connect_timeout(Duration::from_secs(3))),
    )
    .unwrap();
    let slow = context.connect(silent.local_addr().unwrap()).unwrap();
    // Only the resolver understands "127.1", and it needs no hosts file for that.
    let channel = context.connect(format!("127.1:{}", address.port())).unwrap();
    echo_all(&mut context, channel, 0..100, 1000, |_| {});
    assert!(context.status(slow).unwrap().error.is_none());
    assert!(
        context.recv(slow).unwrap_err().to_string().contains("did not finish connecting within 3s")
    );

    drop(silent);
    assert_eq!(
        context.connect("storage-1").unwrap_err().to_string(),
        "the address is \"storage-1\", but must be HOST:PORT"
    );
    context.close(channel).unwrap();
    server.join().unwrap();
    let refused = context.connect(address).unwrap();
    assert!(context.send(refused, b"").unwrap_err().to_string().contains("Connection refused"));
}

#[test]
fn keys_rotate_with_no_moment_at_which_a_peer_is_refused() {
    let (old, new) = ("the old secret, long enough", "the new secret, long enough");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, old).unwrap();
    let keyed =
        |key: Key| Context::with(&config(None).options(|options| options.key(key))).unwrap();
    let mut server = keyed(Key::from_file(&file).unwrap());
    let (address, key) = (server.listen("127.0.0.1:0").unwrap(), Key::new(old.as_bytes()).unwrap());
    let mut client = keyed(key.clone());
    let mut admits = |secrets: &[&str]| {
        key.replace(&secrets.iter().map(|secret| secret.as_bytes()).collect::<Vec<_>>()).unwrap();
        let channel = client.connect(address).unwrap();
        loop {
            server.poll().unwrap();
            match client.poll().unwrap() {
                Some(Event::Connected(which)) if which == channel => return true,
                Some(Event::Closed(which)) => return which != channel,
                _ => {}
            }
        }
    };
    let rewrite = |contents: &str| {
        std::fs::write(&file, contents).unwrap();
        std::thread::sleep(Duration::from_millis(1100));
    };
    assert_eq!([admits(&[old]), admits(&[new]), admits(&[new, old])], [true, false, true]);
    rewrite(&format!("{new}\r\n{old}\r\n"));
    assert_eq!([admits(&[old]), admits(&[new])], [true, true]);
    rewrite("");
    assert!(admits(&[old]), "a file that is being rewritten locks nobody out");
    rewrite(new);
    assert_eq!([admits(&[old]), admits(&[new]), admits(&[old, new])], [false, true, true]);
}

#[test]
fn ring_and_channel_refuse_each_other_clearly() {
    let mut context = Context::with(&config(None)).unwrap();
    let error = slipring_link::Link::connect(context.listen("127.0.0.1:0").unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "one end uses channels and the other a bare link or ring");
}

#[test]
fn listener_rests_while_its_backlog_is_full() {
    raise_descriptor_limit();
    let [mut client, mut server] =
        [(); 2].map(|()| Context::with(&config(Transport::Tcp)).unwrap());
    let address = server.listen("127.0.0.1:0").unwrap();
    (0..1100).for_each(|_| _ = client.connect(address).unwrap());
    let never = server.connect(address).unwrap();
    server.tune(|tuning| tuning.timeout(Duration::from_millis(300))).unwrap();
    // Reading drives the server without accepting.
    while server.recv(never).is_err() && server.usage().channels < 1025 {}
    assert!(server.recv(never).is_err() && server.usage().channels == 1025);
    server.tune(|tuning| tuning.timeout(Duration::from_secs(60))).unwrap();
    (0..1101).for_each(|_| _ = server.accept().unwrap());
}

#[test]
fn port_is_free_as_soon_as_listening_stops() {
    let mut context = Context::with(&config(None)).unwrap();
    let address = context.listen("127.0.0.1:0").unwrap();
    for _ in 0..20 {
        context.stop_listening(address);
        assert_eq!(context.listen(address).unwrap(), address);
    }
}

#[test]
fn forked_child_gets_an_error_and_leaves_its_parent_unharmed() {
    let ((client, near), (mut server, far)) = pair(&config(Transport::Shm));
    let mut client = Some(client);
    assert!(in_child(|| {
        let refused = client.take().unwrap().send(near, b"child");
        matches!(refused, Err(Error::Fabric(slipring_fabric::Error::Forked)))
    }));
    let mut client = client.unwrap();
    client.send(near, b"parent").and_then(|()| client.flush()).unwrap();
    assert_eq!(server.recv(far).unwrap().unwrap().to_vec(), b"parent");
}

/// Another thread resets a queue pair, after its channel has gone.
fn wait_for_cached_queue_pair(context: &mut Context) {
    let started = Instant::now();
    while context.usage().cached_queue_pairs == 0 {
        assert!(started.elapsed() < Duration::from_secs(20), "no queue pair was kept");
        context.wait(Duration::from_millis(10)).unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn queue_pair_is_used_again_only_after_a_clean_close() {
    for rdma_cm in [false, true] {
        let config = config(Transport::Verbs)
            .options(|options| options.rails(1).verbs(|verbs| verbs.rdma_cm(rdma_cm)));
        let (address, server) = echo_server(&config, 6);
        let mut context = Context::with(&config).unwrap();
        for round in 0..6 {
            let channel = context.connect(address).unwrap();
            echo_all(&mut context, channel, round..round + 20, 100_000, |_| {});
            assert_eq!(context.usage().cached_queue_pairs, 0, "the cached one is taken");
            // The peer's echo of this is on its way while the channel closes.
            context.send(channel, &[0; 100_000]).unwrap();
            if round == 3 {
                context.tune(|tuning| tuning.linger(Duration::ZERO)).unwrap();
                context.release(channel);
            } else {
                context.close(channel).unwrap();
            }
            while context.usage().channels > 0 {
                context.wait(Duration::from_millis(10)).unwrap();
            }
            let is_clean = round != 3 && !rdma_cm;
            if is_clean {
                wait_for_cached_queue_pair(&mut context);
            }
            assert_eq!(context.usage().cached_queue_pairs, usize::from(is_clean));
        }
        drop(context);
        server.join().unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn real_lane_is_promoted_demoted_and_cached() {
    let config: Config = config(Transport::Verbs)
        .options(|options| options.rails(1))
        .tuning(|tuning| tuning.idle_after(Duration::from_millis(300)));
    let (address, server) = echo_server(&config, 1);
    let mut context = Context::with(&config).unwrap();
    let (channel, started) = (context.connect(address).unwrap(), Instant::now());
    for lane in [Lane::Ring, Lane::SendReceive, Lane::Ring] {
        while context.status(channel).unwrap().lane != Some(lane) {
            assert!(started.elapsed() < Duration::from_secs(120), "it never became {lane:?}");
            match lane {
                Lane::Ring => echo_all(&mut context, channel, 0..3000, 300, |_| {}),
                _ => drop(context.wait(Duration::from_millis(100)).unwrap()),
            }
        }
    }
    context.close(channel).unwrap();
    while context.usage().channels > 0 {
        context.wait(Duration::from_millis(10)).unwrap();
    }
    wait_for_cached_queue_pair(&mut context);
    server.join().unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn real_stream_is_pushed_even_to_a_reader_that_has_stopped() {
    const CHUNK_BYTES: usize = 64 << 10;
    let config = config(Transport::Verbs).options(|options| options.rails(1)).carrying_streams();
    let ((mut client, near), (mut server, far)) = pair(&config);
    // This is three times what the ring holds.
    let (chunks, mut sent, started) = (24, 0, Instant::now());
    while server.status(far).unwrap().unread_bytes < u64::from(chunks) * CHUNK_BYTES as u64 {
        assert!(started.elapsed() < Duration::from_secs(60), "it stalled after {sent} chunks");
        if sent < chunks && client.try_send(near, &[sent; CHUNK_BYTES]).is_ok() {
            sent += 1;
        }
        client.wait(Duration::from_millis(1)).unwrap();
        server.wait(Duration::from_millis(1)).unwrap();
    }
    assert_eq!(client.status(near).unwrap().lane, Some(Lane::Ring));
    for number in 0..chunks {
        assert!(server.try_recv(far).unwrap().unwrap().to_vec() == [number; CHUNK_BYTES]);
    }
}
