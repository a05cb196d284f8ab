//! A tenant's end: an adapter that the broker drives.

mod maker;
mod provider;
mod trust;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use maker::QueueMaker;
pub use provider::Brokered;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::de::DeserializeOwned;
use slipring_fabric::route::PortSummary;
use slipring_fabric::{Error, Result};

use crate::calls::{
    self, Hello, MAX_COMPLETIONS, OpenRequest, Port, Purpose, VERSION, WireCapabilities,
};
use crate::exchange::{Exchange, Log};
use crate::socket::{SOCKET_TIMEOUT, Socket};

fn greet<T: DeserializeOwned>(
    path: &Path,
    purpose: Purpose,
    files: &[BorrowedFd<'_>],
) -> Result<(Socket, T, Vec<OwnedFd>)> {
    let unreachable = |error| {
        let path = path.display();
        Error::Unavailable(format!(
            "cannot reach a broker at {path}: {error}; start `slipring broker`"
        ))
    };
    let socket = Socket::connect(path).map_err(unreachable)?;
    trust::check_listener(&socket, path)?;
    set_socket_timeout(&socket, Timeout::Recv, Some(SOCKET_TIMEOUT)).map_err(unreachable)?;
    // A broker that has already refused us has left its reason.
    match socket.send(&Hello { version: VERSION, purpose }, files) {
        Ok(()) | Err(Error::Unavailable(_)) => {}
        Err(error) => return Err(error),
    }
    let (answer, files) = socket.answer()?;
    set_socket_timeout(&socket, Timeout::Recv, None).map_err(unreachable)?;
    Ok((socket, answer, files))
}

/// The ports of the broker at `path`: those that `wanted` names, or with no names all.
pub fn survey(path: &Path, wanted: &[String]) -> Result<Vec<PortSummary>> {
    let (_, ports, _) = greet::<Vec<Port>>(path, Purpose::Survey, &[])?;
    let mut ports = Vec::from_iter(ports.into_iter().map(PortSummary::from));
    ports.retain(|port| {
        wanted.is_empty() || wanted.iter().any(|name| calls::matches_port(name, port))
    });
    if ports.is_empty() {
        return Err(Error::Unavailable(format!(
            "the broker offers no port of {}",
            wanted.join(", ")
        )));
    }
    Ok(ports)
}

/// Has the broker at `path` open a port or a device, or else the one that suits `local_ip`.
pub fn open(
    path: &Path,
    (port, local_ip): (Option<String>, IpAddr),
    completions: usize,
    shared_receives: bool,
) -> Result<Brokered> {
    let completions = completions.min(MAX_COMPLETIONS);
    let (requests, file) = Log::create(completions)?;
    let purpose = Purpose::Open(OpenRequest { port, local_ip, completions, shared_receives });
    let (calls, capabilities, files) = greet::<WireCapabilities>(path, purpose, &[file.as_fd()])?;
    let Ok([events, doorbell, setup_socket]) = <[OwnedFd; 3]>::try_from(files) else {
        let why = "the broker's descriptors did not arrive; check the limit on open files";
        return Err(Error::Unavailable(why.into()));
    };
    let exchange = Exchange::new(requests, Log::attach(events, completions)?, Socket(doorbell));
    let maker = QueueMaker::new(Socket(setup_socket));
    Ok(Brokered::new(capabilities.into(), exchange, calls, maker))
}
