//! The simulator catches each mistake that Soft-RoCE would forgive.

use slipring_fabric::conformance::pattern;
use slipring_fabric::route::{GidHints, Path};
use slipring_fabric::*;
use slipring_soft::sim::{Adapter, Fault, Network, Profile};

const DEPTHS: Depths = Depths { send: 4, receive: 4 };

/// Two adapters, used raw, with no `Domain` to keep them from harm.
struct Rig {
    network: Network,
    near: Adapter,
    far: Adapter,
    queue: QueueId,
    far_queue: QueueId,
}

struct Buffer {
    memory: Memory,
    local: Local,
    remote: Remote,
}

impl Buffer {
    fn new(adapter: &mut Adapter, bytes: &[u8], access: Access) -> Self {
        let memory = Memory::new(bytes.len()).unwrap();
        memory.write(0, bytes);
        let (region, remote) =
            adapter.register(ProtectionDomainId::FIRST, &memory, access).unwrap();
        Self { memory, local: Local { region, offset: 0, len: bytes.len() }, remote }
    }

    fn bytes(&self) -> Vec<u8> {
        self.memory.view(0, self.local.len).to_vec()
    }
}

impl Rig {
    fn new(seed: u64, profile: Profile) -> Self {
        let network = Network::new(seed);
        network.set_manual(true);
        let (mut near, mut far) = (network.adapter(profile.clone()), network.adapter(profile));
        let (queue, far_queue) = near.connect_to(&mut far, DEPTHS).unwrap();
        Self { network, near, far, queue, far_queue }
    }

    /// Posts a WRITE of `len` patterned bytes, and returns its source and target.
    fn write(&mut self, len: usize, extra: Access) -> (Buffer, Buffer) {
        let source = Buffer::new(&mut self.near, &pattern(len), Access::empty());
        let target = Buffer::new(&mut self.far, &vec![0; len], Access::REMOTE_WRITE | extra);
        self.post(Work::new(Op::Write(target.remote), source.local).signaled(0)).unwrap();
        (source, target)
    }

    fn post(&mut self, work: Work) -> Result<()> {
        self.near.post(self.queue, &[work]).map_err(|refused| refused.error)
    }

    fn outcome(&mut self) -> Result<(), Failure> {
        self.network.settle();
        match self.near.poll().unwrap().unwrap() {
            Event::Failed { cause, .. } | Event::Broken { cause, .. } => Err(cause),
            _ => Ok(()),
        }
    }

    /// Whether `seen` holds after any step.
    fn ever(&self, seen: impl Fn() -> bool) -> bool {
        std::iter::from_fn(|| self.network.step().then(&seen)).any(|seen| seen)
    }
}

fn probe() -> Work {
    Work::new(Op::Write(Remote::default()), None)
}

fn on_some_seed(happens: impl Fn(u64) -> bool) -> bool {
    (0..200).any(happens)
}

#[test]
fn send_slots_are_exact_and_freed_only_by_polling_a_completion() {
    let mut rig = Rig::new(0, Profile::roce());
    rig.near.post(rig.queue, &[probe(), probe(), probe(), probe().signaled(0)]).unwrap();
    rig.network.settle();
    assert!(matches!(rig.post(probe()), Err(Error::Full)));
    rig.outcome().unwrap();
    rig.near.post(rig.queue, &[probe(); 4]).unwrap();
    rig.network.settle();
    assert_eq!(rig.near.poll().unwrap(), None);
    assert!(matches!(rig.post(probe()), Err(Error::Full)), "unsignaled work clogs the queue");
}

#[test]
fn last_byte_can_land_first_even_in_a_word() {
    for len in [8, 4096] {
        assert!(on_some_seed(|seed| {
            let mut rig = Rig::new(seed, Profile::roce());
            let (_, target) = rig.write(len, Access::empty());
            rig.ever(|| target.bytes()[len - 1] != 0 && target.bytes()[0] == 0)
        }));
    }
}

#[test]
fn writes_pass_each_other_only_when_relaxed_or_unordered() {
    let passes = |profile: Profile, extra| {
        on_some_seed(|seed| {
            let mut rig = Rig::new(seed, profile.clone());
            let [(_, payload), (_, flag)] = [100, 1].map(|len| rig.write(len, extra));
            rig.ever(|| flag.bytes() == [1] && payload.bytes() != pattern(100))
        })
    };
    assert!(!passes(Profile::roce(), Access::empty()));
    assert!(passes(Profile::roce(), Access::RELAXED_ORDER));
    assert!(passes(Profile::roce().unordered(), Access::empty()));
}

#[test]
fn write_overtakes_a_read_unless_fenced() {
    let overtakes = |fenced| {
        on_some_seed(|seed| {
            let mut rig = Rig::new(seed, Profile::roce());
            let [copy, ones] =
                [[0], [1]].map(|b| Buffer::new(&mut rig.near, &b, Access::LOCAL_WRITE));
            let target =
                Buffer::new(&mut rig.far, &[7], Access::REMOTE_READ | Access::REMOTE_WRITE);
            rig.post(Work::new(Op::Read(target.remote), copy.local)).unwrap();
            rig.post(Work { fenced, ..Work::new(Op::Write(target.remote), ones.local) }).unwrap();
            rig.ever(|| copy.bytes() == [1])
        })
    };
    assert!(overtakes(false) && !overtakes(true));
}

