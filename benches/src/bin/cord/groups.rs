//! Judges and plots the experiment with two cgroups.
//!
//! Its log has a line `phase A B` when the rules change, where each is `none`, `each:MBIT` or `all:MBIT`. A line
//! `counts SECONDS A:BYTES A:BYTES … B:BYTES` gives what each process has sent so far.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use slipring_plot::{Panel, Series};

/// A rule reaches a process within a second, so a phase is judged from then on.
const SETTLING_SECONDS: f64 = 1.0;

struct Counts {
    seconds: f64,
    bytes: [Vec<f64>; 2],
}

impl Counts {
    fn read<'a>(mut words: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut counts = Self { seconds: words.next()?.parse().ok()?, bytes: Default::default() };
        for word in words {
            let (group, bytes) = word.split_once(':')?;
            counts.bytes[usize::from(group == "B")].push(bytes.parse().ok()?);
        }
        Some(counts)
    }

    /// Those of a group's processes since `before`, in Mbit/s.
    fn rates(&self, before: &Self, group: usize) -> Vec<f64> {
        let pairs = self.bytes[group].iter().zip(&before.bytes[group]);
        pairs.map(|(now, then)| (now - then) * 8e-6 / (self.seconds - before.seconds)).collect()
    }
}

/// Prints the counts now, and every two seconds for that long.
pub(crate) fn count(seconds: u32) -> Result<()> {
    for round in 0..=seconds / 2 {
        std::thread::sleep(Duration::from_secs(if round == 0 { 0 } else { 2 }));
        let (before, processes) =
            (SystemTime::UNIX_EPOCH.elapsed()?, slipring_policy::traffic::read());
        let time = (before + SystemTime::UNIX_EPOCH.elapsed()?) / 2;
        let words = processes
            .iter()
            .map(|process| format!("{}:{}", &process.cgroup.to_string()[1..], process.bytes));
        println!("counts {:.3} {}", time.as_secs_f64(), Vec::from_iter(words).join(" "));
    }
    Ok(())
}

fn judge(rule: &str, rates: &[f64]) -> String {
    let (sum, squares) =
        (rates.iter().sum::<f64>(), rates.iter().map(|rate| rate * rate).sum::<f64>());
    let (jain, worst) =
        (
            sum * sum / squares / rates.len() as f64,
            |a: f64, b: f64| if b.abs() > a.abs() { b } else { a },
        );
    let limit =
        rule.split_once(':').and_then(|(kind, limit)| Some((kind, limit.parse::<f64>().ok()?)));
    let (rule, error) = match limit {
        Some(("each", limit)) => {
            (format!("{limit} each"), rates.iter().map(|rate| rate / limit - 1.0).fold(0.0, worst))
        }
        Some((_, limit)) => (format!("{limit} in all"), sum / limit - 1.0),
        None => return format!("none | {sum:.1} | {jain:.3}"),
    };
    format!("{rule} | {sum:.1}, {:+.1}% | {jain:.3}", 100.0 * error)
}

pub(crate) fn run(plot: &Path) -> Result<()> {
    let mut phases = Vec::<(Vec<String>, Vec<Counts>)>::new();
    for line in std::io::stdin().lines() {
        let line = line?;
        let mut words = line.split_whitespace();
        match (words.next(), phases.last_mut()) {
            (Some("phase"), _) => phases.push((words.map(String::from).collect(), Vec::new())),
            (Some("counts"), Some((_, all))) => {
                all.push(Counts::read(words).with_context(|| line.clone())?)
            }
            _ => {}
        }
    }
    println!(
        "\n| A's limit, Mbit/s | A's rate, and worst error | Jain | B's limit | B's rate, and worst error | Jain |\n|---|---|---|---|---|---|"
    );
    for (rules, all) in &phases {
        let settled = all.iter().find(|counts| counts.seconds >= all[0].seconds + SETTLING_SECONDS);
        let (first, last) = settled.zip(all.last()).context("a phase is too short")?;
        let cells =
            rules.iter().zip(0..2).map(|(rule, group)| judge(rule, &last.rates(first, group)));
        println!("| {} |", Vec::from_iter(cells).join(" | "));
    }

    let all = Vec::from_iter(phases.iter().flat_map(|(_, all)| all));
    let (start, end) = all
        .first()
        .zip(all.last())
        .map(|(a, b)| (a.seconds, b.seconds))
        .context("the log is empty")?;
    let series = |name, group, pick: fn(Vec<f64>) -> Option<f64>| {
        let spans =
            all.windows(2).filter(|pair| pair[1].seconds > pair[0].seconds + SETTLING_SECONDS);
        let points = spans.filter_map(|pair| {
            Some((pair[1].seconds - start, pick(pair[1].rates(pair[0], group))?))
        });
        Series { points: points.collect(), ..Series::new(name) }
    };
    let panel = |title: &str, series: Vec<Series>| Panel {
        title: title.into(),
        x: ("Seconds", 0.0..end - start),
        x_label: |x| format!("{x:.0}"),
        y: ("Mbit/s, emulated", Series::y_range(&series)),
        y_label: |y| format!("{y:.0}"),
        series,
    };
    let sum = |rates: Vec<f64>| Some(rates.iter().sum());
    let most = |rates: Vec<f64>| rates.into_iter().reduce(f64::max);
    let least = |rates: Vec<f64>| rates.into_iter().reduce(f64::min);
    let groups = vec![series("A: 1 queue pair each", 0, sum), series("B: 64 each", 1, sum)];
    let processes = vec![
        series("A's fastest", 0, most),
        series("B's fastest", 1, most),
        series("A's slowest", 0, least),
        series("B's slowest", 1, least),
    ];
    slipring_plot::write(plot, &[panel("Each group", groups), panel("Its processes", processes)])
}
