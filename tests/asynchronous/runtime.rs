//! Living within tokio: threads, fairness, shutdown and tracing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use slipring::rpc::{self, Response, Router, Server};
use slipring::{Builder, Listener, Stream, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::common::{current_thread, on, on_each_runtime, pair, until};

on_each_transport!(busy_stream_lets_timers_and_other_tasks_run, write_leaves_with_no_further_call);

#[test]
fn types_and_futures_are_send() {
    fn shared<T: Send + Sync + Unpin + 'static>() -> usize {
        size_of::<T>()
    }
    let sizes = [
        shared::<Stream>(),
        shared::<Listener>(),
        shared::<Builder>(),
        shared::<slipring::MessageSender>(),
        shared::<slipring::MessageReceiver>(),
        shared::<rpc::Client>(),
        shared::<rpc::Error>(),
    ];
    assert!(sizes.iter().all(|&size| size <= 256), "{sizes:?}");
    on_each_runtime(async || {
        let spawned = tokio::spawn(async {
            let listener = Listener::bind("127.0.0.1:0").await?;
            let (mut sender, _) = Stream::connect(listener.local_addr()?).await?.into_messages()?;
            sender.send("hello").await?;
            listener.accept().await?.0.into_messages()?.1.recv_with(|view| view.len()).await
        });
        assert_eq!(spawned.await.unwrap().unwrap(), Some(5));
    });
}

/// Runs `server` on a runtime and thread of its own.
fn elsewhere(
    transport: Transport,
    server: impl AsyncFnOnce(Stream) + Send + 'static,
) -> std::net::SocketAddr {
    let (sender, address) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        current_thread().block_on(async {
            let listener = on(transport).bind("127.0.0.1:0").await.unwrap();
            sender.send(listener.local_addr().unwrap()).unwrap();
            server(listener.accept().await.unwrap().0).await;
        });
    });
    address.recv().unwrap()
}

async fn busy_stream_lets_timers_and_other_tasks_run(transport: Transport) {
    let address = elsewhere(transport, async |mut stream| {
        while let Ok(number) = stream.read_u64().await {
            stream.write_u64(number).await.unwrap();
        }
    });
    let (mut stream, done) =
        (on(transport).connect(address).await.unwrap(), Arc::new(AtomicBool::new(false)));
    let ticker = done.clone();
    tokio::spawn(async move {
        for _ in 0..100 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        ticker.store(true, Relaxed);
    });
    for number in (0..).take_while(|_| !done.load(Relaxed)) {
        stream.write_u64(number).await.unwrap();
        assert_eq!(stream.read_u64().await.unwrap(), number);
    }
}

async fn write_leaves_with_no_further_call(transport: Transport) {
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    let lens = [1, 200_000, 1, 3_000_000, 1];
    let address = elsewhere(transport, async move |mut stream| {
        for len in lens {
            arrived.send(stream.read_exact(&mut vec![0; len]).await.unwrap()).unwrap();
        }
    });
    let mut stream = on(transport).connect(address).await.unwrap();
    for len in lens {
        stream.write_all(&vec![1; len]).await.unwrap();
        assert_eq!(arrivals.recv().await, Some(len));
    }
}

#[test]
fn task_that_blocks_its_worker_does_not_stop_other_streams() {
    let echo = async |mut stream: Stream| {
        while let Ok(byte) = stream.read_u8().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
            stream.write_u8(byte).await.unwrap();
        }
    };
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    // With two workers, the first and the third share a context.
    let connect = |()| runtime.block_on(Stream::connect(elsewhere(Transport::Shm, echo))).unwrap();
    let ([mut first, _second, mut third], (answered, answer)) =
        ([(); 3].map(connect), std::sync::mpsc::channel());
    runtime.spawn(async move {
        third.write_all(&[1, 2, 3]).await.unwrap();
        answered.send(third.read_exact(&mut [0; 3]).await.unwrap())
    });
    let blocker = runtime.spawn(async move {
        first.write_u8(1).await.unwrap();
        first.read_u8().await.unwrap();
        // tokio itself looks at no descriptor until another worker has been woken.
        drop([(); 2].map(|()| tokio::spawn(async {})));
        answer.recv_timeout(Duration::from_secs(60))
    });
    assert_eq!(runtime.block_on(blocker).unwrap(), Ok(3));
}

#[test]
fn connect_needs_no_help_from_the_servers_runtime() {
    let stopped = current_thread();
    let listener = stopped.block_on(Listener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    on_each_runtime(|| async move {
        let mut stream = Stream::connect(address).await.unwrap();
        stream.write_u8(7).await.unwrap();
    });
    stopped.block_on(async {
        assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), 7)
    });
}

#[test]
fn streams_need_no_timers_and_fail_once_their_runtime_is_gone() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let (mut client, mut server) = runtime.block_on(pair(&Builder::new()));
    runtime.block_on(client.write_u8(1)).unwrap();
    assert_eq!(runtime.block_on(server.read_u8()).unwrap(), 1);
    let waiter = std::thread::spawn(move || current_thread().block_on(server.read_u8()));
    drop(runtime);
    assert!(waiter.join().unwrap().unwrap_err().to_string().contains("has shut down"));
    assert!(current_thread().block_on(client.write_u8(2)).is_err());
}

