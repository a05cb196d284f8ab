//! What the tests of tracing need around them.

pub(crate) mod log;
pub(crate) mod proxy;

use std::process::Command;
use std::time::Duration;

/// Runs the calling test in a process of its own, since sampling, the subscriber and the limit on
/// warnings all belong to a process.
pub(crate) fn sampling(every: u32, test: impl AsyncFnOnce()) {
    const INSIDE: &str = "TRACING_TEST";
    if std::env::var_os(INSIDE).is_some() {
        log::capture();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let limited = async { tokio::time::timeout(Duration::from_secs(120), test()).await };
        return runtime.block_on(limited).expect("the test is stuck");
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
