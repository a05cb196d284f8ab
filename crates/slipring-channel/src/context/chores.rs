//! What a context does by the clock: late acknowledgements, timers, keepalive and trimming.

use std::time::{Duration, Instant};

use rustix::time::{
    ClockId, Itimerspec, TimerfdTimerFlags, Timespec, clock_gettime, timerfd_settime,
};

use super::Core;
use crate::connection::Connection;
use crate::event::Throttle;
use crate::host::{Alarm, HEARTBEAT, lock};
use crate::hub::{Hub, Source};
use crate::peer::PeerId;
use crate::{Error, Result, control};

/// Turns between two readings of the precise clock.
const TURNS_PER_CHORE: u32 = 32;
/// How long an acknowledgement waits for a message to ride on.
const ACK_DELAY: Duration = Duration::from_micros(20);
/// The same where there are only sockets, on which sending one takes about as long as that.
const SOCKET_ACK_DELAY: Duration = Duration::from_micros(100);
/// How often a busy context asks its epoll set: when some channel can be heard only there, and
/// otherwise. The first costs about 1%. With nothing else to do, it asks at every chore.
const LOOK_EAGERLY: Duration = Duration::from_micros(50);
const LOOK_LAZILY: Duration = Duration::from_millis(1);
/// For this long after a socket was used, every turn asks.
const SOCKETS_STAY_HOT: Duration = Duration::from_millis(1);
/// A shared-memory lane stops being polled after one to two of these with no traffic.
const SWEEP: Duration = Duration::from_millis(10);
/// How soon the ports are surveyed again after a path has failed, and while one is down.
const SURVEY_IN_DOUBT: Duration = Duration::from_secs(2);
const SURVEY_WHILE_DOWN: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub(super) struct Clock {
    alarm: Alarm,
    alarm_at: Option<Instant>,
    turns: u32,
    coarse: Timespec,
    /// Counts the chores, so that a waiter can tell when the time is fresh.
    pub(super) readings: u64,
    /// A polled lane has had something since the last chores.
    pub(super) worked: bool,
    look: bool,
    sockets_hot_until: Option<Instant>,
    owed_since: Option<Instant>,
    /// From when it should be polled: its last chores if it then had channels, or its alarm if it then slept.
    due_at: Option<Instant>,
    /// How often it must do the housekeeper's work, if at all.
    helps_every: Option<Duration>,
    looked_at: Instant,
    swept_at: Instant,
    ticked_at: Instant,
    surveyed_at: Instant,
}

impl Clock {
    pub(super) fn new(hub: &Hub) -> Result<Self> {
        let alarm = hub.host.alarm(&hub.mailbox)?;
        if let Alarm::Timer(timer) = &alarm {
            hub.watch(timer, Source::Alarm)?;
        }
        Ok(Self {
            alarm,
            alarm_at: None,
            turns: 0,
            coarse: Timespec::default(),
            readings: 0,
            worked: false,
            look: true,
            sockets_hot_until: None,
            owed_since: None,
            due_at: None,
            helps_every: None,
            looked_at: hub.now,
            swept_at: hub.now,
            ticked_at: hub.now,
            surveyed_at: hub.now,
        })
    }

    #[inline]
    pub(super) fn is_virtual(&self) -> bool {
        matches!(self.alarm, Alarm::Virtual(_))
    }

    /// Counts as many turns as take about the time that has passed. Returns whether chores are due.
    #[inline]
    pub(super) fn count_turns(&mut self, count: u32) -> bool {
        self.turns += count;
        self.turns >= TURNS_PER_CHORE
    }

    #[inline]
    pub(super) fn sockets_are_hot(&self) -> bool {
        self.sockets_hot_until.is_some()
    }

    /// The coarse clock is cheap, and catches a caller that polls seldom.
    #[inline]
    pub(super) fn chores_are_due(&mut self) -> bool {
        let coarse = clock_gettime(ClockId::MonotonicCoarse);
        self.count_turns(1);
        std::mem::replace(&mut self.coarse, coarse) != coarse
            || self.turns >= TURNS_PER_CHORE
            || self.is_virtual()
    }

    #[inline]
    pub(super) fn must_look(&mut self, hub: &Hub) -> bool {
        std::mem::take(&mut self.look) || hub.sockets_used || self.sockets_are_hot()
    }

