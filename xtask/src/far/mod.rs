//! Far memory under a real kernel. It mounts and swaps, so it runs only in a guest.

pub(crate) mod paging;

use anyhow::Result;

use crate::packages;
use crate::shell::quote;
use crate::vm::Guests;

pub(crate) fn test() -> Result<()> {
    run(include_str!("test.sh"))
}

pub(crate) fn bench() -> Result<()> {
    run(include_str!("bench.sh"))
}

fn run(script: &str) -> Result<()> {
    packages::require(&[packages::FAR])?;
    let script =
        format!("XTASK={}\n{}{script}", quote(std::env::current_exe()?), include_str!("common.sh"));
    crate::run_with_slipring(Guests { count: 1, seconds: 1200 }, &script)
}
