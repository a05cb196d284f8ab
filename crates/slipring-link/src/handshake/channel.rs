//! The handshake of a channel. It settles which transports are possible, and leaves queue pairs to
//! the channel, which must be able to make them again at any time.
//!
//! The client says all at once: who it is, its token, and what it can do on each transport. The server answers each in turn.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use slipring_fabric::Error::Unavailable;
use slipring_fabric::{PerProcess, lock};
use slipring_verbs::Device;

use super::shm::Opening;
use super::{Attempt, Negotiation, OurMove, Role, Terms, judge, note_if_declined};
use crate::key::Secret;
use crate::spare::SparePipe;
use crate::{AdmittedSocket, Error, Result, Transport};

/// Listing the host's adapters reads many files, so its result stands for this long.
const ADAPTERS_STAY: Duration = Duration::from_secs(1);

/// What a client has asked for.
pub(super) struct Request {
    proof: Option<[u8; 32]>,
    introduction: Vec<u8>,
    /// For shm, verbs and TCP. Absent if it resumes.
    transports: Option<(OurMove<Opening>, [OurMove<()>; 2])>,
}

/// What one round trip has settled.
struct Agreement {
    proof: Option<[u8; 32]>,
    introduction: Vec<u8>,
    pairing: u128,
    transports: Option<(Attempt<Opening>, [Attempt<()>; 2])>,
}

impl Negotiation {
    /// `request` is what a client has sent behind its greeting.
    pub(super) async fn negotiate_channel(
        mut self,
        terms: Terms,
        request: Option<Request>,
    ) -> Result<AdmittedSocket> {
        let Agreement { proof, introduction, pairing, transports } = match self.side.role {
            Role::Server => self.answer_request().await?,
            Role::Client => {
                let request = request.map_or_else(|| self.request_channel(Some(&terms)), Ok)?;
                self.take_answers(request).await?
            }
        };
        let (mut pipe, mut rdma, mut tcp, mut reasons) = (None, false, false, Vec::new());
        if let Some((opening, [on_verbs, on_tcp])) = transports {
            let opened = match opening {
                Ok(opening) => self.open_pipe(opening, pairing).await,
                Err(stop) => Err(stop),
            };
            pipe = note_if_declined(Transport::Shm, opened, &mut reasons)?;
            rdma = pipe.is_none()
                && note_if_declined(Transport::Verbs, on_verbs, &mut reasons)?.is_some();
            let mut why_not = Vec::new();
            tcp = note_if_declined(Transport::Tcp, on_tcp, &mut why_not)?.is_some();
            if pipe.is_none() && !rdma && !tcp {
                return Err(Error::NoTransport([reasons, why_not].concat().join("; ")));
            }
        }
        // A request can wait in the backlog for longer than its client does.
        if self.side.role == Role::Server && self.side.stream.has_hung_up() {
            return Err(Error::HungUp);
        }
        let (pipe, pipe_name) = pipe.unzip();
        Ok(AdmittedSocket {
            pipe_name: pipe_name.filter(|_| self.keeps_spares()),
            socket: self.side.stream.into_shared(),
            local_addr: self.side.local_addr,
            peer_addr: self.side.peer_addr,
            peer_incarnation: terms.peer_incarnation,
            pairing,
            peer_answers_pings: terms.peer_answers_pings,
            introduction,
            pipe,
            rdma,
            tcp,
            reason: reasons.join("; "),
            proof,
            transcript: terms.transcript,
        })
    }

    /// Simulated processes would share them with each other.
    fn keeps_spares(&self) -> bool {
        self.side.simulated_rdma.is_none()
    }

    /// Sends a client's request. One that resumes needs the `terms`, for its proof.
    pub(super) fn request_channel(&mut self, terms: Option<&Terms>) -> Result<Request> {
        let call = self.side.call.take().unwrap_or_default();
        let mut proof = None;
        if let Some(((incarnation, secret), terms)) = call.resumes.zip(terms) {
            if incarnation != terms.peer_incarnation {
                return Err(Error::OtherProcess);
            }
            proof = Some(Secret::new(&secret).prove("client", &terms.transcript));
        }
        let proof_bytes = proof.as_ref().map_or(&[][..], |proof| proof);
        let stream = self.side.stream.clone();
        stream.send(Ok(&[&[proof.is_some().into()], proof_bytes, &call.introduction].concat()))?;
        stream.send(Ok(&self.derive("token", &[], self.side.peer_addr)))?;
        let mut transports = None;
        if proof.is_none() {
            let allowed = self.allowed(Transport::Shm);
            let may_reuse = allowed.is_ok() && self.keeps_spares();
            let spare = may_reuse.then(|| SparePipe::take_for(self.side.peer_addr)).flatten();
            transports = Some((self.invite(allowed, spare)?, self.say_other_transports()?));
        }
        Ok(Request { proof, introduction: call.introduction, transports })
    }

