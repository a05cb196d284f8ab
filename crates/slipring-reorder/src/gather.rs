//! Gather queues: far numbers of one flow wait for each other, so that one swap serves them all.

use std::time::Duration;

use crate::{Config, Flow};

#[derive(Debug)]
struct Queue {
    flow: Flow,
    due: Duration,
    len: usize,
    /// Where its numbers start in `Gather::numbers`.
    start: usize,
}

#[derive(Debug)]
pub(crate) struct Gather {
    /// The queues that are held. None is empty or full.
    held: Vec<Queue>,
    /// The `start` of every other queue.
    idle: Vec<usize>,
    numbers: Box<[u32]>,
    count: usize,
    timeout: Duration,
    /// No held queue is due before this.
    not_before: Duration,
}

impl Gather {
    pub(crate) fn new(config: &Config) -> Self {
        let (queues, count) = (config.gather_queues, config.gather_count);
        Self {
            held: Vec::with_capacity(queues),
            idle: (0..queues).map(|queue| queue * count).collect(),
            numbers: vec![0; queues * count].into(),
            count,
            timeout: config.gather_timeout,
            not_before: Duration::MAX,
        }
    }

    #[inline]
    pub(crate) fn enabled(&self) -> bool {
        !self.numbers.is_empty()
    }

    /// Queues a number. If no queue is left for its flow, the fullest is released.
    pub(crate) fn push(
        &mut self,
        flow: Flow,
        number: u32,
        now: Duration,
        mut out: impl FnMut(Flow, u32),
    ) {
        let position = self.position(flow).unwrap_or_else(|| {
            if self.idle.is_empty() {
                self.release(self.fullest(), &mut out);
            }
            let start = self.idle.pop().expect("a queue has just been released");
            let due = now.saturating_add(self.timeout);
            self.not_before = self.not_before.min(due);
            self.held.push(Queue { flow, due, len: 0, start });
            self.held.len() - 1
        });
        let queue = &mut self.held[position];
        self.numbers[queue.start + queue.len] = number;
        queue.len += 1;
        if queue.len == self.count {
            self.release(position, &mut out);
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Whether `release_due` could have anything to do.
    #[inline]
    pub(crate) fn may_be_due(&self, now: Duration) -> bool {
        !self.is_empty() && now >= self.not_before
    }

    pub(crate) fn release_due(&mut self, now: Duration, mut out: impl FnMut(Flow, u32)) {
        while let Some(position) = self.held.iter().position(|queue| queue.due <= now) {
            self.release(position, &mut out);
        }
        self.not_before = self.deadline().unwrap_or(Duration::MAX);
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.held.iter().map(|queue| queue.due).min()
    }

    pub(crate) fn discard(&mut self, flow: Flow) {
        if let Some(position) = self.position(flow) {
            self.release(position, &mut |_, _| {});
        }
    }

    pub(crate) fn numbers_of(&self, flow: Flow) -> &[u32] {
        let queue = self.position(flow).map(|position| &self.held[position]);
        queue.map_or(&[], |queue| &self.numbers[queue.start..][..queue.len])
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.held.capacity() * (size_of::<Queue>() + size_of::<usize>())
            + size_of_val(&*self.numbers)
    }

    #[inline]
    fn position(&self, flow: Flow) -> Option<usize> {
        self.held.iter().position(|queue| queue.flow == flow)
    }

    #[inline]
    fn fullest(&self) -> usize {
        (0..self.held.len()).max_by_key(|&position| self.held[position].len).unwrap_or(0)
    }

    fn release(&mut self, position: usize, out: &mut impl FnMut(Flow, u32)) {
        let Queue { flow, len, start, .. } = self.held.swap_remove(position);
        self.idle.push(start);
        for &number in &self.numbers[start..][..len] {
            out(flow, number);
        }
    }
}
