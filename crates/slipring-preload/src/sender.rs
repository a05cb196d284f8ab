//! Applying the policy to each thread. We start no thread in the program, so its own threads read the rules as they post.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use slipring_fabric::{Checkpoint, OwningProcess, PerProcess, Result};
use slipring_policy::{Account, Batch, Rule, Store, Verdict};

/// How often the rules are read, at most.
const REFRESHES_PER_SECOND: i64 = 5;
/// A shorter wait is spun, since sleeping would take longer.
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);

/// Requests behind one doorbell.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Post {
    requests: usize,
    bytes: usize,
    /// The id of the last that is signaled.
    signaled: Option<u64>,
}

impl Post {
    pub(crate) const EMPTY: Self = Self { requests: 0, bytes: 0, signaled: None };

    pub(crate) fn add(&mut self, bytes: usize, signaled: Option<u64>) {
        *self = Self {
            requests: self.requests + 1,
            bytes: self.bytes + bytes,
            signaled: signaled.or(self.signaled),
        };
    }
}

struct Process {
    account: Account,
    /// It is an error if `SLIPRING_POLICY` makes no sense.
    store: Result<Option<Store>>,
    refresh_period: AtomicI64,
}

fn refresh_period() -> i64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec * REFRESHES_PER_SECOND + time.tv_nsec / (1_000_000_000 / REFRESHES_PER_SECOND)
}

impl Process {
    fn current() -> &'static Self {
        static CURRENT: PerProcess<OnceLock<Process>> = PerProcess::new();
        CURRENT.get().get_or_init(|| {
            let store = Store::from_env();
            let account = Account::fixed(Rule::default());
            if let Ok(Some(store)) = &store {
                account.refresh(store);
            }
            Self { account, store, refresh_period: refresh_period().into() }
        })
    }

    fn keep_current(&self) {
        let now = refresh_period();
        if self.refresh_period.load(Relaxed) != now
            && self.refresh_period.swap(now, Relaxed) != now
            && let Ok(Some(store)) = &self.store
        {
            self.account.refresh(store);
        }
    }
}

struct Sender {
    process: &'static Process,
    checkpoint: Checkpoint,
    owner: OwningProcess,
}

impl Sender {
    fn new() -> Self {
        let process = Process::current();
        let checkpoint = Checkpoint::new(Some(Box::new(process.account.gate(None))));
        Self { process, checkpoint, owner: OwningProcess::current() }
    }
}

thread_local! {
    static SENDER: RefCell<Option<Sender>> = const { RefCell::new(None) };
}

/// Does nothing in a thread that is ending, or in a signal handler that has interrupted it.
fn with_sender(act: impl FnOnce(&mut Option<Sender>)) {
    let _ = SENDER.try_with(|sender| sender.try_borrow_mut().map(|mut sender| act(&mut sender)));
}

/// A program's ids have no order, so the checkpoint is told that each request is the only one of its queue.
fn request_id(queue_number: u32, id: u64) -> (u64, u64) {
    (id ^ u64::from(queue_number) << 40, 0)
}

/// Waits until the policy lets `post` go.
pub(crate) fn admit(queue_number: u32, post: Post) {
    with_sender(|sender| {
        sender.take_if(|sender| !sender.owner.is_current());
        let Sender { process, checkpoint, .. } = sender.get_or_insert_with(Sender::new);
        loop {
            process.keep_current();
            let Verdict::NotBefore(time) = checkpoint.admit(Batch::new(post.requests, post.bytes))
            else {
                break;
            };
            while let Some(left) = time.checked_duration_since(Instant::now()) {
                if left >= SHORTEST_SLEEP {
                    std::thread::sleep(left)
                } else {
                    std::hint::spin_loop()
                }
            }
        }
        if let Some(id) = post.signaled {
            checkpoint.posted(request_id(queue_number, id), Instant::now);
        }
    });
}

pub(crate) fn complete(queue_number: u32, id: u64) {
    with_sender(|sender| {
        if let Some(sender) = sender {
            sender.checkpoint.completed(request_id(queue_number, id), Instant::now);
        }
    });
}

/// Fails while the rules cannot be used.
pub(crate) fn check_rules() -> Result<(), String> {
    let process = Process::current();
    process.keep_current();
    process.store.as_ref().map_err(ToString::to_string)?;
    process.account.check().map_err(|error| error.to_string())
}

/// Fails unless the rules allow this peer. An InfiniBand path with no GID has no address.
pub(crate) fn check_peer(peer: Option<IpAddr>) -> Result<(), String> {
    check_rules()?;
    let account = &Process::current().account;
    match peer {
        Some(peer) if !account.permits(peer) => Err(format!("the policy denies the peer {peer}")),
        None if !account.permits_unknown() => {
            Err("the policy allows only listed peers, and this path has no GID".into())
        }
        _ => Ok(()),
    }
}
