use std::fmt;
use std::io::Read;
use std::path::Path;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use slipring_fabric::Error;

use crate::Result;

const MIN_BYTES: usize = 16;
const MAX_BYTES: usize = 4096;

/// A secret that both ends must hold. It guards admission; it encrypts nothing.
///
/// Anyone who sees a handshake can test guesses against it, so use random bytes.
#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

impl Key {
    /// A key of 16 to 4096 bytes.
    pub fn new(secret: &[u8]) -> Result<Self> {
        Error::check_range("the key's length in bytes", secret.len(), MIN_BYTES..=MAX_BYTES)?;
        Ok(Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length")))
    }

    /// Reads a key, leaving out a byte-order mark and any white space around it.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let file = std::fs::File::open(path);
        file.and_then(|file| file.take(2 * MAX_BYTES as u64).read_to_end(&mut bytes)).map_err(
            |e| Error::Unavailable(format!("cannot read the key file {}: {e}", path.display())),
        )?;
        Self::new(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii())
    }

    fn mac(&self, role: &str, transcript: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(role).chain_update(transcript)
    }

    /// Shows that `role` holds the key, in this handshake only.
    pub(crate) fn prove(&self, role: &str, transcript: &[u8]) -> Vec<u8> {
        self.mac(role, transcript).finalize().into_bytes().to_vec()
    }

    pub(crate) fn verify(&self, role: &str, transcript: &[u8], proof: &[u8]) -> bool {
        self.mac(role, transcript).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
