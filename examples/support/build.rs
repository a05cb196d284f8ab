//! Generates the gRPC service, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=support/echo.proto");
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(["echo.proto"], ["support"])?)?)
}
