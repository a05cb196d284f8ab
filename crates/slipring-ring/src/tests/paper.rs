//! The paper's mechanisms, one at a time.

use super::*;

fn example() -> Config {
    Config::default().slots(8).publish_every(4).transmit_every(2).release_every(2)
}

fn send(rig: &mut Rig, count: u8) {
    (0..count).for_each(|byte| rig.sender.try_send(&[byte]).unwrap());
}

#[test]
fn worked_example_transmits_at_beta_publishes_at_alpha_and_pushes_at_gamma() {
    let mut rig = Rig::new(example());
    send(&mut rig, 1);
    assert_eq!(rig.requests(), [0, 0]);
    send(&mut rig, 1);
    assert_eq!((rig.requests(), rig.read()), ([1, 0], None));
    send(&mut rig, 2);
    assert_eq!(rig.requests(), [3, 0]);
    assert_eq!((rig.read(), rig.requests()), (Some(vec![0]), [3, 0]));
    assert_eq!((rig.read(), rig.requests()), (Some(vec![0]), [3, 1]));
}

#[test]
fn batch_grows_while_the_last_tail_is_on_the_wire() {
    for (elastic, readable) in [(true, 4), (false, 8)] {
        let mut rig = Rig::new(example().slots(16).elastic(elastic));
        send(&mut rig, 8);
        assert_eq!(std::iter::from_fn(|| rig.read()).count(), readable);
        send(&mut rig, 4);
        assert_eq!(std::iter::from_fn(|| rig.read()).count(), 12 - readable);
    }
}

#[test]
fn flush_publishes_a_short_batch_and_a_deferred_tail() {
    for count in [1, 8] {
        let mut rig = Rig::new(example());
        send(&mut rig, count);
        rig.sender.try_flush().unwrap();
        assert_eq!(std::iter::from_fn(|| rig.read()).count(), usize::from(count));
    }
}

#[test]
fn papers_thresholds_cost_an_eighth_of_a_work_request_a_message() {
    let config = Config::for_messages(64).slots(128).publish_every(32).transmit_every(16);
    let mut rig = Rig::new(config.release_every(32));
    for _ in 0..3200 {
        rig.sender.try_send(&[0; 64]).unwrap();
        rig.read();
    }
    while rig.read().is_some() {}
    assert_eq!(rig.requests(), [300, 100]);
}

#[test]
fn tail_rides_on_the_last_write_where_there_is_immediate_data() {
    for (profile, requests) in [(Profile::roce(), 1), (Profile::iwarp(), 2)] {
        let mut rig =
            Rig::with(1, profile, &Options::default(), &example().tail_by_completion(true));
        send(&mut rig, 1);
        rig.sender.try_flush().unwrap();
        assert_eq!((rig.read(), rig.requests()), (Some(vec![0]), [requests, 0]));
    }
}

#[test]
fn pulled_head_costs_the_receiver_no_request() {
    let mut rig = Rig::new(example().head_by_pull(true));
    send(&mut rig, 8);
    assert!(matches!(rig.sender.try_send(&[]), Err(Error::WouldBlock)));
    assert_eq!(std::iter::from_fn(|| rig.read()).count(), 8);
    let sent = (0..3).any(|_| {
        rig.network.settle();
        rig.sender.try_send(&[]).is_ok()
    });
    assert!(sent && rig.requests()[1] == 0);
}

#[test]
fn head_that_arrives_before_our_completion_frees_nothing() {
    let mut rig = Rig::new(example().slots(4).release_every(1));
    send(&mut rig, 4);
    // The pointers are a peer's credit; the slots are still the adapter's until it completes.
    rig.sender.endpoint.forge_peer_word(crate::protocol::seal(rig.sender.driver.core.tail()));
    assert!(matches!(rig.sender.try_send(&[]), Err(Error::WouldBlock)));
    rig.network.settle();
    rig.sender.try_send(&[]).unwrap();
}
