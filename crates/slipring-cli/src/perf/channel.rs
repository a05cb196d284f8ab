//! A channel as the layer that is measured. Its first message is the job, and the answer is empty or
//! says why the job is refused.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, ensure};
use slipring_channel::{Channel, Config, Context, Options, View};

use super::asynchronous;
use super::job::Job;
use super::rounds::{Endpoint, Layer};
use super::transport::TransportReport;

#[derive(Debug)]
pub(super) struct OneChannel {
    context: Context,
    channel: Channel,
}

impl OneChannel {
    /// Asks `peer` to run `job`, and pins this thread to `cpu`.
    pub(super) fn connect(
        peer: &str,
        options: &Options,
        job: &Job,
        cpu: Option<usize>,
    ) -> Result<Self> {
        let config =
            Config::default().options(|_| options.clone()).tuning(|tuning| job.tune(tuning));
        let mut context = Context::with(&config)?;
        let channel = context.connect(peer)?;
        context
            .send(channel, &serde_json::to_vec(job)?)
            .with_context(|| format!("reaching {peer}"))?;
        let refusal = context.recv(channel)?.context("the peer sent no answer")?.to_vec();
        ensure!(refusal.is_empty(), "the peer declined: {}", refusal.escape_ascii());
        Job { cpu, ..job.clone() }.prepare(None)?;
        Ok(Self { context, channel })
    }

    /// Where the far end of an asynchronous job, or of a flow model, listens.
    pub(super) fn into_address(mut self) -> Result<SocketAddr> {
        let port = self.receive(|view| view.read(0))?.flatten().context("the peer sent no port")?;
        let peer =
            self.context.status(self.channel)?.peer_addr.context("the peer has no address")?;
        Ok(SocketAddr::new(peer.ip(), u16::from_le_bytes(port)))
    }
}

/// The far end of a whole run. `request` was the channel's first message.
pub(crate) fn answer(
    mut context: Context,
    channel: Channel,
    request: Vec<u8>,
    local_ip: std::net::IpAddr,
) -> Result<()> {
    let job = serde_json::from_slice::<Job>(&request)
        .context("the server does not know this request")
        .and_then(|job| {
            context.tune(|tuning| job.tune(tuning).timeout(None))?;
            job.prepare(None).map(|()| job)
        });
    let refusal = job.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
    context.send(channel, refusal.as_bytes())?;
    let job = job?;
    if job.is_asynchronous() {
        return asynchronous::answer(&job, local_ip, move |port| {
            Ok(context.send(channel, &port.to_le_bytes())?)
        });
    }
    if job.flows.is_used() {
        return super::flows::answer(&job, local_ip, (context, channel));
    }
    Endpoint::new(&job, OneChannel { context, channel }).answer()
}

impl Layer for OneChannel {
    #[inline(always)]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut slot = self.context.reserve(self.channel, len)?;
        fill(&mut slot);
        slot.commit();
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<()> {
        Ok(self.context.flush()?)
    }

    #[inline(always)]
    fn receive<T>(&mut self, read: impl FnOnce(View<'_>) -> T) -> Result<Option<T>> {
        let Some(message) = self.context.recv(self.channel)? else { return Ok(None) };
        Ok(Some(read(message.view())))
    }

    fn requests(&self) -> u64 {
        self.context.usage().work_requests
    }

    fn transport_report(&self) -> Result<TransportReport> {
        TransportReport::of_channel(&self.context, self.channel)
    }

    fn close(mut self) -> Result<()> {
        self.context.finish(self.channel)?;
        ensure!(self.context.recv(self.channel)?.is_none(), "the other end sent too much");
        Ok(self.context.close(self.channel)?)
    }
}
