//! A ring or channel in motion allocates nothing, and a ring on shared memory makes no system call.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use slipring_ring::{Error, Receiver, Sender, Transport};
use slipring_tests::{channels, filter_system_calls, patient, ring};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only adds counting to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Fills the ring and empties it, again and again.
fn laps(sender: &mut Sender, receiver: &mut Receiver, count: usize) {
    for lap in 0..count {
        let (message, mut sent) = (&[7; 700][..lap * 37 % 700], 0);
        loop {
            match sender.try_send(message) {
                Ok(()) => sent += 1,
                // The room that the last lap freed is still on its way back.
                Err(Error::WouldBlock) if sent == 0 => {
                    assert!(matches!(receiver.try_recv(), Err(Error::WouldBlock)));
                }
                Err(Error::WouldBlock) => break,
                Err(error) => panic!("{error}"),
            }
        }
        while sent > 0 {
            match receiver.try_recv() {
                Err(Error::WouldBlock) => {
                    assert!(matches!(sender.try_flush(), Ok(()) | Err(Error::WouldBlock)));
                }
                result => {
                    assert_eq!(result.unwrap().unwrap().len(), message.len());
                    sent -= 1;
                }
            }
        }
    }
}

fn ring_allocates_nothing(transport: Transport) {
    let (mut sender, mut receiver) = ring(transport, &patient().slots(64));
    laps(&mut sender, &mut receiver, 700);
    let before = ALLOCATIONS.get();
    laps(&mut sender, &mut receiver, 700);
    assert_eq!(ALLOCATIONS.get(), before);
}

fn channel_allocates_nothing(transport: Transport) {
    use slipring_channel::Error::WouldBlock;

    let ((mut client, near), (mut server, far)) = channels::pair(&channels::config(transport));
    // Sends twenty messages of each length, and counts the allocations at both ends.
    let mut round = || {
        let before = ALLOCATIONS.get();
        for len in [0, 64, 700, 5000, 100_000] {
            let (mut sent, mut received) = (0, 0);
            while received < 20 {
                while sent < 20 {
                    match client.try_send(near, &[7; 100_000][..len]) {
                        Err(WouldBlock) => break,
                        result => result.unwrap(),
                    }
                    sent += 1;
                }
                client.poll().unwrap();
                server.poll().unwrap();
                match server.try_recv(far) {
                    Err(WouldBlock) => continue,
                    result => assert_eq!(result.unwrap().unwrap().len(), len),
                }
                received += 1;
            }
        }
        ALLOCATIONS.get() - before
    };
    // Pools and queues grow to their working size.
    for _ in 0..20 {
        round();
    }
    let mut rounds = Vec::from_iter((0..40).map(|_| round()));
    rounds.sort_unstable();
    // Work by the clock, such as a heartbeat or giving back a region, allocates in some rounds. One allocation for each message of
    // any one length makes 20 in every round.
    assert!(rounds[10] == 0 && rounds.iter().sum::<u64>() < 800, "{rounds:?}");
}

fn allocates_nothing(transport: Transport) {
    ring_allocates_nothing(transport);
    channel_allocates_nothing(transport);
}

#[test]
fn shm_allocates_nothing() {
    allocates_nothing(Transport::Shm);
}

#[test]
fn tcp_allocates_nothing() {
    allocates_nothing(Transport::Tcp);
}

#[test]
#[ignore = "needs an RDMA device"]
fn verbs_allocates_nothing() {
    allocates_nothing(Transport::Verbs);
}

#[test]
fn shm_makes_no_system_call() {
    if std::env::var_os("SLIPRING_TEST_ALONE").is_none() {
        // The filter kills the whole process, so the test runs again in one of its own.
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", "shm_makes_no_system_call"]).env("SLIPRING_TEST_ALONE", "1");
        let output = alone.output().unwrap();
        return assert_eq!(output.status.code(), Some(42), "{output:?}");
    }
    let (mut sender, mut receiver) = ring(Transport::Shm, &patient().slots(64));
    laps(&mut sender, &mut receiver, 1);
    filter_system_calls(
        libc::SYS_exit_group,
        libc::SECCOMP_RET_ALLOW,
        libc::SECCOMP_RET_KILL_PROCESS,
    );
    laps(&mut sender, &mut receiver, 20_000);
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(42) };
}
