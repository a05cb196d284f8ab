//! `slipring ping` and `slipring serve`, between real processes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use slipring_channel::{Channel, Config, Context, Options};
use tempfile::NamedTempFile;

fn slipring(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_slipring"));
    command.args(arguments.split_whitespace());
    command
}

/// All that it prints.
#[track_caller]
fn text(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[track_caller]
fn report(command: &mut Command, status: i32) -> Value {
    serde_json::from_str(&text(command.arg("--json"), status)).unwrap()
}

fn file(contents: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents.as_bytes()).unwrap();
    file
}

struct Server {
    process: Child,
    address: String,
    ready: Value,
}

impl Server {
    fn start(change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let mut command = slipring("serve --child --listen 127.0.0.1:0 --json");
        change(&mut command).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let (mut process, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let ready: Value = serde_json::from_str(&line).unwrap();
        Self { process, address: ready["listening"].as_str().unwrap().into(), ready }
    }

    fn ping(&self, arguments: &str) -> Command {
        slipring(&format!("ping {} {arguments}", self.address))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.wait().unwrap();
    }
}

/// A key, and the servers and meshes that hold it.
struct Fleet(NamedTempFile);

impl Fleet {
    fn new() -> Self {
        Self(file("sixteen bytes or more"))
    }

    fn server(&self, transport: &str) -> Server {
        Server::start(|c| {
            c.env("SLIPRING_KEY_FILE", self.0.path()).env("SLIPRING_TRANSPORT", transport)
        })
    }

