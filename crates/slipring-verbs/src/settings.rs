use std::str::FromStr;

use slipring_fabric::route::PartitionChoice;

use crate::{Error, Result};

/// Which adapter to use, and how its packets travel.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Settings {
    pub(crate) device: Option<String>,
    /// GID indexes, each for one device or for any.
    gid_indexes: Vec<(Option<String>, u8)>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: u8,
    pub(crate) partition: PartitionChoice,
    pub(crate) retry_timeout: u8,
    pub(crate) max_mtu_bytes: u16,
    pub(crate) ordered_placement: Option<bool>,
    pub(crate) rdma_cm: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: None,
            gid_indexes: Vec::new(),
            traffic_class: None,
            service_level: 0,
            partition: PartitionChoice::Any,
            retry_timeout: 16,
            max_mtu_bytes: 4096,
            ordered_placement: None,
            rdma_cm: false,
        }
    }
}

impl Settings {
    /// The defaults, changed by the `SLIPRING_*` variables that the methods below name.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let get = |name| lookup(name).map(|text| text.trim().to_owned()).filter(|t| !t.is_empty());
        let mut settings = Self { device: get("SLIPRING_DEVICE"), ..Self::default() };
        for item in get("SLIPRING_GID").iter().flat_map(|list| list.split(',')) {
            let allowed = "an index from 0 to 255, or a list such as mlx5_0=3,mlx5_1=7";
            settings = match item.split_once('=') {
                Some((device, index)) => {
                    settings.gid_index_for(device.trim(), parse("SLIPRING_GID", index, allowed)?)
                }
                None => settings.gid_index(parse("SLIPRING_GID", item, allowed)?),
            };
        }
        let number = |name, range: std::ops::RangeInclusive<u8>| {
            let Some(text) = get(name) else { return Ok(None) };
            let value = parse(name, &text, &format!("from {} to {}", range.start(), range.end()))?;
            Error::check_range(name, value, range).map(|()| Some(value))
        };
        settings.traffic_class = number("SLIPRING_TRAFFIC_CLASS", 0..=255)?;
        settings.service_level =
            number("SLIPRING_SERVICE_LEVEL", 0..=15)?.unwrap_or(settings.service_level);
        settings.retry_timeout =
            number("SLIPRING_RETRY_TIMEOUT", 1..=31)?.unwrap_or(settings.retry_timeout);
        settings = match (get("SLIPRING_PKEY"), number("SLIPRING_PKEY_INDEX", 0..=255)?) {
            (Some(_), Some(index)) => {
                return Err(Error::setting(
                    "SLIPRING_PKEY_INDEX",
                    index,
                    "unset if SLIPRING_PKEY is set",
                ));
            }
            (Some(key), None) => settings.pkey(parse_key(&key)?),
            (None, Some(index)) => settings.pkey_index(index),
            (None, None) => settings,
        };
        if let Some(text) = get("SLIPRING_MAX_MTU") {
            settings.max_mtu_bytes = parse("SLIPRING_MAX_MTU", &text, MTUS)?;
            check_mtu("SLIPRING_MAX_MTU", settings.max_mtu_bytes)?;
        }
        let flag = |name| get(name).map(|text| parse(name, &text, "true or false")).transpose();
        settings.ordered_placement = flag("SLIPRING_ORDERED_PLACEMENT")?;
        settings.rdma_cm = flag("SLIPRING_RDMA_CM")?.unwrap_or(false);
        Ok(settings)
    }

    /// Uses this device, as `mlx5_0` or with a port as `mlx5_0:2`, or those of a list such as
    /// `mlx5_0,mlx5_3`. `SLIPRING_DEVICE`.
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// Uses this GID index. `SLIPRING_GID=3`.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.gid_indexes.push((None, index));
        self
    }

    /// Uses this GID index on one device. `SLIPRING_GID=mlx5_0=3,mlx5_1=7`.
    pub fn gid_index_for(mut self, device: impl Into<String>, index: u8) -> Self {
        self.gid_indexes.push((Some(device.into()), index));
        self
    }

    /// Marks packets with this traffic class, which is four times the DSCP. It must match the
    /// network's lossless class. The default is 0, or with rdma_cm the host's. `SLIPRING_TRAFFIC_CLASS`.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class: Some(traffic_class), ..self }
    }

    /// Uses this service level, 0 to 15. Default 0. `SLIPRING_SERVICE_LEVEL`.
    pub fn service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    /// Uses the InfiniBand partition with this key. The default is either end's first with a full membership, if the
    /// other end is in it too. rdma_cm picks its own.
    /// `SLIPRING_PKEY=0x8012`.
    pub fn pkey(self, key: u16) -> Self {
        Self { partition: PartitionChoice::Key(key), ..self }
    }

    /// Like [`pkey`](Self::pkey), by the place in the port's table. `SLIPRING_PKEY_INDEX`.
    pub fn pkey_index(self, pkey_index: u8) -> Self {
        Self { partition: PartitionChoice::Index(pkey_index.into()), ..self }
    }

    /// Resends after 4.096 µs × 2^`exponent`, and gives up after seven tries. From 1 to 31.
    /// Default 16, which is 268 ms a try. irdma ignores it. `SLIPRING_RETRY_TIMEOUT`.
    pub fn retry_timeout(self, exponent: u8) -> Self {
        Self { retry_timeout: exponent, ..self }
    }

    /// Caps the MTU, for a switch that allows less than the ports do. rdma_cm picks its own.
    /// `SLIPRING_MAX_MTU`.
    pub fn max_mtu_bytes(self, max_mtu_bytes: u16) -> Self {
        Self { max_mtu_bytes, ..self }
    }

    /// States whether WRITEs land in the order they were posted. By default only
    /// the kernel's software devices are trusted to. `SLIPRING_ORDERED_PLACEMENT`.
    pub fn ordered_placement(self, ordered: bool) -> Self {
        Self { ordered_placement: Some(ordered), ..self }
    }

    /// Connects through rdma_cm, which iWARP always does. `SLIPRING_RDMA_CM`.
    pub fn rdma_cm(self, rdma_cm: bool) -> Self {
        Self { rdma_cm, ..self }
    }

    /// The devices that [`device`](Self::device) has named, each with its port if it was given one.
    #[doc(hidden)]
    pub fn ports(&self) -> Result<Vec<(String, Option<u8>)>> {
        let Some(list) = &self.device else { return Ok(Vec::new()) };
        let malformed = || {
            Error::setting(
                "device",
                format_args!("{list:?}"),
                "like mlx5_0, mlx5_0:1 or mlx5_0,mlx5_1",
            )
        };
        let mut ports = Vec::new();
        for item in list.split(',') {
            let (name, number) =
                item.split_once(':').map_or((item, None), |(name, n)| (name, Some(n)));
            let number = number.map(|text| text.trim().parse().map_err(|_| malformed()));
            let port = (name.trim().to_owned(), number.transpose()?);
            if port.0.is_empty() {
                return Err(malformed());
            } else if !ports.contains(&port) {
                ports.push(port);
            }
        }
        Ok(ports)
    }

    pub(crate) fn gid_index_of(&self, device: &str) -> Option<u8> {
        let latest = |wanted: Option<&str>| {
            self.gid_indexes.iter().rfind(|(name, _)| name.as_deref() == wanted)
        };
        latest(Some(device)).or(latest(None)).map(|&(_, index)| index)
    }

    /// Refuses a value that is out of range.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        Error::check_range("service_level", self.service_level, 0..=15)?;
        Error::check_range("retry_timeout", self.retry_timeout, 1..=31)?;
        check_mtu("max_mtu_bytes", self.max_mtu_bytes)?;
        self.ports().map(drop)
    }
}

