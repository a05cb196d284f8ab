//! Making and ending what a bulk call, or one with a stream of requests, has beyond others.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::answer::State;
use crate::Connection;
use crate::rpc::bulk::wire::CallTable;
use crate::rpc::bulk::{CallMemory, IncomingAttachment, ReplyAttachments};
use crate::rpc::call::{Bulk, Extra};
use crate::rpc::lock::lock;
use crate::rpc::memory::Reservation;
use crate::rpc::upload::{Queue, Reader};
use crate::rpc::wire::{self, Kind};
use crate::rpc::{Error, ErrorKind, Response, Result};

/// Takes the table from the front of `body`. `reservation` is the request's.
pub(super) fn of_bulk_call(
    body: &mut Bytes,
    reservation: Option<&Reservation>,
    connection: &Connection,
    state: &Mutex<State>,
) -> io::Result<Arc<Extra>> {
    let table = CallTable::decode(body)
        .ok_or_else(|| wire::broken("a call's attachments are malformed"))?;
    let &State { ref usage, max_message_bytes: limit, .. } = &*lock(state);
    let memory = CallMemory::new(usage.clone(), reservation);
    let attachments =
        IncomingAttachment::all(table.attachments, connection.clone(), memory.clone(), limit);
    let reply = ReplyAttachments::new(table.landing, connection.clone(), memory.clone(), limit);
    Ok(Arc::new(Extra::Bulk(Bulk { attachments, memory, reply })))
}

pub(super) fn of_upload(id: u16, shared_state: &Arc<Mutex<State>>) -> io::Result<Arc<Extra>> {
    let (queue, mut state) = (Queue::new(), lock(shared_state));
    if state.uploads.contains_key(&id) {
        return Err(wire::broken("two calls have one number"));
    }
    state.uploads.insert(id, queue.clone());
    let (own_queue, shared_state) = (queue.clone(), shared_state.clone());
    let send_credit = move |bytes: u32| {
        let mut state = lock(&shared_state);
        // Its number may be another call's by now.
        if state.uploads.get(&id).is_some_and(|queue| Arc::ptr_eq(queue, &own_queue)) {
            state.outbox.push(id, Kind::Credit, &[&bytes.to_le_bytes()], &Bytes::new());
            state.outbox.send(true);
        }
    };
    let reader = Reader::new(queue, state.usage.clone(), state.max_message_bytes, send_credit);
    Ok(Arc::new(Extra::Upload(Mutex::new(Some(reader)))))
}

/// A started call's extras. Dropping it ends the call for them, whether that has replied, failed or been cancelled.
pub(super) struct StartedExtra(pub(super) Arc<Extra>);

impl StartedExtra {
    /// Awaits the handler's `response`, and adds the attachments that it has given.
    pub(super) async fn complete(
        self,
        response: impl Future<Output = Result<Response>>,
    ) -> Result<Response> {
        let Some(bulk) = self.0.bulk() else { return response.await };
        let response = tokio::select! {
            biased;
            response = response => response?,
            error = bulk.memory.stalled() => return Err(error),
        };
        match response {
            Response::One(body) => bulk.reply.seal(&body).map(Response::One),
            Response::Many(_) => {
                Err(Error::after(ErrorKind::Encoding, "the method streams its replies"))
            }
        }
    }
}

impl Drop for StartedExtra {
    fn drop(&mut self) {
        if let Some(bulk) = self.0.bulk() {
            bulk.memory.end_call();
        }
    }
}
