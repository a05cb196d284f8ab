//! The loop that carries a tenant's requests to the adapter, and its events back.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use slab::Slab;
use slipring_fabric::{
    Access, Domain, Error, Event, Local, Memory, ProtectionDomainId, Provider, Result, SpinPolicy,
};
use slotmap::Key;

use super::Adapters;
use super::pending::PendingQueues;
use super::region::TenantRegion;
use super::send_queues::SendQueues;
use super::session::Session;
use crate::calls::Call;
use crate::exchange::Exchange;
use crate::lock;
use crate::records::{Bytes, EventRecord, RECEIVE, Request, SHARED_RECEIVE, queue_id};
use crate::socket::{HUNG_UP, Socket};

/// After work, it polls for this long before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
const POLLS_PER_CLOCK_READ: usize = 32;
/// How often the device, the tenant and its peers are looked at, while busy and while asleep.
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Events passed on before the tenant's requests are looked at again.
const MAX_EVENTS: usize = 256;
const NO_REGION: Error = Error::Invalid("there is no such region");

pub(super) struct Relay<'a, A: Adapters> {
    /// First, so that its queue pairs and regions end before their permits are given back.
    domain: Domain<A::Provider>,
    regions: Slab<TenantRegion>,
    send_queues: SendQueues,
    exchange: Exchange<EventRecord, Request>,
    session: &'a Session<A>,
    socket: &'a Socket,
    pending_queues: &'a Mutex<PendingQueues>,
}

