//! A real Prometheus, with the documented alert rules, scraping a loaded server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::common::{report, slipring};
use crate::{Running, channels, eventually, list, sends_on, stat};

const RULES: &str = include_str!("../../../../docs/alerts.yml");

/// The `data` of an answer from the API, or null if there is none yet.
fn ask(address: &str, path: &str) -> Value {
    let mut answer = String::new();
    let _ = TcpStream::connect(address).and_then(|mut socket| {
        write!(socket, "GET /api/v1/{path} HTTP/1.0\r\n\r\n")?;
        socket.read_to_string(&mut answer)
    });
    let body = answer.split_once("\r\n\r\n").map_or("", |(_, body)| body);
    serde_json::from_str::<Value>(body).unwrap_or_default()["data"].take()
}

#[test]
#[ignore = "needs root, an RDMA device and Prometheus"]
fn alerts_fire_for_a_fallback_and_a_lost_peer() {
    let mut serve = slipring("serve --listen 127.0.0.1:0 --metrics 127.0.0.1:0 --json");
    let (mut server, mut line) = (Running::start(serve.stdout(Stdio::piped())), String::new());
    BufReader::new(server.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let (ready, pid) = (serde_json::from_str::<Value>(&line).unwrap(), server.0.id());

    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "global": { "scrape_interval": "2s", "evaluation_interval": "2s" },
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{ "job_name": "slipring", "static_configs": [{ "targets": [ready["metrics"]] }] }],
    });
    std::fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    std::fs::write(folder.path().join("alerts.yml"), RULES).unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut prometheus = Command::new("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--log.level=error",
    ]);
    let _prometheus =
        Running::start(prometheus.args(["--web.listen-address", &address]).current_dir(&folder));

    let load = Running::load_that_prefers("verbs", ready["listening"].as_str().unwrap());
    eventually(
        || stat(pid),
        |process| channels(process).count() == 2 && sends_on(process, "verbs"),
    );
    let has_result = |data: &Value| !list(&data["result"]).is_empty();
    eventually(|| ask(&address, "query?query=rate(slipring_sent_bytes_total[10s])>0"), has_result);
    eventually(
        || ask(&address, "query?query=slipring_channels%7Btransport=%22verbs%22%7D==2"),
        has_result,
    );
    let alerts = || ask(&address, "alerts")["alerts"].take();
    let fires = |alerts: &Value, name| {
        list(alerts)
            .iter()
            .any(|alert| alert["labels"]["alertname"] == name && alert["state"] == "firing")
    };
    let quiet = alerts();
    assert!(!fires(&quiet, "SlipringFallback") && !fires(&quiet, "SlipringLostPeers"), "{quiet}");

    report(&mut slipring(&format!("adm {pid} filter break --for 2m")));
    eventually(alerts, |alerts| fires(alerts, "SlipringFallback"));
    let shown = stat(pid).to_string();
    assert!(
        shown.contains("the filter broke it") && !shown.contains("at the peer, at the peer"),
        "{shown}"
    );
    report(&mut slipring(&format!("adm {pid} filter clear")));
    drop(load);
    eventually(alerts, |alerts| fires(alerts, "SlipringLostPeers"));
}
