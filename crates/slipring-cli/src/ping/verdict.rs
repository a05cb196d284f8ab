//! Whether a channel that works is as good as its two hosts allow.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use slipring_channel::{Options, PathStatus, Transport};
use slipring_verbs::Port;

use super::report::Path;
use crate::sysfs;

/// What one host could do.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct End {
    /// Its kernel has an RDMA device, usable or not, and no other transport is required.
    expects_rdma: bool,
    /// Its limit on rails.
    rails: usize,
    ports_up: usize,
    ports_down: Vec<String>,
}

impl End {
    pub(super) fn here(options: &Options) -> Self {
        let expects_rdma = matches!(options.required_transport(), None | Some(Transport::Verbs))
            && !sysfs::list(sysfs::DEVICES).is_empty();
        let ports = expects_rdma.then(|| Port::survey(options.verbs_settings()).ok()).flatten();
        let (down, up): (Vec<_>, Vec<_>) =
            ports.into_iter().flatten().partition(|port| port.subnets.is_empty());
        Self {
            expects_rdma,
            rails: options.spread().rails,
            ports_up: up.len(),
            ports_down: down.into_iter().map(|port| port.name).collect(),
        }
    }

    /// What a channel's paths show of a peer that says nothing about itself. There are some only if it has an adapter.
    pub(super) fn seen_through(paths: &[PathStatus]) -> Self {
        Self { expects_rdma: !paths.is_empty(), ..Self::default() }
    }

    /// The same for a bare link, which has only its `reason`.
    pub(super) fn seen_through_reason(reason: &str) -> Self {
        let excuses = ["no RDMA device", "cannot load", "is required"];
        Self {
            expects_rdma: !excuses.iter().any(|excuse| reason.contains(excuse)),
            ..Self::default()
        }
    }

    /// How many ports a channel from this host tries at the least.
    pub(super) fn ports_to_try(&self) -> usize {
        self.ports_up.min(self.rails)
    }
}

/// What a [`PathStatus::trouble`] means for a ping.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PathState {
    /// The path is connecting or slow, and will soon either work or fail.
    Undecided,
    /// The peer has no port for it, as when hosts have different numbers of them.
    NoPartner,
    Fault,
}

impl PathState {
    pub(super) fn of(text: &str) -> Self {
        if matches!(text, "it is not connected" | "it does not answer") {
            Self::Undecided
        } else if text.contains("no port is on the subnet") || text.contains("the limit on rails") {
            Self::NoPartner
        } else {
            Self::Fault
        }
    }
}

/// Whether a channel has no use for paths, or has tried `ports` ports and knows how each did.
pub(super) fn has_settled(paths: &[PathStatus], ports: usize) -> bool {
    let tried = BTreeSet::from_iter(paths.iter().map(|path| &path.port));
    let mut troubles = paths.iter().filter_map(|path| path.trouble.as_deref());
    paths.is_empty()
        || tried.len() >= ports && troubles.all(|t| PathState::of(t) != PathState::Undecided)
}

/// All that a ping has seen.
pub(super) struct Evidence<'a> {
    pub(super) transport: Option<Transport>,
    pub(super) reason: &'a str,
    /// As they were at the end.
    pub(super) paths: &'a [Path],
    /// What failed on the way, by port.
    pub(super) failures: BTreeMap<String, String>,
    pub(super) ours: End,
    pub(super) theirs: End,
}

