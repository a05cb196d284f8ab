//! Gives remote memory what it needs of its companion connection and of the context.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use slipring_fabric::View;

use crate::connection::{Connection, Paths};
use crate::error::Result;
use crate::event::Channel;
use crate::host::{Mail, Urgency};
use crate::lane::{Doorbell, FileKind, LanePermit, RailEnd, Rails, SetupStep};
use crate::memory::Budget;
use crate::message::Slot;
use crate::remote::{AdapterUse, Companion, CompanionPath, Environment};
use crate::resources::Resources;

#[derive(Debug)]
pub(super) struct CompanionIo<'a> {
    pub(super) connection: &'a mut Connection,
    pub(super) runs_at: &'a mut Option<Instant>,
}

impl Companion<Resources> for CompanionIo<'_> {
    fn next_message(&mut self, resources: &mut Resources) -> Result<Option<usize>> {
        // A long run of messages must still give credit back.
        if self.connection.protocol().ready_message().is_none() && self.connection.owes_credit() {
            self.send_now(resources);
        }
        self.connection.next_message()
    }

    fn take_message(&mut self, len: usize, _: &mut Resources) -> View<'_> {
        self.connection.take_message(len)
    }

    fn reserve(&mut self, len: usize, _: &mut Resources) -> Result<Slot<'_>> {
        self.connection.make_room(len)?;
        Ok(self.connection.slot(len))
    }

    fn send_now(&mut self, resources: &mut Resources) {
        if !self.connection.protocol().has_actions() {
            self.connection.transmit(Some(resources));
        }
        self.connection.protocol_mut().request_transmit();
    }

    fn paths(&self) -> impl Iterator<Item = CompanionPath> {
        self.connection.paths().into_iter().flat_map(Paths::for_remote_memory)
    }

    fn is_striped(&self) -> bool {
        self.connection.paths().is_some_and(Paths::is_striped)
    }

    fn bdp_bytes(&self) -> usize {
        self.connection.protocol().bdp_bytes()
    }

    fn has_shared_memory(&self) -> bool {
        self.connection.has_shm_ring()
    }

    fn adapter_use(&self) -> AdapterUse {
        let router = self.connection.protocol().router();
        if self.connection.paths().is_none() || router.tcp_allowed() && router.holds().by_choice() {
            AdapterUse::Unwanted
        } else if router.fast_lane().is_some() {
            AdapterUse::Working
        } else {
            AdapterUse::Down
        }
    }

    fn doubt_paths(&mut self, resources: &mut Resources) {
        self.connection.with_paths(resources, Paths::doubt);
    }

    fn run_again_at(&mut self, time: Instant, _: &mut Resources) {
        *self.runs_at = Some(time);
    }
}

impl Environment for Resources {
    fn now(&self) -> Instant {
        self.now
    }

    fn read_clock(&self) -> Instant {
        self.host.now()
    }

    fn virtual_time(&self) -> Option<Instant> {
        self.host.is_simulated().then(|| self.host.now())
    }

    fn random(&mut self) -> &mut fastrand::Rng {
        &mut self.random
    }

    fn budget(&self) -> &Budget {
        &self.budget
    }

    fn setup_timeout(&self) -> Duration {
        self.config.setup_timeout()
    }

    fn stall_timeout(&self) -> Option<Duration> {
        self.config.stall_timeout()
    }

    fn rails(&self) -> &Rails {
        &self.rdma.rails
    }

    fn rails_mut(&mut self) -> &mut Rails {
        &mut self.rdma.rails
    }

    fn has_one_adapter(&self) -> bool {
        self.rdma.ports.share_a_device()
    }

    fn permit(&mut self, channel: Channel, end: RailEnd) -> Result<Option<LanePermit>> {
        Resources::permit(self, channel, end)
    }

    fn start_setup(&mut self, channel: Channel, setup_id: u64, step: SetupStep, deadline: Instant) {
        let mail = move |result| Mail::PreparedForMemory(channel, setup_id, result);
        Resources::start_setup(self, step, deadline, Urgency::Needed, mail);
    }

    fn pass_file(&mut self, channel: Channel, file: BorrowedFd<'_>) -> slipring_fabric::Result<()> {
        Doorbell::pass_file(self.doorbells.of(channel).as_ref(), FileKind::RemoteMemory, file)
    }

    fn take_file(&mut self, channel: Channel) -> slipring_fabric::Result<OwnedFd> {
        self.doorbells.take_file(channel, FileKind::RemoteMemory)
    }
}
