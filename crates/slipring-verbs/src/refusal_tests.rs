//! Tests against other adapters' refusals. Each replaces calls of the device under test by those of another driver.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint, c_void};
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use slipring_fabric::conformance::{DEPTHS, Pair, connect, contents};
use slipring_fabric::setup::{MakeQueue, Offer};
use slipring_fabric::{Access, Op, ProtectionDomainId, Provider, Work};

use crate::device::IMITATED;
use crate::{
    CompletionChannel, CompletionQueue, Device, Memory, Port, ProtectionDomain, Result, Settings,
    UnconnectedQueuePair, Verbs, sys,
};

thread_local! {
    /// The numbers of the queue pairs that have been reset.
    static SPOILT: RefCell<BTreeSet<u32>> = const { RefCell::new(BTreeSet::new()) };
}

fn real() -> &'static sys::Verbs {
    sys::verbs().unwrap()
}

fn imitate(change: impl FnOnce(&mut sys::Verbs)) -> Result<Port> {
    let mut table = sys::Verbs::resolve("libibverbs.so.1").unwrap();
    change(&mut table);
    IMITATED.set(Some(Box::leak(Box::new(table))));
    port()
}

fn port() -> Result<Port> {
    Port::open(&Settings::from_env()?.ordered_placement(false), None)
}

fn unsupported<T>() -> *mut T {
    // SAFETY: each thread has an `errno` of its own.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    null_mut()
}

extern "C" fn refuse<P, A, T>(_: *mut P, _: A) -> *mut T {
    unsupported()
}

