//! What a context keeps for its queue pairs.

use std::collections::BTreeSet;

use slipring_link::Spread;
use slipring_proto::stripe::Reorderers;

use crate::event::{Channel, Throttles};
use crate::lane::{Ports, Rails};

#[derive(Debug)]
pub(crate) struct Rdma {
    pub(crate) ports: Ports,
    /// A path has failed since the ports were last surveyed.
    pub(crate) ports_in_doubt: bool,
    /// The channels that wait for the survey that is under way.
    pub(crate) survey_waiters: Option<BTreeSet<Channel>>,
    pub(crate) rails: Rails,
    /// The channels that wait for the adapter that is being opened.
    pub(crate) adapter_waiters: Option<BTreeSet<Channel>>,
    /// How many channels have a queue pair.
    pub(crate) channels: usize,
    pub(crate) throttles: Throttles,
    pub(crate) reorderers: Reorderers,
}

impl Rdma {
    pub(super) fn new(spread: Spread, max_outstanding: usize) -> Self {
        let mut throttles = Throttles::default();
        throttles.set_limit(max_outstanding);
        Self {
            ports: Ports::new(spread),
            ports_in_doubt: false,
            survey_waiters: None,
            rails: Rails::default(),
            adapter_waiters: None,
            channels: 0,
            throttles,
            reorderers: Reorderers::default(),
        }
    }
}
