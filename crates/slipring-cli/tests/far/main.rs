//! `slipring far`, with processes that pause, die and are cut off. What needs FUSE, swap or verbs is in xtask.

#[path = "../common/mod.rs"]
mod common;
mod rig;

use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use common::{NOBODY, complaint, public_copy, report, slipring};
use rig::{DISK_BYTES, Disk, Network, Process};
use rustix::process::Signal;

const EIO: u8 = 5;

fn on_each_transport(test: fn(&str)) {
    std::thread::scope(|scope| {
        for transport in ["shm", "tcp"] {
            scope.spawn(move || test(transport));
        }
    });
}

#[test]
fn servers_that_pause_in_turn_each_catch_up() {
    on_each_transport(|transport| {
        let (first, second) = (Process::server(transport), Process::server(transport));
        let mut disk = Disk::start(transport, &[&first.address, &second.address]);
        for (server, offset, data) in [(&first, 0, b"one"), (&second, 9, b"two")] {
            server.pause();
            disk.write(offset, b"old");
            disk.write(offset, data);
            assert_eq!(disk.read(offset), Ok(*data));
            server.signal(Signal::CONT);
            disk.process.await_log("whole again");
        }
        drop(first);
        assert_eq!([disk.read(0), disk.read(9)], [Ok(*b"one"), Ok(*b"two")]);
    });
}

#[test]
fn paused_server_with_the_last_copy_is_waited_for() {
    on_each_transport(|transport| {
        let (first, second) = (Process::server(transport), Process::server(transport));
        let mut disk = Disk::start(transport, &[&first.address, &second.address]);
        disk.write(0, b"old");
        second.pause();
        drop(first);
        disk.process.await_log("is lost");
        disk.send(9, Some(b"new"));
        // This is longer than a mirror waits for a copy that it can do without.
        std::thread::sleep(Duration::from_secs(4));
        second.signal(Signal::CONT);
        disk.receive::<0>(9).unwrap();
        assert_eq!([disk.read(0), disk.read(9)], [Ok(*b"old"), Ok(*b"new")]);
    });
}

#[test]
fn copy_that_missed_a_write_never_answers_for_it() {
    on_each_transport(|transport| {
        let (first, second) = (Process::server(transport), Process::server(transport));
        let mut disk = Disk::start(transport, &[&first.address, &second.address]);
        disk.write(0, b"old");
        disk.write(3, b"own");
        first.pause();
        disk.write(0, b"new");
        drop(second);
        first.signal(Signal::CONT);
        disk.process.await_log("is lost");
        assert_eq!([disk.read(0), disk.read(3)], [Err(EIO), Ok(*b"own")]);
        disk.write(0, b"yet");
        assert_eq!(disk.read(0), Ok(*b"yet"));
    });
}

#[test]
fn client_that_is_cut_off_while_paused_gets_its_data_back() {
    let server = Process::server("tcp");
    let network = Network::to(&server);
    let mut disk = Disk::start("tcp", &[&network.address]);
    disk.write(0, b"old");
    disk.process.pause();
    network.cut(&server);
    disk.process.signal(Signal::CONT);
    disk.send(9, Some(b"new"));
    disk.process.await_log("out of reach");
    network.heal(&server);
    disk.receive::<0>(9).unwrap();
    assert_eq!([disk.read(0), disk.read(9)], [Ok(*b"old"), Ok(*b"new")]);

    disk.process.signal(Signal::KILL);
    server.await_clients(<[_]>::is_empty);
}

#[test]
fn read_waits_for_the_copy_that_has_the_latest_write() {
    let servers = [Process::server("tcp"), Process::server("tcp")];
    let networks = servers.each_ref().map(Network::to);
    let mut disk = Disk::start("tcp", &[&networks[0].address, &networks[1].address]);
    disk.write(0, b"old");
    networks[0].cut(&servers[0]);
    disk.write(0, b"new");
    networks[1].cut(&servers[1]);
    networks[0].heal(&servers[0]);
    disk.send(0, None);
    assert_eq!(disk.read(9), Ok([0; 3]));
    networks[1].heal(&servers[1]);
    assert_eq!(disk.receive(0), Ok(*b"new"));
}

#[test]
fn another_server_at_the_same_address_is_not_taken_for_the_one_with_the_data() {
    let (server, restarted) = (Process::server("tcp"), Process::server("tcp"));
    let network = Network::to(&server);
    let mut disk = Disk::start("tcp", &[&network.address]);
    network.cut(&server);
    network.heal(&restarted);
    assert_eq!(disk.read(0), Err(EIO));
    disk.process.await_log("it has restarted");
}

#[test]
fn memory_comes_back_when_its_client_is_killed() {
    on_each_transport(|transport| {
        let server = Process::server(transport);
        Disk::start(transport, &[&server.address]).write(0, b"old");
        server.await_clients(<[_]>::is_empty);
        assert_eq!(Disk::start(transport, &[&server.address]).read(0), Ok([0; 3]));
    });
}

#[test]
fn operator_frees_only_a_client_that_is_not_connected() {
    let server = Process::server("tcp");
    let network = Network::to(&server);
    let mut disk = Disk::start("tcp", &[&network.address]);
    let client = server.await_clients(|clients| clients.len() == 1).remove(0);
    assert_eq!(client["bytes"], DISK_BYTES);
    let free = format!("far free --server {} {}", server.address, client["number"]);
    assert!(complaint(slipring(&free).output().unwrap(), 1).contains("is connected from"));

    network.cut(&server);
    if rustix::process::geteuid().is_root() {
        let (_folder, program) = public_copy();
        let stranger = Command::new(program).args(free.split(' ')).uid(NOBODY).output().unwrap();
        assert!(complaint(stranger, 1).contains("only the server's user and root"));
    }
    assert_eq!(report(&mut slipring(&free))["freed"], client["number"]);
    assert!(complaint(slipring(&free).output().unwrap(), 1).contains("there is no client"));
    Disk::start("tcp", &[&server.address]).write(0, b"new");
    network.heal(&server);
    assert_eq!(disk.read(0), Err(EIO));
}

#[test]
fn disk_that_is_in_use_stops_only_when_its_client_has_left() {
    let server = Process::server("shm");
    let mut disk = Disk::start("shm", &[&server.address]);
    disk.write(0, b"old");
    for signal in [Signal::TERM, Signal::INT] {
        disk.process.signal(Signal::HUP);
        disk.process.signal(signal);
        disk.process.await_log("the disk is in use");
        assert_eq!(disk.read(0), Ok(*b"old"));
    }
    disk.nbd.shutdown(Shutdown::Both).unwrap();
    assert!(disk.process.succeeds() && !disk.socket.exists());
    server.await_clients(<[_]>::is_empty);
}

#[test]
fn other_users_cannot_open_a_disks_socket() {
    let server = Process::server("shm");
    let disk = Disk::start("shm", &[&server.address]);
    assert_eq!(disk.socket.metadata().unwrap().permissions().mode() & 0o077, 0);
}
