//! Both ends of the handshake in one thread, on a virtual clock.

use proptest::prelude::*;
use slipring_soft::sim::{Fault, Network, Profile};

use super::*;
use crate::simulated::simulate;
use crate::{Call, Key, Options, Service};

fn sides(network: &Network, client: Options, server: Options) -> [Side; 2] {
    Side::simulated(network, [Profile::roce(), Profile::roce()], [&client, &server]).unwrap()
}

fn open_pipe(client: Options, server: Options) -> [Result<Link>; 2] {
    let network = Network::new(1);
    simulate(&network, sides(&network, client, server))
}

fn errors(results: [Result<Link>; 2]) -> [String; 2] {
    results.map(|result| result.unwrap_err().to_string())
}

fn keyed(secret: &[u8; 16]) -> Options {
    Options::default().key(Key::new(secret).unwrap())
}

fn speaking(versions: std::ops::RangeInclusive<u16>) -> Options {
    let mut options = Options::default();
    options.versions = versions;
    options
}

#[test]
fn every_profile_connects_without_breaking_a_rule() {
    for profile in [Profile::roce(), Profile::infiniband(), Profile::iwarp()] {
        let network = Network::new(1);
        let profiles = [profile.clone(), profile];
        let (client, server) = Link::simulated(&network, profiles, &Options::default()).unwrap();
        assert_eq!((client.transport(), server.transport()), (Transport::Sim, Transport::Sim));
        assert_ne!(client.peer_incarnation(), server.peer_incarnation());
        assert_eq!(network.violations(), [""; 0]);
    }
}

#[test]
fn newest_common_version_is_used() {
    let versions = open_pipe(speaking(1..=3), speaking(2..=9)).map(|link| link.unwrap().version());
    assert_eq!(versions, [3, 3]);
}

#[test]
fn no_common_version_is_a_clear_refusal_at_both_ends() {
    let [client, server] = errors(open_pipe(speaking(1..=1), speaking(2..=3)));
    assert_eq!(client, "we speak wire versions 1..=1 and the peer 2..=3; upgrade the older end");
    assert_eq!(server, "we speak wire versions 2..=3 and the peer 1..=1; upgrade the older end");
}

#[test]
fn only_matching_keys_are_admitted() {
    let (right, wrong, none) = (keyed(&[1; 16]), keyed(&[2; 16]), Options::default());
    assert!(open_pipe(right.clone(), right.clone()).iter().all(Result::is_ok));
    for (client, server) in [(&wrong, &right), (&none, &right), (&right, &none)] {
        let results = open_pipe(client.clone(), server.clone());
        assert!(results.iter().all(|r| matches!(r, Err(Error::NotAdmitted(_)))), "{results:?}");
    }
}

/// Reads all that has been sent to `stream`.
fn drain(stream: &Stream) -> Vec<u8> {
    let mut bytes = vec![0; 4096];
    let len = stream.try_read(&mut bytes, rustix::net::RecvFlags::empty()).unwrap();
    bytes[..len].to_vec()
}

fn hello(has_key: bool) -> Vec<u8> {
    [&b"SLIPRING\x01\x40\x00\x02\x00\x02\x00"[..], &[has_key.into()], &[0; 59]].concat()
}

#[test]
fn server_reveals_nothing_but_its_greeting_before_admission() {
    let now = Instant::now();
    let [stranger, server] = sides(&Network::new(1), Options::default(), keyed(&[1; 16]));
    let mut server = Handshake::new(server, now);
    rustix::io::write(&stranger.stream, &hello(true)).unwrap();
    assert!(server.poll(now).is_none());
    assert_eq!(drain(&stranger.stream).len(), hello(true).len());
    stranger.stream.send(Ok(&[0; 32])).unwrap();
    assert!(matches!(server.poll(now), Some(Err(Error::NotAdmitted(_)))));
    assert_eq!(drain(&stranger.stream), b"\x02\x0f\x00the keys differ");
}

