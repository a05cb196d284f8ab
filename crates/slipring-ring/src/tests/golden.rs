//! The bytes of version 1, written out from `docs/wire-format.md`. No release may change them.

use hex_literal::hex;
use proptest::prelude::*;

use super::*;
use crate::layout::{END, Layout, PAD};
use crate::protocol::seal;

const SENDER: [u8; 36] =
    hex!("52494e47 39000000 08000000 40000000 64000000 04000000 02000000 03000000 f8ffffff");
const RECEIVER: [u8; 36] =
    hex!("52494e47 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000");
const KEYS: [u8; 24] = hex!("01000000 02000000 0010000000000000 0020000000000000");

fn config() -> Config {
    let shape = Config::default().slots(8).slot_bytes(64).max_message_bytes(100);
    let batches = shape.publish_every(4).transmit_every(2).release_every(3);
    batches.elastic(true).tail_by_completion(true).head_by_pull(true)
}

/// Sets up a real end against a peer that says `offer`. Returns it, and the peer's three rounds.
fn meet<T: Send>(offer: &[u8], real: impl FnOnce(Link) -> T + Send) -> (T, [Option<Vec<u8>>; 3]) {
    let profiles = [Profile::roce(), Profile::roce()];
    let (near, mut far) = Link::simulated(&Network::new(1), profiles, &Options::default()).unwrap();
    std::thread::scope(|scope| {
        let real = scope.spawn(|| real(near));
        let heard = [offer, &KEYS, &[]].map(|round| far.exchange(round).ok());
        (real.join().unwrap(), heard)
    })
}

#[test]
fn set_up() {
    let (sender, [offer, keys, ready]) = meet(&RECEIVER, |link| Sender::new(link, &config()));
    assert_eq!((offer.unwrap(), ready.unwrap()), (SENDER.into(), vec![]));
    let keys = keys.unwrap();
    assert_eq!([&keys[4..8], &keys[16..]].concat(), [0; 12], "nobody reaches a sender's slots");
    assert_eq!(sender.unwrap().driver.core.tail(), 0xffff_fff8);

    let (receiver, [offer, ..]) = meet(&SENDER, |link| Receiver::new(link, &Config::default()));
    assert_eq!(offer.unwrap(), RECEIVER);
    assert_eq!(receiver.unwrap().driver.core.head(), 0xffff_fff8);
}

#[test]
fn words_headers_and_their_places() {
    let words = [0x9e37_79b9_0000_0000, 0x3c6e_f372_0000_0001, 0x7f4a_7c15_ffff_ffff];
    assert_eq!([0, 1, u64::MAX].map(seal), words);
    assert_eq!([PAD, END], [0xffff_ffff, 0xffff_fffe]);
    let places = |direct| {
        let layout = Layout::new(&config().slots(9).plan(direct).unwrap(), direct);
        (layout.header_at(2), layout.payload_at(2))
    };
    assert_eq!([false, true].map(places), [(128, 136), (648, 128)]);
}

proptest! {
    #[test]
    fn fuzz_plan_is_refused_or_stays_within_the_limit(
        changes in prop::collection::vec((4..SENDER.len(), prop_oneof![0..10_u8, any::<u8>()]), 1..4),
    ) {
        let mut offer = SENDER;
        changes.into_iter().for_each(|(index, value)| offer[index] = value);
        let limited = Config::default().memory_limit(1 << 20);
        if let (Ok(receiver), _) = meet(&offer, |link| Receiver::new(link, &limited)) {
            prop_assert!(receiver.endpoint.layout.total_bytes <= 1 << 20);
        }
    }
}
