//! What the tests of tracing need around them.

pub(crate) mod log;
pub(crate) mod proxy;

use std::process::Command;
use std::time::Duration;

use tokio::runtime::Builder;

/// Runs the calling test in a process of its own, since sampling, the subscriber and the limit on
/// warnings all belong to a process. There it is a spawned task on a multi-thread runtime. That has one worker, so
/// that a handler which blocks holds up everything else.
pub(crate) fn sampling<F>(every: u32, test: impl FnOnce() -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    const INSIDE: &str = "TRACING_TEST";
    if std::env::var_os(INSIDE).is_some() {
        log::capture();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let task = runtime.spawn(test());
        let limited = async { tokio::time::timeout(Duration::from_secs(120), task).await };
        return runtime.block_on(limited).expect("the test is stuck").unwrap();
    }
    let thread = std::thread::current();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", thread.name().unwrap(), "--nocapture"])
        .env(INSIDE, "1")
        .env("SLIPRING_TRACE_EVERY", every.to_string())
        .output()
        .unwrap();
    let [said, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && said.contains("1 passed"), "{said}{errors}");
}
