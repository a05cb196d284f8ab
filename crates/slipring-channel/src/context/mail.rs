//! What other threads bring a context: peers, adapters and queue pairs.

use slipring_link::{AnyProvider, QueueMaker};
use slipring_proto::wire::Acks;
use slipring_proto::wire::frame::Frame;
use slotmap::KeyData;

use super::channels::Channels;
use super::lanes;
use super::monitor::Monitor;
use super::turn_budget::Cost;
use crate::channel::Origin;
use crate::connection::{Connection, Paths};
use crate::error::Error;
use crate::host::{Mail, NewSocket};
use crate::lane::{CallId, Callbacks, EventSource, RailEnd, SocketLane, Survey};
use crate::resources::Resources;

/// Handles the oldest of the mail that has been collected, as far as the turn's budget goes.
pub(super) fn handle_some(channels: &mut Channels, monitor: &mut Monitor) {
    while let Some(mail) = channels.resources.queues.mail.pop_front() {
        handle(mail, channels, monitor);
        channels.turn_budget.spend(Cost::Step);
        if channels.turn_budget.is_spent() {
            break;
        }
    }
}

fn handle(mail: Mail, channels: &mut Channels, monitor: &mut Monitor) {
    channels.resources.queues.sockets_used = true;
    match mail {
        Mail::Arrived(socket) => admit(*socket, channels),
        // A context's own listeners take no plain clients.
        Mail::Plain(..) => {}
        Mail::Dialed(channel, result) => {
            channels.visit(channel, |state, resources| state.main.handle_dialed(result, resources));
        }
        Mail::Prepared { channel, is_companion, id, result } => {
            channels.visit(channel, |state, resources| {
                state
                    .connection(is_companion)?
                    .with_paths(resources, |paths, scope| paths.handle_prepared(id, result, scope))
            });
        }
        Mail::PreparedForMemory(channel, setup_id, result) => {
            channels.visit(channel, |state, resources| {
                state
                    .remote_memory_mut(true)
                    .map(|memory| memory.handle_prepared(setup_id, result, resources))
            });
        }
        Mail::Control(request) => monitor.handle_request(request, channels),
        Mail::Surveyed(result) => take_survey(result, channels),
        Mail::DeviceNames(names) => {
            if !names.iter().all(|name| channels.resources.rdma.ports.knows_device(name)) {
                channels.resources.survey(None);
            }
        }
        Mail::Opened(end, result) => take_adapter(end, result, channels),
        Mail::CallEnded(id) => finish_call(id, channels),
        Mail::Callback(channel, end, failure) => {
            channels.visit(channel, |state, resources| {
                state.handle_callback(end, failure.as_deref(), resources)
            });
        }
    }
}

fn finish_call(id: CallId, channels: &mut Channels) {
    if let Some(adapter) = channels.resources.rdma.rails.adapter_of_call(id) {
        lanes::poll_adapter(channels, adapter);
    }
    let resources = &mut channels.resources;
    let Callbacks { channels, failure } = resources.rdma.rails.finish_call(id, &resources.budget);
    let (end, cause) = failure.map(|(end, error)| (end, error.to_string())).unzip();
    resources.call_back(channels, end, cause.as_deref());
}

fn take_survey(result: slipring_fabric::Result<Survey>, channels: &mut Channels) {
    let Resources { rdma, now, random, .. } = &mut channels.resources;
    let waiters = rdma.survey_waiters.take().unwrap_or_default();
    let has_changed =
        result.map(|survey| rdma.ports.update(survey)).map_err(|error| error.to_string());
    let failure = has_changed.as_ref().err().map(String::as_str);
    rdma.note_survey(failure, *now, random);
    channels.resources.call_back(waiters, None, failure);
    if has_changed == Ok(true) {
        channels.visit_all(|state, resources| {
            state
                .connections()
                .for_each(|connection| _ = connection.with_paths(resources, Paths::choose_soon));
        });
    }
}

fn take_adapter(
    end: RailEnd,
    result: slipring_fabric::Result<(AnyProvider, QueueMaker)>,
    channels: &mut Channels,
) {
    let resources = &mut channels.resources;
    let added = result.map_err(Error::from).and_then(|opened| {
        let rails = &mut resources.rdma.rails;
        let id = rails.add_adapter(opened, end, &resources.budget);
        let watched = resources.poller.watch(&rails.adapters[id].domain, EventSource::Adapter(id));
        watched.inspect_err(|_| _ = rails.adapters.remove(id))
    });
    let failure = added.err().map(|error| error.to_string());
    let waiters = resources.rdma.adapter_waiters.take().unwrap_or_default();
    resources.call_back(waiters, Some(end), failure.as_deref());
}

/// Takes a client: as a new channel, or as an old one's new socket.
pub(super) fn admit(mut socket: NewSocket, channels: &mut Channels) {
    if !socket.admitted.resumes() {
        let origin = Origin::Listener(socket.backlog_place.take());
        channels
            .insert(origin, |channel, resources| Connection::accept(channel, socket, resources));
        return;
    }
    let channel = KeyData::from_ffi(socket.introduction.server_channel.get()).into();
    if channels.visit(channel, |state, resources| state.handle_resumer(&socket, resources))
        != Some(true)
    {
        let mut goodbye = Vec::new();
        Frame::Goodbye { acks: Acks::default(), reason: b"it no longer has this channel" }
            .encode(0, &mut goodbye);
        SocketLane::new(socket.writer).send(&goodbye);
    }
}
