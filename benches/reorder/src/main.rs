//! The experiments of the LEFT paper.

fn main() {}
