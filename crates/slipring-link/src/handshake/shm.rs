//! Trying shared memory. The proof is the real thing: each end maps the other's pipe.

use slipring_fabric::{Error, Result};
use slipring_soft::Shm;
use slipring_soft::shm::{Admit, Invitation, Pipe, Rendezvous};

use super::{Attempt, AttemptError, COMPLETION_DEPTH, Connection, Negotiation, Role};
use crate::provider::Backend;

impl Negotiation {
    pub(super) async fn try_shm(&mut self, allowed: Result<()>) -> Attempt<Connection> {
        let pipe = self.open_pipe(allowed).await?;
        self.confirm(pipe.and_then(|pipe| self.open_shm(pipe))).await
    }

    /// Three rounds: the server invites, the client dials, the server accepts. The caller must
    /// confirm the result.
    pub(super) async fn open_pipe(&mut self, allowed: Result<()>) -> Attempt<Result<Pipe>> {
        let admit = if self.side.options.key.is_some() { Admit::AnyUser } else { Admit::SameUser };
        let half = if self.side.role == Role::Server {
            let invitation = Invitation(self.random().map_err(AttemptError::Fatal)?);
            let opened = allowed.and_then(|()| Rendezvous::open(invitation));
            let (rendezvous, _) = self.round(opened.map(|r| (r, invitation.0.to_vec()))).await?;
            self.confirm(Ok(())).await?;
            self.confirm(rendezvous.accept(admit)).await?
        } else {
            let ((), invitation) = self.round(allowed.map(|()| ((), Vec::new()))).await?;
            let invitation = invitation.try_into().map_err(|_| Error::Invalid("bad invitation"));
            let half = self.confirm(invitation.and_then(|i| Invitation(i).dial(admit))).await?;
            self.confirm(Ok(half)).await?
        };
        Ok(half.finish())
    }

    fn open_shm(&self, pipe: Pipe) -> Result<Connection> {
        let mut provider = Shm::new(COMPLETION_DEPTH)?;
        let queue = provider.add(pipe, self.side.options.depths())?;
        Ok(self.connection(Backend::Shm(provider.into()), queue, "sealed memfd".into()))
    }
}
