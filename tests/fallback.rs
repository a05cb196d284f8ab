//! A link that cannot have the best transport says which it has, and why.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use slipring_link::{Link, Listener, Options, Result, Transport};

/// Connects through a relay that spoils the client's invitation, so that the two ends seem to be on
/// different hosts.
fn connect_as_if_remote(client: &Options) -> Result<Link> {
    let mut server = Listener::bind_with("127.0.0.1:0", &Options::default()).unwrap();
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let (server_address, relay_address) = (server.local_addr(), relay.local_addr().unwrap());
    thread::spawn(move || server.accept().map(|link| link.sleep(None)));
    thread::spawn(move || {
        let (near, far) = (relay.accept()?.0, TcpStream::connect(server_address)?);
        let (mut from_far, mut to_near) = (far.try_clone()?, near.try_clone()?);
        thread::spawn(move || std::io::copy(&mut from_far, &mut to_near));
        // The magic and the greeting, then the header and first byte of the invitation.
        let (mut greeting, mut opening) = ([0; 8 + 67], [0; 4]);
        (&near).read_exact(&mut greeting).and_then(|()| (&far).write_all(&greeting))?;
        (&near).read_exact(&mut opening)?;
        opening[3] ^= 1;
        (&far).write_all(&opening)?;
        std::io::copy(&mut &near, &mut &far)
    });
    Link::connect_with(relay_address, client)
}

fn misspelt() -> Options {
    Options::default().verbs(|verbs| verbs.device("mxl5_0"))
}

const ELSEWHERE: &str = "shm: the peer is on another host or in another network namespace \
    (on one host, mount one folder in both containers and name it in SLIPRING_SOCKET_DIR); ";

#[test]
fn unreachable_shared_memory_and_no_device_fall_back_to_tcp_with_reasons() {
    let link = connect_as_if_remote(&misspelt()).unwrap();
    assert_eq!(link.transport(), Transport::Tcp);
    assert!(link.reason().starts_with(&format!("{ELSEWHERE}verbs: ")), "{}", link.reason());
}

#[test]
fn required_shared_memory_never_falls_back() {
    let error = connect_as_if_remote(&Options::default().transport(Transport::Shm)).unwrap_err();
    assert!(error.to_string().starts_with(&format!("no usable transport ({ELSEWHERE}")), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn device_is_preferred_to_tcp_and_a_misspelt_one_is_reported_with_those_that_exist() {
    assert_eq!(connect_as_if_remote(&Options::default()).unwrap().transport(), Transport::Verbs);
    let known = slipring_verbs::Device::names().unwrap().join(", ");
    let expected = format!("no RDMA device is called \"mxl5_0\"; this host has {known}");
    let preferred = connect_as_if_remote(&misspelt()).unwrap();
    assert!(preferred.transport() == Transport::Tcp && preferred.reason().contains(&expected));
    let required = connect_as_if_remote(&misspelt().transport(Transport::Verbs)).unwrap_err();
    assert!(required.to_string().contains(&expected), "{required}");
}
