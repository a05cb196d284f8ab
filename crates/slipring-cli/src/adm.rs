//! `slipring adm`: changing a running process.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use slipring_channel::control::{self, Action, Command, FilterRule, Process, Selector};

use crate::size;
use crate::text::{plain, table};

pub(crate) const EXAMPLES: &str = "\
`slipring stat` gives the ids of processes and channels. It exits with 3 if a channel could not be
moved, none was selected, or a poll loop is stalled and has yet to obey.

Examples:
  slipring adm 4211 get
  slipring adm 4211 set trace_every=16 slow_threshold=5ms window_bytes=4M
  slipring adm 4211 tcp --peer 192.0.2.7
  slipring adm 4211 rdma
  slipring adm 4211 filter drop --probability 0.01 --peer 192.0.2.7:7000 --for 5m
  slipring adm 4211 filter delay 20ms
  slipring adm 4211 filter clear";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The process. For root it can be in a container.
    pid: u32,
    /// Print JSON.
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Debug, clap::Subcommand)]
enum Verb {
    /// Show the live settings, or one of them. Where contexts differ, each value is given.
    Get { name: Option<String> },
    /// Change live settings. If one is refused, none changes.
    Set {
        #[arg(value_name = "NAME=VALUE", required = true, value_parser = assignment)]
        settings: Vec<(String, String)>,
    },
    /// Move channels to TCP, and keep them there.
    Tcp(Selection),
    /// Let them go back to RDMA or shared memory.
    Rdma(Selection),
    /// Inject faults into what the process sends.
    #[command(subcommand)]
    Filter(Filter),
}

#[derive(Debug, clap::Subcommand)]
enum Filter {
    /// Lose batches of messages. Each is sent again after 200 ms.
    Drop(Scope),
    /// Hold batches back.
    Delay {
        #[arg(value_parser = time)]
        time: Duration,
        #[command(flatten)]
        extent: Scope,
    },
    /// Destroy a queue pair under a batch, or the socket of a channel that uses none.
    Break(Scope),
    /// Show the rules.
    Show,
    /// Remove all rules.
    Clear,
}

#[derive(Debug, clap::Args)]
struct Selection {
    /// Only channels to this peer.
    #[arg(long, value_name = "IP[:PORT]", value_parser = peer)]
    peer: Option<(IpAddr, Option<u16>)>,
    /// Only this channel.
    #[arg(long, value_name = "ID")]
    channel: Option<u64>,
}

#[derive(Debug, clap::Args)]
struct Scope {
    #[command(flatten)]
    selection: Selection,
    /// The share of batches that it strikes, above 0 and up to 1.
    #[arg(long, default_value_t = 1.0, value_parser = probability)]
    probability: f64,
    /// How long the rule lasts, up to a day.
    #[arg(long = "for", value_name = "TIME", default_value = "1m", value_parser = time)]
    lasts: Duration,
}

fn assignment(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE, such as keepalive=5s")?;
    let (name, value) = (name.trim().replace('-', "_"), value.trim());
    let value =
        if name.ends_with("_bytes") { size::parse(value)?.to_string() } else { value.into() };
    Ok((name, value))
}

fn time(text: &str) -> Result<Duration, &'static str> {
    control::parse_time(text).ok_or("expected a time such as 20ms or 5m")
}

fn probability(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or("expected a probability above 0 and up to 1, such as 0.01")
}

fn peer(text: &str) -> Result<(IpAddr, Option<u16>), &'static str> {
    let with_port = text.parse().map(|address: SocketAddr| (address.ip(), Some(address.port())));
    with_port
        .or(text.parse().map(|ip| (ip, None)))
        .map_err(|_| "expected an address as `slipring stat` shows it, with or without its port")
}

impl Selection {
    fn selector(&self) -> Selector {
        let mut selector = Selector::default();
        (selector.ip, selector.port) =
            self.peer.map_or((None, None), |(ip, port)| (Some(ip), port));
        selector.channel = self.channel;
        selector
    }
}

