//! The scheduler: what can happen next, and the choice among it.

use std::time::Duration;

use slipring_fabric::route::Address;
use slipring_fabric::{Access, Memory, Op, QueueId, Remote};

use super::device::{Device, Queue, Request, Stage};
use super::{CallTimes, Switch};

/// A queue pair, by its device's index and its name there.
pub(super) type Place = (usize, QueueId);

/// What registering `memory` takes of the memlock limit.
pub(super) fn pinned_bytes(memory: &Memory) -> u64 {
    memory.len().next_multiple_of(rustix::param::page_size()) as u64
}

/// A WRITE that was on the wire when its queue pair was destroyed.
#[derive(Debug)]
pub(super) struct StalePacket {
    pub(super) to: Address,
    pub(super) packet: u32,
    pub(super) at: Remote,
    pub(super) bytes: Vec<u8>,
    /// The queue pair that it was meant for.
    pub(super) meant_for: Option<Place>,
}

#[derive(Debug, Clone, Copy)]
enum Step {
    Enter(Place, usize),
    Admit(Place, usize),
    Land(Place, usize),
    Complete(Place, usize),
    Retire(Place),
    Replay(usize),
}

#[derive(Debug)]
pub(super) struct World {
    pub(super) random: fastrand::Rng,
    pub(super) now: Duration,
    pub(super) manual: bool,
    pub(super) lock_limit: u64,
    pub(super) pins_read_only_memory: bool,
    pub(super) switch: Option<Switch>,
    pub(super) drops: u64,
    pub(super) call_time: Duration,
    pub(super) devices: Vec<Device>,
    pub(super) stale: Vec<StalePacket>,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            now: Duration::ZERO,
            manual: false,
            lock_limit: u64::MAX,
            pins_read_only_memory: true,
            switch: None,
            drops: 0,
            call_time: Duration::ZERO,
            devices: Vec::new(),
            stale: Vec::new(),
        }
    }

    pub(super) fn locked_memory(&self) -> u64 {
        let memories = self.devices.iter().flat_map(|device| device.keys.memories());
        memories.map(pinned_bytes).sum()
    }

    /// Counts the time of a slow call on the adapter at `index`.
    pub(super) fn spend(&mut self, index: usize, time: impl FnOnce(&CallTimes) -> Duration) {
        self.call_time += time(&self.devices[index].profile.call_times);
    }

    pub(super) fn queue(&mut self, (device, id): Place) -> &mut Queue {
        &mut self.devices[device].queues[id]
    }

    /// The queue pair that now has `address`. An adapter's LID is its index plus one.
    pub(super) fn find(&self, address: &Address) -> Option<Place> {
        let index = usize::from(address.lid).checked_sub(1)?;
        let mut queues = self.devices.get(index)?.queues.iter();
        let (id, _) = queues.find(|(_, q)| q.address.queue_number == address.queue_number)?;
        Some((index, id))
    }

    pub(super) fn settle(&mut self) {
        while self.step() {}
    }

    /// Takes a few steps, unless the test does the stepping.
    pub(super) fn drift(&mut self) {
        if !self.manual {
            for _ in 0..self.random.u8(1..=8) {
                self.step();
            }
        }
    }

    /// Runs to the end if some owner may be asleep, since nobody else might step.
    pub(super) fn serve_sleepers(&mut self) {
        if !self.manual && self.devices.iter().any(|device| device.armed) {
            self.settle();
        }
    }

    pub(super) fn step(&mut self) -> bool {
        self.devices
            .iter_mut()
            .filter(|device| device.lag_ends <= self.now)
            .for_each(Device::catch_up);
        let mut steps: Vec<Step> = (0..self.stale.len()).map(Step::Replay).collect();
        for (index, device) in self.devices.iter().enumerate() {
            for (id, queue) in device.queues.iter().filter(|(_, q)| !q.failed && !q.hung) {
                steps.extend(
                    self.next_to_leave(queue).map(|request| Step::Enter((index, id), request)),
                );
                self.possible_steps((index, id), queue, &mut steps);
            }
        }
        let Some(step) = self.random.choice(steps) else { return false };
        if self.switch.is_none() {
            self.now += Duration::from_nanos(self.random.u64(20..500));
        }
        match step {
            Step::Enter(place, index) => self.enter(place, index),
            Step::Admit(place, index) => self.admit(place, index),
            Step::Land(place, index) => self.land(place, index),
            Step::Complete((device, id), index) => self.devices[device].complete(id, index),
            Step::Retire(place) => self.retire(place),
            Step::Replay(index) => self.replay(index),
        }
        true
    }

    /// Requests follow each other through the switch, without waiting for answers.
    fn next_to_leave(&self, queue: &Queue) -> Option<usize> {
        let path = queue.path.filter(|_| self.switch.is_some() && queue.may_send)?;
        let unsent = |request: &Request| request.stage == Stage::Waiting && !request.transit.queued;
        let index = queue.requests.iter().position(unsent)?;
        let Request { work, transit, .. } = &queue.requests[index];
        let fetching = queue.requests.range(..index).filter(|r| r.work.op.fetches()).count();
        let held = work.op.fetches() && fetching >= usize::from(path.read_depth)
            || work.fenced && fetching > 0;
        (!held && transit.due <= self.now).then_some(index)
    }

    /// This is where the ordering rules of a reliable connection live.
    fn possible_steps(&self, place: Place, queue: &Queue, steps: &mut Vec<Step>) {
        let acknowledged = self.devices[place.0].profile.capabilities.acknowledged;
        // What is true of the requests before the one in hand.
        let (mut fetching, mut placing, mut only_writes, mut all_completed) =
            (0, false, true, true);
        for (index, request) in queue.requests.iter().enumerate() {
            let work = &request.work;
            let fenced_in = work.fenced && fetching > 0;
            if !acknowledged && !work.op.fetches() && !request.completed && all_completed {
                steps.push(Step::Complete(place, index));
            }
            match request.stage {
                Stage::Waiting => {
                    let in_turn = match work.op {
                        Op::Write(at) if placing => {
                            only_writes && self.is_relaxed(queue, at, work.byte_count())
                        }
                        op if op.fetches() => !placing && fetching == 0,
                        _ => !placing,
                    };
                    let arrived = self.switch.is_none()
                        || request.transit.queued && request.transit.due <= self.now;
                    if in_turn && !fenced_in && queue.may_send && arrived {
                        steps.push(Step::Admit(place, index));
                    }
                    return;
                }
                Stage::Landing { .. } => {
                    steps.push(Step::Land(place, index));
                    if work.op.fetches() {
                        fetching += 1;
                    } else {
                        placing = true;
                        only_writes &= matches!(work.op, Op::Write(_));
                    }
                }
                Stage::Landed | Stage::Refused(_)
                    if index == 0 && request.transit.answered <= self.now =>
                {
                    steps.push(Step::Retire(place))
                }
                Stage::Landed | Stage::Refused(_) => {}
            }
            if matches!(request.stage, Stage::Refused(_)) {
                return;
            }
            all_completed &= request.completed;
        }
    }

    /// Whether a WRITE to `at` may pass earlier WRITEs.
    fn is_relaxed(&self, queue: &Queue, at: Remote, len: usize) -> bool {
        let Some((peer, _)) = queue.path.and_then(|path| self.find(&path.peer)) else {
            return false;
        };
        let Device { profile, keys, .. } = &self.devices[peer];
        !profile.capabilities.ordered_placement
            || keys.resolve(at, len, Access::RELAXED_ORDER).is_some()
    }
}
