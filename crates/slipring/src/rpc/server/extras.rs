//! Making what a bulk call, or one with a stream of requests, has beyond others.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::answer::State;
use crate::rpc::bulk::wire::CallTable;
use crate::rpc::bulk::{Fetcher, ReplyAttachments};
use crate::rpc::call::{Bulk, Caller, Extra};
use crate::rpc::lock::lock;
use crate::rpc::upload::{Queue, Reader};
use crate::rpc::wire::{self, Kind};

/// Takes the table from the front of `body`.
pub(super) fn of_bulk_call(
    body: &mut Bytes,
    caller: &Caller,
    state: &Mutex<State>,
) -> io::Result<Arc<Extra>> {
    let table = CallTable::decode(body)
        .ok_or_else(|| wire::broken("a call's attachments are malformed"))?;
    let (state, connection) = (lock(state), &caller.connection);
    let fetcher = Fetcher::new(connection.clone(), state.usage.clone(), state.max_message_bytes);
    Ok(Arc::new(Extra::Bulk(Bulk {
        attachments: table
            .attachments
            .into_iter()
            .map(|carried| fetcher.attachment(carried))
            .collect(),
        fetcher,
        reply: ReplyAttachments::new(connection.clone(), table.landing, state.max_message_bytes),
    })))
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
