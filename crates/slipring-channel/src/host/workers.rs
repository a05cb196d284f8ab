//! Threads for calls that can block: resolving names, and making queue pairs. They exist only while
//! there is such work, and keep it from both the poll loop and the heartbeats.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::{Job, lock};

const MAX_THREADS: usize = 4;
const EXIT_AFTER: Duration = Duration::from_secs(1);
/// The pause before an unfinished job's next call.
const AGAIN_AFTER: Duration = Duration::from_millis(1);

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    waiting: usize,
}

#[derive(Default, Clone)]
pub(super) struct Workers(Arc<(Mutex<State>, Condvar)>);

impl Workers {
    /// If no thread can be started, the job waits for a later call. Its channel times out.
    pub(super) fn run(&self, job: Job) {
        let mut state = lock(&self.0.0);
        state.jobs.push_back(job);
        if state.jobs.len() > state.waiting && state.threads < MAX_THREADS {
            let workers = self.clone();
            match std::thread::Builder::new()
                .name("slipring-worker".into())
                .spawn(move || workers.work())
            {
                Ok(_) => state.threads += 1,
                Err(error) => tracing::warn!(%error, "cannot start a thread"),
            }
        }
        self.0.1.notify_one();
    }

    fn work(&self) {
        while let Some(mut job) = self.next() {
            if !job() {
                std::thread::sleep(AGAIN_AFTER);
                lock(&self.0.0).jobs.push_back(job);
            }
        }
    }

    fn next(&self) -> Option<Job> {
        let mut state = lock(&self.0.0);
        state.waiting += 1;
        let woken = self.0.1.wait_timeout_while(state, EXIT_AFTER, |state| state.jobs.is_empty());
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        let job = state.jobs.pop_front();
        state.waiting -= 1;
        state.threads -= usize::from(job.is_none());
        job
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers").finish_non_exhaustive()
    }
}
