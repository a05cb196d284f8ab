//! Tokio's own tests of its TCP types, with ours swapped in. They come from its package, and are changed only in their imports.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{Artifact, Run, build, cargo, command, quote, root};
use crate::vm::Guests;

/// The files that cannot be built, with the reason.
const UNBUILT: [(&str, &str); 3] = [
    ("tcp_accept_ready", "they look into the socket through its raw descriptor"),
    ("tcp_into_std", "it takes the raw socket out of a stream"),
    ("tcp_socket", "they test `TcpSocket`, a raw descriptor that is not yet connected"),
];

/// The tests that have a plain socket at the other end, by file.
const PLAIN_PEER: [(&str, &str); 4] = [
    ("tcp_into_split", "reunite"),
    ("tcp_into_split", "drop_write"),
    ("tcp_peek", "peek"),
    ("tcp_split", "split"),
];

const MANIFEST: &str = r#"
[package]
name = "swapped"
edition = "2021"

[workspace]

[features]
default = ["full", "io-util", "macros", "net", "rt"]
full = []
io-util = []
macros = []
net = []
rt = []

[dependencies]
futures = "0.3"
slipring = { path = "../../crates/slipring" }
tokio = { version = "1", features = ["full"] }
tokio-stream = "0.1"
tokio-test = "0.4"

[profile.dev]
debug = false
"#;

pub(crate) fn run() -> Result<()> {
    let tests = build_tests()?;
    UNBUILT.iter().for_each(|(file, why)| println!("Left out {file}: {why}."));
    for (file, test) in PLAIN_PEER {
        println!("Left out {file}::{test}: it has a plain socket at the other end.");
    }
    for transport in ["shm", "tcp"] {
        command("bash -ec").arg(script(&tests, transport)).run()?;
    }
    Guests { count: 1, seconds: 900 }.run(&script(&tests, "verbs"))
}

/// Where cargo has unpacked the version of tokio that we build with.
fn tokio_folder() -> Result<PathBuf> {
    let metadata: serde_json::Value =
        serde_json::from_str(&cargo("metadata --locked --format-version 1").read()?)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let tokio = packages.find(|package| package["name"] == "tokio");
    let manifest = tokio
        .and_then(|package| package["manifest_path"].as_str())
        .context("cargo lists no tokio")?;
    Ok(Path::new(manifest).with_file_name(""))
}

fn build_tests() -> Result<Vec<Artifact>> {
    let package = root().join("target/tokio-suite");
    ["src", "tests"].iter().try_for_each(|folder| fs::create_dir_all(package.join(folder)))?;
    fs::write(package.join("Cargo.toml"), MANIFEST)?;
    fs::copy(root().join("Cargo.lock"), package.join("Cargo.lock"))?;
    fs::write(
        package.join("src/lib.rs"),
        "pub use slipring::{Listener as TcpListener, Stream as TcpStream};",
    )?;
    for entry in fs::read_dir(tokio_folder()?.join("tests"))? {
        let path = entry?.path();
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        if name.starts_with("tcp_") && UNBUILT.iter().all(|(file, _)| *file != name) {
            let source = fs::read_to_string(&path)?;
            ensure!(source.contains("use tokio::net::"), "{name} names no type to swap");
            let swapped = source.replace("use tokio::net::", "use swapped::");
            fs::write(package.join(format!("tests/{name}.rs")), swapped)?;
        }
    }
    let mut tests = build("test --no-run --tests --manifest-path target/tokio-suite/Cargo.toml")?;
    tests.retain(|test| test.name.starts_with("tcp_"));
    ensure!(!tests.is_empty(), "tokio's package has no tests of TCP");
    Ok(tests)
}

/// Runs all files, and fails at the end if any did.
fn script(tests: &[Artifact], transport: &str) -> String {
    let mut script = format!("export SLIPRING_TRANSPORT={transport}\n");
    for Artifact { name, path, .. } in tests {
        let skipped = PLAIN_PEER.iter().filter(|(file, _)| file == name);
        let skipped = String::from_iter(skipped.map(|(_, test)| format!(" --skip {test}")));
        script += &format!(
            "echo {name} on {transport}\ntimeout 120 {} --quiet --exact{skipped} || failed+=' {name}'\n",
            quote(path)
        );
    }
    script + "[ -z \"${failed-}\" ] || { echo \"tests failed in:$failed\"; exit 1; }\n"
}
