//! A channel to a server, whose every wait ends by a deadline and notes the paths that fail meanwhile.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use serde::de::DeserializeOwned;
use slipring_channel::{Channel, Config, Context, Error, Options, Status};

use super::verdict::{PathState, has_settled};
use super::wire::{MAX_MESSAGE_BYTES, Request, decode_answer};

/// How often paths are looked at. One that has failed rests for longer before it is rebuilt.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) struct Session {
    context: Context,
    channel: Channel,
    since: Instant,
    allowed: Duration,
    /// Why a path first failed, by port, even if it works again.
    pub(super) failures: BTreeMap<String, String>,
}

impl Session {
    /// Starts to connect, and [allows](Self::allow) the time limit of `options`.
    pub(super) fn open(peer: &str, options: &Options) -> Result<Self> {
        let config = Config::default()
            .options(|_| options.clone())
            .max_message_bytes(MAX_MESSAGE_BYTES)
            .tuning(|tuning| tuning.timeout(POLL_INTERVAL).linger(Duration::from_secs(1)));
        let mut context = Context::with(&config)?;
        let channel = context.connect(peer)?;
        let (since, allowed) = (Instant::now(), options.time_limit());
        Ok(Self { context, channel, since, allowed, failures: BTreeMap::new() })
    }

    /// Sets the deadline, from now.
    pub(super) fn allow(&mut self, time: Duration) {
        (self.since, self.allowed) = (Instant::now(), time);
    }

    pub(super) fn is_late(&self) -> bool {
        self.since.elapsed() >= self.allowed
    }

    fn poll_status(&mut self) -> Result<Status> {
        let status = self.context.status(self.channel)?;
        for path in &status.paths {
            if let Some(cause) =
                path.trouble.as_ref().filter(|t| PathState::of(t) == PathState::Fault)
            {
                self.failures.entry(path.port.clone()).or_insert_with(|| cause.clone());
            }
        }
        Ok(status)
    }

    fn retry_until_deadline<T>(
        &mut self,
        mut call: impl FnMut(&mut Context, Channel) -> Result<T, Error>,
    ) -> Result<T> {
        loop {
            match call(&mut self.context, self.channel) {
                Err(Error::TimedOut) if self.is_late() => {
                    bail!("no answer within {:?}", self.allowed)
                }
                Err(Error::TimedOut) => drop(self.poll_status()?),
                result => return Ok(result?),
            }
        }
    }

    /// Waits for the handshake, and for a first transport.
    pub(super) fn connected(&mut self) -> Result<Status> {
        self.retry_until_deadline(|context, channel| {
            context.wait(POLL_INTERVAL)?;
            match context.status(channel)? {
                // A server that is busy, or takes no ping, may have closed the channel at once.
                status @ Status {
                    transport: Some(_),
                    error: None | Some(Error::PeerClosed),
                    ..
                } => Ok(status),
                Status { error, .. } => Err(error.unwrap_or(Error::TimedOut)),
            }
        })
    }

    pub(super) fn send(&mut self, message: &[u8]) -> Result<()> {
        self.retry_until_deadline(|context, channel| context.send(channel, message))
    }

    pub(super) fn receive(&mut self) -> Result<Vec<u8>> {
        self.retry_until_deadline(|context, channel| {
            Ok(context.recv(channel)?.map(|message| message.to_vec()))
        })?
        .context("the peer sent no answer")
    }

    /// Sends the first message.
    pub(super) fn request(&mut self, request: &Request) -> Result<()> {
        match self.send(&request.encode()?) {
            // A busy server refuses without reading, and its answer says so.
            Err(error) if matches!(error.downcast_ref(), Some(Error::PeerClosed)) => Ok(()),
            result => result,
        }
    }

    pub(super) fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        decode_answer(&self.receive()?)
    }

    /// Waits until `ports` of ours have been tried and no path is in doubt, or for the deadline.
    pub(super) fn settle(&mut self, ports: usize) -> Result<Status> {
        loop {
            let status = self.poll_status()?;
            if matches!(status.error, Some(Error::PeerClosed)) && !status.peer_answers_pings {
                return Ok(status);
            } else if let Some(error) = status.error {
                return Err(error.into());
            } else if has_settled(&status.paths, ports) || self.is_late() {
                return Ok(status);
            }
            self.context.wait(POLL_INTERVAL)?;
        }
    }

    /// Says goodbye, so that the server does not take our exit for a crash.
    pub(super) fn close(&mut self) {
        self.allow(Duration::from_secs(1));
        let _ = self.retry_until_deadline(|context, channel| Ok(context.close(channel)?));
    }
}