#[test]
#[ignore = "needs an RDMA device"]
fn device_without_reliable_connections_is_passed_over_with_a_reason() {
    let error = imitate(|table| table.ibv_create_qp = refuse).unwrap_err().to_string();
    assert!(error.contains("no reliable connections"), "{error}");
    let error = Port::survey(&Settings::default()).unwrap_err().to_string();
    assert!(error.contains("no reliable connections"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn claimed_windows_and_shared_receives_are_tried() {
    unsafe extern "C" fn open(device: *mut sys::ibv_device) -> *mut sys::ibv_context {
        // SAFETY: the caller's promise is passed on, and nobody else has the new context yet.
        unsafe {
            let context = (real().ibv_open_device)(device);
            (*context).ops.alloc_mw = Some(refuse);
            context
        }
    }
    let port = imitate(|table| (table.ibv_open_device, table.ibv_create_srq) = (open, refuse));
    let provider = Verbs::within_limits(port.unwrap(), 256, true).unwrap();
    let capabilities = provider.capabilities();
    assert!(!capabilities.memory_windows && !capabilities.shared_receives, "{capabilities:?}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn queue_pair_that_cannot_be_used_again_is_replaced_at_once() {
    unsafe extern "C" fn modify(
        queue: *mut sys::ibv_qp,
        attr: *mut sys::ibv_qp_attr,
        mask: c_int,
    ) -> c_int {
        // SAFETY: the caller's promise, by which both are live.
        let (number, state) = unsafe { ((*queue).qp_num, (*attr).qp_state) };
        if state == sys::IBV_QPS_RESET {
            SPOILT.with_borrow_mut(|spoilt| spoilt.insert(number));
        } else if SPOILT.with_borrow_mut(|spoilt| spoilt.remove(&number)) {
            return libc::EINVAL;
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { (real().ibv_modify_qp)(queue, attr, mask) }
    }
    let port = imitate(|table| table.ibv_modify_qp = modify).unwrap();
    let mut provider = Verbs::new(port, 256).unwrap().with_queue_cache(4);
    let makers = [(); 2].map(|()| provider.queue_maker(ProtectionDomainId::FIRST).unwrap());
    let cached_after_each = [(); 2].map(|()| {
        for queue in connect(&makers, DEPTHS).unwrap() {
            let queue = provider.add_queue(queue).unwrap();
            provider.recycle(queue);
        }
        provider.maker().cached()
    });
    // Those that rdma_cm has connected are never kept.
    assert_eq!(cached_after_each, [if provider.port().wants_rdma_cm() { 0 } else { 2 }, 0]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_is_relaxed_where_nothing_else_is_allowed() {
    unsafe extern "C" fn register(
        domain: *mut sys::ibv_pd,
        start: *mut c_void,
        len: usize,
        address: u64,
        access: c_uint,
    ) -> *mut sys::ibv_mr {
        if access & sys::IBV_ACCESS_RELAXED_ORDERING == 0 {
            return unsupported();
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { (real().ibv_reg_mr_iova2)(domain, start, len, address, access) }
    }
    let ports = [imitate(|table| table.ibv_reg_mr_iova2 = register), port()];
    assert_write_arrives(
        Pair::connect(ports.map(|port| Verbs::new(port.unwrap(), 256).unwrap())).unwrap(),
    );
}

fn assert_write_arrives(mut pair: Pair<Verbs>) {
    let source = pair.near.region(b"hello", Access::empty());
    let target = pair.far.region(&[0; 5], Access::REMOTE_WRITE);
    pair.run(Work::new(Op::Write(target.remote()), source.local(0, 5))).unwrap();
    assert_eq!(contents(&target), b"hello");
}

/// On Ethernet nothing else reads it.
#[test]
#[ignore = "needs an RDMA device"]
fn partition_table_is_read_in_the_right_byte_order() {
    unsafe extern "C" fn query(
        _: *mut sys::ibv_context,
        _: u8,
        index: c_int,
        key: *mut u16,
    ) -> c_int {
        // SAFETY: the caller's promise, by which the key is writable.
        unsafe { *key = if index == 0 { 0x7fff_u16 } else { 0x8012 }.to_be() };
        0
    }
    let port = imitate(|table| table.ibv_query_pkey = query).unwrap();
    assert_eq!(port.device().partition_keys(port.number(), 2).unwrap(), [0x7fff, 0x8012]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn device_is_not_tried_again_whenever_a_port_is_opened() {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    unsafe extern "C" fn create(
        domain: *mut sys::ibv_pd,
        init: *mut sys::ibv_qp_init_attr,
    ) -> *mut sys::ibv_qp {
        // SAFETY: the caller's promise is passed on.
        let queue = unsafe { (real().ibv_create_qp)(domain, init) };
        MADE.fetch_add((!queue.is_null()).into(), Relaxed);
        queue
    }
    imitate(|table| table.ibv_create_qp = create).unwrap();
    (0..20).for_each(|_| _ = port().unwrap());
    // A trial is repeated if another test's thread holds the record just then.
    let made = MADE.load(Relaxed);
    assert!((1..10).contains(&made), "{made}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn completion_queues_that_wake_are_spread_over_the_interrupt_vectors() {
    static VECTORS: Mutex<BTreeSet<c_int>> = Mutex::new(BTreeSet::new());
    unsafe extern "C" fn open(device: *mut sys::ibv_device) -> *mut sys::ibv_context {
        // SAFETY: the caller's promise is passed on, and nobody else has the new context yet.
        unsafe {
            let context = (real().ibv_open_device)(device);
            (*context).num_comp_vectors = 5;
            context
        }
    }
    unsafe extern "C" fn create(
        context: *mut sys::ibv_context,
        depth: c_int,
        tag: *mut c_void,
        channel: *mut sys::ibv_comp_channel,
        vector: c_int,
    ) -> *mut sys::ibv_cq {
        VECTORS.lock().unwrap().extend((!channel.is_null()).then_some(vector));
        // SAFETY: the caller's promise is passed on, with a vector that every device has.
        unsafe { (real().ibv_create_cq)(context, depth, tag, channel, 0) }
    }
    let port = imitate(|table| (table.ibv_open_device, table.ibv_create_cq) = (open, create));
    let channel = CompletionChannel::new(port.unwrap().device()).unwrap();
    // Other tests take their turns at the vectors too.
    (0..100).for_each(|_| _ = CompletionQueue::with_channel(&channel, 2, 0).unwrap());
    assert_eq!(*VECTORS.lock().unwrap(), BTreeSet::from_iter(0..5));
}

/// The ports claim to be InfiniBand's, and rdma_cm then finds the route that they really have.
#[test]
#[ignore = "needs an RDMA device"]
fn infiniband_router_between_two_ports_makes_them_connect_through_rdma_cm() {
    unsafe extern "C" fn query<const SUBNET: u8>(
        _: *mut sys::ibv_context,
        rows: *mut sys::ibv_gid_entry,
        capacity: usize,
        _: u32,
        _: usize,
    ) -> isize {
        let raw = Ipv6Addr::new(0xfec0, 0, 0, SUBNET.into(), 0, 0, 0, 1).octets();
        let count = capacity.min(2);
        for index in 0..count {
            let (gid, port_num) = (sys::ibv_gid { raw }, index as u32 + 1);
            let row = sys::ibv_gid_entry { gid, port_num, ..Default::default() };
            // SAFETY: the caller's promise, by which there is room for `capacity` rows.
            unsafe { rows.add(index).write(row) };
        }
        count as isize
    }
    let real_port = port().unwrap();
    let ip = real_port.gid().entry.ip();
    let ip = ip.or_else(|| std::env::var("SLIPRING_TEST_IP").unwrap().parse().ok());
    let settings = Settings::default().device(real_port.device().name());
    let open = |query, ip| {
        imitate(|table| table._ibv_query_gid_table = query).unwrap();
        Verbs::new(Port::open(&settings, ip).unwrap(), 256).unwrap()
    };
    let (near, neighbour) = (open(query::<1>, ip), open(query::<1>, ip));
    let (far, far_without_address) = (open(query::<2>, ip), open(query::<2>, None));

    let offered = near.maker().make_queue(DEPTHS, None).unwrap();
    let offer = Offer::from_bytes(offered.offer()).unwrap();
    let wants_rdma_cm = |provider: &Verbs| {
        let answer = provider.maker().make_queue(DEPTHS, Some(&offer));
        answer.map(|answer| Offer::from_bytes(answer.offer()).unwrap().rdma_cm)
    };
    assert!(!offer.rdma_cm && !wants_rdma_cm(&neighbour).unwrap() && wants_rdma_cm(&far).unwrap());
    let error = wants_rdma_cm(&far_without_address).unwrap_err().to_string();
    assert!(error.contains("connect to an IPoIB address"), "{error}");
    assert_write_arrives(Pair::connect([near, far]).unwrap());
}

/// A driver such as mlx5 destroys a removed device's objects by itself, and then refuses every call.
#[test]
#[ignore = "needs an RDMA device"]
fn what_cannot_be_destroyed_is_leaked_only_while_its_device_is_there() {
    extern "C" fn fail<T>(_: *mut T) -> c_int {
        libc::EIO
    }
    let port = port().unwrap();
    imitate(|table| {
        (table.ibv_destroy_qp, table.ibv_destroy_srq, table.ibv_destroy_cq) = (fail, fail, fail);
        (table.ibv_dereg_mr, table.ibv_dealloc_pd) = (fail, fail);
    })
    .unwrap();
    let is_leaked_after = |deleted_folders: usize| {
        let (sysfs, mut device) =
            (tempfile::tempdir().unwrap(), Device::open(port.device().name()).unwrap());
        let folders = ["file", "device"].map(|name| sysfs.path().join(name));
        folders.iter().for_each(|folder| std::fs::create_dir(folder).unwrap());
        device.imitate_sysfs(folders.clone());

        let port = Port::on(&device, port.number(), &port.settings, None).unwrap();
        let (domain, channel) =
            (ProtectionDomain::new(&device).unwrap(), CompletionChannel::new(&device).unwrap());
        let mut completions = CompletionQueue::with_channel(&channel, 64, 0).unwrap();
        let mut queue =
            UnconnectedQueuePair::new(&domain, &port, &mut completions, DEPTHS).unwrap();
        let region = domain.register(Memory::new(8).unwrap(), Access::LOCAL_WRITE).unwrap();
        queue.post_receive(region.slice(0, 8), 0).unwrap();

        folders[..deleted_folders].iter().for_each(|folder| std::fs::remove_dir(folder).unwrap());
        drop(queue);
        assert!(region.is_shared(), "polling could still write to the receive's buffer");
        drop((region, completions, channel, domain, port));
        device.is_shared()
    };
    assert_eq!([0, 1, 2].map(is_leaked_after), [true, true, false]);
}
