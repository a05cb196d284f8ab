//! A reply's attachments, as its handler gives them.

use std::sync::Mutex;

use bytes::Bytes;
use slipring_channel::runtime::lock;

use super::attachment::Attachment;
use super::wire::{self, Landing, MAX_ATTACHMENTS};
use crate::Connection;
use crate::remote::Grant;
use crate::rpc::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(in crate::rpc) struct ReplyAttachments {
    connection: Connection,
    landing: Landing,
    max_message_bytes: usize,
    /// Absent once the reply has been made.
    given: Mutex<Option<Given>>,
}

#[derive(Debug, Default)]
struct Given {
    lens: Vec<u64>,
    total_bytes: u64,
    inline: Vec<Bytes>,
    /// Writes that have begun, and have not succeeded.
    unfinished: usize,
}

impl ReplyAttachments {
    pub(in crate::rpc) fn new(
        connection: Connection,
        landing: Landing,
        max_message_bytes: usize,
    ) -> Self {
        Self { connection, landing, max_message_bytes, given: Mutex::new(Some(Given::default())) }
    }

    /// How many bytes the caller takes.
    pub(in crate::rpc) fn capacity(&self) -> u64 {
        match self.landing {
            Landing::Inline { capacity } => capacity.min(self.max_message_bytes as u64),
            Landing::Lent { grant, .. } => grant.len(),
        }
    }

    pub(in crate::rpc) async fn add(&self, attachment: Attachment) -> Result<()> {
        let len = attachment.len() as u64;
        match self.landing {
            Landing::Inline { .. } => {
                let bytes = attachment.into_bytes()?;
                // The clone is the one that may be dropped under the lock, so the user's destructor does not run there.
                self.place(len, |given| given.inline.push(bytes.clone())).map(drop)
            }
            Landing::Lent { .. } if len == 0 => self.place(0, |_| {}).map(drop),
            Landing::Lent { grant, wants_notices } => {
                self.write(attachment, grant, wants_notices).await
            }
        }
    }

    /// Lists an attachment of `len` bytes, and returns where it starts.
    fn place(&self, len: u64, note: impl FnOnce(&mut Given)) -> Result<u64> {
        let mut given = lock(&self.given);
        let given =
            given.as_mut().ok_or_else(|| Error::after(ErrorKind::Failed, "the call has ended"))?;
        let (start, capacity) = (given.total_bytes, self.capacity());
        if given.lens.len() == MAX_ATTACHMENTS {
            let why = format!("a reply may have up to {MAX_ATTACHMENTS} attachments");
            return Err(Error::after(ErrorKind::TooLong, why));
        } else if len > capacity - start {
            let why = format!(
                "the reply's attachments come to {} bytes, and the caller has room for {capacity}",
                start.saturating_add(len)
            );
            return Err(Error::after(ErrorKind::TooLong, why));
        }
        given.lens.push(len);
        given.total_bytes += len;
        note(given);
        Ok(start)
    }

    async fn write(&self, attachment: Attachment, grant: Grant, wants_notices: bool) -> Result<()> {
        let (peer, pages) = (self.connection.remote()?, attachment.into_pages()?);
        let len = pages.len() as u64;
        let start = self.place(len, |given| given.unfinished += 1)?;
        let written = peer.write_pages(grant, start, &pages);
        let notified = wants_notices.then(|| peer.notify(grant, start + len));
        written.await?;
        if let Some(notified) = notified {
            notified.await?;
        }
        lock(&self.given).iter_mut().for_each(|given| given.unfinished -= 1);
        Ok(())
    }

    /// Makes the reply's first message, and gives the inline attachments that follow it.
    pub(in crate::rpc) fn seal(&self, body: &[u8]) -> Result<(Bytes, Vec<Bytes>)> {
        let given = lock(&self.given).take().unwrap_or_default();
        if given.unfinished > 0 {
            return Err(Error::after(
                ErrorKind::Failed,
                "the handler replied before all its attachments had landed",
            ));
        }
        Ok((wire::encode_reply(&given.lens, body), given.inline))
    }
}
