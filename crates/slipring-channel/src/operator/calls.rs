//! The process's counts of RPC calls, by method. The crate `slipring` feeds them.
//!
//! Only the program names methods here, so a peer can neither fill the table nor put its text in a metric.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;

use super::report::{CallCounts, MethodReport};

/// Further methods are counted together, as are those that the program has not named.
const MAX_METHODS: usize = 256;
const OTHER_NAME: &str = "(other)";
/// Threads count apart, so that busy ones seldom share a cache line.
const STRIPES: usize = 8;

/// A hash table that only grows, and stays half empty.
static TABLE: [OnceLock<Box<MethodCounters>>; 2 * MAX_METHODS] =
    [const { OnceLock::new() }; 2 * MAX_METHODS];
static METHOD_COUNT: AtomicUsize = AtomicUsize::new(0);
static OTHER: MethodCounters = MethodCounters::new(OTHER_NAME);

/// Served connections that have as many calls as they may.
pub static FULL_CONNECTIONS: Gauge = Gauge::new();

/// How many of something there are now.
#[derive(Debug)]
pub struct Gauge(AtomicUsize);

/// It counts in its gauge until it is dropped.
#[derive(Debug)]
pub struct Counted(&'static Gauge);

impl Gauge {
    const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Counts one more.
    pub fn enter(&'static self) -> Counted {
        self.0.fetch_add(1, Relaxed);
        Counted(self)
    }

    pub(crate) fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

#[derive(Debug)]
struct Stripe {
    started: AtomicU64,
    ended: AtomicU64,
}

/// The calls of one method, at its clients or at its servers.
#[derive(Debug)]
pub struct CallCounters {
    stripes: [CachePadded<Stripe>; STRIPES],
    errors: AtomicU64,
    /// Those that wait to start.
    pub queued: Gauge,
}

/// A call counts as under way until this is dropped.
#[derive(Debug)]
pub struct UnderWay(&'static Stripe);

impl Drop for UnderWay {
    #[inline]
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Release);
    }
}

impl CallCounters {
    const fn new() -> Self {
        Self {
            stripes: [const {
                CachePadded::new(Stripe { started: AtomicU64::new(0), ended: AtomicU64::new(0) })
            }; STRIPES],
            errors: AtomicU64::new(0),
            queued: Gauge::new(),
        }
    }

    /// Counts a call.
    #[inline]
    pub fn start(&'static self) -> UnderWay {
        static NEXT_STRIPE: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = NEXT_STRIPE.fetch_add(1, Relaxed) % STRIPES);
        let stripe = &self.stripes[STRIPE.with(|stripe| *stripe)];
        stripe.started.fetch_add(1, Relaxed);
        UnderWay(stripe)
    }

    /// Counts the failure of one.
    pub fn count_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    fn read(&self) -> CallCounts {
        // The ends first, so that none is seen without its start.
        let ended: u64 = self.stripes.iter().map(|stripe| stripe.ended.load(Acquire)).sum();
        let calls: u64 = self.stripes.iter().map(|stripe| stripe.started.load(Relaxed)).sum();
        let (errors, queued) = (self.errors.load(Relaxed), self.queued.get() as u64);
        CallCounts { calls, errors, under_way: calls - ended, queued }
    }
}

/// The calls of one method.
#[derive(Debug)]
pub struct MethodCounters {
    name: &'static str,
    /// Those that this process makes.
    pub client: CallCounters,
    /// Those that it answers.
    pub server: CallCounters,
}

/// The places at which the table can have `name`, in order.
#[inline]
fn places(name: &[u8]) -> impl Iterator<Item = &'static OnceLock<Box<MethodCounters>>> {
    let hash =
        name.iter().fold(0_usize, |hash, &byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    (0..TABLE.len()).map(move |step| &TABLE[hash.wrapping_add(step) % TABLE.len()])
}

impl MethodCounters {
    const fn new(name: &'static str) -> Self {
        Self { name, client: CallCounters::new(), server: CallCounters::new() }
    }

    /// Those of a method that the program names. They are made if there is room.
    #[inline]
    pub fn named(name: &'static str) -> &'static Self {
        for place in places(name.as_bytes()) {
            if place.get().is_none() && METHOD_COUNT.load(Relaxed) >= MAX_METHODS {
                break;
            }
            let counters = place.get_or_init(|| {
                METHOD_COUNT.fetch_add(1, Relaxed);
                Box::new(Self::new(name))
            });
            if counters.name == name {
                return counters;
            }
        }
        &OTHER
    }

    /// Those for a name that may come from anywhere.
    #[inline]
    pub fn find(name: &[u8]) -> &'static Self {
        let mut known = places(name).map_while(OnceLock::get);
        known.find(|counters| counters.name.as_bytes() == name).map_or(&OTHER, |found| found)
    }
}

/// Each method that has been named or called, in the order of their names.
pub(crate) fn report() -> Vec<MethodReport> {
    let read = |counters: &MethodCounters| MethodReport {
        name: counters.name.into(),
        client: counters.client.read(),
        server: counters.server.read(),
    };
    let mut methods = Vec::from_iter(TABLE.iter().filter_map(|place| Some(read(place.get()?))));
    methods.sort_by(|a, b| a.name.cmp(&b.name));
    methods.extend(Some(read(&OTHER)).filter(|other| other.sides().any(|(_, it)| it.is_used())));
    methods
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_named_methods_get_a_row_and_only_so_many() {
        let under_way = MethodCounters::named("get").server.start();
        MethodCounters::find(b"get").server.start();
        MethodCounters::find(b"from a peer").server.start();
        let rows = Vec::from_iter(
            report().into_iter().map(|it| (it.name, it.server.calls, it.server.under_way)),
        );
        assert_eq!(rows, [("get".into(), 2, 1), (OTHER_NAME.into(), 1, 0)]);
        drop(under_way);

        for number in 0..1000 {
            MethodCounters::named(number.to_string().leak());
        }
        assert_eq!(report().len(), MAX_METHODS + 1);
        assert_eq!(MethodCounters::named("get").server.read().calls, 2);
    }
}
