//! Asking the environment, the kernel and libibverbs.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, CpuSet, capabilities, sched_getaffinity};
use slipring_channel::policy::{Account, Rule, Store};
use slipring_link::{Options, Transport};
use slipring_verbs::{self as verbs, GidKind};

use super::facts::{Access, Device, Facts, Gid, Memory, Policy, Port, Settings, VARIABLES};
use super::{loopback, self_test};
use crate::sysfs::{DEVICES, list, read};

pub(super) fn facts() -> Facts {
    let (settings, mut options) = settings();
    let policy = policy(&settings);
    if policy.error.is_some() {
        // That is reported once, and does not stop the other checks.
        options = options.policy(|peer| Account::fixed(Rule::default()).gate(peer));
    }
    let listed = verbs::Device::names();
    let library_error = listed.as_ref().err().map(ToString::to_string);
    let listed = listed.unwrap_or_default();
    let mut names = [list(DEVICES), listed.clone()].concat();
    names.sort();
    names.dedup();
    let devices =
        names.iter().map(|name| device(name, listed.contains(name), options.verbs_settings()));
    let devices = Vec::from_iter(devices);

    let mut transfers =
        Vec::from([Transport::Shm, Transport::Tcp].map(|t| loopback::transfer(&options, t, None)));
    let mut self_test = Vec::new();
    for device in &devices {
        let usable = device.ports.iter().filter(|port| port.can_loop_back());
        for port in usable.filter(|port| settings.allows(&device.name, Some(port.number))) {
            let name = format!("{}:{}", device.name, port.number);
            self_test.extend(self_test::run(&options, &name));
            transfers.push(loopback::transfer(&options, Transport::Verbs, Some(name)));
        }
    }
    let kernel = read("/proc/sys/kernel/osrelease").unwrap_or_default();
    Facts {
        versions: format!(
            "slipring {}, Linux {kernel}, {}",
            env!("CARGO_PKG_VERSION"),
            std::env::consts::ARCH
        ),
        settings,
        policy,
        library_error,
        driverless: driverless(),
        devices,
        memory: memory(),
        transfers,
        self_test,
    }
}

/// The settings, and options with as many of them as can be used.
fn settings() -> (Settings, Options) {
    let mut settings = Settings::default();
    for (name, value) in std::env::vars_os().filter(|(_, value)| !value.is_empty()) {
        let name = name.to_string_lossy().into_owned();
        if VARIABLES.contains(&name.as_str()) {
            settings.variables.insert(name, value.to_string_lossy().trim().into());
        } else if name.starts_with("SLIPRING_") {
            settings.unknown.push(name);
        }
    }
    let (options, verbs) = (Options::from_env(), verbs::Settings::from_env());
    let verbs = verbs.and_then(|verbs| verbs.check().map(|()| verbs));
    settings.errors.extend(options.as_ref().err().map(ToString::to_string));
    settings.errors.extend(verbs.as_ref().err().map(ToString::to_string));
    settings.errors.dedup();
    let options = options.unwrap_or_default().verbs(|_| verbs.unwrap_or_default());
    settings.required_transport = options.required_transport().map(|t| t.to_string());
    settings.named = options.verbs_settings().ports().unwrap_or_default();
    let key =
        settings.variables.get("SLIPRING_KEY_FILE").and_then(|path| std::fs::metadata(path).ok());
    settings.key_is_public = key.is_some_and(|key| key.permissions().mode() & 0o004 != 0);
    settings.key_doubt = options.key_doubt();
    (settings, options)
}

fn policy(settings: &Settings) -> Policy {
    let error = Account::current().err().map(|error| error.to_string());
    let Ok(Some(store)) = Store::from_env() else { return Policy { error, ..Policy::default() } };
    let named = settings.variables.get("SLIPRING_POLICY");
    let absent = store.rules().unwrap_or_default().into_keys().filter(|cgroup| !cgroup.exists());
    Policy {
        error,
        missing_folder: named.filter(|_| !store.folder().exists()).cloned(),
        absent_cgroups: absent.map(|cgroup| cgroup.to_string()).collect(),
    }
}

