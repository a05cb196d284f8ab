//! Gives remote memory what it needs of a connection and of the context.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::connection::Connection;
use crate::host::{Mail, Urgency};
use crate::hub::Hub;
use crate::lane::{FileKind, LanePermit, RailEnd, Rails, SetupStep};
use crate::memory::Budget;
use crate::remote::{AdapterUse, Companion, CompanionPath, Environment};
use crate::{Channel, Result, Slot, View};

impl Companion<Hub> for Connection {
    fn next_message(&mut self, hub: &mut Hub) -> Result<Option<usize>> {
        Connection::next_message(self, hub)
    }

    fn take_message(&mut self, len: usize, hub: &mut Hub) -> View<'_> {
        Connection::take_message(self, len, hub)
    }

    fn reserve(&mut self, len: usize, hub: &mut Hub) -> Result<Slot<'_>> {
        if !self.draft.fits(len) {
            self.open(len, hub)?;
        }
        Ok(Slot::new(self.draft_for_writing(hub), len))
    }

    fn send_now(&mut self, hub: &mut Hub) {
        self.service(hub);
    }

    fn paths(&self) -> impl Iterator<Item = CompanionPath> {
        self.besides()
    }

    fn is_striped(&self) -> bool {
        Connection::is_striped(self)
    }

    fn has_shared_memory(&self) -> bool {
        self.has_shm()
    }

    fn adapter_use(&self) -> AdapterUse {
        Connection::adapter_use(self)
    }

    fn doubt_paths(&mut self, hub: &mut Hub) {
        self.doubt(hub);
    }

    fn run_again_at(&mut self, time: Instant, hub: &mut Hub) {
        self.stir_at(time, hub);
    }
}

impl Environment for Hub {
    fn now(&self) -> Instant {
        self.now
    }

    fn read_clock(&self) -> Instant {
        self.host.now()
    }

    fn virtual_time(&self) -> Option<Instant> {
        Hub::virtual_time(self)
    }

    fn random(&mut self) -> &mut fastrand::Rng {
        &mut self.random
    }

    fn budget(&self) -> &Budget {
        &self.budget
    }

    fn setup_timeout(&self) -> Duration {
        self.config.options.time_limit() / 2
    }

    fn stall_timeout(&self) -> Option<Duration> {
        // A broker may hold work for as long as a limit needs.
        (!self.config.options.has_broker()).then(|| self.config.tuning.peer_timeout / 2)
    }

    fn rails(&self) -> &Rails {
        &self.rails
    }

    fn rails_mut(&mut self) -> &mut Rails {
        &mut self.rails
    }

    fn has_one_adapter(&self) -> bool {
        self.ports.share_a_device()
    }

    fn permit(&mut self, channel: Channel, site: RailEnd) -> Result<Option<LanePermit>> {
        Hub::permit(self, channel, site)
    }

    fn start_setup(&mut self, channel: Channel, setup_id: u64, step: SetupStep, deadline: Instant) {
        step.start((deadline, Urgency::Needed), self, move |result| {
            Mail::PreparedForMemory(channel, setup_id, result)
        });
    }

    fn pass_file(&mut self, channel: Channel, file: BorrowedFd<'_>) -> slipring_fabric::Result<()> {
        self.doorbells.pass_file(channel, FileKind::RemoteMemory, file)
    }

    fn take_file(&mut self, channel: Channel) -> slipring_fabric::Result<OwnedFd> {
        self.doorbells.take_file(channel, FileKind::RemoteMemory)
    }
}
