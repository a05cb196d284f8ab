//! Running other programs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The workspace's top folder.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// A command from words that are separated by spaces, to run in the workspace.
pub(crate) fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().expect("a command has a name"));
    // Debian keeps kmod's tools off a user's path.
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    command.args(words).current_dir(root()).env("PATH", path);
    command
}

/// `text` as one word for a POSIX shell.
pub(crate) fn quote(text: impl AsRef<Path>) -> String {
    format!("'{}'", text.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// Ways to run a command that must succeed.
pub(crate) trait Run {
    /// Shows the command, and lets it print.
    fn run(&mut self) -> Result<()>;
    /// Keeps what it prints for the error, should it fail.
    fn run_quietly(&mut self) -> Result<()>;
    /// Returns what it prints.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let name = describe(self);
        eprintln!("$ {name}");
        let status = self.status().with_context(|| format!("cannot start `{name}`"))?;
        ensure!(status.success(), "`{name}` failed with {status}");
        Ok(())
    }

    fn run_quietly(&mut self) -> Result<()> {
        let name = describe(self);
        // A pipe would stay open for as long as any process that the command leaves behind.
        let log = tempfile::NamedTempFile::new()?;
        let file = log.as_file();
        self.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?);
        let status = self.status().with_context(|| format!("cannot start `{name}`"))?;
        let printed = std::fs::read(&log)?;
        let printed = String::from_utf8_lossy(&printed);
        ensure!(status.success(), "`{name}` failed with {status}:\n{printed}");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let name = describe(self);
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start `{name}`"))?;
        ensure!(output.status.success(), "`{name}` failed with {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Cargo, set up for the optional features' build scripts.
pub(crate) fn cargo(arguments: &str) -> Command {
    let mut cargo = command(&format!("cargo {arguments}"));
    // The bindgen inside rdma-sys fails on newer versions.
    let libclang = Path::new("/usr/lib/llvm-14/lib");
    if libclang.exists() && std::env::var_os("LIBCLANG_PATH").is_none() {
        cargo.env("LIBCLANG_PATH", libclang);
    }
    cargo.env("CMAKE", root().join("xtask/src/configure_only.sh"));
    cargo
}

/// The same command in the workspace, with about a tenth of the usual claim on a CPU.
pub(crate) fn with_low_priority(original: &Command) -> Command {
    let mut nice = command("nice -n 10");
    nice.arg(original.get_program()).args(original.get_args());
    nice.envs(original.get_envs().filter_map(|(name, value)| Some((name, value?))));
    nice
}

/// A program that cargo has built.
#[derive(Debug)]
pub(crate) struct Artifact {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) package_folder: PathBuf,
    pub(crate) is_test: bool,
}

/// Runs a cargo command that builds, and lists the programs that it made.
pub(crate) fn build(arguments: &str) -> Result<Vec<Artifact>> {
    eprintln!("$ cargo {arguments}");
    let messages = cargo(arguments).arg("--message-format=json-render-diagnostics").read()?;
    let artifacts = messages.lines().filter_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        Some(Artifact {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            package_folder: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
            is_test: message["profile"]["test"].as_bool()?,
        })
    });
    Ok(artifacts.collect())
}

/// Builds one program for release, and returns its path.
pub(crate) fn build_release(name: &str, selection: &str) -> Result<PathBuf> {
    Ok(path_of(&build(&format!("build --release --bin {name} {selection}"))?, name)?.into())
}

pub(crate) fn path_of<'a>(artifacts: &'a [Artifact], name: &str) -> Result<&'a Path> {
    let program = artifacts.iter().find(|artifact| artifact.name == name);
    Ok(&program.with_context(|| format!("cargo did not build {name}"))?.path)
}
