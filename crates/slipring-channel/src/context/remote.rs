//! Remote memory as the user sees it.

use std::time::Duration;

use super::Context;
use super::poll_loop::PollLoop;
use crate::error::{Error, Result};
use crate::event::Channel;
use crate::remote::{
    Admission, Failed, Grant, News, Outcome, Pages, Posting, Refusal, RemoteMemory, Request,
    Rights, Shared, Stats, Ticket,
};

/// Gives a channel's remote memory work, which starts at the next flush. It is made if need be.
fn give_work<T>(
    poll_loop: &mut PollLoop,
    channel: Channel,
    act: impl FnOnce(&mut RemoteMemory) -> Result<T>,
) -> Result<T> {
    poll_loop.channels.call(channel, |state, resources| {
        state.start_remote_memory(resources)?;
        act(state.remote_memory_mut(true).ok_or(Error::NoChannel)?)
    })
}

/// Takes a result from a channel's remote memory, which must exist.
fn take_result<T>(
    poll_loop: &mut PollLoop,
    channel: Channel,
    take: impl FnOnce(&mut RemoteMemory) -> Result<T>,
) -> Result<T> {
    poll_loop
        .channels
        .take_from(channel, |state| take(state.remote_memory_mut(false).ok_or(Refusal::Stale)?))
}

fn revoke(
    poll_loop: &mut PollLoop,
    channel: Channel,
    grant: Grant,
    patience: Duration,
) -> Result<()> {
    poll_loop.channels.resources.update_time();
    poll_loop.channels.call(channel, |state, resources| {
        state.remote_memory_mut(true).ok_or(Refusal::Stale)?.revoke(grant, patience, resources)
    })
}

fn notified(poll_loop: &mut PollLoop, channel: Channel, grant: Grant) -> Result<u64> {
    take_result(poll_loop, channel, |memory| memory.next_notice(grant))
}

fn complete(
    poll_loop: &mut PollLoop,
    channel: Channel,
    ticket: Ticket,
) -> Result<Result<Outcome, Failed>> {
    take_result(poll_loop, channel, |memory| memory.complete(ticket))
}

/// [Remote memory](crate::remote). While a channel is still connecting, these give [`Error::WouldBlock`].
impl Context {
    /// Lets the peer use `memory`. The grant holds a clone until it is revoked, or the channel has ended.
    ///
    /// Keep polling: keys are made in the background, and on shm and TCP this context does the peer's work.
    /// For atomics the memory must start at a multiple of 8 bytes.
    pub fn grant(&mut self, channel: Channel, memory: &Shared, rights: Rights) -> Result<Grant> {
        self.grant_pages(channel, &memory.clone().into(), rights)
    }

    /// Like [`grant`](Self::grant). Pages that lie apart get no key, so this context does the peer's work on an adapter too. They
    /// allow no atomics.
    pub fn grant_pages(
        &mut self,
        channel: Channel,
        pages: &Pages,
        rights: Rights,
    ) -> Result<Grant> {
        give_work(self.poll_loop_mut()?, channel, |remote| remote.grant(pages.clone(), rights))
    }

    /// Takes a grant back, and waits until no request of the peer can touch its memory any more.
    ///
    /// On an adapter, the peer has `patience` to finish what is under way. Then its queue pairs are destroyed
    /// and made again, which the channel's other traffic survives. On shm and TCP it never waits.
    pub fn revoke(&mut self, channel: Channel, grant: Grant, patience: Duration) -> Result<()> {
        let poll_loop = self.poll_loop_mut()?;
        match revoke(poll_loop, channel, grant, patience) {
            Err(Error::WouldBlock) => poll_loop.block(|poll_loop| {
                take_result(poll_loop, channel, |memory| memory.check_revoked(grant))
            }),
            result => result,
        }
    }

    /// Like [`revoke`](Self::revoke), without waiting. After [`Error::WouldBlock`] it goes on by itself, and
    /// [`News::Revoked`] follows.
    pub fn try_revoke(&mut self, channel: Channel, grant: Grant, patience: Duration) -> Result<()> {
        revoke(self.poll_loop_mut()?, channel, grant, patience)
    }

    /// Waits for the value of the peer's next [notice](Request::notify) on a grant of ours.
    pub fn notified(&mut self, channel: Channel, grant: Grant) -> Result<u64> {
        self.poll_loop_mut()?.block(|poll_loop| notified(poll_loop, channel, grant))
    }

    /// Like [`notified`](Self::notified), without waiting.
    pub fn try_notified(&mut self, channel: Channel, grant: Grant) -> Result<u64> {
        notified(self.poll_loop_mut()?, channel, grant)
    }

