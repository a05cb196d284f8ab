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

#[cfg(test)]
mod tests {
    use super::parse;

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
}
