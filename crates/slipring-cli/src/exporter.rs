//! The endpoint that Prometheus scrapes.

use std::net::{SocketAddr, TcpListener};

use anyhow::Result;
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder};

/// Serves the process's metrics from another thread, and returns where.
pub(crate) fn install(address: &str) -> Result<SocketAddr> {
    let mut tries = 0..3;
    loop {
        // The exporter neither takes a socket nor tells its port. So we find a free one, and try
        // again if another process takes it first.
        let free = TcpListener::bind(address)?.local_addr()?;
        match PrometheusBuilder::new().with_http_listener(free).install() {
            Err(BuildError::FailedToCreateHTTPListener(_)) if tries.next().is_some() => {}
            result => return Ok(result.map(|()| free)?),
        }
    }
}
