//! What holds under default settings: nothing is lost, and nothing leaks.
//!
//! Every test uses the public API, with the peer in another process. That process is this program again, which then
//! plays a [role](harness::Role) and runs no test.

#[macro_use]
mod harness;
mod proxy;
mod sandbox;

mod delivery;
mod guards;
mod leaks;
mod limits;
mod liveness;
mod migration;
mod remote;
mod rpc;

fn main() -> std::process::ExitCode {
    harness::run([
        delivery::suite(),
        guards::suite(),
        leaks::suite(),
        limits::suite(),
        liveness::suite(),
        migration::suite(),
        remote::suite(),
        rpc::suite(),
    ])
}
