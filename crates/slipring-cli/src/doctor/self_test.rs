//! Moving checked bytes through one port by each operation that Slipring uses, from this process to itself.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use slipring_fabric::{
    Access, Capabilities, Depths, Domain, Event, Failure, Memory, Op, QueueId, Region, Remote, Work,
};
use slipring_link::{AnyProvider, Options, QueueMaker, Sizes};

use super::facts::{Check, Operation, Outcome};

/// Several packets at any MTU.
const BYTES: usize = 16 << 10;
const RING_SLOTS: usize = 4;
const DEPTHS: Depths = Depths { send: 8, receive: 2 };
/// Longer than an adapter retries, so that its own verdict comes first.
const PATIENCE: Duration = Duration::from_secs(5);

/// Tries each operation on `port`, with queue pairs of its own, since a failure ends those.
pub(super) fn run(options: &Options, port: &str) -> Vec<Check> {
    let options = options.clone().verbs(|verbs| verbs.device(port));
    let mut checks = Vec::new();
    for operation in Operation::ALL {
        let result = Loopback::open(&options).and_then(|mut loopback| loopback.try_out(operation));
        let outcome = result.unwrap_or_else(|error| Outcome::Failed(format!("{error:#}")));
        // If the first fails, the others would for the same cause.
        let is_hopeless = checks.is_empty() && matches!(outcome, Outcome::Failed(_));
        checks.push(Check { port: port.into(), operation, outcome });
        if is_hopeless {
            break;
        }
    }
    checks
}

fn random_bytes() -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::u8(1..)).take(BYTES).collect()
}

fn contents(region: &Region) -> Vec<u8> {
    region.memory().view(0, region.memory().len()).to_vec()
}

fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt()? {
            return Ok(value);
        }
        ensure!(Instant::now() < deadline, "{what} did not come in {PATIENCE:?}");
        std::thread::sleep(Duration::from_micros(100));
    }
}

struct End {
    domain: Domain<AnyProvider>,
    queue: QueueId,
}

impl End {
    fn region(&mut self, bytes: &[u8], access: Access) -> Result<Region> {
        let is_relayed = self.domain.capabilities().relayed;
        let memory = if is_relayed { Memory::lendable } else { Memory::new }(bytes.len())?;
        memory.write(0, bytes);
        Ok(self.domain.register(memory, access)?)
    }

    /// Waits for its next completion.
    fn complete(&mut self) -> Result<Result<(), Failure>> {
        let event = wait_for("a completion", || {
            self.domain.inspect()?;
            Ok(self.domain.poll()?)
        })?;
        Ok(match event {
            Event::Failed { cause, .. } | Event::Broken { cause, .. } => Err(cause),
            _ => Ok(()),
        })
    }

    /// Posts `works`, and waits until the peer's adapter has taken or refused them.
    fn run(&mut self, works: &[Work]) -> Result<Result<(), Failure>> {
        // On iWARP only a READ completes after it has arrived, so an empty one follows anything else.
        let mut works = works.to_vec();
        if !works.last().is_some_and(|work| work.op.fetches()) {
            let is_acknowledged = self.domain.capabilities().acknowledged;
            works.push(Work::new(
                if is_acknowledged { Op::Write } else { Op::Read }(Remote::default()),
                None,
            ));
        }
        works.iter_mut().rev().take(1).for_each(|last| last.signaled = true);
        ensure!(self.domain.post(self.queue, &works)? == works.len(), "the queue pair is full");
        self.complete()
    }
}

/// Two connected ends on one port. `near` acts on `far`.
struct Loopback {
    near: End,
    far: End,
}

impl Loopback {
    fn open(options: &Options) -> Result<Self> {
        let sizes = Sizes { completions: 32, shared_receives: false, cached_queues: 0 };
        let open = || QueueMaker::open(options, Ipv4Addr::LOCALHOST.into(), sizes);
        let ((near, near_maker), (far, far_maker)) = (open()?, open()?);
        let offered = near_maker.prepare(DEPTHS, None)?;
        let answered = far_maker.prepare(DEPTHS, Some(offered.offer()))?;
        let mut pending = Some((offered, answered));
        let (ours, theirs) = wait_for("the connection", || {
            let Some((ours, theirs)) = pending.take() else { return Ok(None) };
            let ours = ours.join(theirs.offer())?;
            let theirs = theirs.join(ours.offer())?;
            pending = Some((ours, theirs));
            Ok(pending.take_if(|(ours, theirs)| ours.is_connected() && theirs.is_connected()))
        })?;
        let end = |mut provider: AnyProvider, queue| {
            let queue = provider.add(queue)?;
            let mut domain = Domain::new(provider);
            domain.adopt(queue, DEPTHS);
            anyhow::Ok(End { domain, queue })
        };
        let mut loopback = Self { near: end(near, ours)?, far: end(far, theirs)? };
        // On iWARP the far end can post nothing before this.
        loopback.near.run(&[])??;
        Ok(loopback)
    }

    fn try_out(&mut self, operation: Operation) -> Result<Outcome> {
        let Capabilities { remote_reads, memory_windows, atomics, .. } =
            *self.far.domain.capabilities();
        match operation {
            Operation::Read if !remote_reads => return Ok(Outcome::NotOffered),
            Operation::Window if !memory_windows => return Ok(Outcome::NotOffered),
            Operation::Atomic if !atomics => return Ok(Outcome::NotOffered),
            Operation::Send => self.send()?,
            Operation::Ring => self.ring()?,
            Operation::Read => self.read()?,
            Operation::Write => _ = self.write()?,
            Operation::Atomic => self.add()?,
            Operation::Window => self.window()?,
            Operation::Revocation => self.revoke()?,
        }
        Ok(Outcome::Passed)
    }

