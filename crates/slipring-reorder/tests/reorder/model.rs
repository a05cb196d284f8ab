//! The reorderer against one ordered set for each flow.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use slipring_reorder::{Config, Event, Flow, Reorderer};

use crate::first_number;

/// The settings that the model needs to know, beside the whole.
#[derive(Debug, Clone)]
struct Setup {
    config: Config,
    flows: usize,
    window: u32,
    block_bits: u32,
    /// `None` is a reserved pool.
    pool_blocks: Option<usize>,
    caches: usize,
    longest: u32,
}

fn setup(pool_blocks: impl Strategy<Value = Option<usize>>) -> impl Strategy<Value = Setup> {
    let sizes = (1..12usize, select(&[1, 2, 9, 64, 65, 200, 256, 700]), 3..=6u32, pool_blocks);
    let caches = (0..4usize, 6..=10u32, select(&[0, 5, 40, 10_000]), any::<bool>());
    let gathering = (0..4usize, 1..10usize, 0..500u64);
    (sizes, caches, gathering, 1..900u32).prop_map(|(sizes, caches, gathering, longest)| {
        let (flows, window, block_shift, pool_blocks) = sizes;
        let (caches, cache_shift, max_walk, tail_is_near) = caches;
        let (queues, count, timeout) = gathering;
        let (block_bits, longest) = (1 << block_shift, longest.min(window));
        let config = Config::reserved(flows, window)
            .block_bits(block_bits)
            .caches(caches)
            .cache_bits(1 << cache_shift)
            .max_walk(Duration::from_nanos(max_walk))
            .tail_is_near(tail_is_near)
            .gather_queues(queues)
            .gather_count(count)
            .gather_timeout(Duration::from_nanos(timeout))
            .longest_bitmap(longest);
        let config = pool_blocks.into_iter().fold(config, Config::pool_blocks);
        Setup { config, flows, window, block_bits, pool_blocks, caches, longest }
    })
}

#[derive(Debug, Clone)]
enum Step {
    /// `count` numbers, from `ahead` past the expected one and `stride` apart.
    Receive {
        ahead: u32,
        count: u32,
        stride: u32,
    },
    /// The last number of the window.
    Edge,
    Reopen(u32),
    Stale(u32),
    Wait(u64),
    Flush,
}

fn steps() -> impl Strategy<Value = Vec<(usize, Step)>> {
    let ahead = prop_oneof![4 => Just(0), 4 => 0..20u32, 4 => 0..750u32, 1 => any::<u32>()];
    let count = prop_oneof![3 => Just(1), 1 => 1..150u32];
    let step = prop_oneof![
        30 => (ahead, count, select(&[1, 1, 2, u32::MAX]))
            .prop_map(|(ahead, count, stride)| Step::Receive { ahead, count, stride }),
        4 => Just(Step::Edge),
        1 => first_number().prop_map(Step::Reopen),
        1 => any::<u32>().prop_map(Step::Stale),
        2 => (0..400u64).prop_map(Step::Wait),
        1 => Just(Step::Flush),
    ];
    vec((0..12usize, step), 1..150)
}

/// What one flow should hold. Its numbers are widened, so that they do not wrap.
struct Expectation {
    flow: Flow,
    expected: u64,
    held: BTreeSet<u64>,
    /// Given, with no event yet.
    pending: Vec<u32>,
    starved: bool,
    nacked: bool,
}

impl Expectation {
    fn open(reorderer: &mut Reorderer, first: u32) -> Self {
        let (flow, expected) = (reorderer.open(first).unwrap(), first.into());
        let (held, pending) = Default::default();
        Self { flow, expected, held, pending, starved: false, nacked: false }
    }

    fn blocks_to(&self, number: u64, block_bits: u32) -> usize {
        (number / u64::from(block_bits) - self.expected / u64::from(block_bits)) as usize + 1
    }

