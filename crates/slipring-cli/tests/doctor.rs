//! `slipring doctor`, and what all commands have in common.

use std::process::Command;

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_slipring");

/// The report of a doctor that a shell runs as `script`, in which `$0` is the program.
fn doctor(script: &str) -> Value {
    let output = Command::new("sh").args(["-c", script, PROGRAM]).output().unwrap();
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.code(), Some(if report["problems"] == 0 { 0 } else { 3 }));
    report
}

fn under(prefix: &str) -> Value {
    doctor(&format!("{prefix} \"$0\" doctor --json"))
}

#[track_caller]
fn assert_problem(report: &Value, text: &str, remedy: &str) {
    let has =
        |finding: &Value, key: &str, words: &str| finding[key].as_str().unwrap().contains(words);
    let mut problems =
        report["findings"].as_array().unwrap().iter().filter(|f| f["level"] == "problem");
    assert!(
        problems.any(|f| has(f, "text", text) && has(f, "remedy", remedy)),
        "{:#}",
        report["findings"]
    );
}

fn working_transports(report: &Value) -> Vec<&str> {
    let transfers = report["facts"]["transfers"].as_array().unwrap().iter();
    let good = transfers.filter(|t| t["error"].is_null() && t["checked_bytes"].as_u64() > Some(0));
    good.map(|transfer| transfer["transport"].as_str().unwrap()).collect()
}

#[test]
fn any_host_transfers_on_shm_and_tcp_and_needs_no_adapter() {
    let report = under("");
    assert_eq!(working_transports(&report)[..2], ["shm", "tcp"]);
    if report["facts"]["devices"].as_array().unwrap().is_empty() {
        assert_eq!(report["problems"], 0, "{report:#}");
        assert_problem(&under("SLIPRING_TRANSPORT=verbs"), "verbs is required", "=auto");
    }
}

#[test]
fn bad_settings_are_problems_and_do_not_stop_the_other_checks() {
    let report = under("SLIPRING_RAILS=9 SLIPRING_SERVICE_LEVEL=16 SLIPRING_KEYFILE=secret");
    assert_problem(&report, "SLIPRING_RAILS is \"9\"", "unset");
    assert_problem(&report, "SLIPRING_SERVICE_LEVEL is 16", "unset");
    assert_problem(&report, "SLIPRING_KEYFILE", "SLIPRING_KEY_FILE");
    assert!(!report.to_string().contains("secret"));
    assert_eq!(working_transports(&report)[..2], ["shm", "tcp"]);
}

#[test]
fn unusable_key_and_rules_are_problems_and_do_not_stop_the_other_checks() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("key"), "# the shared key of the cluster\n").unwrap();
    std::fs::write(folder.path().join("rules.json"), r#"{"version":1,"group":{}}"#).unwrap();
    let report =
        under(&format!("SLIPRING_KEY_FILE={0}/key SLIPRING_POLICY={0}", folder.path().display()));
    assert_problem(&report, "it has comments, but no key", "correct");
    assert_problem(&report, "unknown field `group`", "policy clear");
    assert_eq!(working_transports(&report)[..2], ["shm", "tcp"]);
    assert_problem(&under("SLIPRING_KEY_FILE="), "SLIPRING_KEY_FILE is empty", "unset");
}

#[test]
fn doubtful_key_and_missing_rules_are_noted() {
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "0123456789abcdef # since March").unwrap();
    let variables = "SLIPRING_POLICY=/no/such/rules SLIPRING_MAX_MTU=1024 SLIPRING_KEY_FILE";
    let findings = under(&format!("{variables}={}", key.path().display()))["findings"].to_string();
    assert!(
        findings.contains("the # on line 1") && findings.contains("no rule binds"),
        "{findings}"
    );
    assert!(!findings.contains("0123456789") && !findings.contains("not a setting"), "{findings}");
}

#[test]
fn text_report_gives_remedies_and_no_escape_sequence() {
    let output =
        Command::new(PROGRAM).arg("doctor").env("SLIPRING_DEVICE", "a\x1b[2J").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(
        text.contains("PROBLEM") && text.contains("-> ") && text.contains(r"a\u{1b}[2J"),
        "{text}"
    );
    assert!(!text.contains('\x1b'));
}

#[test]
fn commands_have_examples_json_and_completions() {
    let print = |arguments: &str| {
        let output = Command::new(PROGRAM).args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    for command in ["doctor", "ping", "serve", "completions", "far serve", "far mount", "far disk"]
    {
        let help = print(&format!("{command} --help"));
        assert!(help.contains("--json") && help.contains("Examples:"), "{help}");
    }
    let complete =
        "source <(\"$0\" completions bash); COMP_WORDS=(slipring ping --me); COMP_CWORD=2
        _slipring slipring --me ping; echo $COMPREPLY";
    let output = Command::new("bash").args(["-c", complete, PROGRAM]).output().unwrap();
    assert_eq!(output.stdout, b"--mesh\n", "{output:?}");
    let wrapped: Value = serde_json::from_str(&print("completions zsh --json")).unwrap();
    assert_eq!(wrapped["script"], print("completions zsh"));
}

#[test]
#[ignore = "needs an RDMA device"]
fn adapter_is_described_and_tried_and_wrong_choices_are_named() {
    let report = under("");
    assert_eq!(report["problems"], 0, "{report:#}");
    assert!(working_transports(&report).contains(&"verbs"));
    let checks = report["facts"]["self_test"].as_array().unwrap();
    for operation in ["send", "ring", "read", "write", "revocation"] {
        assert!(
            checks
                .iter()
                .any(|check| check["operation"] == operation && check["outcome"] == "passed"),
            "{checks:#?}"
        );
    }
    let name = report["facts"]["devices"][0]["name"].as_str().unwrap();
    assert_problem(&under(&format!("SLIPRING_DEVICE={name}x")), "does not exist", name);
    assert_problem(&under("SLIPRING_GID=250"), "250", "SLIPRING_GID");
}

#[test]
#[ignore = "needs root and an RDMA device"]
fn low_memlock_is_named_and_fails_the_transfer() {
    let report = under("ulimit -l 16; setpriv --bounding-set -ipc_lock");
    assert_problem(&report, "16 KiB", "ulimit -l");
    assert_problem(&report, "verbs on", "ulimit -l");
    assert_problem(&report, "failed SEND", "ulimit -l");
}

#[test]
#[ignore = "needs root and an RDMA device"]
fn missing_device_files_and_providers_are_told_apart() {
    let without = |folder: &str| {
        doctor(&format!(
            "unshare --mount sh -c 'mount -t tmpfs none {folder} && \"$0\" doctor --json' \"$0\""
        ))
    };
    assert_problem(&without("/dev/infiniband"), "is missing", "--device /dev/infiniband");
    assert_problem(&without("/etc/libibverbs.d"), "libibverbs does not list it", "provider");
}
