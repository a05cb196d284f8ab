//! `slipring serve`: the far end of measurements and pings.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use slipring_channel::{Config, Context};
use slipring_link::{AdmittedSocket, Arrival, Link, Listener, Options, Service};

use crate::announce::announce;
use crate::perf::{Request, channel, ring};
use crate::text::plain;
use crate::{exporter, ping};

pub(crate) const EXAMPLES: &str = "\
With SLIPRING_KEY_FILE it admits only holders of the key, and pings other hosts for them, which
`slipring ping --mesh` needs. Without one it never connects anywhere.

Examples:
  slipring serve
  SLIPRING_KEY_FILE=slipring.key slipring serve --listen 0.0.0.0:7471
  slipring serve --listen 127.0.0.1:0 --metrics 127.0.0.1:9471 --json";

/// Measurements served at once. Each has perhaps two rings, and can keep a core busy.
const MAX_MEASUREMENTS: usize = 8;
/// Clients of any kind served at once, each by a thread. A mesh takes at most `--parallel` places.
const MAX_CLIENTS: usize = 128;
/// The longest first message of a channel.
const MAX_REQUEST_BYTES: usize = 64 << 10;
/// How long we wait for a client to say what it wants.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const BUSY: &str = "the server is busy";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Where to listen. Without SLIPRING_KEY_FILE, anyone who reaches it is served.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7471")]
    listen: String,
    /// Offer metrics to Prometheus there, by HTTP. No key guards them.
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    /// Print one line of JSON when ready.
    #[arg(long)]
    json: bool,
    /// Serve the process that started us, and exit when it closes our input.
    #[arg(long, hide = true)]
    child: bool,
}

/// Jobs that wait for their second link, by ticket.
type Waiting = Mutex<HashMap<u64, SyncSender<Link>>>;

/// What the clients' threads share.
struct Server {
    options: Options,
    waiting: Waiting,
    measurements: AtomicUsize,
}

/// Counts as one running measurement until it is dropped.
struct Permit<'a>(&'a AtomicUsize);

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let options = Options::from_env()?;
    let mut listener = Listener::bind_with(&arguments.listen, &options.clone().answering_pings())
        .with_context(|| format!("--listen {}", arguments.listen))?
        .serving(Service::Both);
    let mut places = vec![("listening", listener.local_addr().to_string())];
    if let Some(address) = &arguments.metrics {
        let bound = exporter::install(address).with_context(|| format!("--metrics {address}"))?;
        places.push(("metrics", bound.to_string()));
    }
    // The process has its control socket while it has a context.
    let _idle = Context::with(&Config::default().options(|_| options.clone()))?;
    announce(arguments.json, &places)?;
    if arguments.child {
        std::thread::spawn(|| {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            std::process::exit(0);
        });
    }

    let server = Arc::new(Server { options, waiting: Waiting::default(), measurements: 0.into() });
    loop {
        let Some(arrival) = listener.next(Duration::MAX)? else { continue };
        let clients = Arc::strong_count(&server);
        let full = clients > MAX_CLIENTS;
        match arrival {
            Arrival::Link(mut link) if full => link.decline(BUSY),
            Arrival::Link(link) => server.spawn(link.peer_addr(), |server| server.take_link(link)),
            // Even refusing a channel takes a thread.
            Arrival::AdmittedSocket(_) if clients > MAX_CLIENTS + MAX_MEASUREMENTS => {}
            Arrival::AdmittedSocket(admitted) => {
                server.spawn(admitted.peer_addr, move |server| server.take_channel(admitted, full));
            }
            _ => {}
        }
    }
}

impl Server {
    fn spawn(
        self: &Arc<Self>,
        peer: SocketAddr,
        work: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) {
        let server = self.clone();
        std::thread::spawn(move || {
            if let Err(error) = work(&server) {
                eprintln!("slipring: serving {peer}: {}", plain(&format!("{error:#}")));
            }
        });
    }

    fn permit(&self) -> Option<Permit<'_>> {
        let permit = Permit(&self.measurements);
        (self.measurements.fetch_add(1, Relaxed) < MAX_MEASUREMENTS).then_some(permit)
    }

    fn take_link(&self, mut link: Link) -> Result<()> {
        let Some(_permit) = self.permit() else {
            link.decline(BUSY);
            return Ok(());
        };
        serve(link, &self.waiting)
    }

    /// Reads a channel's first message, and passes it to `ping` or `perf`.
    fn take_channel(&self, admitted: AdmittedSocket, full: bool) -> Result<()> {
        let config = Config::default().options(|_| self.options.clone());
        let mut context = Context::with(&config.tuning(|tuning| tuning.timeout(REQUEST_TIMEOUT)))?;
        let local_ip = admitted.local_addr.ip();
        if !context.admit_socket(admitted)? {
            return Ok(());
        }
        let channel = context.accept()?;
        if !full {
            let request = context.recv(channel)?.context("the client left")?;
            ensure!(request.len() <= MAX_REQUEST_BYTES, "the request is too long");
            let request = request.to_vec();
            if ping::is_request(&request) {
                return ping::answer(context, channel, &request, &self.options);
            } else if let Some(_permit) = self.permit() {
                return channel::answer(context, channel, request, local_ip);
            }
        }
        Ok(context.send(channel, BUSY.as_bytes())?)
    }
}

fn serve(mut link: Link, waiting: &Waiting) -> Result<()> {
    let waiting = || waiting.lock().unwrap_or_else(PoisonError::into_inner);
    let request = serde_json::from_slice(&link.exchange(&[])?);
    let request = request.inspect_err(|_| link.decline("the server does not know this request"));
    match request.context("the request is malformed")? {
        Request::Replies { ticket } => {
            let job = waiting().remove(&ticket).context("no job has that ticket")?;
            Ok(job.send(link).ok().context("the job has ended")?)
        }
        Request::Job(job) => {
            job.prepare(link.domain().capabilities().numa_node)
                .inspect_err(|error| link.decline(&format!("{error:#}")))?;
            let (ticket, (deliver, delivered)) = (fastrand::u64(..), mpsc::sync_channel(1));
            waiting().insert(ticket, deliver);
            let replies =
                link.exchange(&ticket.to_le_bytes()).map_err(anyhow::Error::from).and_then(|_| {
                    delivered.recv_timeout(Duration::from_secs(20)).context("no second link came")
                });
            waiting().remove(&ticket);
            ring::answer(&job, link, replies?)
        }
    }
}
