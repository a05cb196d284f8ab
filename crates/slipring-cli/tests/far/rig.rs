//! Far memory's processes, an NBD client, and a network that can be cut.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::Value;

use crate::common::{report, slipring};

pub(crate) const DISK_BYTES: u64 = 1 << 20;
const LIMIT: Duration = Duration::from_secs(120);

/// A `slipring far` command that is ready. Dropping it kills it.
pub(crate) struct Process {
    child: Child,
    log: BufReader<ChildStderr>,
    /// Where it listens.
    pub(crate) address: String,
}

impl Process {
    fn start(transport: &str, arguments: &str) -> Self {
        let mut command = slipring(&format!("far {arguments}"));
        command.env("SLIPRING_TRANSPORT", transport).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (mut child, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let address = line.split_whitespace().last().expect("it starts").into();
        Self { log: BufReader::new(child.stderr.take().unwrap()), child, address }
    }

    pub(crate) fn server(transport: &str) -> Self {
        Self::start(transport, &format!("serve --listen 127.0.0.1:0 --capacity {DISK_BYTES}"))
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn pause(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub(crate) fn await_log(&mut self, text: &str) {
        let found = (&mut self.log).lines().any(|line| line.unwrap().contains(text));
        assert!(found, "it ended without logging {text:?}");
    }

    pub(crate) fn succeeds(&mut self) -> bool {
        self.child.wait().unwrap().success()
    }

    /// Waits until this server's clients are as wanted, and gives them.
    pub(crate) fn await_clients(&self, wanted: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let started = Instant::now();
        loop {
            let listed = report(&mut slipring(&format!("far clients --server {}", self.address)));
            let clients = listed["clients"].as_array().unwrap();
            if wanted(clients) {
                return clients.clone();
            }
            assert!(started.elapsed() < LIMIT, "{listed}");
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A `slipring far disk`, and an NBD connection to it.
pub(crate) struct Disk {
    pub(crate) process: Process,
    pub(crate) socket: PathBuf,
    pub(crate) nbd: UnixStream,
    _folder: tempfile::TempDir,
}

impl Disk {
    pub(crate) fn start(transport: &str, servers: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (socket, servers) = (folder.path().join("nbd"), servers.join(" --server "));
        let arguments =
            format!("disk --server {servers} --size {DISK_BYTES} --socket {}", socket.display());
        let process = Process::start(transport, &arguments);
        let mut nbd = UnixStream::connect(&socket).unwrap();
        nbd.set_read_timeout(Some(LIMIT)).unwrap();
        nbd.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0").unwrap();
        nbd.read_exact(&mut [0; 18 + 10]).unwrap();
        Self { process, socket, nbd, _folder: folder }
    }

    /// Asks for the three bytes at `offset`, or writes them.
    pub(crate) fn send(&mut self, offset: u64, data: Option<&[u8; 3]>) {
        let mut request = b"\x25\x60\x95\x13\0\0\0".to_vec();
        request.push(data.is_some().into());
        request.extend([offset, offset].map(u64::to_be_bytes).as_flattened());
        request.extend(3_u32.to_be_bytes());
        request.extend(data.into_iter().flatten());
        self.nbd.write_all(&request).unwrap();
    }

    /// Takes the next reply, which must be about `offset`. The error is an errno.
    pub(crate) fn receive<const N: usize>(&mut self, offset: u64) -> Result<[u8; N], u8> {
        let (mut header, mut data) = ([0; 16], [0; N]);
        self.nbd.read_exact(&mut header).unwrap();
        assert_eq!(header[8..], offset.to_be_bytes());
        if header[7] != 0 {
            return Err(header[7]);
        }
        self.nbd.read_exact(&mut data).unwrap();
        Ok(data)
    }

    pub(crate) fn read(&mut self, offset: u64) -> Result<[u8; 3], u8> {
        self.send(offset, None);
        self.receive(offset)
    }

    pub(crate) fn write(&mut self, offset: u64, data: &[u8; 3]) {
        self.send(offset, Some(data));
        self.receive::<0>(offset).unwrap();
    }
}

/// A TCP proxy on loopback.
pub(crate) struct Network {
    pub(crate) address: String,
    route: Arc<Mutex<Route>>,
}

struct Route {
    server: Option<String>,
    sockets: Vec<TcpStream>,
}

impl Network {
    pub(crate) fn to(server: &Process) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let route = Route { server: Some(server.address.clone()), sockets: Vec::new() };
        let address = listener.local_addr().unwrap().to_string();
        let network = Self { address, route: Arc::new(Mutex::new(route)) };
        let route = network.route.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut route = route.lock().unwrap();
                let Some(Ok(server)) = route.server.as_ref().map(TcpStream::connect) else {
                    continue;
                };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || {
                        let _ = std::io::copy(&mut from, &mut to);
                        to.shutdown(Shutdown::Write)
                    });
                }
                route.sockets.extend([client, server]);
            }
        });
        network
    }

    /// Cuts it, and waits until the server has given the connection up.
    pub(crate) fn cut(&self, server: &Process) {
        let mut route = self.route.lock().unwrap();
        route.server = None;
        for socket in route.sockets.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        drop(route);
        server.await_clients(|clients| clients[0]["connected"] == false);
    }

    pub(crate) fn heal(&self, server: &Process) {
        self.route.lock().unwrap().server = Some(server.address.clone());
    }
}
