//! `slipring far`: a memory server, and a file system and a disk on its memory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use slipring_far::{Disk, Mount};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::announce::announce;
use crate::size;

pub(crate) const EXAMPLES: &str = "\
The memory is volatile: it is lost when the server or its client stops.

Examples:
  slipring far serve --capacity 64G --listen 0.0.0.0:7472
  slipring far mount --server a:7472 /mnt/far
  slipring far disk --server a:7472 --server b:7472 --size 16G --socket /run/far.sock --swap
  nbd-client -unix /run/far.sock /dev/nbd0 && mkswap /dev/nbd0 && swapon /dev/nbd0";

const SERVE_EXAMPLES: &str = "\
Examples:
  slipring far serve --capacity 64G --listen 0.0.0.0:7472
  slipring far serve --capacity 512M --listen 127.0.0.1:0 --json";

const MOUNT_EXAMPLES: &str = "\
Examples:
  slipring far mount --server a:7472 /mnt/far";

const DISK_EXAMPLES: &str = "\
Examples:
  slipring far disk --server a:7472 --size 16G --socket /run/far.sock
  slipring far disk --server a:7472 --server b:7472 --size 16G --socket /run/far.sock --swap";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one line of JSON when ready.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Lend this host's memory.
    #[command(after_help = SERVE_EXAMPLES)]
    Serve {
        /// Where to listen. Without SLIPRING_KEY_FILE, anyone who reaches it is served.
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7472")]
        listen: String,
        /// The most to lend, such as 512M or 64G.
        #[arg(long, value_name = "BYTES", value_parser = size::parse)]
        capacity: usize,
    },
    /// Mount an empty file system on a server's memory, until it is unmounted or this is stopped.
    #[command(after_help = MOUNT_EXAMPLES)]
    Mount {
        /// The memory server.
        #[arg(long, value_name = "HOST:PORT")]
        server: String,
        /// Where to mount it.
        folder: PathBuf,
    },
    /// Serve a block device on a server's memory, by NBD.
    #[command(after_help = DISK_EXAMPLES)]
    Disk {
        /// The memory server. Name two for a mirror, which works while either does.
        #[arg(long, value_name = "HOST:PORT", required = true)]
        server: Vec<String>,
        /// Its size, a multiple of 4k.
        #[arg(long, value_name = "BYTES", value_parser = size::parse)]
        size: usize,
        /// The Unix socket to create for NBD clients. Only this user can open it.
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
        /// Keep this process from ever waiting for the disk itself, which swapping on it requires. Needs root.
        #[arg(long)]
        swap: bool,
    },
}

pub(crate) fn run(Arguments { command, json }: Arguments) -> Result<()> {
    if matches!(command, Command::Disk { swap: true, .. }) {
        // Before any thread starts, since threads inherit it.
        rustix::process::configure_io_flusher_behavior(true)
            .context("--swap needs root, to be exempt from reclaim")?;
        mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT)
            .context("--swap cannot lock this process's memory")?;
    }
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if !matches!(command, Command::Serve { .. }) {
        builder.worker_threads(1);
    }
    let runtime = builder.enable_all().build()?;
    runtime.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            result = work(command, json) => result,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}

async fn work(command: Command, json: bool) -> Result<()> {
    match command {
        Command::Serve { listen, capacity } => {
            let files = getrlimit(Resource::Nofile);
            let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
            let listener = slipring::Listener::bind(&listen)
                .await
                .with_context(|| format!("--listen {listen}"))?;
            announce(json, &[("listening", listener.local_addr()?.to_string())])?;
            let _running =
                slipring::rpc::Server::new(slipring_far::router(capacity as u64)).spawn(listener);
            std::future::pending().await
        }
        Command::Mount { server, folder } => {
            let mut mount = Mount::new(&server, &folder).await?;
            announce(json, &[("mounted", folder.display().to_string())])?;
            Ok(mount.unmounted().await?)
        }
        Command::Disk { server, size, socket, .. } => {
            let (listener, _socket) = Socket::bind(&socket)?;
            let disk = Disk::connect(&server, size as u64).await?;
            announce(json, &[("listening", socket.display().to_string())])?;
            // With no copy left it stays, to answer EIO.
            tokio::join!(disk.watch(), tokio::spawn(accept(listener, disk.clone()))).1?
        }
    }
}

async fn accept(listener: UnixListener, disk: Disk) -> Result<()> {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Descriptors have run out, which the clients that we have must survive.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        let disk = disk.clone();
        tokio::spawn(async move {
            disk.serve(stream)
                .await
                .inspect_err(|error| eprintln!("slipring: serving an NBD client: {error}"))
        });
    }
}

/// A socket's file, which is removed when this is dropped.
struct Socket<'a>(&'a Path);

impl<'a> Socket<'a> {
    fn bind(path: &'a Path) -> Result<(UnixListener, Self)> {
        let old = rustix::process::umask(Mode::RWXG | Mode::RWXO);
        let listener = UnixListener::bind(path);
        rustix::process::umask(old);
        let hint = || {
            format!(
                "--socket {}{}",
                path.display(),
                if path.exists() { " exists; remove it if nothing uses it" } else { "" }
            )
        };
        Ok((listener.with_context(hint)?, Self(path)))
    }
}

impl Drop for Socket<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.0);
    }
}
