//! Completion queues.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, Mutex};

use slipring_fabric::lock;

use crate::in_flight::{Kind, SlotTable};
use crate::memory::{ENTRY_BYTES, explain_memlock};
use crate::sys::{self, Handle};
use crate::{CompletionChannel, Device, Error, Failure, Result};

/// Completions fetched by one call into the provider, which takes a lock each time.
const BATCH: usize = 16;

/// The end of a work request or of a receive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The token that it was posted with.
    pub token: u64,
    /// The number of its queue pair.
    pub queue_number: u32,
    /// How it ended. After a failure the queue pair carries nothing more.
    pub outcome: Result<Outcome, Failure>,
}

/// How work succeeded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// A signaled request is done, and so are all before it.
    Done,
    /// A receive was consumed.
    Received {
        /// The length of the SEND or WRITE.
        len: usize,
        /// Its immediate data.
        immediate: Option<u32>,
    },
}

#[derive(Debug)]
pub(crate) struct RawQueue {
    pub(crate) handle: Handle<sys::ibv_cq>,
    held: (Device, Option<CompletionChannel>),
    /// What is held for queue pairs that could not be destroyed. Their completions stay here, and a provider
    /// can copy received bytes whenever it polls one.
    orphans: Mutex<Vec<Arc<dyn fmt::Debug + Send + Sync>>>,
}

impl RawQueue {
    /// Keeps `held` until this queue is destroyed, which a device refuses while a queue pair still uses it.
    pub(crate) fn keep(&self, held: impl fmt::Debug + Send + Sync + 'static) {
        lock(&self.orphans).push(Arc::new(held));
    }

    pub(crate) fn device(&self) -> &Device {
        &self.held.0
    }
}

impl Drop for RawQueue {
    fn drop(&mut self) {
        let orphans = std::mem::take(&mut *lock(&self.orphans));
        let (device, held) = (self.device(), (self.held.clone(), orphans));
        // SAFETY: the matching destructor, on the last use.
        unsafe { device.destroy(&self.handle, device.verbs().ibv_destroy_cq, &held) };
    }
}

/// Where queue pairs report their work.
///
/// An overrun ends it and its queue pairs. A failure completes unsignaled work too, so make it as
/// deep as all their send and receive queues together.
pub struct CompletionQueue {
    raw: Arc<RawQueue>,
    tables: BTreeMap<u64, Arc<SlotTable>>,
    batch: Box<[sys::ibv_wc; BATCH]>,
    unread: Range<usize>,
}

impl CompletionQueue {
    /// Makes a queue of `depth` entries that can only be polled.
    pub fn new(device: &Device, depth: usize) -> Result<Self> {
        Self::create(device, depth, None, 0)
    }

    /// Makes a queue that, once armed, also reports `tag` on `channel`.
    pub fn with_channel(channel: &CompletionChannel, depth: usize, tag: usize) -> Result<Self> {
        Self::create(channel.device(), depth, Some(channel), tag)
    }

    fn create(
        device: &Device,
        depth: usize,
        channel: Option<&CompletionChannel>,
        tag: usize,
    ) -> Result<Self> {
        Error::check_range("completion depth", depth, 1..=device.limits().completion_depth)?;
        let raw_channel = channel.map_or(Ok(null_mut()), CompletionChannel::raw)?;
        let vector = channel.map_or(0, |_| device.next_completion_vector());
        // SAFETY: the context and its channel are live, and C only hands the tag back.
        let raw = unsafe {
            let create = device.verbs().ibv_create_cq;
            create(device.raw()?, depth as i32, without_provenance_mut(tag), raw_channel, vector)
        };
        let handle = Handle::new(raw, "create a completion queue")
            .map_err(|error| explain_memlock(error, depth * ENTRY_BYTES))?;
        Ok(Self {
            raw: Arc::new(RawQueue {
                handle,
                held: (device.clone(), channel.cloned()),
                orphans: Mutex::default(),
            }),
            tables: BTreeMap::new(),
            batch: Box::default(),
            unread: 0..0,
        })
    }