#[test]
fn ends_that_disagree_or_use_a_decoy_gid_cannot_talk() {
    type Case = (&'static str, Option<u8>, u8, fn(&mut Path));
    let cases: [Case; 6] = [
        ("different MTUs", None, 0, |path| path.mtu_bytes = 512),
        ("READ depths", None, 0, |path| path.read_depth = 8),
        ("hop limit", None, 0, |path| path.hop_limit = Some(1)),
        ("route header", None, 0, |path| path.hop_limit = None),
        ("traffic classes", None, 104, |_| {}),
        ("GID", Some(3), 0, |_| {}),
    ];
    for (expected, index, traffic_class, tamper) in cases {
        let mut rig = Rig::new(0, Profile::roce());
        let mut profile = Profile::roce();
        profile.traffic_class = traffic_class;
        rig.near = rig.network.adapter(profile);
        let (queue, here) =
            rig.near.maker().prepare(DEPTHS, GidHints { index, reaches_peer: None }).unwrap();
        let (far_queue, there) = rig.far.maker().prepare(DEPTHS, GidHints::default()).unwrap();
        let mut path = Path::between(&here, &there).unwrap();
        tamper(&mut path);
        rig.near.maker().connect(queue, path, true).unwrap();
        rig.far.maker().connect(far_queue, Path::between(&there, &here).unwrap(), false).unwrap();
        rig.queue = queue;
        rig.post(probe()).unwrap();
        assert_eq!(rig.outcome(), Err(Failure::Unreachable));
        assert!(rig.network.violations()[0].contains(expected), "{:?}", rig.network.violations());
    }
}

#[test]
fn overrun_kills_the_completion_queue() {
    let mut profile = Profile::roce();
    profile.capabilities.completion_depth = 2;
    let mut rig = Rig::new(0, profile);
    rig.near.post(rig.queue, &[probe().signaled(0); 3]).unwrap();
    rig.network.settle();
    rig.near.inspect().unwrap();
    assert!(matches!(rig.near.poll(), Err(Error::Broken(Failure::Device))));
    assert_eq!(rig.network.violations(), ["the completion queue overran"]);
}

#[test]
fn completions_of_a_destroyed_queue_pair_are_sometimes_kept_and_sometimes_purged() {
    let kept = |seed| {
        let mut rig = Rig::new(seed, Profile::roce());
        rig.post(probe().signaled(0)).unwrap();
        rig.network.settle();
        rig.near.destroy(rig.queue);
        rig.near.poll().unwrap().is_some()
    };
    assert!(on_some_seed(kept) && on_some_seed(|seed| !kept(seed)));
}

#[test]
fn changing_or_deregistering_a_posted_source_is_reported() {
    let mut rig = Rig::new(0, Profile::roce());
    let (inline, _) = rig.write(64, Access::empty());
    inline.memory.write(0, &[0]);
    rig.outcome().unwrap();
    assert_eq!(rig.network.violations(), [""; 0]);

    let (source, target) = rig.write(65, Access::empty());
    source.memory.write(0, &[99]);
    rig.outcome().unwrap();
    assert_eq!(target.bytes()[0], 99, "the source is read late");
    let (source, _) = rig.write(65, Access::empty());
    rig.near.deregister(source.local.region).unwrap();
    assert_eq!(
        rig.network.violations(),
        [
            "a source changed before its request completed",
            "a region was deregistered while posted work used it"
        ]
    );
}

#[test]
fn buffer_of_another_protection_domain_fails_its_queue_pair() {
    let foreign = |adapter: &mut Adapter| {
        let (id, memory) = (adapter.add_protection_domain().unwrap(), Memory::new(8).unwrap());
        let (region, _) =
            adapter.register(id, &memory, Access::LOCAL_WRITE | Access::BIND).unwrap();
        Local { region, offset: 0, len: 8 }
    };
    let mistakes: [&dyn Fn(&mut Rig); 3] = [
        &|rig| {
            let (source, target) =
                (foreign(&mut rig.near), Buffer::new(&mut rig.far, &[1; 8], Access::REMOTE_WRITE));
            rig.post(Work::new(Op::Write(target.remote), source)).unwrap();
        },
        &|rig| {
            let (source, inbox) =
                (Buffer::new(&mut rig.near, &[1; 8], Access::empty()), foreign(&mut rig.far));
            rig.far.post_receive(rig.far_queue, inbox, 0).unwrap();
            rig.post(Work::new(Op::Send, source.local)).unwrap();
        },
        &|rig| {
            let range = foreign(&mut rig.near);
            rig.near.bind(rig.queue, range, Access::REMOTE_WRITE, 0).unwrap();
        },
    ];
    for mistake in mistakes {
        let mut rig = Rig::new(1, Profile::roce());
        mistake(&mut rig);
        assert_eq!(rig.outcome(), Err(Failure::Other(4)));
        assert_eq!(rig.network.violations(), ["work named a buffer of another protection domain"]);
    }
}

#[test]
fn removed_protection_domain_leaves_no_queue_pair_and_no_locked_memory() {
    let mut rig = Rig::new(1, Profile::roce());
    let id = rig.near.add_protection_domain().unwrap();
    rig.near.register(id, &Memory::new(8).unwrap(), Access::empty()).unwrap();
    rig.near.maker_in(id).unwrap().prepare(DEPTHS, GidHints::default()).unwrap();
    rig.near.remove_protection_domain(id);
    assert_eq!((rig.network.census().queue_pairs, rig.network.locked_memory()), (2, 0));
}

#[test]
fn iwarp_has_its_own_rules() {
    assert!(on_some_seed(|seed| {
        let mut rig = Rig::new(seed, Profile::iwarp());
        let (_, target) = rig.write(100, Access::empty());
        rig.network.step();
        rig.near.poll().unwrap().is_some() && target.bytes() == [0; 100]
    }));

    let mut rig = Rig::new(0, Profile::iwarp());
    let copy = Buffer::new(&mut rig.near, &[0; 8], Access::LOCAL_WRITE);
    assert!(rig.post(Work::new(Op::Read(Remote::default()), copy.local)).is_err());
    assert!(rig.near.post_receive(rig.queue, Local { len: 0, ..copy.local }, 0).is_err());

    rig.near.post_receive(rig.queue, copy.local, 0).unwrap();
    rig.far.post(rig.far_queue, &[Work::new(Op::Send, None)]).unwrap();
    rig.network.settle();
    assert_eq!(rig.near.poll().unwrap(), None, "the connecting side must send first");
    rig.post(probe()).unwrap();
    rig.network.settle();
    assert!(matches!(rig.near.poll().unwrap(), Some(Event::Received { .. })));
}

#[test]
fn failed_write_may_have_landed_partly_or_wholly() {
    let landed = |fault| {
        let mut rig = Rig::new(1, Profile::roce());
        rig.network.inject(rig.near.index(), fault);
        let (_, target) = rig.write(4096, Access::empty());
        assert_eq!(rig.outcome(), Err(Failure::Unreachable));
        target.bytes().iter().filter(|&&byte| byte != 0).count()
    };
    assert!((1..4096).contains(&landed(Fault::FailMidWrite)));
    assert_eq!(landed(Fault::FailAfterDelivery), 4096);
    assert_eq!(landed(Fault::LinkDown), 0);
}

#[test]
fn asynchronous_event_wakes_the_owner_and_waits_to_be_read() {
    let mut rig = Rig::new(0, Profile::roce());
    rig.network.inject(rig.near.index(), Fault::QueuePairsFatal);
    assert_eq!(rustix::io::read(rig.near.fd(), &mut [0; 8]), Ok(8));
    assert_eq!(rig.near.poll().unwrap(), None);
    rig.near.inspect().unwrap();
    assert_eq!(rig.outcome(), Err(Failure::Device));
}

#[test]
fn arming_ignores_earlier_completions_and_can_wake_for_nothing() {
    let wakes = |seed| {
        let mut rig = Rig::new(seed, Profile::roce());
        rig.post(probe().signaled(0)).unwrap();
        rig.network.settle();
        rig.near.arm().unwrap();
        rustix::io::read(rig.near.fd(), &mut [0; 8]).is_ok()
    };
    assert!(on_some_seed(wakes) && on_some_seed(|seed| !wakes(seed)));
}

#[test]
fn old_packet_hits_a_reused_queue_pair_and_key_unless_packet_numbers_are_random() {
    let hits = |first_packet| {
        let mut profile = Profile::roce();
        profile.first_packet = first_packet;
        let mut rig = Rig::new(0, profile);
        let (_, old) = rig.write(8, Access::empty());
        rig.near.destroy(rig.queue);
        rig.far.destroy(rig.far_queue);
        rig.far.deregister(old.local.region).unwrap();
        rig.near.connect_to(&mut rig.far, DEPTHS).unwrap();
        let new = Buffer::new(&mut rig.far, &[0; 8], Access::REMOTE_WRITE);
        rig.network.settle();
        assert_eq!(rig.network.violations().is_empty(), new.bytes() == [0; 8]);
        new.bytes() != [0; 8]
    };
    assert!(hits(Some(0)) && !hits(None));
}

#[test]
fn same_seed_gives_the_same_run() {
    let run = |seed| {
        let mut rig = Rig::new(seed, Profile::roce());
        let (_, target) = rig.write(100, Access::empty());
        std::iter::from_fn(|| rig.network.step().then(|| (rig.network.now(), target.bytes())))
            .collect::<Vec<_>>()
    };
    assert!(run(5) == run(5) && run(5) != run(6));
}
