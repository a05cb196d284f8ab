//! The first line of a command that goes on running.

use std::io::Write;

use anyhow::Result;

/// The words before the address, on the first line that `slipring serve` prints.
pub(crate) const LISTENING: &str = "listening on ";

/// Says that a long-running command is ready: a line `WHAT on WHERE` for each place, or one JSON object.
pub(crate) fn announce(json: bool, places: &[(&str, String)]) -> Result<()> {
    let text: String = if json {
        format!("{}\n", serde_json::Value::from_iter(places.iter().cloned()))
    } else {
        places.iter().map(|(what, place)| format!("{what} on {place}\n")).collect()
    };
    // One write, since a parent may stop reading after the first line.
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
