//! Reports as SVG: a sweep against size, and a single run as the distribution of its trips.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::job::Test;
use super::report::Report;
use super::trips::MAX_PERCENTILES;
use super::units::{scaled, time};
use crate::{size, text};

const WIDTH: u32 = 900;
const HEADING_HEIGHT: u32 = 80;
const PANEL_HEIGHT: u32 = 400;
/// What fits in the width.
const MAX_HEADING_CHARS: usize = 120;
const FONT: (&str, u32) = ("sans-serif", 15);
/// For the mean, the percentiles and the maximum.
const COLOURS: [RGBColor; MAX_PERCENTILES + 2] = [
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(120, 94, 240),
    RGBColor(140, 86, 75),
    RGBColor(128, 128, 128),
];

/// Its name, and the label of a value.
type Axis = (&'static str, fn(f64) -> String);

/// The y axis is logarithmic. The x axis has its labels at whole numbers.
struct Panel {
    x: Axis,
    y: Axis,
    series: Vec<(String, Vec<(f64, f64)>)>,
    has_dots: bool,
}

/// Fails if `path` cannot be written, and leaves it as it was.
pub(super) fn check(path: &Path) -> Result<()> {
    let tried = match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            File::options().write(true).open(path).map(drop)
        }
        Err(error) => Err(error),
    };
    tried.with_context(|| format!("--plot {} cannot be written", path.display()))
}

pub(super) fn write(path: &Path, title: &str, reports: &[Report]) -> Result<()> {
    let written = render(title, reports).and_then(|svg| Ok(fs::write(path, svg)?));
    written.with_context(|| format!("--plot {}", path.display()))
}

fn against_size(reports: &[Report]) -> Vec<Panel> {
    // An empty message has no logarithm, so it stands one step to the left of one byte.
    let place = |report: &Report| (report.size as f64).max(0.5).log2();
    let x: Axis = ("message size", |x| size::show(x.exp2() as usize));
    let panel = |y, series| Panel { x, y, series, has_dots: true };
    if reports[0].test == Test::Rate {
        let line = |value: fn(&Report) -> f64| {
            vec![(String::new(), reports.iter().map(|run| (place(run), value(run))).collect())]
        };
        return vec![
            panel(("messages a second", scaled), line(|run| run.msgs_per_sec)),
            panel(("bytes a second", |y| scaled(y) + "B"), line(Report::bytes_per_sec)),
        ];
    }
    let mut series = Vec::new();
    for report in reports {
        let figures = report.rtt_ns.iter().flat_map(|trips| trips.figures());
        for (index, (name, trip)) in figures.enumerate() {
            if index == series.len() {
                series.push((name, Vec::new()));
            }
            series[index].1.push((place(report), trip));
        }
    }
    vec![panel((reports[0].trip_name(), time), series)]
}

/// Each step to the right is another nine, which gives the tail most of the room.
fn distribution(report: &Report) -> Result<Panel> {
    let histogram = &report.rtt_ns.as_ref().context("no message was timed")?.histogram;
    let nines = (histogram.len() as f64).log10().max(1.0);
    let points = (0..=400).map(|step| nines * f64::from(step) / 400.0);
    let mut points = Vec::from_iter(
        points.map(|x| (x, histogram.value_at_quantile(1.0 - 10f64.powf(-x)) as f64)),
    );
    points.push((nines, histogram.max() as f64));
    let percent = |x: f64| {
        let decimals = (x as usize).saturating_sub(2);
        format!("{:.decimals$}%", 100.0 - 10f64.powf(2.0 - x))
    };
    Ok(Panel {
        x: ("percentile", percent),
        y: (report.trip_name(), time),
        series: vec![(String::new(), points)],
        has_dots: false,
    })
}

pub(super) fn render(title: &str, reports: &[Report]) -> Result<String> {
    let panels = match reports {
        [one] => vec![distribution(one)?],
        _ => against_size(reports),
    };
    let mut svg = String::new();
    {
        let height = HEADING_HEIGHT + PANEL_HEIGHT * panels.len() as u32;
        let root = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        root.fill(&WHITE)?;
        let (heading, body) = root.split_vertically(HEADING_HEIGHT);
        let [ways, load] = conditions(reports);
        for (line, top, points) in [(title, 12, 20), (&ways, 40, FONT.1), (&load, 60, FONT.1)] {
            // The backend escapes markup, but XML has no way to write these two characters.
            let line = text::plain(line).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
            let line = String::from_iter(line.chars().take(MAX_HEADING_CHARS));
            heading.draw(&Text::new(line, (16, top), (FONT.0, points)))?;
        }
        for (area, panel) in body.split_evenly((panels.len(), 1)).iter().zip(&panels) {
            draw(area, panel)?;
        }
        root.present()?;
    }
    Ok(svg)
}

/// What a reader must know to trust the plot: how the messages travelled, and the load.
fn conditions(reports: &[Report]) -> [String; 2] {
    let (mut ways, mut parts) = (Vec::new(), Vec::new());
    if reports.iter().any(Report::fell_behind) {
        parts.push("THE RATE WAS NOT KEPT".into());
    }
    if let [one] = reports {
        parts.push(format!("{} messages of {}", one.messages, size::show(one.size)));
    }
    parts.extend(reports[0].traffic.summary());
    for transport_report in reports.iter().map(|report| report.transport_report.to_string()) {
        if !ways.contains(&transport_report) {
            ways.push(transport_report);
        }
    }
    [ways.join("; "), parts.join("; ")]
}

fn draw(area: &DrawingArea<SVGBackend<'_>, Shift>, panel: &Panel) -> Result<()> {
    // A rate of no bytes has no place on a logarithmic axis.
    let is_shown = |point: &(f64, f64)| point.1 > 0.0;
    let points =
        || panel.series.iter().flat_map(|series| series.1.iter().copied()).filter(is_shown);
    let whole_bounds = |value: fn((f64, f64)) -> f64| {
        let low = points().map(value).reduce(f64::min).unwrap_or(0.0).floor();
        (low, points().map(value).fold(low + 1.0, f64::max).ceil())
    };
    let ((left, right), (bottom, top)) =
        (whole_bounds(|point| point.0), whole_bounds(|point| point.1.log10()));
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .margin_right(40)
        .x_label_area_size(44)
        .y_label_area_size(96)
        .build_cartesian_2d(left..right, bottom..top)?;
    let label = |value: f64, show: &dyn Fn(f64) -> String| {
        if (value - value.round()).abs() < 1e-6 { show(value.round()) } else { String::new() }
    };
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.12))
        .label_style(FONT)
        .x_labels(((right - left) as usize + 1).min(15))
        .y_labels((top - bottom) as usize + 1)
        .x_desc(panel.x.0)
        .y_desc(panel.y.0)
        .x_label_formatter(&|&x| label(x, &panel.x.1))
        .y_label_formatter(&|&y| label(y, &|y| (panel.y.1)(10f64.powi(y as i32))))
        .draw()?;
    for ((name, points), colour) in panel.series.iter().zip(COLOURS) {
        let style = colour.filled().stroke_width(2);
        let points = points.iter().copied().filter(is_shown).map(|(x, y)| (x, y.log10()));
        let line = LineSeries::new(points, style).point_size(if panel.has_dots { 3 } else { 0 });
        let key = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style);
        chart.draw_series(line)?.label(name).legend(key);
    }
    if panel.series.len() > 1 {
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(FONT)
            .draw()?;
    }
    Ok(())
}
