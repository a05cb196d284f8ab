//! `slipring serve`: the far end of measurements.

use std::collections::HashMap;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use slipring_link::{Arrival, Link, Listener, Service};

use crate::perf::{Request, channel, ring};

/// Links and channels served at once. Each has a thread, and perhaps two rings.
const MAX_LINKS: usize = 8;

/// The words before the address, on the first line of output.
pub(crate) const LISTENING: &str = "listening on ";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Where to listen. Without SLIPRING_KEY_FILE, anyone who reaches it is served.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7471")]
    listen: String,
    /// Serve the process that started us, and exit when it closes our input.
    #[arg(long, hide = true)]
    child: bool,
}

/// Jobs that wait for their second link, by ticket.
type Waiting = Mutex<HashMap<u64, SyncSender<Link>>>;

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let mut listener = Listener::bind(&arguments.listen)
        .with_context(|| format!("--listen {}", arguments.listen))?
        .serving(Service::Both);
    writeln!(std::io::stdout(), "{LISTENING}{}", listener.local_addr())?;
    if arguments.child {
        std::thread::spawn(|| {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            std::process::exit(0);
        });
    }

    let waiting = Arc::new(Waiting::default());
    loop {
        let Some(arrival) = listener.next(Duration::MAX)? else { continue };
        let (running, waiting) = (Arc::strong_count(&waiting), waiting.clone());
        match arrival {
            Arrival::Link(mut link) if running > MAX_LINKS => link.decline("the server is busy"),
            Arrival::Link(link) => spawn(link.peer_addr(), waiting, |waiting| serve(link, waiting)),
            // Even refusing a channel takes a thread.
            Arrival::Standby(_) if running > 2 * MAX_LINKS => {}
            Arrival::Standby(standby) => {
                spawn(standby.peer_addr, waiting, move |_| {
                    channel::answer(standby, running > MAX_LINKS)
                });
            }
            _ => {}
        }
    }
}

fn spawn(
    peer: SocketAddr,
    waiting: Arc<Waiting>,
    work: impl FnOnce(&Waiting) -> Result<()> + Send + 'static,
) {
    std::thread::spawn(move || {
        if let Err(error) = work(&waiting) {
            eprintln!("slipring: serving {peer}: {error:#}");
        }
    });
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
