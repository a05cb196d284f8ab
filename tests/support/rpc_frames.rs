//! RPC's frames, for peers that write them by hand. `docs/wire-format.md` describes each kind.
#![allow(missing_docs)]

pub const CALL: u8 = 2;
pub const REPLY: u8 = 3;
pub const BEGIN: u8 = 4;
pub const ITEM: u8 = 5;
pub const END: u8 = 6;
pub const FAILURE: u8 = 7;
pub const CANCEL: u8 = 8;
pub const CREDIT: u8 = 9;
pub const ASK: u8 = 11;
pub const TIMES: u8 = 12;
pub const OFFER: u8 = 13;
pub const ACCEPT: u8 = 14;
pub const BULK_CALL: u8 = 15;
pub const UPLOAD_CALL: u8 = 16;
pub const DATA: u8 = 17;

/// One of the call `id`, which says whether `more` of its message follows.
pub fn frame(id: u16, kind: u8, more: bool, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes()[..], &id.to_le_bytes(), &[kind, more.into()], body].concat()
}

/// A whole call with no deadline.
pub fn call(id: u16, name: &[u8], body: &[u8]) -> Vec<u8> {
    call_of_kind(id, CALL, name, body)
}

pub fn call_of_kind(id: u16, kind: u8, name: &[u8], body: &[u8]) -> Vec<u8> {
    frame(id, kind, false, &[&[0xff; 8][..], &[name.len() as u8], name, body].concat())
}

/// The offer of a message of `len` bytes.
pub fn offer(id: u16, len: u32) -> Vec<u8> {
    frame(id, OFFER, false, &[&len.to_le_bytes()[..], &[0]].concat())
}
