//! Sizes as people write them.

/// Reads `4096`, `4k`, `4KiB` or `1M`. The units are powers of 1024.
pub(crate) fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale: usize = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        _ => 0,
    };
    let bytes =
        digits.parse::<usize>().ok().filter(|_| scale > 0).and_then(|n| n.checked_mul(scale));
    bytes.ok_or_else(|| "expected a whole number of bytes, such as 4096, 4k, 4KiB or 1M".into())
}

/// Writes a size exactly, in the largest unit that divides it.
pub(crate) fn show(bytes: usize) -> String {
    let (scale, unit) = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")]
        .into_iter()
        .find(|&(scale, _)| bytes > 0 && bytes.is_multiple_of(scale))
        .unwrap_or((1, "B"));
    format!("{} {unit}", bytes / scale)
}

/// One or more sizes, ascending.
#[derive(Debug, Clone)]
pub(crate) struct Sizes(Vec<usize>);

impl Sizes {
    const MAX: usize = 64;

    /// Reads a list of sizes and ranges, such as `0,64..1M`. A range doubles, and has both its ends.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let mut sizes = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once("..").unwrap_or((part, part));
            let (mut size, last) = (parse(first)?, parse(last)?);
            if size > last {
                return Err("expected a range that ascends, such as 64..1M".into());
            }
            while size < last {
                sizes.push(size);
                size = size.saturating_mul(2).max(1);
            }
            sizes.push(last);
        }
        sizes.sort_unstable();
        sizes.dedup();
        if sizes.len() > Self::MAX {
            return Err(format!("expected at most {} sizes, not {}", Self::MAX, sizes.len()));
        }
        Ok(Self(sizes))
    }

    pub(crate) fn as_slice(&self) -> &[usize] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_double_and_keep_both_ends() {
        let sizes = |text| Sizes::parse(text).map(|sizes| sizes.0);
        assert_eq!(sizes("256..1k"), Ok(vec![256, 512, 1024]));
        assert_eq!(sizes("1500, 0..5,4"), Ok(vec![0, 1, 2, 4, 5, 1500]));
        for text in ["", "64,", "..1k", "64..", "1k..64", "1..2..4", "0..18446744073709551615"] {
            assert!(sizes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn what_is_shown_reads_back() {
        for bytes in [0, 1, 1500, 4096, 3 << 20, 1 << 30] {
            assert_eq!(parse(&show(bytes)), Ok(bytes));
        }
    }

    #[test]
    fn units_are_powers_of_1024() {
        for text in ["4096", "4k", "4K", "4KiB", "4 kib", "4096B"] {
            assert_eq!(parse(text), Ok(4096), "{text}");
        }
        assert_eq!(parse("1M"), Ok(1 << 20));
    }

    #[test]
    fn unclear_or_huge_sizes_are_refused() {
        for text in ["", "k", "-1", "1.5M", "4KB", "4x", "４", "99999999999999G"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn fuzz_sizes_are_refused_or_ascend_and_read_back(
            text in r"([0-9]{1,20} ?(k|M|GiB|\PC)?(,|\.\.)?){0,4}",
        ) {
            if let Ok(Sizes(sizes)) = Sizes::parse(&text) {
                assert!(sizes.is_sorted() && (1..=Sizes::MAX).contains(&sizes.len()));
                assert!(sizes.iter().all(|&size| parse(&show(size)) == Ok(size)));
            }
        }
    }
}
