//! Settings for listening and connecting.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use slipring_channel::runtime::Policies;
use slipring_channel::{Config, Error, Options};

use crate::policy::{Batch, Policy, Verdict};
use crate::{FabricError, Key, Transport};

/// A write of up to this much is taken whole, as one message.
pub(crate) const WHOLE_WRITE_BYTES: usize = 64 << 10;
/// What a peer takes unread. Linux's defaults take a little over 4 MiB.
const WINDOW_BYTES: usize = 5 << 20;

/// Listens and connects with settings other than the defaults.
///
/// What is not set here comes from the `SLIPRING_` environment variables. A value that is out of range
/// is refused by [`bind`](Self::bind) and [`connect`](Self::connect).
///
/// ```
/// use std::time::Duration;
///
/// use slipring::{Builder, Key, Transport};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let builder = Builder::new()
///     .transport(Transport::Tcp)
///     .key(Key::new(b"sixteen or more random bytes")?)
///     .connect_timeout(Duration::from_secs(2));
/// let listener = builder.bind("127.0.0.1:0").await?;
/// let stream = builder.connect(listener.local_addr()?).await?;
/// assert_eq!(stream.transport(), Transport::Tcp);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct Builder {
    transport: Option<Option<Transport>>,
    device: Option<String>,
    rails: Option<usize>,
    queue_pairs: Option<usize>,
    key: Option<Key>,
    traffic_class: Option<u8>,
    connect_timeout: Option<Duration>,
    peer_timeout: Option<Duration>,
    linger: Option<Duration>,
    memory_budget: Option<usize>,
    max_message_bytes: Option<usize>,
    spin: Option<Duration>,
    policies: Policies,
    last_word: Option<Change>,
    pub(crate) plain_tcp: bool,
}

/// The user's own change to the settings. Only its clones equal it.
#[derive(Clone)]
struct Change(Arc<dyn Fn(Config) -> Config + Send + Sync>);

impl PartialEq for Change {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the program's own")
    }
}

/// `target`, changed if there is a `value`.
fn set<T, V>(target: T, value: Option<V>, change: impl FnMut(T, V) -> T) -> T {
    value.into_iter().fold(target, change)
}

impl Builder {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Requires one transport, or with `None` takes the best that works and moves when it breaks.
    pub fn transport(self, transport: impl Into<Option<Transport>>) -> Self {
        Self { transport: Some(transport.into()), ..self }
    }

    /// Uses this adapter, such as `mlx5_0`, or with a port `mlx5_0:2`, or those of a list such as `mlx5_0,mlx5_3`.
    pub fn device(self, device: impl Into<String>) -> Self {
        Self { device: Some(device.into()), ..self }
    }

    /// Lets a stream use up to this many ports at once, from 1 to 8. The default is 2, or as many as
    /// [`device`](Self::device) names if that is more.
    pub fn rails(self, rails: usize) -> Self {
        Self { rails: Some(rails), ..self }
    }

    /// Gives each stream that we connect this many queue pairs on each port, from 1 to 8. Default 1.
    pub fn queue_pairs(self, queue_pairs: usize) -> Self {
        Self { queue_pairs: Some(queue_pairs), ..self }
    }

