//! The client's choice of which paths to fill.
//!
//! The first path is tried alone, so that connecting takes no longer with many rails. From then on the client keeps
//! as many ports in use as its settings allow, and tries again those that fail, ever more slowly.

use std::time::Instant;

use slipring_proto::wire::frame::MAX_PATHS;

use super::path::Path;
use super::scope::Scope;
use crate::lane::RailEnd;

/// What to try.
#[derive(Debug, Default)]
pub(super) struct Choice {
    /// The paths whose attempts are due, each with our end if that is known.
    pub(super) attempts: Vec<(usize, Option<RailEnd>)>,
    /// When to choose again.
    pub(super) next: Option<Instant>,
}

pub(super) fn on_port(paths: &[Path], port: usize) -> impl Iterator<Item = &Path> {
    paths.iter().filter(move |path| path.port() == Some(port))
}

fn is_in_use(paths: &[Path], port: usize) -> bool {
    on_port(paths, port).any(|path| path.rests_until().is_none())
}

/// When a port may next be tried, unless it has no path that rests.
fn next_try(paths: &[Path], port: usize, scope: &Scope<'_>) -> Option<Instant> {
    let own = on_port(paths, port).filter_map(Path::rests_until).min();
    let is_optional = scope.has_fast_lane() && on_port(paths, port).all(|path| !path.is_expected());
    let peer = scope.resources.peers.get(scope.identity.peer).filter(|_| is_optional);
    own.max(peer.and_then(|peer| peer.next_try_of(port)))
}

/// Chooses up to so many `rails`, and adds the paths that the chosen ports lack.
pub(super) fn choose(paths: &mut Vec<Path>, rails: usize, scope: &mut Scope<'_>) -> Choice {
    let (now, spread, mut choice) =
        (scope.now(), scope.resources.rdma.ports.spread, Choice::default());
    let Some(first) = paths.first() else { return choice };
    if first.deadline().is_some() && first.id().generation <= 1 {
        return choice;
    } else if first.end().is_none() {
        match first.rests_until() {
            Some(time) if time <= now => choice.attempts.push((0, None)),
            later => choice.next = later,
        }
        return choice;
    }

    let mut ends = scope.resources.rdma.ports.ranked(scope.local_ip());
    ends.retain(|end| paths.len() < MAX_PATHS || on_port(paths, end.port).next().is_some());
    ends.sort_by_key(|end| {
        (!is_in_use(paths, end.port), on_port(paths, end.port).map(Path::failures).min())
    });
    let (mut free_rails, mut chosen_ports) = (rails, Vec::new());
    for &end in &ends {
        if !is_in_use(paths, end.port)
            && (free_rails == 0 || next_try(paths, end.port, scope) > Some(now))
        {
            continue;
        }
        if let Some(peer) = scope.resources.peers.get_mut(scope.identity.peer) {
            peer.note_trying(end.port, now);
        }
        free_rails = free_rails.saturating_sub(1);
        chosen_ports.push(end.port);
        while on_port(paths, end.port).count() < spread.queue_pairs && paths.len() < MAX_PATHS {
            paths.push(Path::new(paths.len(), Some(end), spread.named, now));
        }
        let rested = on_port(paths, end.port)
            .filter(|path| path.rests_until().is_some_and(|time| time <= now));
        choice.attempts.extend(rested.map(|path| (path.id().path, Some(end))));
    }

    let wanted_ports = ends
        .iter()
        .map(|end| end.port)
        .filter(|port| free_rails > 0 || chosen_ports.contains(port));
    let later_rests =
        |port| on_port(paths, port).filter_map(Path::rests_until).filter(|&time| time > now).min();
    let next_times = wanted_ports.filter_map(|port| match chosen_ports.contains(&port) {
        true => later_rests(port),
        false => next_try(paths, port, scope).filter(|&time| time > now),
    });
    choice.next = next_times.min();
    choice
}
