//! Findings on the host's rules.

use super::{Findings, Level};
use crate::doctor::facts::Policy;

impl Findings {
    pub(super) fn policy(&mut self, policy: &Policy) {
        if let Some(error) = &policy.error {
            let remedy = "correct that, or run `slipring policy clear --all`; until then nothing can connect";
            return self.add(Level::Problem, "policy", error, remedy);
        }
        if let Some(folder) = &policy.missing_folder {
            let text =
                format!("SLIPRING_POLICY names {folder}, which does not exist, so no rule binds");
            self.add(
                Level::Note,
                "policy",
                text,
                "mount the folder, correct its name, or set a rule",
            );
        }
        for cgroup in &policy.absent_cgroups {
            let text = format!("there is a rule for {cgroup:?}, but no such cgroup here");
            let remedy = "check its name; a container needs the host's cgroup namespace";
            self.add(Level::Note, "policy", text, remedy);
        }
    }
}