#[test]
fn calls_with_no_deadline_need_no_timers() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let reply = runtime.block_on(async {
        let listener = Listener::bind("127.0.0.1:0").await.unwrap();
        let client = rpc::Client::lazy(listener.local_addr().unwrap(), Builder::new());
        let router = Router::new().raw("greet", async |_| Ok(Response::One("hello".into())));
        let _server = Server::new(router).spawn(listener);
        client.call_raw("greet", "").await
    });
    assert_eq!(reply.unwrap(), "hello");
}

#[test]
fn data_of_a_dropped_stream_outlives_its_runtime() {
    on_each_runtime(async || {
        let address = elsewhere(Transport::Tcp, async |mut stream| {
            stream.write_all(&[5; 200_000]).await.unwrap()
        });
        let (mut stream, mut received) = (Stream::connect(address).await.unwrap(), Vec::new());
        stream.read_to_end(&mut received).await.unwrap();
        assert!(received == [5; 200_000]);
    });
}

/// This process's entries of one kind, such as threads or descriptors.
fn count(kind: &str) -> usize {
    std::fs::read_dir(format!("/proc/self/{kind}")).unwrap().count()
}

/// Runs `test` as the only one in a process.
fn alone(name: &str, test: impl FnOnce()) {
    if std::env::var_os("TEST_IS_ALONE").is_some() {
        return test();
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let output = again
        .args(["--exact", name, "--include-ignored"])
        .env("TEST_IS_ALONE", "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("1 passed"), "{printed}");
}

#[test]
fn connections_take_no_threads_and_leave_nothing_behind() {
    alone("runtime::connections_take_no_threads_and_leave_nothing_behind", || {
        on_each_runtime(async || {
            let listener = Listener::bind("127.0.0.1:0").await.unwrap();
            let (address, threads, descriptors) =
                (listener.local_addr().unwrap(), count("task"), count("fd"));
            // Each has a builder of its own, as in a program that makes one for each connection.
            let connect = async |_| {
                Builder::new().linger(Duration::from_secs(9)).connect(address).await.unwrap()
            };
            let clients = join_all((0..100).map(connect)).await;
            assert_eq!(count("task"), threads);
            assert!(count("fd") < descriptors + 4 * 100 + 30);
            drop((clients, listener));
            until(|| count("fd") <= descriptors - 7).await;
        });
    });
}

#[test]
#[ignore = "needs root and an RDMA device"]
fn thirty_two_workers_fit_the_usual_memlock_limit() {
    alone("runtime::thirty_two_workers_fit_the_usual_memlock_limit", || {
        use rustix::process::{Resource, Rlimit, Uid, setrlimit};
        setrlimit(Resource::Memlock, Rlimit { current: Some(8 << 20), maximum: Some(8 << 20) })
            .unwrap();
        // Threads that this one starts are unprivileged too.
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(32).enable_all().build();
        let runtime = runtime.unwrap();
        let test = runtime.spawn(async {
            let mut pairs = Vec::new();
            for _ in 0..32 {
                let (mut client, mut server) = pair(&on(Transport::Verbs)).await;
                let (mut received, sent) = (vec![0; 100_000], vec![3; 100_000]);
                tokio::try_join!(client.write_all(&sent), server.read_exact(&mut received))
                    .unwrap();
                assert!(received == sent);
                pairs.push((client, server));
            }
        });
        runtime.block_on(test).unwrap();
    });
}

#[test]
fn connections_and_calls_are_traced() {
    alone("runtime::connections_and_calls_are_traced", || {
        let log = tempfile::NamedTempFile::new().unwrap();
        let writer = Mutex::new(log.reopen().unwrap());
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_ansi(false)
            .with_writer(writer)
            .init();
        on_each_runtime(async || {
            let listener = Listener::bind("127.0.0.1:0").await.unwrap();
            let client = rpc::Client::lazy(listener.local_addr().unwrap(), Builder::new());
            let router = Router::new().raw("greet", async |_| {
                tracing::info!("in the handler");
                Ok(Response::One("hello".into()))
            });
            let server = Server::new(router).spawn(listener);
            client.call_raw("greet", "").await.unwrap();
            client.call_raw("absent", "").await.unwrap_err();
            server.drain(crate::common::deadline()).await.unwrap();
        });
        let log = std::fs::read_to_string(log).unwrap();
        for words in [
            ["connection{", "opened transport=shm"],
            ["connection{", "dropped"],
            ["}:answer{method=\"greet\"}", "in the handler"],
            ["call{method=\"greet\"}", "answered"],
            ["call{method=\"absent\"}", "has no method"],
        ] {
            assert!(
                log.lines().any(|line| words.iter().all(|word| line.contains(word))),
                "{words:?}\n{log}"
            );
        }
    });
}
