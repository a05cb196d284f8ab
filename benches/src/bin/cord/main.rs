//! CoRD's experiments, and what a policy costs. Each prints Markdown.
//!
//! - `cord cost`: the hook, for each post.
//! - `cord relay`: the broker's CPU time for each message.
//! - `cord gather PLOT`: send delay against incast, on the simulator.
//! - `cord groups PLOT`: reads the log of the experiment with two cgroups from standard input.
//!   `cord counts SECONDS` writes part of that log.

mod cost;
mod gather;
mod groups;
mod instant;
mod relay;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["cost"] => cost::run(),
        ["relay"] => relay::run(),
        ["gather", plot] => gather::run(plot.as_ref()),
        ["groups", plot] => groups::run(plot.as_ref()),
        ["counts", seconds] => groups::count(seconds.parse()?),
        _ => bail!(
            "expected cost, relay, counts with seconds, or one of gather and groups with a file for its plot"
        ),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