#[test]
fn server_that_echoes_the_clients_proof_is_not_trusted() {
    let now = Instant::now();
    let [client, mirror] = sides(&Network::new(1), keyed(&[1; 16]), Options::default());
    let mut client = Handshake::new(client, now);
    // The greeting gets another nonce, or it would be taken for an echo server's.
    for change in [1, 0] {
        assert!(client.poll(now).is_none());
        let mut said = drain(&mirror.stream);
        *said.last_mut().unwrap() ^= change;
        rustix::io::write(&mirror.stream, &said).unwrap();
    }
    assert!(matches!(client.poll(now), Some(Err(Error::NotAdmitted(_)))));
}

#[test]
fn slow_client_gets_one_deadline_for_the_whole_handshake() {
    let start = Instant::now();
    let [slow, server] = sides(&Network::new(1), Options::default(), Options::default());
    let mut server = Handshake::new(server, start);
    for (second, byte) in (1..10).zip(hello(false)) {
        rustix::io::write(&slow.stream, &[byte]).unwrap();
        assert!(server.poll(start + Duration::from_secs(second)).is_none());
    }
    assert_eq!(server.due(), start + Duration::from_secs(10));
    assert!(matches!(server.poll(server.due()), Some(Err(Error::TimedOut(_)))));
}

#[test]
fn client_that_has_left_behind_its_request_is_not_admitted() {
    for has_left in [false, true] {
        let now = Instant::now();
        let [mut client, mut server] =
            sides(&Network::new(1), Options::default(), Options::default());
        (client.simulated_rdma, server.simulated_rdma) = (Some(true), Some(true));
        (client.service, server.service) = (Service::Channels, Service::Channels);
        client.call = Some(Call::default());
        let mut client = Handshake::new(client, now);
        assert!(client.poll(now).is_none());
        if has_left {
            rustix::net::shutdown(&client.stream, rustix::net::Shutdown::Write).unwrap();
        }
        let result = Handshake::new(server, now).poll(now).expect("it takes one round trip");
        assert_eq!((result.is_ok(), matches!(result, Err(Error::HungUp))), (!has_left, has_left));
    }
}

#[test]
fn adapter_that_connects_but_carries_nothing_is_not_chosen() {
    let network = Network::new(1);
    let sides = sides(&network, Options::default(), Options::default());
    network.inject(1, Fault::LinkDown);
    for error in errors(simulate(&network, sides)) {
        assert!(error.contains("a test WRITE on simulated adapter"), "{error}");
        assert!(error.contains("check the link, route, GID and MTU"), "{error}");
    }
}

#[test]
fn peers_reason_cannot_carry_control_characters() {
    let [mut a, mut b] = open_pipe(Options::default(), Options::default()).map(Result::unwrap);
    b.decline("no\x1b[2J\nmore");
    drop(b);
    assert_eq!(a.exchange(b"").unwrap_err().to_string(), "the peer declined: no [2J more");
}

proptest! {
    #[test]
    fn fuzz_frames_end_in_an_error(
        as_server in any::<bool>(),
        frames in prop::collection::vec(
            (0..4_u8, prop::sample::select(vec![0, 1, 32, 33, 1025]), any::<u8>()),
            0..8,
        ),
    ) {
        let now = Instant::now();
        let [mut mock, mut real] = sides(&Network::new(1), Options::default(), Options::default());
        if !as_server {
            std::mem::swap(&mut mock, &mut real);
        }
        let mut bytes = hello(false);
        for (kind, len, fill) in frames {
            bytes.extend([&[kind][..], &(len as u16).to_le_bytes(), &vec![fill; len]].concat());
        }
        rustix::io::write(&mock.stream, &bytes).unwrap();
        let mut handshake = Handshake::new(real, now);
        let later = |second| now + Duration::from_secs(second);
        let result = (0..=10).find_map(|second| handshake.poll(later(second)));
        prop_assert!(matches!(result, Some(Err(_))));
    }
}
