//! Keys and rules that cannot be used refuse, and a sandbox with neither refuses nothing.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use slipring_channel::sim::{Profile, Simulation};
use slipring_channel::{Config, Context, Event, Key, Options};
use slipring_link::{Link, Listener};
use slipring_soft::sim::Network;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Net, OURS, Peer, SHM, TCP, hear, runtime};
use crate::sandbox;

suite! {
    tests: [
        default_options_admit_only_holders_of_the_key_file on OURS,
        default_config_admits_only_holders_of_the_key_file on OURS,
        unusable_key_refuses_to_bind_and_to_connect on [TCP],
        simulation_ignores_the_key_file on [SHM],
        key_in_a_pipe_serves_every_connection on [TCP],
        shared_comment_admits_nobody on OURS,
        key_file_that_goes_bad_admits_nobody_until_it_is_mended on OURS,
        unusable_rules_refuse_to_bind_and_to_connect on OURS,
        rules_that_go_bad_refuse_new_connections_and_keep_open_ones on OURS,
        sandbox_that_hides_files_or_unix_sockets_fails_no_connection on [TCP],
        process_that_can_start_no_thread_connects_and_meets_new_rules on OURS,
    ],
    roles: [
        default_channel_server,
        default_link_server,
        dial_from_sandbox,
        dial_when_told,
        echo_server,
        link_with_no_thread,
        simulate,
        try_every_entry,
    ],
}

const KEY_FILE: &str = "SLIPRING_KEY_FILE";
const POLICY: &str = "SLIPRING_POLICY";
const SECRET: &str = "Zm9yIHRoZXNlIHRlc3RzIG9ubHk=";
const OTHER_SECRET: &str = "YW5kIHRoaXMgb25lIGFzIHdlbGw=";

fn start(net: Net, role: &str, (variable, value): (&str, impl AsRef<OsStr>)) -> Peer {
    let mut command = Peer::command(net, role, &[]);
    command.env(variable, value);
    Peer::spawn(command)
}

