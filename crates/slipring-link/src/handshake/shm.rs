//! Trying shared memory. The proof is the real thing: each end maps the other's pipe.
//!
//! The client invites, and the server dials. Then the client accepts and maps, and the server maps. Two processes that have a
//! [spare](crate::spare) pipe need only name that.

use slipring_fabric::{Error, Result};
use slipring_soft::Shm;
use slipring_soft::shm::{Admit, FolderTicket, HalfPipe, Invitation, Pipe, Rendezvous};

use super::{
    Attempt, AttemptError, COMPLETION_DEPTH, Connection, Negotiation, OurMove, Role, judge,
};
use crate::provider::Backend;
use crate::spare::{PipeName, SparePipe};

/// A server's answer to the name of a pipe that it does not have spare.
const NO_SUCH_PIPE: &[u8] = &[1];
const BAD_INVITATION: Error = Error::Invalid("bad invitation");

/// What an end has made in the first round.
pub(super) enum Opening {
    /// With why it could not listen in its folder too, if so.
    Invited(Rendezvous, PipeName, Option<Error>),
    Dialed(HalfPipe, PipeName),
    Spare(SparePipe),
    /// The client must invite after all.
    NoSuchPipe,
}

impl Negotiation {
    pub(super) async fn try_shm(&mut self, allowed: Result<()>) -> Attempt<Connection> {
        let opening = self.first_round(allowed).await?;
        let pipe = self.meet(opening, HalfPipe::finish).await?.0;
        self.confirm(pipe.and_then(|pipe| self.open_shm(pipe))).await
    }

    fn admitted_users(&self) -> Admit {
        if self.side.options.key.is_some() { Admit::AnyUser } else { Admit::SameUser }
    }

    async fn first_round(&mut self, allowed: Result<()>) -> Attempt<Opening> {
        if self.side.role == Role::Server {
            let theirs = self.side.stream.receive().await;
            return self.answer_invitation(allowed, theirs, None);
        }
        let said = self.invite(allowed, None).map_err(AttemptError::Fatal)?;
        Self::take_answer(said, self.side.stream.receive().await)
    }

    /// Sends a client's frame of the first round.
    pub(super) fn invite(
        &mut self,
        allowed: Result<()>,
        spare: Option<SparePipe>,
    ) -> crate::Result<OurMove<Opening>> {
        if let Some(spare) = spare {
            let name = spare.name().0.to_vec();
            return self.say(Ok((Opening::Spare(spare), name)));
        } else if let Err(error) = allowed {
            return self.say(Err(error));
        }
        let invitation = Invitation(self.random()?);
        let folder = self.side.options.socket_dir.clone();
        let folder =
            folder.map(|folder| self.random().map(|password| (folder, password))).transpose()?;
        self.say(Rendezvous::open(invitation).map(|mut rendezvous| {
            let (mut payload, mut folder_error) = (invitation.0.to_vec(), None);
            match folder.map(|(folder, password)| rendezvous.also_in(&folder, password)) {
                Some(Ok(ticket)) => payload.extend(ticket.0),
                Some(Err(error)) => folder_error = Some(error),
                None => {}
            }
            (Opening::Invited(rendezvous, PipeName::of(invitation), folder_error), payload)
        }))
    }

    /// `rest` is what followed the invitation: nothing, or the ticket for a socket in the client's folder.
    fn dial(&self, invitation: Invitation, rest: &[u8]) -> Result<HalfPipe> {
        match (rest.try_into(), &self.side.options.socket_dir) {
            (Ok(ticket), Some(folder)) => {
                invitation.dial_in(folder, FolderTicket(ticket), self.admitted_users())
            }
            (Err(_), _) if !rest.is_empty() => Err(BAD_INVITATION),
            _ => invitation.dial(self.admitted_users()),
        }
    }

    /// Ends a client's first round.
    pub(super) fn take_answer(
        said: OurMove<Opening>,
        theirs: crate::Result<Vec<u8>>,
    ) -> Attempt<Opening> {
        let folder_error =
            if let Ok(Opening::Invited(.., error)) = &said { error.clone() } else { None };
        let judged = judge(said, theirs).map_err(|stop| match (stop, folder_error) {
            (AttemptError::Declined(why), Some(error)) => {
                AttemptError::Declined(format!("{why}, and here, {error}"))
            }
            (stop, _) => stop,
        });
        match judged? {
            (Opening::Spare(_), answer) if answer == NO_SUCH_PIPE => Ok(Opening::NoSuchPipe),
            (opening, _) => Ok(opening),
        }
    }

    /// A server's first round. A client with a `pairing` may name a spare pipe.
    pub(super) fn answer_invitation(
        &self,
        allowed: Result<()>,
        theirs: crate::Result<Vec<u8>>,
        pairing: Option<u128>,
    ) -> Attempt<Opening> {
        let payload = theirs.as_deref().unwrap_or_default();
        let ours = allowed.and_then(|()| {
            match (payload.split_first_chunk(), payload.try_into(), pairing) {
                (Some((&bytes, rest)), ..) => {
                    let half = self.dial(Invitation(bytes), rest)?;
                    Ok((Opening::Dialed(half, PipeName::of(Invitation(bytes))), Vec::new()))
                }
                (_, Ok(name), Some(pairing)) => {
                    Ok(match SparePipe::take_named(PipeName(name), pairing) {
                        Some(spare) => (Opening::Spare(spare), Vec::new()),
                        None => (Opening::NoSuchPipe, NO_SUCH_PIPE.into()),
                    })
                }
                // It has declined, and its reason stands alone.
                _ if theirs.is_err() => Ok((Opening::NoSuchPipe, Vec::new())),
                _ => Err(BAD_INVITATION),
            }
        });
        Ok(judge(self.say(ours).map_err(AttemptError::Fatal)?, theirs)?.0)
    }

    /// The second round, in which the client accepts and maps. The caller must confirm the result, which a server then has too.
    async fn meet(
        &mut self,
        opening: Opening,
        finish: fn(HalfPipe) -> Result<Pipe>,
    ) -> Attempt<(Result<Pipe>, PipeName)> {
        match opening {
            Opening::Invited(rendezvous, name, _) => {
                let pipe = rendezvous.accept(self.admitted_users()).and_then(finish);
                Ok((Ok(self.confirm(pipe).await?), name))
            }
            Opening::Dialed(half, name) => Ok((finish(self.confirm(Ok(half)).await?), name)),
            Opening::Spare(_) | Opening::NoSuchPipe => {
                Err(AttemptError::Fatal(crate::Error::Malformed))
            }
        }
    }

    /// The rounds of a channel that follow the first.
    pub(super) async fn open_pipe(
        &mut self,
        mut opening: Opening,
        pairing: u128,
    ) -> Attempt<(Pipe, PipeName)> {
        match opening {
            Opening::Spare(spare) => {
                return spare.reopen(pairing).ok_or(AttemptError::Fatal(crate::Error::Malformed));
            }
            Opening::NoSuchPipe => opening = self.first_round(Ok(())).await?,
            _ => {}
        }
        let (pipe, name) = self.meet(opening, HalfPipe::finish_sparse).await?;
        Ok((self.confirm(pipe).await?, name))
    }

    fn open_shm(&self, pipe: Pipe) -> Result<Connection> {
        let mut provider = Shm::new(COMPLETION_DEPTH)?;
        let queue = provider.add(pipe, self.side.options.depths())?;
        Ok(self.connection(Backend::Shm(provider.into()), queue, "sealed memfd".into()))
    }
}
