//! Handing what comes from sockets, doorbells, adapters and other threads to the part of a channel that it is for.

use slipring_fabric::Event as Completion;
use slipring_proto::wire::frame::Frame;

use super::ChannelState;
use super::companion::Companion;
use crate::connection::NO_COMPANION;
use crate::error::{Error, Result};
use crate::host::NewSocket;
use crate::lane::{QueueUser, RailEnd, RailId};
use crate::remote::Loss;
use crate::resources::Resources;

/// Reads of a socket in one go, so that one peer cannot keep the context.
const MAX_READS: usize = 16;

impl ChannelState {
    /// Reads the socket, and goes on writing to it. Returns whether it has been emptied.
    pub(crate) fn handle_socket(&mut self, buffer: &mut [u8], resources: &mut Resources) -> bool {
        self.perform_actions(resources);
        for _ in 0..MAX_READS {
            let landed = self.main.protocol().inbox().landed();
            let Some(input) = self.main.socket_input() else { return true };
            let is_from_reader = input.has_frames_for_context();
            let (len, is_new) = match input.read(buffer) {
                Ok(read) => read,
                Err(error) => {
                    self.main.lose_socket(error);
                    return true;
                }
            };
            if is_new {
                resources.peers.note_heard(self.main.identity().peer);
            }
            let result = self.handle_frames(&buffer[..len], resources);
            self.connections().for_each(|connection| connection.finish_frames());
            let data_bytes = self.main.protocol().inbox().landed() - landed;
            if let Some(input) = self.main.socket_input().filter(|_| data_bytes > 0) {
                input.note_data(data_bytes, resources.now);
            }
            if let Err(error) = result {
                self.main.fail(error);
                return true;
            } else if len < buffer.len() && !is_from_reader {
                return true;
            }
        }
        false
    }

    /// Acts on the frames that its reader has read from the socket and could not act on, if there are any.
    pub(crate) fn handle_frames_from_reader(
        &mut self,
        buffer: &mut [u8],
        resources: &mut Resources,
    ) {
        if self.main.socket_input().is_some_and(|input| input.has_frames_for_context()) {
            self.handle_socket(buffer, resources);
        }
    }

    /// Takes the socket back from a reader that has stopped reading. Returns whether that still has it.
    pub(crate) fn sweep_socket(&mut self, resources: &mut Resources) -> bool {
        let mut was_read = false;
        self.main.change_socket_reader(|input| was_read = input.sweep());
        if was_read {
            resources.peers.note_heard(self.main.identity().peer);
        }
        self.main.socket_is_with_reader()
    }

    fn handle_frames(&mut self, mut bytes: &[u8], resources: &mut Resources) -> Result<()> {
        while let Some(input) = self.main.socket_input() {
            let Some((frame, is_for_companion)) = input.next_frame(&mut bytes)? else { break };
            resources.queues.sockets_used |= frame != Frame::Heartbeat;
            if is_for_companion {
                self.handle_companions_frame(frame, resources)?;
            } else if self.main.handle_frame(frame, resources)?
                && let Frame::Companion(is_offered) = frame
            {
                self.handle_companion_call(is_offered, resources)?;
            }
            self.perform_actions(resources);
        }
        Ok(())
    }

    /// An error is the channel's. One of the companion's own ends that, and the remote memory then passes it on.
    fn handle_companions_frame(
        &mut self,
        frame: Frame<'_>,
        resources: &mut Resources,
    ) -> Result<()> {
        let Some(companion) =
            self.companion.as_mut().filter(|_| self.main.protocol().socket_is_open())
        else {
            return Err(NO_COMPANION);
        };
        if !companion.connection.has_socket() {
            return Ok(());
        }
        let result = match (companion.connection.handle_frame(frame, resources), frame) {
            (Ok(true), Frame::Companion(has_ring)) => companion.confirm_lane(has_ring, resources),
            (Ok(true), _) => {
                companion.should_run = true;
                Ok(())
            }
            (result, _) => result.map(drop),
        };
        if let Err(error) = result {
            companion.connection.fail(error);
        }
        Ok(())
    }

