//! The provider contract on a real device, connected both ways.

mod common;

use slipring_fabric::Provider;
use slipring_fabric::conformance::{DEPTHS, End, Pair};
use slipring_fabric::setup::MakeQueue;
use slipring_verbs::{QueuePair, UnconnectedQueuePair, Verbs};

fn pair(connect: fn([UnconnectedQueuePair; 2]) -> [QueuePair; 2]) -> Pair<Verbs> {
    let [mut near, mut far] = [(); 2].map(|()| Verbs::new(common::port(), 256).unwrap());
    let [a, b] = connect([&mut near, &mut far].map(|end| end.maker().prepare(DEPTHS).unwrap()));
    let (a, b) = (near.add(a).unwrap(), far.add(b).unwrap());
    Pair { near: End::new(near, a), far: End::new(far, b) }
}

fn devices() -> [Verbs; 2] {
    [(); 2].map(|()| Verbs::within_limits(common::port(), 256, true).unwrap().with_queue_cache(2))
}

mod protection_domains {
    use super::*;

    slipring_fabric::protection_domain_tests!(
        #[ignore = "needs an RDMA device"]
        devices
    );

    #[test]
    #[ignore = "needs an RDMA device"]
    fn cache_makes_room_for_another_domain_and_forgets_a_removed_one() {
        let [near, mut far] = devices();
        let ids = [(); 2].map(|()| far.add_protection_domain().unwrap());
        let mut numbers = Vec::new();
        let queues = [ids[0], ids[0], ids[1]].map(|id| {
            let makers = [near.maker(), &far.maker_in(id).unwrap()];
            let [_, queue] = common::connect(makers.map(|maker| maker.prepare(DEPTHS).unwrap()));
            numbers.push(queue.number());
            far.add(queue).unwrap()
        });
        queues.into_iter().for_each(|queue| far.recycle(queue));
        assert_eq!(far.maker().cached(), 2);
        far.remove_protection_domain(ids[0]);
        assert_eq!(far.maker().cached(), 1);
        let again = far.maker_in(ids[1]).unwrap().prepare(DEPTHS).unwrap();
        assert_eq!((again.address().queue_number, far.maker().cached()), (numbers[2], 0));
    }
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