    /// Posts `works`, which end with a SEND or an immediate, and returns when that has been received into `buffer`.
    fn deliver(&mut self, works: &[Work], buffer: &Region) -> Result<()> {
        self.far.domain.post_receive(self.far.queue, buffer.local(0, buffer.memory().len()), 0)?;
        if self.far.domain.capabilities().relayed {
            // Under a broker, the receive is sure to be in place only after a later request has left.
            self.far.run(&[])??;
        }
        self.near.run(works)??;
        Ok(self.far.complete()??)
    }

    fn send(&mut self) -> Result<()> {
        let source = self.near.region(&random_bytes(), Access::empty())?;
        let buffer = self.far.region(&[0; BYTES], Access::LOCAL_WRITE)?;
        self.deliver(&[Work::new(Op::Send, source.local(0, BYTES))], &buffer)?;
        ensure!(contents(&buffer) == contents(&source), "the bytes arrived changed");
        Ok(())
    }

    /// A WRITE must be whole when the tail behind it is received. That is a SEND in a channel's ring, and in a bare ring an
    /// immediate where the adapter has those.
    fn ring(&mut self) -> Result<()> {
        let source = self.near.region(&[0; BYTES], Access::empty())?;
        let ring = self.far.region(&[0; RING_SLOTS * BYTES], Access::REMOTE_WRITE)?;
        let tail = self.far.region(&[0; 8], Access::LOCAL_WRITE)?;
        for turn in 0..2 * RING_SLOTS {
            let offset = turn % RING_SLOTS * BYTES;
            let announcement =
                match turn >= RING_SLOTS && self.near.domain.capabilities().immediate_data {
                    true => Work::new(Op::WriteImmediate(ring.remote(), 0), None),
                    false => Work::new(Op::Send, source.local(0, 8)),
                };
            source.memory().write(0, &random_bytes());
            let write = Work::new(Op::Write(ring.remote().at(offset)), source.local(0, BYTES));
            self.deliver(&[write, announcement], &tail)?;
            let is_whole = ring.memory().view(offset, BYTES).to_vec() == contents(&source);
            ensure!(is_whole, "a WRITE was not whole when the tail behind it arrived");
        }
        Ok(())
    }

    fn read(&mut self) -> Result<()> {
        let source = self.far.region(&random_bytes(), Access::REMOTE_READ)?;
        let buffer = self.near.region(&[0; BYTES], Access::REMOTE_WRITE)?;
        self.near.run(&[Work::new(Op::Read(source.remote()), buffer.local(0, BYTES))])??;
        ensure!(contents(&buffer) == contents(&source), "the bytes arrived changed");
        Ok(())
    }

    /// Writes fresh bytes to `at`, and waits until they show in `target`.
    fn write_to(&mut self, at: Remote, target: &Region) -> Result<()> {
        let source = self.near.region(&random_bytes(), Access::empty())?;
        self.near.run(&[Work::new(Op::Write(at), source.local(0, BYTES))])??;
        wait_for("the written bytes", || Ok((contents(target) == contents(&source)).then_some(())))
    }

    fn write(&mut self) -> Result<Region> {
        let target = self.far.region(&[0; BYTES], Access::REMOTE_WRITE)?;
        self.write_to(target.remote(), &target).map(|()| target)
    }

    fn add(&mut self) -> Result<()> {
        let word = self.far.region(&40_u64.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
        let old = self.near.region(&[0; 8], Access::LOCAL_WRITE)?;
        for expected in [40, 42] {
            self.near.run(&[Work::new(Op::FetchAdd(word.remote(), 2), old.local(0, 8))])??;
            let found = old.memory().observe(0);
            ensure!(found == expected, "the word held {found:#x} and not {expected:#x}");
        }
        Ok(())
    }

    fn require_refusal(&mut self, at: Remote, target: &Region) -> Result<()> {
        let (before, source) =
            (contents(target), self.near.region(&random_bytes(), Access::empty())?);
        let result = self.near.run(&[Work::new(Op::Write(at), source.local(0, BYTES))])?;
        ensure!(result.is_err() && contents(target) == before, "a revoked key still worked");
        match result {
            // iWARP just ends the connection.
            Err(cause)
                if cause != Failure::RemoteAccess
                    && self.near.domain.capabilities().acknowledged =>
            {
                Err(cause.into())
            }
            _ => Ok(()),
        }
    }

    fn window(&mut self) -> Result<()> {
        let target = self.far.region(&[0; BYTES], Access::LOCAL_WRITE | Access::BIND)?;
        let End { domain, queue } = &mut self.far;
        let window = domain.bind(*queue, target.local(0, BYTES), Access::REMOTE_WRITE, 0)?;
        self.far.complete()??;
        self.write_to(window, &target)?;
        self.far.domain.unbind(self.far.queue, window.key, 0)?;
        self.far.complete()??;
        self.require_refusal(window, &target)
    }

    fn revoke(&mut self) -> Result<()> {
        let target = self.write()?;
        self.far.domain.deregister(&target)?;
        self.require_refusal(target.remote(), &target)
    }
}