    /// Has the next turn read the clock, and with `look` ask the epoll set.
    pub(super) fn hurry(&mut self, look: bool) {
        (self.turns, self.look) = (TURNS_PER_CHORE, look);
    }

    fn set_alarm(&mut self, time: Option<Instant>, now: Instant) -> Result<()> {
        self.due_at = self.due_at.and(time).map(|time| time.max(now));
        let unchanged = std::mem::replace(&mut self.alarm_at, time) == time;
        match &self.alarm {
            Alarm::Virtual(alarm) => *lock(alarm) = time,
            Alarm::Timer(_) if unchanged => {}
            Alarm::Timer(timer) => {
                // Zero stops the timer. Setting it either way clears an earlier expiry.
                let left = time
                    .map(|time| time.saturating_duration_since(now).max(Duration::from_nanos(1)));
                let it_value = left.and_then(|left| left.try_into().ok()).unwrap_or_default();
                let setting = Itimerspec { it_interval: Timespec::default(), it_value };
                timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting)
                    .map_err(|e| Error::os("set a timer", e))?;
            }
        }
        Ok(())
    }
}

impl Core {
    fn has_open_channels(&self) -> bool {
        self.channels
            .values()
            .any(|connection| !connection.is_released() && !connection.is_companion())
    }

    /// A context whose last channel has been closed need not be polled, and may have no further tick.
    pub(super) fn note_if_idle(&mut self) {
        if self.channels.is_empty() || self.hub.mailbox.has_channels() && !self.has_open_channels()
        {
            self.hub.mailbox.note_life(false);
            self.clock.due_at = None;
            self.post_summary();
        }
    }

    /// The chores that come before input, so that what it brings can still be answered in one packet.
    pub(super) fn begin_chores(&mut self) {
        self.hub.now = self.hub.host.now();
        self.clock.helps_every = self.hub.host.help_housekeeper();
        // A tick comes each second, so the rest is a pause of our own. No peer is to blame for that.
        let pause = (self.hub.now - self.clock.ticked_at).saturating_sub(2 * HEARTBEAT);
        if !pause.is_zero() {
            self.channels.values_mut().for_each(|connection| connection.forgive_pause(pause));
        }
        let due_at = self.clock.due_at.take();
        if self.hub.mailbox.has_channels() {
            self.clock.due_at = Some(self.hub.now);
        }
        if let Some(gap) =
            due_at.map(|time| self.hub.now - time).filter(|&gap| gap > control::poll_gap())
        {
            self.note_poll_gap(gap);
        }
        let (clock, hub) = (&mut self.clock, &mut self.hub);
        (clock.turns, clock.readings) = (0, clock.readings + 1);
        if std::mem::take(&mut hub.sockets_used) {
            clock.sockets_hot_until = Some(hub.now + SOCKETS_STAY_HOT);
        }
        clock.sockets_hot_until.take_if(|time| *time <= hub.now);

        let polled = hub.hot.len() + hub.channels_on_rails;
        let interval = match (self.channels.len() > polled, std::mem::take(&mut clock.worked)) {
            (true, true) => LOOK_EAGERLY,
            (true, false) => Duration::ZERO,
            (false, _) => LOOK_LAZILY,
        };
        // No timer may fire while its answer could be waiting.
        let timer_due = hub.timers.first().is_some_and(|timer| timer.0 <= hub.now);
        if hub.now >= clock.looked_at + interval || timer_due || clock.is_virtual() {
            (clock.look, clock.looked_at) = (true, hub.now);
        }
        let delay = if polled == 0 { SOCKET_ACK_DELAY } else { ACK_DELAY };
        if !hub.owing.is_empty() && hub.now >= *clock.owed_since.get_or_insert(hub.now) + delay {
            self.pay_acks();
        }
    }

    pub(super) fn pay_acks(&mut self) {
        self.clock.owed_since = None;
        while let Some(channel) = self.hub.owing.pop() {
            self.visit(channel, Connection::pay_acks);
        }
        self.flush();
    }

