//! A mock peer writes the engine's frames by hand. shm runs the same code behind another stream.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use slipring_fabric::conformance::{DEPTHS, End, contents, pattern};
use slipring_fabric::{Access, Failure, Op, Remote, Work};
use slipring_soft::Tcp;

fn victim() -> (End<Tcp>, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut provider = Tcp::new(256).unwrap();
    let queue = provider.add(listener.accept().unwrap().0, DEPTHS).unwrap();
    (End::new(provider, queue), peer)
}

fn frame(kind: u8, len: u32, key: u32, address: u64, operand: u64) -> Vec<u8> {
    let fields: [&[u8]; 6] = [
        &[kind, 1, 0, 0, 0, 0, 0, 0],
        &len.to_le_bytes(),
        &key.to_le_bytes(),
        &address.to_le_bytes(),
        &operand.to_le_bytes(),
        &[0; 8],
    ];
    fields.concat()
}

fn poll_until(end: &mut End<Tcp>, done: impl Fn(&End<Tcp>) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(10);
    while !done(end) {
        assert!(Instant::now() < deadline, "stalled after {:?}", end.events);
        end.drain();
    }
}

fn failure(end: &mut End<Tcp>) -> Failure {
    poll_until(end, |end| end.failure().is_some());
    end.failure().unwrap()
}

#[test]
fn huge_or_wrapping_length_is_refused_from_its_header_alone() {
    for (kind, len, address) in [(1, u32::MAX, 0), (3, u32::MAX, 0), (1, 16, u64::MAX - 7)] {
        let (mut end, mut peer) = victim();
        let region = end.region(&pattern(64), Access::REMOTE_WRITE | Access::REMOTE_READ);
        peer.write_all(&frame(kind, len, region.remote().key, address, 0)).unwrap();
        assert_eq!(failure(&mut end), Failure::RemoteAccess);
        assert_eq!(contents(&region), pattern(64));
    }
}

#[test]
fn answer_that_matches_no_request_is_a_protocol_error() {
    for (number, len) in [(1, 8), (0, 9), (u64::MAX, 8)] {
        let (mut end, mut peer) = victim();
        let region = end.region(&[0; 16], Access::LOCAL_WRITE);
        end.post(&[Work::new(Op::Read(Remote::default()), region.local(0, 8))]);
        peer.write_all(&[frame(8, len, 0, 0, number), vec![1; 9]].concat()).unwrap();
        assert_eq!(failure(&mut end), Failure::Protocol);
        assert_eq!(contents(&region), [0; 16]);
    }
}

#[test]
fn revoking_a_region_stops_a_write_that_is_under_way() {
    let (mut end, mut peer) = victim();
    let region = end.region(&[0; 16], Access::REMOTE_WRITE);
    peer.write_all(&[frame(1, 16, region.remote().key, 0, 0), vec![1; 8]].concat()).unwrap();
    poll_until(&mut end, |_| region.memory().observe(0) != 0);
    end.domain.deregister(&region).unwrap();
    peer.write_all(&[1; 8]).unwrap();
    assert_eq!(failure(&mut end), Failure::RemoteAccess);
    assert_eq!(region.memory().observe(8), 0);
}

proptest! {
    #[test]
    fn fuzz_frames_end_in_an_error_and_touch_only_what_was_lent(
        frames in prop::collection::vec((0..11_u8, 0..12_u32, 0..4_u32, 0..70_u64, 0..4_u64, any::<bool>()), 0..12),
    ) {
        let (mut end, mut peer) = victim();
        let lent = end.region(&[0; 64], Access::all());
        let private = end.region(&pattern(64), Access::LOCAL_WRITE);
        end.domain.post_receive(end.queue, lent.local(0, 8), 0).unwrap();
        let at = Remote::default();
        let ops = [Op::Write(at), Op::Read(at), Op::FetchAdd(at, 1), Op::Send];
        end.post(&ops.map(|op| Work::new(op, lent.local(8, 8))));
        for (kind, len, key, address, operand, with_payload) in frames {
            let payload = vec![0xee; if with_payload { len as usize } else { 0 }];
            peer.write_all(&[frame(kind, len, key, address, operand), payload].concat()).unwrap();
        }
        drop(peer);
        failure(&mut end);
        prop_assert_eq!(contents(&private), pattern(64));
    }
}
