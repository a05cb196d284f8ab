//! Whole handshakes of version 2, written out from `docs/wire-format.md`. No release may change them.
//!
//! Each real end hears the other's stored bytes, and must say its own. A reason for declining is not compared.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;

use hex_literal::hex;
use proptest::prelude::*;

use super::*;
use crate::Key;
use crate::{Call, Options, Service};

const KEYED_CLIENT: &[u8] = &hex!(
    "534c495052494e47"
    "01 4000 0200 0200 07000000 0000000000000000 11111111111111111111111111111111"
    "        aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"
    "01 2000 938c2545927414e735274d77339224fe179cfceeab3e3030f7c96c501264d6a4"
);
const KEYED_SERVER: &[u8] = &hex!(
    "534c495052494e47"
    "01 4000 0200 0200 07000000 0000000000000000 22222222222222222222222222222222"
    "        bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"
    "01 2000 9a535b3c1d9e1b7c59de233a2cb95fb3ff19589eb272524e6af5047990d10460"
);

const TOKEN: &[u8] = &hex!("01 1000 f5402eb0b2d209950d1dce46c2a19556");
const ANSWER: &[u8] = &hex!("01 1000 cfd28802f2dc7fcecb261700d6519853");

fn read_without_reasons(socket: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut read = |len| {
        let mut bytes = vec![0; len];
        socket.read_exact(&mut bytes).map(|()| bytes).unwrap()
    };
    let mut kept = read(8);
    while kept.len() < len {
        let header = read(3);
        let body = read(u16::from_le_bytes([header[1], header[2]]).into());
        kept.extend(if header[0] == 2 { vec![2, 0, 0] } else { [header, body].concat() });
    }
    kept
}

/// Plays each end against the other's bytes, and returns what the server made.
fn replay(client: &[u8], server: &[u8], options: &Options, adjust: impl Fn(&mut Side)) -> Arrival {
    let ends =
        [(Role::Client, 0x11, 0xaa, client, server), (Role::Server, 0x22, 0xbb, server, client)];
    let [_, arrival] = ends.map(|(role, incarnation, nonce, says, hears)| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        theirs.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let ours = listener.accept().unwrap().0;
        theirs.write_all(hears).unwrap();
        // It all comes in one packet.
        ours.peek(&mut [0]).and_then(|_| ours.set_nodelay(true)).unwrap();
        let mut side = Side::new(role, options, ours.into(), [incarnation; 16]);
        side.random = Box::new(move |bytes| {
            bytes.fill(nonce);
            Ok(())
        });
        adjust(&mut side);
        let now = Instant::now();
        let arrival = Handshake::new(side, now).poll(now).unwrap().unwrap();
        assert_eq!(read_without_reasons(&mut theirs, says.len()), says, "{role:?}");
        arrival
    });
    arrival
}

fn channel(
    client: &[u8],
    server: &[u8],
    resumes: Option<(u128, [u8; 16])>,
) -> crate::AdmittedSocket {
    let (client, server) = ([KEYED_CLIENT, client].concat(), [KEYED_SERVER, server].concat());
    let options = Options::default().key(Key::new(&[b'k'; 16]).unwrap());
    let arrival = replay(&client, &server, &options, |side| {
        (side.service, side.simulated_rdma) = (Service::Channels, Some(true));
        side.call = Some(Call { introduction: b"hi".into(), resumes, greeting_timeout: None });
    });
    let Arrival::AdmittedSocket(admitted) = arrival else { panic!("{arrival:?}") };
    assert_eq!(admitted.introduction, b"hi");
    admitted
}

#[test]
fn new_channel_between_two_hosts_with_adapters() {
    let rounds = hex!("02 0000  01 0000  01 0000");
    let admitted = channel(
        &[&hex!("01 0300 00 6869"), TOKEN, &rounds].concat(),
        &[ANSWER, &rounds].concat(),
        None,
    );
    assert!(admitted.rdma && admitted.tcp && admitted.pipe.is_none());
}

#[test]
fn resumed_channel() {
    let proof = hex!("24bf13f1289b753b93b9a9e09d3348f56e263816a9c0e7c4995e134a44237a11");
    let resumes = (u128::from_le_bytes([0x22; 16]), [b's'; 16]);
    let admitted =
        channel(&[&hex!("01 2300 01")[..], &proof, b"hi", TOKEN].concat(), ANSWER, Some(resumes));
    assert_eq!(admitted.proof, Some(proof));
}

#[test]
fn bare_link_on_tcp_with_no_key() {
    let says = |incarnation, nonce| {
        let greeting = hex!("534c495052494e47 01 4000 0200 0200 00000000 0000000000000000");
        [&greeting[..], &[incarnation; 16], &[nonce; 32], &hex!("02 0000  02 0000  01 0000")]
            .concat()
    };
    let options = Options::default().transport(Transport::Tcp);
    let arrival = replay(&says(0x11, 0xaa), &says(0x22, 0xbb), &options, |_| {});
    assert_eq!(arrival.into_link().unwrap().transport(), Transport::Tcp);
}

proptest! {
    #[test]
    fn fuzz_damaged_greeting_or_proof_is_never_admitted(
        damage in prop::collection::btree_map(0..KEYED_CLIENT.len(), 1..=u8::MAX, 0..3),
    ) {
        let mut bytes = [KEYED_CLIENT, &hex!("01 0300 00 6869"), TOKEN, &hex!("02 0000  01 0000  01 0000")].concat();
        damage.iter().for_each(|(&at, change)| bytes[at] ^= change);
        let options = Options::default().key(Key::new(&[b'k'; 16]).unwrap());
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut side = Side::new(Role::Server, &options, ours.into(), [0x22; 16]);
        (side.service, side.simulated_rdma) = (Service::Channels, Some(true));
        side.random = Box::new(|bytes| {
            bytes.fill(0xbb);
            Ok(())
        });
        rustix::io::write(&theirs, &bytes).unwrap();
        let now = Instant::now();
        let mut handshake = Handshake::new(side, now);
        let result = handshake.poll(now).or_else(|| handshake.poll(handshake.due())).unwrap();
        prop_assert_eq!(result.is_ok(), damage.is_empty());
    }
}
