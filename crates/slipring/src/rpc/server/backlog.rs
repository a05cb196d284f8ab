//! Whether any of a server's connections waits for its service to be ready.

use tokio::sync::watch;

/// The number of connections that wait.
#[derive(Debug, Clone, Default)]
pub(super) struct Backlog(watch::Sender<usize>);

/// A connection counts until this is dropped.
#[derive(Debug)]
pub(super) struct Waiter(Backlog);

impl Backlog {
    pub(super) fn join(&self) -> Waiter {
        self.0.send_modify(|count| *count += 1);
        Waiter(self.clone())
    }

    /// Returns once some connection waits.
    pub(super) async fn has_waiter(&self) {
        let _ = self.0.subscribe().wait_for(|count| *count > 0).await;
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.0.send_modify(|count| *count -= 1);
    }
}
