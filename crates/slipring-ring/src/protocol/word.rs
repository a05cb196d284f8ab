//! Counters that show when they are torn.
//!
//! No adapter promises to place eight bytes at once or in order. So a word holds a 32-bit counter and
//! a hash of it. A complement would not do: a byte and its complement can land ahead of the rest.

/// The low 32 bits of `counter`, with their check.
#[inline]
pub(crate) fn seal(counter: u64) -> u64 {
    let low = counter & 0xffff_ffff;
    // Each bit of the check depends on every bit of the counter, and zeroed memory fails it.
    low | ((low + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) & !0xffff_ffff)
}

/// The counter, unless the word is torn or garbage.
#[inline]
pub(super) fn open(word: u64) -> Option<u32> {
    (seal(word) == word).then_some(word as u32)
}

/// Whether each byte of the counter in `word` is that of some counter from `low` to `high`.
pub(super) fn could_be_torn(word: u64, low: u64, high: u64) -> bool {
    [0, 8, 16, 24].into_iter().all(|shift| {
        let ahead = ((word >> shift) as u8).wrapping_sub((low >> shift) as u8);
        u64::from(ahead) <= (high >> shift) - (low >> shift)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_mix_of_two_words_opens_as_a_third_or_looks_like_garbage() {
        for old in [0, 0xff, 0x1234, 0xffff, 0xff_ff00, 0xffff_ff80] {
            for new in (1..=4096).chain([1 << 16, 1 << 22]).map(|step| old + step) {
                for bytes in 0..=255_u8 {
                    let mask = std::array::from_fn(|byte| 0xff * (bytes >> byte & 1));
                    let mask = u64::from_le_bytes(mask);
                    let word = seal(old) & !mask | seal(new) & mask;
                    assert!(open(word).is_none_or(|n| n == old as u32 || n == new as u32));
                    assert!(could_be_torn(word, old, new));
                }
            }
        }
        assert!(!could_be_torn(0xdead_beef, 0, 4096));
    }
}
