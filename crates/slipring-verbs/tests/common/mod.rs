//! Connecting two queue pairs on the device under test.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slipring_verbs::cm::{Connecting, Listener, Progress};
use slipring_verbs::{Port, QueuePair, Settings, UnconnectedQueuePair};

pub(crate) fn port() -> Port {
    Port::open(&Settings::from_env().unwrap(), None).unwrap()
}

/// Repeats `attempt` until it gives something.
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::yield_now();
    }
}

/// Connects by address, except on iWARP, which cannot.
pub(crate) fn connect([a, b]: [UnconnectedQueuePair; 2]) -> [QueuePair; 2] {
    if a.port().device().limits().iwarp {
        return connect_through_cm([a, b]);
    }
    let (address_a, address_b) = (a.address(), b.address());
    [a.connect(&address_b).unwrap(), b.connect(&address_a).unwrap()]
}

/// Listens on the port's own address. On InfiniBand, SLIPRING_TEST_IP must give it.
pub(crate) fn listen() -> Listener {
    let ip = port()
        .gid()
        .entry
        .ip()
        .unwrap_or_else(|| std::env::var("SLIPRING_TEST_IP").unwrap().parse().unwrap());
    Listener::bind(SocketAddr::new(ip, 0)).unwrap()
}

pub(crate) fn advance(progress: &mut Option<Progress>) -> slipring_verbs::Result<bool> {
    if let Some(Progress::Pending(connecting)) =
        progress.take_if(|progress| matches!(progress, Progress::Pending(_)))
    {
        *progress = Some(connecting.advance()?);
    }
    Ok(matches!(progress, Some(Progress::Connected(..))))
}

pub(crate) fn connect_through_cm([a, b]: [UnconnectedQueuePair; 2]) -> [QueuePair; 2] {
    let mut listener = listen();
    let client = Connecting::start(a, listener.local_addr(), b"knock").unwrap();
    let mut client = Some(Progress::Pending(client));
    let request = eventually(|| {
        advance(&mut client).unwrap();
        listener.next_request().unwrap()
    });
    let mut server = Some(Progress::Pending(request.accept(b, b"enter").unwrap()));
    eventually(|| (advance(&mut client).unwrap() & advance(&mut server).unwrap()).then_some(()));
    [(client, b"enter"), (server, b"knock")].map(|(progress, expected)| match progress {
        Some(Progress::Connected(queue, data)) if data.starts_with(expected) => queue,
        other => panic!("{other:?}"),
    })
}
