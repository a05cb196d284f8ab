//! Line plots, with the published figures marked beside ours.

use std::ops::Range;
use std::path::Path;

use plotters::prelude::*;

use crate::{Area, COLOURS, FONT};

const PANEL_PIXELS: (u32, u32) = (520, 470);
const LEGEND_PIXELS: u32 = 80;

/// A published figure.
#[derive(Debug)]
pub struct Mark {
    pub at: (f64, f64),
    pub text: String,
}

#[derive(Debug)]
pub struct Series {
    pub name: &'static str,
    pub points: Vec<(f64, f64)>,
    pub published: Option<Mark>,
}

impl Series {
    pub fn new(name: &'static str) -> Self {
        Self { name, points: Vec::new(), published: None }
    }

    /// A range that holds zero and all the points and marks.
    pub fn y_range(all: &[Self]) -> Range<f64> {
        let marks = all.iter().filter_map(|series| series.published.as_ref()).map(|mark| &mark.at);
        let values = all.iter().flat_map(|series| &series.points).chain(marks).map(|&(_, y)| y);
        1.1 * values.clone().fold(0.0, f64::min)..1.1 * values.fold(0.0, f64::max)
    }
}

/// Each axis has a title and a range, and is labelled at whole values.
#[derive(Debug)]
pub struct Panel {
    pub title: String,
    pub x: (&'static str, Range<f64>),
    pub x_label: fn(f64) -> String,
    pub y: (&'static str, Range<f64>),
    pub y_label: fn(f64) -> String,
    pub series: Vec<Series>,
}

/// Draws the panels side by side.
pub fn write(path: &Path, panels: &[Panel]) -> anyhow::Result<()> {
    let (width, height) = PANEL_PIXELS;
    let root = SVGBackend::new(path, (width * panels.len() as u32, height)).into_drawing_area();
    root.fill(&WHITE)?;
    for (area, panel) in root.split_evenly((1, panels.len())).iter().zip(panels) {
        let (chart, legend) = area.split_vertically(height - LEGEND_PIXELS);
        draw_chart(&chart, panel)?;
        draw_legend(&legend, &panel.series)?;
    }
    Ok(root.present()?)
}

fn draw_chart(area: &Area, panel: &Panel) -> anyhow::Result<()> {
    let mut chart = ChartBuilder::on(area)
        .caption(&panel.title, (FONT.0, 20))
        .margin(12)
        .x_label_area_size(42)
        .y_label_area_size(58)
        .build_cartesian_2d(panel.x.1.clone(), panel.y.1.clone())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.12))
        .label_style(FONT)
        .x_labels(7)
        .y_labels(7)
        .x_desc(panel.x.0)
        .y_desc(panel.y.0)
        .x_label_formatter(&|&x| (panel.x_label)(x))
        .y_label_formatter(&|&y| (panel.y_label)(y))
        .draw()?;
    for (index, (series, colour)) in panel.series.iter().zip(COLOURS).enumerate() {
        // Each series is thinner than those before it, so lines that coincide can all be seen.
        let width = (panel.series.len() - index) as u32;
        let line = LineSeries::new(series.points.clone(), colour.filled().stroke_width(width));
        chart.draw_series(line.point_size(width + 2))?;
        chart.draw_series(series.published.iter().map(|mark| {
            EmptyElement::at(mark.at)
                + Cross::new((0, 0), 6, colour.stroke_width(3))
                + Text::new(mark.text.clone(), (11, -6), FONT.into_font().color(&colour))
        }))?;
    }
    Ok(())
}

fn draw_legend(area: &Area, all: &[Series]) -> anyhow::Result<()> {
    let place = |index: usize| (50 + 235 * (index as i32 % 2), 12 + 22 * (index as i32 / 2));
    let label = |text: &str, (x, y)| area.draw(&Text::new(text, (x + 14, y - 6), FONT));
    for (index, (series, colour)) in all.iter().zip(COLOURS).enumerate() {
        area.draw(&Circle::new(place(index), 5, colour.filled()))?;
        label(series.name, place(index))?;
    }
    if all.iter().any(|series| series.published.is_some()) {
        area.draw(&Cross::new(place(all.len()), 5, BLACK.stroke_width(2)))?;
        label("Published", place(all.len()))?;
    }
    Ok(())
}