fn access(file: &str) -> Access {
    match rustix::fs::access(file, rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK) {
        Ok(()) => Access::Granted,
        Err(rustix::io::Errno::NOENT) => Access::Missing,
        Err(_) => Access::Denied,
    }
}

fn device(name: &str, listed: bool, settings: &verbs::Settings) -> Device {
    const FILES: &str = "/sys/class/infiniband_verbs";
    let is_ours = |file: &String| read(format!("{FILES}/{file}/ibdev")).as_deref() == Some(name);
    let file = list(FILES).into_iter().find(is_ours).map(|file| format!("/dev/infiniband/{file}"));
    let driver = std::fs::read_link(format!("{DEVICES}/{name}/device/driver")).ok();
    let mut device = Device {
        name: name.into(),
        driver: driver.and_then(|path| Some(path.file_name()?.to_string_lossy().into())),
        firmware: read(format!("{DEVICES}/{name}/fw_ver")).filter(|version| !version.is_empty()),
        listed,
        access: file.as_deref().map_or(Access::Missing, access),
        file,
        ..Device::default()
    };
    match verbs::Device::open(name) {
        Ok(open) => {
            device.numa_node = open.numa_node();
            device.far_from_cpus = open.numa_node().is_some_and(|node| !may_run_on(node));
            let numbers = 1..=open.limits().port_count;
            device.ports = numbers.map(|number| port(&open, number, settings)).collect();
        }
        Err(error) => device.open_error = Some(error.to_string()),
    }
    device
}

fn may_run_on(node: u32) -> bool {
    let Ok(allowed) = sched_getaffinity(None) else { return true };
    let entries = list(format!("/sys/devices/system/node/node{node}"));
    let mut cpus = entries.iter().filter_map(|entry| entry.strip_prefix("cpu")?.parse().ok());
    entries.is_empty() || cpus.any(|cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu))
}

fn port(device: &verbs::Device, number: u8, settings: &verbs::Settings) -> Port {
    let folder = format!("{DEVICES}/{}/ports/{number}", device.name());
    let mut port = Port { number, rate: read(format!("{folder}/rate")), ..Port::default() };
    if let Ok(status) = device.port_status(number) {
        (port.active, port.ethernet, port.mtu_bytes) =
            (status.active, status.ethernet, status.mtu_bytes);
    }
    match verbs::Port::open(&settings.clone().device(format!("{}:{number}", device.name())), None) {
        Ok(open) => {
            let verbs::GidChoice { entry, reason, .. } = *open.gid();
            port.limited_member = open.is_limited_member();
            port.rdma_cm = open.wants_rdma_cm().then(|| access("/dev/infiniband/rdma_cm"));
            port.gid = Some(Gid {
                index: entry.index,
                address: entry.gid.ip().to_string(),
                reason,
                roce_version: match entry.kind {
                    GidKind::InfiniBand | GidKind::Iwarp => None,
                    GidKind::RoceV1 => Some(1),
                    GidKind::RoceV2 => Some(2),
                },
                link_local: entry.gid.is_link_local(),
                local: entry.local,
            });
        }
        Err(error) => port.error = Some(error.into()),
    }
    let index = port.gid.as_ref().map_or(0, |gid| gid.index);
    port.interface = read(format!("{folder}/gid_attrs/ndevs/{index}"));
    port
}

fn driverless() -> Vec<String> {
    const PCI: &str = "/sys/bus/pci/devices";
    let mut addresses = list(PCI);
    addresses.retain(|address| {
        let folder = Path::new(PCI).join(address);
        read(folder.join("vendor")).as_deref() == Some("0x15b3")
            && read(folder.join("class")).is_some_and(|class| class.starts_with("0x02"))
            && !folder.join("infiniband").exists()
    });
    addresses
}

fn memory() -> Memory {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let free = read("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    let modes = read("/sys/kernel/mm/transparent_hugepage/enabled");
    Memory {
        memlock_bytes: getrlimit(Resource::Memlock).current.filter(|_| !exempt),
        free_huge_pages: free.and_then(|count| count.parse().ok()).unwrap_or(0),
        transparent_huge_pages: modes
            .and_then(|modes| Some(modes.split(['[', ']']).nth(1)?.into())),
    }
}
