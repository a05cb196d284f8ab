//! Messages that the peer has offered, and keeps until we have memory for them.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::memory::{Account, Lease};
use super::wire::Offer;

/// There is at most one for each call.
#[derive(Default)]
pub(super) struct Offers {
    queue: VecDeque<(u16, Offer)>,
    /// The call whose offer is in line for memory.
    in_line: Option<(u16, BoxFuture<'static, Box<Lease>>)>,
}

impl Offers {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = u16> {
        self.queue.iter().map(|(id, _)| *id)
    }

    pub(super) fn push(&mut self, id: u16, offer: Offer) {
        self.queue.push_back((id, offer));
    }

    pub(super) fn remove(&mut self, id: u16) -> Option<Offer> {
        self.in_line.take_if(|(waiting, _)| *waiting == id);
        let index = self.ids().position(|offered| offered == id)?;
        self.queue.remove(index).map(|(_, offer)| offer)
    }

    /// Takes the oldest offer that there is memory for. One that is not `needed` does not wait for any.
    pub(super) fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        account: &Arc<Account>,
        needed: impl Fn(u16, Offer) -> bool,
    ) -> Option<(u16, Offer, Box<Lease>)> {
        if self.in_line.is_none() {
            for &(id, offer) in &self.queue {
                if let Some(lease) = account.try_lease(offer.len) {
                    return Some((id, self.remove(id)?, lease));
                } else if needed(id, offer) {
                    self.in_line = Some((id, account.clone().lease_in_turn(offer.len).boxed()));
                    break;
                }
            }
        }
        let (id, lease) = self.in_line.as_mut()?;
        let (id, Poll::Ready(lease)) = (*id, lease.poll_unpin(cx)) else { return None };
        Some((id, self.remove(id)?, lease))
    }
}

impl fmt::Debug for Offers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.queue).finish()
    }
}
