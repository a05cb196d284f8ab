//! `slipring broker`: relaying for processes that have no access to the adapters.

use std::path::PathBuf;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use slipring_broker::{Broker, DEFAULT_SOCKET, Limits};
use slipring_verbs::Settings;

use crate::size;

pub(crate) const EXAMPLES: &str = "\
A Slipring program that cannot open /dev/infiniband finds the default socket by itself, and another
through SLIPRING_BROKER. `slipring policy` sets the tenants' rules. SLIPRING_DEVICE, SLIPRING_GID and
SLIPRING_TRAFFIC_CLASS are the broker's to set. Run it in the host's PID and cgroup namespaces.

The quotas are for each user in each service or container. Tenants trust a broker that runs as root
or as their own user, or else in a folder that only its user can write.

Examples:
  sudo slipring broker
  sudo SLIPRING_DEVICE=mlx5_1 slipring broker --socket /run/tenants/broker --memory 4G";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Where to listen. Every user who can reach its folder is admitted.
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// The memory that each user of a service may have pinned.
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size::parse)]
    memory: usize,
    /// The queue pairs that each user of a service may have.
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().queue_pairs)]
    queue_pairs: usize,
    /// The connections that each user of a service may have. A program needs one for each port and worker thread.
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().connections)]
    connections: usize,
    /// Let peers READ tenants' memory. It is faster for large messages, but no limit sees it.
    #[arg(long)]
    remote_reads: bool,
    /// Say where it listens as JSON.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    // It holds descriptors and pins memory for everyone.
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        setrlimit(resource, Rlimit { current: maximum, maximum })?;
    }
    let mut limits = Limits::default();
    (limits.memory_bytes, limits.queue_pairs) = (arguments.memory, arguments.queue_pairs);
    (limits.connections, limits.remote_reads) = (arguments.connections, arguments.remote_reads);
    let settings = Settings::from_env()?;
    settings.check()?;
    let broker = Broker::bind(&arguments.socket, settings, crate::policy::store()?, limits)?;
    crate::announce::announce(
        arguments.json,
        &[("listening", arguments.socket.display().to_string())],
    )?;
    broker.run()
}
