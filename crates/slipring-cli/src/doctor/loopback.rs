//! A ping from this process to itself.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use slipring_channel::{Config, Context, Key, Options, Transport};

use super::facts::Transfer;
use crate::ping::{self, Plan, Verdict};

/// Sends checked bytes there and back on `transport`, and for verbs through `port`.
pub(super) fn transfer(options: &Options, transport: Transport, port: Option<String>) -> Transfer {
    let mut options = options.clone().transport(transport).rails(1);
    if let Some(port) = &port {
        options = options.verbs(|verbs| verbs.device(port));
    }
    let (checked_bytes, error) = match exchange(options) {
        Ok(bytes) => (bytes, None),
        Err(error) => (0, Some(format!("{error:#}"))),
    };
    Transfer { transport: transport.to_string(), port, checked_bytes, error }
}

fn exchange(options: Options) -> Result<usize> {
    // No other process can get in.
    let options = options.key(Key::new(&slipring_link::random::<32>()?)?);
    let config = Config::default().options(|_| options.clone().answering_pings());
    let mut server =
        Context::with(&config.tuning(|tuning| tuning.timeout(Duration::from_secs(10))))?;
    let (address, servers_options) = (server.listen("127.0.0.1:0")?, options.clone());
    let far_end = std::thread::spawn(move || {
        let channel = server.accept()?;
        let request = server.recv(channel)?.context("the client left")?.to_vec();
        ping::answer(server, channel, &request, &servers_options)
    });
    let report = ping::probe(&address.to_string(), &options, &Plan::default());
    // After a failure the far end may be waiting yet, and is left to time out.
    ensure!(report.verdict == Verdict::Ok, "{}", report.causes.join("; "));
    // Its locked memory must be free for the next transfer.
    let _ = far_end.join();
    Ok(report.checked_bytes)
}