    fn blocks(&self, block_bits: u32) -> usize {
        self.held.last().map_or(0, |&last| self.blocks_to(last, block_bits))
    }
}

struct Model {
    setup: Setup,
    flows: Vec<Expectation>,
    /// The event that must come next.
    nack: Option<Event>,
    settled: u64,
}

impl Model {
    fn blocks(&self) -> impl Iterator<Item = usize> {
        self.flows.iter().map(|flow| flow.blocks(self.setup.block_bits))
    }

    /// Checks that the event is the one that its number should have caused.
    fn observe(&mut self, event: Event) {
        if let Some(nack) = self.nack.take() {
            return assert_eq!(event, nack);
        }
        let (Event::Ready { flow, first: number, .. }
        | Event::Held { flow, number }
        | Event::Duplicate { flow, number }
        | Event::Refused { flow, number }) = event
        else {
            panic!("{event:?} is uncalled for");
        };
        let Setup { window, block_bits, pool_blocks, caches, longest, .. } = self.setup;
        let taken: usize = self.blocks().sum();
        let model = self.flows.iter_mut().find(|model| model.flow == flow).expect("it is open");
        let position = model.pending.iter().position(|&given| given == number);
        model.pending.remove(position.expect("it was given"));
        self.settled += 1;

        let distance = number.wrapping_sub(model.expected as u32);
        let wide = model.expected + u64::from(distance);
        if distance == 0 {
            let count = (1..).find(|&run| !model.held.remove(&(wide + u64::from(run)))).unwrap();
            model.expected += u64::from(count);
            (model.starved, model.nacked) = (false, false);
            return assert_eq!(event, Event::Ready { flow, first: number, count });
        }
        if distance >= 1 << 31 {
            return assert_eq!(event, Event::Duplicate { flow, number });
        }

        // The model does not know which flows are cached. A cache can spare a refusal, and a bitmap
        // that outgrows one needs all its blocks anew.
        let growth = model.blocks_to(wide, block_bits).saturating_sub(model.blocks(block_bits));
        let short = pool_blocks.is_some_and(|pool| model.starved || taken + growth > pool);
        let refused = event == Event::Refused { flow, number };
        if distance >= window {
            assert!(refused, "{event:?} is beyond the window");
        } else if refused {
            assert!(short && (growth > 0 || caches > 0), "{event:?} though there was room");
            model.starved = true;
        } else {
            assert!(caches > 0 || !short || growth == 0, "{event:?} though there was no room");
            let fresh = model.held.insert(wide);
            let outcomes = [Event::Duplicate { flow, number }, Event::Held { flow, number }];
            assert_eq!(event, outcomes[usize::from(fresh)]);
        }
        if (refused || distance >= longest) && !model.nacked {
            model.nacked = true;
            self.nack = Some(Event::Nack { flow, expected: model.expected as u32 });
        }
    }

    fn compare(&self, reorderer: &Reorderer) {
        assert_eq!(self.nack, None);
        assert_eq!(reorderer.flows(), self.flows.len());
        let gathered = self.flows.iter().any(|model| !model.pending.is_empty());
        assert_eq!(reorderer.deadline().is_some(), gathered);
        for model in &self.flows {
            assert_eq!(reorderer.expected(model.flow), model.expected as u32);
        }

        // Every bitmap but the cached ones takes exactly its blocks.
        let stats = reorderer.stats();
        let mut blocks = Vec::from_iter(self.blocks());
        blocks.sort_unstable();
        let least = blocks.iter().rev().skip(self.setup.caches).sum();
        assert!((least..=blocks.iter().sum()).contains(&stats.blocks_in_use), "{stats:?}");
        assert!(self.setup.pool_blocks.is_none_or(|pool| stats.blocks_in_use <= pool));
        assert_eq!(stats.direct + stats.cache_accesses + stats.pool_accesses, self.settled);
    }

