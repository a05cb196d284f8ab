//! The server's part of a ping.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use slipring_channel::{Channel, Context, Options};

use super::probe;
use super::verdict::End;
use super::wire::{MAX_MESSAGE_BYTES, Plan, Request};

/// No client's plan takes longer.
const LONGEST: Duration = Duration::from_secs(2 * Plan::MAX_SECONDS + 10);

/// Serves a channel whose first message was `request`. `options` must be those that admitted it: if
/// they have a key, the client has proved that it holds it.
pub(crate) fn answer(
    mut context: Context,
    channel: Channel,
    request: &[u8],
    options: &Options,
) -> Result<()> {
    let outcome = Request::decode(request).and_then(|request| match request {
        Request::Echo => echo(&mut context, channel, options),
        Request::Probe { .. } if !options.has_key() => Err(anyhow!(
            "it pings other hosts only when it has a key; start it with SLIPRING_KEY_FILE"
        )),
        Request::Probe { peer, plan } => {
            let report = std::thread::scope(|scope| {
                let ping = scope.spawn(|| probe(&peer, options, &plan));
                // A context that is not polled is reported as stalled.
                while !ping.is_finished() && context.wait(Duration::from_millis(20)).is_ok() {}
                ping.join().expect("a ping does not panic")
            });
            Ok(context.send(channel, &serde_json::to_vec(&report)?)?)
        }
    });
    if let Err(error) = &outcome {
        let _ = context.send(channel, format!("{error:#}").as_bytes());
    }
    // The client may have left as soon as it had its answer.
    let _ = context.close(channel);
    outcome
}

fn echo(context: &mut Context, channel: Channel, options: &Options) -> Result<()> {
    context.tune(|tuning| tuning.timeout(Duration::from_secs(Plan::MAX_SECONDS + 5)))?;
    context.send(channel, &serde_json::to_vec(&End::here(options))?)?;
    let started = Instant::now();
    while let Some(message) = context.recv(channel)? {
        ensure!(message.len() <= MAX_MESSAGE_BYTES, "the message is too long");
        ensure!(started.elapsed() < LONGEST, "the ping has gone on for too long");
        let bytes = message.to_vec();
        context.send(channel, &bytes)?;
    }
    Ok(())
}
