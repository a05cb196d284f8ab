//! Keeps threads and memory near an adapter.
//!
//! Placement by node needs the feature `numa`, and with it libhwloc. Without the feature those
//! calls fail with an error that says so. With it, the buffers that Slipring registers with an adapter
//! come from that adapter's node. To keep a runtime there too, call [`pin_to_node`] as each of its threads starts.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Error, Result};

/// Whether this build can place memory and threads by node.
#[doc(hidden)]
pub const ENABLED: bool = cfg!(feature = "numa");

/// The CPUs on which the calling thread may run.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).map_err(|e| Error::os("read the CPU affinity", e))?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Pins the calling thread to one CPU.
pub fn pin_to_cpu(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    if sched_setaffinity(None, &set).is_ok() {
        return Ok(());
    }
    Err(Error::setting("cpu", cpu, format_args!("one of {:?}", allowed_cpus()?)))
}

/// Pins the calling thread to the CPUs of a NUMA node.
pub fn pin_to_node(node: u32) -> Result<()> {
    hwloc::pin_to_node(node)
}

/// How far each NUMA node is from `cpu`, as the firmware has it: 10 is local. It is empty if the system does
/// not say. This needs no feature.
#[doc(hidden)]
pub fn distances(cpu: usize) -> BTreeMap<u32, u32> {
    distances_under(Path::new("/sys/devices/system/node"), cpu).unwrap_or_default()
}

fn distances_under(folder: &Path, cpu: usize) -> Option<BTreeMap<u32, u32>> {
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    let nodes: BTreeSet<u32> = fs::read_dir(folder).ok()?.flatten().filter_map(number).collect();
    let mut folders = nodes.iter().map(|node| folder.join(format!("node{node}")));
    let home = folders.find(|node| node.join(format!("cpu{cpu}")).exists())?;
    let row = fs::read_to_string(home.join("distance")).ok()?;
    nodes
        .into_iter()
        .zip(row.split_whitespace())
        .map(|(node, far)| Some((node, far.parse().ok()?)))
        .collect()
}

pub(crate) use hwloc::bind_pages;

#[cfg(feature = "numa")]
mod hwloc {
    use std::cell::UnsafeCell;
    use std::sync::LazyLock;

    use hwlocality::Topology;
    use hwlocality::cpu::binding::CpuBindingFlags;
    use hwlocality::memory::binding::{MemoryBindingFlags, MemoryBindingPolicy};
    use hwlocality::object::{TopologyObject, types::ObjectType};

    use crate::{Error, Result};

    fn failed(cause: impl std::fmt::Display) -> Error {
        Error::Unavailable(format!("NUMA placement failed: {cause}"))
    }

    fn find(node: u32) -> Result<(&'static Topology, &'static TopologyObject)> {
        static TOPOLOGY: LazyLock<Result<Topology>> =
            LazyLock::new(|| Topology::new().map_err(failed));
        let topology = TOPOLOGY.as_ref().map_err(Error::clone)?;
        let nodes = || topology.objects_with_type(ObjectType::NUMANode);
        match nodes().find(|object| object.os_index() == Some(node as usize)) {
            Some(object) => Ok((topology, object)),
            None => {
                let known: Vec<_> = nodes().filter_map(TopologyObject::os_index).collect();
                Err(Error::setting("numa_node", node, format_args!("one of {known:?}")))
            }
        }
    }

    pub(super) fn pin_to_node(node: u32) -> Result<()> {
        let (topology, object) = find(node)?;
        let cpus = object.cpuset().ok_or_else(|| failed("the node has no CPUs"))?;
        topology.bind_cpu(cpus, CpuBindingFlags::THREAD).map_err(failed)
    }

    pub(crate) fn bind_pages(pages: &[UnsafeCell<u8>], node: u32) -> Result<()> {
        let (topology, object) = find(node)?;
        let nodes = object.nodeset().ok_or_else(|| failed("the node has no memory"))?;
        topology
            .bind_memory_area(pages, nodes, MemoryBindingPolicy::Bind, MemoryBindingFlags::empty())
            .map_err(failed)
    }
}

#[cfg(not(feature = "numa"))]
mod hwloc {
    use std::cell::UnsafeCell;

    use crate::{Error, Result};

    pub(super) fn pin_to_node(node: u32) -> Result<()> {
        Err(Error::setting("numa_node", node, "unset in a build without the feature `numa`"))
    }

    pub(crate) fn bind_pages(_: &[UnsafeCell<u8>], node: u32) -> Result<()> {
        pin_to_node(node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distances_are_those_of_the_cpus_own_node_even_if_numbers_have_gaps() {
        let folder = tempfile::tempdir().unwrap();
        for (node, cpu, row) in [(0, 0, "10 21 32\n"), (2, 1, "21 10 12\n"), (10, 2, "32 12 10\n")]
        {
            let node = folder.path().join(format!("node{node}"));
            fs::create_dir_all(node.join(format!("cpu{cpu}"))).unwrap();
            fs::write(node.join("distance"), row).unwrap();
        }
        assert_eq!(distances_under(folder.path(), 1), Some([(0, 21), (2, 10), (10, 12)].into()));
        assert_eq!(distances_under(folder.path(), 3), None);
    }
}
