//! What has happened to a connection, for operators.

use std::collections::VecDeque;
use std::time::Instant;

use slipring_link::Transport;

use super::identity::Identity;
use crate::operator::{LogEntry, meters};

const MAX_ENTRIES: usize = 32;

#[derive(Debug)]
struct Entry {
    latest: Instant,
    /// How often it has happened in a row.
    times: u64,
    text: String,
}

#[derive(Debug, Default)]
pub(super) struct History {
    log: VecDeque<Entry>,
    /// The bytes sent, received and resent that the metrics have.
    metered: [u64; 3],
    /// How often the filter has struck, and the bytes that it has had sent again.
    filtered: u64,
    dropped_bytes: u64,
    /// Since when each sample has found a sender waiting for room.
    pub(super) blocked_since: Option<Instant>,
    /// What its queue pairs have run on, if it has had one.
    pub(super) verbs_transport: Option<Transport>,
}

impl History {
    #[cold]
    pub(super) fn note(&mut self, identity: &Identity, now: Instant, text: String) {
        tracing::debug!(channel = identity.serial, peer = ?identity.peer_addr, "{text}");
        let before = self.log.pop_back_if(|last| last.text == text).map_or(0, |last| last.times);
        if self.log.len() == MAX_ENTRIES {
            self.log.pop_front();
        }
        self.log.push_back(Entry { latest: now, times: before + 1, text });
    }

    pub(super) fn note_filtered(&mut self, dropped_bytes: u64) {
        self.filtered += 1;
        self.dropped_bytes += dropped_bytes;
    }

    pub(super) fn filtered(&self) -> u64 {
        self.filtered
    }

    pub(super) fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes
    }

    pub(super) fn entries(&self, now: Instant) -> Vec<LogEntry> {
        let entries = self.log.iter().map(|entry| LogEntry {
            seconds_ago: (now - entry.latest).as_secs_f64(),
            times: entry.times,
            text: entry.text.clone(),
        });
        entries.collect()
    }

    /// Brings the metrics up to these totals of bytes sent, received and resent.
    pub(super) fn meter(&mut self, totals: [u64; 3]) {
        let counters = [meters::SENT, meters::RECEIVED, meters::RESENT];
        for ((counter, total), metered) in counters.into_iter().zip(totals).zip(&mut self.metered) {
            if total > *metered {
                counter.add(total - std::mem::replace(metered, total));
            }
        }
    }
}
