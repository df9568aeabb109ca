// SPDX-License-Identifier: GPL-2.0

//! A device, and the making of its objects.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use rgni_base::errno::EOPNOTSUPP;
use rgni_provider::{
    AhAttr, Backing, CqHandlers, DeviceAttr, IbMtu, Interface, NetDevice, Provider, QpInitAttr,
    QpParts, QueueCap, Runner, SrqHandlers, SrqOwner, Table,
};
use rgni_roce::{abi, Access, Counter, Mtu};

use crate::account::{self, Caller};
use crate::ah::Ah;
use crate::check::require;
use crate::cq::Cq;
use crate::limits::LIMITS;
use crate::pd::{Pd, PdId};
use crate::port::Port;
use crate::qp::{Qp, QpCore};
use crate::quota::{owner, Quota};
use crate::rx::{self, Rx};
use crate::srq::Srq;
use crate::txq::Txq;
use crate::{convert, mr};

/// 256 bytes and the longest headers.
const SMALLEST_MTU: u32 = 340;

pub(crate) struct Device {
    _txqs: KVec<Runner<Txq>>,
    rx: Arc<Rx<QpCore>>,
    was_active: Atomic<u32>,
    pds_made: Atomic<u64>,
    pds: Quota,
    cqs: Quota,
    srqs: Quota,
    qps: Quota,
    ahs: Quota,
    keys: Quota,
}

impl Provider for Device {
    const LINK_TYPE: &'static CStr = c"rroce";
    const ATTR: DeviceAttr = LIMITS;
    const USER_ABI_VERSION: u32 = abi::VERSION;
    const COUNTERS: &'static [&'static CStr] = Counter::NAMES;

    /// The QP numbers in use. Links may share an address, and are then told apart by those.
    type Common = Arc<Table<()>>;
    type Receiver = Rx<QpCore>;
    type Context = account::Context;
    type Pd = Pd;
    type Ah = Ah;
    type Cq = Cq;
    type Srq = Srq;
    type Qp = Qp;
    type Mr = mr::KeyHandle;
    type Mw = mr::KeyHandle;

    fn check_port(port: &NetDevice) -> Result<(), &'static str> {
        if port.is_infiniband() {
            Err("it is an InfiniBand port, which has an RDMA device of its own")
        } else if port.mtu() < SMALLEST_MTU {
            Err("its MTU is below 340, which the smallest path MTU needs")
        } else if port.is_vlan() {
            Err("add the link on the port under it, which serves its VLANs")
        } else {
            Ok(())
        }
    }

    fn active_mtu(netdev_mtu: u32) -> IbMtu {
        convert::ib_mtu(Mtu::fitting(netdev_mtu))
    }

    fn common() -> Result<Self::Common> {
        rx::qp_table()
    }

    fn new(qpns: &Self::Common, port: Interface) -> Result<Self> {
        let qps = rx::qp_table::<QpCore>()?;
        let (port, txqs) = Port::start(port, qps.clone())?;
        Ok(Self {
            _txqs: txqs,
            rx: Rx::new(port, qps, qpns.clone())?,
            was_active: Atomic::new(0),
            pds_made: Atomic::new(0),
            pds: Quota::new(LIMITS.max_pd)?,
            cqs: Quota::new(LIMITS.max_cq)?,
            srqs: Quota::new(LIMITS.max_srq)?,
            qps: Quota::new(LIMITS.max_qp)?,
            ahs: Quota::new(LIMITS.max_ah)?,
            keys: Quota::new(LIMITS.max_mr)?,
        })
    }

    fn receiver(&self) -> Arc<Self::Receiver> {
        self.rx.clone()
    }

    fn note_port_state(&self, is_active: bool) {
        if self.was_active.xchg(is_active.into(), Relaxed) != 0 && !is_active {
            self.rx.port.count(Counter::LinkDowned);
        }
    }

    fn counter(&self, index: usize) -> u64 {
        self.rx.port.counter(index)
    }

    fn context(&self) -> Result<account::Context> {
        account::Context::new()
    }

    fn pd(&self, caller: Caller<'_, '_>) -> Result<Pd> {
        Ok(Pd {
            share: self.pds.take(owner(caller)?)?,
            id: PdId(self.pds_made.fetch_add(1, Relaxed)),
        })
    }

    fn ah(&self, pd: &Pd, attr: AhAttr, flags: Flags, caller: Caller<'_, '_>) -> Result<Ah> {
        let share = self.ahs.take(pd.share.owner())?;
        Ah::new(share, &self.rx.port.ahs, pd.id, attr, flags, caller)
    }

    fn cq(&self, size: u32, handlers: CqHandlers, caller: Caller<'_, '_>) -> Result<Cq> {
        let share = self.cqs.take(owner(caller)?)?;
        Cq::new(share, size, handlers, caller)
    }

    fn srq(
        &self,
        pd: &Pd,
        capacity: QueueCap,
        handlers: SrqHandlers,
        owner: SrqOwner<'_, account::Context>,
    ) -> Result<Srq> {
        let share = self.srqs.take(pd.share.owner())?;
        Srq::new(share, pd.id, capacity, handlers, owner)
    }

    fn qp(
        &self,
        parts: QpParts<'_, Pd, Cq, Srq>,
        init_attr: QpInitAttr,
        caller: Caller<'_, '_>,
    ) -> Result<Qp> {
        let share = self.qps.take(owner(caller)?)?;
        Qp::new(share, &self.rx, parts, init_attr, caller)
    }

    fn mr(&self, pd: &Pd, backing: Backing, access: u32) -> Result<mr::KeyHandle> {
        let access = Access(access);
        require(!access.has_any(Access::FLUSH_PERSISTENT), EOPNOTSUPP)?;
        mr::KeyHandle::mr(
            self.keys.take(pd.share.owner())?,
            &self.rx.port.keys,
            &self.rx.port.readers,
            pd.id,
            backing,
            access,
        )
    }

    fn mw(&self, pd: &Pd, type2: bool) -> Result<mr::KeyHandle> {
        let share = self.keys.take(pd.share.owner())?;
        mr::KeyHandle::mw(share, &self.rx.port.keys, pd.id, type2)
    }
}
