//! Overload, as `slipring stat` and the metrics show it. The process that is looked at is the test's own.

use std::time::Duration;

use serde_json::{Value, json};
use slipring::remote::{Region, Rights};
use slipring::rpc::{Client, Error, Method, Router, Server};
use slipring::{Builder, Key, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;

use crate::common::slipring;
use crate::{channels, eventually, list, names, stat};

/// Waits until `is_seen` likes what `stat` says of this process, and the metrics have each of `lines`. Returns what `stat` then prints.
fn await_figures(is_seen: impl Fn(&Value) -> bool, lines: &[&str]) -> String {
    static METRICS: std::sync::LazyLock<metrics_exporter_prometheus::PrometheusHandle> =
        std::sync::LazyLock::new(|| {
            metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap()
        });
    eventually(
        || METRICS.render(),
        |metrics| lines.iter().all(|line| metrics.lines().any(|it| it == *line)),
    );
    eventually(|| stat(std::process::id()), is_seen);
    let output = slipring(&format!("stat --interval 10ms --pid {}", std::process::id())).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

#[test]
fn calls_beyond_the_limit_and_errors_show_by_method() {
    const WAIT: Method<(), ()> = Method::new("wait");
    const FAIL: Method<(), ()> = Method::new("fail");
    let runtime = Runtime::new().unwrap();
    let _server = runtime.block_on(async {
        let router = Router::new()
            .method(WAIT, |(), _| std::future::pending())
            .method(FAIL, async |(), _| Err(Error::new(1, "no")));
        let listener = slipring::Listener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::lazy(listener.local_addr().unwrap(), Builder::new());
        let server = Server::new(router).spawn(listener);
        assert!(
            client.call(FAIL, &()).await.is_err() && client.call_raw("made up", "").await.is_err()
        );
        for client in vec![client; 2000] {
            tokio::spawn(async move { client.call(WAIT, &()).await });
        }
        server
    });
    let counts = |calls, errors, under_way, queued| json!({ "calls": calls, "errors": errors, "under_way": under_way, "queued": queued });
    let expected = [
        json!({ "name": "fail", "client": counts(1, 1, 0, 0), "server": counts(1, 1, 0, 0) }),
        json!({ "name": "wait", "client": counts(256, 0, 256, 1744), "server": counts(256, 0, 256, 0) }),
        json!({ "name": "(other)", "client": counts(1, 1, 0, 0), "server": counts(1, 1, 0, 0) }),
    ];
    let lines = [
        r#"slipring_rpc_calls_queued{method="wait",side="client"} 1744"#,
        r#"slipring_rpc_calls_under_way{method="wait",side="server"} 256"#,
        r#"slipring_rpc_errors_total{method="fail",side="server"} 1"#,
        "slipring_rpc_full_connections 1",
    ];
    let shown = await_figures(
        |process| list(&process["methods"]) == expected && names(process, "overload"),
        &lines,
    );
    assert!(
        shown.contains("1744 calls of \"wait\" wait for a place")
            && shown.contains("max_calls is reached on 1"),
        "{shown}"
    );
    assert!(!shown.contains("made up"), "{shown}");
}

#[test]
fn blocked_senders_and_lent_bytes_show_until_they_are_over() {
    let runtime = Runtime::new().unwrap();
    let pair = async |transport| {
        let builder = Builder::new().transport(transport);
        let listener = builder.bind("127.0.0.1:0").await.unwrap();
        let mut writer = builder.connect(listener.local_addr().unwrap()).await.unwrap();
        let lease = (transport == Transport::Tcp)
            .then(|| writer.remote().unwrap().lend(Region::new(3000).unwrap(), Rights::READ));
        tokio::spawn(async move {
            writer.write_all(&vec![0; 32 << 20]).await.unwrap();
            tokio::time::sleep(Duration::MAX).await;
        });
        (listener.accept().await.unwrap().0, lease)
    };
    let pairs = [Transport::Shm, Transport::Tcp].map(|transport| runtime.block_on(pair(transport)));
    let is_blocked = |channel: &&Value| {
        channel["window_bytes"] == 0 && channel["blocked_seconds"].as_u64() > Some(0)
    };
    let is_seen = |process: &Value| {
        channels(process).filter(is_blocked).count() == 2
            && channels(process).any(|channel| channel["lent_bytes"] == 3000)
            && names(process, "blocked_sender")
    };
    let shown = await_figures(is_seen, &["slipring_blocked_senders 2", "slipring_lent_bytes 3000"]);
    assert!(shown.contains("2 channels to 127.0.0.1 with a blocked sender"), "{shown}");

    let _readers = pairs.map(|(mut reader, _)| {
        runtime.block_on(reader.read_exact(&mut vec![0; 32 << 20])).unwrap();
        reader
    });
    await_figures(
        |process| !names(process, "blocked_sender"),
        &["slipring_blocked_senders 0", "slipring_lent_bytes 0"],
    );
}

#[test]
fn refused_key_is_counted_and_named() {
    let runtime = Runtime::new().unwrap();
    let key = |byte| Builder::new().key(Key::new(&[byte; 16]).unwrap());
    let listener = runtime.block_on(key(1).bind("127.0.0.1:0")).unwrap();
    assert!(runtime.block_on(key(2).connect(listener.local_addr().unwrap())).is_err());
    let shown = await_figures(
        |process| names(process, "refused"),
        &[r#"slipring_refusals_total{cause="key"} 1"#],
    );
    assert!(shown.contains("refused 127.0.0.1: not admitted: the keys differ"), "{shown}");
}
