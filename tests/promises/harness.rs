//! Running one test body on each kind of connection, with peers in other processes.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use slipring::{Builder, Transport};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, Lines};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, ChildStdout, Command};
use tokio::runtime::{self, Runtime};

/// Long enough for an emulated CPU. Only a failing test waits for it.
const PATIENCE: Duration = Duration::from_secs(240);

/// What a test's connections are made of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Net {
    /// tokio's own sockets, which show what is right.
    Tokio,
    Ours(Transport),
    /// Whichever transport the defaults pick.
    Auto,
}

pub(crate) const SHM: Net = Net::Ours(Transport::Shm);
pub(crate) const TCP: Net = Net::Ours(Transport::Tcp);
pub(crate) const VERBS: Net = Net::Ours(Transport::Verbs);
pub(crate) const OURS: [Net; 3] = [SHM, TCP, VERBS];
pub(crate) const ALL: [Net; 4] = [Net::Tokio, SHM, TCP, VERBS];

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A stream of either library.
pub(crate) type AnyStream = Box<dyn Io>;

/// A listener of either library.
pub(crate) enum AnyListener {
    Tokio(TcpListener),
    Ours(slipring::Listener),
}

impl AnyListener {
    pub(crate) fn address(&self) -> SocketAddr {
        match self {
            Self::Tokio(listener) => listener.local_addr().unwrap(),
            Self::Ours(listener) => listener.local_addr().unwrap(),
        }
    }

    pub(crate) async fn accept(&self) -> AnyStream {
        match self {
            Self::Tokio(listener) => Box::new(listener.accept().await.unwrap().0),
            Self::Ours(listener) => Box::new(listener.accept().await.unwrap().0),
        }
    }
}

impl Net {
    fn name(self) -> String {
        match self {
            Self::Tokio => "tokio_tcp".into(),
            Self::Ours(transport) => transport.to_string(),
            Self::Auto => "auto".into(),
        }
    }

    /// The defaults, except that the transport is required.
    pub(crate) fn builder(self) -> Builder {
        match self {
            Self::Tokio => panic!("tokio's sockets have no builder"),
            Self::Ours(transport) => Builder::new().transport(transport),
            Self::Auto => Builder::new(),
        }
    }

    pub(crate) async fn bind(self) -> AnyListener {
        match self {
            Self::Tokio => AnyListener::Tokio(TcpListener::bind("127.0.0.1:0").await.unwrap()),
            _ => AnyListener::Ours(self.builder().bind("127.0.0.1:0").await.unwrap()),
        }
    }

    pub(crate) async fn connect(self, address: &str) -> io::Result<AnyStream> {
        Ok(match self {
            Self::Tokio => Box::new(TcpStream::connect(address).await?),
            _ => Box::new(self.builder().connect(address).await?),
        })
    }
}

/// The `main` of a peer process. It gets the arguments that the test gave to [`Peer::start`].
pub(crate) type Role = fn(Net, &[String]);

type Body = fn(Net) -> Pin<Box<dyn Future<Output = ()> + Send>>;

/// A module's tests, and the roles that their peers play.
#[derive(Default)]
pub(crate) struct Suite {
    tests: Vec<Trial>,
    roles: Vec<(&'static str, Role)>,
}

impl Suite {
    /// Adds a test for each of `nets`. It runs in a spawned task on a multi-thread runtime, as a service does.
    pub(crate) fn test(&mut self, name: &str, nets: &[Net], body: Body) {
        for &net in nets {
            let run = move || {
                runtime().block_on(async {
                    // The deadline comes first, or its wake-up could make up for a lost one.
                    tokio::select! {
                        biased;
                        () = tokio::time::sleep(PATIENCE) => Err("the test stalled".into()),
                        ended = tokio::spawn(body(net)) => Ok(ended?),
                    }
                })
            };
            let name = format!("{}::{}", name.trim_start_matches("promises::"), net.name());
            self.tests.push(Trial::test(name, run).with_ignored_flag(net == VERBS));
        }
    }