    /// Acts on the peer's offer or acceptance of a companion, or else on its wish for one.
    fn handle_companion_call(&mut self, is_offered: bool, resources: &mut Resources) -> Result<()> {
        if self.companion.is_none() {
            if is_offered == self.main.protocol().role().is_client {
                return Err(Error::Protocol("it spoke of a companion out of turn"));
            }
            self.companion = Some(Box::new(Companion::new(&mut self.main, resources)?));
            if !is_offered {
                self.call_for_companion();
            }
        }
        match &mut self.companion {
            Some(companion) if is_offered => companion.join_socket(&mut self.main, resources),
            _ => Ok(()),
        }
    }

    /// Gives it a client's new socket, if that client is its other end.
    pub(crate) fn handle_resumer(&mut self, socket: &NewSocket, resources: &mut Resources) -> bool {
        if !self.main.admit_resumer(socket) {
            return false;
        }
        self.perform_actions(resources);
        if self.main.check_alive().is_err() {
            return false;
        }
        if let Err(error) = self.main.welcome(socket, resources) {
            self.main.fail(error);
        }
        true
    }

    /// Acts on being woken, or on a change of doorbell.
    pub(crate) fn handle_doorbell(&mut self, buffer: &mut [u8], resources: &mut Resources) {
        let wakeup_was_lost = resources.doorbells.take_lost_wakeup(self.id());
        if let Some(companion) = &mut self.companion {
            companion.connection.handle_doorbell(false, resources);
        }
        if !self.main.has_shm_ring() {
            return;
        }
        let peer_has_closed = self.main.handle_doorbell(wakeup_was_lost, resources);
        if !peer_has_closed && resources.doorbells.serves(self.id()) {
            return resources.peers.note_heard(self.main.identity().peer);
        }
        // Its last messages, and its goodbye, come before the news that it has gone.
        self.main.drain_ring();
        self.handle_socket(buffer, resources);
        self.perform_actions(resources);
        if peer_has_closed {
            self.main.protocol_mut().end(Error::PeerGone.into());
        } else {
            self.main.end_if_unreachable(resources);
        }
    }

    /// Reads a ring whose peer has published something. Returns whether more is left to read.
    #[inline]
    pub(crate) fn poll_ring(&mut self, is_companion: bool, resources: &mut Resources) -> bool {
        let is_shared = self.tasks.is_some();
        let Some(connection) = self.connection(is_companion) else { return false };
        if connection.ring_has_news() {
            connection.read_ring();
        }
        if is_shared {
            // A task may have read it, and left acknowledgements that the peer waits for.
            connection.protocol_mut().request_transmit();
        }
        resources.peers.note_heard(connection.identity().peer);
        connection.ring_has_news()
    }

    /// Handles an event of one of its queue pairs. For a shared receive, `buffer` already holds the packet.
    #[inline]
    pub(crate) fn handle_completion(
        &mut self,
        user: QueueUser,
        completion: Completion,
        buffer: &mut [u8],
        resources: &mut Resources,
    ) {
        if !user.is_one_sided {
            self.connections().any(|connection| {
                connection.handle_completion(user.rail, completion, buffer, resources)
            });
        } else if let Some(memory) = self.remote_memory_mut(true) {
            memory.handle_completion(user.rail, completion, resources);
        }
    }

    /// Gives up its queue pairs on a rail that has failed.
    pub(crate) fn lose_rail(&mut self, rail: RailId, cause: &str, resources: &mut Resources) {
        for connection in self.connections() {
            connection
                .with_paths(resources, |paths, scope| paths.lose_lanes(Some(rail), cause, scope));
        }
        if let Some(memory) = self.remote_memory_mut(true) {
            memory.lose_rail(Loss::Rail(rail), cause, resources);
        }
    }

    /// Goes on with what waited for another thread. `failure` is why there is no survey of the ports, or with `end` no rail there.
    pub(crate) fn handle_callback(
        &mut self,
        end: Option<RailEnd>,
        failure: Option<&str>,
        resources: &mut Resources,
    ) {
        for connection in self.connections() {
            connection.with_paths(resources, |paths, scope| {
                paths.handle_callback(failure.map(|cause| (end, cause)), scope)
            });
        }
        if let (Some(memory), Some(end), Some(cause)) = (self.remote_memory_mut(true), end, failure)
        {
            memory.lose_rail(Loss::RailEnd(end), cause, resources);
        }
    }
}
