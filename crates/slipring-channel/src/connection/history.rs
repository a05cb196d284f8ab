//! What has happened to a channel, for operators.

use std::collections::VecDeque;
use std::time::Instant;

use super::{Connection, Route};
use crate::control::{ChannelReport, LogEntry, Summary, meters};
use crate::hub::Hub;
use crate::{Error, Lane};

const MAX_ENTRIES: usize = 32;

#[derive(Debug, Default)]
pub(super) struct History {
    /// When each last happened, how often in a row, and what.
    log: VecDeque<(Instant, u64, String)>,
    /// Other than in stripes.
    pub(super) resent_bytes: u64,
    pub(super) filtered: u64,
    /// The bytes sent, received and resent that the metrics have.
    metered: [u64; 3],
}

impl Connection {
    #[cold]
    pub(super) fn note(&mut self, text: String, hub: &Hub) {
        tracing::debug!(channel = self.serial, peer = ?self.tie.peer_addr, "{text}");
        let log = &mut self.history.log;
        let times = log.pop_back_if(|last| last.2 == text).map_or(0, |last| last.1);
        if log.len() == MAX_ENTRIES {
            log.pop_front();
        }
        log.push_back((hub.now, times + 1, text));
    }

    /// Logs that it has come to work on its transport, or moved there.
    pub(super) fn note_arrival(&mut self, verb: &str, hub: &Hub) {
        let (reason, transport) =
            (self.reason(), self.shown.map_or("no transport".into(), |shown| shown.to_string()));
        let because = if reason.is_empty() { reason } else { format!(" ({reason})") };
        self.note(format!("{verb} {transport}{because}"), hub);
        meters::FALLBACKS
            .add((self.has_fallen_back() && self.shown.is_some() && !self.is_companion()).into());
    }

    /// Logs its end, and has the process remember a bad one.
    pub(super) fn note_end(&mut self, cause: &Error, hub: &Hub) {
        self.note(format!("ended: {cause}"), hub);
        self.meter();
        if !self.is_companion()
            && !matches!(cause, Error::Finished | Error::PeerClosed | Error::GivenUp(_))
        {
            meters::LOST_PEERS.add(
                matches!(cause, Error::PeerGone | Error::PeerSilent(_) | Error::PeerRestarted)
                    .into(),
            );
            hub.host
                .directory()
                .desk
                .remember(ChannelReport { error: Some(cause.to_string()), ..self.describe(hub) });
        }
    }

    /// Goes back to the first byte that the peer may lack.
    pub(super) fn rewind(&mut self) {
        self.history.resent_bytes +=
            self.outbox.unacknowledged_bytes() - self.outbox.unsent_bytes();
        self.outbox.rewind();
        self.delivery.rewind();
    }

    pub(super) fn resent_bytes(&self) -> u64 {
        self.history.resent_bytes
            + self.scheduler.as_ref().map_or(0, |scheduler| scheduler.resent_bytes)
    }

    fn has_fallen_back(&self) -> bool {
        let by_choice = self.route == Route::Socket && self.held != [false; 2];
        self.life.fate.is_none()
            && !self.has_fast_lane()
            && self.first_cause().is_some()
            && !by_choice
    }

    fn meter(&mut self) {
        let totals = [self.outbox.acks().landed.get(), self.inbox.landed(), self.resent_bytes()];
        let before = std::mem::replace(&mut self.history.metered, totals);
        for ((counter, total), before) in
            [meters::SENT, meters::RECEIVED, meters::RESENT].into_iter().zip(totals).zip(before)
        {
            if total > before {
                counter.add(total - before);
            }
        }
    }

    /// Adds it to its context's summary, and to the metrics.
    pub(crate) fn count_in(
        &mut self,
        summary: &mut Summary,
        transports: &mut Vec<(crate::Transport, usize)>,
    ) {
        self.meter();
        if self.is_companion() || self.life.fate.is_some() {
            return;
        }
        summary.fallen_back += usize::from(self.has_fallen_back());
        summary.paths_down += self.paths_down();
        match (
            transports.iter_mut().find(|(transport, _)| Some(*transport) == self.shown),
            self.shown,
        ) {
            (Some((_, count)), _) => *count += 1,
            (None, shown) => transports.extend(shown.map(|shown| (shown, 1))),
        }
    }

    pub(crate) fn describe(&self, hub: &Hub) -> ChannelReport {
        let status = self.status(hub);
        let lane = status.lane.map(|lane| match lane {
            Lane::Ring => "ring",
            Lane::SendReceive => "send",
            Lane::Socket => "socket",
        });
        let log = self.history.log.iter().map(|(time, times, text)| LogEntry {
            seconds_ago: (hub.now - *time).as_secs_f64(),
            times: *times,
            text: text.clone(),
        });
        ChannelReport {
            id: self.serial,
            local_addr: status.local_addr,
            peer_addr: status.peer_addr,
            transport: status.transport.map(|transport| transport.to_string()),
            lane: lane.map(Into::into),
            reason: status.reason,
            fallen_back: self.has_fallen_back(),
            paths: status.paths,
            paths_down: self.paths_down(),
            peer_silent_seconds: status.peer_silent_for.map(|time| time.as_secs()),
            window_bytes: self.outbox.credit(),
            unacknowledged_bytes: status.unacknowledged_bytes,
            unread_bytes: status.unread_bytes,
            sent_messages: status.sent,
            sent_bytes: self.outbox.acks().landed.get(),
            received_bytes: self.inbox.landed(),
            resent_bytes: status.resent_bytes,
            moves: status.moves,
            filtered: self.history.filtered,
            error: status.error.map(|error| error.to_string()),
            log: log.collect(),
        }
    }
}
