//! `slipring doctor`: what is wrong with this host, and the remedy.
//!
//! [`gather`] finds the [`facts`] and does not judge them. [`judge`] does, with no I/O.

mod facts;
mod gather;
mod judge;
mod loopback;
mod self_test;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use judge::{Finding, Level};

use crate::FOUND_PROBLEM;
use crate::text::table;

pub(crate) const EXAMPLES: &str = "\
Run it as the service's user, with its environment and limits. It changes nothing, and its traffic
stays on this host. The exit status is 3 if it finds a problem; notes do not count.

Examples:
  slipring doctor
  SLIPRING_TRANSPORT=verbs slipring doctor
  slipring doctor --json | jq '.findings[] | select(.level == \"problem\")'";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Print one JSON object, with the facts behind the findings.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let facts = gather::facts();
    let findings = judge::findings(&facts);
    let problems = findings.iter().filter(|finding| finding.level == Level::Problem).count();
    let text = if arguments.json {
        serde_json::json!({ "problems": problems, "findings": findings, "facts": facts })
            .to_string()
    } else {
        let summary = match problems {
            0 => "no problems".into(),
            1 => "1 problem".into(),
            count => format!("{count} problems"),
        };
        format!("{}\n{summary}", table(&[], findings.into_iter().flat_map(rows)))
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(if problems == 0 { ExitCode::SUCCESS } else { FOUND_PROBLEM.into() })
}

fn rows(Finding { level, subject, text, remedy }: Finding) -> impl Iterator<Item = Vec<String>> {
    let level = match level {
        Level::Ok => "ok",
        Level::Note => "note",
        Level::Problem => "PROBLEM",
    };
    let remedy = remedy.map(|remedy| vec![String::new(), String::new(), format!("-> {remedy}")]);
    std::iter::once(vec![level.into(), subject, text]).chain(remedy)
}
