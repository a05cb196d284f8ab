//! Messages in which every 64-byte line tells which message it belongs to, and where in it.

use slipring_ring::View;
use wide::u64x2;

/// Four equal vectors. Left to itself the compiler uses scalars, and this code would set the rate.
type Line = [[u64; 2]; 4];

/// Modulo 2⁶⁴, each undoes the other.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
const GATHER: u64 = 0xf1de_83e1_9937_733d;
const _: () = assert!(SPREAD.wrapping_mul(GATHER) == 1);

/// `number`, if a message of `len` bytes can tell it to [`number_of`], and otherwise zero.
pub(super) fn fit(number: u64, len: usize) -> u64 {
    if len < 8 { 0 } else { number }
}

/// The number that a message claims.
pub(super) fn number_of(bytes: &[u8]) -> u64 {
    bytes
        .first_chunk()
        .map_or(0, |&word| u64::from_le_bytes(word).wrapping_mul(GATHER).wrapping_sub(1))
}

/// The vector of line `index` of message `number`.
#[inline(always)]
fn vector(number: u64, index: usize) -> u64x2 {
    u64x2::splat(number.wrapping_add(1).wrapping_mul(SPREAD).wrapping_add(index as u64))
}

#[inline(always)]
fn bytes_of(vector: u64x2) -> [u8; 16] {
    zerocopy::transmute!(vector.to_array().map(u64::to_le))
}

/// The bytes of a message of `len` bytes that come after its last whole line.
fn rest_of(number: u64, len: usize) -> impl Iterator<Item = u8> {
    bytes_of(vector(number, len / 64)).into_iter().cycle().take(len % 64)
}

/// Writes every byte of message `number`.
#[inline(always)]
pub(super) fn fill(bytes: &mut [u8], number: u64) {
    let mut next = vector(number, 0);
    for line in bytes.as_chunks_mut::<64>().0 {
        line.as_chunks_mut().0.fill(bytes_of(next));
        next += u64x2::splat(1);
    }
    if !bytes.len().is_multiple_of(64) {
        fill_rest(bytes, number);
    }
}

#[inline(never)]
fn fill_rest(bytes: &mut [u8], number: u64) {
    let rest = rest_of(number, bytes.len());
    bytes.as_chunks_mut::<64>().1.iter_mut().zip(rest).for_each(|(place, byte)| *place = byte);
}

#[inline(always)]
fn lines_match(lines: impl Iterator<Item = Line>, number: u64) -> bool {
    let (mut next, mut differences) = (vector(number, 0), u64x2::splat(0));
    for line in lines {
        let [a, b, c, d] = line.map(|words| u64x2::from_array(words.map(u64::from_le)) ^ next);
        differences |= (a | b) | (c | d);
        next += u64x2::splat(1);
    }
    differences == u64x2::splat(0)
}

/// Reads every byte in place, and says whether they are those of message `number`.
#[inline(always)]
pub(super) fn check(view: View<'_>, number: u64) -> bool {
    lines_match(view.chunks(), number)
        && (view.len().is_multiple_of(64) || check_rest(view, number))
}

#[inline(never)]
fn check_rest(view: View<'_>, number: u64) -> bool {
    let rest = view.get(view.len() / 64 * 64, view.len() % 64);
    rest.is_some_and(|rest| rest.chunks::<u8>().eq(rest_of(number, view.len())))
}

/// Like [`check`], for a copy.
pub(super) fn check_copy(bytes: &[u8], number: u64) -> bool {
    let (lines, rest) = bytes.as_chunks::<64>();
    lines_match(lines.iter().map(|&line| zerocopy::transmute!(line)), number)
        && rest.iter().copied().eq(rest_of(number, bytes.len()))
}

#[cfg(test)]
mod tests {
    use slipring_fabric::Memory;

    use super::*;

    #[test]
    fn any_wrong_byte_or_wrong_message_is_noticed() {
        let memory = Memory::new(200).unwrap();
        let accepts = |bytes: &[u8], number| {
            memory.write(0, bytes);
            let in_place = check(memory.view(0, bytes.len()), number);
            assert_eq!(in_place, check_copy(bytes, number));
            in_place
        };
        for len in [1, 63, 64, 65, 128, 200] {
            let mut bytes = vec![0; len];
            fill(&mut bytes, 7);
            assert!(accepts(&bytes, 7) && !accepts(&bytes, 8));
            for at in 0..len {
                bytes[at] ^= 1;
                assert!(!accepts(&bytes, 7), "byte {at} of {len}");
                bytes[at] ^= 1;
            }
        }
    }
}
