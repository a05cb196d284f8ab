//! Messages that the peer has offered, and keeps until we have memory for them.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::memory::{ConnectionUsage, Reservation, Waiting};
use super::wire::Offer;

/// There is at most one for each call.
#[derive(Default)]
pub(super) struct Offers {
    queue: VecDeque<(u16, Offer)>,
    /// The call whose offer is in line for memory.
    in_line: Option<(u16, BoxFuture<'static, Box<Reservation>>, Waiting)>,
}

impl Offers {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = u16> {
        self.queue.iter().map(|(id, _)| *id)
    }

    /// Whether some other connection waits for memory.
    pub(super) fn do_others_wait(&self) -> bool {
        Waiting::count() > usize::from(self.in_line.is_some())
    }

    pub(super) fn push(&mut self, id: u16, offer: Offer) {
        self.queue.push_back((id, offer));
    }

    pub(super) fn remove(&mut self, id: u16) -> Option<Offer> {
        self.in_line.take_if(|(waiting, ..)| *waiting == id);
        let index = self.ids().position(|offered| offered == id)?;
        self.queue.remove(index).map(|(_, offer)| offer)
    }

    /// Takes the oldest offer that there is memory for. One that is not `needed` does not wait for any.
    pub(super) fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        usage: &Arc<ConnectionUsage>,
        needed: impl Fn(u16, Offer) -> bool,
    ) -> Option<(u16, Offer, Box<Reservation>)> {
        if self.in_line.is_none() {
            for &(id, offer) in &self.queue {
                if let Some(reservation) = usage.try_reserve(offer.len) {
                    return Some((id, self.remove(id)?, reservation));
                } else if needed(id, offer) {
                    let turn = usage.clone().reserve_in_turn(offer.len).boxed();
                    self.in_line = Some((id, turn, Waiting::join()));
                    break;
                }
            }
        }
        let (id, reservation, _) = self.in_line.as_mut()?;
        let (id, Poll::Ready(reservation)) = (*id, reservation.poll_unpin(cx)) else { return None };
        Some((id, self.remove(id)?, reservation))
    }
}

impl fmt::Debug for Offers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.queue).finish()
    }
}