    pub(super) fn finish_chores(&mut self) {
        let now = self.hub.now;
        while let Some(&(time, channel)) = self.hub.timers.first()
            && time <= now
        {
            self.hub.timers.pop_first();
            self.section("timers", |core| _ = core.visit(channel, Connection::handle_time));
        }
        self.hub.throttles.handle_time(now);
        if now >= self.clock.swept_at + SWEEP {
            self.clock.swept_at = now;
            self.cool(true);
        }
        if now >= self.clock.ticked_at + HEARTBEAT {
            // If this process was itself stopped, that is not the peers' silence.
            let elapsed =
                (now - std::mem::replace(&mut self.clock.ticked_at, now)).min(2 * HEARTBEAT);
            self.hub.peers.ids().into_iter().for_each(|peer| self.watch_peer(peer, elapsed));
            self.end_denied_channels();
            self.section("giving memory back", Self::trim);
            self.hub.throttles.each().for_each(Throttle::tick);
            self.keep_ports_current();
            if !self.gaps.is_stalled() {
                self.hub.mailbox.note_life(self.has_open_channels());
            }
            self.post_summary();
        }
    }

    /// Stops polling lanes that have no news: all, or those that have been quiet for a while.
    pub(super) fn cool(&mut self, if_quiet: bool) {
        self.hub.hot.retain(|&channel| {
            self.channels.get_mut(channel).is_some_and(|connection| !connection.cool(if_quiet))
        });
    }

    fn watch_peer(&mut self, id: PeerId, elapsed: Duration) {
        let Some(peer) = self.hub.peers.get_mut(id) else { return };
        let has_fallen_silent = peer.tick(elapsed);
        let probed = peer.take_probes(self.hub.config.tuning.keepalive);
        if let Some(silence) = peer.silent_for() {
            let channels = peer.channels();
            if has_fallen_silent {
                let peer =
                    channels.first().and_then(|&channel| self.channels.get(channel)?.peer_addr());
                tracing::warn!(
                    ?peer,
                    "a peer has fallen silent; it is paused, or its host is becoming unreachable"
                );
                channels
                    .iter()
                    .for_each(|&channel| _ = self.visit(channel, Connection::note_silence));
            }
            for channel in channels {
                self.visit(channel, |connection, hub| connection.handle_silence(silence, hub));
            }
        }
        for channel in probed {
            self.visit(channel, Connection::probe);
        }
    }

    fn end_denied_channels(&mut self) {
        let living =
            self.channels.iter_mut().filter(|(_, connection)| connection.check_alive().is_ok());
        let denied = living.filter_map(|(channel, connection)| {
            Some((channel, connection.check_policy(&self.hub).err()?))
        });
        for (channel, cause) in Vec::from_iter(denied) {
            self.visit(channel, |connection, hub| connection.fail(cause, hub));
        }
    }

    fn keep_ports_current(&mut self) {
        let (hub, age) = (&mut self.hub, self.clock.ticked_at - self.clock.surveyed_at);
        let wanted = hub.ports_in_doubt && age >= SURVEY_IN_DOUBT
            || age >= SURVEY_WHILE_DOWN && hub.ports.some_are_down();
        if wanted && !hub.ports.is_empty() && !self.channels.is_empty() {
            (hub.ports_in_doubt, self.clock.surveyed_at) = (false, hub.now);
            hub.survey(None);
        }
    }

    fn trim(&mut self) {
        self.hub.reorderers.trim();
        self.hub.pool.trim();
        self.hub.peers.trim();
        for adapter in self.hub.rails.trim() {
            self.hub.unwatch(&adapter.domain);
            self.past_requests += adapter.domain.counters().requests;
        }
    }

    /// Has the descriptor turn readable when the clock next calls for something.
    pub(super) fn set_alarm(&mut self) -> Result<()> {
        let ticks = !self.channels.is_empty()
            || !self.hub.rails.adapters.is_empty()
            || self.hub.pool.bytes() + self.hub.peers.cache_bytes() > 0;
        let tick = ticks.then(|| self.clock.ticked_at + HEARTBEAT);
        let (now, timer) = (self.hub.host.now(), self.hub.timers.first().map(|timer| timer.0));
        self.clock.set_alarm(
            [
                timer,
                tick,
                self.hub.throttles.handle_time(now),
                self.clock.helps_every.map(|time| now + time),
            ]
            .into_iter()
            .flatten()
            .min(),
            now,
        )
    }
}
