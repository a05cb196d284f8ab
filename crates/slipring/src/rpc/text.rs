//! Keeping a peer's text from steering a terminal or forging a line of a log.

/// Whether `c` is a control character, breaks the line, or changes the direction of what follows.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether UTF-8 `text` has no control character.
#[inline]
pub(super) fn is_printable(text: &[u8]) -> bool {
    text.iter().all(|byte| matches!(byte, b' '..=b'~'))
        || !String::from_utf8_lossy(text).contains(is_control)
}

/// `text` with an escape such as `\n` or `\u{1b}` for each control character. Doing it twice changes nothing.
pub(super) fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control(c) {
            printable.extend(c.escape_default());
        } else {
            printable.push(c);
        }
    }
    printable
}
