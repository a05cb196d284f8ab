//! The tables of a bulk call and of its reply. `docs/wire-format.md` describes them.

use bytes::{Buf, BufMut, Bytes};

use crate::remote::Grant;

/// The most attachments of a request, or of a reply. A grant keeps as many notices.
pub(in crate::rpc) const MAX_ATTACHMENTS: usize = 1024;

/// Where the bytes of a request's attachment are.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::rpc) enum Carried {
    Inline(Bytes),
    Lent(Grant),
}

/// Where a reply's attachments should go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::rpc) enum Landing {
    /// In the reply, with at most so many bytes together.
    Inline { capacity: u64 },
    /// Into a grant, one behind another.
    Lent { grant: Grant, wants_notices: bool },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(in crate::rpc) struct CallTable {
    pub(in crate::rpc) landing: Landing,
    pub(in crate::rpc) attachments: Vec<Carried>,
}

impl CallTable {
    /// The table, and `body` behind it.
    pub(in crate::rpc) fn encode(&self, body: &[u8]) -> Bytes {
        let mut bytes = Vec::with_capacity(128 + body.len());
        match self.landing {
            Landing::Inline { capacity } => {
                bytes.put_u8(0);
                bytes.put_u64_le(capacity);
            }
            Landing::Lent { grant, wants_notices } => {
                bytes.put_u8(1 + u8::from(wants_notices));
                bytes.extend(grant.to_bytes());
            }
        }
        bytes.put_u16_le(self.attachments.len() as u16);
        for attachment in &self.attachments {
            match attachment {
                Carried::Inline(inline) => {
                    bytes.put_u8(0);
                    bytes.put_u32_le(inline.len() as u32);
                    bytes.extend_from_slice(inline);
                }
                Carried::Lent(grant) => {
                    bytes.put_u8(1);
                    bytes.extend(grant.to_bytes());
                }
            }
        }
        bytes.extend_from_slice(body);
        bytes.into()
    }

    /// Takes the table from the front of `bytes`.
    pub(in crate::rpc) fn decode(bytes: &mut Bytes) -> Option<Self> {
        let landing = match bytes.try_get_u8().ok()? {
            0 => Landing::Inline { capacity: bytes.try_get_u64_le().ok()? },
            kind @ (1 | 2) => Landing::Lent { grant: take_grant(bytes)?, wants_notices: kind == 2 },
            _ => return None,
        };
        let attachments = (0..take_count(bytes)?).map(|_| match bytes.try_get_u8().ok()? {
            0 => {
                let len = bytes.try_get_u32_le().ok()? as usize;
                (len <= bytes.len()).then(|| Carried::Inline(bytes.split_to(len)))
            }
            1 => take_grant(bytes).map(Carried::Lent),
            _ => None,
        });
        Some(Self { landing, attachments: attachments.collect::<Option<_>>()? })
    }
}

fn take_grant(bytes: &mut Bytes) -> Option<Grant> {
    let mut grant = [0; 32];
    bytes.try_copy_to_slice(&mut grant).ok().map(|()| Grant::from_bytes(grant))
}

fn take_count(bytes: &mut Bytes) -> Option<usize> {
    Some(bytes.try_get_u16_le().ok()?.into()).filter(|&count| count <= MAX_ATTACHMENTS)
}

/// A reply: its `inline` attachments if it has any, its `body`, and last the table of every attachment's length.
pub(in crate::rpc) fn encode_reply(mut inline: Vec<u8>, body: &[u8], lens: &[u64]) -> Bytes {
    inline.reserve_exact(body.len() + size_of_val(lens) + size_of::<u16>());
    inline.extend_from_slice(body);
    lens.iter().for_each(|&len| inline.put_u64_le(len));
    inline.put_u16_le(lens.len() as u16);
    inline.into()
}

/// Takes that table from the end of `bytes`.
pub(in crate::rpc) fn decode_reply(bytes: &mut Bytes) -> Option<Vec<u64>> {
    let mut take_last = |len| Some(bytes.split_off(bytes.len().checked_sub(len)?));
    let count = take_count(&mut take_last(size_of::<u16>())?)?;
    let mut table = take_last(count * size_of::<u64>())?;
    Some((0..count).map(|_| table.get_u64_le()).collect())
}