impl Scope {
    fn rule(&self, action: Action) -> Command {
        let mut rule = FilterRule::new(action);
        (rule.selector, rule.probability, rule.lasts) =
            (self.selection.selector(), self.probability, self.lasts);
        Command::Filter(rule)
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (process, json) = (Process::find(arguments.pid)?, arguments.json);
    let steer = |command| steer(&process, &command, json);
    let result = match &arguments.verb {
        Verb::Get { name } => show_settings(&process, name.as_deref(), json),
        Verb::Set { settings } => steer(Command::Set(settings.clone())),
        Verb::Tcp(selection) => steer(Command::HoldOnTcp(selection.selector(), true)),
        Verb::Rdma(selection) => steer(Command::HoldOnTcp(selection.selector(), false)),
        Verb::Filter(Filter::Drop(extent)) => steer(extent.rule(Action::Drop)),
        Verb::Filter(Filter::Delay { time, extent }) => steer(extent.rule(Action::Delay(*time))),
        Verb::Filter(Filter::Break(extent)) => steer(extent.rule(Action::Break)),
        Verb::Filter(Filter::Show) => show_filter(&process, json),
        Verb::Filter(Filter::Clear) => steer(Command::ClearFilter),
    };
    result.with_context(|| format!("process {}", arguments.pid))
}

fn show_settings(process: &Process, wanted: Option<&str>, json: bool) -> Result<ExitCode> {
    let mut settings = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, value) in process.report()?.contexts.into_iter().flat_map(|context| context.settings)
    {
        settings.entry(name).or_default().insert(value);
    }
    if let Some(wanted) = wanted.map(|name| name.replace('-', "_")) {
        if !settings.contains_key(&wanted) {
            bail!(
                "{wanted} is no live setting; those are {}",
                Vec::from_iter(settings.into_keys()).join(", ")
            );
        }
        settings.retain(|name, _| *name == wanted);
    }
    if json {
        println!("{}", serde_json::json!({ "settings": settings }));
    } else {
        print!(
            "{}",
            table(
                &[],
                settings
                    .into_iter()
                    .map(|(name, values)| vec![name, Vec::from_iter(values).join(", ")])
            )
        );
    }
    Ok(ExitCode::SUCCESS)
}

fn show_filter(process: &Process, json: bool) -> Result<ExitCode> {
    match process.report()?.filter {
        rules if json => println!("{}", serde_json::json!({ "filter": rules })),
        rules if rules.is_empty() => println!("the filter is off"),
        rules => rules.iter().for_each(|rule| println!("{rule}")),
    }
    Ok(ExitCode::SUCCESS)
}

fn steer(process: &Process, command: &Command, json: bool) -> Result<ExitCode> {
    let outcome = process.steer(command)?;
    let channels =
        format!("{} channel{}", outcome.channels, if outcome.channels == 1 { "" } else { "s" });
    if json {
        println!("{}", serde_json::to_string(&outcome)?);
    } else {
        match command {
            Command::HoldOnTcp(_, true) => println!("{channels} held on TCP"),
            Command::HoldOnTcp(_, false) => println!("{channels} free to leave TCP"),
            Command::Filter(rule) => println!("{rule}; the filter now applies to {channels}"),
            Command::ClearFilter => println!("the filter is off"),
            _ => println!("set"),
        }
        outcome.refusals.iter().for_each(|refusal| println!("! {}", plain(refusal)));
        if outcome.stalled_contexts > 0 {
            println!(
                "! stalled poll loops, which will obey when they run: {}",
                outcome.stalled_contexts
            );
        }
    }
    let moved_none = matches!(command, Command::HoldOnTcp(..)) && outcome.channels == 0;
    let incomplete = moved_none || !outcome.refusals.is_empty() || outcome.stalled_contexts > 0;
    Ok(if incomplete { crate::FOUND_PROBLEM } else { 0 }.into())
}