    fn compare_gaps(&self, reorderer: &Reorderer, index: usize) {
        let Expectation { flow, expected, held, pending, .. } = &self.flows[index];
        let gaps = (*expected..held.last().copied().unwrap_or(0))
            .filter(|wide| !held.contains(wide))
            .map(|wide| wide as u32)
            .filter(|number| !pending.contains(number));
        assert_eq!(Vec::from_iter(reorderer.missing(*flow)), Vec::from_iter(gaps));
    }
}

fn run(setup: Setup, first: u32, steps: Vec<(usize, Step)>) {
    let mut reorderer = Reorderer::new(&setup.config).unwrap();
    let flows = (0..setup.flows).map(|_| Expectation::open(&mut reorderer, first)).collect();
    assert_eq!(reorderer.open(0), None);
    let window = setup.window;
    let mut model = Model { setup, flows, nack: None, settled: 0 };
    let (mut now, mut closed) = (Duration::ZERO, Vec::new());

    for (index, step) in steps {
        let index = index % model.flows.len();
        let (flow, expected) = (model.flows[index].flow, model.flows[index].expected as u32);
        let mut give = |ahead: u32| {
            let number = expected.wrapping_add(ahead);
            model.flows[index].pending.push(number);
            now += Duration::from_nanos(5);
            reorderer.receive(flow, number, now, |event| model.observe(event));
        };
        match step {
            Step::Receive { ahead, count, stride } => {
                (0..count).for_each(|step| give(ahead.wrapping_add(step.wrapping_mul(stride))));
            }
            Step::Edge => give(window - 1),
            Step::Reopen(first) => {
                reorderer.close(flow);
                closed.push(flow);
                model.flows[index] = Expectation::open(&mut reorderer, first);
            }
            Step::Stale(number) => closed.iter().for_each(|&stale| {
                reorderer.receive(stale, number, now, |event| model.observe(event));
                reorderer.close(stale);
                assert_eq!(reorderer.missing(stale).next(), None);
            }),
            Step::Wait(nanos) => {
                now += Duration::from_nanos(nanos);
                reorderer.handle_time(now, |event| model.observe(event));
                assert!(reorderer.deadline().is_none_or(|deadline| deadline > now));
            }
            Step::Flush => {
                reorderer.flush(|event| model.observe(event));
                assert_eq!(reorderer.deadline(), None);
            }
        }
        model.compare(&reorderer);
        model.compare_gaps(&reorderer, index);
    }

    for index in 0..model.flows.len() {
        model.compare_gaps(&reorderer, index);
        reorderer.close(model.flows[index].flow);
    }
    let left = (reorderer.flows(), reorderer.stats().blocks_in_use, reorderer.deadline());
    assert_eq!(left, (0, 0, None));
}

proptest! {
    #[test]
    fn small_pool_agrees_with_ordered_sets(
        setup in setup(prop_oneof![0..12usize, 0..300usize].prop_map(Some)),
        first in first_number(),
        steps in steps(),
    ) {
        run(setup, first, steps);
    }

    /// The model allows a reserved pool no refusal inside the window.
    #[test]
    fn reserved_pool_agrees_with_ordered_sets(
        setup in setup(Just(None)),
        first in first_number(),
        steps in steps(),
    ) {
        run(setup, first, steps);
    }

    #[test]
    fn reserved_pool_holds_every_whole_window_at_once(
        firsts in vec(first_number(), 1..20),
        window in 2..2000u32,
        caches in select(&[0, 3]),
    ) {
        let config = Config::reserved(firsts.len(), window).caches(caches);
        let mut reorderer = Reorderer::new(&config).unwrap();
        let flows = Vec::from_iter(firsts.iter().map(|&first| reorderer.open(first).unwrap()));
        for ahead in [window / 2, window - 1, 1] {
            for (&flow, first) in flows.iter().zip(&firsts) {
                reorderer.receive(flow, first.wrapping_add(ahead), Duration::ZERO, drop);
            }
        }
        reorderer.flush(drop);
        prop_assert_eq!(reorderer.stats().refused, 0);
    }
}
