//! The host's rules, for tenants that apply none themselves.

use slipring_fabric::{Event, Remote};
use slipring_policy::traffic;

use super::*;

#[test]
fn a_limit_binds_all_of_a_tenants_connections_whatever_it_does_to_the_shared_budget() {
    let network = Network::new(1);
    let rig = Rig::on(network.clone(), Limits::default());
    // The policy reads the simulated clock, which follows the real one.
    std::thread::spawn(move || {
        loop {
            network.advance(Instant::now().saturating_duration_since(network.instant()));
            std::thread::sleep(Duration::from_millis(2));
        }
    });
    rig.set(|rule| rule.rate = Some("1MB/s".parse().unwrap()));
    let files = std::fs::read_dir(rig.store.folder()).unwrap().map(|file| file.unwrap().path());
    files
        .filter(|path| path.to_string_lossy().contains("budget-"))
        .for_each(|path| std::fs::remove_file(path).unwrap());
    let (pairs, started) = ([(); 3].map(|()| rig.pair().unwrap()), Instant::now());
    let pairs = std::thread::scope(|scope| {
        let writers =
            pairs.map(|mut pair| scope.spawn(move || write(&mut pair, 200_000).map(|()| pair)));
        writers.map(|writer| writer.join().unwrap().unwrap())
    });
    assert!(started.elapsed() >= Duration::from_millis(500), "{:?}", started.elapsed());
    let counted =
        traffic::read().into_iter().filter(|process| process.broker == Some(std::process::id()));
    assert!(counted.map(|process| process.bytes).any(|bytes| bytes == 600_000));
    drop(pairs);
}

#[test]
fn a_keepalive_passes_while_another_queue_pair_is_held() {
    let rig = Rig::new();
    rig.set(|rule| rule.rate = Some("100kbit".parse().unwrap()));
    let ((mut provider, maker), (mut far, theirs)) = (rig.open().unwrap(), rig.open().unwrap());
    let makers = [maker, theirs];
    let [held, probed] = [(); 2].map(|()| {
        let [a, b] = connect(&makers, DEPTHS).unwrap();
        far.add_queue(b).unwrap();
        provider.add_queue(a).unwrap()
    });
    let mut near = End::new(provider, held);
    near.domain.adopt(probed, DEPTHS);
    let source = near.region(&[0; 256 << 10], Access::empty());
    near.post(&[Work::new(Op::Send, source.local(0, 256 << 10)).signaled(1)]);
    near.domain.post(probed, &[Work::new(Op::Write(Remote::default()), None).signaled(2)]).unwrap();
    eventually(|| {
        near.drain();
        !near.events.is_empty()
    });
    assert_eq!(near.events, [Event::Completed { queue: probed, token: 2 }]);
}

#[test]
fn a_flood_of_empty_requests_is_paid_for() {
    let rig = Rig::new();
    rig.set(|rule| rule.rate = Some("100kbit".parse().unwrap()));
    let (mut pair, until) = (rig.pair().unwrap(), Instant::now() + Duration::from_millis(500));
    while Instant::now() < until {
        let End { domain, queue, .. } = &mut pair.near;
        domain.post(*queue, &[Work::new(Op::Write(Remote::default()), None).signaled(0)]).unwrap();
        pair.near.drain();
    }
    assert!(pair.near.events.len() < 300, "{}", pair.near.events.len());
}

#[test]
fn a_denied_peer_is_cut_off_and_cannot_be_connected_again() {
    let rig = Rig::new();
    let mut pair = rig.pair().unwrap();
    write(&mut pair, 8).unwrap();
    rig.set(|rule| rule.allow = vec!["203.0.113.1".parse().unwrap()]);
    pair.near.events.clear();
    pair.poll_until(|pair| pair.near.failure() == Some(Failure::Denied));
    assert!(rig.pair().unwrap_err().to_string().contains("the policy denies this peer"));
}

#[test]
fn a_port_that_the_broker_does_not_offer_is_refused() {
    let rig = Rig::new();
    let open = |name: &str| {
        tenant::open(&rig.socket, (Some(name.into()), [0; 4].into()), 64, false).is_ok()
    };
    assert_eq!(
        ["sim0", "sim0:1", "sim", "sim0:2", "sim0,mlx5_0"].map(open),
        [true, true, false, false, false]
    );
    assert!(tenant::survey(&rig.socket, &["sim0".into()]).is_ok());
    assert!(tenant::survey(&rig.socket, &["mlx5_0".into()]).is_err());
}
