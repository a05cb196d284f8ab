//! Choosing the calls to sample.
//!
//! Each call has the same chance whatever came before it, so no rhythm of a workload can hide from the
//! samples or fill them. The dice are thrown once for each sample, for the number of calls to skip.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};

thread_local! {
    static SAMPLER: Sampler = const { Sampler::new() };
}

/// Whether to sample the call that is starting.
#[inline]
pub(in crate::rpc) fn pick() -> bool {
    let every = slipring_channel::control::trace_every();
    every != 0 && SAMPLER.with(|sampler| sampler.pick(every))
}

#[derive(Debug)]
struct Sampler {
    /// Calls before the next sample.
    skips: Cell<u64>,
    /// The setting for which that was drawn.
    every: Cell<u32>,
}

impl Sampler {
    const fn new() -> Self {
        Self { skips: Cell::new(0), every: Cell::new(0) }
    }

    #[inline]
    fn pick(&self, every: u32) -> bool {
        if self.every.get() != every {
            self.draw(every);
        }
        let left = self.skips.get().checked_sub(1);
        match left {
            Some(left) => self.skips.set(left),
            None => self.draw(every),
        }
        left.is_none()
    }

    /// Draws from the geometric distribution.
    #[cold]
    fn draw(&self, every: u32) {
        let bits = RandomState::new().hash_one(every) >> 11;
        let uniform = (bits + 1) as f64 / (1u64 << 53) as f64;
        self.skips.set((uniform.ln() / (-1.0 / f64::from(every)).ln_1p()) as u64);
        self.every.set(every);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_phase_of_a_periodic_workload_gets_its_share() {
        let (sampler, mut picked) = (Sampler::new(), [0; 16]);
        for call in 0..16 * 16 * 1000 {
            picked[call % 16] += u32::from(sampler.pick(16));
        }
        // Eight standard deviations.
        assert!(picked.iter().all(|count| (750..1250).contains(count)), "{picked:?}");
    }

    #[test]
    fn a_new_setting_holds_from_the_next_call() {
        let sampler = Sampler::new();
        assert!((0..100).filter(|_| sampler.pick(u32::MAX)).count() < 2);
        assert!((0..100).all(|_| sampler.pick(1)));
        assert!((0..100).filter(|_| sampler.pick(u32::MAX)).count() < 2);
    }
}
