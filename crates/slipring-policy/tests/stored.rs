//! Rules as version 1 stores them. Every later release must read them whole.

use std::fs;

use proptest::prelude::*;
use slipring_policy::{Cgroup, Delay, Peers, Rate, Store};

const STORED: &str = r#"{
  "version": 1,
  "groups": {
    "/a": {
      "budget": 7, "rate": 4000000000, "rate_per_process": 1000000, "delay": {"nanoseconds": 4000},
      "allow": ["10.0.0.0/8"], "deny": ["10.1.0.7"]
    },
    "/a/b": {"budget": 8, "rate": null, "rate_per_process": null, "delay": "auto", "allow": [], "deny": []}
  }
}"#;

fn store_with(bytes: &[u8]) -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rules.json"), bytes).unwrap();
    let store = Store::new(folder.path());
    (folder, store)
}

#[test]
fn golden_rules_are_read_and_written_back_unchanged() {
    let (folder, store) = store_with(STORED.as_bytes());
    let rules = Vec::from_iter(store.change(|_| {}).unwrap().into_values());
    assert_eq!(rules[0].rate, Some("4Gbit".parse().unwrap()));
    assert_eq!([rules[0].delay, rules[1].delay], [Delay::Fixed(4000), Delay::Adaptive].map(Some));
    let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert_eq!(json(&fs::read_to_string(folder.path().join("rules.json")).unwrap()), json(STORED));
}

#[test]
fn what_would_be_ignored_is_refused_with_its_line() {
    for (right, wrong, complaint) in [
        (r#""deny": ["10"#, r#""denny": ["10"#, "unknown field `denny`"),
        (r#""version": 1,"#, r#""version": 1, "rate": 1000000,"#, "unknown field `rate`"),
        (r#""deny": []"#, r#""deny": ["10.0.0.1"], "deny": []"#, "duplicate field `deny`"),
        (r#""/a/b""#, r#""/a""#, "a second rule for /a"),
        (r#""/a/b""#, r#""a/""#, "a second rule for /a"),
    ] {
        let (_folder, store) = store_with(STORED.replace(right, wrong).as_bytes());
        let error = store.rules().unwrap_err().to_string();
        assert!(error.contains(complaint) && error.contains("at line"), "{error}");
    }
}

#[test]
fn byte_order_mark_changes_nothing() {
    let rules = |text: &str| {
        let (_folder, store) = store_with(text.as_bytes());
        store.rules().unwrap()
    };
    assert_eq!(rules(&format!("\u{feff}{STORED}")), rules(STORED));
}

#[test]
fn link_to_rules_that_have_gone_is_not_taken_for_no_rules() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("gone.json", folder.path().join("rules.json")).unwrap();
    assert!(Store::new(folder.path()).rules().is_err());
}

/// Text that is refused, or whose value reads back from how it is shown.
fn assert_reads_back<T>(text: &str)
where
    T: std::str::FromStr + std::fmt::Display + std::fmt::Debug + PartialEq,
{
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value), "{text:?}");
    }
}

proptest! {
    #[test]
    fn fuzz_damaged_rules_are_read_or_refused_by_name(
        changes in prop::collection::vec((0..STORED.len(), prop_oneof![b'-'..=b':', any::<u8>()]), 1..4),
    ) {
        let mut bytes = STORED.as_bytes().to_vec();
        changes.into_iter().for_each(|(index, value)| bytes[index] = value);
        let (_folder, store) = store_with(&bytes);
        prop_assert!(store.rules().err().is_none_or(|error| error.to_string().contains("rules.json")));
    }

    #[test]
    fn fuzz_rates_peers_and_cgroups(
        rate in r"[0-9.]{0,22} ?[kKMGTÉ]?i?(bit|b/s|B/s|bps|\PC{0,3})",
        peers in r"(([0-9]{1,3}\.){3}[0-9]{1,2}|[0-9a-f:]{0,12}|::ffff:10\.0\.0\.1)(/-?[0-9]{0,3})?",
        cgroup in r"(/|\.|\.\.|a|/sys/fs/cgroup|\PC){0,6}",
    ) {
        assert_reads_back::<Rate>(&rate);
        assert_reads_back::<Peers>(&peers);
        // Only what people type can start with the mount point, so this goes by the stored form.
        if let Ok(cgroup) = cgroup.parse::<Cgroup>() {
            prop_assert_eq!(Cgroup::try_from(cgroup.to_string()).ok(), Some(cgroup));
        }
    }
}
