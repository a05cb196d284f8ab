//! Findings of the self-test.

use super::{Findings, Level, RAISE_MEMLOCK};
use crate::doctor::facts::{Check, Operation, Outcome};

const SUBJECT: &str = "self-test";

fn remedy(operation: Operation, cause: &str) -> &'static str {
    match operation {
        _ if cause.contains("memlock") => RAISE_MEMLOCK,
        _ if cause.contains("SLIPRING_ORDERED_PLACEMENT") => "unset SLIPRING_ORDERED_PLACEMENT",
        Operation::Send => "mend any problem above; then try another SLIPRING_GID, and see `dmesg`",
        Operation::Window | Operation::Revocation if cause.contains("revoked key") => {
            "lend no memory on this adapter: set SLIPRING_TRANSPORT=tcp, and report this output"
        }
        _ => {
            "update the adapter's firmware and driver; until then set SLIPRING_TRANSPORT=tcp, and report this output"
        }
    }
}

impl Findings {
    pub(super) fn self_test(&mut self, checks: &[Check]) {
        for checks in checks.chunk_by(|a, b| a.port == b.port) {
            let names = |outcome: Outcome| {
                let alike = checks.iter().filter(|check| check.outcome == outcome);
                Vec::from_iter(alike.map(|check| check.operation.name())).join(", ")
            };
            let (port, passed, absent) =
                (&checks[0].port, names(Outcome::Passed), names(Outcome::NotOffered));
            if !passed.is_empty() {
                let rest = if absent.is_empty() {
                    absent
                } else {
                    format!("; not offered, and not needed: {absent}")
                };
                self.ok(SUBJECT, format!("{port} passed {passed}{rest}"));
            }
            for Check { operation, outcome, .. } in checks {
                if let Outcome::Failed(cause) = outcome {
                    let text = format!("{port} failed {}: {cause}", operation.name());
                    self.add(Level::Problem, SUBJECT, text, remedy(*operation, cause));
                }
            }
        }
    }
}
