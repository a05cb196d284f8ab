//! The progress bar. It goes by the clock, on a thread of its own, so the measured loops know nothing of it.

use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::size;

const REDRAW: Duration = Duration::from_millis(250);
/// The bar's length for each size.
const STEPS: u64 = 1000;

#[derive(Debug, Clone, Copy, Default)]
struct Stage {
    /// Sizes that are finished.
    done: u64,
    size: usize,
    /// When the round that counts began, and how many seconds it should take.
    round: Option<(Instant, f64)>,
}

impl Stage {
    fn draw(self, bar: &ProgressBar) {
        let part =
            self.round.map_or(0.0, |(began, seconds)| began.elapsed().as_secs_f64() / seconds);
        let doing = if self.round.is_some() { "measuring" } else { "warming up" };
        bar.set_position(self.done * STEPS + (part.min(0.99) * STEPS as f64) as u64);
        bar.set_message(format!("{doing}, {}", size::show(self.size)));
    }
}

/// Shows nothing, and starts no thread, unless stderr is a terminal. Dropping it clears the bar.
#[derive(Debug)]
pub(super) struct Progress {
    stage: Arc<Mutex<Stage>>,
    /// The thread ends when the sender is dropped.
    painter: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// Call it before pinning this thread, or the bar would be drawn on the measured CPU.
    pub(super) fn start(sizes: usize) -> Self {
        let stage = Arc::new(Mutex::new(Stage::default()));
        let painter = std::io::stderr().is_terminal().then(|| {
            let (stage, (running, stopped)) = (stage.clone(), mpsc::channel());
            let paint = move || {
                let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed} {msg}");
                let bar = ProgressBar::new(sizes as u64 * STEPS)
                    .with_style(style.expect("the template is valid"));
                while stopped.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                    let stage = *stage.lock().unwrap_or_else(PoisonError::into_inner);
                    stage.draw(&bar);
                }
                bar.finish_and_clear();
            };
            (running, std::thread::spawn(paint))
        });
        Self { stage, painter }
    }

    /// The run goes on to `size`, after `done` others.
    pub(super) fn begin(&self, done: usize, size: usize) {
        *self.stage.lock().unwrap_or_else(PoisonError::into_inner) =
            Stage { done: done as u64, size, round: None };
    }

    /// The round that counts begins, and should take about this long.
    pub(super) fn expect(&self, seconds: f64) {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner).round =
            Some((Instant::now(), seconds));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((running, painter)) = self.painter.take() {
            drop(running);
            let _ = painter.join();
        }
    }
}
