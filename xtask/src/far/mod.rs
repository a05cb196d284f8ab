//! Far memory under a real kernel. It mounts and swaps, so it runs only in a guest.

pub(crate) mod paging;

use std::path::Path;

use anyhow::Result;

use crate::packages;
use crate::shell::quote;
use crate::test::Programs;
use crate::vm::Guests;

const GUEST: Guests = Guests { count: 1, seconds: 1200 };

pub(crate) fn test(programs: &Programs) -> Result<()> {
    programs.run_in(GUEST, &script(include_str!("test.sh"))?)
}

pub(crate) fn bench(slipring: &Path) -> Result<()> {
    GUEST.run_with(slipring, &script(include_str!("bench.sh"))?)
}

fn script(body: &str) -> Result<String> {
    packages::require(&[packages::FAR])?;
    Ok(format!("XTASK={}\n{}{body}", quote(std::env::current_exe()?), include_str!("common.sh")))
}
