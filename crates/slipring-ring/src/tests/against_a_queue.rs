//! Random rings, calls and delivery schedules, compared with a queue.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use proptest::prelude::*;
use proptest::sample::Index;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::*;
use crate::Result;
use crate::protocol::assert_pointer_order;

#[derive(Debug, Clone)]
enum Call {
    Send(Index),
    /// Reserves the longest message, and commits only this much, or nothing.
    Truncate(Option<Index>),
    Flush,
    Receive,
    /// Takes a message, and holds it while the sender and the network go on.
    Hold(Index),
    Step(u8),
}

#[derive(Debug, Clone)]
struct Case {
    seed: u64,
    profile: Profile,
    send_depth: usize,
    slots: usize,
    config: Config,
    /// Each call, and whether its end goes to sleep if the call would block.
    calls: Vec<(Call, bool)>,
    close: bool,
}

fn profiles() -> impl Strategy<Value = Profile> {
    let all =
        vec![Profile::roce(), Profile::infiniband(), Profile::iwarp(), Profile::roce().unordered()];
    (prop::sample::select(all), prop_oneof![Just(48), Just(4096)]).prop_map(
        |(mut profile, limit)| {
            profile.capabilities.max_message_bytes = limit;
            profile
        },
    )
}

prop_compose! {
    fn cases()(
        seed in any::<u64>(),
        profile in profiles(),
        send_depth in prop_oneof![2..6_usize, Just(256)],
        slots in prop_oneof![2..10_usize, 2..200_usize],
        slot_bytes in prop::sample::select(vec![8, 24, 64]),
        [longest, alpha, beta, gamma] in any::<[Index; 4]>(),
        [elastic, completion, pull, close] in any::<[bool; 4]>(),
        start in prop_oneof![any::<u32>(), u32::MAX - 50..=u32::MAX, (1_u32 << 23) - 50..1 << 23],
        calls in prop::collection::vec((prop_oneof![
            5 => any::<Index>().prop_map(Call::Send),
            1 => any::<Option<Index>>().prop_map(Call::Truncate),
            2 => Just(Call::Flush),
            5 => Just(Call::Receive),
            1 => any::<Index>().prop_map(Call::Hold),
            6 => (1..30_u8).prop_map(Call::Step),
        ], prop::bool::weighted(0.3)), 0..300),
    ) -> Case {
        let alpha = 1 + alpha.index(slots);
        let mut config = Config::default()
            .slots(slots)
            .slot_bytes(slot_bytes)
            .max_message_bytes(longest.index(slots * slot_bytes - 7))
            .publish_every(alpha)
            .transmit_every(1 + beta.index(alpha))
            .release_every(1 + gamma.index(slots))
            .elastic(elastic)
            .tail_by_completion(completion)
            .head_by_pull(pull);
        config.start = Some(start);
        Case { seed, profile, send_depth, slots, config, calls, close }
    }
}

/// One end, which once asleep is not called until its descriptor is readable.
struct Sleeper<T> {
    end: T,
    asleep: bool,
    arm: fn(&mut T) -> Result<bool>,
}

impl<T: AsFd> Sleeper<T> {
    /// Makes a call, and returns its result unless the end is asleep or would block.
    fn call<R>(&mut self, sleepy: bool, call: impl FnOnce(&mut T) -> Result<R>) -> Option<R> {
        let mut fd = [PollFd::new(&self.end, PollFlags::IN)];
        self.asleep =
            self.asleep && rustix::event::poll(&mut fd, Some(&Timespec::default())) == Ok(0);
        if self.asleep {
            return None;
        }
        match call(&mut self.end) {
            Err(Error::WouldBlock) => self.asleep = sleepy && (self.arm)(&mut self.end).unwrap(),
            result => return Some(result.unwrap()),
        }
        None
    }
}

struct Run {
    network: Network,
    sender: Sleeper<Sender>,
    receiver: Sleeper<Receiver>,
    queue: VecDeque<Vec<u8>>,
    sent: usize,
    ended: bool,
}