    async fn take_answers(
        &mut self,
        Request { proof, introduction, transports }: Request,
    ) -> Result<Agreement> {
        let answer = self.side.stream.receive().await?;
        let pairing = u128::from_le_bytes(self.derive("client", &answer, self.side.peer_addr));
        let transports = match transports {
            Some((shm, others)) => {
                let opening = Self::take_answer(shm, self.side.stream.receive().await);
                Some((opening, self.hear_other_transports(others).await))
            }
            None => None,
        };
        Ok(Agreement { proof, introduction, pairing, transports })
    }

    async fn answer_request(&mut self) -> Result<Agreement> {
        let stream = self.side.stream.clone();
        let (proof, introduction) = match stream.receive().await?.split_first() {
            Some((0, introduction)) => (None, introduction.to_vec()),
            Some((1, rest)) => {
                let (proof, introduction) = rest.split_first_chunk().ok_or(Error::Malformed)?;
                (Some(*proof), introduction.to_vec())
            }
            _ => return Err(Error::Malformed),
        };
        let token = [stream.receive().await?, self.side.peer_addr.ip().to_string().into()].concat();
        let answer = self.derive("server", &token, self.side.local_addr);
        stream.send(Ok(&answer))?;
        let (pairing, mut transports) = (u128::from_le_bytes(answer), None);
        if proof.is_none() {
            let theirs = stream.receive().await;
            let opening =
                self.answer_invitation(self.allowed(Transport::Shm), theirs, Some(pairing));
            let others = self.say_other_transports()?;
            transports = Some((opening, self.hear_other_transports(others).await));
        }
        Ok(Agreement { proof, introduction, pairing, transports })
    }

    /// Makes the parts of the [`AdmittedSocket::pairing`].
    ///
    /// The client shows a token that it shows only at the address which it has dialled. The server answers with one that
    /// it shows only for that token from that host. So neither can be learnt at another address, and whoever has answered
    /// at this one cannot use the token from elsewhere.
    fn derive(&self, label: &str, token: &[u8], address: SocketAddr) -> [u8; 16] {
        let hash = Secret::new(&self.side.secret)
            .prove(label, &[token, address.to_string().as_bytes()].concat());
        *hash.first_chunk().expect("a hash has 32 bytes")
    }

    /// Says whether verbs and TCP are possible here.
    fn say_other_transports(&self) -> Result<[OurMove<()>; 2]> {
        let say =
            |possible: slipring_fabric::Result<()>| self.say(possible.map(|()| ((), Vec::new())));
        let verbs = say(self.allowed(Transport::Verbs).and_then(|()| self.find_adapter()))?;
        Ok([verbs, say(self.allowed(Transport::Tcp))?])
    }

    async fn hear_other_transports(&mut self, [verbs, tcp]: [OurMove<()>; 2]) -> [Attempt<()>; 2] {
        let verbs = judge(verbs, self.side.stream.receive().await).map(drop);
        [verbs, judge(tcp, self.side.stream.receive().await).map(drop)]
    }

    fn find_adapter(&self) -> slipring_fabric::Result<()> {
        // A broker is asked later, by a thread that may block.
        let has_adapter = match self.side.simulated_rdma {
            Some(has_adapter) => has_adapter,
            None => self.side.options.has_broker() || host_has_adapter()?,
        };
        if has_adapter {
            return Ok(());
        }
        Err(Unavailable("this host has no RDMA device".into()))
    }
}

fn host_has_adapter() -> slipring_fabric::Result<bool> {
    type Finding = (Instant, slipring_fabric::Result<bool>);
    static LATEST: PerProcess<Mutex<Option<Finding>>> = PerProcess::new();
    let mut latest = lock(LATEST.get());
    latest.take_if(|(time, _)| time.elapsed() >= ADAPTERS_STAY);
    let find = || (Instant::now(), Device::names().map(|names| !names.is_empty()));
    latest.get_or_insert_with(find).1.clone()
}
