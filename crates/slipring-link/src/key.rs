//! Shared keys, and following the file that holds one.

use std::fmt;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use slipring_fabric::{Error, PerProcess};

use crate::Result;
use crate::key_file::{self, Contents, MAX_SECRETS, SECRET_BYTES};

const VARIABLE: &str = "SLIPRING_KEY_FILE";
const MAX_FILE_BYTES: usize = 64 << 10;
const RELOAD_AFTER: Duration = Duration::from_secs(1);
/// A file that has been empty for less than this is taken to be in the middle of a rewrite.
const REWRITE_TIME: Duration = Duration::from_secs(10);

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

struct KeyState {
    /// The valid secrets, or why there are none.
    secrets: Result<Vec<Secret>, Error>,
    doubt: Option<String>,
    /// The file that it follows.
    path: Option<PathBuf>,
    read_at: Option<Instant>,
    /// The file as it was when it gave the secrets.
    source: Option<Metadata>,
}

impl KeyState {
    fn fixed(secrets: Result<Vec<Secret>, Error>) -> Self {
        Self { secrets, doubt: None, path: None, read_at: None, source: None }
    }

    fn reload(&mut self) {
        let Some(path) = self.path.clone() else { return };
        let is_first = self.read_at.replace(Instant::now()).is_none();
        let found = fs::metadata(&path).ok();
        let is_pipe = found.as_ref().is_some_and(|file| !file.is_file() && !file.is_dir());
        let contents = match (is_pipe, is_first) {
            (false, _) => read(&path),
            // A pipe can be read only once, and no handshake may wait for one.
            (true, true) => {
                self.path = None;
                read(&path)
            }
            (true, false) => Err("it is no longer a regular file".into()),
        };
        match contents {
            Ok(Contents { secrets, doubt }) => {
                if doubt.is_some() && doubt != self.doubt {
                    tracing::warn!(file = %path.display(), doubt, "check the key file");
                }
                self.secrets = Ok(secrets.iter().map(|bytes| Secret::new(bytes)).collect());
                (self.doubt, self.source) = (doubt, found);
            }
            Err(_) if found.is_some_and(|file| self.keeps_secrets_despite(&file)) => {}
            Err(why) => {
                let why = format!("cannot read the key file {}: {why}", path.display());
                (self.secrets, self.source) = (Err(Error::Unavailable(why)), None);
            }
        }
    }

    /// Whether the secrets stay although `file` gave none. They do while it is being rewritten, and if it has not
    /// changed, as when we have run out of descriptors or given up root.
    fn keeps_secrets_despite(&self, file: &Metadata) -> bool {
        let Some(source) = &self.source else { return false };
        let version = |file: &Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        let age = file.modified().ok().and_then(|time| time.elapsed().ok());
        version(file) == version(source)
            || (file.is_file() && file.len() == 0 && age.is_some_and(|age| age < REWRITE_TIME))
    }
}

/// A secret that both ends must hold. It guards admission; it encrypts nothing.
///
/// Anyone who sees a handshake can test guesses against it, so use random bytes.
///
/// To rotate it, a key can hold two secrets. Peers that have one in common are admitted. Clones share
/// their secrets, and connections that exist are not affected by a change.
#[derive(Clone)]
pub struct Key(Arc<Mutex<KeyState>>);

fn checked(secrets: &[&[u8]]) -> Result<KeyState> {
    Error::check_range("the number of keys", secrets.len(), 1..=MAX_SECRETS)?;
    for secret in secrets {
        Error::check_range("the key's length in bytes", secret.len(), SECRET_BYTES)?;
    }
    Ok(KeyState::fixed(Ok(secrets.iter().map(|bytes| Secret::new(bytes)).collect())))
}

fn read(path: &Path) -> Result<Contents, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err("it is longer than 64 KiB".into());
    }
    key_file::parse(&bytes)
}

impl Key {
    /// A key with one secret of 16 to 4096 bytes.
    pub fn new(secret: &[u8]) -> Result<Self> {
        checked(&[secret]).map(Self::from_state)
    }

    /// Reads a text file, in UTF-8 or UTF-16, with one or two secrets, a line each. Any other file is one secret.
    ///
    /// A line that begins with `#`, `// ` or `; ` is a comment, but a file that is one word and no more is a secret
    /// even if that begins with `#`. A secret is its whole line, without the white space around it.
    ///
    /// A handshake reads a regular file again unless that was done within a second. While the file is missing or
    /// unusable, nobody new is admitted. One that has just been emptied has ten seconds to be filled again.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let key = Self::unread(absolute(path.as_ref()));
        key.check().map(|()| key)
    }

    /// The one that `SLIPRING_KEY_FILE` names, usable or not. This reads no file.
    pub(crate) fn from_env() -> Option<Self> {
        // All options share one key, since its file can be a pipe.
        static LAST: PerProcess<Mutex<Option<(PathBuf, Key)>>> = PerProcess::new();
        let name = std::env::var_os(VARIABLE)?;
        if name.is_empty() {
            let error = Error::setting(VARIABLE, "empty", "the path of a key file, or unset");
            return Some(Self::from_state(KeyState::fixed(Err(error))));
        }
        let path = absolute(name.as_ref());
        let mut last = LAST.get().lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(known, _)| *known != path);
        let (_, key) = last.get_or_insert_with(|| (path.clone(), Self::unread(path)));
        Some(key.clone())
    }

    fn unread(path: PathBuf) -> Self {
        Self::from_state(KeyState { path: Some(path), ..KeyState::fixed(Ok(Vec::new())) })
    }

    fn from_state(state: KeyState) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }

    /// Makes these one or two secrets the valid ones, and stops following a file.
    pub fn replace(&self, secrets: &[&[u8]]) -> Result<()> {
        *self.state() = checked(secrets)?;
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, KeyState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads its file now, and fails if it is unusable.
    pub(crate) fn check(&self) -> Result<()> {
        let mut state = self.state();
        state.reload();
        Ok(state.secrets.clone().map(drop)?)
    }

    /// What the author of its file may have meant otherwise.
    pub(crate) fn doubt(&self) -> Option<String> {
        self.state().doubt.clone()
    }

    pub(crate) fn secrets(&self) -> Result<Vec<Secret>> {
        let mut state = self.state();
        if state.secrets.is_err() || state.read_at.is_none_or(|time| time.elapsed() >= RELOAD_AFTER)
        {
            state.reload();
        }
        Ok(state.secrets.clone()?)
    }
}

/// The working directory can change before the file is read again.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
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
