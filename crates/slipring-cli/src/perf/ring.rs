//! Two rings, one each way, as the layer that is measured.

use anyhow::{Context, Result, ensure};
use slipring_ring::{Link, Options, Receiver, Sender, View};

use super::job::{Job, Request};
use super::rounds::{Endpoint, Layer};
use super::transport::TransportReport;

#[derive(Debug)]
pub(super) struct Rings {
    sender: Sender,
    receiver: Receiver,
}

impl Rings {
    /// Asks `peer` to run `job`, and pins this thread to `cpu`.
    pub(super) fn connect(
        peer: &str,
        options: &Options,
        job: &Job,
        cpu: Option<usize>,
    ) -> Result<Self> {
        let ask = |request: &Request| -> Result<Link> {
            let mut link =
                Link::connect_with(peer, options).with_context(|| format!("reaching {peer}"))?;
            link.exchange(&serde_json::to_vec(request)?)?;
            Ok(link)
        };
        let mut messages = ask(&Request::Job(job.clone().into()))?;
        let ticket = messages.exchange(&[])?.try_into().ok().context("the peer sent no ticket")?;
        let replies = ask(&Request::Replies { ticket: u64::from_le_bytes(ticket) })?;
        Job { cpu, ..job.clone() }.prepare(messages.domain().capabilities().numa_node)?;
        let (forward, back) = job.configs();
        Ok(Self {
            sender: Sender::new(messages, &forward)?,
            receiver: Receiver::new(replies, &back)?,
        })
    }
}

/// The far end of a whole run.
pub(crate) fn answer(job: &Job, messages: Link, replies: Link) -> Result<()> {
    let (forward, back) = job.configs();
    let receiver = Receiver::new(messages, &forward)?;
    Endpoint::new(job, Rings { sender: Sender::new(replies, &back)?, receiver }).answer()
}

impl Layer for Rings {
    #[inline(always)]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut slot = self.sender.reserve(len)?;
        fill(&mut slot);
        slot.commit();
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<()> {
        Ok(self.sender.flush()?)
    }

    #[inline(always)]
    fn receive<T>(&mut self, read: impl FnOnce(View<'_>) -> T) -> Result<Option<T>> {
        let Some(message) = self.receiver.recv()? else { return Ok(None) };
        Ok(Some(read(message.view())))
    }

    fn requests(&self) -> u64 {
        [self.sender.link(), self.receiver.link()]
            .iter()
            .map(|link| link.domain().counters().requests)
            .sum()
    }

    fn transport_report(&self) -> Result<TransportReport> {
        let link = self.sender.link();
        Ok(TransportReport {
            transport: link.transport().to_string(),
            reason: link.reason().into(),
            route: link.route().into(),
            moves: None,
            paths: Vec::new(),
        })
    }

    fn close(mut self) -> Result<()> {
        self.sender.close()?;
        ensure!(self.receiver.recv()?.is_none(), "the other end sent too much");
        Ok(())
    }
}
