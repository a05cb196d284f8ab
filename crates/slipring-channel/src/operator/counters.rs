//! A port's counters of congestion, resends and drops. Every driver has others, so each is optional.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

const HARDWARE: [&str; 17] = [
    // mlx5
    "local_ack_timeout_err",
    "np_cnp_sent",
    "np_ecn_marked_roce_packets",
    "out_of_buffer",
    "out_of_sequence",
    "packet_seq_err",
    "rnr_nak_retry_err",
    "roce_adp_retrans",
    "rp_cnp_handled",
    "rp_cnp_ignored",
    // Soft-RoCE
    "completer_retry_err",
    "duplicate_request",
    "out_of_seq_request",
    "rcvd_rnr_err",
    "rcvd_seq_err",
    "retry_exceeded_err",
    "link_downed",
];
const PORT: [&str; 4] = ["link_downed", "port_rcv_errors", "port_xmit_discards", "port_xmit_wait"];
const INTERFACE: [&str; 3] = ["rx_dropped", "rx_missed_errors", "tx_dropped"];

/// Reads those of a port such as `mlx5_0:1`, under the root of sysfs.
pub(crate) fn read(sys: &Path, port: &str) -> BTreeMap<String, u64> {
    let (device, number) = port.split_once(':').unwrap_or((port, "1"));
    let port = sys.join(format!("class/infiniband/{device}/ports/{number}"));
    let interface = fs::read_to_string(port.join("gid_attrs/ndevs/0")).unwrap_or_default();
    let interface = sys.join(format!("class/net/{}/statistics", interface.trim()));
    let places = [
        (port.join("hw_counters"), &HARDWARE[..]),
        (port.join("counters"), &PORT),
        (interface, &INTERFACE),
    ];
    let files = places
        .iter()
        .flat_map(|(folder, names)| names.iter().map(|&name| (name, folder.join(name))));
    files
        .filter_map(|(name, file)| {
            Some((name.into(), fs::read_to_string(file).ok()?.trim().parse().ok()?))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_counters_that_exist_are_given() {
        let sys = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("infiniband/mlx5_0/ports/2/hw_counters/np_cnp_sent", "7\n"),
            ("infiniband/mlx5_0/ports/2/counters/port_xmit_wait", "N/A (no PMA)\n"),
            ("infiniband/mlx5_0/ports/2/gid_attrs/ndevs/0", "eth3\n"),
            ("net/eth3/statistics/rx_dropped", "2\n"),
        ] {
            let file = sys.path().join("class").join(file);
            fs::create_dir_all(file.parent().unwrap())
                .and_then(|()| fs::write(&file, text))
                .unwrap();
        }
        assert_eq!(
            read(sys.path(), "mlx5_0:2"),
            [("np_cnp_sent".into(), 7), ("rx_dropped".into(), 2)].into()
        );
        assert!(read(sys.path(), "mlx5_0:1").is_empty());
    }
}
