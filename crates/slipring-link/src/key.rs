use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use slipring_fabric::Error;

use crate::Result;

const MIN_BYTES: usize = 16;
const MAX_BYTES: usize = 4096;
/// The old one and the new one.
pub(crate) const MAX_SECRETS: usize = 2;
const RELOAD_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Secret(Hmac<Sha256>);

impl Secret {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(Hmac::new_from_slice(bytes).expect("HMAC takes a key of any length"))
    }

    fn mac(&self, role: &str, transcript: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(role).chain_update(transcript)
    }

    /// Shows that `role` holds the secret, in this handshake only.
    pub(crate) fn prove(&self, role: &str, transcript: &[u8]) -> [u8; 32] {
        self.mac(role, transcript).finalize().into_bytes().into()
    }

    pub(crate) fn verify(&self, role: &str, transcript: &[u8], proof: &[u8]) -> bool {
        self.mac(role, transcript).verify_slice(proof).is_ok()
    }
}

struct Held {
    secrets: Vec<Secret>,
    /// Where they came from, and when that was last read.
    file: Option<(PathBuf, Instant)>,
}

/// A secret that both ends must hold. It guards admission; it encrypts nothing.
///
/// Anyone who sees a handshake can test guesses against it, so use random bytes.
///
/// To rotate it, a key can hold two secrets. Peers that have one in common are admitted. Clones share
/// their secrets, and connections that exist are not affected by a change.
#[derive(Clone)]
pub struct Key(Arc<Mutex<Held>>);

fn checked(secrets: &[&[u8]]) -> Result<Vec<Secret>> {
    Error::check_range("the number of keys", secrets.len(), 1..=MAX_SECRETS)?;
    let check = |bytes: &&[u8]| {
        Error::check_range("the key's length in bytes", bytes.len(), MIN_BYTES..=MAX_BYTES)?;
        Ok(Secret::new(bytes))
    };
    secrets.iter().map(check).collect()
}

fn read(path: &Path) -> Result<Vec<Secret>> {
    let (mut bytes, limit) = (Vec::new(), 2 * MAX_SECRETS * MAX_BYTES);
    let file = std::fs::File::open(path);
    let read = file.and_then(|file| file.take(limit as u64).read_to_end(&mut bytes));
    let secrets = read.map_err(|error| error.to_string()).and_then(|_| {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
        let secrets = match std::str::from_utf8(bytes) {
            Ok(text) if !text.is_empty() => text
                .lines()
                .map(|line| line.as_bytes().trim_ascii())
                .filter(|line| !line.is_empty())
                .collect(),
            _ => vec![bytes],
        };
        checked(&secrets).map_err(|error| error.to_string())
    });
    let explain =
        |why| Error::Unavailable(format!("cannot read the key file {}: {why}", path.display()));
    Ok(secrets.map_err(explain)?)
}

impl Key {
    /// A key with one secret of 16 to 4096 bytes.
    pub fn new(secret: &[u8]) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Held { secrets: checked(&[secret])?, file: None }))))
    }

    /// Reads a text file with one or two secrets, a line each. Any other file is one secret.
    ///
    /// A byte-order mark and white space around a secret are left out. A handshake reads a regular file
    /// again unless that was done within a second. If it is then unusable, the old secrets stay.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // A pipe can be read only once.
        let file = path
            .is_file()
            .then(|| (std::path::absolute(path).unwrap_or(path.into()), Instant::now()));
        Ok(Self(Arc::new(Mutex::new(Held { secrets: read(path)?, file }))))
    }

    /// Makes these one or two secrets the valid ones, and stops following a file.
    pub fn replace(&self, secrets: &[&[u8]]) -> Result<()> {
        *self.held() = Held { secrets: checked(secrets)?, file: None };
        Ok(())
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn secrets(&self) -> Vec<Secret> {
        let mut held = self.held();
        let Some((path, read_at)) =
            held.file.as_mut().filter(|file| file.1.elapsed() >= RELOAD_AFTER)
        else {
            return held.secrets.clone();
        };
        *read_at = Instant::now();
        let path = path.clone();
        drop(held);
        let (fresh, mut held) = (read(&path), self.held());
        match fresh {
            Ok(fresh) if held.file.is_some() => held.secrets = fresh,
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, "keeping the old keys"),
        }
        held.secrets.clone()
    }
}

impl PartialEq for Key {
    /// Whether one is a clone of the other. Secrets are not compared.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
