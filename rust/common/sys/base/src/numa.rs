// SPDX-License-Identifier: GPL-2.0

//! Keeping threads and memory on a NUMA node.

use kernel::alloc::allocator::Kmalloc;
use kernel::alloc::flags::{__GFP_NOWARN, __GFP_ZERO};
use kernel::alloc::{AllocError, Allocator, NumaNode};
use kernel::cpu::CpuId;
use kernel::cpumask::Cpumask;
use kernel::prelude::*;

use crate::{bindings, noio};

/// The CPUs of a node, unless it has none or does not exist.
pub fn cpus(node: u32) -> Option<&'static Cpumask> {
    // SAFETY: It has no requirements.
    if node >= unsafe { bindings::rgni_nr_node_ids() } {
        return None;
    }
    // SAFETY: The node is possible, so its mask is never freed. Hot-plug changes it by atomic bits.
    let mask = unsafe { Cpumask::from_raw(bindings::rgni_cpumask_of_node(node as c_int)) };
    (!mask.empty()).then_some(mask)
}

/// Zeroes from `kmalloc`, on `node` if that has memory. They are fit for DMA.
pub fn zeroed<T: Zeroable>(len: usize, node: Option<u32>) -> Result<KVec<T>, AllocError> {
    let layout = core::alloc::Layout::array::<T>(len).map_err(|_| AllocError)?;
    // SAFETY: It has no requirements.
    let possible = node.filter(|&node| node < unsafe { bindings::rgni_nr_node_ids() });
    let node = possible.and_then(|node| NumaNode::new(node as i32).ok());
    let flags = GFP_KERNEL | __GFP_NOWARN | __GFP_ZERO;
    let first = Kmalloc::alloc(layout, flags, node.unwrap_or(NumaNode::NO_NODE))?;
    // SAFETY: `Kmalloc` gave room for `len` values, and zeroes are a value.
    Ok(unsafe { KVec::from_raw_parts(first.as_ptr().cast(), len, len) })
}

/// Runs `work` on a CPU of `node`, so that what it allocates is there.
///
/// It has a stack of its own, and reclaim I/O off. Do not call this during reclaim.
pub fn run_on<R: Send>(node: Option<u32>, work: impl FnOnce() -> R + Send) -> Option<R> {
    type Job<'a> = &'a mut (dyn FnMut() + Send);

    /// # Safety
    ///
    /// `job` must point to a [`Job`] that nothing else uses.
    unsafe extern "C" fn run(job: *mut c_void) -> c_long {
        // SAFETY: By the caller's promise.
        noio::scope(unsafe { &mut *job.cast::<Job<'_>>() });
        0
    }

    // SAFETY: The mask is valid.
    let first = |cpus: &Cpumask| unsafe { bindings::rgni_cpumask_first(cpus.as_raw()) };
    let cpu = node.and_then(cpus).map(first).and_then(CpuId::from_u32);
    let cpu = cpu.unwrap_or_else(CpuId::current);
    let (mut work, mut result) = (Some(work), None);
    let mut job: Job<'_> = &mut || result = work.take().map(|work| work());
    // SAFETY: The CPU is possible; if it is offline the job runs on another. The call waits for the
    // job, which may run on any thread.
    unsafe { bindings::rgni_work_on_cpu(cpu.into(), Some(run), (&raw mut job).cast()) };
    result
}
