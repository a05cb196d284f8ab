//! What the bytes of a key file mean.
//!
//! A secret is never shortened, and a comment is never a secret. Where a line could be meant either way, the reading
//! that admits fewer peers holds, and a doubt says so.

use std::ops::RangeInclusive;

pub(crate) const SECRET_BYTES: RangeInclusive<usize> = 16..=4096;
/// The old one and the new one.
pub(crate) const MAX_SECRETS: usize = 2;

const NO_KEY: &str = "it has comments, but no key";

#[derive(Debug)]
pub(crate) struct Contents {
    pub(crate) secrets: Vec<Vec<u8>>,
    /// What its author may have meant otherwise. It quotes nothing from the file.
    pub(crate) doubt: Option<String>,
}

pub(crate) fn parse(bytes: &[u8]) -> Result<Contents, String> {
    let whole = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    if let Some(text) = as_utf16(bytes) {
        let text = text.trim_start_matches('\u{feff}');
        return match parse_text(text) {
            // Like any other file that is not UTF-8, it can still be one secret.
            Err(why) if lines(text).any(|(_, line)| !is_comment(line)) => {
                one_secret(whole, Some(format!("all of it is one key, since as text {why}")))
            }
            parsed => parsed,
        };
    }
    match std::str::from_utf8(bytes) {
        Ok(text) => parse_text(text.strip_prefix('\u{feff}').unwrap_or(text)),
        Err(_) => {
            let mut lines =
                whole.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
            let is_latin_comment = |line: &[u8]| {
                line.starts_with(b"# ") && !line.trim_ascii().iter().any(u8::is_ascii_control)
            };
            if lines.clone().all(is_latin_comment) {
                return Err(NO_KEY.into());
            }
            let has_comment = lines.any(|line| line.starts_with(b"# "));
            let doubt = "it is not UTF-8, so all of it is one key, comments included";
            one_secret(whole, has_comment.then(|| doubt.into()))
        }
    }
}

/// The text, if Windows saved it as UTF-16. Random bytes can begin with a byte-order mark too, but have no run of ASCII.
fn as_utf16(bytes: &[u8]) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    [u16::from_le_bytes, u16::from_be_bytes].into_iter().find_map(|unit| {
        let units = Vec::from_iter(pairs.iter().copied().map(unit));
        let is_ascii = |run: &[u16]| run.iter().all(|unit| (0x20..0x7f).contains(unit));
        if units.windows(7).any(is_ascii) { String::from_utf16(&units).ok() } else { None }
    })
}

fn one_secret(bytes: &[u8], doubt: Option<String>) -> Result<Contents, String> {
    check_length(bytes)?;
    Ok(Contents { secrets: vec![bytes.into()], doubt })
}

fn check_length(secret: &[u8]) -> Result<(), String> {
    slipring_fabric::Error::check_range("the key's length in bytes", secret.len(), SECRET_BYTES)
        .map_err(|error| error.to_string())
}

/// Those that are not blank, with their numbers.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim_ascii)).filter(|(_, line)| !line.is_empty())
}

fn is_comment(line: &str) -> bool {
    let is_invisible = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
    let line = line.trim_start_matches(is_invisible);
    // Base64 can begin with two slashes, but has no white space.
    let is_prose = line.contains(char::is_whitespace) || ["//", ";"].contains(&line);
    line.is_empty()
        || line.starts_with('#')
        || is_prose && (line.starts_with("//") || line.starts_with(';'))
}

/// Whether a comment could as well be a generated password that begins with `#`.
fn is_like_a_secret(comment: &str) -> bool {
    SECRET_BYTES.contains(&comment.len())
        && !comment.contains(char::is_whitespace)
        && comment.contains(char::is_alphanumeric)
}

/// Whether a comment is `#` and a key as the manual makes them, which has been revoked by commenting it out.
fn is_disabled_key(comment: &str) -> bool {
    comment.len() == "#".len() + 44 && comment.ends_with('=')
}

fn parse_text(text: &str) -> Result<Contents, String> {
    let (comments, keys): (Vec<_>, Vec<_>) = lines(text).partition(|(_, line)| is_comment(line));
    match (&keys[..], &comments[..]) {
        ([], []) => return one_secret(b"", None),
        ([], [(_, only)]) if is_like_a_secret(only) && !is_disabled_key(only) => {
            let doubt = "its only line begins with #, and is the key only while it stands alone";
            return one_secret(only.as_bytes(), Some(doubt.into()));
        }
        ([], _) => return Err(NO_KEY.into()),
        _ => {}
    }
    for (number, key) in &keys {
        check_length(key.as_bytes()).map_err(|why| format!("on line {number}, {why}"))?;
    }
    if let Some((number, _)) = keys.get(MAX_SECRETS) {
        return Err(format!("line {number} is a third key; begin a comment with #"));
    }
    let secrets = keys.iter().map(|(_, key)| key.as_bytes().into()).collect();
    Ok(Contents { secrets, doubt: doubt(&keys, &comments) })
}

fn doubt(keys: &[(usize, &str)], comments: &[(usize, &str)]) -> Option<String> {
    let has_spaces = |key: &str| key.contains(char::is_whitespace);
    for (number, key) in keys {
        if key.split_whitespace().skip(1).any(|word| word.starts_with('#')) {
            return Some(format!("the # on line {number} and what follows are part of the key"));
        }
        if has_spaces(key) && keys.iter().any(|(_, other)| !has_spaces(other)) {
            return Some(format!("line {number} reads like a title, but is a key"));
        }
    }
    let (number, _) = comments.iter().find(|(_, comment)| is_like_a_secret(comment))?;
    Some(format!("line {number} reads like a key, but is a comment"))
}
