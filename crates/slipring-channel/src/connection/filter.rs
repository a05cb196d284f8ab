//! The operator's filter, as one connection meets it. One that no rule selects has none.

use std::time::{Duration, Instant};

use crate::memory::Outbox;
use crate::operator::{Action, FilterRule};

/// About what a lost packet costs TCP or an adapter.
const RESEND_AFTER: Duration = Duration::from_millis(200);

/// What happens to the bytes that are unsent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Pass,
    /// A rule has held them back before, and still does.
    Wait,
    Delay,
    /// They count as lost, and must pass again later.
    Drop,
    /// They may go, but their lane is to be broken first.
    BreakLane,
    /// No rule is left.
    Off,
}

#[derive(Debug, Clone, Copy)]
struct Hold {
    until: Instant,
    has_expired: bool,
    must_pass_again: bool,
}

#[derive(Debug)]
pub(super) struct Filter {
    /// Each with its end.
    rules: Vec<(FilterRule, Instant)>,
    hold: Option<Hold>,
    /// The stream has passed up to here.
    passed: u64,
}

impl Filter {
    pub(super) fn new(rules: Vec<(FilterRule, Instant)>) -> Self {
        Self { rules, hold: None, passed: 0 }
    }

    pub(super) fn rules(&self) -> &[(FilterRule, Instant)] {
        &self.rules
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.hold.filter(|hold| !hold.has_expired).map(|hold| hold.until)
    }

    /// Returns whether what it has held back is to be judged again.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> bool {
        let hold = self.hold.as_mut().filter(|hold| hold.until <= now);
        hold.map(|hold| hold.has_expired = true).is_some()
    }

    pub(super) fn judge(
        &mut self,
        outbox: &Outbox,
        now: Instant,
        random: &mut fastrand::Rng,
    ) -> Verdict {
        let (end, unsent) = (outbox.end(), outbox.unsent_bytes());
        self.rules.retain(|(_, end)| *end > now);
        if self.rules.is_empty() {
            return Verdict::Off;
        }
        match self.hold.take_if(|hold| hold.until <= now) {
            Some(hold) if !hold.must_pass_again => self.passed = end,
            None if self.hold.is_some() => return Verdict::Wait,
            _ => {}
        }
        if unsent == 0 || end - unsent < self.passed {
            return Verdict::Pass;
        }
        let struck = self.rules.iter().find(|(rule, _)| random.f64() < rule.probability);
        let (verdict, delay, rule_ends) = match struck.map(|&(rule, ends)| (rule.action, ends)) {
            Some((Action::Drop, ends)) => (Verdict::Drop, RESEND_AFTER, ends),
            Some((Action::Delay(delay), ends)) => (Verdict::Delay, delay, ends),
            other => {
                self.passed = end;
                return if other.is_some() { Verdict::BreakLane } else { Verdict::Pass };
            }
        };
        self.hold = Some(Hold {
            until: rule_ends.min(now + delay),
            has_expired: false,
            must_pass_again: verdict == Verdict::Drop,
        });
        verdict
    }
}
