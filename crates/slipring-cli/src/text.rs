//! Printing text that may come from a peer.

use unicode_width::UnicodeWidthStr;

/// Whether `c` can steer a terminal, break a line, reorder its neighbours or hide among them.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2060}'..='\u{206f}' | '\u{feff}')
}

/// `text` on one line, with control, escape and bidirectional characters spelt out, as in `\u{1b}`.
pub(crate) fn plain(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

/// Aligns [`plain`] cells to the left. Every line ends in a newline, and an empty `header` takes none.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let header = (!header.is_empty()).then(|| header.iter().map(|cell| plain(cell)).collect());
    let rows = rows.into_iter().map(|row| row.iter().map(|cell| plain(cell)).collect());
    let rows: Vec<Vec<String>> = header.into_iter().chain(rows).collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = cell.width().max(widths[column]);
    }
    let line = |row: &Vec<String>| {
        let pad =
            |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width + 2 - cell.width());
        row.iter().zip(&widths).map(pad).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_characters_are_spelt_out_and_others_kept() {
        assert_eq!(
            plain("a\x1b[2J\r\n\u{9b}\u{202e}\u{2066}"),
            r"a\u{1b}[2J\r\n\u{9b}\u{202e}\u{2066}"
        );
        assert_eq!(plain("\"µs\" 网卡 \\"), "\"µs\" 网卡 \\");
    }

    #[test]
    fn columns_line_up_by_what_a_terminal_shows() {
        let rows = [
            vec!["网卡".into(), "1".into()],
            vec!["a\nbcd".into(), "2".into(), "x".into()],
            vec![],
        ];
        assert_eq!(table(&["NAME", "N"], rows), "NAME    N\n网卡    1\na\\nbcd  2  x\n\n");
        assert_eq!(table(&[], []), "");
    }
}
