//! The events and metrics of this process.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, HistogramFn, Key, KeyName, SharedString, Unit};
use tracing::field::{Field, Visit};
use tracing::{Level, Metadata, span};

static EVENTS: Mutex<Vec<Event>> = Mutex::new(Vec::new());
static VALUES: Mutex<Vec<(Key, f64)>> = Mutex::new(Vec::new());

pub(crate) fn capture() {
    tracing::subscriber::set_global_default(Capture).unwrap();
    metrics::set_global_recorder(Capture).unwrap();
}

#[derive(Debug, Clone)]
pub(crate) struct Event {
    level: Level,
    pub(crate) texts: BTreeMap<&'static str, String>,
    pub(crate) numbers: BTreeMap<&'static str, i128>,
}

/// Those so far whose message starts so.
pub(crate) fn events(level: Level, message: &str) -> Vec<Event> {
    let matches =
        |event: &&Event| event.level == level && event.texts["message"].starts_with(message);
    EVENTS.lock().unwrap().iter().filter(matches).cloned().collect()
}

/// Waits for the first sampled call of `method`.
pub(crate) async fn sampled(method: &str) -> Event {
    loop {
        let mut calls = events(Level::INFO, "sampled call").into_iter();
        if let Some(call) = calls.find(|call| call.texts["method"] == method) {
            return call;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// What the histogram of a part has been given.
pub(crate) fn seconds(part: &'static str) -> Vec<f64> {
    let key = Key::from_parts("slipring_rpc_seconds", &[("part", part)]);
    VALUES.lock().unwrap().iter().filter(|value| value.0 == key).map(|value| value.1).collect()
}

impl Visit for Event {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.texts.insert(field.name(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.numbers.insert(field.name(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.numbers.insert(field.name(), value.into());
    }
}

#[derive(Debug)]
struct Capture;

impl tracing::Subscriber for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "slipring::trace"
    }

    fn event(&self, event: &tracing::Event<'_>) {
        let (texts, numbers) = Default::default();
        let mut kept = Event { level: *event.metadata().level(), texts, numbers };
        event.record(&mut kept);
        EVENTS.lock().unwrap().push(kept);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

struct Series(Key);

impl HistogramFn for Series {
    fn record(&self, value: f64) {
        VALUES.lock().unwrap().push((self.0.clone(), value));
    }
}

impl metrics::Recorder for Capture {
    fn register_histogram(&self, key: &Key, _: &metrics::Metadata<'_>) -> Histogram {
        Histogram::from_arc(Arc::new(Series(key.clone())))
    }

    fn register_counter(&self, _: &Key, _: &metrics::Metadata<'_>) -> Counter {
        Counter::noop()
    }

    fn register_gauge(&self, _: &Key, _: &metrics::Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
}
