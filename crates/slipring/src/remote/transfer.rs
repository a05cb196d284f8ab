//! A request under way.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use slipring_channel::Error;
use slipring_channel::remote::{News, Ticket};

use super::{Failed, Outcome, Request};
use crate::reactor::{Endpoint, Topic};

/// A [`Request`] that has been submitted. It goes on whether or not it is polled.
///
/// # Cancel safety
/// If it is dropped, what has not started never will, and what has may still land. Its memory is held in
/// [quarantine](super::Stats::quarantined_bytes) until nothing can touch it, and then dropped. Forgetting it
/// leaks that memory and the connection.
#[derive(Debug)]
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer {
    endpoint: Arc<Endpoint>,
    /// Absent once it has given its result.
    ticket: Option<Result<Ticket, Failed>>,
}

fn stopped(error: std::io::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::GivenUp(other.to_string()))
}

impl Transfer {
    pub(super) fn new(endpoint: &Arc<Endpoint>, request: Request) -> Self {
        endpoint.transfers.fetch_add(1, Relaxed);
        let ticket = endpoint.with_memory(false, |context, channel| {
            context.submit(channel, request).inspect(|_| context.flush_if_starved(channel))
        });
        Self {
            endpoint: endpoint.clone(),
            ticket: Some(ticket.unwrap_or_else(|error| Err(stopped(error).into()))),
        }
    }

    /// Stops counting it among the endpoint's transfers.
    fn end(&mut self) -> Option<Result<Ticket, Failed>> {
        self.ticket.take().inspect(|_| _ = self.endpoint.transfers.fetch_sub(1, Relaxed))
    }
}

impl Future for Transfer {
    type Output = Result<Outcome, Failed>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(Ok(ticket)) = self.ticket else {
            return Poll::Ready(Err(self
                .end()
                .and_then(Result::err)
                .expect("a transfer was polled after its end")));
        };
        let waiting =
            (Topic::News(News::Completed(ticket)), self.endpoint.transfers.load(Relaxed) == 1);
        let result = ready!(self.endpoint.poll_memory(cx, waiting, |context, channel| {
            match context.try_complete(channel, ticket) {
                Err(failed) if matches!(failed.error(), Error::WouldBlock) => {
                    Err(Error::WouldBlock)
                }
                result => Ok(result),
            }
        }));
        // If the runtime has gone, the request is abandoned when this is dropped.
        Poll::Ready(result.map_err(|error| Failed::cut_short(stopped(error))).and_then(|result| {
            self.end();
            result
        }))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(Ok(ticket)) = self.end() {
            let topic = Topic::News(News::Completed(ticket));
            self.endpoint
                .stop_waiting([topic], move |context, channel| context.abandon(channel, ticket));
        }
    }
}
