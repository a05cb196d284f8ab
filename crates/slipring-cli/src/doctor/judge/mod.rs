//! From facts to findings.

mod adapters;
mod policy;
mod self_test;
mod settings;

use serde::Serialize;

use super::facts::{Facts, Memory, Port, Transfer};

/// The least memlock limit that the library's defaults are made for.
const ENOUGH_MEMLOCK: u64 = 8 << 20;
const RAISE_MEMLOCK: &str =
    "raise it with `ulimit -l`, systemd's LimitMEMLOCK or `docker run --ulimit memlock=-1`";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Level {
    Ok,
    /// It works, but perhaps not as well as it could.
    Note,
    Problem,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) level: Level,
    pub(super) subject: String,
    pub(super) text: String,
    /// Every note and problem has one.
    pub(super) remedy: Option<String>,
}

struct Findings(Vec<Finding>);

pub(super) fn findings(facts: &Facts) -> Vec<Finding> {
    let mut found = Findings(Vec::new());
    found.ok("versions", &facts.versions);
    found.settings(&facts.settings);
    found.policy(&facts.policy);
    found.named_devices(facts);
    found.rdma(facts);
    for device in &facts.devices {
        found.device(device, facts);
    }
    if allowed_ports(facts).any(Port::is_roce) {
        found.traffic_class(&facts.settings);
    }
    found.memlock(facts.memory.memlock_bytes, !facts.devices.is_empty());
    found.huge_pages(&facts.memory);
    facts.transfers.iter().for_each(|transfer| found.transfer(transfer, &facts.memory));
    found.self_test(&facts.self_test);
    found.0
}

fn allowed_ports(facts: &Facts) -> impl Iterator<Item = &Port> {
    facts.devices.iter().flat_map(|device| {
        device.ports.iter().filter(|port| facts.settings.allows(&device.name, Some(port.number)))
    })
}

fn size(bytes: u64) -> String {
    if bytes < 1 << 20 { format!("{} KiB", bytes >> 10) } else { format!("{} MiB", bytes >> 20) }
}

impl Findings {
    fn ok(&mut self, subject: &str, text: impl Into<String>) {
        let (subject, text) = (subject.into(), text.into());
        self.0.push(Finding { level: Level::Ok, subject, text, remedy: None });
    }

    fn add(
        &mut self,
        level: Level,
        subject: &str,
        text: impl Into<String>,
        remedy: impl Into<String>,
    ) {
        let (subject, text, remedy) = (subject.into(), text.into(), Some(remedy.into()));
        self.0.push(Finding { level, subject, text, remedy });
    }

    fn memlock(&mut self, limit: Option<u64>, has_device: bool) {
        let Some(limit) = limit else { return self.ok("memlock", "no limit binds this process") };
        let text = size(limit);
        match limit {
            _ if !has_device => self.ok("memlock", text + ", which matters only with an adapter"),
            ..ENOUGH_MEMLOCK => self.add(
                Level::Problem,
                "memlock",
                text + ", and the defaults need 8 MiB",
                RAISE_MEMLOCK,
            ),
            _ if limit < 64 << 20 => self.add(
                Level::Note,
                "memlock",
                text + ", which keeps rings and windows small",
                RAISE_MEMLOCK,
            ),
            _ => self.ok("memlock", text),
        }
    }

    fn huge_pages(&mut self, memory: &Memory) {
        let mode = memory.transparent_huge_pages.as_deref().unwrap_or("never");
        let text = format!("{} reserved and free; transparent: {mode}", memory.free_huge_pages);
        if memory.free_huge_pages > 0 || mode != "never" {
            return self.ok("huge pages", text);
        }
        self.add(
            Level::Note,
            "huge pages",
            text,
            "large rings are faster with some: `sysctl vm.nr_hugepages=64`",
        );
    }

    fn transfer(
        &mut self,
        Transfer { transport, port, checked_bytes, error }: &Transfer,
        memory: &Memory,
    ) {
        let way = port.as_ref().map_or(transport.clone(), |port| format!("{transport} on {port}"));
        let Some(error) = error else {
            let bytes = size(*checked_bytes as u64);
            return self.ok("loopback", format!("{way}: {bytes} sent each way and checked"));
        };
        let remedy = match transport.as_str() {
            "verbs" if memory.memlock_bytes.is_some_and(|limit| limit < ENOUGH_MEMLOCK) => {
                RAISE_MEMLOCK
            }
            "verbs" => "mend any problem above; then try another SLIPRING_GID, and see `dmesg`",
            "shm" => {
                "check that `lo` is up, and that no sandbox forbids memfd_create or Unix sockets"
            }
            _ => "check that `lo` is up, and that no firewall blocks 127.0.0.1",
        };
        self.add(Level::Problem, "loopback", format!("{way}: {error}"), remedy);
    }
}
