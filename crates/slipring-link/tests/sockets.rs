//! Connecting over real sockets on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use slipring_link::{Error, Key, Link, Listener, Options, Result, Transport};

fn plain() -> Options {
    Options::default()
}

/// Connects to `host`, and returns the client's result and the server's link.
fn meet(bind: &str, host: &str, client: Options, server: Options) -> (Result<Link>, Option<Link>) {
    let mut listener = Listener::bind_with(bind, &server).unwrap();
    let address = (host.to_owned(), listener.local_addr().port());
    let client = std::thread::spawn(move || Link::connect_with(address, &client));
    let mut accepted = None;
    while !client.is_finished() && accepted.is_none() {
        accepted = listener.accept_timeout(Duration::from_millis(5)).unwrap();
    }
    let client = client.join().unwrap();
    if client.is_ok() && accepted.is_none() {
        accepted = Some(listener.accept().unwrap());
    }
    (client, accepted)
}

fn on_loopback(client: Options, server: Options) -> (Result<Link>, Option<Link>) {
    meet("127.0.0.1:0", "127.0.0.1", client, server)
}

#[test]
fn names_ipv6_and_wildcards_connect() {
    // Only the resolver understands "127.1", and it needs no hosts file for that.
    for (bind, host) in [
        ("127.1:0", "127.1"),
        ("0.0.0.0:0", "127.1"),
        ("[::1]:0", "::1"),
        ("[::]:0", "::1"),
        ("[::]:0", "127.0.0.1"),
    ] {
        let (client, server) = meet(bind, host, plain(), plain());
        for link in [client.unwrap(), server.unwrap()] {
            assert_eq!((link.transport(), link.reason()), (Transport::Shm, ""), "{bind} {host}");
            assert!(link.peer_addr().ip().to_canonical().is_loopback());
        }
    }
}

#[test]
fn one_end_can_require_a_transport_and_the_other_learns_why() {
    let (client, server) = on_loopback(plain(), plain().transport(Transport::Tcp));
    let (client, server) = (client.unwrap(), server.unwrap());
    assert_eq!((client.transport(), server.transport()), (Transport::Tcp, Transport::Tcp));
    assert!(client.reason().starts_with("shm: at the peer, tcp is required; verbs: "));
    assert!(server.reason().starts_with("shm: tcp is required; verbs: tcp is required"));
}

#[test]
fn conflicting_requirements_fail_with_both_named() {
    let (client, server) =
        on_loopback(plain().transport(Transport::Shm), plain().transport(Transport::Tcp));
    let error = client.unwrap_err().to_string();
    assert!(error.contains("shm: at the peer, tcp is required"), "{error}");
    assert!(error.contains("tcp: shm is required"), "{error}");
    assert!(server.is_none());
}

#[test]
fn required_verbs_on_a_missing_device_fails_before_any_connection() {
    let options = plain().transport(Transport::Verbs).verbs(|verbs| verbs.device("mxl5_0"));
    for error in [
        Listener::bind_with("127.0.0.1:0", &options).unwrap_err(),
        Link::connect_with("127.0.0.1:0", &options).unwrap_err(),
    ] {
        assert!(error.to_string().starts_with("no usable transport (verbs is required: "));
    }
}

#[test]
fn silent_slow_and_foreign_clients_do_not_delay_a_real_one() {
    let patient = plain().connect_timeout(Duration::from_secs(3600));
    let mut listener = Listener::bind_with("127.0.0.1:0", &patient).unwrap();
    let address = listener.local_addr();
    let server = std::thread::spawn(move || listener.accept().map(|link| (link, listener)));

    let openings = [&b""[..], b"SLIP", b"SLIPRING\x01\x40"].into_iter().cycle();
    let open = |opening| {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        socket.write_all(opening).unwrap();
        socket
    };
    let mut idlers: Vec<_> = openings.take(300).map(open).collect();
    let hung_up = |socket: &mut TcpStream| match socket.read(&mut [0]) {
        Ok(len) => len == 0,
        Err(error) => error.kind() == std::io::ErrorKind::ConnectionReset,
    };
    assert!(hung_up(&mut open(b"G")), "a foreign client is dropped at its first byte");
    assert!(hung_up(&mut idlers[0]), "the oldest idler makes room");
    Link::connect_with(address, &plain()).unwrap();
    server.join().unwrap().unwrap();
}

