//! The provider contract on a real device, connected both ways.

mod common;

use slipring_fabric::conformance::{DEPTHS, End, Pair};
use slipring_verbs::{QueuePair, UnconnectedQueuePair, Verbs};

fn pair(connect: fn([UnconnectedQueuePair; 2]) -> [QueuePair; 2]) -> Pair<Verbs> {
    let [mut near, mut far] = [(); 2].map(|()| Verbs::new(common::port(), 256).unwrap());
    let [a, b] = connect([&mut near, &mut far].map(|end| end.maker().prepare(DEPTHS).unwrap()));
    let (a, b) = (near.add(a), far.add(b));
    Pair { near: End::new(near, a), far: End::new(far, b) }
}

mod by_address {
    fn connect() -> super::Pair<super::Verbs> {
        super::pair(super::common::connect)
    }
    slipring_fabric::conformance_tests!(
        #[ignore = "needs an RDMA device"]
        connect
    );
}

mod by_rdma_cm {
    fn connect() -> super::Pair<super::Verbs> {
        super::pair(super::common::connect_through_cm)
    }
    slipring_fabric::conformance_tests!(
        #[ignore = "needs an RDMA device"]
        connect
    );
}
