//! Randomness from the operating system, and this process's identity.

use std::io;
use std::sync::OnceLock;

use slipring_fabric::PerProcess;

use crate::Result;

pub(crate) fn fill_random(bytes: &mut [u8]) -> slipring_fabric::Result<()> {
    let failed = |e: getrandom::Error| io::Error::other(e.to_string());
    getrandom::fill(bytes).map_err(|e| slipring_fabric::Error::os("get random bytes", failed(e)))
}

/// Bytes from the operating system that nobody can guess.
pub fn random<const N: usize>() -> slipring_fabric::Result<[u8; N]> {
    let mut bytes = [0; N];
    fill_random(&mut bytes).map(|()| bytes)
}

/// This process's random identity, and a secret that never leaves it. A forked child draws its own.
pub(crate) fn identity() -> Result<[[u8; 16]; 2]> {
    static DRAWN: PerProcess<OnceLock<[[u8; 16]; 2]>> = PerProcess::new();
    if let Some(drawn) = DRAWN.get().get() {
        return Ok(*drawn);
    }
    let fresh = [random()?, random()?];
    Ok(*DRAWN.get().get_or_init(|| fresh))
}
