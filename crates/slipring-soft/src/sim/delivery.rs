//! What happens between two adapters: admission, placement and acknowledgement.

use std::ops::Range;
use std::time::Duration;

use slipring_fabric::route::{Partition, Path};
use slipring_fabric::{Access, Event, Failure, Local, Memory, Op, Work};

use super::device::{FOREIGN_BUFFER, LOCAL_PROTECTION, Stage};
use super::switch::Transit;
use super::world::{Place, StalePacket, World};
use super::{Fault, Kind};

/// How long an adapter retries before it gives up on a peer.
const RETRY_TIME: Duration = Duration::from_millis(1880);

impl World {
    /// The live queue pair that is connected back to `place`, if packets can get there.
    pub(super) fn peer_of(&mut self, place: Place) -> Option<Place> {
        let (address, path) = (self.queue(place).address, self.queue(place).path?);
        let peer = self.find(&path.peer)?;
        let (near, far) = (&self.devices[place.0], &self.devices[peer.0]);
        let (failed, back) = (far.queues[peer.1].failed, far.queues[peer.1].path?);
        let keys = [near.queues[place.1].partition_key, far.queues[peer.1].partition_key];
        let apart = near.profile.subnet != far.profile.subnet || !Partition::can_talk(keys);
        if failed || apart || !near.link_up || !far.link_up || back.peer != address {
            return None;
        }
        let roce = near.profile.kind == Kind::Roce;
        let violation = if path.mtu_bytes != back.mtu_bytes {
            "the two ends use different MTUs"
        } else if path.mtu_bytes > near.profile.mtu_bytes {
            "the path's MTU is larger than the port's"
        } else if path.read_depth != back.read_depth || path.read_depth > near.profile.read_depth {
            "the two ends use different READ depths"
        } else if near.profile.traffic_class != far.profile.traffic_class {
            "the two ends use different traffic classes"
        } else if roce && path.hop_limit.is_none_or(|hops| hops < 2) {
            "RoCE needs a route header whose hop limit crosses a router"
        } else if roce
            && [(address, place.0), (path.peer, peer.0)]
                .iter()
                .any(|(end, index)| end.gid.ip() != self.devices[*index].profile.address(*index))
        {
            "the GID does not reach the peer"
        } else {
            return Some(peer);
        };
        self.devices[place.0].violations.push(violation);
        None
    }

    /// The first packet of a request reaches its target.
    pub(super) fn admit(&mut self, place: Place, index: usize) {
        let work = self.queue(place).requests[index].work;
        let peer = self.peer_of(place);
        if peer.is_none() && self.keeps_trying(place, index) {
            return;
        }
        let stage = match peer {
            None => Stage::Refused(Failure::Unreachable),
            Some(peer) => match self.check(peer, &work) {
                Ok(at) => {
                    self.queue(place).next_packet += 1;
                    self.queue(peer).expected_packet += 1;
                    self.queue(peer).may_send = true;
                    let len = if work.op.is_atomic() { 0 } else { work.byte_count() };
                    Stage::Landing { at, pieces: self.cut(len) }
                }
                Err(cause) => {
                    self.devices[peer.0].break_queue(peer.1, cause);
                    Stage::Refused(cause)
                }
            },
        };
        // A queue pair that is connected to itself has just been flushed.
        if let Some(request) = self.queue(place).requests.get_mut(index) {
            request.stage = stage;
        }
    }

    /// The target's checks. Returns the bytes there that the request touches.
    fn check(&mut self, (peer, id): Place, work: &Work) -> Result<Option<Local>, Failure> {
        let (device, len) = (&mut self.devices[peer], work.byte_count());
        if work.op == Op::Send || work.op.immediate().is_some() {
            let queue = &mut device.queues[id];
            if queue.depths.receive == 0 && queue.receives.is_empty() {
                let shared = device.protection_domains.get_mut(&queue.protection_domain);
                queue.receives.extend(shared.and_then(|shared| shared.pop_front()));
            }
            device.not_ready += u64::from(queue.receives.is_empty());
        }
        let receive = device.queues[id].receives.front().ok_or(Failure::ReceiverNotReady);
        let resolve = |at, need| device.resolve(id, at, len, need).ok_or(Failure::RemoteAccess);
        if work.op.immediate().is_some() {
            receive?;
        }
        match work.op {
            Op::Send | Op::SendImmediate(_) => match receive?.0 {
                buffer if len > buffer.len => Err(Failure::InvalidRequest),
                buffer if device.keys.is_foreign(buffer, device.queues[id].protection_domain) => {
                    device.violations.push(FOREIGN_BUFFER);
                    Err(LOCAL_PROTECTION)
                }
                buffer => Ok(Some(buffer)),
            },
            _ if len == 0 => Ok(None),
            Op::Write(at) | Op::WriteImmediate(at, _) => {
                resolve(at, Access::REMOTE_WRITE).map(Some)
            }
            Op::Read(at) => resolve(at, Access::REMOTE_READ).map(Some),
            Op::FetchAdd(at, _) | Op::CompareSwap { at, .. } if !at.address.is_multiple_of(8) => {
                Err(Failure::InvalidRequest)
            }
            Op::FetchAdd(at, _) | Op::CompareSwap { at, .. } => {
                let word = resolve(at, Access::REMOTE_ATOMIC)?;
                let aligned =
                    |memory: &&Memory| memory.pointer_to(word.offset, 8).addr().is_multiple_of(8);
                device
                    .keys
                    .memory(word, Access::empty())
                    .filter(aligned)
                    .map(|_| Some(word))
                    .ok_or(Failure::InvalidRequest)
            }
        }
    }