fn file_with(contents: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

fn key(secret: &str) -> Key {
    Key::new(secret.as_bytes()).unwrap()
}

fn options(net: Net) -> Options {
    let Net::Ours(transport) = net else { panic!("tokio's sockets have no options") };
    Options::default().transport(transport)
}

fn outcome<T>(result: Result<T, impl ToString>) -> String {
    result.map_or_else(|error| error.to_string(), |_| "ok".into())
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{text:?} does not say {words:?}");
}

async fn echo(stream: &mut slipring::Stream) -> std::io::Result<()> {
    stream.write_u8(7).await?;
    assert_eq!(stream.read_u8().await?, 7);
    Ok(())
}

/// Whether a new connection carries a byte there and back, or else why not.
async fn visit(builder: slipring::Builder, address: &str) -> String {
    outcome(async { echo(&mut builder.connect(address).await?).await }.await)
}

/// Visits until the outcome changes, since a process takes up to a second to notice a change of a file.
async fn first_change(builder: slipring::Builder, address: &str, from: &str) -> String {
    loop {
        let outcome = visit(builder.clone(), address).await;
        if outcome != from {
            return outcome;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn echo_server(net: Net, _: &[String]) {
    runtime().block_on(async {
        let listener = net.builder().bind("127.0.0.1:0").await.unwrap();
        println!("{}", listener.local_addr().unwrap());
        loop {
            let (mut stream, _) = listener.accept().await.unwrap();
            tokio::spawn(async move {
                while let Ok(byte) = stream.read_u8().await
                    && stream.write_u8(byte).await.is_ok()
                {}
            });
        }
    })
}

fn dial_when_told(net: Net, _: &[String]) {
    runtime().block_on(async { println!("{}", visit(net.builder(), &hear().await).await) });
}

fn default_link_server(net: Net, _: &[String]) {
    let mut listener = Listener::bind_with("127.0.0.1:0", &options(net)).unwrap();
    println!("{}", listener.local_addr());
    let mut links = Vec::new();
    loop {
        links.push(listener.accept().unwrap());
    }
}

async fn default_options_admit_only_holders_of_the_key_file(net: Net) {
    let file = file_with(SECRET);
    let mut server = start(net, "default_link_server", (KEY_FILE, file.path()));
    let address = server.line().await;
    let connect = |options| outcome(Link::connect_with(&address, &options));
    assert_says(&connect(options(net)), "the peer has a key and we have none");
    assert_eq!(connect(options(net).key(key(SECRET))), "ok");
}

fn default_channel_server(net: Net, _: &[String]) {
    let transport = options(net).required_transport();
    let config = Config::default().options(|options| options.transport(transport));
    let mut context = Context::with(&config).unwrap();
    println!("{}", context.listen("127.0.0.1:0").unwrap());
    loop {
        context.accept().unwrap();
    }
}

async fn default_config_admits_only_holders_of_the_key_file(net: Net) {
    let file = file_with(SECRET);
    let mut server = start(net, "default_channel_server", (KEY_FILE, file.path()));
    let address = server.line().await;
    assert_says(&outcome(net.connect(&address).await), "the peer has a key and we have none");
    assert_eq!(outcome(net.builder().key(key(SECRET)).connect(&address).await), "ok");
}

/// Prints how each of five ways to bind or connect ends, and then whether there is a key.
fn try_every_entry(net: Net, _: &[String]) {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    println!("{}", outcome(Listener::bind_with("127.0.0.1:0", &options(net))));
    println!("{}", outcome(Link::connect_with(address, &options(net))));
    println!("{}", outcome(Context::with(&Config::default())));
    runtime().block_on(async {
        println!("{}", outcome(net.builder().bind("127.0.0.1:0").await));
        println!("{}", outcome(net.builder().connect(address).await));
    });
    println!("{}", Options::default().has_key());
}

async fn assert_every_entry_says(peer: &mut Peer, words: &str) {
    for _ in 0..5 {
        assert_says(&peer.line().await, words);
    }
}

async fn unusable_key_refuses_to_bind_and_to_connect(net: Net) {
    let (comment, short) = (file_with("# the shared key of the cluster\n"), file_with("\nshort"));
    for (path, why) in [
        (Path::new(""), "SLIPRING_KEY_FILE is empty"),
        (Path::new("/no/such/key"), "/no/such/key: No such file"),
        (Path::new("/"), "Is a directory"),
        (comment.path(), "it has comments, but no key"),
        (short.path(), "on line 2, the key's length in bytes is 5"),
    ] {
        let mut peer = start(net, "try_every_entry", (KEY_FILE, path));
        assert_every_entry_says(&mut peer, why).await;
        assert_eq!(peer.line().await, "true");
    }
}

fn simulate(_: Net, _: &[String]) {
    let profiles = [Profile::roce(), Profile::roce()];
    println!("{}", outcome(Link::simulated(&Network::new(1), profiles, &Options::default())));
    let simulation = Simulation::new(1);
    let [mut client, mut server] =
        [(); 2].map(|()| simulation.process(None).context(&Config::default()).unwrap());
    client.connect(server.listen("10.0.0.1:7000").unwrap()).unwrap();
    let event = loop {
        server.poll().unwrap();
        if let Some(event) = client.poll().unwrap() {
            break event;
        }
        simulation.step();
        simulation.advance(Duration::from_micros(50));
    };
    println!("{}", matches!(event, Event::Connected(_)));
}

async fn simulation_ignores_the_key_file(net: Net) {
    let mut peer = start(net, "simulate", (KEY_FILE, "/no/such/key"));
    assert_eq!([peer.line().await, peer.line().await], ["ok", "true"]);
}

async fn key_in_a_pipe_serves_every_connection(net: Net) {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("key");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
    let mut server = start(net, "echo_server", (KEY_FILE, &pipe));
    tokio::task::spawn_blocking(|| fs::write(pipe, SECRET)).await.unwrap().unwrap();
    let address = server.line().await;
    for _ in 0..2 {
        assert_eq!(visit(net.builder().key(key(SECRET)), &address).await, "ok");
    }
}

async fn shared_comment_admits_nobody(net: Net) {
    let commented = |secret| file_with(&format!("# the shared key of the cluster\n{secret}\n"));
    let (right, wrong) = (commented(SECRET), commented(OTHER_SECRET));
    let mut server = start(net, "echo_server", (KEY_FILE, right.path()));
    let address = server.line().await;
    for (file, words) in [(&wrong, "the keys differ"), (&right, "ok")] {
        let mut client = start(net, "dial_when_told", (KEY_FILE, file.path()));
        client.tell(&address).await;
        assert_says(&client.line().await, words);
    }
}

async fn key_file_that_goes_bad_admits_nobody_until_it_is_mended(net: Net) {
    let file = file_with(SECRET);
    let mut server = start(net, "echo_server", (KEY_FILE, file.path()));
    let (address, holder) = (server.line().await, net.builder().key(key(SECRET)));
    let mut open = holder.connect(&address).await.unwrap();
    let spoilers: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, format!("# revoked: {SECRET}")).unwrap(),
        |path| File::create(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap(),
    ];
    for spoil in spoilers {
        spoil(file.path());
        assert_says(&first_change(holder.clone(), &address, "ok").await, "cannot use its key file");
        assert_says(&visit(net.builder(), &address).await, "we have none");
        echo(&mut open).await.unwrap();
        fs::write(&file, SECRET).unwrap();
        assert_eq!(visit(holder.clone(), &address).await, "ok");
    }
}

const MISSPELT_RULES: &str = r#"{"version":1,"groups":{"/":{"budget":1,"denny":["127.0.0.1"]}}}"#;

async fn unusable_rules_refuse_to_bind_and_to_connect(net: Net) {
    let folder = tempfile::tempdir().unwrap();
    let rules = folder.path().join("rules.json");
    for (text, why) in [("{", "rules.json: EOF"), (MISSPELT_RULES, "unknown field `denny`")] {
        fs::write(&rules, text).unwrap();
        let mut peer = start(net, "try_every_entry", (POLICY, folder.path()));
        assert_every_entry_says(&mut peer, why).await;
    }
    let mut peer = start(net, "try_every_entry", (POLICY, &rules));
    assert_every_entry_says(&mut peer, "Not a directory").await;
}

async fn rules_that_go_bad_refuse_new_connections_and_keep_open_ones(net: Net) {
    let folder = tempfile::tempdir().unwrap();
    let rules = folder.path().join("rules.json");
    let mut server = start(net, "echo_server", (POLICY, folder.path()));
    let address = server.line().await;
    let mut open = net.builder().connect(&address).await.unwrap();
    echo(&mut open).await.unwrap();

    fs::write(&rules, MISSPELT_RULES).unwrap();
    first_change(net.builder(), &address, "ok").await;
    echo(&mut open).await.unwrap();
    fs::remove_file(&rules).unwrap();
    assert_eq!(visit(net.builder(), &address).await, "ok");
}

/// Connects with the defaults from within a sandbox.
fn dial_from_sandbox(_: Net, arguments: &[String]) {
    let [denied, address] = arguments else { panic!("{arguments:?}") };
    let runtime = runtime();
    match denied.as_str() {
        "files" => sandbox::deny_files(),
        _ => sandbox::deny_unix_sockets(),
    }
    println!("{}", runtime.block_on(visit(slipring::Builder::new(), address)));
}

async fn sandbox_that_hides_files_or_unix_sockets_fails_no_connection(net: Net) {
    let mut server = Peer::start(net, "echo_server", &[]);
    let address = server.line().await;
    for denied in ["files", "unix sockets"] {
        let mut client = Peer::start(net, "dial_from_sandbox", &[&denied, &address]);
        assert_eq!(client.line().await, "ok", "{denied}");
    }
}

fn link_with_no_thread(net: Net, _: &[String]) {
    sandbox::deny_threads();
    for address in std::io::stdin().lines() {
        println!("{}", outcome(Link::connect_with(address.unwrap(), &options(net))));
    }
}

async fn process_that_can_start_no_thread_connects_and_meets_new_rules(net: Net) {
    let folder = tempfile::tempdir().unwrap();
    let mut server = Peer::start(net, "default_link_server", &[]);
    let mut client = start(net, "link_with_no_thread", (POLICY, folder.path()));
    let address = server.line().await;
    client.tell(&address).await;
    assert_eq!(client.line().await, "ok");
    fs::write(folder.path().join("rules.json"), MISSPELT_RULES.replace("denny", "deny")).unwrap();
    client.tell(&address).await;
    assert_says(&client.line().await, "the policy denied");
}