impl<'a, A: Adapters> Relay<'a, A> {
    pub(super) fn new(
        session: &'a Session<A>,
        domain: Domain<A::Provider>,
        (socket, exchange): (&'a Socket, Exchange<EventRecord, Request>),
        pending_queues: &'a Mutex<PendingQueues>,
    ) -> Self {
        Self {
            domain,
            regions: Slab::new(),
            send_queues: SendQueues::default(),
            exchange,
            session,
            socket,
            pending_queues,
        }
    }

    /// Runs until the connection ends, and returns the reason as an error.
    pub(super) fn run(mut self) -> Result<()> {
        let (mut worked_at, mut checked_at) = (Instant::now(), Instant::now());
        let (mut policy, mut spin, mut has_slept) = (SpinPolicy::default(), SPIN, false);
        loop {
            let worked = (0..POLLS_PER_CLOCK_READ)
                .try_fold(false, |worked, _| self.poll_once().map(|now| worked | now))?;
            let now = Instant::now();
            if worked {
                if std::mem::take(&mut has_slept) {
                    policy.record_sleep(!spin.is_zero(), now - worked_at, SPIN);
                } else {
                    policy.record(true);
                }
                (worked_at, spin) = (now, policy.time_for(SPIN));
            } else if now >= worked_at + spin {
                has_slept = true;
                self.sleep(now)?;
            } else {
                // The tenant, or a software adapter, may be waiting for this core.
                std::thread::yield_now();
            }
            if now >= checked_at + HEALTH_INTERVAL {
                // A time in which the broker itself was stopped is not blamed on the adapter.
                self.check_health((now - checked_at).min(LONGEST_SLEEP))?;
                checked_at = now;
            }
        }
    }

    /// Returns whether there was work.
    #[inline]
    fn poll_once(&mut self) -> Result<bool> {
        let mut worked = self.take_requests()?;
        worked |=
            self.send_queues.post(&mut self.domain, |event| self.exchange.push(event.into()))?;
        worked |= self.pass_events(MAX_EVENTS)?;
        if self.exchange.is_called() {
            worked |= self.serve_call()?;
        }
        Ok(worked)
    }

    fn sleep(&mut self, now: Instant) -> Result<()> {
        self.domain.arm()?;
        self.check_doorbell()?;
        self.exchange.prepare_to_sleep();
        if self.poll_once()? {
            return Ok(());
        }
        let time = self
            .send_queues
            .held_until
            .map_or(LONGEST_SLEEP, |time| time.saturating_duration_since(now));
        let files = [self.socket.as_fd(), self.domain.as_fd(), self.exchange.doorbell()];
        let mut files = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
        let _ = rustix::event::poll(&mut files, time.min(LONGEST_SLEEP).try_into().ok().as_ref());
        if !files[0].revents().is_empty() {
            self.serve_call()?;
        }
        Ok(())
    }

    fn check_doorbell(&self) -> Result<()> {
        if self.exchange.drain_doorbell() {
            Ok(())
        } else {
            Err(Error::Unavailable(HUNG_UP.into()))
        }
    }

    fn check_health(&mut self, elapsed: Duration) -> Result<()> {
        let Session { shared, pid, account, .. } = self.session;
        // Another process may have inherited the connection, but it was this one's cgroup that bound it.
        if !lock(&shared.tenants).has(*pid, account) {
            return Err(Error::Invalid("the process that connected has exited"));
        }
        let progress = |queue| self.domain.progress(queue);
        for (queue, cause) in
            self.send_queues.find_failed(elapsed, |peer| account.permits(peer), progress)
        {
            self.domain.close(queue);
            self.exchange.push(Event::Broken { queue, cause }.into());
        }
        self.exchange.publish();
        self.check_doorbell()?;
        self.domain.inspect()
    }

    #[inline]
    fn local(&self, (region, offset, len): Bytes) -> Result<(ProtectionDomainId, Local)> {
        let tenant_region = self.regions.get(region.into()).ok_or(NO_REGION)?;
        let local = tenant_region.local(offset.try_into().unwrap_or(usize::MAX), len as usize);
        Ok((tenant_region.region().protection_domain(), local))
    }

    #[inline]
    fn take_requests(&mut self) -> Result<bool> {
        let any = self.exchange.backlog()? > 0;
        while let Some(request) = self.exchange.pop() {
            let (queue, token) = (queue_id(request.queue), request.token);
            let local = request.bytes().map(|bytes| self.local(bytes)).transpose()?;
            let taken = match (request.work(), request.kind, local) {
                (Some(mut work), ..) => {
                    work.local = local.map(|(_, local)| local);
                    self.send_queues.push(queue, work)
                }
                (_, RECEIVE, Some((_, buffer))) => self
                    .send_queues
                    .check(queue)
                    .and_then(|()| self.domain.post_receive(queue, buffer, token)),
                (_, SHARED_RECEIVE, Some((id, buffer))) => {
                    self.domain.post_shared_receive_in(id, buffer, token)
                }
                _ => Err(Error::Invalid("a request is malformed")),
            };
            match taken {
                Err(Error::Broken(cause)) => {
                    self.exchange.push(Event::Failed { queue, token, cause }.into())
                }
                taken => taken?,
            }
        }
        Ok(any)
    }

    #[inline]
    fn pass_events(&mut self, most: usize) -> Result<bool> {
        let mut count = 0;
        while count < most
            && let Some(event) = self.domain.poll()?
        {
            self.exchange.push(event.into());
            count += 1;
        }
        self.exchange.publish();
        Ok(count > 0)
    }

    /// Answers one call from the socket. Returns whether there was one.
    #[cold]
    fn serve_call(&mut self) -> Result<bool> {
        let Some((call, files)) = self.socket.receive(false)? else { return Ok(false) };
        self.take_requests()?;
        match call {
            Call::Drain => self.socket.reply(Ok(())),
            Call::AddProtectionDomain(number) => {
                self.socket.reply(self.add_protection_domain(number))
            }
            Call::RemoveProtectionDomain(number) => {
                let removed = self.remove_protection_domain(number);
                // The tenant counts on the completion space at once.
                self.pass_events(self.domain.capabilities().completion_depth)?;
                self.socket.reply(removed)
            }
            Call::Register { protection_domain, offset, len, access } => {
                self.socket.reply(self.register(protection_domain, files, (offset, len), access))
            }
            Call::Deregister(number) => self.socket.reply(self.deregister(number.into())),
            Call::Add(pending) => self.socket.reply(self.add(pending)),
            Call::Destroy(queue) => {
                self.domain.close(queue_id(queue));
                self.send_queues.remove(queue_id(queue));
                // The tenant counts on the completion space at once.
                self.pass_events(self.domain.capabilities().completion_depth)?;
                self.socket.reply(Ok(()))
            }
        }?;
        Ok(true)
    }

    fn add_protection_domain(&mut self, number: u64) -> Result<()> {
        let mut pending_queues = lock(self.pending_queues);
        let permits = pending_queues.reserve_protection_domain(number, &self.session.quota)?;
        let id = self.domain.add_protection_domain()?;
        let maker = self
            .domain
            .provider()
            .queue_maker(id)
            .inspect_err(|_| self.domain.remove_protection_domain(id))?;
        pending_queues.add_protection_domain(number, id, maker, permits);
        Ok(())
    }

    fn remove_protection_domain(&mut self, number: u64) -> Result<()> {
        let (id, _permits) = lock(self.pending_queues).remove_protection_domain(number)?;
        self.domain.remove_protection_domain(id);
        self.send_queues.remove_all_in(id);
        self.regions.retain(|_, tenant_region| tenant_region.region().protection_domain() != id);
        Ok(())
    }

    fn register(
        &mut self,
        protection_domain: u64,
        files: Vec<OwnedFd>,
        (offset, len): (usize, usize),
        access: u32,
    ) -> Result<(usize, u32, u64)> {
        let (Session { shared, quota, .. }, page) = (self.session, rustix::param::page_size());
        let access =
            Access::from_bits(access).ok_or(Error::Invalid("a region's rights are unknown"))?;
        if access.contains(Access::REMOTE_READ) && !shared.limits.remote_reads {
            return Err(Error::Invalid("peers may not READ a tenant's memory"));
        }
        // The file is mapped from its start, so the bytes before the range count too.
        let bytes = offset.checked_add(len).and_then(|end| end.checked_next_multiple_of(page));
        let permits = [quota.regions.take(1)?, quota.bytes.take(bytes.unwrap_or(usize::MAX))?];
        let file = files.first().ok_or(Error::Invalid("the region's file is missing"))?;
        let id = lock(self.pending_queues).protection_domain(protection_domain)?;
        let memory = Memory::borrowed(file, offset, len)?;
        let tenant_region =
            TenantRegion::register(&mut self.domain, id, (memory, access - Access::BIND), permits)?;
        let remote = tenant_region.region().remote();
        Ok((self.regions.insert(tenant_region), remote.key, remote.address))
    }

    fn deregister(&mut self, number: usize) -> Result<()> {
        self.domain.deregister(self.regions.get(number).ok_or(NO_REGION)?.region())?;
        self.regions.remove(number);
        Ok(())
    }

    fn add(&mut self, number: usize) -> Result<u64> {
        let (queue, peer, depths, permits) = lock(self.pending_queues).take_connected(number)?;
        let queue = self.domain.provider_mut().add_queue(queue)?;
        self.domain.adopt(queue, depths);
        let id = self.domain.provider().protection_domain_of(queue);
        self.send_queues.add((queue, id), depths.send, peer, permits);
        Ok(queue.data().as_ffi())
    }
}