    /// Cuts `len` bytes into pieces, in random order. A word goes byte by byte half of the time.
    fn cut(&mut self, len: usize) -> Vec<Range<usize>> {
        let mut cuts: Vec<usize> = match len {
            ..=8 if self.random.bool() => (0..len).collect(),
            _ => (0..3).map(|_| self.random.usize(0..=len)).collect(),
        };
        cuts.extend([0, len]);
        cuts.sort_unstable();
        cuts.dedup();
        let mut pieces: Vec<_> = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
        self.random.shuffle(&mut pieces);
        pieces
    }

    /// One piece of a request is placed. After the last, the request takes effect.
    pub(super) fn land(&mut self, place: Place, index: usize) {
        let (device, id) = (&mut self.devices[place.0], place.1);
        let work = device.queues[id].requests[index].work;
        let long_read = index == 0 && matches!(work.op, Op::Read(_)) && work.byte_count() > 256;
        if long_read
            && device.profile.capabilities.reads_end_early
            && device.take_fault(Fault::ReadEndsEarly)
        {
            device.complete(id, 0);
            return device.flush(id);
        }
        let path = self.queue(place).path;
        // Its number may have gone to another queue pair since the request was admitted.
        let peer = path.and_then(|path| {
            self.find(&path.peer).filter(|&peer| self.queue(peer).address == path.peer)
        });
        let outcome = match peer {
            Some(peer) => self.place_piece(place, index, peer),
            None => Err(Failure::Unreachable),
        };
        if let Some(request) = self.queue(place).requests.get_mut(index) {
            match outcome {
                Ok(false) => {}
                Ok(true) => request.stage = Stage::Landed,
                Err(cause) => request.stage = Stage::Refused(cause),
            }
        }
    }

    /// Returns whether the request is now whole.
    fn place_piece(&mut self, place: Place, index: usize, peer: Place) -> Result<bool, Failure> {
        let request = &mut self.queue(place).requests[index];
        let Stage::Landing { at, pieces } = &mut request.stage else { return Ok(false) };
        let (work, at, piece, whole) = (request.work, *at, pieces.pop(), pieces.is_empty());
        let lag = self.devices[peer.0].profile.write_lag;
        let (lags, mut lagging) = (matches!(work.op, Op::Write(_)) && !lag.is_zero(), None);
        if !lags && work.byte_count() > 0 {
            self.devices[peer.0].catch_up();
        }
        let (near, far) = (&self.devices[place.0], &self.devices[peer.0]);
        let request = &near.queues[place.1].requests[index];
        // An answer can be on its way from a queue pair that has since failed; data cannot land.
        if far.queues[peer.1].failed && !work.op.fetches() {
            return Err(Failure::Unreachable);
        }

        if let (Some(local), Some(at)) = (work.local, at) {
            let ours = near.keys.memory(local, Access::empty());
            let theirs = far.keys.memory(at, Access::empty()).ok_or(Failure::RemoteAccess)?;
            // A key is checked for each packet, and may have been revoked since the first.
            let named = |remote| far.resolve(peer.1, remote, at.len, Access::empty());
            if work.op.remote().is_some_and(|remote| named(remote) != Some(at)) {
                return Err(Failure::RemoteAccess);
            }
            let copied = request.completed || local.len <= near.profile.capabilities.inline_bytes;
            let Range { start, end } = piece.unwrap_or_default();
            let (here, there) = (local.offset + start, at.offset + start);
            let update = |update: &dyn Fn(u64) -> u64| {
                let old = theirs.update(at.offset, update);
                ours.ok_or(Failure::Device).map(|ours| ours.write(here, &old.to_ne_bytes()))
            };
            match work.op {
                Op::FetchAdd(_, add) => update(&|old| old.wrapping_add(add))?,
                Op::CompareSwap { expect, swap, .. } => {
                    update(&|old| if old == expect { swap } else { old })?;
                }
                Op::Read(_) => {
                    for (here, part) in request.places(start..end) {
                        ours.ok_or(Failure::Device)?
                            .write_view(here, theirs.view(at.offset + part.start, part.len()));
                    }
                }
                _ if lags => {
                    lagging = Some((theirs.clone(), there, request.bytes[start..end].to_vec()))
                }
                _ if copied => theirs.write(there, &request.bytes[start..end]),
                _ => {
                    for (here, part) in request.places(start..end) {
                        theirs.write_view(
                            at.offset + part.start,
                            ours.ok_or(Failure::Device)?.view(here, part.len()),
                        );
                    }
                }
            }
        }
        let far = &mut self.devices[peer.0];
        if far.lagging.is_empty() {
            far.lag_ends = self.now + lag;
        }
        far.lagging.extend(lagging);

        let is_write = matches!(work.op, Op::Write(_) | Op::WriteImmediate(..));
        if is_write && !whole && self.devices[place.0].take_fault(Fault::FailMidWrite) {
            return Err(Failure::Unreachable);
        }
        if whole && (work.op == Op::Send || work.op.immediate().is_some()) {
            let (_, token) = self.queue(peer).receives.pop_front().ok_or(Failure::Unreachable)?;
            let (len, immediate) = (work.byte_count(), work.op.immediate());
            self.devices[peer.0]
                .report(Event::Received { queue: peer.1, token, len, immediate }, 0);
        }
        Ok(whole)
    }

