//! A lone guest's changes to rxe1.

use std::time::{Duration, Instant};

use slipring_fabric::loopback::{DEPTHS, connect_within};
use slipring_fabric::{Depths, ProtectionDomainId, Provider};
use slipring_tests::shell;
use slipring_verbs::{Port, QueuePair, Settings, Verbs};

/// Gives `eth1` another address while its port is open. The next queue pair must have that, with no failure before it.
pub(crate) fn readdress() {
    let port = Port::open(&Settings::default().device("rxe1"), None).unwrap();
    let (mut provider, started) = (Verbs::new(port, 64).unwrap(), Instant::now());
    let address = |provider: &Verbs| {
        provider
            .maker()
            .prepare(Depths { send: 4, receive: 4 })
            .unwrap()
            .address()
            .gid
            .ip()
            .to_string()
    };
    assert_eq!(address(&provider), "198.51.100.1");
    shell("ip address del 198.51.100.1/24 dev eth1; ip address add 198.51.100.9/24 dev eth1");
    // The kernel changes its table in the background, and then reports that.
    while !(provider.take_port_change() && address(&provider) == "198.51.100.9") {
        assert!(
            started.elapsed() < Duration::from_secs(30),
            "the port is still at {}",
            address(&provider)
        );
        std::thread::sleep(Duration::from_millis(100));
        provider.inspect().unwrap();
    }
    shell("ip address del 198.51.100.9/24 dev eth1; ip address add 198.51.100.1/24 dev eth1");
}

/// The traffic class that the administrator has chosen for rdma_cm must hold unless the user sets one, even zero.
pub(crate) fn keep_default_class() {
    const FOLDER: &str = "/sys/kernel/config/rdma_cm/rxe1";
    let class = |settings: Settings| {
        let port = Port::open(&settings.device("rxe1").rdma_cm(true), None).unwrap();
        let provider = Verbs::new(port, 64).unwrap();
        let makers = [(); 2].map(|()| provider.queue_maker(ProtectionDomainId::FIRST).unwrap());
        let [near, _far] = connect_within(Duration::from_secs(30), &makers, DEPTHS).unwrap();
        near.into_connected::<QueuePair>().unwrap().status().unwrap().traffic_class
    };
    shell(&format!(
        "mount -t configfs guest /sys/kernel/config; mkdir {FOLDER}; echo 104 > {FOLDER}/ports/1/default_roce_tos"
    ));
    assert_eq!([Settings::default(), Settings::default().traffic_class(0)].map(class), [104, 0]);
    shell(&format!(
        "echo 0 > {FOLDER}/ports/1/default_roce_tos; rmdir {FOLDER}; umount /sys/kernel/config"
    ));
}