    /// Admits only peers that hold `key`. Make it once and clone it, so that streams can share buffers.
    pub fn key(self, key: Key) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Marks RDMA packets with four times this DSCP. It must match the network's lossless class.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class: Some(traffic_class), ..self }
    }

    /// Limits the handshake with each address. Default 10 s.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    /// Gives up on a peer whose process is silent for this long, as when it is stopped. At least 3 s. By default such a
    /// peer is kept, as with TCP, and only a host that is unreachable for 10 s is given up. This sets that time too.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// Limits how long a dropped stream goes on trying to deliver, and so how long it can hold up the process's exit. By
    /// default it goes on for as long as the peer lives.
    pub fn linger(self, linger: Duration) -> Self {
        Self { linger: Some(linger), ..self }
    }

    /// Bounds what peers can make the process hold, by slowing them down. Default 1 GiB, or a quarter of the process's
    /// limit on memory if that is less.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// Limits a message, and an RPC's request or reply. From 64 KiB to 2 GiB. The smaller of the two ends'
    /// limits holds. Default 64 MiB.
    pub fn max_message_bytes(self, bytes: usize) -> Self {
        Self { max_message_bytes: Some(bytes), ..self }
    }

    /// After traffic, polls for more for up to this long before sleeping, as long as that pays. Zero
    /// trades latency for CPU time. Default 200 µs.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin: Some(spin), ..self }
    }

    /// Gives each stream the policy that `make` returns for its peer, in place of the host's, and its remote memory
    /// another. That of a plain TCP stream is only asked whether it may connect. Set it once and clone the builder, so that streams can share buffers.
    ///
    /// ```
    /// use slipring::policy::{Account, Rule};
    ///
    /// let mut rule = Rule::default();
    /// rule.rate = Some("200Mbit".parse()?);
    /// let backups = Account::fixed(rule);
    /// let builder = slipring::Builder::new().policy(move |peer| backups.gate(peer));
    /// # Ok::<(), slipring::policy::Error>(())
    /// ```
    pub fn policy<P: Policy + 'static>(
        self,
        make: impl Fn(IpAddr) -> P + Send + Sync + 'static,
    ) -> Self {
        Self { policies: Policies::new(make), ..self }
    }

    /// Also talks to peers that do not have Slipring. [`Stream::is_plain`](crate::Stream::is_plain) tells which those are. They can prove no
    /// [`key`](Self::key), so with one, binding and connecting fail. Default off.
    ///
    /// A listener then serves plain TCP clients on its port. One that waits for the server to speak first
    /// is accepted after a second.
    ///
    /// A client whose greeting is not understood, or not answered in half a second, connects again as plain TCP, unless it
    /// requires shared memory or verbs. So the server first sees one or two connections with nonsense on them. The process
    /// remembers the address, and tries a greeting there again once a minute.
    pub fn plain_tcp(self, allowed: bool) -> Self {
        Self { plain_tcp: allowed, ..self }
    }

    /// Reaches the settings that have no method here. `change` is given all that the environment and the other methods have set.
    /// Set it once and clone the builder, so that streams can share buffers.
    ///
    /// ```
    /// let builder = slipring::Builder::new().config(|config| {
    ///     config.shared_receives(true).tuning(|tuning| tuning.window_bytes(16 << 20))
    /// });
    /// ```
    pub fn config(self, change: impl Fn(Config) -> Config + Send + Sync + 'static) -> Self {
        Self { last_word: Some(Change(Arc::new(change))), ..self }
    }

    pub(crate) fn settle(&self) -> io::Result<Settings> {
        let options = Options::from_env().map_err(Error::from)?.verbs(|verbs| {
            let verbs = set(verbs, self.device.as_ref(), |verbs, name| verbs.device(name));
            set(verbs, self.traffic_class, |verbs, class| verbs.traffic_class(class))
        });
        let options =
            set(options.policies(self.policies.clone()), self.transport, Options::transport);
        let options = set(options, self.rails, Options::rails);
        let options = set(options, self.queue_pairs, Options::queue_pairs);
        let options = set(options, self.key.clone(), Options::key);
        let options = set(options, self.connect_timeout, Options::connect_timeout);
        let config = set(Config::default(), self.memory_budget, Config::memory_budget);
        let config = set(config, self.max_message_bytes, Config::max_message_bytes)
            .options(|_| options)
            .tuning(|tuning| {
                tuning
                    .least_window_bytes(WINDOW_BYTES)
                    .peer_timeout(self.peer_timeout)
                    .linger(self.linger)
            });
        let config = set(config, self.last_word.as_ref(), |config, change| change.0(config));
        let config = config.carrying_streams();
        let (options, max_message_bytes) = config.parts();
        if max_message_bytes < WHOLE_WRITE_BYTES {
            let why =
                format!("max_message_bytes is {max_message_bytes}, but must be 64 KiB or more");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        let spin = self.spin.unwrap_or(Duration::from_micros(200));
        Ok(Settings { options: options.clone(), config, max_message_bytes, spin })
    }
}

/// A builder, with the environment and the defaults filled in.
#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) options: Options,
    pub(crate) config: Config,
    pub(crate) max_message_bytes: usize,
    pub(crate) spin: Duration,
}

impl Settings {
    /// Fails if the policy denies `peer`. A plain TCP stream is asked nothing more, since the kernel carries its bytes.
    pub(crate) fn check_plain_peer(&self, peer: IpAddr) -> io::Result<()> {
        let policy = self.options.policy_for(peer, false).map_err(Error::from)?;
        if policy.is_some_and(|mut policy| policy.admit(Batch::new(0, 0)) == Verdict::Deny) {
            return Err(Error::from(FabricError::Denied).into());
        }
        Ok(())
    }
}
