//! Private and shared memory, as a user and as a hostile peer meet it.

use std::process::Command;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, Rlimit, setrlimit};
use slipring_fabric::{Error, Memory, Placement, numa};

const HUGE: Placement = Placement { huge_pages: true, numa_node: None };

#[test]
fn views_read_values_at_any_alignment_and_never_past_the_end() {
    let memory = Memory::new(200).unwrap();
    let bytes: Vec<u8> = (0..200).collect();
    memory.write(0, &bytes);
    let view = memory.view(3, 131);
    assert_eq!(view.read::<u16>(1), Some(u16::from_ne_bytes([4, 5])));
    assert_eq!(view.read::<[u8; 31]>(100).unwrap(), bytes[103..134]);
    assert_eq!(view.read::<[u8; 32]>(100), None);
    assert!(view.get(usize::MAX, 2).is_none());
    assert_eq!(view.chunks::<[u8; 64]>().flatten().collect::<Vec<_>>(), bytes[3..131]);
}

#[test]
fn memory_owns_whole_pages() {
    let memory = Memory::new(10).unwrap();
    assert!(memory.pointer_to(0, 0).addr().is_multiple_of(rustix::param::page_size()));
}

#[test]
fn huge_pages_are_aligned_and_fall_back() {
    let len = (4 << 20) + 1;
    let private = Memory::placed(len, HUGE).unwrap();
    assert!(private.pointer_to(0, 0).addr().is_multiple_of(2 << 20));
    let (shared, file) = Memory::shared(len, HUGE).unwrap();
    private.write(len - 1, &[7]);
    shared.write_view(len - 1, private.view(len - 1, 1));
    assert_eq!(Memory::attach(file, len).unwrap().view(len - 1, 1).to_vec(), [7]);
}

#[test]
fn impossible_lengths_are_errors() {
    for len in [0, 1 << 60, usize::MAX] {
        assert!(Memory::new(len).is_err());
        assert!(Memory::shared(len, HUGE).is_err());
    }
}

#[test]
fn shared_memory_is_reserved_up_front() {
    let (_memory, file) = Memory::shared(1 << 20, Placement::default()).unwrap();
    assert!(fs::fstat(file).unwrap().st_blocks * 512 >= 1 << 20);
}

#[test]
fn reader_of_shared_memory_cannot_write_shrink_or_punch_it() {
    let (_memory, file) = Memory::shared(8192, Placement::default()).unwrap();
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    assert!(rustix::io::pwrite(&file, b"x", 0).is_err());
    assert!(fs::ftruncate(&file, 0).is_err());
    assert!(fs::fallocate(&file, punch, 0, 4096).is_err());
    assert!(!Memory::attach(&file, 8192).unwrap().is_writable());
}

#[test]
fn memory_that_could_fault_is_not_attached() {
    let unsealed = fs::memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&unsealed, 4096).unwrap();
    assert!(matches!(Memory::attach(unsealed, 4096), Err(Error::Invalid(_))));
    let (_memory, short) = Memory::shared(4096, Placement::default()).unwrap();
    assert!(matches!(Memory::attach(short, 4097), Err(Error::Invalid(_))));
}

/// It shows most on a host with huge pages to reserve, in a cgroup that may fault in only one.
#[test]
fn file_with_holes_is_refused_or_can_be_read_to_its_end() {
    let len = 2 << 20;
    for kind in [MemfdFlags::empty(), MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB] {
        let Ok(file) = fs::memfd_create("holes", kind | MemfdFlags::ALLOW_SEALING) else {
            continue;
        };
        fs::ftruncate(&file, 2 * len as u64).unwrap();
        // It has as many blocks as are asked for, but not the right ones.
        let _ = fs::fallocate(&file, FallocateFlags::empty(), len as u64, len as u64);
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL;
        fs::fcntl_add_seals(&file, seals).unwrap();
        for attached in [Memory::attach_lazily(&file, len), Memory::attach(&file, len)] {
            match attached {
                Ok(memory) => assert_eq!(memory.view(len - 1, 1).to_vec(), [0]),
                Err(error) => assert!(!kind.is_empty(), "{error}"),
            }
        }
    }
}

