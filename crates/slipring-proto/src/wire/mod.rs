//! The bytes that two ends exchange. `docs/wire-format.md` describes them.

pub mod frame;
#[cfg(test)]
mod golden;
pub mod packet;
mod part;

pub use part::{
    Acks, END, FRAGMENT_BYTES, Label, OVERSHOOT_BYTES, Part, RECORD_HEADER, STRIPE_WINDOW,
    record_bytes,
};
