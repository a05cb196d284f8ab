//! Figures as people read them.

/// Three digits, with k, M or G.
pub(super) fn scaled(value: f64) -> String {
    let (value, prefix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|&(scale, _)| value >= scale)
        .map_or((value, ""), |(scale, prefix)| (value / scale, prefix));
    let decimals = 2 - usize::from(value >= 10.0) - usize::from(value >= 100.0);
    format!("{value:.decimals$} {prefix}")
}

pub(super) fn time(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e4 => format!("{nanoseconds:.0} ns"),
        ..1e7 => format!("{:.1} µs", nanoseconds / 1e3),
        _ => format!("{:.1} ms", nanoseconds / 1e6),
    }
}
