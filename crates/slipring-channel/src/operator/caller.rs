//! Who is at the other end of a control socket.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{fs, io};

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;

/// What a user namespace shows for every user that it does not map, unless the host has chosen another.
const DEFAULT_OVERFLOW_USER: u32 = 65534;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Peer {
    /// There is none for a process outside our PID namespace, which rustix's own call cannot express.
    pub(crate) pid: Option<u32>,
    user: u32,
}

impl Peer {
    pub(crate) fn of(stream: &UnixStream) -> io::Result<Self> {
        let peer = getsockopt(stream, PeerCredentials)?;
        Ok(Self { pid: peer.pid().try_into().ok().filter(|&pid| pid > 0), user: peer.uid() })
    }

    /// Whether it is our own user, the host's root, or root within our user namespace.
    pub(crate) fn is_trusted(self) -> bool {
        let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
        let view = View {
            own_user: rustix::process::geteuid().as_raw(),
            overflow_user: overflow.trim().parse().unwrap_or(DEFAULT_OVERFLOW_USER),
            own_map: UserMap::of("self"),
            peer_map: self.pid.and_then(|pid| UserMap::of(&pid.to_string())),
        };
        view.trusts(self.user)
    }
}

/// The ranges of users in a process's namespace: the first inside, the first outside, and how many.
///
/// The kernel gives the outside ones as our namespace names them, or for our own namespace as its parent does. So
/// another namespace that maps the same users as ours has a different map.
#[derive(Debug, PartialEq, Eq)]
struct UserMap(Vec<[u32; 3]>);

impl UserMap {
    const EVERYONE: [u32; 3] = [0, 0, u32::MAX];

    fn of(process: &str) -> Option<Self> {
        let folder = Path::new("/proc").join(process);
        match fs::read_to_string(folder.join("uid_map")) {
            Ok(text) => Some(Self::parse(&text)),
            // This kernel has no user namespaces.
            Err(error) if error.kind() == io::ErrorKind::NotFound && folder.exists() => {
                Some(Self(vec![Self::EVERYONE]))
            }
            Err(_) => None,
        }
    }

    fn parse(text: &str) -> Self {
        let numbers = Vec::from_iter(text.split_whitespace().map_while(|word| word.parse().ok()));
        Self(numbers.as_chunks().0.into())
    }

    fn is_the_hosts(&self) -> bool {
        self.0 == [Self::EVERYONE]
    }

    fn keeps_root(&self) -> bool {
        self.0.iter().any(|range| matches!(range, [0, 0, _]))
    }
}

/// What we can see of ourselves and of a peer. A map is missing where `/proc` does not show its process.
#[derive(Debug)]
struct View {
    own_user: u32,
    overflow_user: u32,
    own_map: Option<UserMap>,
    peer_map: Option<UserMap>,
}

impl View {
    /// `user` is the peer's, as our namespace names it.
    fn trusts(&self, user: u32) -> bool {
        let could_be_anyone =
            user == self.overflow_user && !self.own_map.as_ref().is_some_and(UserMap::is_the_hosts);
        if could_be_anyone {
            return false;
        }
        if user == self.own_user {
            return true;
        }
        match (user, &self.own_map, &self.peer_map) {
            (0, Some(ours), Some(theirs)) => theirs == ours || theirs.is_the_hosts(),
            (0, Some(ours), None) => ours.keeps_root(),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: Option<&str> = Some("         0          0 4294967295\n");
    const CONTAINER: Option<&str> = Some("0 100000 65536\n");

    fn view(own_user: u32, own_map: Option<&str>, peer_map: Option<&str>) -> View {
        let [own_map, peer_map] = [own_map, peer_map].map(|text| text.map(UserMap::parse));
        View { own_user, overflow_user: DEFAULT_OVERFLOW_USER, own_map, peer_map }
    }

    #[test]
    fn root_of_the_host_or_of_our_own_namespace_is_trusted() {
        let private_users = Some("0 0 1\n33 33 1\n");
        for (ours, theirs) in
            [(HOST, HOST), (HOST, None), (CONTAINER, CONTAINER), (private_users, HOST)]
        {
            assert!(view(33, ours, theirs).trusts(0), "{ours:?} {theirs:?}");
            assert!(view(33, ours, theirs).trusts(33));
            assert!(!view(33, ours, theirs).trusts(34));
        }
    }

    #[test]
    fn root_of_another_namespace_is_not() {
        let (sibling, host_user) = (Some("0 0 65536\n"), Some("0 4294967295 4294967295\n"));
        for (ours, theirs) in [
            (CONTAINER, sibling),
            (CONTAINER, host_user),
            (CONTAINER, None),
            (HOST, Some("0 0 1\n")),
            (None, None),
        ] {
            assert!(!view(33, ours, theirs).trusts(0), "{ours:?} {theirs:?}");
        }
    }

    #[test]
    fn the_overflow_user_is_trusted_only_where_nobody_is_unmapped() {
        assert!(view(65534, HOST, HOST).trusts(65534));
        for ours in [CONTAINER, Some(""), None] {
            assert!(!view(65534, ours, ours).trusts(65534), "{ours:?}");
        }
        for overflow_user in [0, 33] {
            assert!(
                !View { overflow_user, ..view(33, CONTAINER, CONTAINER) }.trusts(overflow_user)
            );
        }
    }
}
