// SPDX-License-Identifier: GPL-2.0

//! Where an interface's threads run.

use kernel::cpu::{nr_cpu_ids, CpuId};
use kernel::cpumask::{Cpumask, CpumaskVar};
use kernel::prelude::*;

use crate::params::{SCHED_THREADS, THREAD_AFFINITY};

/// The CPUs of each thread. The threads are dealt out to the partitions in turn.
pub(crate) fn placement<'a>(
    partitions: impl ExactSizeIterator<Item = &'a Cpumask> + Clone,
) -> Result<KVec<CpumaskVar>> {
    let count = partitions.len().max(1);
    let threads = match SCHED_THREADS.get() {
        0 => count,
        chosen => chosen as usize,
    };
    let mut masks = KVec::with_capacity(threads, GFP_KERNEL)?;
    for (thread, partition) in partitions.cycle().take(threads).enumerate() {
        let mut mask = CpumaskVar::new_zero(GFP_KERNEL)?;
        match own_cpu(partition, thread / count).filter(|_| THREAD_AFFINITY.get()) {
            Some(cpu) => mask.set(cpu),
            None => partition.copy(&mut mask),
        }
        masks.push(mask, GFP_KERNEL)?;
    }
    Ok(masks)
}

/// The CPU for a partition's `nth` thread. CPU 0 has the most interrupts, and is left out.
fn own_cpu(partition: &Cpumask, nth: usize) -> Option<CpuId> {
    let cpus = (1..nr_cpu_ids()).filter_map(CpuId::from_u32);
    cpus.filter(|&cpu| partition.test(cpu)).cycle().nth(nth)
}
