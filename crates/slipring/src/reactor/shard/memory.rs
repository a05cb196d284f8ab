//! The tasks that wait for a channel's remote memory.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;

use slipring_channel::Channel;
use slipring_channel::remote::News;
use slipring_channel::runtime::SpinPolicy;

use super::Locked;

/// What a task waits for. The channel's end wakes them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    News(News),
    /// Only that end.
    End(u64),
}

impl Topic {
    pub(crate) fn end() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self::End(NEXT.fetch_add(1, Relaxed))
    }
}

#[derive(Debug, Default)]
pub(super) struct MemoryWaiters {
    wakers: BTreeMap<Topic, Waker>,
    spin_policy: SpinPolicy,
    /// The context keeps news for them.
    is_reported: bool,
}

impl MemoryWaiters {
    pub(super) fn take_wakers(&mut self, woken: &mut impl Extend<Waker>) {
        woken.extend(std::mem::take(&mut self.wakers).into_values());
    }
}

impl Locked<'_> {
    /// Has the context keep the news of a channel's remote memory from now on.
    pub(in crate::reactor) fn use_memory(&mut self, channel: Channel) {
        if !self.memory(channel).is_reported {
            self.memory(channel).is_reported = self.state.context.report_news(channel).is_ok();
        }
    }

    fn memory(&mut self, channel: Channel) -> &mut MemoryWaiters {
        self.state.members[channel].memory.get_or_insert_default()
    }

    pub(in crate::reactor) fn memory_spin_policy(&mut self, channel: Channel) -> &mut SpinPolicy {
        &mut self.memory(channel).spin_policy
    }

    pub(in crate::reactor) fn wait_for_memory(
        &mut self,
        channel: Channel,
        topic: Topic,
        waker: Waker,
    ) {
        self.memory(channel).wakers.insert(topic, waker);
    }

    pub(in crate::reactor) fn take_memory_waker(
        &mut self,
        channel: Channel,
        topic: Topic,
    ) -> Option<Waker> {
        self.state.members.get_mut(channel)?.memory.as_mut()?.wakers.remove(&topic)
    }

    pub(super) fn take_memory_news(&mut self, channel: Channel) {
        while let Some(news) = self.state.context.next_news(channel) {
            let waker = self.take_memory_waker(channel, Topic::News(news));
            self.wakeups.tasks.extend(waker);
            self.wakeups.has_served |= news == News::Served;
        }
    }

    pub(super) fn wake_memory_waiters(&mut self, channel: Channel) {
        if let Some(memory) =
            self.state.members.get_mut(channel).and_then(|member| member.memory.as_mut())
        {
            memory.take_wakers(&mut self.wakeups.tasks);
        }
    }
}
