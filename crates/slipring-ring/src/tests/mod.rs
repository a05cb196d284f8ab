//! The real sender and receiver in one thread, on the strict simulator.

mod against_a_queue;
mod corruption;
mod golden;
mod paper;

use slipring_soft::sim::{Network, Profile};

use crate::{Config, Error, Link, Options, Receiver, Sender};

struct Rig {
    network: Network,
    sender: Sender,
    receiver: Receiver,
}

/// Makes the two ends on two links. Setting up is the only part that waits.
fn ends((near, far): (Link, Link), config: &Config) -> (Sender, Receiver) {
    std::thread::scope(|scope| {
        let receiver = scope.spawn(|| Receiver::new(far, &Config::default()));
        (Sender::new(near, config).unwrap(), receiver.join().unwrap().unwrap())
    })
}

impl Rig {
    /// Nothing moves on its network unless the test steps it.
    fn with(seed: u64, profile: Profile, options: &Options, config: &Config) -> Self {
        let network = Network::new(seed);
        network.set_manual(true);
        let links = Link::simulated(&network, [profile.clone(), profile], options).unwrap();
        let (sender, receiver) = ends(links, config);
        Self { network, sender, receiver }
    }

    fn new(config: Config) -> Self {
        Self::with(1, Profile::roce(), &Options::default(), &config)
    }

    /// Lets the network settle, and reads one message if there is one.
    fn read(&mut self) -> Option<Vec<u8>> {
        self.network.settle();
        match self.receiver.try_recv() {
            Err(Error::WouldBlock) => None,
            result => Some(result.unwrap().unwrap().to_vec()),
        }
    }

    /// Work requests that the sender and the receiver have posted, apart from the handshake's.
    fn requests(&self) -> [u64; 2] {
        [self.sender.link(), self.receiver.link()].map(|link| link.domain().counters().requests - 1)
    }
}
