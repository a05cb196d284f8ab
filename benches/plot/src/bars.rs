//! Contenders as horizontal bars from zero.

use std::path::Path;

use plotters::prelude::*;

use crate::{Area, COLOURS, FONT};

const WIDTH: u32 = 1040;
const ROW: i32 = 22;
const LABEL: i32 = 230;
const LONGEST: f64 = 200.0;

#[derive(Debug)]
pub struct Bar {
    pub label: String,
    pub value: f64,
    /// The value with its unit.
    pub text: String,
    /// Slipring's bars have a colour, and its peers' are grey.
    pub ours: bool,
}

#[derive(Debug)]
pub struct Bars {
    pub title: String,
    pub bars: Vec<Bar>,
}

/// Draws each pair side by side on one scale, and the pairs below each other.
pub fn write_bars(path: &Path, pairs: &[[Bars; 2]]) -> anyhow::Result<()> {
    let height =
        |[left, right]: &[Bars; 2]| ROW * (left.bars.len().max(right.bars.len()) as i32 + 2);
    let size = (WIDTH, pairs.iter().map(height).sum::<i32>() as u32);
    let mut rest = SVGBackend::new(path, size).into_drawing_area();
    rest.fill(&WHITE)?;
    for pair in pairs {
        let most = pair.iter().flat_map(|side| &side.bars).map(|bar| bar.value).fold(0.0, f64::max);
        let area;
        (area, rest) = rest.split_vertically(height(pair));
        for (area, side) in area.split_evenly((1, 2)).iter().zip(pair) {
            draw(area, side, most)?;
        }
    }
    Ok(rest.present()?)
}

fn draw(area: &Area, side: &Bars, most: f64) -> anyhow::Result<()> {
    let bold = FONT.into_font().style(FontStyle::Bold);
    area.draw(&Text::new(side.title.as_str(), (10, ROW / 2), bold))?;
    for (bar, row) in side.bars.iter().zip(1..) {
        let (top, end) = (ROW * row + ROW / 2, LABEL + 1 + (LONGEST * bar.value / most) as i32);
        let colour = COLOURS[if bar.ours { 0 } else { 4 }];
        area.draw(&Text::new(bar.label.as_str(), (10, top + 2), FONT))?;
        area.draw(&Rectangle::new([(LABEL, top), (end, top + ROW - 6)], colour.filled()))?;
        area.draw(&Text::new(bar.text.as_str(), (end + 6, top + 2), FONT))?;
    }
    Ok(())
}
