//! Threads for calls that can block: resolving names, and the slow calls of adapters. They exist only while
//! there is such work, and keep it from both the poll loop and the heartbeats.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use slipring_fabric::lock;

use super::interface::{Job, Urgency};

/// The most threads that there are.
pub(crate) const WORKERS: usize = 4;
/// So that thousands of attempts on a dead rail do not keep new channels from connecting.
const MAX_ON_SPARE_JOBS: usize = 2;
const EXIT_AFTER: Duration = Duration::from_secs(1);
/// The pause before an unfinished job's next call.
const AGAIN_AFTER: Duration = Duration::from_millis(1);

#[derive(Default)]
struct State {
    /// By urgency.
    jobs: [VecDeque<Job>; 3],
    threads: usize,
    waiting: usize,
    on_spare_jobs: usize,
}

impl State {
    /// How many jobs could start now.
    fn ready(&self) -> usize {
        let [first, needed, spare] = self.jobs.each_ref().map(VecDeque::len);
        first + needed + spare.min(MAX_ON_SPARE_JOBS - self.on_spare_jobs)
    }
}

#[derive(Default, Clone)]
pub(super) struct Workers(Arc<(Mutex<State>, Condvar)>);

impl Workers {
    /// If no thread can be started, the caller runs the job.
    pub(super) fn run(&self, urgency: Urgency, job: Job) {
        let mut state = lock(&self.0.0);
        state.jobs[urgency as usize].push_back(job);
        if state.ready() > state.waiting && state.threads < WORKERS {
            let workers = self.clone();
            match std::thread::Builder::new()
                .name("slipring-worker".into())
                .spawn(move || workers.work())
            {
                Ok(_) => state.threads += 1,
                Err(error) => tracing::debug!(%error, "cannot start a thread"),
            }
        }
        self.0.1.notify_one();
        drop(state);
        self.help();
    }

    /// Runs the jobs on this thread, if there is no other for them.
    fn help(&self) {
        loop {
            let mut state = lock(&self.0.0);
            let job = if state.threads == 0 {
                state.jobs.iter_mut().find_map(VecDeque::pop_front)
            } else {
                None
            };
            let Some(mut job) = job else { return };
            drop(state);
            while !job() {
                std::thread::sleep(AGAIN_AFTER);
            }
        }
    }

    fn work(&self) {
        while let Some((urgency, mut job)) = self.next() {
            let unfinished = (!job()).then_some(job).inspect(|_| std::thread::sleep(AGAIN_AFTER));
            let mut state = lock(&self.0.0);
            // One that waits for its peer must not keep others from their turn.
            state.jobs[urgency.max(Urgency::Needed) as usize].extend(unfinished);
            state.on_spare_jobs -= usize::from(urgency == Urgency::Spare);
            // This thread may turn to a needed job, and leave a spare one that could now start.
            if state.ready() > 1 {
                self.0.1.notify_one();
            }
        }
    }

    fn next(&self) -> Option<(Urgency, Job)> {
        let mut state = lock(&self.0.0);
        state.waiting += 1;
        let woken = self.0.1.wait_timeout_while(state, EXIT_AFTER, |state| state.ready() == 0);
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        let has_jobs = |urgency: &Urgency| !state.jobs[*urgency as usize].is_empty();
        let urgency =
            [Urgency::First, Urgency::Needed].into_iter().find(has_jobs).unwrap_or(Urgency::Spare);
        let job = (state.ready() > 0).then(|| state.jobs[urgency as usize].pop_front()).flatten();
        state.waiting -= 1;
        state.threads -= usize::from(job.is_none());
        state.on_spare_jobs += usize::from(job.is_some() && urgency == Urgency::Spare);
        Some(urgency).zip(job)
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn spare_jobs_that_block_leave_threads_for_needed_ones_and_all_run_in_the_end() {
        let (workers, gate, (done, results)) =
            (Workers::default(), Arc::new(Mutex::new(())), mpsc::channel());
        let closed = lock(&gate);
        for urgency in [Urgency::Spare; 20].into_iter().chain([Urgency::Needed]) {
            let (gate, done) = (gate.clone(), done.clone());
            let job = move || {
                drop((urgency == Urgency::Spare).then(|| lock(&gate)));
                done.send(urgency).is_ok()
            };
            workers.run(urgency, Box::new(job));
        }
        let next = || results.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!(next(), Urgency::Needed);
        drop(closed);
        assert!((0..20).all(|_| next() == Urgency::Spare));
    }
}
