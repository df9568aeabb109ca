// SPDX-License-Identifier: GPL-2.0

//! What the QPs of a device's port share: its keys, AHs, TX queues and counters.

use kernel::cpu::{nr_cpu_ids, CpuId};
use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_provider::{Interface, PerCpuLocks, Runner, Table};
use rgni_roce::{Counter, Mtu};
use rgni_util::must;

use crate::ah::AddressVector;
use crate::mr::{self, Key};
use crate::txq::{Senders, Txq};

pub(crate) struct Port {
    pub(crate) interface: Interface,
    pub(crate) keys: Arc<Table<Key>>,
    pub(crate) ahs: Arc<Table<AddressVector>>,
    /// For the pinned MRs among the keys.
    pub(crate) readers: Arc<PerCpuLocks>,
    txqs: KVec<Arc<Txq>>,
    first_txq: Arc<Txq>,
}

impl Port {
    /// With the runners of its TX queues, which must end before it does.
    pub(crate) fn start(
        interface: Interface,
        qps: Arc<dyn Senders>,
    ) -> Result<(Arc<Self>, KVec<Runner<Txq>>)> {
        let (mut runners, mut txqs) = (KVec::new(), KVec::new());
        let first_txq = Txq::start(qps.clone())?;
        let fallback = first_txq.clone();
        runners.push(first_txq, GFP_KERNEL)?;
        for _ in 1..nr_cpu_ids() {
            runners.push(Txq::start(qps.clone())?, GFP_KERNEL)?;
        }
        runners
            .iter()
            .try_for_each(|txq| txqs.push(Arc::clone(txq), GFP_KERNEL))?;
        let port = Self {
            interface,
            keys: Table::new(mr::INDICES)?,
            readers: PerCpuLocks::new()?,
            ahs: Table::new(1..=0xff_ffff)?,
            txqs,
            first_txq: fallback,
        };
        Ok((Arc::new(port, GFP_KERNEL)?, runners))
    }

    /// This CPU's. Any other would do too.
    #[inline]
    pub(crate) fn txq(&self) -> &Txq {
        must!(self.txqs.get(CpuId::current().as_u32() as usize)).unwrap_or(&self.first_txq)
    }

    #[inline]
    pub(crate) fn count(&self, counter: Counter) {
        self.txq().add(counter, 1);
    }

    pub(crate) fn counter(&self, index: usize) -> u64 {
        self.txqs
            .iter()
            .fold(0, |sum, txq| sum.wrapping_add(txq.counter(index)))
    }

    pub(crate) fn mtu(&self) -> Mtu {
        Mtu::fitting(self.interface.mtu().unwrap_or(0))
    }
}
