//! The tests, examples and other programs that cargo has built for testing.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{SELECTION, require_packages};
use crate::shell::{Artifact, Run, build, quote};
use crate::vm::Guests;

/// A build of [`SELECTION`], which keeps its debug assertions.
pub(crate) struct Programs {
    built: Vec<Artifact>,
    /// The tests of `slipring-verbs` with its libraries linked, if they were asked for.
    linked_tests: Vec<Artifact>,
}

impl Programs {
    pub(crate) fn build() -> Result<Self> {
        require_packages()?;
        Self::build_selection(SELECTION)
    }

    /// Builds other packages or features, or for another target.
    pub(super) fn build_selection(selection: &str) -> Result<Self> {
        let built = build(&format!("build --locked --lib --tests --examples {selection}"))?;
        Ok(Self { built, linked_tests: Vec::new() })
    }

    pub(super) fn with_linked_tests(self) -> Result<Self> {
        let linked_tests = build("test --no-run --package slipring-verbs --features rdma-sys")?;
        Ok(Self { linked_tests, ..self })
    }

    pub(crate) fn tests(&self) -> impl Iterator<Item = &Artifact> {
        self.built.iter().filter(|program| program.is_test)
    }

    pub(super) fn linked_tests(&self) -> &[Artifact] {
        &self.linked_tests
    }

    /// The examples that need no input.
    pub(super) fn examples(&self) -> Result<Vec<&Artifact>> {
        let examples = Vec::from_iter(self.built.iter().filter(|program| {
            program.path.with_file_name("").ends_with("examples") && program.name != "lines"
        }));
        ensure!(!examples.is_empty(), "no example was built");
        Ok(examples)
    }

    /// Where a program is that is no test.
    pub(crate) fn path(&self, name: &str) -> Result<&Path> {
        let program = self.built.iter().find(|program| !program.is_test && program.name == name);
        Ok(&program.with_context(|| format!("cargo did not build {name}"))?.path)
    }

    /// The same, as a word for a shell.
    pub(crate) fn quoted(&self, name: &str) -> Result<String> {
        self.path(name).map(quote)
    }

    /// Runs a script in guests that have this build's `slipring` on their path.
    pub(crate) fn run_in(&self, guests: Guests, script: &str) -> Result<()> {
        guests.run_with(self.path("slipring")?, script)
    }
}

/// The names of the tests in `program` that `flags` select. With no flag, that includes the ignored ones.
pub(super) fn test_names(program: &Artifact, flags: &[&str]) -> Result<Vec<String>> {
    let listed = Command::new(&program.path).arg("--list").args(flags).read()?;
    Ok(listed.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}