/// No two messages are alike, so a stale or early slot shows.
fn message(number: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (number * 31 + at * 7 + number / 256) as u8).collect()
}

impl Run {
    fn send(&mut self, len: usize, sleepy: bool) -> bool {
        let bytes = message(self.sent, len);
        let sent = self.sender.call(sleepy, |sender| sender.try_send(&bytes)).is_some();
        self.queue.extend(sent.then_some(bytes));
        self.sent += usize::from(sent);
        sent
    }

    fn receive(&mut self, sleepy: bool) {
        let copy =
            |receiver: &mut Receiver| Ok(receiver.try_recv()?.map(|message| message.to_vec()));
        if let Some(message) = self.receiver.call(sleepy, copy) {
            self.ended = message.is_none();
            assert_eq!(message, self.queue.pop_front());
        }
    }

    fn perform(&mut self, call: Call, sleepy: bool) {
        let longest = self.sender.end.max_message_bytes();
        match call {
            Call::Send(len) => drop(self.send(len.index(longest + 1), sleepy)),
            Call::Truncate(len) => drop(self.sender.call(sleepy, |sender| {
                let mut slot = sender.try_reserve(longest)?;
                slot.copy_from_slice(&message(self.sent, longest));
                if let Some(len) = len {
                    slot.truncate(len.index(longest + 1));
                    self.queue.push_back(slot.to_vec());
                    self.sent += 1;
                    slot.commit();
                }
                Ok(())
            })),
            Call::Flush => drop(self.sender.call(sleepy, Sender::try_flush)),
            Call::Receive => self.receive(sleepy),
            Call::Hold(len) => drop(self.receiver.call(sleepy, |receiver| {
                let (held, expected) =
                    (receiver.try_recv()?.unwrap(), self.queue.pop_front().unwrap());
                for _ in 0..8 {
                    let bytes = message(self.sent, len.index(longest + 1));
                    if self.sender.call(false, |sender| sender.try_send(&bytes)).is_some() {
                        self.queue.push_back(bytes);
                        self.sent += 1;
                    }
                    self.network.settle();
                }
                assert_eq!(held.to_vec(), expected, "an unread message was overwritten");
                Ok(())
            })),
            Call::Step(count) => (0..count).for_each(|_| _ = self.network.step()),
        }
    }

    /// Repeats `step` with the receiver running beside it. Both sleep whenever they can, so only
    /// real wake-ups bring progress.
    fn until(&mut self, what: &str, mut step: impl FnMut(&mut Self) -> bool) {
        for _ in 0..3000 {
            if step(self) {
                return;
            }
            self.receive(true);
            self.network.settle();
        }
        panic!("stalled for ever, waiting for {what}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn ring_behaves_as_a_queue(case in cases()) {
        let options = Options::default().send_depth(case.send_depth);
        let Rig { network, sender, receiver } = Rig::with(case.seed, case.profile, &options, &case.config);
        let mut run = Run {
            network,
            sender: Sleeper { end: sender, asleep: false, arm: Sender::arm },
            receiver: Sleeper { end: receiver, asleep: false, arm: Receiver::arm },
            queue: VecDeque::new(),
            sent: 0,
            ended: false,
        };
        for (call, sleepy) in case.calls {
            run.perform(call, sleepy);
            assert_pointer_order(&run.sender.end.driver, &run.receiver.end.driver, case.slots as u64);
        }

        let longest = run.sender.end.max_message_bytes();
        run.until("room for the longest message", |run| run.send(longest, true));
        run.until("a flush", |run| run.sender.call(true, Sender::try_flush).is_some());
        run.until("what was flushed", |run| run.queue.is_empty());
        if case.close {
            run.until("the close", |run| run.sender.call(true, Sender::try_close).is_some());
            run.until("the end", |run| run.ended);
        }
        prop_assert_eq!(run.network.violations(), [""; 0]);
    }
}
