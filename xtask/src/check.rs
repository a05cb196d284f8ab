//! Formatting, lints and documentation.

use anyhow::Result;

use crate::packages;
use crate::shell::{Run, cargo};

const FEATURES: [&str; 9] = [
    "slipring",
    "slipring --features axum",
    "slipring --features tonic",
    "slipring-fabric --features conformance",
    "slipring-cli --features numa",
    "slipring-cli --features rdma-sys",
    "slipring-benches --features ibverbs",
    "slipring-tests --features ibverbs",
    "xtask --features bindgen",
];

pub(crate) fn run() -> Result<()> {
    packages::require(&[packages::NUMA, packages::BINDINGS])?;
    cargo("fmt --all --check").run()?;
    for features in ["", "--all-features"] {
        cargo(&format!("clippy --locked --workspace --all-targets {features} -- -D warnings"))
            .run()?;
    }
    for selection in FEATURES {
        cargo(&format!("check --locked --package {selection}")).run()?;
    }
    cargo("doc --locked --workspace --no-deps --all-features")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()
}
