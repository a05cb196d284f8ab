//! Polling a context's lanes. That costs in proportion to the busy channels, since it looks only at the rings that are awake
//! and at the completion queues.

use super::channels::Channels;
use crate::channel::ChannelState;
use crate::lane::AdapterId;
use crate::resources::PolledRing;

/// Polls the rings and the adapters. Returns whether one had anything.
#[inline]
pub(super) fn poll(channels: &mut Channels) -> bool {
    poll_rings(channels)
        | (!channels.resources.rdma.rails.adapters.is_empty() && poll_adapters(channels))
}

#[inline]
pub(super) fn poll_rings(channels: &mut Channels) -> bool {
    let (mut has_news, mut index) = (false, 0);
    while let Some(ring) = channels.resources.queues.polled_rings.get_mut(index) {
        if ring.watch.take_change() {
            let (channel, is_companion) = (ring.channel, ring.is_companion);
            let has_more = channels
                .visit(channel, |state, resources| state.poll_ring(is_companion, resources));
            if let (Some(true), Some(ring)) =
                (has_more, channels.resources.queues.polled_rings.get_mut(index))
            {
                ring.watch.repeat_change();
            }
            has_news = true;
        }
        index += 1;
    }
    has_news
}

/// Puts the rings to sleep that `stays_awake` does not spare, and stops polling them. Returns `false` if one has news instead.
pub(super) fn put_rings_to_sleep(
    channels: &mut Channels,
    stays_awake: impl Fn(&mut ChannelState, bool) -> bool,
) -> bool {
    let (mut all_are_quiet, mut index) = (true, 0);
    while let Some(&PolledRing { channel, is_companion, .. }) =
        channels.resources.queues.polled_rings.get(index)
    {
        let stays = channels.visit(channel, |state, _| {
            if state.connection(is_companion).is_none_or(|connection| !connection.has_shm_ring()) {
                return false;
            } else if stays_awake(state, is_companion) {
                return true;
            }
            let sleeps =
                state.connection(is_companion).is_none_or(|connection| connection.unlist_ring());
            all_are_quiet &= sleeps;
            !sleeps
        });
        let rings = &mut channels.resources.queues.polled_rings;
        if stays == Some(true) {
            index += 1;
        } else if index < rings.len() && rings.swap_remove(index).watch.take_change() {
            // A task has read that, and may have left acknowledgements that the peer waits for.
            channels.visit(channel, |state, _| state.main.protocol_mut().request_transmit());
        }
    }
    all_are_quiet
}

pub(super) fn poll_adapters(channels: &mut Channels) -> bool {
    let mut has_news = false;
    for index in 0..channels.resources.rdma.rails.adapters.len() {
        let Some(id) = channels.resources.rdma.rails.adapters.keys().nth(index) else { break };
        has_news |= empty_completion_queue(channels, id);
    }
    // The queues are empty, so nothing is gained by gathering longer.
    if !channels.resources.queues.reassembly.is_empty() {
        channels.resources.rdma.reorderers.flush();
        while let Some(channel) = channels.resources.queues.reassembly.pop() {
            channels.visit(channel, |state, resources| {
                state.connections().for_each(|each| each.reassemble(resources))
            });
        }
    }
    for _ in 0..channels.resources.queues.backlogged.len() {
        let channel = channels.resources.queues.backlogged.remove(0);
        channels.visit(channel, ChannelState::retry_backlog);
    }
    has_news
}

/// This ends, since peers get no new credits until the next flush.
fn empty_completion_queue(channels: &mut Channels, id: AdapterId) -> bool {
    let mut has_news = false;
    loop {
        let (buffer, resources) = channels.buffer_and_resources();
        let Some(adapter) =
            resources.rdma.rails.adapters.get_mut(id).filter(|adapter| !adapter.failed)
        else {
            return has_news;
        };
        match adapter.poll(buffer) {
            Ok(Some(completion)) => {
                if let Some(user) = adapter.user_of(completion.queue()) {
                    channels.visit_with_buffer(user.channel, |state, buffer, resources| {
                        state.handle_completion(user, completion, buffer, resources);
                    });
                }
                has_news = true;
            }
            Ok(None) => return has_news,
            Err(error) => fail_adapter(channels, id, &error),
        }
    }
}

/// Has each adapter's next completion make the context's descriptor readable.
pub(super) fn arm_adapters(channels: &mut Channels) {
    for index in 0..channels.resources.rdma.rails.adapters.len() {
        if let Some((id, adapter)) = channels.resources.rdma.rails.adapters.iter_mut().nth(index)
            && !adapter.failed
            && let Err(error) = adapter.domain.arm()
        {
            fail_adapter(channels, id, &error);
        }
    }
}

/// Takes the events that have made an adapter's descriptor readable.
pub(super) fn inspect_adapter(channels: &mut Channels, id: AdapterId) {
    if let Some(Err(error)) =
        channels.resources.rdma.rails.adapters.get_mut(id).map(|adapter| adapter.domain.inspect())
    {
        fail_adapter(channels, id, &error);
    }
}

#[cold]
fn fail_adapter(channels: &mut Channels, id: AdapterId, error: &slipring_fabric::Error) {
    let (adapter, cause) = (&mut channels.resources.rdma.rails.adapters[id], error.to_string());
    adapter.failed = true;
    channels.resources.poller.unwatch(&adapter.domain);
    for user in adapter.users() {
        channels
            .visit(user.channel, |state, resources| state.lose_rail(user.rail, &cause, resources));
    }
}
