//! What other threads bring a context: peers, adapters and queue pairs.

use slipring_link::{AnyProvider, QueueMaker};
use slotmap::KeyData;

use super::Core;
use crate::connection::Connection;
use crate::host::{Guest, Mail};
use crate::hub::Source;
use crate::lane::SocketLane;
use crate::lane::{RailEnd, Survey};
use crate::remote::Loss;
use crate::{Channel, Error};
use slipring_proto::wire::Acks;
use slipring_proto::wire::frame::Frame;

impl Core {
    pub(super) fn handle_mail(&mut self, mail: Mail) {
        self.hub.sockets_used = true;
        match mail {
            Mail::Arrived(guest) => self.admit(*guest),
            // A context's own listeners take no plain clients.
            Mail::Plain(..) => {}
            Mail::Dialed(channel, result) => {
                _ = self.visit(channel, |connection, hub| connection.handle_dialed(result, hub))
            }
            Mail::Prepared(channel, id, result) => {
                self.visit(channel, |connection, hub| connection.handle_prepared(id, result, hub));
            }
            Mail::PreparedForMemory(channel, lane, result) => {
                if let Some((link, hub)) = self.stir(channel) {
                    link.handle_prepared(lane, result, hub);
                }
            }
            Mail::Control(order) => self.handle_order(order),
            Mail::Surveyed(result) => self.take_survey(result),
            Mail::Opened(site, result) => self.take_adapter(site, result),
        }
    }

    fn take_survey(&mut self, result: slipring_fabric::Result<Survey>) {
        let waiters = self.hub.port_waiters.take().unwrap_or_default();
        let changed =
            result.map(|survey| self.hub.ports.update(survey)).map_err(|error| error.to_string());
        let failure = changed.as_ref().err().map(|why| (None, why.as_str()));
        for channel in waiters {
            self.visit(channel, |connection, hub| connection.handle_rail(failure, hub));
        }
        if changed == Ok(true) {
            self.channels
                .values_mut()
                .for_each(|connection| connection.plan_staffing(&mut self.hub));
        }
    }

    fn take_adapter(
        &mut self,
        site: RailEnd,
        result: slipring_fabric::Result<(AnyProvider, QueueMaker)>,
    ) {
        let hub = &mut self.hub;
        let added = result.map_err(Error::from).and_then(|opened| {
            let id = hub.rails.add_adapter(opened, site, hub.config.shared_receives);
            hub.watch(&hub.rails.adapters[id].domain, Source::Adapter(id))
                .inspect_err(|_| _ = hub.rails.adapters.remove(id))
        });
        let why = added.err().map(|error| error.to_string());
        let failure = why.as_deref().map(|why| (Some(site), why));
        for channel in self.hub.rail_waiters.take().unwrap_or_default() {
            self.visit(channel, |connection, hub| connection.handle_rail(failure, hub));
            if let (Some((link, hub)), Some(why)) = (self.stir(channel), &why) {
                link.lose_rail(Loss::RailEnd(site), why, hub);
            }
        }
    }

    /// Makes a channel for a new client. One that is `awaited` is reported as if we had connected it.
    pub(super) fn open_for(&mut self, guest: Guest, awaited: bool) -> Channel {
        self.hub.mailbox.note_life(true);
        let channel = self
            .channels
            .insert_with_key(|id| Connection::accept(id, guest, awaited, &mut self.hub));
        self.visit(channel, Connection::service);
        channel
    }

    /// Takes a client: as a new channel, or as an old one's new socket.
    pub(super) fn admit(&mut self, guest: Guest) {
        if !guest.standby.resumes() {
            self.open_for(guest, false);
            return;
        }
        let channel = KeyData::from_ffi(guest.introduction.server_channel.get()).into();
        if self.visit(channel, |connection, hub| connection.handle_resumer(&guest, hub))
            != Some(true)
        {
            let reason = b"it no longer has this channel";
            SocketLane::new(guest.wire).say(Frame::Goodbye { acks: Acks::default(), reason });
        }
    }
}
