//! The provider contract on shm, tcp and each simulated profile.

use slipring_fabric::conformance::{DEPTHS, End, Pair};
use slipring_fabric::{conformance_tests, protection_domain_tests};
use slipring_soft::sim::{Adapter, Network, Profile};

mod shm {
    use slipring_soft::Shm;
    use slipring_soft::shm::{Admit, Invitation, Rendezvous};

    use super::*;

    fn connect() -> Pair<Shm> {
        let invitation = Invitation(std::array::from_fn(|_| fastrand::u8(..)));
        let rendezvous = Rendezvous::open(invitation).unwrap();
        let guest = invitation.dial(Admit::SameUser).unwrap();
        let [near, far] = [guest, rendezvous.accept(Admit::SameUser).unwrap()].map(|half| {
            let mut provider = Shm::new(256).unwrap();
            let queue = provider.add(half.finish().unwrap(), DEPTHS).unwrap();
            End::new(provider, queue)
        });
        Pair { near, far }
    }

    conformance_tests!(connect);
}

mod tcp {
    use std::net::{TcpListener, TcpStream};

    use slipring_soft::Tcp;

    use super::*;

    fn connect() -> Pair<Tcp> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let [near, far] = [client, listener.accept().unwrap().0].map(|stream| {
            let mut provider = Tcp::new(256).unwrap();
            let queue = provider.add(stream, DEPTHS).unwrap();
            End::new(provider, queue)
        });
        Pair { near, far }
    }

    conformance_tests!(connect);
}

fn network() -> Network {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    Network::new(seed)
}

fn adapters(mut profile: Profile) -> [Adapter; 2] {
    let network = network();
    profile.capabilities.completion_depth = 256;
    [(); 2].map(|()| network.adapter(profile.clone()).with_shared_receives(128))
}

macro_rules! simulated {
    ($($name:ident: $profile:expr;)*) => {$(
        mod $name {
            use super::*;

            fn connect() -> Pair<Adapter> {
                let network = network();
                let (mut near, mut far) = (network.adapter($profile), network.adapter($profile));
                let (a, b) = near.connect_to(&mut far, DEPTHS).unwrap();
                Pair { near: End::new(near, a), far: End::new(far, b) }
            }

            fn open() -> [Adapter; 2] {
                adapters($profile)
            }

            conformance_tests!(connect);
            protection_domain_tests!(open);
        }
    )*};
}

simulated! {
    sim_infiniband: Profile::infiniband();
    sim_roce: Profile::roce();
    sim_iwarp: Profile::iwarp();
    sim_unordered: Profile::roce().unordered();
    sim_mlx5_infiniband: Profile::mlx5_infiniband();
    sim_mlx5_roce: Profile::mlx5_roce();
    sim_irdma: Profile::irdma();
    sim_irdma_iwarp: Profile::irdma_iwarp();
    sim_bnxt_re: Profile::bnxt_re();
}