    pub(crate) fn role(&mut self, name: &'static str, role: Role) {
        self.roles.push((name, role));
    }
}

/// Defines a module's `suite()` from its `async fn(Net)` tests, each with where it runs, and its [`Role`]s.
macro_rules! suite {
    (tests: [$($test:ident on $nets:expr),* $(,)?], roles: [$($role:ident),* $(,)?] $(,)?) => {
        pub(crate) fn suite() -> crate::harness::Suite {
            let mut suite = crate::harness::Suite::default();
            $(suite.test(concat!(module_path!(), "::", stringify!($test)), &$nets, |net| Box::pin($test(net)));)*
            $(suite.role(stringify!($role), $role);)*
            suite
        }
    };
}

/// Plays the role that the arguments name, or else runs the tests.
pub(crate) fn run(suites: impl IntoIterator<Item = Suite>) -> ExitCode {
    let (mut tests, mut roles) = (Vec::new(), Vec::new());
    for suite in suites {
        tests.extend(suite.tests);
        roles.extend(suite.roles);
    }
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let for_role = arguments.split_first_chunk::<3>().filter(|([flag, ..], _)| flag == "--role");
    let Some(([_, role, net], rest)) = for_role else {
        return libtest_mimic::run(&Arguments::from_args(), tests).exit_code();
    };
    roles.retain(|(name, _)| name == role);
    let [(_, play)] = roles[..] else { panic!("{} roles are called {role}", roles.len()) };
    play(ALL.into_iter().chain([Net::Auto]).find(|known| known.name() == *net).unwrap(), rest);
    ExitCode::SUCCESS
}

/// A runtime with two workers.
pub(crate) fn runtime() -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// A runtime with no thread of its own, and so with one context.
pub(crate) fn one_thread() -> Runtime {
    runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// In a role, waits for the test's next [`Peer::tell`].
pub(crate) async fn hear() -> String {
    let read = || std::io::stdin().lines().next().expect("the test has gone").unwrap();
    tokio::task::spawn_blocking(read).await.unwrap()
}

/// Bytes that follow from `seed`.
pub(crate) fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Another process. It is killed when this is dropped.
pub(crate) struct Peer {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    pub(crate) fn start(net: Net, role: &str, arguments: &[&(dyn ToString + Sync)]) -> Self {
        Self::spawn(Self::command(net, role, arguments))
    }

    /// What [`start`](Self::start) would run, to change before it is [spawned](Self::spawn).
    pub(crate) fn command(net: Net, role: &str, arguments: &[&(dyn ToString + Sync)]) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--role", role, &net.name()]);
        command.args(arguments.iter().map(|argument| argument.to_string()));
        command
    }

    pub(crate) fn spawn(mut command: Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    /// The next line that it prints.
    pub(crate) async fn line(&mut self) -> String {
        self.output.next_line().await.unwrap().expect("the peer printed no further line")
    }

    /// Gives it a line to [`hear`].
    pub(crate) async fn tell(&mut self, line: &str) {
        let input = self.child.stdin.as_mut().unwrap();
        input.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id().expect("the peer has exited")
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.id() as i32).unwrap(), signal).unwrap();
    }

    /// Stops it, and waits until every thread has stopped.
    pub(crate) fn pause(&self) {
        self.signal(Signal::STOP);
        let id = WaitId::Pid(Pid::from_raw(self.id() as i32).unwrap());
        waitid(id, WaitIdOptions::STOPPED).unwrap();
    }

    /// The most memory that it has had resident, in bytes.
    pub(crate) fn peak_memory(&self) -> usize {
        self.status_bytes("VmHWM:")
    }

    /// What it has resident now, without the rings that its peers show it.
    pub(crate) fn private_memory(&self) -> usize {
        self.status_bytes("RssAnon:")
    }

    fn status_bytes(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    }

    pub(crate) async fn wait(&mut self) -> ExitStatus {
        self.child.wait().await.unwrap()
    }
}