const MTUS: &str = "a power of two from 256 to 4096";

fn check_mtu(name: &'static str, bytes: u16) -> Result<()> {
    let known = bytes.is_power_of_two() && (256..=4096).contains(&bytes);
    if known { Ok(()) } else { Err(Error::setting(name, bytes, MTUS)) }
}

/// Bare digits are refused, since tools print keys in hexadecimal and some take them in decimal.
fn parse_key(text: &str) -> Result<u16> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let key = digits.and_then(|digits| u16::from_str_radix(digits, 16).ok());
    key.ok_or_else(|| Error::setting("SLIPRING_PKEY", format_args!("{text:?}"), "like 0x8012"))
}

fn parse<T: FromStr>(name: &'static str, text: &str, allowed: &str) -> Result<T> {
    text.trim().parse().map_err(|_| Error::setting(name, format_args!("{text:?}"), allowed))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::from_variables(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn gid_can_be_set_for_each_device() {
        let settings = with("SLIPRING_GID", "mlx5_0=3, 1 ,mlx5_1=7").unwrap();
        let indexes = ["mlx5_0", "mlx5_1", "mlx5_2"].map(|name| settings.gid_index_of(name));
        assert_eq!(indexes, [Some(3), Some(7), Some(1)]);
        assert_eq!(with("SLIPRING_GID", "").unwrap(), Settings::default());
    }

    #[test]
    fn devices_can_be_listed_with_or_without_ports() {
        let ports = |list| with("SLIPRING_DEVICE", list).unwrap().ports();
        let expected = [("mlx5_0".into(), Some(2)), ("mlx5_3".into(), None)];
        assert_eq!(ports("mlx5_0:2, mlx5_3,mlx5_3").unwrap(), expected);
        for list in ["mlx5_0,", "mlx5_0:x", ":1"] {
            assert!(ports(list).unwrap_err().to_string().contains(list));
        }
    }

    #[test]
    fn partition_is_named_by_key_or_by_index_but_not_both() {
        assert_eq!(with("SLIPRING_PKEY", " 0x80aB ").unwrap(), Settings::default().pkey(0x80ab));
        assert_eq!(with("SLIPRING_PKEY_INDEX", "2").unwrap(), Settings::default().pkey_index(2));
        assert!(with("SLIPRING_PKEY", "8012").unwrap_err().to_string().contains("like 0x8012"));
        let both = Settings::from_variables(|name| name.contains("PKEY").then(|| "1".into()));
        assert!(both.unwrap_err().to_string().contains("unset if SLIPRING_PKEY is set"));
    }

    #[test]
    fn bad_variable_is_refused_with_its_name_value_and_range() {
        let error = |name, value| with(name, value).unwrap_err().to_string();
        assert_eq!(
            error("SLIPRING_SERVICE_LEVEL", "16"),
            "SLIPRING_SERVICE_LEVEL is 16, but must be from 0 to 15"
        );
        assert_eq!(
            error("SLIPRING_TRAFFIC_CLASS", "high"),
            "SLIPRING_TRAFFIC_CLASS is \"high\", but must be from 0 to 255"
        );
        assert!(error("SLIPRING_MAX_MTU", "1500").starts_with("SLIPRING_MAX_MTU is 1500"));
        assert_eq!(with("SLIPRING_MAX_MTU", "1024").unwrap().max_mtu_bytes, 1024);
        assert!(error("SLIPRING_GID", "mlx5_0=").starts_with("SLIPRING_GID is \"\""));
    }
}
