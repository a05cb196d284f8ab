//! A peer that writes nonsense closes the ring with an error, and nothing worse.

use proptest::prelude::*;

use super::*;
use crate::Listener;
use crate::layout::PAD;
use crate::protocol::{Op, Wire, seal};

fn small() -> Config {
    Config::default().slots(8)
}

fn shared_memory() -> (Sender, Receiver) {
    let options = Options::default();
    let mut listener = Listener::bind_with("127.0.0.1:0", &options).unwrap();
    let address = listener.local_addr();
    let near = std::thread::spawn(move || Link::connect_with(address, &options).unwrap());
    let far = listener.accept().unwrap();
    ends((near.join().unwrap(), far), &small())
}

#[track_caller]
fn assert_corrupt(receiver: &mut Receiver) {
    for _first_and_again in 0..2 {
        let result = receiver.try_recv().map(|message| message.map(|message| message.len()));
        assert!(matches!(result, Err(Error::Corrupt(_))), "{result:?}");
    }
}

#[test]
fn tail_beyond_the_ring_behind_the_head_or_garbage_is_corrupt() {
    let forgeries: [fn(u64) -> u64; 3] =
        [|tail| seal(tail + 9), |tail| seal(tail - 1), |_| 0x1234_5678_9abc_def0];
    for forge in forgeries {
        let mut rig = Rig::new(small());
        rig.receiver.endpoint.forge_peer_word(forge(rig.sender.driver.core.tail()));
        assert_corrupt(&mut rig.receiver);

        let (mut sender, mut receiver) = shared_memory();
        sender.endpoint.expose(forge(sender.driver.core.tail()));
        assert_corrupt(&mut receiver);
        assert!(matches!(sender.close(), Err(Error::PeerGone)), "the peer is told");
    }
}

#[test]
fn head_past_the_published_tail_is_corrupt() {
    let mut rig = Rig::new(small());
    (0..8).for_each(|_| rig.sender.try_send(b"x").unwrap());
    rig.sender.endpoint.forge_peer_word(seal(rig.sender.driver.core.tail() + 1));
    for _first_and_again in 0..2 {
        assert!(matches!(rig.sender.try_send(b"x"), Err(Error::Corrupt(_))));
    }
}

#[test]
fn length_that_exceeds_the_limit_or_what_is_published_is_corrupt() {
    for header in [65, 257, 1 << 31, u32::MAX - 2, PAD] {
        let (mut sender, mut receiver) = shared_memory();
        sender.try_send(b"x").unwrap();
        sender.endpoint.mark(0, header);
        sender.try_flush().unwrap();
        assert_corrupt(&mut receiver);
    }
}

#[test]
fn notice_that_acknowledges_what_was_never_sent_is_corrupt() {
    let mut rig = Rig::new(small());
    rig.sender.endpoint.queue(Op::Notice { value: 5 << 24, settles: None });
    rig.sender.endpoint.submit().unwrap();
    rig.network.settle();
    assert_corrupt(&mut rig.receiver);
}

proptest! {
    #[test]
    fn fuzz_scribbled_slots_and_pointers_never_panic(
        headers in prop::array::uniform8(prop_oneof![0..300_u32, any::<u32>(), u32::MAX - 1..=u32::MAX]),
        steps in prop::collection::vec(0..10_u64, 1..6),
    ) {
        let mut rig = Rig::new(small());
        (0..8).for_each(|index| rig.receiver.endpoint.mark(index, headers[index as usize]));
        for step in steps {
            rig.receiver.endpoint.forge_peer_word(seal(rig.receiver.driver.core.head() + step));
            while let Ok(Some(message)) = rig.receiver.try_recv() {
                prop_assert!(message.to_vec().len() <= 248);
            }
        }
    }
}
