//! A flat ring of bits, indexed by sequence number. Caches and the scoreboard are made of it.

/// Its size is a power of two, so a number keeps its place when `u32` wraps. The owner must keep
/// the numbers that are set less than one lap apart.
#[derive(Debug, Clone)]
pub(crate) struct Ring {
    words: Box<[u64]>,
}

impl Ring {
    /// An empty ring of at least `bits`.
    pub(crate) fn new(bits: u32) -> Self {
        Self { words: vec![0; bits.div_ceil(64).next_power_of_two() as usize].into() }
    }

    #[inline]
    fn word_index(&self, number: u32) -> usize {
        (number / 64) as usize & (self.words.len() - 1)
    }

    /// The bits from `number` to the end of its word.
    #[inline]
    fn bits_from(&self, number: u32) -> u64 {
        self.words[self.word_index(number)] >> (number % 64)
    }

    #[inline]
    pub(crate) fn contains(&self, number: u32) -> bool {
        self.bits_from(number) & 1 == 1
    }

    /// Sets `first + i` for each bit `i` of `bits`. They must lie in one word.
    #[inline]
    pub(crate) fn put(&mut self, first: u32, bits: u64) {
        self.words[self.word_index(first)] |= bits << (first % 64);
    }

    /// Clears `first + i` for each bit `i` of `mask`, and returns those that were set. It stops at
    /// the end of the word.
    #[inline]
    pub(crate) fn take(&mut self, first: u32, mask: u64) -> u64 {
        let bits = self.bits_from(first) & mask;
        self.words[self.word_index(first)] ^= bits << (first % 64);
        bits
    }

    /// Sets `number`, and says whether it was clear.
    #[inline]
    pub(crate) fn insert(&mut self, number: u32) -> bool {
        let fresh = !self.contains(number);
        self.put(number, 1);
        fresh
    }

    /// Clears the run of set bits that starts at `number`, and returns the number after it.
    #[inline]
    pub(crate) fn take_run(&mut self, mut number: u32) -> u32 {
        loop {
            let run = self.bits_from(number).trailing_ones();
            if run == 0 {
                return number;
            }
            self.take(number, low_bits(run));
            number = number.wrapping_add(run);
        }
    }

    /// The first set bit from `number` on. There must be one.
    pub(crate) fn first_from(&self, mut number: u32) -> u32 {
        while self.bits_from(number) == 0 {
            number = (number | 63).wrapping_add(1);
        }
        number.wrapping_add(self.bits_from(number).trailing_zeros())
    }

    pub(crate) fn clear(&mut self) {
        self.words.fill(0);
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.words)
    }
}

/// A mask of `count` bits, from 1 to 64.
#[inline]
pub(crate) fn low_bits(count: u32) -> u64 {
    u64::MAX >> (64 - count)
}
