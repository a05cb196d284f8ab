//! Findings on libibverbs, devices and ports.

use super::{Findings, Level, allowed_ports};
use crate::doctor::facts::{Access, Cause, Device, Facts, Port};

fn has_usable_port(facts: &Facts) -> bool {
    allowed_ports(facts).any(|port| port.gid.is_some())
}

fn problem_if(matters: bool) -> Level {
    if matters { Level::Problem } else { Level::Note }
}

/// What is wrong with a device file, and the remedy.
fn file_fault(file: &str, access: Access) -> Option<(String, &'static str)> {
    match access {
        Access::Granted => None,
        Access::Missing => Some((
            format!("{file} is missing"),
            "in a container pass it in, as with `docker run --device /dev/infiniband`; on a host install rdma-core and run `udevadm trigger`",
        )),
        Access::Denied => Some((
            format!("this user may not open {file}"),
            "allow reading and writing, as rdma-core's udev rules do",
        )),
    }
}

impl Findings {
    pub(super) fn rdma(&mut self, facts: &Facts) {
        for address in &facts.driverless {
            let text = format!("the adapter at PCI {address} has no RDMA device");
            self.add(Level::Note, "rdma", text, "load its driver, as with `modprobe mlx5_ib`");
        }
        let required = facts.settings.required_transport.as_deref() == Some("verbs");
        if required && !has_usable_port(facts) {
            let remedy = "provide one, or allow other transports with SLIPRING_TRANSPORT=auto";
            self.add(Level::Problem, "rdma", "verbs is required, but no port can be used", remedy);
        } else if facts.devices.is_empty() {
            let text = "this host has no RDMA device, so connections use shared memory or TCP";
            let remedy =
                "to try verbs without an adapter: `rdma link add rxe0 type rxe netdev eth0`";
            self.add(Level::Note, "rdma", text, remedy);
        }
        if let Some(error) = &facts.library_error {
            let remedy = "RDMA needs libibverbs and its providers: ibverbs-providers on Debian, libibverbs on Red Hat";
            self.add(
                problem_if(required || !facts.devices.is_empty()),
                "libibverbs",
                error,
                remedy,
            );
        }
    }

    pub(super) fn device(&mut self, device: &Device, facts: &Facts) {
        let (name, level) = (&device.name, problem_if(facts.settings.allows(&device.name, None)));
        if let Some(error) = &device.open_error {
            let driver =
                device.driver.as_ref().map_or(String::new(), |driver| format!(" for {driver}"));
            match device.file.as_ref().map(|file| file_fault(file, device.access)) {
                None => self.add(level, name, "the kernel offers no device file for it", "run `modprobe ib_uverbs`"),
                Some(Some((text, remedy))) => self.add(level, name, text, remedy),
                // That has a finding of its own.
                Some(None) if facts.library_error.is_some() => {}
                Some(None) if !device.listed => self.add(
                    level,
                    name,
                    "the kernel has it, but libibverbs does not list it",
                    format!("install the provider library{driver} (ibverbs-providers on Debian), and check /etc/libibverbs.d"),
                ),
                Some(None) => self.add(level, name, error, "in a container, allow the device with `--device`; otherwise see `dmesg`"),
            }
            return;
        }
        let node =
            device.numa_node.map_or("no NUMA node".into(), |node| format!("NUMA node {node}"));
        let firmware = device.firmware.as_ref().map(|version| format!("firmware {version}"));
        let parts = [device.driver.clone(), firmware, device.file.clone(), Some(node.clone())];
        self.ok(name, Vec::from_iter(parts.into_iter().flatten()).join(", "));
        if device.far_from_cpus {
            let text = format!("this process may run on no CPU of {node}");
            self.add(
                Level::Note,
                name,
                text,
                "move it there with `numactl --cpunodebind` or its cpuset",
            );
        }
        for port in &device.ports {
            let subject = format!("{name}:{}", port.number);
            if facts.settings.allows(name, Some(port.number)) {
                // Many adapters have a port with no cable.
                let named = facts.settings.named.contains(&(name.clone(), Some(port.number)))
                    || !facts.settings.named.is_empty()
                        && device.ports.iter().all(|port| port.gid.is_none());
                match &port.error {
                    Some(error) if port.is_unsuitable() => {
                        self.add(
                            problem_if(named),
                            &subject,
                            &error.text,
                            "use another adapter, or let connections use TCP",
                        );
                    }
                    _ => self.port(&subject, port, problem_if(named || !has_usable_port(facts))),
                }
            } else {
                self.ok(&subject, "not used, since SLIPRING_DEVICE leaves it out");
            }
        }
    }

    fn port(&mut self, subject: &str, port: &Port, if_down: Level) {
        let interface = port.interface.as_deref().unwrap_or("its interface");
        if !port.active {
            let remedy = match port.ethernet {
                true => format!("check the cable, and that {interface} is up in `ip link`"),
                false => "check the cable, and that a subnet manager runs".into(),
            };
            return self.add(if_down, subject, "the port is down", remedy);
        }
        let Some(gid) = &port.gid else {
            let fault = port.error.clone().unwrap_or_default();
            let remedy = match fault.cause {
                Cause::Partition => {
                    "correct or unset SLIPRING_PKEY and SLIPRING_PKEY_INDEX, and check the subnet manager's partitions"
                }
                _ => {
                    "correct or unset SLIPRING_GID, and check that the port's interface has an address"
                }
            };
            return self.add(Level::Problem, subject, fault.text, remedy);
        };
        let link =
            if port.ethernet { format!("Ethernet on {interface}") } else { "InfiniBand".into() };
        let rate = port.rate.as_ref().map_or(String::new(), |rate| format!(", {rate}"));
        self.ok(subject, format!("active, {link}{rate}, MTU {}", port.mtu_bytes));
        self.ok(subject, format!("GID {} ({}): {}", gid.index, gid.address, gid.reason));
        let doubt = match gid.roce_version {
            Some(1) => Some((
                "RoCE v1 crosses no router, and reaches no v2 peer",
                "unset SLIPRING_GID, or enable RoCE v2".into(),
            )),
            Some(_) if gid.link_local => Some((
                "a link-local GID crosses no router",
                format!("give {interface} an IP address, and unset SLIPRING_GID"),
            )),
            Some(_) if !gid.local => Some((
                "the GID is not an address of this network namespace",
                "use the host's network, or give the container an interface on the adapter".into(),
            )),
            _ => None,
        };
        if let Some((text, remedy)) = doubt {
            self.add(Level::Note, subject, text, remedy);
        }
        if port.is_roce() && port.mtu_bytes < 4096 {
            let text = format!("an MTU of {} takes more packets than 4096 would", port.mtu_bytes);
            self.add(
                Level::Note,
                subject,
                text,
                format!("raise the MTU to 4200 or more on the switches, and then on {interface}"),
            );
        }
        if let Some((text, _)) =
            port.rdma_cm.and_then(|access| file_fault("/dev/infiniband/rdma_cm", access))
        {
            self.add(
                Level::Problem,
                subject,
                text,
                "run `modprobe rdma_ucm`, and give this user or container the file",
            );
        }
        if !port.can_loop_back() {
            let text = match port.limited_member {
                true => {
                    "it is only a limited member of its partitions, so it reaches full members and not itself"
                }
                false => "it connects through rdma_cm, which a loopback cannot test",
            };
            self.add(
                Level::Note,
                subject,
                text,
                "run `slipring ping --transport verbs` to a server on the adapter's address",
            );
        }
    }
}
