//! Remote memory as the user sees it.

use std::time::Duration;

use super::{Context, Core};
use crate::remote::{
    Admission, Failed, Grant, News, Outcome, Posting, Refusal, RemoteMemory, Request, Rights,
    Shared, Stats, Ticket,
};
use crate::{Channel, Error, Result};

impl Core {
    /// A link that exists, for a call that gives it no work.
    fn existing_link(&mut self, channel: Channel) -> Result<&mut RemoteMemory> {
        self.channel(channel)?;
        self.links.get_mut(channel).map(|link| &mut **link).ok_or(Refusal::Stale.into())
    }

    fn revoke(&mut self, channel: Channel, grant: Grant, patience: Duration) -> Result<()> {
        self.existing_link(channel)?;
        self.hub.now = self.hub.host.now();
        let (link, hub) = self.link(channel)?;
        link.revoke(grant, patience, hub)
    }

    fn notified(&mut self, channel: Channel, grant: Grant) -> Result<u64> {
        let link = self.existing_link(channel)?;
        link.next_notice(grant)
    }

    fn complete(&mut self, channel: Channel, ticket: Ticket) -> Result<Result<Outcome, Failed>> {
        self.existing_link(channel)?.complete(ticket)
    }
}

/// [Remote memory](crate::remote). While a channel is still connecting, these give [`Error::WouldBlock`].
impl Context {
    /// Lets the peer use `memory`. The grant holds a clone until it is revoked, or the channel has ended.
    ///
    /// Keep polling: keys are made in the background, and on shm and TCP this context does the peer's work.
    /// For atomics the memory must start at a multiple of 8 bytes.
    pub fn grant(&mut self, channel: Channel, memory: &Shared, rights: Rights) -> Result<Grant> {
        let (link, _) = self.core_mut()?.link(channel)?;
        link.grant(memory, rights)
    }

    /// Takes a grant back, and waits until no request of the peer can touch its memory any more.
    ///
    /// On an adapter, the peer has `patience` to finish what is under way. Then its queue pairs are destroyed
    /// and made again, which the channel's other traffic survives. On shm and TCP it never waits.
    pub fn revoke(&mut self, channel: Channel, grant: Grant, patience: Duration) -> Result<()> {
        let core = self.core_mut()?;
        match core.revoke(channel, grant, patience) {
            Err(Error::WouldBlock) => {
                core.block(|core| core.existing_link(channel)?.check_revoked(grant))
            }
            result => result,
        }
    }

    /// Like [`revoke`](Self::revoke), without waiting. After [`Error::WouldBlock`] it goes on by itself, and
    /// [`News::Revoked`] follows.
    pub fn try_revoke(&mut self, channel: Channel, grant: Grant, patience: Duration) -> Result<()> {
        self.core_mut()?.revoke(channel, grant, patience)
    }

    /// Waits for the value of the peer's next [notice](Request::notify) on a grant of ours.
    pub fn notified(&mut self, channel: Channel, grant: Grant) -> Result<u64> {
        self.core_mut()?.block(|core| core.notified(channel, grant))
    }

    /// Like [`notified`](Self::notified), without waiting.
    pub fn try_notified(&mut self, channel: Channel, grant: Grant) -> Result<u64> {
        self.core_mut()?.notified(channel, grant)
    }

    /// Queues a request, and never waits. It starts at the next call that flushes, polls or has to wait, merged
    /// with those beside it. Complete or abandon each ticket.
    pub fn submit(&mut self, channel: Channel, request: Request) -> Result<Ticket, Failed> {
        match self.core_mut().and_then(|core| core.link(channel)) {
            Ok((link, _)) => link.submit(request),
            Err(error) => Err(request.refuse(error)),
        }
    }

    /// Like [`flush`](Self::flush), but only if a channel's requests would gain nothing by waiting for more.
    #[doc(hidden)]
    pub fn flush_if_starved(&mut self, channel: Channel) {
        if let Ok(core) = self.core_mut()
            && core.links.get(channel).is_some_and(|link| link.is_starved())
        {
            core.flush();
        }
    }

    /// Waits for a request to end. After [`Error::TimedOut`] it goes on, and its ticket still holds.
    pub fn complete(&mut self, channel: Channel, ticket: Ticket) -> Result<Outcome, Failed> {
        self.core_mut()?.block(|core| core.complete(channel, ticket)).map_err(Failed::cut_short)?
    }

    /// Like [`complete`](Self::complete), without waiting. [`News::Completed`] follows an [`Error::WouldBlock`].
    pub fn try_complete(&mut self, channel: Channel, ticket: Ticket) -> Result<Outcome, Failed> {
        self.core_mut()?.complete(channel, ticket).map_err(Failed::cut_short)?
    }

    /// Gives up on a request. What has not started is dropped, and what has may still land. Its memory is
    /// quarantined until nothing can touch it, and then dropped.
    pub fn abandon(&mut self, channel: Channel, ticket: Ticket) {
        if let Some((link, _)) = self.core_mut().ok().and_then(|core| core.stir(channel)) {
            link.abandon(ticket);
        }
    }

    /// Has a channel keep [`News`], which must then be taken at each [`Event::Memory`](crate::Event::Memory).
    #[doc(hidden)]
    pub fn report_news(&mut self, channel: Channel) -> Result<()> {
        self.core_mut()?.link(channel)?.0.report_news();
        Ok(())
    }

    /// The oldest news of a channel that [keeps it](Self::report_news).
    #[doc(hidden)]
    pub fn next_news(&mut self, channel: Channel) -> Option<News> {
        self.core_mut().ok()?.links.get_mut(channel)?.next_news()
    }

    /// Changes how our requests on a channel are posted.
    pub fn set_posting(&mut self, channel: Channel, posting: Posting) -> Result<()> {
        self.core_mut()?.link(channel)?.0.set_posting(posting)
    }

    /// Has `admission` decide how much of them may be in flight.
    pub fn set_admission(
        &mut self,
        channel: Channel,
        admission: impl Admission + 'static,
    ) -> Result<()> {
        self.core_mut()?.link(channel)?.0.set_admission(Box::new(admission));
        Ok(())
    }

    /// The state of a channel's remote memory.
    pub fn remote_stats(&self, channel: Channel) -> Result<Stats> {
        self.connection(channel)?;
        Ok(self.core().links.get(channel).map(|link| link.stats()).unwrap_or_default())
    }
}

#[cfg(test)]
impl Context {
    /// The link runs at the next flush.
    pub(crate) fn remote_memory(
        &mut self,
        channel: Channel,
    ) -> (&mut RemoteMemory, &mut impl crate::remote::Environment) {
        self.core_mut().unwrap().link(channel).unwrap()
    }
}
