//! The operator's filter, as one channel meets it. A channel that no rule selects has none.

use std::time::{Duration, Instant};

use super::{Connection, Route};
use crate::control::{Action, FilterRule};
use crate::hub::Hub;

/// About what a lost packet costs TCP or an adapter.
const RESEND_AFTER: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct Filter {
    /// Each with its end.
    rules: Vec<(FilterRule, Instant)>,
    /// Nothing leaves before then. With the flag, what waits has been dropped and must pass again.
    pub(super) held: Option<(Instant, bool)>,
    /// The stream has passed up to here.
    passed: u64,
}

impl Connection {
    /// Takes those of the hub's rules that select it. Returns whether there are any.
    pub(crate) fn take_rules(&mut self, hub: &mut Hub) -> bool {
        let selects = |(rule, end): &(FilterRule, Instant)| {
            *end > hub.now && rule.selector.selects(self.serial, self.tie.peer_addr)
        };
        let rules = Vec::from_iter(hub.rules.iter().copied().filter(selects));
        if rules.is_empty() && self.filter.is_none() || self.life.fate.is_some() {
            return false;
        }
        self.seal(hub);
        if self.filter.as_ref().is_none_or(|filter| filter.rules != rules) {
            let text = Vec::from_iter(rules.iter().map(|(rule, _)| rule.to_string())).join("; ");
            self.note(
                format!(
                    "the filter is {}",
                    if rules.is_empty() { "off".into() } else { format!("on: {text}") }
                ),
                hub,
            );
            self.filter =
                (!rules.is_empty()).then(|| Box::new(Filter { rules, held: None, passed: 0 }));
            self.mark_dirty(hub);
        }
        self.filter.is_some()
    }

    /// Whether what is unsent may leave now.
    #[cold]
    pub(super) fn pass_filter(&mut self, hub: &mut Hub) -> bool {
        let (Some(filter), now) = (&mut self.filter, hub.host.now()) else { return true };
        let (end, unsent) = (self.outbox.end(), self.outbox.unsent_bytes());
        filter.rules.retain(|(_, end)| *end > now);
        if filter.rules.is_empty() {
            self.filter = None;
            self.note("the filter is off".into(), hub);
            return true;
        }
        match filter.held.take_if(|(until, _)| *until <= now) {
            Some((_, false)) => filter.passed = end,
            None if filter.held.is_some() => return false,
            _ => {}
        }
        if unsent == 0 || end - unsent < filter.passed {
            return true;
        }
        let struck =
            filter.rules.iter().copied().find(|(rule, _)| hub.random.f64() < rule.probability);
        filter.held = struck.and_then(|(rule, end)| match rule.action {
            Action::Drop => Some((end.min(now + RESEND_AFTER), true)),
            Action::Delay(delay) => Some((end.min(now + delay), false)),
            Action::Break => None,
        });
        self.history.filtered += u64::from(struck.is_some());
        if let Some((until, dropped)) = filter.held {
            self.history.resent_bytes += if dropped { unsent } else { 0 };
            self.schedule(until, hub);
            return false;
        }
        filter.passed = end;
        if struck.is_some() {
            // Its deadlines count from now.
            hub.now = now;
            self.break_lane(hub);
        }
        true
    }

    fn break_lane(&mut self, hub: &mut Hub) {
        let working = (0..self.paths.len()).filter(|&index| self.paths[index].proven().is_some());
        match hub.random.choice(Vec::from_iter(working)).filter(|_| self.route != Route::Socket) {
            Some(index) => self.lose_rdma(index, "the filter broke it", hub),
            None if self.resume.is_none() && self.life.announced && !self.is_companion() => {
                self.lose_socket(false, hub)
            }
            None => {}
        }
    }
}
