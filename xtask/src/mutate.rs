//! Shows that the ring's proofs can fail, by putting faults into a copy of its source.

use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, command, root};

struct Mutation {
    fault: &'static str,
    /// Under `crates`.
    file: &'static str,
    right: &'static str,
    wrong: &'static str,
}

const PUBLISH_ALL: &str = "(self.synced_tail, self.published) = (self.tail(), self.tail());";

const MUTATIONS: [Mutation; 5] = [
    Mutation {
        fault: "the test for a full ring compares with the tail, not the head",
        file: "slipring-ring-core/src/send.rs",
        right: "self.local_head + self.shape.slots - self.tail()",
        wrong: "self.published + self.shape.slots - self.tail()",
    },
    Mutation {
        fault: "a batch smaller than α is never published",
        file: "slipring-ring-core/src/send.rs",
        right: PUBLISH_ALL,
        wrong: "self.published = self.synced_tail; self.synced_tail = self.tail();",
    },
    Mutation {
        fault: "a deferred tail is never retried",
        file: "slipring-ring-core/src/send.rs",
        right: PUBLISH_ALL,
        wrong: "if self.synced_tail != self.tail() { \
                (self.synced_tail, self.published) = (self.tail(), self.tail()); }",
    },
    Mutation {
        fault: "the unpushed head can leave too little room for the next message",
        file: "slipring-ring-core/src/receive.rs",
        right: "shape.release_every.min(shape.slots - shape.longest + 1)",
        wrong: "shape.release_every",
    },
    Mutation {
        fault: "a request to be woken is trusted without a READ behind it",
        file: "slipring-ring/src/protocol/exchange.rs",
        right: "if self.is_direct() { Request::Standing } else { Request::Unconfirmed }",
        wrong: "Request::Standing",
    },
];

/// The random comparison with a queue, and the exhaustive search.
const PROOFS: [&str; 2] = ["ring_behaves_as_a_queue", "model::write_twice_and_push"];

pub(crate) fn run() -> Result<()> {
    let copy = root().join("target/mutants");
    fs::create_dir_all(&copy)?;
    command("cp -rp Cargo.toml Cargo.lock crates benches examples tests xtask")
        .arg(&copy)
        .read()?;
    for Mutation { fault, file, right, wrong } in MUTATIONS {
        let path = copy.join("crates").join(file);
        let source = fs::read_to_string(&path)?;
        ensure!(source.matches(right).count() == 1, "{file} no longer has `{right}` once");
        fs::write(&path, source.replace(right, wrong))?;
        for proof in PROOFS {
            let mut test = cargo(&format!("test --package slipring-ring --lib {proof}"));
            test.current_dir(&copy).env("CARGO_TARGET_DIR", copy.join("target"));
            // It stops at the first failing case, so a high count only makes a miss unlikely.
            test.envs([("PROPTEST_CASES", "20000"), ("PROPTEST_MAX_SHRINK_ITERS", "0")]);
            let output = test.output()?;
            let [printed, errors] =
                [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
            ensure!(printed.contains("0 passed; 1 failed"), "{proof} missed: {fault}\n{errors}");
        }
        fs::write(&path, source)?;
        println!("both proofs catch: {fault}");
    }
    Ok(())
}
