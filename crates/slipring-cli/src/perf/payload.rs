//! Messages in which every 64-bit word tells which message it belongs to, and where in it.

use slipring_ring::View;

/// Eight words, which the compiler handles as vectors.
type Line = [u64; 8];

#[inline(always)]
fn first_line(number: u64) -> Line {
    let base = (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    std::array::from_fn(|index| base.wrapping_add(index as u64))
}

#[inline(always)]
fn next_line(line: Line) -> Line {
    line.map(|word| word.wrapping_add(8))
}

#[inline(always)]
fn bytes_of(line: Line) -> [u8; 64] {
    let mut bytes = [0; 64];
    for (place, word) in bytes.as_chunks_mut().0.iter_mut().zip(line) {
        *place = word.to_le_bytes();
    }
    bytes
}

/// Writes every byte of message `number`.
#[inline(always)]
pub(super) fn fill(bytes: &mut [u8], number: u64) {
    let ((lines, rest), mut line) = (bytes.as_chunks_mut::<64>(), first_line(number));
    for place in lines {
        *place = bytes_of(line);
        line = next_line(line);
    }
    if !rest.is_empty() {
        fill_rest(rest, line);
    }
}

#[inline(never)]
fn fill_rest(rest: &mut [u8], line: Line) {
    rest.copy_from_slice(&bytes_of(line)[..rest.len()]);
}

/// Compares whole lines. Returns whether they match, and the line that should follow.
#[inline(always)]
fn compare(lines: impl Iterator<Item = Line>, number: u64) -> (bool, Line) {
    let (mut expected, mut differences) = (first_line(number), [0; 8]);
    for line in lines {
        differences =
            std::array::from_fn(|i| differences[i] | (u64::from_le(line[i]) ^ expected[i]));
        expected = next_line(expected);
    }
    (differences.into_iter().fold(0, |all, difference| all | difference) == 0, expected)
}

/// Reads every byte in place, and says whether they are those of message `number`.
#[inline(always)]
pub(super) fn check(view: View<'_>, number: u64) -> bool {
    let (lines_match, line) = compare(view.chunks(), number);
    lines_match && (view.len().is_multiple_of(64) || check_rest(view, line))
}

#[inline(never)]
fn check_rest(view: View<'_>, line: Line) -> bool {
    let (len, mut rest) = (view.len() % 64, [0; 64]);
    view.get(view.len() - len, len).expect("it lies within the view").copy_to(&mut rest[..len]);
    rest[..len] == bytes_of(line)[..len]
}

/// Like [`check`], for a copy.
pub(super) fn check_copy(bytes: &[u8], number: u64) -> bool {
    let (lines, rest) = bytes.as_chunks::<64>();
    let words =
        |line: &[u8; 64]| std::array::from_fn(|i| u64::from_ne_bytes(line.as_chunks().0[i]));
    let (lines_match, line) = compare(lines.iter().map(words), number);
    lines_match && *rest == bytes_of(line)[..rest.len()]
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
