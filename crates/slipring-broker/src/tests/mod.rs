//! A broker on a thread, with this process as its tenants.

mod golden;
mod misbehaviour;
mod partitions;
mod rules;
mod users;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slipring_fabric::conformance::{DEPTHS, End, Pair, connect};
use slipring_fabric::route::PortSummary;
use slipring_fabric::setup::MakeQueue;
use slipring_fabric::{Access, Failure, Memory, Op, ProtectionDomainId, Provider, Result, Work};
use slipring_policy::{Rule, Store};
use slipring_soft::sim::{self, Fault, Network, Profile};

use crate::tenant::{self, Brokered};
use crate::{Adapters, Broker, Limits};

const COMPLETIONS: usize = 256;

impl Adapters for Network {
    type Provider = sim::Adapter;

    fn survey(&self) -> Result<Vec<PortSummary>> {
        let mut summary = Profile::roce().summary();
        summary.name = "sim0:1".into();
        Ok(vec![summary])
    }

    fn open(
        &self,
        _: (Option<&str>, IpAddr),
        completions: usize,
        shared_receives: bool,
    ) -> Result<sim::Adapter> {
        let mut profile = Profile::roce();
        (profile.capabilities.completion_depth, profile.capabilities.reads_end_early) =
            (completions, true);
        let shared_depth = if shared_receives { completions / 2 } else { 0 };
        Ok(self.adapter(profile).with_shared_receives(shared_depth))
    }
}

struct Rig {
    socket: PathBuf,
    store: Store,
    _folder: tempfile::TempDir,
}

impl Rig {
    fn on(adapters: impl Adapters, limits: Limits) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (socket, store) = (folder.path().join("broker"), Store::new(folder.path()));
        let broker = Broker::bind(&socket, adapters, store.clone(), limits).unwrap();
        std::thread::spawn(move || broker.run());
        Self { socket, store, _folder: folder }
    }

    fn new() -> Self {
        Self::on(Network::new(1), Limits::default())
    }

    fn set(&self, change: impl FnOnce(&mut Rule)) {
        self.store.change(|rules| change(rules.entry("/".parse().unwrap()).or_default())).unwrap();
    }

    fn open(&self) -> Result<(Brokered, Arc<dyn MakeQueue>)> {
        let tenant = self.open_with(false)?;
        let maker = tenant.queue_maker(ProtectionDomainId::FIRST)?;
        Ok((tenant, maker))
    }

    fn open_with(&self, shared_receives: bool) -> Result<Brokered> {
        tenant::open(&self.socket, (None, [192, 0, 2, 1].into()), COMPLETIONS, shared_receives)
    }

    /// Two connections, with a queue pair between them.
    fn pair(&self) -> Result<Pair<Brokered>> {
        Pair::connect([self.open_with(false)?, self.open_with(false)?])
    }
}

/// WRITEs `len` bytes from the near end to the far one.
fn write(pair: &mut Pair<Brokered>, len: usize) -> Result<(), Failure> {
    let source = pair.near.region(&vec![7; len], Access::empty());
    let target = pair.far.region(&vec![0; len], Access::REMOTE_WRITE);
    pair.run(Work::new(Op::Write(target.remote()), source.local(0, len)))?;
    assert_eq!(target.memory().view(0, len).to_vec(), vec![7; len]);
    [(&mut pair.near, source), (&mut pair.far, target)]
        .into_iter()
        .for_each(|(end, region)| end.domain.deregister(&region).unwrap());
    Ok(())
}

#[track_caller]
fn eventually(mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_done() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Sends twice from one place in memory that is sealed against the broker.
fn send_from_sealed_memory(rig: &Rig) {
    let (mut pair, memory) = (rig.pair().unwrap(), Memory::lendable_read_only(8192).unwrap());
    let source = pair.near.domain.register(memory, Access::empty()).unwrap();
    let target = pair.far.region(&[0; 1000], Access::REMOTE_WRITE);
    for byte in [1, 2] {
        source.memory().write(4000, &[byte; 1000]);
        pair.run(Work::new(Op::Write(target.remote()), source.local(4000, 1000))).unwrap();
        assert_eq!(target.memory().view(0, 1000).to_vec(), [byte; 1000]);
    }
}

#[test]
fn sealed_memory_is_sent_whether_or_not_the_kernel_can_pin_it() {
    let network = Network::new(1);
    let rig = Rig::on(network.clone(), Limits::default());
    send_from_sealed_memory(&rig);
    network.refuse_read_only_memory();
    send_from_sealed_memory(&rig);
}

#[test]
#[ignore = "needs an RDMA device"]
fn sealed_memory_is_sent_on_verbs() {
    send_from_sealed_memory(&Rig::on(
        slipring_verbs::Settings::from_env().unwrap(),
        Limits::default(),
    ));
}

#[test]
fn work_on_an_adapter_that_has_silently_stopped_fails_and_an_idle_queue_pair_stays() {
    let network = Network::new(1);
    let rig = Rig::on(network.clone(), Limits::default());
    let (mut hung, mut idle) = (rig.pair().unwrap(), rig.pair().unwrap());
    let probe = Work::new(Op::Write(Default::default()), None);
    // No completion is due for it.
    idle.near.post(&[probe]);
    network.inject(0, Fault::Hang);
    hung.near.post(&[probe.signaled(1)]);
    eventually(|| {
        hung.near.drain();
        hung.near.failure() == Some(Failure::Unreachable)
    });
    write(&mut idle, 8).unwrap();
}

fn with_remote_reads(adapters: impl Adapters) -> Rig {
    Rig::on(adapters, Limits { remote_reads: true, ..Limits::default() })
}

mod on_sim {
    fn rig() -> super::Rig {
        super::with_remote_reads(super::Network::new(1))
    }
    fn connect() -> super::Pair<super::Brokered> {
        rig().pair().unwrap()
    }
    fn tenants() -> [super::Brokered; 2] {
        let rig = rig();
        [(); 2].map(|()| rig.open_with(true).unwrap())
    }
    slipring_fabric::conformance_tests!(connect);
    slipring_fabric::protection_domain_tests!(tenants);
}

mod on_verbs {
    fn rig() -> super::Rig {
        super::with_remote_reads(slipring_verbs::Settings::from_env().unwrap())
    }
    fn connect() -> super::Pair<super::Brokered> {
        rig().pair().unwrap()
    }
    fn tenants() -> [super::Brokered; 2] {
        let rig = rig();
        [(); 2].map(|()| rig.open_with(true).unwrap())
    }
    slipring_fabric::conformance_tests!(
        #[ignore = "needs an RDMA device"]
        connect
    );
    slipring_fabric::protection_domain_tests!(
        #[ignore = "needs an RDMA device"]
        tenants
    );
}