    /// Queues a request, and never waits. It starts at the next call that flushes, polls or has to wait, merged
    /// with those beside it. Complete or abandon each ticket.
    pub fn submit(&mut self, channel: Channel, request: Request) -> Result<Ticket, Failed> {
        let mut request = Some(request);
        let mut take = || request.take().expect("a request is submitted or refused, and not both");
        let submitted = self.poll_loop_mut().and_then(|poll_loop| {
            give_work(poll_loop, channel, |memory| Ok(memory.submit(take())))
        });
        submitted.unwrap_or_else(|error| Err(take().refuse(error)))
    }

    /// Like [`flush`](Self::flush), but only if a channel's requests would gain nothing by waiting for more.
    #[doc(hidden)]
    pub fn flush_if_starved(&mut self, channel: Channel) {
        if let Ok(poll_loop) = self.poll_loop_mut()
            && matches!(
                poll_loop
                    .channels
                    .inspect(channel, |state| state.remote_memory().map(RemoteMemory::is_starved)),
                Ok(Some(true))
            )
        {
            poll_loop.channels.flush();
        }
    }

    /// Waits for a request to end. After [`Error::TimedOut`] it goes on, and its ticket still holds.
    pub fn complete(&mut self, channel: Channel, ticket: Ticket) -> Result<Outcome, Failed> {
        self.poll_loop_mut()?
            .block(|poll_loop| complete(poll_loop, channel, ticket))
            .map_err(Failed::cut_short)?
    }

    /// Like [`complete`](Self::complete), without waiting. [`News::Completed`] follows an [`Error::WouldBlock`].
    pub fn try_complete(&mut self, channel: Channel, ticket: Ticket) -> Result<Outcome, Failed> {
        complete(self.poll_loop_mut()?, channel, ticket).map_err(Failed::cut_short)?
    }

    /// Gives up on a request. What has not started is dropped, and what has may still land. Its memory is
    /// quarantined until nothing can touch it, and then dropped.
    pub fn abandon(&mut self, channel: Channel, ticket: Ticket) {
        if let Ok(poll_loop) = self.poll_loop_mut() {
            poll_loop.channels.visit(channel, |state, _| {
                state.remote_memory_mut(true).map(|memory| memory.abandon(ticket))
            });
        }
    }

    /// Has a channel keep [`News`], which must then be taken at each [`Event::Memory`](crate::Event::Memory).
    #[doc(hidden)]
    pub fn report_news(&mut self, channel: Channel) -> Result<()> {
        give_work(self.poll_loop_mut()?, channel, |memory| {
            memory.report_news();
            Ok(())
        })
    }

    /// Why a channel has ended, once its peer can touch none of our memory any more.
    #[doc(hidden)]
    pub fn close_cause_after_teardown(&self, channel: Channel) -> Result<Error> {
        self.poll_loop().channels.inspect(channel, |state| {
            let is_over = !state.remote_memory().is_some_and(RemoteMemory::awaits_teardown);
            state.main.check_alive().err().filter(|_| is_over).ok_or(Error::WouldBlock)
        })?
    }

    /// The oldest news of a channel that [keeps it](Self::report_news).
    #[doc(hidden)]
    pub fn next_news(&mut self, channel: Channel) -> Option<News> {
        take_result(self.poll_loop_mut().ok()?, channel, |memory| Ok(memory.next_news())).ok()?
    }

    /// Changes how our requests on a channel are posted.
    pub fn set_posting(&mut self, channel: Channel, posting: Posting) -> Result<()> {
        give_work(self.poll_loop_mut()?, channel, |memory| memory.set_posting(posting))
    }

    /// Has `admission` decide how much of them may be in flight.
    pub fn set_admission(
        &mut self,
        channel: Channel,
        admission: impl Admission + 'static,
    ) -> Result<()> {
        give_work(self.poll_loop_mut()?, channel, |memory| {
            memory.set_admission(Box::new(admission));
            Ok(())
        })
    }

    /// The state of a channel's remote memory.
    pub fn remote_stats(&self, channel: Channel) -> Result<Stats> {
        self.poll_loop().channels.inspect(channel, |state| {
            state.remote_memory().map(RemoteMemory::stats).unwrap_or_default()
        })
    }
}

#[cfg(test)]
impl Context {
    /// It runs at the next flush.
    pub(crate) fn remote_memory(
        &mut self,
        channel: Channel,
    ) -> (&mut RemoteMemory, &mut impl crate::remote::Environment) {
        let (state, resources) = self.poll_loop_mut().unwrap().channels.owned(channel).unwrap();
        state.start_remote_memory(resources).unwrap();
        state.queue_transmit(resources);
        (state.remote_memory_mut(true).unwrap(), resources)
    }
}
