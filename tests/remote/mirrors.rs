//! What a peer on this host maps of a mappable pool never falls behind the pool.

use slipring_channel::Transport;
use slipring_channel::remote::{Grant, Pool, Refusal, Request, Rights, Shared};
use slipring_channel::sim::Profile;

use crate::rig::{Bed, READ_WRITE, Rig, SECOND, pattern, refusal};

const LEN: usize = 8192;

/// Lends memory on shm, and reads it until the borrower has mapped it.
fn mapped() -> (Rig, Shared, Grant) {
    let mut rig = Rig::new(Bed::Real(Transport::Shm));
    let memory = Pool::mappable(LEN).unwrap().take(LEN).unwrap().share();
    let grant = rig.grant(&memory, READ_WRITE | Rights::ATOMIC);
    (0..4).for_each(|_| _ = read(&mut rig, grant));
    assert!(rig.borrower.stats().mapped_bytes > 0);
    (rig, memory, grant)
}

fn read(rig: &mut Rig, grant: Grant) -> Vec<u8> {
    rig.run(Request::read(grant, 0, vec![0; LEN])).unwrap().region.unwrap().to_vec()
}

#[test]
fn mapped_reads_see_writes_and_atomics_and_need_no_owner() {
    let (mut rig, memory, grant) = mapped();
    rig.run(Request::write(grant, 100, pattern(1, 1000))).unwrap();
    rig.run(Request::fetch_add(grant, 8, 5)).unwrap();
    memory.write(5000, &pattern(2, 1000));
    rig.owner.paused = true;
    assert!(read(&mut rig, grant) == memory.view().to_vec());

    rig.revoke(grant, SECOND);
    let late = rig.start(Request::read(grant, 0, vec![0; LEN]));
    rig.owner.paused = false;
    assert_eq!(refusal(rig.wait(late)), Some(Refusal::Revoked));
    assert!(memory.is_unique());
}

fn mapped_reads_see_what_comes_by_another_channel(bed: Bed) {
    for lends in [true, false] {
        let ((mut near, memory, grant), mut far) = (mapped(), Rig::new(bed.clone()));
        if lends {
            let other = far.grant(&memory, READ_WRITE);
            far.warm(other);
            far.run(Request::write(other, 0, pattern(1, LEN))).unwrap();
        } else {
            let (source, other) = far.lend(LEN, Rights::READ);
            source.write(0, &pattern(1, LEN));
            far.run(Request::read(other, 0, memory.clone())).unwrap();
        }
        assert!((0..4).all(|_| read(&mut near, grant) == pattern(1, LEN)));
    }
}

#[test]
fn mapped_reads_see_what_a_socket_or_a_simulated_adapter_brings() {
    mapped_reads_see_what_comes_by_another_channel(Bed::Real(Transport::Tcp));
    mapped_reads_see_what_comes_by_another_channel(Bed::Sim(0, vec![Profile::roce()]));
}

#[test]
#[ignore = "needs an RDMA device"]
fn mapped_reads_see_what_an_adapter_brings() {
    mapped_reads_see_what_comes_by_another_channel(Bed::Real(Transport::Verbs));
}

#[test]
fn threads_that_write_the_same_bytes_take_turns() {
    let memory = Pool::new(1 << 20).unwrap().take(1 << 20).unwrap().share();
    let (sources, barrier) = ([1, 2].map(|byte| vec![byte; 1 << 20]), std::sync::Barrier::new(2));
    for _ in 0..200 {
        std::thread::scope(|scope| {
            for source in &sources {
                scope.spawn(|| {
                    barrier.wait();
                    memory.write(0, source);
                });
            }
        });
        assert!(sources.contains(&memory.view().to_vec()));
    }
}
