//! Findings on the `SLIPRING_*` variables.

use super::{Findings, Level};
use crate::doctor::facts::{Facts, Settings, VARIABLES};

impl Findings {
    pub(super) fn settings(&mut self, settings: &Settings) {
        let set = Vec::from_iter(
            settings.variables.iter().map(|(name, value)| format!("{name}={value}")),
        );
        if settings.errors.is_empty() {
            self.ok("settings", if set.is_empty() { "the defaults".into() } else { set.join(" ") });
        }
        for error in &settings.errors {
            self.add(
                Level::Problem,
                "settings",
                error,
                "correct or unset the variable; until then nothing can connect",
            );
        }
        for name in &settings.unknown {
            let distance = |known: &&str| strsim::damerau_levenshtein(known, name);
            let text = format!("{name} is set, but is not a setting");
            match VARIABLES.into_iter().min_by_key(distance).filter(|known| distance(known) <= 2) {
                Some(known) => {
                    self.add(Level::Problem, "settings", text, format!("rename it to {known}"))
                }
                None => self.add(
                    Level::Note,
                    "settings",
                    text,
                    "unset it, or see docs/settings.md for the names",
                ),
            }
        }
        if let Some(doubt) = &settings.key_doubt {
            self.add(
                Level::Note,
                "settings",
                format!("in SLIPRING_KEY_FILE, {doubt}"),
                "write each key on a line of its own, and each comment on one that begins with `# `",
            );
        }
        if settings.key_is_public {
            self.add(
                Level::Note,
                "settings",
                "every user can read SLIPRING_KEY_FILE",
                "run `chmod o-r` on it",
            );
        }
    }

    /// Devices and ports that settings name, and the host lacks.
    pub(super) fn named_devices(&mut self, Facts { settings, devices, .. }: &Facts) {
        let gids =
            settings.variables.get("SLIPRING_GID").into_iter().flat_map(|list| list.split(','));
        let gids =
            gids.filter_map(|item| Some(("SLIPRING_GID", item.split_once('=')?.0.trim(), None)));
        let named =
            settings.named.iter().map(|(name, port)| ("SLIPRING_DEVICE", name.as_str(), *port));
        let known = Vec::from_iter(devices.iter().map(|device| device.name.as_str())).join(", ");
        for (variable, name, port) in named.chain(gids) {
            let count =
                devices.iter().find(|device| device.name == name).map(|device| device.ports.len());
            let (text, remedy) = match (count, port) {
                (None, _) if known.is_empty() => (
                    format!("{variable} names {name}, but this host has no device"),
                    "unset it".into(),
                ),
                (None, _) => (
                    format!("{variable} names {name}, which does not exist"),
                    format!("choose from {known}"),
                ),
                (Some(count @ 1..), Some(port)) if !(1..=count).contains(&usize::from(port)) => (
                    format!("{variable} names port {port} of {name}, which has {count}"),
                    format!("name a port from 1 to {count}, or the device alone"),
                ),
                _ => continue,
            };
            self.add(Level::Problem, "settings", text, remedy);
        }
    }

    pub(super) fn traffic_class(&mut self, settings: &Settings) {
        let class = settings.variables.get("SLIPRING_TRAFFIC_CLASS");
        let Ok(class) = class.map_or(Ok(0), |text| text.parse::<u8>()) else { return };
        let text = format!("{class}, which is DSCP {}", class / 4);
        let remedy = match class {
            0 => "if the network has a lossless class, set SLIPRING_TRAFFIC_CLASS to four times its DSCP".into(),
            ..64 if class % 4 != 0 => format!("if you meant DSCP {class}, set SLIPRING_TRAFFIC_CLASS={}", class * 4),
            _ => return self.ok("traffic class", text),
        };
        self.add(Level::Note, "traffic class", text, remedy);
    }
}
