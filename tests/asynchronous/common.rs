//! What these tests share.

use std::future::poll_fn;
use std::io::{BufRead, BufReader};
use std::pin::pin;
use std::process::{Child, Command, Stdio};
use std::task::Poll;
use std::time::Duration;

use slipring::{Builder, Stream, Transport};
use tokio::runtime;
use tokio::time::Instant;

/// Long enough for an emulated CPU. Only a failing test waits for it.
const PATIENCE: Duration = Duration::from_secs(240);

pub(crate) fn deadline() -> Instant {
    Instant::now() + PATIENCE / 2
}

pub(crate) fn on(transport: Transport) -> Builder {
    Builder::new().transport(transport)
}

pub(crate) fn current_thread() -> runtime::Runtime {
    runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs a test on the current-thread runtime, and on the multi-thread one. It runs in a spawned task, as a service's
/// code does. The future that `block_on` is given would stay on a thread that is no worker.
pub(crate) fn on_each_runtime<F>(test: impl Fn() -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    let two_workers = runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    for runtime in [current_thread(), two_workers.unwrap()] {
        runtime.block_on(async {
            // The deadline comes first, or its wake-up could make up for a lost one.
            tokio::select! {
                biased;
                () = tokio::time::sleep(PATIENCE) => panic!("the test stalled"),
                ended = tokio::spawn(test()) => ended.unwrap(),
            }
        });
    }
}

/// Makes three tests of each function that takes a transport.
macro_rules! on_each_transport {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use slipring::Transport;

            #[test]
            fn shm() {
                crate::common::on_each_runtime(|| super::$test(Transport::Shm));
            }

            #[test]
            fn tcp() {
                crate::common::on_each_runtime(|| super::$test(Transport::Tcp));
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn verbs() {
                crate::common::on_each_runtime(|| super::$test(Transport::Verbs));
            }
        }
    )*};
}

/// A client's and a server's stream.
pub(crate) async fn pair(builder: &Builder) -> (Stream, Stream) {
    let listener = builder.bind("127.0.0.1:0").await.unwrap();
    let client = builder.connect(listener.local_addr().unwrap()).await.unwrap();
    (client, listener.accept().await.unwrap().0)
}

/// An address to listen at, on which no other test can take a port that has been freed.
pub(crate) fn own_address() -> String {
    format!("127.{}.{}.1:0", fastrand::u8(1..), fastrand::u8(..))
}

/// Bytes that follow from `seed`.
pub(crate) fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Drops `future` under `select!` when it has been pending `times` times, unless it finishes first.
pub(crate) async fn drop_after<T>(times: usize, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut left) = (pin!(future), times);
    let give_up = poll_fn(|_| {
        left -= 1;
        if left == 0 { Poll::Ready(()) } else { Poll::Pending }
    });
    let result = tokio::select! {
        biased;
        value = &mut future => Some(value),
        () = give_up => None,
    };
    if result.is_none() {
        tokio::task::yield_now().await;
    }
    result
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// An `async-peer` process. It is killed when this is dropped.
pub(crate) struct Peer(pub(crate) Child);

impl Peer {
    pub(crate) fn start(transport: Transport, part: &str, address: impl ToString) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_async-peer"));
        command.args([part, &address.to_string()]).env("SLIPRING_TRANSPORT", transport.to_string());
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// An RPC server, and its address. There is none if it could not listen.
    pub(crate) async fn serve(transport: Transport, address: &str) -> Option<(Self, String)> {
        let mut peer = Self::start(transport, "serve", address);
        let output = BufReader::new(peer.0.stdout.take().unwrap());
        let line = tokio::task::spawn_blocking(|| output.lines().next()).await.unwrap()?;
        Some((peer, line.unwrap()))
    }

    /// Closes its input, and says whether it then exits well.
    pub(crate) async fn finish(mut self) -> bool {
        tokio::task::spawn_blocking(move || self.0.wait().unwrap().success()).await.unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