    /// The acknowledgement or refusal of the oldest request comes back.
    pub(super) fn retire(&mut self, (index, id): Place) {
        let device = &mut self.devices[index];
        let request = &device.queues[id].requests[0];
        let completed = request.completed;
        if let Stage::Refused(cause) = request.stage {
            return device.fail_request(id, cause);
        }
        if device.take_fault(Fault::FailAfterDelivery) {
            return device.fail_request(id, Failure::Unreachable);
        }
        if !completed {
            device.complete(id, 0);
        }
        device.queues[id].requests.pop_front();
    }

    pub(super) fn destroy(&mut self, (index, id): Place) {
        let Some(queue) = self.devices[index].queues.remove(id) else { return };
        self.spend(index, |times| times.end_queue);
        self.devices[index].catch_up();
        self.devices[index].keys.free_windows(id);
        // The contract keeps the completions of shared receives.
        if self.random.bool() && (queue.depths.receive > 0 || self.devices[index].shared_depth == 0)
        {
            self.devices[index].completions.retain(|(event, _)| event.queue() != id);
        }
        let Some(Path { peer: to, .. }) = queue.path else { return };
        let meant_for = self.find(&to);
        // A packet behind a half-placed request could never be accepted.
        if queue.requests.iter().any(|request| matches!(request.stage, Stage::Landing { .. })) {
            return;
        }
        let waiting = queue.requests.into_iter().filter(|request| request.stage == Stage::Waiting);
        for (request, packet) in waiting.zip(queue.next_packet..) {
            if let Op::Write(at) = request.work.op {
                self.stale.push(StalePacket { to, packet, at, bytes: request.bytes, meant_for });
            }
        }
    }

    /// A destroyed queue pair's WRITE arrives, and lands if its numbers still match.
    pub(super) fn replay(&mut self, index: usize) {
        let stale = self.stale.remove(index);
        let Some(place) = self.find(&stale.to) else { return };
        let queue = self.queue(place);
        if queue.failed || queue.path.is_none() || queue.expected_packet != stale.packet {
            return;
        }
        queue.expected_packet += 1;
        let device = &mut self.devices[place.0];
        if stale.meant_for != Some(place) {
            device.violations.push("a new queue pair accepted an old one's packet");
        }
        let at = device.resolve(place.1, stale.at, stale.bytes.len(), Access::REMOTE_WRITE);
        if let Some((at, memory)) =
            at.and_then(|at| Some((at, device.keys.memory(at, Access::empty())?)))
        {
            memory.write(at.offset, &stale.bytes);
        }
    }
}

/// Time on the wire.
impl World {
    /// A request leaves its adapter. A READ's bytes take the place of its answer.
    pub(super) fn enter(&mut self, place: Place, index: usize) {
        let Some(peer) = self.peer_of(place) else {
            let given_up = !self.keeps_trying(place, index);
            return self.queue(place).requests[index].transit.queued = given_up;
        };
        let (now, work) = (self.now, self.queue(place).requests[index].work);
        let port = &mut self.devices[if work.op.fetches() { place.0 } else { peer.0 }];
        let switch = port.profile.switch.or(self.switch).unwrap_or_default();
        let lost = self.random.f64() < switch.loss;
        let held = port.port_busy_until.saturating_sub(now).as_secs_f64() * switch.bytes_per_second;
        let len = work.byte_count() as f64;
        let mut transit = Transit { due: now + switch.resend_after, ..Transit::default() };
        if !lost && (held == 0.0 || held + len <= switch.queue_bytes as f64) {
            port.port_busy_until = now.max(port.port_busy_until)
                + Duration::from_secs_f64(len / switch.bytes_per_second);
            (transit.queued, transit.answered) = (true, port.port_busy_until + 2 * switch.delay);
            transit.due = transit.answered - switch.delay * u32::from(!work.op.fetches());
        } else {
            self.drops += 1;
        }
        self.queue(place).requests[index].transit = transit;
    }

    /// Whether a request that has found no peer is to be sent again.
    pub(super) fn keeps_trying(&mut self, place: Place, index: usize) -> bool {
        if self.switch.is_none() {
            self.now += RETRY_TIME;
            return false;
        }
        let now = self.now;
        let transit = &mut self.queue(place).requests[index].transit;
        let again = now < *transit.unanswered.get_or_insert(now) + RETRY_TIME;
        if again {
            (transit.due, transit.queued) = (now + RETRY_TIME / 7, false);
        }
        again
    }
}
