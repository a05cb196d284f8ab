//! The benchmarks' plots, as SVG.
#![expect(missing_docs, reason = "only the benchmarks use it")]

mod bars;
mod lines;

pub use bars::{Bar, Bars, write_bars};
pub use lines::{Mark, Panel, Series, write};
use plotters::coord::Shift;
use plotters::prelude::*;

const FONT: (&str, u32) = ("sans-serif", 16);
/// From Okabe and Ito's palette, which stays distinct under colour blindness.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(70, 70, 70),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
