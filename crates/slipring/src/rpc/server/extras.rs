//! Making what a bulk call, or one with a stream of requests, has beyond others.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::answer::State;
use crate::Connection;
use crate::rpc::bulk::wire::CallTable;
use crate::rpc::bulk::{Allowance, Fetcher, ReplyAttachments};
use crate::rpc::call::{Bulk, Extra};
use crate::rpc::lock::lock;
use crate::rpc::memory::Reservation;
use crate::rpc::upload::{Queue, Reader};
use crate::rpc::wire::{self, Kind};

/// Takes the table from the front of `body`. `reservation` is the request's.
pub(super) fn of_bulk_call(
    (body, reservation): (&mut Bytes, Option<&Reservation>),
    connection: &Connection,
    state: &Mutex<State>,
) -> io::Result<Arc<Extra>> {
    let table = CallTable::decode(body)
        .ok_or_else(|| wire::broken("a call's attachments are malformed"))?;
    let State { usage, max_message_bytes, .. } = &*lock(state);
    let allowance = Allowance {
        usage: usage.clone(),
        max_message_bytes: *max_message_bytes,
        has_spare_place: reservation.is_some_and(Reservation::has_spare_place),
    };
    let (fetcher, attachments) = Fetcher::new(connection.clone(), allowance, table.attachments);
    let reply = ReplyAttachments::new(connection.clone(), table.landing, *max_message_bytes);
    Ok(Arc::new(Extra::Bulk(Bulk { attachments, fetcher, reply })))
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