#[test]
fn missing_node_or_cpu_is_refused_by_name() {
    let error = Memory::placed(4096, Placement { numa_node: Some(999), ..HUGE }).unwrap_err();
    assert!(error.to_string().starts_with("numa_node is 999, but must be"), "{error}");
    let error = numa::pin_to_cpu(99_999).unwrap_err();
    assert!(error.to_string().starts_with("cpu is 99999, but must be one of ["), "{error}");
}

#[test]
fn thread_is_pinned_to_a_cpu() {
    let cpu = *numa::allowed_cpus().unwrap().last().unwrap();
    numa::pin_to_cpu(cpu).unwrap();
    assert_eq!(numa::allowed_cpus().unwrap(), [cpu]);
}

#[cfg(feature = "numa")]
#[test]
fn memory_and_thread_are_bound_to_a_node() {
    numa::pin_to_node(0).unwrap();
    let memory = Memory::placed(4096, Placement { numa_node: Some(0), ..HUGE }).unwrap();
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    let start = format!("{:08x} ", memory.pointer_to(0, 0).addr());
    let line = maps.lines().find(|line| line.starts_with(&start)).unwrap();
    assert!(line.contains("N0=1") && !line.contains("default"), "{line}");
}

#[cfg(feature = "numa")]
#[test]
fn untouched_pages_prefer_a_node_unless_another_allocator_owns_them() {
    let memory = Memory::guarded(8192).unwrap();
    memory.slice(4096, 8).prefer_node(0).unwrap();
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    let start = format!("{:08x} ", memory.pointer_to(0, 0).addr());
    let line = maps.lines().find(|line| line.starts_with(&start)).unwrap();
    assert!(line.contains("prefer"), "{line}");
    assert!(memory.prefer_node(999).is_err());
    assert!(Memory::from_owner(vec![0; 8]).unwrap().prefer_node(999).is_ok());
}

#[test]
fn guarded_memory_lies_between_pages_that_cannot_be_touched() {
    for len in [rustix::param::page_size(), 3 << 20] {
        let memory = Memory::guarded(len).unwrap();
        memory.write(len - 1, &[1]);
        let (start, maps) =
            (memory.pointer_to(0, 0).addr(), std::fs::read_to_string("/proc/self/maps").unwrap());
        assert!(maps.contains(&format!("-{start:08x} ---p")), "nothing guards the start");
        assert!(maps.lines().any(
            |line| line.starts_with(&format!("{:08x}-", start + len)) && line.contains("---p")
        ));
    }
}

#[test]
fn long_copy_is_whole_wherever_its_ends_lie_in_their_pages() {
    let bytes = Vec::from_iter((0..10_001).map(|index| (index % 251) as u8));
    let (from, to) = (Memory::new(20_000).unwrap(), Memory::new(20_000).unwrap());
    from.write(8, &bytes);
    for offset in 0..100 {
        to.write(0, &[0; 20_000]);
        to.write_view(offset, from.view(8, bytes.len()));
        assert!(
            to.view(offset, bytes.len() + 1).to_vec() == [&bytes[..], &[0]].concat(),
            "at {offset}"
        );
    }
}

#[test]
fn file_size_limit_is_an_error_that_names_it() {
    // A limit binds a whole process, so the test runs again in one of its own.
    if std::env::var_os("UNDER_LIMIT").is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.arg("file_size_limit_is_an_error_that_names_it").env("UNDER_LIMIT", "1");
        let output = again.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        return;
    }
    let limit = 3 << 20;
    setrlimit(Resource::Fsize, Rlimit { current: Some(limit as u64), maximum: Some(limit as u64) })
        .unwrap();
    // Whole huge pages would pass the limit, and ordinary ones do not.
    Memory::shared(limit, HUGE).unwrap();
    let error = Memory::shared(limit + 1, HUGE).unwrap_err();
    assert!(error.to_string().contains("RLIMIT_FSIZE"), "{error}");
    let Error::Os { cause, .. } = error else { panic!("{error}") };
    assert_eq!(cause.raw_os_error(), Some(libc::EFBIG));
    Memory::placed(limit + 1, HUGE).unwrap();
}
