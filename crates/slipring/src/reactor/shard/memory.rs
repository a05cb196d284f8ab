//! The tasks that wait for a channel's remote memory.

use std::collections::BTreeMap;
use std::task::Waker;

use slipring_channel::{Channel, remote};

use super::Locked;
use crate::reactor::{Luck, Topic};

#[derive(Debug, Default)]
pub(super) struct MemoryWaiters {
    pub(super) wakers: BTreeMap<Topic, Waker>,
    luck: Luck,
    /// The context keeps news for them.
    reported: bool,
}

impl Locked<'_> {
    /// Has the driver look after a channel's remote memory from now on, since the peer may need it to.
    pub(in crate::reactor) fn use_memory(&mut self, channel: Channel) {
        if !self.memory(channel).reported {
            self.memory(channel).reported = self.state.context.report_news(channel).is_ok();
        }
    }

    fn memory(&mut self, channel: Channel) -> &mut MemoryWaiters {
        if self.state.waiters[channel].memory.is_none() {
            self.state.waiting += 1;
            self.rouse();
        }
        self.state.waiters[channel].memory.get_or_insert_default()
    }

    pub(in crate::reactor) fn memory_luck(&mut self, channel: Channel) -> &mut Luck {
        &mut self.memory(channel).luck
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
        self.state.waiters.get_mut(channel)?.memory.as_mut()?.wakers.remove(&topic)
    }

    pub(super) fn take_news(&mut self, channel: Channel) {
        while let Some(news) = self.state.context.next_news(channel) {
            let waker = self.take_memory_waker(channel, Topic::News(news));
            self.news.wakers.extend(waker);
            if news == remote::News::Served {
                self.news.served = true;
            }
        }
    }
}
