//! A program with more memory than it is allowed, which checks every page that it touches.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

const WORDS: usize = 512;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    mebibytes: usize,
    /// The share of accesses that write.
    write_percent: u32,
    seconds: u64,
}

/// Swap does not store a page whose words are all alike.
fn words(page: usize, version: u64) -> impl Iterator<Item = u64> {
    (0..WORDS).map(move |index| ((page * WORDS + index) as u64) << 24 ^ version)
}

/// Prints a line when its memory is full, then accesses it with Zipfian popularity, checks all of it, and prints
/// the accesses a second.
pub(crate) fn run(Arguments { mebibytes, write_percent, seconds }: Arguments) -> Result<()> {
    let count = mebibytes << 8;
    let (mut memory, mut versions) = (Vec::with_capacity((count + 1) * WORDS), vec![0; count]);
    let skipped = <*const u64>::align_offset(memory.as_ptr(), 8 * WORDS);
    memory
        .extend(std::iter::repeat_n(0, skipped).chain((0..count).flat_map(|page| words(page, 0))));
    let pages = memory[skipped..].as_chunks_mut::<WORDS>().0;
    let check = |bytes: &[u64; WORDS], page, version| {
        ensure!(bytes.iter().copied().eq(words(page, version)), "page {page} is wrong");
        Ok(())
    };
    println!("filled");

    let (ranks, mut random) =
        (Zipf::new(count as f64, 0.99).map_err(anyhow::Error::msg)?, SmallRng::seed_from_u64(1));
    let (started, mut accesses) = (Instant::now(), 0);
    while started.elapsed() < Duration::from_secs(seconds) {
        // A large prime spreads the popular pages.
        let page = (random.sample(ranks) as usize - 1) * 1_000_003 % count;
        check(&pages[page], page, versions[page])?;
        if random.random_ratio(write_percent, 100) {
            versions[page] += 1;
            pages[page]
                .iter_mut()
                .zip(words(page, versions[page]))
                .for_each(|(word, value)| *word = value);
        }
        accesses += 1;
    }
    let rate = f64::from(accesses) / started.elapsed().as_secs_f64();
    (0..count).try_for_each(|page| check(&pages[page], page, versions[page]))?;
    println!("{rate:.0}");
    Ok(())
}