    /// The next completion, without waiting. Those of dropped queue pairs are skipped.
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        let raw = self.raw.handle.get()?;
        loop {
            while let Some(index) = self.unread.next() {
                if let Some(completion) = self.translate(&self.batch[index]) {
                    return Ok(Some(completion));
                }
            }
            let poll = self.device().ops().poll_cq.ok_or(Failure::Device)?;
            // SAFETY: the queue is live, and the batch has that many entries. A provider may copy
            // received bytes here, into regions that are still held (rule 2).
            match unsafe { poll(raw, BATCH as i32, self.batch.as_mut_ptr()) } {
                0 => return Ok(None),
                count @ 1.. => self.unread = 0..count as usize,
                _ => return Err(Failure::Device.into()),
            }
        }
    }

    /// Asks for one event on the channel at the next completion. Earlier ones do not count.
    pub fn arm(&self) -> Result<()> {
        if self.raw.held.1.is_none() {
            return Err(Error::Invalid("the completion queue has no channel"));
        }
        let arm = self.device().ops().req_notify_cq.ok_or(Failure::Device)?;
        // SAFETY: the queue is live. Zero asks for all completions: some providers do not count
        // errors as solicited.
        sys::check(unsafe { arm(self.raw.handle.get()?, 0) }, "arm the completion queue")
    }

    fn translate(&self, raw: &sys::ibv_wc) -> Option<Completion> {
        let table = self.tables.get(&SlotTable::serial_of(raw.wr_id)).filter(|b| !b.is_closed())?;
        // After a failure only the id, status and queue number mean anything.
        let outcome = match (raw.status, table.kind) {
            (sys::IBV_WC_SUCCESS, Kind::Send) => Ok(Outcome::Done),
            (sys::IBV_WC_SUCCESS, _) => {
                // SAFETY: both members of the union are plain integers.
                let immediate = u32::from_be(unsafe { raw.__bindgen_anon_1.imm_data });
                let immediate = (raw.wc_flags & sys::IBV_WC_WITH_IMM != 0).then_some(immediate);
                Ok(Outcome::Received { len: raw.byte_len as usize, immediate })
            }
            (status, _) => Err(failure(status)),
        };
        Some(Completion { token: table.finish(raw.wr_id)?, queue_number: raw.qp_num, outcome })
    }

    fn device(&self) -> &Device {
        self.raw.device()
    }

    pub(crate) fn raw(&self) -> &Arc<RawQueue> {
        &self.raw
    }

    /// Starts to accept the completions of a work queue.
    pub(crate) fn watch(&mut self, table: &Arc<SlotTable>) {
        // Sweeping at each doubling keeps the cost constant for each queue pair.
        if self.tables.len().is_power_of_two() {
            self.tables.retain(|_, table| !table.is_closed());
        }
        self.tables.insert(table.serial, table.clone());
    }
}

fn failure(status: sys::ibv_wc_status) -> Failure {
    match status {
        sys::IBV_WC_WR_FLUSH_ERR => Failure::Flushed,
        sys::IBV_WC_REM_ACCESS_ERR | sys::IBV_WC_LOC_ACCESS_ERR => Failure::RemoteAccess,
        sys::IBV_WC_REM_INV_REQ_ERR | sys::IBV_WC_LOC_LEN_ERR => Failure::InvalidRequest,
        sys::IBV_WC_RNR_RETRY_EXC_ERR => Failure::ReceiverNotReady,
        sys::IBV_WC_RETRY_EXC_ERR | sys::IBV_WC_RESP_TIMEOUT_ERR => Failure::Unreachable,
        sys::IBV_WC_FATAL_ERR => Failure::Device,
        other => Failure::Other(other),
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("device", self.device()).finish_non_exhaustive()
    }
}
