//! Formatting, lints and documentation.

use anyhow::Result;

use crate::shell::{Run, cargo};
use crate::test::{self, SELECTION};

/// The code that the tests' features leave out, and each feature of `slipring` alone.
const OTHER_BUILDS: [&str; 6] = [
    "slipring-benches --bin peers --features iceoryx2",
    "slipring-verbs --all-targets --features rdma-sys",
    "xtask --features bindgen",
    "slipring-fabric",
    "slipring --features axum",
    "slipring --features tonic",
];

pub(crate) fn run() -> Result<()> {
    test::require_packages()?;
    cargo("fmt --all --check").run()?;
    cargo(&format!("clippy --locked --all-targets {SELECTION} -- -D warnings")).run()?;
    for selection in OTHER_BUILDS {
        cargo(&format!("clippy --locked --package {selection} -- -D warnings")).run()?;
    }
    cargo(&format!("doc --locked --no-deps {SELECTION}")).env("RUSTDOCFLAGS", "-D warnings").run()
}
