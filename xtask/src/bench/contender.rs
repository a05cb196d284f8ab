//! One short run of Slipring, or of a peer.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::shell::{Run, command};

/// What a run measured. Times are in nanoseconds.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Sample {
    /// Messages a second, or the mean round trip.
    pub(super) figure: f64,
    pub(super) p99: Option<f64>,
    /// For each message, at both ends together.
    pub(super) cpu: Option<f64>,
    pub(super) requests: Option<f64>,
    pub(super) doorbells: Option<f64>,
}

impl From<f64> for Sample {
    fn from(figure: f64) -> Self {
        Self { figure, ..Self::default() }
    }
}

/// Runs `slipring perf`, and returns its report. A word such as `NAME=VALUE` goes to its environment.
pub(super) fn report(programs: &Path, arguments: &str) -> Result<Value> {
    let (mut perf, words) = (Command::new(programs.join("slipring")), arguments.split_whitespace());
    perf.envs(words.clone().filter_map(|word| word.split_once('=')));
    let text =
        perf.args(["perf", "--json"]).args(words.filter(|word| !word.contains('='))).read()?;
    Ok(serde_json::from_str(&text)?)
}

pub(super) fn slipring(programs: &Path, arguments: &str) -> Result<Sample> {
    sample(&report(programs, arguments)?, arguments.contains("latency"))
}

/// Reads a report in the form of `slipring perf --json`.
pub(super) fn sample(report: &Value, latency: bool) -> Result<Sample> {
    let each = |key: &str| Some(report[key].as_f64()? / report["messages"].as_f64()?);
    let figure = if latency { &report["rtt_ns"]["mean"] } else { &report["msgs_per_sec"] }.as_f64();
    Ok(Sample {
        figure: figure.context("the report has no figure")?,
        p99: report["rtt_ns"]["p99"].as_f64(),
        cpu: each("cpu_seconds").map(|seconds| seconds * 1e9),
        requests: each("work_requests"),
        doorbells: each("doorbells"),
    })
}

/// Runs one of our programs that prints a single number.
pub(super) fn number(program: &Path, arguments: &str) -> Result<Sample> {
    Ok(Command::new(program).args(arguments.split(' ')).read()?.trim().parse::<f64>()?.into())
}

/// Runs a server and its client on loopback. Each command ends with its flag for the port. Returns what the client printed.
fn run_pair(server: &str, client: &str) -> Result<String> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut server = command(&format!("{server} {port}")).stdout(Stdio::null()).spawn()?;
    let listening = format!(":{port:04X} 00000000:0000 0A");
    while server.try_wait()?.is_none()
        && !std::fs::read_to_string("/proc/net/tcp")?.contains(&listening)
    {
        std::thread::sleep(Duration::from_millis(2));
    }
    let printed = command(&format!("timeout 120 {client} {port} 127.0.0.1")).read();
    if printed.is_err() {
        server.kill()?;
    }
    server.wait()?;
    printed
}

/// Like [`run_pair`], but returns the last line of numbers.
fn client_and_server(server: &str, client: &str) -> Result<Vec<f64>> {
    let numbers = |line: &str| line.split_whitespace().map(|word| word.parse().ok()).collect();
    let rows = run_pair(server, client)?.lines().filter_map(numbers).collect::<Vec<Vec<f64>>>();
    rows.into_iter().rfind(|row| !row.is_empty()).context("the peer printed no figures")
}

/// `ucx_perftest` over `sm` or `tcp`: `tag_bw`, or with `latency`, `tag_lat`.
pub(super) fn ucx(
    perftest: &Path,
    transport: &str,
    latency: bool,
    size: usize,
    [near, far]: [usize; 2],
) -> Result<Sample> {
    let (test, count) =
        if latency { ("tag_lat", 200_000) } else { ("tag_bw", 1_000_000_000 / (size + 1000)) };
    let (count, device) =
        if transport == "tcp" { (count / 20, "UCX_NET_DEVICES=lo") } else { (count, "") };
    let program =
        format!("env UCX_TLS={transport} {device} UCX_LOG_LEVEL=error {}", perftest.display());
    let client =
        format!("{program} -c {near} -f -t {test} -s {size} -n {count} -w {} -p", count / 10);
    match client_and_server(&format!("{program} -c {far} -p"), &client)?[..] {
        // It gives half a round trip, in microseconds.
        [_, _, _, one_way, ..] if latency => Ok((one_way * 2000.0).into()),
        [.., rate] => Ok(rate.into()),
        [] => bail!("ucx_perftest printed no figures"),
    }
}

/// A round trip of 64 bytes on libfabric's provider `shm` or `tcp`.
pub(super) fn fi_pingpong(provider: &str, [near, far]: [usize; 2]) -> Result<Sample> {
    let flags = if provider == "shm" { "-e rdm -I 100000" } else { "-e msg -d lo -I 10000" };
    let program =
        |cpu, port| format!("taskset -c {cpu} fi_pingpong -p {provider} {flags} -S 64 {port}");
    let printed = run_pair(&program(far, "-B"), &program(near, "-P"))?;
    // The last word but one is half a round trip, in microseconds.
    let one_way = printed.split_whitespace().nth_back(1).and_then(|word| word.parse::<f64>().ok());
    Ok((2000.0 * one_way.context("fi_pingpong printed no figure")?).into())
}

/// The device and GID that Slipring picks, for the peers to use too. A route reads "rxe0:1, GID 1 (...".
pub(super) fn device_and_gid(programs: &Path) -> Result<(String, String)> {
    let report = report(programs, "ring rate --transport verbs --count 1")?;
    let route = Vec::from_iter(report["route"].as_str().context("no route")?.split([':', ' ']));
    Ok((route[0].into(), (*route.get(3).context("no GID in the route")?).into()))
}

/// `name` is `ib_write_bw` or `ib_read_bw`.
pub(super) fn perftest(name: &str, device: &str, gid_index: &str, size: usize) -> Result<Sample> {
    let program = format!("{name} -F -D 2 -d {device} -x {gid_index} -s {size} -p");
    match client_and_server(&program, &program)?[..] {
        // Of its two rates, take the one with more digits.
        [_, _, _, mebibytes, _] if size >= 1 << 20 => {
            Ok((mebibytes * 1_048_576.0 / size as f64).into())
        }
        [_, _, _, _, millions] => Ok((millions * 1e6).into()),
        _ => bail!("{name} printed no figures"),
    }
}

pub(super) fn ibv_rc_pingpong(device: &str, gid_index: &str) -> Result<Sample> {
    let program = format!("ibv_rc_pingpong -d {device} -g {gid_index} -s 64 -n 2000 -p");
    let printed = run_pair(&program, &program)?;
    let micros = printed
        .lines()
        .find_map(|line| line.strip_suffix(" usec/iter")?.rsplit(' ').next()?.parse::<f64>().ok());
    Ok((1000.0 * micros.context("ibv_rc_pingpong printed no figure")?).into())
}
