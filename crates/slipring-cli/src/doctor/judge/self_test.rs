//! Findings of the self-test.

use super::{Findings, Level, RAISE_MEMLOCK};
use crate::doctor::facts::{Cause, Check, Operation, Outcome};

const SUBJECT: &str = "self-test";

fn remedy(operation: Operation, cause: Cause) -> &'static str {
    match cause {
        Cause::MemoryLock => RAISE_MEMLOCK,
        Cause::OrderRefused => "unset SLIPRING_ORDERED_PLACEMENT",
        Cause::RevokedKeyWorks => {
            "lend no memory on this adapter: set SLIPRING_TRANSPORT=tcp, and report this output"
        }
        _ if operation == Operation::Send => {
            "mend any problem above; then try another SLIPRING_GID, and see `dmesg`"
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
                if let Outcome::Failed(fault) = outcome {
                    let text = format!("{port} failed {}: {}", operation.name(), fault.text);
                    self.add(Level::Problem, SUBJECT, text, remedy(*operation, fault.cause));
                }
            }
        }
    }
}
