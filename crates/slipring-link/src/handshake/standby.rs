//! The handshake of a channel. It settles which transports are possible, and leaves queue pairs to
//! the channel, which must be able to make them again at any time.

use std::net::SocketAddr;

use slipring_fabric::Error::Unavailable;
use slipring_verbs::Device;

use super::{Negotiation, Role, Terms, note_if_declined};
use crate::key::Secret;
use crate::{AdmittedSocket, Error, Result, Transport};

impl Negotiation {
    pub(super) async fn negotiate_channel(mut self, terms: Terms) -> Result<AdmittedSocket> {
        let (proof, introduction) = self.introduce(&terms).await?;
        let pairing = self.pair().await?;
        let (mut pipe, mut rdma, mut tcp, mut reasons) = (None, false, false, Vec::new());
        if proof.is_none() {
            let opened = match self.open_pipe(self.allowed(Transport::Shm)).await {
                Ok(pipe) => self.confirm(pipe).await,
                Err(stop) => Err(stop),
            };
            pipe = note_if_declined(Transport::Shm, opened, &mut reasons)?;
            if pipe.is_none() {
                let possible = self.allowed(Transport::Verbs).and_then(|()| self.find_adapter());
                rdma =
                    note_if_declined(Transport::Verbs, self.confirm(possible).await, &mut reasons)?
                        .is_some();
            }
            let mut why_not = Vec::new();
            let possible = self.confirm(self.allowed(Transport::Tcp)).await;
            tcp = note_if_declined(Transport::Tcp, possible, &mut why_not)?.is_some();
            if pipe.is_none() && !rdma && !tcp {
                return Err(Error::NoTransport([reasons, why_not].concat().join("; ")));
            }
        }
        Ok(AdmittedSocket {
            socket: self.side.stream.into_shared(),
            local_addr: self.side.local_addr,
            peer_addr: self.side.peer_addr,
            peer_incarnation: terms.peer_incarnation,
            pairing,
            introduction,
            pipe,
            rdma,
            tcp,
            reason: reasons.join("; "),
            proof,
            transcript: terms.transcript,
        })
    }

    /// The client says whether it resumes, with its proof if so, and introduces itself.
    async fn introduce(&mut self, terms: &Terms) -> Result<(Option<[u8; 32]>, Vec<u8>)> {
        if self.side.role == Role::Server {
            let said = self.side.stream.receive().await?;
            return match said.split_first() {
                Some((0, introduction)) => Ok((None, introduction.to_vec())),
                Some((1, rest)) => {
                    let (proof, introduction) = rest.split_first_chunk().ok_or(Error::Malformed)?;
                    Ok((Some(*proof), introduction.to_vec()))
                }
                _ => Err(Error::Malformed),
            };
        }
        let call = self.side.call.take().unwrap_or_default();
        if call.resumes.is_some_and(|(incarnation, _)| incarnation != terms.peer_incarnation) {
            return Err(Error::OtherProcess);
        }
        let proof =
            call.resumes.map(|(_, secret)| Secret::new(&secret).prove("client", &terms.transcript));
        let proof_bytes = proof.as_ref().map_or(&[][..], |proof| proof);
        self.side
            .stream
            .send(Ok(&[&[proof.is_some().into()], proof_bytes, &call.introduction].concat()))?;
        Ok((proof, call.introduction))
    }

    /// Finds the [`AdmittedSocket::pairing`].
    ///
    /// The client shows a token that it shows only at the address which it has dialled. The server answers with one that
    /// it shows only for that token from that host. So neither can be learnt at another address, and whoever has answered
    /// at this one cannot use the token from elsewhere.
    async fn pair(&mut self) -> Result<u128> {
        let (stream, secret) = (self.side.stream.clone(), Secret::new(&self.side.secret));
        let derive = |label: &str, token: &[u8], address: SocketAddr| {
            let hash = secret.prove(label, &[token, address.to_string().as_bytes()].concat());
            *hash.first_chunk::<16>().expect("a hash has 32 bytes")
        };
        let pairing = if self.side.role == Role::Client {
            stream.send(Ok(&derive("token", &[], self.side.peer_addr)))?;
            derive("client", &stream.receive().await?, self.side.peer_addr)
        } else {
            let token =
                [stream.receive().await?, self.side.peer_addr.ip().to_string().into()].concat();
            let answer = derive("server", &token, self.side.local_addr);
            stream.send(Ok(&answer))?;
            answer
        };
        Ok(u128::from_le_bytes(pairing))
    }

    fn find_adapter(&self) -> slipring_fabric::Result<()> {
        // A broker is asked later, by a thread that may block.
        let has_adapter = match self.side.simulated_rdma {
            Some(has_adapter) => has_adapter,
            None => self.side.options.has_broker() || !Device::names()?.is_empty(),
        };
        if has_adapter {
            return Ok(());
        }
        Err(Unavailable("this host has no RDMA device".into()))
    }
}
