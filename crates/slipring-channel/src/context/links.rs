//! Joins each channel that uses remote memory to its companion and its link.

use super::Core;
use crate::connection::Connection;
use crate::hub::{Errand, Hub};
use crate::remote::RemoteMemory;
use crate::{Channel, Error, Event, Result};

impl Core {
    /// The link of a channel that the user may name. It is made if need be, and will run at the next flush.
    pub(super) fn link(&mut self, channel: Channel) -> Result<(&mut RemoteMemory, &mut Hub)> {
        let connected = self.channel(channel)?.0.check_connected();
        if !self.links.contains_key(channel) {
            connected.and_then(|()| self.make_link(channel))?;
            self.channels[channel].call_for_companion(&mut self.hub);
        }
        self.stir(channel).ok_or(Error::NoChannel)
    }

    /// Has a channel's link run at the next flush, if it has one.
    pub(super) fn stir(&mut self, channel: Channel) -> Option<(&mut RemoteMemory, &mut Hub)> {
        let link = self.links.get_mut(channel)?;
        if !link.set_scheduled(true) {
            self.hub.errands.push_back((channel, Errand::Run));
        }
        Some((link, &mut self.hub))
    }

    fn make_link(&mut self, channel: Channel) -> Result<()> {
        let hub = &mut self.hub;
        let incarnation = hub.host.random()?;
        let checkpoint = self.channels[channel].new_checkpoint(hub)?;
        let id = self.channels.insert_with_key(|id| Connection::new(id, 0));
        self.channels[id] = self.channels[channel]
            .make_companion(id, hub)
            .inspect_err(|_| _ = self.channels.remove(id))?;
        self.links
            .insert(channel, Box::new(RemoteMemory::new(channel, id, incarnation, checkpoint)));
        self.stir(channel);
        Ok(())
    }

    pub(super) fn do_errand(&mut self, channel: Channel, errand: Errand) {
        let companion = self.links.get(channel).map(|link| link.companion()).unwrap_or_default();
        let done = match errand {
            Errand::Run => self.run_link(channel),
            Errand::Greet(offered) => self.greet_companion(channel, offered),
            Errand::Relay(mut frames) => {
                self.visit(companion, |companion, hub| companion.take_relayed(&frames, hub));
                frames.clear();
                self.hub.spare_frames = frames;
                Ok(())
            }
            Errand::FollowSocket => {
                Ok(_ = self.visit(companion, |companion, hub| companion.follow_socket(hub)))
            }
            Errand::Write => Ok(_ = self.visit(companion, Connection::follow_room)),
            Errand::CheckSocket => {
                Ok(_ = self.visit(channel, |connection, hub| connection.check_socket(hub)))
            }
        };
        if let Err(error) = done {
            self.visit(channel, |connection, hub| connection.fail(error, hub));
        }
    }

    /// Acts on the peer's offer or acceptance of a companion, or else on its wish for one.
    fn greet_companion(&mut self, channel: Channel, offered: bool) -> Result<()> {
        if self.channels.get(channel).is_none_or(|connection| connection.check_alive().is_err()) {
            return Ok(());
        }
        if !self.links.contains_key(channel) {
            if offered == self.channels[channel].is_client() {
                return Err(Error::Protocol("it spoke of a companion out of turn"));
            }
            self.make_link(channel)?;
            if !offered {
                self.channels[channel].call_for_companion(&mut self.hub);
            }
        }
        match self.channels.get_disjoint_mut([channel, self.links[channel].companion()]) {
            Some([connection, companion]) if offered => {
                connection.seat_companion(companion, &mut self.hub)
            }
            _ => Ok(()),
        }
    }

    /// An error is one that the channel must share.
    fn run_link(&mut self, channel: Channel) -> Result<()> {
        let (Some(link), hub) = (self.links.get_mut(channel), &mut self.hub) else { return Ok(()) };
        link.set_scheduled(false);
        let mut result = Ok(());
        if let Some([connection, companion]) =
            self.channels.get_disjoint_mut([channel, link.companion()])
        {
            companion.forget_all();
            link.set_closing(connection.is_closing());
            result = connection.check_alive().and_then(|()| link.run(companion, hub));
            connection.follow_companion(
                Some(companion).filter(|_| result.is_ok()),
                link.has_unsent(),
                hub,
            );
        }
        result.clone().err().into_iter().for_each(|cause| self.end_link(channel, cause));
        if let (Some(link), Some(connection)) =
            (self.links.get_mut(channel), self.channels.get_mut(channel))
        {
            if link.take_fresh_news() {
                connection.report(Event::Memory(channel), &mut self.hub);
            }
            if link.has_ended() {
                connection.follow_companion(None, false, &mut self.hub);
            }
        }
        // The channel learns of the peer's leaving by itself, after the peer's last messages.
        let left = matches!(result, Err(Error::PeerGone | Error::PeerClosed | Error::Aborted(_)));
        if left
            || self.channels.get(channel).is_none_or(|connection| connection.check_alive().is_err())
        {
            Ok(())
        } else {
            result
        }
    }

    /// Takes the companion's last messages, and then ends it and the link.
    pub(super) fn end_link(&mut self, channel: Channel, cause: Error) {
        let (Some(link), hub) = (self.links.get_mut(channel), &mut self.hub) else { return };
        if let Some(mut companion) = self.channels.remove(link.companion()) {
            companion.read_shm(hub);
            if !matches!(cause, Error::Protocol(_)) {
                let _ = link.receive(&mut companion, hub);
            }
            companion.end(cause.clone(), false, hub);
        }
        link.end(cause, hub);
    }
}