#[test]
fn flood_of_silent_clients_does_not_evict_an_admitted_one() {
    let patient = plain().connect_timeout(Duration::from_secs(3600));
    let mut listener = Listener::bind_with("127.0.0.1:0", &patient).unwrap();
    let address = listener.local_addr();
    let mut turn =
        || assert!(listener.accept_timeout(Duration::from_micros(200)).unwrap().is_none());
    let mut admitted = TcpStream::connect(address).unwrap();
    admitted.write_all(&[&b"SLIPRING\x01\x40\x00\x02\x00\x02\x00"[..], &[0; 60]].concat()).unwrap();
    admitted.set_nonblocking(true).unwrap();
    while admitted.peek(&mut [0]).is_err() {
        turn();
    }
    let flood = (0..300).map(|_| TcpStream::connect(address).inspect(|_| turn()).unwrap());
    let _flood: Vec<_> = flood.collect();
    let still_open = admitted.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(still_open.kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn silent_client_is_dropped_at_the_timeout() {
    let hasty = plain().connect_timeout(Duration::from_millis(20));
    let mut listener = Listener::bind_with("127.0.0.1:0", &hasty).unwrap();
    let mut silent = TcpStream::connect(listener.local_addr()).unwrap();
    silent.set_nonblocking(true).unwrap();
    let dropped = (0..3000).any(|_| {
        assert!(listener.accept_timeout(Duration::from_millis(10)).unwrap().is_none());
        silent.read(&mut [0]).is_ok()
    });
    assert!(dropped);
}

#[test]
fn silent_foreign_and_absent_servers_are_told_apart() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let hasty = plain().connect_timeout(Duration::from_millis(50));
    assert!(matches!(Link::connect_with(address, &hasty), Err(Error::TimedOut(_))));
    drop(server.accept());

    let client = std::thread::spawn(move || Link::connect_with(address, &plain()));
    let (mut socket, _) = server.accept().unwrap();
    socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    assert!(matches!(client.join().unwrap(), Err(Error::Foreign)));

    let error = Link::connect_with("127.0.0.1:0", &plain()).unwrap_err().to_string();
    assert!(error.starts_with("cannot connect: Connection refused"), "{error}");
}

#[test]
fn key_file_is_the_same_key_however_an_editor_saved_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let key = |contents: &str| {
        std::fs::write(&file, contents).unwrap();
        Key::from_file(file.path())
    };
    let server = plain().key(Key::new(b"0123456789abcdef").unwrap());
    for contents in ["0123456789abcdef\n", "\u{feff}0123456789abcdef\r\n", " 0123456789abcdef\n\n"]
    {
        on_loopback(plain().key(key(contents).unwrap()), server.clone()).0.unwrap();
    }
    let error = key("\n").unwrap_err().to_string();
    assert!(
        error.ends_with("the key's length in bytes is 0, but must be from 16 to 4096"),
        "{error}"
    );
    assert!(Key::from_file("/no/such/key").unwrap_err().to_string().contains("/no/such/key"));
}

#[test]
fn bad_option_is_refused_with_its_name_value_and_range() {
    let error = |options: Options| Listener::bind_with("127.0.0.1:0", &options).unwrap_err();
    assert_eq!(
        error(plain().send_depth(1)).to_string(),
        "send_depth is 1, but must be from 2 to 512"
    );
    assert_eq!(
        error(plain().connect_timeout(Duration::ZERO)).to_string(),
        "connect_timeout is 0ns, but must be from 1 ms to 1 hour"
    );
    assert_eq!(
        error(plain().verbs(|verbs| verbs.service_level(16))).to_string(),
        "service_level is 16, but must be from 0 to 15"
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn verbs_connects_by_address_and_through_rdma_cm() {
    let verbs = Options::from_env().unwrap().transport(Transport::Verbs);
    let cm = verbs.clone().verbs(|settings| settings.rdma_cm(true));
    for (client, server) in [(&verbs, &verbs), (&cm, &verbs), (&verbs, &cm)] {
        let (client, server) = on_loopback(client.clone(), server.clone());
        for link in [client.unwrap(), server.unwrap()] {
            assert_eq!(link.transport(), Transport::Verbs);
            assert!(link.route().contains("GID"), "{}", link.route());
        }
    }
}

#[test]
fn peer_of_wire_version_1_gets_a_clear_refusal() {
    let old_greeting = [&b"SLIPRING\x01\x40\x00\x01\x00\x01\x00"[..], &[0; 60]].concat();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let client = std::thread::spawn(move || Link::connect_with(address, &plain()));
    let (mut old_server, _) = server.accept().unwrap();
    old_server.write_all(&old_greeting).unwrap();
    assert_eq!(
        client.join().unwrap().unwrap_err().to_string(),
        "we speak wire versions 2..=2 and the peer 1..=1; upgrade the older end"
    );

    // An old client gets our versions and nothing more, so it can name the same refusal.
    let mut listener = Listener::bind_with("127.0.0.1:0", &plain()).unwrap();
    let mut old_client = TcpStream::connect(listener.local_addr()).unwrap();
    old_client.write_all(&old_greeting).unwrap();
    let heard = std::thread::spawn(move || {
        let mut heard = Vec::new();
        old_client.read_to_end(&mut heard).map(|_| heard)
    });
    while !heard.is_finished() {
        assert!(listener.accept_timeout(Duration::from_millis(5)).unwrap().is_none());
    }
    let heard = heard.join().unwrap().unwrap();
    assert_eq!((&heard[11..15], heard.len()), (&[2, 0, 2, 0][..], old_greeting.len()));
}
