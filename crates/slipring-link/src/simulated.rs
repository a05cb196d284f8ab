//! Giving a handshake a simulated adapter, clock and randomness.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use slipring_soft::sim::{Network, Profile};

use crate::handshake::{Handshake, Role, Side};
use crate::{Arrival, Error, Link, Options, QueueMaker, Result, Transport};

impl Side {
    /// A client and a server, on a socket pair and new adapters of `network`.
    pub(crate) fn simulated(
        network: &Network,
        profiles: [Profile; 2],
        options: [&Options; 2],
    ) -> Result<[Self; 2]> {
        let (a, b) = UnixStream::pair().map_err(|e| Error::os("create a socket pair", e))?;
        let [client, server] = profiles.map(|profile| network.adapter(profile));
        let ends = [(Role::Client, a, client, options[0]), (Role::Server, b, server, options[1])];
        Ok(ends.map(|(role, socket, adapter, options)| {
            let mut random = fastrand::Rng::with_seed(network.random());
            let (options, incarnation) =
                (options.clone().transport(Transport::Sim), random.u128(..));
            Self {
                random: Box::new(move |bytes| {
                    random.fill(bytes);
                    Ok(())
                }),
                adapter: Some(QueueMaker::simulated(adapter)),
                ..Self::new(role, &options, socket.into(), incarnation.to_le_bytes())
            }
        }))
    }
}

/// Runs both ends of a handshake on the virtual clock of `network`.
pub(crate) fn simulate(network: &Network, sides: [Side; 2]) -> [Result<Link>; 2] {
    let epoch = Instant::now();
    let mut handshakes = sides.map(|side| Some(Handshake::new(side, epoch + network.now())));
    let mut results = [None, None];
    loop {
        for (handshake, result) in handshakes.iter_mut().zip(&mut results) {
            if let Some(done) = handshake.as_mut().and_then(|h| h.poll(epoch + network.now())) {
                (*handshake, *result) = (None, Some(done.and_then(Arrival::into_link)));
            }
        }
        if let [Some(client), Some(server)] = results {
            return [client, server];
        }
        network.settle();
        network.advance(Duration::from_micros(50));
    }
}

impl Link {
    /// Joins two new adapters of a simulated network by the real handshake. The first link is the
    /// client's.
    pub fn simulated(
        network: &Network,
        profiles: [Profile; 2],
        options: &Options,
    ) -> Result<(Self, Self)> {
        options.clone().transport(Transport::Sim).check()?;
        let [client, server] = simulate(network, Side::simulated(network, profiles, [options; 2])?);
        Ok((client?, server?))
    }
}
