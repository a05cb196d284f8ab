//! `slipring completions`: scripts for shells.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

pub(crate) const EXAMPLES: &str = "\
Examples:
  source <(slipring completions bash)
  slipring completions zsh > ~/.zfunc/_slipring
  slipring completions fish > ~/.config/fish/completions/slipring.fish";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The shell to complete in.
    shell: Shell,
    /// Print one JSON object that holds the script.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(&Arguments { shell, json }: &Arguments) -> Result<()> {
    // The generator panics if it cannot write, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Command::command(), "slipring", &mut script);
    let mut text = String::from_utf8(script)?;
    if json {
        text = format!("{}\n", serde_json::json!({ "shell": shell.to_string(), "script": text }));
    }
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
