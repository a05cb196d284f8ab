//! `slipring run`: an unmodified libibverbs program, under the host's policy.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

pub(crate) const EXAMPLES: &str = "\
The command takes this process's place, and its children are bound too. It is bound by the rules of the
cgroup that it runs in, and shows in `slipring stat`. A program can bypass this; `slipring broker` is
for those that might. It exits as the command does, with 127 if that is not found, or with 126 if it
cannot be run.

Examples:
  slipring run -- ib_write_bw --report_gbits 192.0.2.7
  sudo systemd-run --slice batch --scope slipring run -- ./train";

const LIBRARY: &str = "libslipring_preload.so";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The library to preload. By default it is beside this program, or in ../lib.
    #[arg(long, value_name = "PATH")]
    library: Option<PathBuf>,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn installed_library() -> Result<PathBuf> {
    let program = std::env::current_exe().context("finding this program")?;
    let folder = program.parent().unwrap_or(Path::new("/"));
    let places = [folder.join(LIBRARY), folder.join("../lib").join(LIBRARY)];
    places.into_iter().find(|path| path.exists()).with_context(|| {
        format!(
            "{LIBRARY} is not in {}; in a checkout of Slipring, make it with `cargo build --release -p slipring-preload` \
             and copy it there from target/release, or name it with --library",
            folder.display()
        )
    })
}

/// The loader only warns of a preloaded library that it cannot use, and the program would then run with no policy.
#[expect(unsafe_code)]
fn check_loadable(library: &Path) -> Result<()> {
    // SAFETY: loading runs the library's initialisers. It is the one that the user has chosen to run in this very
    // process, after `exec`. None of its functions is called.
    let loaded = unsafe { libloading::Library::new(library) };
    loaded
        .map(drop)
        .with_context(|| format!("{} is not a shared library for this host", library.display()))
}

pub(crate) fn run(arguments: Arguments) -> Result<ExitCode> {
    let library = arguments.library.map_or_else(installed_library, Ok)?;
    let library =
        library.canonicalize().with_context(|| format!("reading {}", library.display()))?;
    check_loadable(&library)?;
    let mut preload = library.into_os_string();
    let splits = preload.to_string_lossy().contains([' ', ':']);
    ensure!(
        !splits,
        "LD_PRELOAD cannot hold {preload:?}; move it to a path with no space or colon"
    );
    crate::policy::store()?.rules()?;

    preload
        .extend(std::env::var_os("LD_PRELOAD").into_iter().flat_map(|others| [":".into(), others]));
    let (program, rest) = arguments.command.split_first().context("no command was given")?;
    let error = Command::new(program).args(rest).env("LD_PRELOAD", preload).exec();
    eprintln!("slipring: cannot run {program:?}: {error}");
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }.into())
}
