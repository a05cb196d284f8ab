//! Moving checked bytes through one port by each operation that Slipring uses, from this process to itself.

use std::net::Ipv4Addr;
use std::time::Duration;

use slipring_fabric::loopback::{End, Pair, Wait, contents};
use slipring_fabric::{
    Access, Capabilities, Failure, Op, ProtectionDomainId, Region, Remote, Work,
};
use slipring_link::{AnyProvider, Options, QueueMaker, Sizes};

use super::facts::{Cause, Check, Fault, Operation, Outcome};

type Result<T, E = Fault> = std::result::Result<T, E>;

/// Several packets at any MTU.
const BYTES: usize = 16 << 10;
const RING_SLOTS: usize = 4;
/// Longer than an adapter retries, so that its own verdict comes first.
const PATIENCE: Duration = Duration::from_secs(5);

/// Tries each operation on `port`, with queue pairs of its own, since a failure ends those.
pub(super) fn run(options: &Options, port: &str) -> Vec<Check> {
    let options = options.clone().verbs(|verbs| verbs.device(port));
    let mut checks = Vec::new();
    for operation in Operation::ALL {
        let result = Loopback::open(&options).and_then(|mut loopback| loopback.try_out(operation));
        let outcome = result.unwrap_or_else(Outcome::Failed);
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

fn require(holds: bool, complaint: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(Fault::new(Cause::Other, complaint)) }
}

fn region(end: &mut End<AnyProvider>, bytes: &[u8], access: Access) -> Result<Region> {
    Ok(end.try_region_in(ProtectionDomainId::FIRST, bytes, access)?)
}

/// Waits for the completion that `end` expects, and says how that work has ended.
fn complete(end: &mut End<AnyProvider>) -> Result<Result<(), Failure>> {
    let wait = Wait::new("a completion", PATIENCE);
    end.events.clear();
    while end.events.is_empty() {
        wait.pause()?;
        end.domain.inspect()?;
        end.try_drain()?;
    }
    Ok(end.failure().map_or(Ok(()), Err))
}

/// Posts `works`, and waits until the peer's adapter has taken or refused them.
fn carry_out(end: &mut End<AnyProvider>, works: &[Work]) -> Result<Result<(), Failure>> {
    end.post_confirmed(works)?;
    complete(end)
}

/// Sends a request that moves nothing.
fn probe(end: &mut End<AnyProvider>) -> Result<()> {
    Ok(carry_out(end, &[Work::new(Op::Write(Remote::default()), None)])??)
}

/// Two connected ends on one port. `near` acts on `far`.
struct Loopback {
    near: End<AnyProvider>,
    far: End<AnyProvider>,
}

impl Loopback {
    fn open(options: &Options) -> Result<Self> {
        let sizes = Sizes { completions: 32, shared_receives: false, cached_queues: 0 };
        let open = || QueueMaker::open(options, Ipv4Addr::LOCALHOST.into(), sizes);
        let Pair { mut near, far } = Pair::connect_within(PATIENCE, [open()?.0, open()?.0])?;
        // On iWARP the far end can post nothing before this.
        probe(&mut near)?;
        Ok(Self { near, far })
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
            probe(&mut self.far)?;
        }
        carry_out(&mut self.near, works)??;
        Ok(complete(&mut self.far)??)
    }

    fn send(&mut self) -> Result<()> {
        let source = region(&mut self.near, &random_bytes(), Access::empty())?;
        let buffer = region(&mut self.far, &[0; BYTES], Access::LOCAL_WRITE)?;
        self.deliver(&[Work::new(Op::Send, source.local(0, BYTES))], &buffer)?;
        require(contents(&buffer) == contents(&source), "the bytes arrived changed")
    }

    /// A WRITE must be whole when the tail behind it is received. That is a SEND in a channel's ring, and in a bare ring an
    /// immediate where the adapter has those.
    fn ring(&mut self) -> Result<()> {
        let source = region(&mut self.near, &[0; BYTES], Access::empty())?;
        let ring = region(&mut self.far, &[0; RING_SLOTS * BYTES], Access::REMOTE_WRITE)?;
        let tail = region(&mut self.far, &[0; 8], Access::LOCAL_WRITE)?;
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
            require(is_whole, "a WRITE was not whole when the tail behind it arrived")?;
        }
        Ok(())
    }

    fn read(&mut self) -> Result<()> {
        let source = region(&mut self.far, &random_bytes(), Access::REMOTE_READ)?;
        let buffer = region(&mut self.near, &[0; BYTES], Access::REMOTE_WRITE)?;
        carry_out(
            &mut self.near,
            &[Work::new(Op::Read(source.remote()), buffer.local(0, BYTES))],
        )??;
        require(contents(&buffer) == contents(&source), "the bytes arrived changed")
    }

    /// Writes fresh bytes to `at`, and waits until they show in `target`.
    fn write_to(&mut self, at: Remote, target: &Region) -> Result<()> {
        let source = region(&mut self.near, &random_bytes(), Access::empty())?;
        carry_out(&mut self.near, &[Work::new(Op::Write(at), source.local(0, BYTES))])??;
        let wait = Wait::new("the written bytes", PATIENCE);
        while contents(target) != contents(&source) {
            wait.pause()?;
        }
        Ok(())
    }

    fn write(&mut self) -> Result<Region> {
        let target = region(&mut self.far, &[0; BYTES], Access::REMOTE_WRITE)?;
        self.write_to(target.remote(), &target).map(|()| target)
    }

    fn add(&mut self) -> Result<()> {
        let word = region(&mut self.far, &40_u64.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
        let old = region(&mut self.near, &[0; 8], Access::LOCAL_WRITE)?;
        for expected in [40, 42] {
            carry_out(
                &mut self.near,
                &[Work::new(Op::FetchAdd(word.remote(), 2), old.local(0, 8))],
            )??;
            let found = old.memory().observe(0);
            require(found == expected, format!("the word held {found:#x} and not {expected:#x}"))?;
        }
        Ok(())
    }

    fn require_refusal(&mut self, at: Remote, target: &Region) -> Result<()> {
        let (before, source) =
            (contents(target), region(&mut self.near, &random_bytes(), Access::empty())?);
        let result =
            carry_out(&mut self.near, &[Work::new(Op::Write(at), source.local(0, BYTES))])?;
        if result.is_ok() || contents(target) != before {
            return Err(Fault::new(Cause::RevokedKeyWorks, "a revoked key still worked"));
        }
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
        let target = region(&mut self.far, &[0; BYTES], Access::LOCAL_WRITE | Access::BIND)?;
        let End { domain, queue, .. } = &mut self.far;
        let window = domain.bind(*queue, target.local(0, BYTES), Access::REMOTE_WRITE, 0)?;
        complete(&mut self.far)??;
        self.write_to(window, &target)?;
        self.far.domain.unbind(self.far.queue, window.key, 0)?;
        complete(&mut self.far)??;
        self.require_refusal(window, &target)
    }

    fn revoke(&mut self) -> Result<()> {
        let target = self.write()?;
        self.far.domain.deregister(&target)?;
        self.require_refusal(target.remote(), &target)
    }
}
