//! What the control socket carries. A release may add fields, and must go on reading and writing these.

use proptest::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Command;
use super::socket::{Answer, Request};

const FILTER: &str = r#"{"steer":{"filter":{"action":{"delay_seconds":0.02},
    "selector":{"ip":"192.0.2.7","port":7000,"channel":3},"probability":0.5,"seconds":60.0}}}"#;

const REQUESTS: [&str; 5] = [
    r#""report""#,
    r#"{"steer":{"set":[["keepalive","5s"]]}}"#,
    r#"{"steer":{"hold_on_tcp":[{"ip":null,"port":null,"channel":3},true]}}"#,
    r#"{"steer":"clear_filter"}"#,
    FILTER,
];

const ANSWERS: [&str; 3] = [
    r#"{"refused":"why"}"#,
    r#"{"done":{"channels":2,"refusals":["why"],"stalled_contexts":1}}"#,
    r#"{"report":{"pid":7,"program":"store","findings":[{"trouble":"path_down","text":"why"}],
    "filter":[{"action":"drop","selector":{},"probability":1.0,"seconds":1.5}],
    "counters":{"mlx5_0:1":{"out_of_buffer":1}},"failed":[{"error":"why"}],
    "contexts":[{"stalled_seconds":3,"settings":{"keepalive":"2s"},
        "summary":{"transports":{"verbs":1},"fallen_back":1,"paths_down":1,"ports":["mlx5_0:1"],
            "queue_pairs":1,"cached_queue_pairs":1,"cache_bytes":1,"locked_bytes":1,"short_of_memory":true,
            "outstanding":1,"waiting_for_cap":1,"poll_gaps":1,"last_poll_gap":{"seconds":1.5,"seconds_ago":2.5}},
        "channels":[{"id":3,"local_addr":"192.0.2.1:1","peer_addr":"192.0.2.7:7000","transport":"verbs",
            "lane":"ring","reason":"why","fallen_back":true,"paths_down":1,"window_bytes":1,
            "unacknowledged_bytes":1,"unread_bytes":1,"sent_messages":1,"sent_bytes":1,"received_bytes":1,
            "resent_bytes":1,"moves":1,"filtered":1,"log":[{"seconds_ago":1.5,"times":2,"text":"what"}],
            "paths":[{"port":"mlx5_0:1","trouble":"why","sent_bytes":1,"received_bytes":1,"bytes_per_sec":1.5}]}]}]}}"#,
];

/// Whether `written` has all that `stored` has.
fn keeps(written: &Value, stored: &Value) -> bool {
    match stored {
        Value::Object(fields) => fields.iter().all(|(name, field)| keeps(&written[name], field)),
        Value::Array(items) => items.iter().enumerate().all(|(at, item)| keeps(&written[at], item)),
        plain => written == plain,
    }
}

fn assert_kept<T: Serialize + DeserializeOwned>(stored: &str) {
    let written = serde_json::to_value(serde_json::from_str::<T>(stored).unwrap()).unwrap();
    assert!(keeps(&written, &serde_json::from_str(stored).unwrap()), "{stored}\n{written}");
}

#[test]
fn stored_lines_are_read_and_written_whole() {
    REQUESTS.into_iter().for_each(assert_kept::<Request>);
    ANSWERS.into_iter().for_each(assert_kept::<Answer>);
}

proptest! {
    #[test]
    fn fuzz_filter_rule_is_refused_or_ends_within_a_day(
        stored in prop::sample::select(vec!["0.02", "0.5", "60.0"]),
        number in r"-?[0-9]{1,25}(\.[0-9]{1,3})?(e-?[0-9]{1,3})?",
    ) {
        let read = serde_json::from_str(&FILTER.replace(stored, &number));
        if let Ok(Request::Steer(Command::Filter(rule))) = read
            && rule.check().is_ok()
        {
            prop_assert!(rule.lasts.as_secs() <= 86_400 && rule.probability <= 1.0, "{rule}");
        }
    }
}