    fn mesh(&self, hosts: &NamedTempFile) -> Command {
        let mut command = slipring("ping --mesh");
        command.arg(hosts.path()).env("SLIPRING_KEY_FILE", self.0.path());
        command
    }
}

/// A port that takes connections and never answers.
fn silent_port() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// A server that follows `script` once it has its one client's request.
fn mock(script: impl FnOnce(&mut Context, Channel) + Send + 'static) -> String {
    let mut context = Context::with(&Config::default().options(Options::answering_pings)).unwrap();
    let address = context.listen("127.0.0.1:0").unwrap();
    std::thread::spawn(move || {
        let channel = context.accept().unwrap();
        context.recv(channel).unwrap();
        script(&mut context, channel);
        let _ = context.close(channel);
    });
    address.to_string()
}

fn pings(transport: &str) {
    let server = Server::start(|command| command);
    let report = report(&mut server.ping(&format!("--transport {transport}")), 0);
    assert_eq!((&report["verdict"], &report["transport"]), (&json!("ok"), &json!(transport)));
    assert!(
        report["rtt_ns"]["p50"].as_u64() > Some(0) && report["checked_bytes"].as_u64() > Some(0)
    );
}

#[test]
fn peer_answers_on_shm_and_tcp() {
    pings("shm");
    pings("tcp");
}

#[test]
#[ignore = "needs an RDMA device"]
fn peer_answers_on_verbs() {
    pings("verbs");
}

#[test]
#[ignore = "needs two RDMA ports on different subnets"]
fn port_with_no_partner_is_no_fault() {
    let server = Server::start(|command| command.env("SLIPRING_RAILS", "1"));
    let report = report(&mut server.ping("--transport verbs"), 0);
    assert!(report["paths"][1]["trouble"].is_string(), "{report}");
}

#[test]
fn silent_peer_fails_in_time() {
    let ((_port, address), started) = (silent_port(), Instant::now());
    let report = report(&mut slipring(&format!("ping {address} --timeout 1")), 1);
    assert_eq!(report["verdict"], "failed");
    assert!(report["causes"][0].as_str().unwrap().contains("within 1s"), "{report}");
    assert!(started.elapsed() < Duration::from_secs(8));
}

#[test]
fn changed_echo_fails() {
    let address = mock(|context, channel| {
        let end = json!({ "expects_rdma": false, "rails": 2, "ports_up": 0, "ports_down": [] });
        context.send(channel, end.to_string().as_bytes()).unwrap();
        let mut bytes = context.recv(channel).unwrap().unwrap().to_vec();
        bytes[9] ^= 1;
        context.send(channel, &bytes).unwrap();
    });
    assert!(text(&mut slipring(&format!("ping {address}")), 1).contains("came back changed"));
}

#[tokio::test(flavor = "multi_thread")]
async fn any_listener_will_do_and_is_sent_nothing() {
    let ping = async |address: std::net::SocketAddr| {
        let ping = move || report(&mut slipring(&format!("ping {address}")), 0);
        let report = tokio::task::spawn_blocking(ping).await.unwrap();
        assert_eq!(
            (&report["verdict"], &report["transport"]),
            (&json!("ok"), &json!("shm")),
            "{report}"
        );
    };
    let listener = slipring::Listener::bind("127.0.0.1:0").await.unwrap();
    ping(listener.local_addr().unwrap()).await;
    let mut stream = listener.accept().await.unwrap().0;
    assert_eq!(tokio::io::AsyncReadExt::read(&mut stream, &mut [0]).await.unwrap(), 0);

    let address = listener.local_addr().unwrap();
    let _server = slipring::rpc::Server::new(slipring::rpc::Router::new()).spawn(listener);
    ping(address).await;

    let mut rings = slipring_link::Listener::bind("127.0.0.1:0").unwrap();
    let address = rings.local_addr();
    std::thread::spawn(move || rings.accept().map(|link| link.sleep(None)));
    ping(address).await;
}

#[test]
fn text_from_a_peer_stays_text() {
    let address =
        mock(|context, channel| context.send(channel, "\x1b[2J\nok\u{202e}".as_bytes()).unwrap());
    let text = text(&mut slipring(&format!("ping {address}")), 1);
    assert!(text.contains(r"declined: \u{1b}[2J\nok\u{202e}"), "{text}");
}

#[test]
fn mesh_tests_every_pair_and_no_server_is_busy() {
    let fleet = Fleet::new();
    // The first cannot be asked by TCP.
    let servers = Vec::from_iter((0..7).map(|n| fleet.server(if n == 0 { "shm" } else { "auto" })));
    let lines = String::from_iter(
        servers.iter().map(|server| format!("{} # a host\r\n\r\n", server.address)),
    );
    let mesh = report(fleet.mesh(&file(&format!("\u{feff}{lines}"))).args(["--parallel", "64"]), 0);
    let pairs = mesh["pairs"].as_array().unwrap();
    let found =
        pairs.iter().map(|pair| (pair["from"].as_str().unwrap(), pair["peer"].as_str().unwrap()));
    let all = servers.iter().flat_map(|a| servers.iter().map(move |b| (&*a.address, &*b.address)));
    assert_eq!(Vec::from_iter(found), Vec::from_iter(all.filter(|(a, b)| a != b)));
    assert!(pairs.iter().all(|pair| pair["verdict"] == "ok" && pair["transport"] == "shm"));
}

#[test]
fn mesh_shows_a_dead_host_in_its_row_and_column() {
    let (fleet, (_port, dead)) = (Fleet::new(), silent_port());
    let (a, b) = (fleet.server("auto"), fleet.server("auto"));
    let hosts = file(&format!("{}\n{}\n{dead}\n", a.address, b.address));
    let text = text(fleet.mesh(&hosts).args(["--timeout", "3"]), 3);
    let lines = Vec::from_iter(text.lines());
    assert!(
        lines[1..3].iter().all(|line| line.contains("shm") && line.ends_with("FAILED")),
        "{text}"
    );
    assert_eq!(lines[3].matches("UNTESTED").count(), 2, "{text}");
    assert!(
        text.contains("cannot ask it") && text.ends_with("2 of 6 pairs are healthy\n"),
        "{text}"
    );
}

#[test]
fn bad_list_is_a_bad_argument() {
    let text = text(&mut Fleet::new().mesh(&file("127.0.0.1:1\n# fine\n127.0.0.1:x\n")), 2);
    assert!(text.contains("line 3"), "{text}");
}

#[test]
fn server_probes_only_for_a_holder_of_its_key() {
    let (target, address) = silent_port();
    target.set_nonblocking(true).unwrap();
    let request = json!({ "probe": { "peer": address, "plan": { "count": 1, "seconds": 1 } } });
    let ask = |server: &Server| {
        let mut context = Context::new()?;
        let channel = context.connect(&server.address)?;
        context.send(channel, format!("ping {request}").as_bytes())?;
        let answer = context.recv(channel)?.unwrap().to_vec();
        Ok::<_, slipring_channel::Error>(String::from_utf8(answer).unwrap())
    };
    assert!(ask(&Server::start(|command| command)).unwrap().contains("only when it has a key"));
    let fleet = Fleet::new();
    assert!(ask(&fleet.server("auto")).unwrap_err().to_string().contains("not admitted"));
    assert!(target.accept().is_err(), "a server connected for a stranger");

    let hosts = file(&format!("{address}\n127.0.0.1:1\n"));
    assert!(
        text(fleet.mesh(&hosts).env_remove("SLIPRING_KEY_FILE"), 1).contains("SLIPRING_KEY_FILE")
    );
}

#[test]
fn server_offers_metrics_on_the_port_that_it_prints() {
    let server = Server::start(|command| command.args(["--metrics", "127.0.0.1:0"]));
    let mut socket = TcpStream::connect(server.ready["metrics"].as_str().unwrap()).unwrap();
    socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200") && answer.contains("text/plain"), "{answer}");
}