impl Evidence<'_> {
    /// Each way in which the channel is degraded.
    pub(super) fn faults(mut self) -> Vec<String> {
        for Path { port, trouble } in self.paths {
            if let Some(cause) =
                trouble.as_ref().filter(|t| PathState::of(t) != PathState::NoPartner)
            {
                self.failures.entry(port.clone()).or_insert_with(|| cause.clone());
            }
        }
        let named = self.failures.iter().map(|(port, cause)| match port.as_str() {
            "" => cause.clone(),
            port => format!("{port}: {cause}"),
        });
        let mut faults = Vec::from_iter(named);
        match self.transport {
            Some(Transport::Tcp) if self.ours.expects_rdma && self.theirs.expects_rdma => {
                if faults.is_empty() {
                    let verbs = self.reason.split_once("verbs: ");
                    faults.push(verbs.map_or(self.reason, |(_, why)| why).into());
                }
                faults.insert(0, "both hosts have an adapter, but it fell back to TCP".into());
            }
            Some(Transport::Verbs) => faults.extend(self.missed_ports()),
            _ => {}
        }
        faults
    }

    /// Ports that are down while the other host has one to spare. Many adapters have an uncabled
    /// port, so being down is no fault in itself.
    fn missed_ports(&self) -> Vec<String> {
        let working = self.paths.iter().filter(|path| path.trouble.is_none());
        let rails = BTreeSet::from_iter(working.map(|path| &path.port)).len();
        let has_room = rails < self.ours.rails.min(self.theirs.rails);
        [("", &self.ours, &self.theirs), ("at the peer, ", &self.theirs, &self.ours)]
            .into_iter()
            .filter(|(_, end, other)| has_room && end.ports_up <= rails && other.ports_up > rails)
            .flat_map(|(place, end, _)| {
                end.ports_down.iter().map(move |port| format!("{place}{port} is down or unusable"))
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_PARTNER: &str = "at the peer, no port is on the subnet of 10.0.1.1; to route, ...";

    fn host(ports_up: usize, down: &[&str]) -> End {
        let ports_down = down.iter().map(|&port| port.into()).collect();
        End { expects_rdma: true, rails: 2, ports_up, ports_down }
    }

    fn paths(troubles: &[Option<&str>]) -> Vec<Path> {
        let path = |(index, trouble): (usize, &Option<&str>)| Path {
            port: format!("mlx5_{index}:1"),
            trouble: trouble.map(String::from),
        };
        troubles.iter().enumerate().map(path).collect()
    }

    fn on(transport: Transport, paths: &[Path], ours: End, theirs: End) -> Evidence<'_> {
        let reason = "shm: another host; verbs: at the peer, cannot load libibverbs.so.1";
        Evidence { transport: Some(transport), reason, paths, failures: [].into(), ours, theirs }
    }

    #[test]
    fn tcp_is_a_fault_only_between_hosts_with_adapters() {
        assert!(on(Transport::Tcp, &[], host(1, &[]), End::default()).faults().is_empty());
        assert!(on(Transport::Tcp, &[], End::default(), host(1, &[])).faults().is_empty());
        let faults = on(Transport::Tcp, &[], host(1, &[]), host(0, &[])).faults();
        assert!(faults[0].contains("fell back to TCP"));
        assert_eq!(faults[1..], ["at the peer, cannot load libibverbs.so.1"]);
    }

    #[test]
    fn dead_or_undecided_rail_is_named_while_another_works() {
        for cause in ["the local device failed", "it is not connected"] {
            let paths = paths(&[None, Some(cause)]);
            let faults = on(Transport::Verbs, &paths, host(2, &[]), host(2, &[])).faults();
            assert_eq!(faults, [format!("mlx5_1:1: {cause}")]);
        }
    }

    #[test]
    fn rail_that_failed_and_was_rebuilt_still_counts() {
        let paths = paths(&[None]);
        let mut evidence = on(Transport::Verbs, &paths, host(1, &[]), host(1, &[]));
        evidence.failures.insert("mlx5_0:1".into(), "check the MTU".into());
        assert_eq!(evidence.faults(), ["mlx5_0:1: check the MTU"]);
    }

    #[test]
    fn port_that_is_down_counts_only_if_it_would_have_a_partner() {
        let (one, two) = (paths(&[None]), paths(&[None, Some(NO_PARTNER)]));
        let half = || host(1, &["mlx5_1:1"]);
        assert!(on(Transport::Verbs, &two, host(2, &[]), host(1, &[])).faults().is_empty());
        assert!(on(Transport::Verbs, &one, half(), half()).faults().is_empty());
        assert_eq!(
            on(Transport::Verbs, &two, host(2, &[]), half()).faults(),
            ["at the peer, mlx5_1:1 is down or unusable"]
        );
        assert_eq!(
            on(Transport::Verbs, &one, half(), host(2, &[])).faults(),
            ["mlx5_1:1 is down or unusable"]
        );
    }
}
