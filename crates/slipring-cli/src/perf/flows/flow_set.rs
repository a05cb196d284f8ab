//! The channels of one end, served in turns so that a bulk flow cannot starve a small one.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use slipring_channel::{Channel, Context, Error, Event};
use slotmap::SecondaryMap;

use crate::perf::payload;

/// A turn reads about this much and writes about this much, or else one message.
const TURN_BYTES: usize = 64 << 10;

/// One end of one connection. Its counts are of messages, from the start of the run.
#[derive(Debug)]
pub(super) struct Flow {
    pub(super) channel: Channel,
    send_bytes: usize,
    receive_bytes: usize,
    /// It sends until `sent` reaches this.
    due: u64,
    pub(super) sent: u64,
    pub(super) received: u64,
    is_ready: bool,
}

#[derive(Debug)]
pub(super) struct FlowSet {
    pub(super) context: Context,
    pub(super) flows: Vec<Flow>,
    indices: SecondaryMap<Channel, usize>,
    ready: VecDeque<usize>,
}

/// Each connection has its own numbers, so a message that strays to another fails the check.
fn number(index: usize, message: u64) -> u64 {
    ((index as u64) << 48).wrapping_add(message)
}

fn messages_in_a_turn(len: usize) -> u64 {
    (TURN_BYTES / len.max(64)).max(1) as u64
}

impl FlowSet {
    /// `lengths` gives the length of what a connection sends, and of what it receives.
    pub(super) fn new(
        context: Context,
        channels: &[Channel],
        lengths: impl Fn(usize) -> (usize, usize),
    ) -> Self {
        let flow = |(index, &channel)| {
            let (send_bytes, receive_bytes) = lengths(index);
            Flow {
                channel,
                send_bytes,
                receive_bytes,
                due: 0,
                sent: 0,
                received: 0,
                is_ready: false,
            }
        };
        Self {
            context,
            flows: channels.iter().enumerate().map(flow).collect(),
            indices: channels.iter().copied().zip(0..).collect(),
            ready: VecDeque::with_capacity(channels.len()),
        }
    }

    fn wake(&mut self, index: usize) {
        if !std::mem::replace(&mut self.flows[index].is_ready, true) {
            self.ready.push_back(index);
        }
    }

    /// Has a connection send `messages` more, from its next [`write`](Self::write) on.
    pub(super) fn enqueue(&mut self, index: usize, messages: u64) {
        let flow = &mut self.flows[index];
        flow.due = flow.due.saturating_add(messages);
    }

    /// Like [`enqueue`](Self::enqueue), and gives the connection a turn.
    pub(super) fn start(&mut self, index: usize, messages: u64) {
        self.enqueue(index, messages);
        self.wake(index);
    }

    /// Forgets what a connection has yet to send.
    pub(super) fn stop(&mut self, index: usize) {
        self.flows[index].due = self.flows[index].sent;
    }

    /// Takes in events, waiting up to `timeout` if there is nothing to do. Returns how many connections
    /// then want a turn.
    pub(super) fn poll_events(&mut self, timeout: Option<Duration>) -> Result<usize> {
        let may_wait = self.ready.is_empty() && timeout != Some(Duration::ZERO);
        for taken in 0..self.flows.len() {
            let waits = may_wait && taken == 0;
            match if waits { self.context.wait(timeout)? } else { self.context.poll()? } {
                None => break,
                Some(Event::Accepted(stranger)) => self.context.release(stranger),
                Some(event) => {
                    if let Some(&index) = self.indices.get(event.channel()) {
                        self.wake(index);
                    }
                }
            }
        }
        Ok(self.ready.len())
    }

    /// The connection whose turn it is, of those that [`poll_events`](Self::poll_events) counted.
    pub(super) fn next_turn(&mut self) -> usize {
        let index = self.ready.pop_front().expect("it was counted");
        self.flows[index].is_ready = false;
        index
    }

    /// Checks one turn's messages and says how many they were, unless the peer has finished.
    pub(super) fn read(&mut self, index: usize) -> Result<Option<u64>> {
        let flow = &mut self.flows[index];
        let most = messages_in_a_turn(flow.receive_bytes);
        for count in 0..most {
            let view = match self.context.try_recv(flow.channel) {
                Ok(Some(message)) => message.view(),
                Ok(None) => return Ok(None),
                Err(Error::WouldBlock) => return Ok(Some(count)),
                Err(error) => return Err(error.into()),
            };
            ensure!(
                view.len() == flow.receive_bytes
                    && payload::check(view, number(index, flow.received)),
                "message {} of connection {index} arrived with wrong contents",
                flow.received
            );
            flow.received += 1;
        }
        self.wake(index);
        Ok(Some(most))
    }

    /// Sends one turn's messages, and says how many they were.
    pub(super) fn write(&mut self, index: usize) -> Result<u64> {
        let flow = &mut self.flows[index];
        let first = flow.sent;
        let end = flow.due.min(first + messages_in_a_turn(flow.send_bytes));
        while flow.sent < end {
            let mut slot = match self.context.try_reserve(flow.channel, flow.send_bytes) {
                Err(Error::WouldBlock) => break,
                slot => slot?,
            };
            payload::fill(&mut slot, number(index, flow.sent));
            slot.commit();
            flow.sent += 1;
        }
        let count = flow.sent - first;
        // One that has no room gets its next turn from an event.
        if flow.sent == end && end < flow.due {
            self.wake(index);
        }
        self.context.flush()?;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_of_another_connection_fails_the_check() {
        let mut context = Context::with(&Default::default()).unwrap();
        let address = context.listen("127.0.0.1:0").unwrap();
        let endpoint = [context.connect(address).unwrap(), context.accept().unwrap()];
        let mut set = FlowSet::new(context, &endpoint, |_| (64, 64));
        set.start(0, 1);
        let error = loop {
            set.write(0).unwrap();
            set.poll_events(None).unwrap();
            if let Err(error) = set.read(1) {
                break error;
            }
            assert_eq!(set.flows[1].received, 0);
        };
        assert_eq!(error.to_string(), "message 0 of connection 1 arrived with wrong contents");
    }
}
