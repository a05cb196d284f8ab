//! The opening of a handshake: versions, identity and admission.
//!
//! The client speaks first, and proves its key first, so a stranger learns nothing that depends on
//! the key.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Negotiation, Role};
use crate::key_file::MAX_SECRETS;
use crate::{Error, Key, Result, Service};

/// Optional abilities of this build. There are none yet; a peer's unknown bits are ignored.
const FEATURES: u64 = 0;

const HAS_KEY: u32 = 1;
/// A client wants a channel, or a server has them.
const CHANNELS: u32 = 2;
/// This end makes no bare links.
const NO_LINKS: u32 = 4;
/// A server echoes what `slipring ping` sends.
const ANSWERS_PINGS: u32 = 8;

/// Why a server declines when it cannot check a proof. The details are for its own log.
const KEY_UNUSABLE: &str = "the server cannot use its key file";

/// Every version begins its greeting so. Later ones may add bytes.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    oldest_version: U16,
    newest_version: U16,
    flags: U32,
    features: U64,
    incarnation: [u8; 16],
    nonce: [u8; 32],
}

/// What the greeting settled.
#[derive(Debug, Clone)]
pub(crate) struct Terms {
    pub(crate) version: u16,
    pub(crate) peer_incarnation: u128,
    pub(crate) for_channel: bool,
    pub(crate) peer_answers_pings: bool,
    /// Both greetings, which no other handshake shares.
    pub(crate) transcript: Vec<u8>,
}

impl Negotiation {
    pub(super) fn key(&self) -> Option<&Key> {
        let simulated = self.side.adapter.is_some() || self.side.simulated_rdma.is_some();
        self.side.options.key_for(simulated)
    }

    /// Makes our greeting, and at a client sends it.
    pub(super) fn open_greeting(&mut self) -> Result<Hello> {
        let versions = self.side.options.versions.clone();
        let service = match self.side.service {
            Service::Links => 0,
            Service::Channels => CHANNELS | NO_LINKS,
            Service::Both => CHANNELS,
        };
        let pings = if self.side.options.answers_pings { ANSWERS_PINGS } else { 0 };
        let ours = Hello {
            oldest_version: (*versions.start()).into(),
            newest_version: (*versions.end()).into(),
            flags: (service | pings | if self.key().is_some() { HAS_KEY } else { 0 }).into(),
            features: FEATURES.into(),
            incarnation: self.side.incarnation,
            nonce: self.random()?,
        };
        if self.side.role == Role::Client {
            self.send_hello(&ours)?;
        }
        Ok(ours)
    }

    fn send_hello(&self, hello: &Hello) -> Result<()> {
        self.side.stream.send_magic()?;
        self.side.stream.send(Ok(hello.as_bytes()))
    }

    pub(super) async fn greet(&mut self, ours: Hello) -> Result<Terms> {
        let (stream, versions) = (self.side.stream.clone(), self.side.options.versions.clone());
        let service = ours.flags.get() & (CHANNELS | NO_LINKS);
        stream.expect_magic().await?;
        let received = stream.receive().await?;
        let (theirs, _) = Hello::read_from_prefix(&received).map_err(|_| Error::Malformed)?;
        if self.side.role == Role::Server {
            self.send_hello(&ours)?;
        } else if theirs.nonce == ours.nonce {
            // It is an echo server.
            return Err(Error::Foreign);
        }

        // Each end now has both greetings, so each can name the same refusal.
        let offered = theirs.oldest_version.get()..=theirs.newest_version.get();
        let version = *versions.end().min(offered.end());
        if !versions.contains(&version) || !offered.contains(&version) {
            return Err(Error::Version { ours: versions, theirs: offered });
        }
        let for_channel = service & theirs.flags.get() & CHANNELS != 0;
        if !for_channel && (service | theirs.flags.get()) & NO_LINKS != 0 {
            return Err(Error::Service);
        }
        let transcript = match self.side.role {
            Role::Client => [ours.as_bytes(), &received].concat(),
            Role::Server => [&received, ours.as_bytes()].concat(),
        };
        self.admit(theirs.flags.get() & HAS_KEY != 0, &transcript).await?;
        let peer_incarnation = u128::from_le_bytes(theirs.incarnation);
        let peer_answers_pings = theirs.flags.get() & ANSWERS_PINGS != 0;
        Ok(Terms { version, peer_incarnation, for_channel, peer_answers_pings, transcript })
    }

    /// Mutual challenge and response. The transcript holds both nonces and both version ranges.
    async fn admit(&mut self, peer_has_key: bool, transcript: &[u8]) -> Result<()> {
        const MISMATCH: Error = Error::NotAdmitted("the keys differ");
        let stream = &self.side.stream;
        let secrets = match (self.key(), peer_has_key) {
            (None, false) => return Ok(()),
            (None, true) => return Err(Error::NotAdmitted("the peer has a key and we have none")),
            (Some(_), false) => return Err(Error::NotAdmitted("the peer has no key")),
            (Some(key), true) => key.secrets(),
        };
        if self.side.role == Role::Client {
            let secrets = secrets?;
            let proofs = secrets.iter().flat_map(|secret| secret.prove("client", transcript));
            stream.send(Ok(&proofs.collect::<Vec<u8>>()))?;
            return match stream.receive().await {
                Ok(proof) if secrets.iter().any(|s| s.verify("server", transcript, &proof)) => {
                    Ok(())
                }
                Err(Error::Declined(why)) if why == KEY_UNUSABLE => {
                    Err(Error::NotAdmitted(KEY_UNUSABLE))
                }
                Ok(_) | Err(Error::Declined(_)) => Err(MISMATCH),
                Err(error) => Err(error),
            };
        }
        let proofs = stream.receive().await?;
        if secrets.is_err() {
            stream.send(Err(KEY_UNUSABLE))?;
        }
        let secrets = secrets?;
        for proof in proofs.chunks(32).take(MAX_SECRETS) {
            if let Some(secret) = secrets.iter().find(|s| s.verify("client", transcript, proof)) {
                return stream.send(Ok(&secret.prove("server", transcript)));
            }
        }
        stream.send(Err("the keys differ"))?;
        Err(MISMATCH)
    }
}
