//! The memory of one bulk call: what travels inline, and what is lent.

use std::ops::Range;

use bytes::Bytes;
use futures_util::future::join_all;

use super::typed::mismatch;
use crate::remote::{Lease, Pages, Rights};
use crate::rpc::bulk::wire::{self, CallTable, Carried, Landing};
use crate::rpc::{Attachment, Error, ErrorKind, Result};
use crate::{Connection, Transport};

/// So much travels inline in each direction. Lending more costs a round trip on shm and TCP.
const INLINE_BYTES: usize = 32 << 10;
/// On an adapter it also costs a key, and another round trip to take that back.
const INLINE_BYTES_ON_VERBS: usize = 256 << 10;

/// What is known of an attachment once a transport has been seen.
#[derive(Debug)]
enum Prepared {
    Inline(Bytes),
    Lendable { pages: Pages, is_shared: bool },
}

#[derive(Debug, Default)]
pub(super) struct Loans {
    pub(super) attachments: Vec<Attachment>,
    pub(super) landing: Option<Pages>,
    pub(super) wants_progress: bool,
    prepared: Vec<Prepared>,
    /// Of memory that the caller has given away. They are revoked in the background.
    given_leases: Vec<Lease<Pages>>,
    /// Of memory that it still has, and so must not go on before they are revoked.
    shared_leases: Vec<Lease<Pages>>,
    /// Of the landing, on the connection that has the call.
    pub(super) landing_lease: Option<Lease<Pages>>,
    /// What the server was told that the reply's attachments may come to.
    capacity: usize,
}

/// A reply, apart from its type.
#[derive(Debug)]
pub(super) struct Parts {
    pub(super) body: Bytes,
    pub(super) attachments: Vec<Bytes>,
    pub(super) landed: Vec<Range<usize>>,
}

impl Loans {
    /// Lends what is long to the server at `connection`, and describes all. A call whose connection closes first is lent again.
    pub(super) fn lend(
        &mut self,
        connection: &Connection,
        max_message_bytes: usize,
    ) -> Result<CallTable> {
        let transport = connection.0.transport;
        let inline_bytes =
            if transport == Transport::Verbs { INLINE_BYTES_ON_VERBS } else { INLINE_BYTES };
        // That leaves room for the body.
        let inline_bytes = inline_bytes.min(max_message_bytes / 2);
        self.prepare(inline_bytes)?;
        let lend = |pages: &Pages, rights| {
            let peer = connection
                .remote()
                .map_err(|error| Error::before(ErrorKind::Unavailable, error))?;
            peer.lend_pages(pages, rights).map_err(|error| {
                let kind =
                    if connection.is_alive() { ErrorKind::Failed } else { ErrorKind::Unavailable };
                Error::before(kind, format_args!("cannot lend the call's memory: {error}"))
            })
        };

        let mut attachments = Vec::with_capacity(self.prepared.len());
        for prepared in &self.prepared {
            attachments.push(match prepared {
                Prepared::Inline(bytes) => Carried::Inline(bytes.clone()),
                Prepared::Lendable { pages, is_shared } => {
                    let lease = lend(pages, Rights::READ)?;
                    let grant = lease.grant();
                    let leases =
                        if *is_shared { &mut self.shared_leases } else { &mut self.given_leases };
                    leases.push(lease);
                    Carried::Lent(grant)
                }
            });
        }
        self.shared_leases.extend(self.landing_lease.take());
        self.capacity = self.landing.as_ref().map_or(max_message_bytes, Pages::len);
        let is_lent = |pages: &&Pages| {
            !pages.is_empty()
                && (pages.len() > inline_bytes || pages.is_on_device() || self.wants_progress)
        };
        let landing = match self.landing.as_ref().filter(is_lent) {
            Some(pages) => Landing::Lent {
                grant: self.landing_lease.insert(lend(pages, Rights::WRITE)?).grant(),
                // Only a notice shows that an adapter's writes are in memory, and shm uses no adapter.
                wants_notices: self.wants_progress || transport != Transport::Shm,
            },
            None => Landing::Inline { capacity: self.capacity as u64 },
        };
        Ok(CallTable { landing, attachments })
    }

    fn prepare(&mut self, mut inline_bytes: usize) -> Result<()> {
        if self.attachments.len() > wire::MAX_ATTACHMENTS {
            let why = format!("a call may have up to {} attachments", wire::MAX_ATTACHMENTS);
            return Err(Error::before(ErrorKind::TooLong, why));
        }
        for attachment in self.attachments.drain(..) {
            self.prepared.push(match attachment.len() {
                0 => Prepared::Inline(Bytes::new()),
                len if len <= inline_bytes && !attachment.is_on_device() => {
                    inline_bytes -= len;
                    let mut bytes = Vec::with_capacity(len);
                    attachment.append_to(&mut bytes)?;
                    Prepared::Inline(bytes.into())
                }
                _ => Prepared::Lendable {
                    is_shared: attachment.is_shared(),
                    pages: attachment.into_pages()?,
                },
            });
        }
        Ok(())
    }

    /// Takes a reply apart, and puts the attachments that have come inline where the caller wants them.
    pub(super) fn receive(&self, method: &str, mut body: Bytes) -> Result<Parts> {
        let malformed = || mismatch(method, "the reply's attachments are malformed");
        let (mut attachments, mut landed, mut start) = (Vec::new(), Vec::new(), 0);
        for len in wire::decode_reply(&mut body).ok_or_else(malformed)? {
            let len = usize::try_from(len)
                .ok()
                .filter(|&len| len <= self.capacity - start)
                .ok_or_else(malformed)?;
            if self.landing_lease.is_none() {
                let bytes =
                    (len <= body.len()).then(|| body.split_to(len)).ok_or_else(malformed)?;
                match &self.landing {
                    Some(_) if len == 0 => {}
                    Some(pages) => pages.write(start, &bytes),
                    None => attachments.push(bytes),
                }
            }
            landed.extend(self.landing.is_some().then_some(start..start + len));
            start += len;
        }
        Ok(Parts { body, attachments, landed })
    }

    /// Revokes all, and waits for that wherever the caller still has the memory.
    pub(super) async fn take_back(mut self) -> Result<()> {
        self.shared_leases.extend(self.landing_lease);
        let results = join_all(self.shared_leases.into_iter().map(Lease::<Pages>::revoke)).await;
        results.into_iter().try_for_each(|result| result.map(drop)).map_err(|error| {
            Error::after(
                ErrorKind::Unavailable,
                format_args!("cannot take the call's memory back: {error}"),
            )
            .given()
        })
    }
}
