//! Flow completion times: spraying packets, against one hashed path a flow.

use crate::adapter::PACKET_NANOS;
use crate::leaf_spine::{self, Demand, HOSTS, HOSTS_PER_LEAF, LEAVES, Routing, SPINES};
use crate::table;
use slipring_plot::{Mark, Panel, Series};

/// Sizes are log-uniform from one packet to this.
const LARGEST_PACKETS: f64 = 4096.0;
const FLOWS: usize = 10_000;
const LOAD_PERCENTS: [f64; 4] = [20.0, 40.0, 60.0, 80.0];
/// By how much spraying cut the mean and the p99 on the paper's dragonfly, at a load that we do not
/// know.
const PUBLISHED_CUTS: [(&str, f64); 2] = [("Mean", 28.1), ("p99", 48.2)];

/// Poisson arrivals between random hosts of different leaves, offering `load` of the hosts' rate.
fn workload(count: usize, load: f64, seed: u64) -> Vec<Demand> {
    let mut random = fastrand::Rng::with_seed(seed);
    let sizes = Vec::from_iter((0..count).map(|_| LARGEST_PACKETS.powf(random.f64()) as u32));
    let mean_packets = sizes.iter().copied().map(f64::from).sum::<f64>() / count as f64;
    let mean_gap = mean_packets * PACKET_NANOS as f64 / (load * HOSTS as f64);
    let mut start = 0.0;
    let demand = |packets| {
        start -= mean_gap * (1.0 - random.f64()).ln();
        let source = random.usize(..HOSTS);
        let leaf = (source / HOSTS_PER_LEAF + random.usize(1..LEAVES)) % LEAVES;
        let destination = leaf * HOSTS_PER_LEAF + random.usize(..HOSTS_PER_LEAF);
        Demand { start: start as u64, source, destination, packets, spine: random.usize(..SPINES) }
    };
    sizes.into_iter().map(demand).collect()
}

struct Outcome {
    /// The mean and the p99 of the completion times.
    micros: [f64; 2],
    resent_percent: f64,
}

/// The first and last tenth of the flows meet a fabric that is filling or draining, so they are not
/// counted.
fn simulate(demands: &[Demand], routing: Routing) -> Outcome {
    let (times, transmitted) = leaf_spine::run(demands, routing);
    let edge = times.len() / 10;
    let mut times = times[edge..times.len() - edge].to_vec();
    times.sort_unstable();
    let mean = times.iter().sum::<u64>() as f64 / times.len() as f64;
    let p99 = times[(times.len() * 99).div_ceil(100) - 1] as f64;
    let needed: f64 = demands.iter().map(|demand| f64::from(demand.packets)).sum();
    Outcome {
        micros: [mean / 1000.0, p99 / 1000.0],
        resent_percent: 100.0 * (transmitted as f64 / needed - 1.0),
    }
}

pub(crate) fn report(seed: u64) -> Vec<Panel> {
    let columns = [
        "Load",
        "Mean, hashed",
        "Mean, sprayed",
        "Cut",
        "p99, hashed",
        "p99, sprayed",
        "Cut",
        "Resent",
    ];
    table::start("Flow completion time in µs, simulated", &columns);
    let mut times =
        ["Mean, hashed", "Mean, sprayed", "p99, hashed", "p99, sprayed"].map(Series::new);
    let mut cuts = PUBLISHED_CUTS.map(|(name, cut)| Series {
        published: Some(Mark { at: (90.0, cut), text: format!("{cut}%") }),
        ..Series::new(name)
    });
    for load in LOAD_PERCENTS {
        let demands = workload(FLOWS, load / 100.0, seed);
        let hashed = simulate(&demands, Routing::Hashed);
        let sprayed = simulate(&demands, Routing::Sprayed);
        let mut cells = vec![format!("{load}%")];
        for (measure, cuts) in cuts.iter_mut().enumerate() {
            let (before, after) = (hashed.micros[measure], sprayed.micros[measure]);
            let cut = 100.0 * (1.0 - after / before);
            cells.extend([format!("{before:.1}"), format!("{after:.1}"), format!("{cut:.1}%")]);
            times[2 * measure].points.push((load, before));
            times[2 * measure + 1].points.push((load, after));
            cuts.points.push((load, cut));
        }
        cells.push(format!("{:.2}%", sprayed.resent_percent));
        table::row(cells);
    }
    let [mean, p99] = PUBLISHED_CUTS.map(|(_, cut)| format!("{cut}%"));
    table::row(["published", "", "", &mean, "", "", &p99, ""].map(str::to_owned));

    let panel = |title: &str, y_title, series: Vec<Series>| Panel {
        title: format!("{title} (simulated)"),
        x: ("Load (%)", 10.0..105.0),
        x_label: |load| format!("{load}"),
        y: (y_title, Series::y_range(&series)),
        y_label: |value| format!("{value}"),
        series,
    };
    vec![
        panel("Flow completion time", "µs", times.into()),
        panel("What spraying saves", "Cut (%); the published load is unknown", cuts.into()),
    ]
}
