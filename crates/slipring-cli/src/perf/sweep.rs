//! The reports of several sizes, as one object or one table.

use std::fmt;

use serde::Serialize;

use super::report::Report;
use super::units::{scaled, time};
use crate::{size, text};

#[derive(Debug, Serialize)]
pub(super) struct Sweep<'a> {
    pub(super) sweep: &'a [Report],
}

/// A report's row, with the heading of each cell.
fn cells(report: &Report) -> Vec<(String, String)> {
    let mut cells = vec![
        ("size".into(), size::show(report.size)),
        ("transport".into(), report.transport_report.transport.clone()),
        ("msg/s".into(), scaled(report.msgs_per_sec).trim_end().into()),
        ("bytes/s".into(), scaled(report.bytes_per_sec()) + "B"),
    ];
    let figures = report.rtt_ns.iter().flat_map(|trips| trips.figures());
    cells.extend(figures.map(|(name, trip)| (name, time(trip))));
    cells.push(match &report.traffic.elephants {
        Some(elephants) => ("elephants".into(), scaled(elephants.bytes_per_sec) + "B/s"),
        None => ("CPU/msg".into(), time(report.cpu_ns_each())),
    });
    if report.traffic.open_loop.is_some() {
        cells.push(("rate".into(), if report.fell_behind() { "NOT KEPT" } else { "kept" }.into()));
    }
    cells
}

impl fmt::Display for Sweep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut notes = Vec::new();
        for Report { transport_report, traffic, .. } in self.sweep {
            let reason = (!transport_report.reason.is_empty())
                .then(|| format!("passed over {}", transport_report.reason));
            let traffic = traffic.summary().map(|summary| format!("traffic     {summary}"));
            for note in [Some(format!("transport   {transport_report}")), reason, traffic]
                .into_iter()
                .flatten()
            {
                if !notes.contains(&note) {
                    writeln!(f, "{}", text::plain(&note))?;
                    notes.push(note);
                }
            }
        }
        // A short RPC rate may have timed no call, and then lacks some cells.
        let rows = Vec::from_iter(self.sweep.iter().map(cells));
        let widest = rows.iter().max_by_key(|row| row.len()).into_iter().flatten();
        let header = Vec::from_iter(widest.map(|cell| cell.0.as_str()));
        let rows = rows.iter().map(|row| {
            let cell = |name: &&str| row.iter().find(|cell| cell.0 == *name);
            header.iter().map(|name| cell(name).map_or("-".into(), |cell| cell.1.clone())).collect()
        });
        write!(f, "\n{}", text::table(&header, rows).trim_end())
    }
}
