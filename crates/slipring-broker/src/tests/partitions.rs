//! Tenants on partitioned InfiniBand, each on a host with a broker of its own.

use std::net::IpAddr;

use slipring_fabric::Result;
use slipring_fabric::conformance::Pair;
use slipring_fabric::route::PortSummary;
use slipring_soft::sim::{Adapter, Network, Profile};

use super::{Rig, write};
use crate::tenant::Brokered;
use crate::{Adapters, Limits};

struct Host(Network, Profile);

impl Adapters for Host {
    type Provider = Adapter;

    fn survey(&self) -> Result<Vec<PortSummary>> {
        Ok(vec![self.1.summary()])
    }

    fn open(&self, _: (Option<&str>, IpAddr), _: usize, _: bool) -> Result<Adapter> {
        Ok(self.0.adapter(self.1.clone()))
    }
}

/// Connects tenants whose ports have these partition tables.
fn connect(tables: [&[u16]; 2]) -> Result<Pair<Brokered>> {
    let network = Network::new(1);
    Pair::connect(tables.map(|keys| {
        let mut profile = Profile::mlx5_infiniband();
        profile.partition_keys = keys.into();
        Rig::on(Host(network.clone(), profile), Limits::default()).open_with(false).unwrap()
    }))
}

#[test]
fn tenants_find_a_partition_of_both() {
    for tables in [
        [&[0x7fff, 0x8012][..], &[0x7fff, 0x8012]],
        [&[0x8012], &[0x8020, 0x0012]],
        [&[0x8020, 0x8012], &[0x8012]],
    ] {
        assert_eq!(write(&mut connect(tables).unwrap(), 8), Ok(()), "{tables:x?}");
    }
}

#[test]
fn tenants_that_share_no_partition_are_told_so() {
    let error = connect([&[0x7fff], &[0x7fff]]).unwrap_err().to_string();
    assert!(error.contains("0x7fff reaches none of ours"), "{error}");
}
