//! The reorderer that a context's striped channels share.
//!
//! A channel's window of numbers reserves its blocks, so the pool is never exhausted and nothing is refused. A context
//! with more striped channels than one reorderer seats has several, and one with none has none.

use std::time::Duration;

use slipring_reorder::{Config, Flow, Reorderer};

use crate::wire::STRIPE_WINDOW;

const FLOWS: usize = 1024;

/// A channel's place.
#[derive(Debug, Clone, Copy)]
pub struct FlowId(usize, Flow);

/// The reorderers of one context.
#[derive(Debug, Default)]
pub struct Reorderers(Vec<Reorderer>);

impl Reorderers {
    /// Finds a place for a channel.
    pub fn open(&mut self) -> FlowId {
        loop {
            let mut each = self.0.iter_mut().enumerate();
            if let Some(turn) =
                each.find_map(|(index, reorderer)| Some(FlowId(index, reorderer.open(0)?)))
            {
                return turn;
            }
            let reorderer = Reorderer::new(&Config::reserved(FLOWS, STRIPE_WINDOW));
            self.0.push(reorderer.expect("these settings are in range"));
        }
    }

    /// Frees a channel's place.
    pub fn close(&mut self, FlowId(index, flow): FlowId) {
        self.0[index].close(flow);
    }

    /// Notes that a stripe has landed. That may be gathered until the next [`flush`](Self::flush), which comes as
    /// soon as the completion queues are empty, so the gather queues need no clock.
    pub fn receive(&mut self, FlowId(index, flow): FlowId, number: u32) {
        self.0[index].receive(flow, number, Duration::ZERO, drop);
    }

    /// Acts on all that has been gathered.
    pub fn flush(&mut self) {
        self.0.iter_mut().for_each(|reorderer| reorderer.flush(drop));
    }

    /// The first number that has not landed.
    pub fn expected(&self, FlowId(index, flow): FlowId) -> u32 {
        self.0[index].expected(flow)
    }

    /// Drops reorderers that no channel uses.
    pub fn trim(&mut self) {
        while self.0.pop_if(|reorderer| reorderer.flows() == 0).is_some() {}
    }
}
