#![allow(dead_code, missing_docs)]
mod packages;
mod shell;
mod vm;
fn main() -> anyhow::Result<()> {
    let a: Vec<String> = std::env::args().collect();
    vm::Guests { count: a[1].parse()?, seconds: 400 }.run(&a[2])
}
