//! Memory that a tenant uses as slices, and lends to a broker.
#![allow(unsafe_code)]

use std::io::{Read, Write};

use slipring_fabric::Memory;

#[test]
fn borrower_sees_read_only_memory_and_cannot_write_it() {
    let memory = Memory::lendable_read_only(8192).unwrap();
    let (file, _) = memory.as_loan().unwrap();
    let borrowed = Memory::borrowed(file, 4096, 8).unwrap();
    memory.write(4096, b"outgoing");
    assert_eq!(borrowed.view(0, 8).to_vec(), b"outgoing");
    assert!(!borrowed.is_writable());
    assert_eq!(rustix::io::pwrite(file, b"x", 0), Err(rustix::io::Errno::PERM));
}

#[test]
fn forked_child_has_its_own_copy_of_read_only_memory() {
    let memory = Memory::lendable_read_only(5000).unwrap();
    drop(Memory::lendable_read_only(4096).unwrap());
    memory.write(4990, b"before");
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the child takes no lock but the allocator's, which glibc keeps usable, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let kept = reader.read(&mut [0]).is_ok() && memory.view(4990, 6).to_vec() == b"before";
        memory.write(0, b"child");
        // SAFETY: it runs none of the parent's handlers.
        unsafe { libc::_exit((!kept).into()) };
    }
    assert!(child > 0, "cannot fork");
    memory.write(4990, b"parent");
    writer.write_all(&[0]).unwrap();
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 0, "the child saw the parent's later write");
    assert_eq!(memory.view(0, 5).to_vec(), [0; 5], "the parent saw the child's write");

    let borrowed = Memory::borrowed(memory.as_loan().unwrap().0, 4990, 6).unwrap();
    assert_eq!(borrowed.view(0, 6).to_vec(), b"parent", "the parent no longer writes what it lent");
}
