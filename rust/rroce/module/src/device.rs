// SPDX-License-Identifier: GPL-2.0

//! A device, and the making of its objects.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use kernel::transmute::AsBytes;
use rgni_base::errno::EOPNOTSUPP;
use rgni_provider::{
    AhAttr, Backing, CqHandlers, DeviceAttr, DeviceCap, Entry, IbMtu, Interface, NetDevice, Number,
    Provider, QpInitAttr, QpParts, QueueCap, Runner, SrqHandlers, SrqOwner, User,
};
use rgni_roce::{abi, Access, Counter, Mtu, Path, DEFAULT_PKEY, MAX_MESSAGE, MAX_RD_ATOMIC};

use crate::cq::Cq;
use crate::port::Port;
use crate::qp::Qp;
use crate::quota::{Owner, Quota, Share};
use crate::srq::Srq;
use crate::txq::Txq;
use crate::{account, convert, mr, require};

/// The numbers of objects are for all processes together, and again for the kernel's clients.
pub(crate) const LIMITS: DeviceAttr = DeviceAttr {
    vendor_id: 0xff_ffff,
    caps: &[
        DeviceCap::PortActiveEvent,
        DeviceCap::SysImageGuid,
        DeviceCap::RcRnrNakGen,
        DeviceCap::SrqResize,
        DeviceCap::MemMgtExtensions,
        DeviceCap::MemWindow,
        DeviceCap::MemWindowType2b,
        DeviceCap::FlushGlobal,
        DeviceCap::AtomicWrite,
    ],
    max_pd: 1 << 16,
    max_qp: 1 << 16,
    max_cq: 1 << 17,
    max_srq: 1 << 16,
    max_ah: 1 << 16,
    max_mr: 1 << 20,
    max_mcast_qp_attach: 256,
    max_qp_wr: (1 << 15) - 1,
    max_cqe: (1 << 17) - 1,
    max_sge: 32,
    max_fast_reg_page_list_len: 512,
    max_qp_rd_atom: MAX_RD_ATOMIC,
    // 4.096 µs times two to this: a softirq can be that late.
    local_ca_ack_delay: 15,
    gid_tbl_len: 256,
    max_msg_sz: MAX_MESSAGE,
    max_mtu: IbMtu::Mtu4096,
    pkey: DEFAULT_PKEY,
};

/// The process that makes a call; `None` for a kernel client.
pub(crate) type Caller<'a, 'b> = Option<&'a User<'b, account::Context>>;

fn owner<'a>(caller: Caller<'a, '_>) -> Result<Owner<'a>> {
    caller.map(|user| Ok(&user.context()?.0)).transpose()
}

/// Names a PD, and never another later.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PdId(pub(crate) u64);

pub(crate) struct Pd {
    pub(crate) id: PdId,
    /// Its owner also owns all that is made in it.
    share: Share,
}

/// What an AH's number stands for.
pub(crate) struct AddressVector {
    pub(crate) pd: PdId,
    pub(crate) path: Path,
}

pub(crate) struct Ah {
    entry: Entry<AddressVector>,
    path: Path,
    _share: Share,
}

impl rgni_provider::AhOps for Ah {
    fn number(&self) -> u32 {
        self.entry.number()
    }

    fn attr(&self) -> AhAttr {
        convert::ah_attr(self.path)
    }
}

pub(crate) struct Device {
    _txqs: KVec<Runner<Txq>>,
    port: Arc<Port>,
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

    type Receiver = Port;
    type Context = account::Context;
    type Pd = Pd;
    type Ah = Ah;
    type Cq = Cq;
    type Srq = Srq;
    type Qp = Qp;
    type Mr = mr::KeyHandle;
    type Mw = mr::KeyHandle;

    fn check_port(port: &NetDevice) -> Result<(), &'static str> {
        if !port.is_ethernet() {
            Err("it is not Ethernet")
        } else if port.is_bond() {
            Err("bonds are not supported; add a link on each port")
        } else if port.is_vlan() {
            Err("add the link on the port under it, which serves its VLANs")
        } else {
            Ok(())
        }
    }

    fn active_mtu(netdev_mtu: u32) -> IbMtu {
        convert::ib_mtu(Mtu::fitting(netdev_mtu))
    }

    fn new(port: Interface) -> Result<Self> {
        let (port, txqs) = Port::start(port)?;
        Ok(Self {
            _txqs: txqs,
            port,
            pds_made: Atomic::new(0),
            pds: Quota::new(LIMITS.max_pd)?,
            cqs: Quota::new(LIMITS.max_cq)?,
            srqs: Quota::new(LIMITS.max_srq)?,
            qps: Quota::new(LIMITS.max_qp)?,
            ahs: Quota::new(LIMITS.max_ah)?,
            keys: Quota::new(LIMITS.max_mr)?,
        })
    }

    fn receiver(&self) -> Arc<Port> {
        self.port.clone()
    }

    fn counter(&self, index: usize) -> u64 {
        self.port.counter(index)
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
        let path = convert::path(attr)?;
        let _share = self.ahs.take(pd.share.owner())?;
        let mut entry = Entry::reserve(&self.port.ahs, Number::Next, flags)?;
        entry.publish(Arc::new(AddressVector { pd: pd.id, path }, flags)?, flags)?;
        if let Some(user) = caller {
            user.respond(AsBytes::as_bytes(&[entry.number(), 0]))?;
        }
        Ok(Ah {
            entry,
            path,
            _share,
        })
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
        Qp::new(share, &self.port, parts, init_attr, caller)
    }

    fn mr(&self, pd: &Pd, backing: Backing, access: u32) -> Result<mr::KeyHandle> {
        let access = Access(access);
        require(!access.has_any(Access::FLUSH_PERSISTENT), EOPNOTSUPP)?;
        mr::KeyHandle::mr(
            self.keys.take(pd.share.owner())?,
            &self.port.keys,
            &self.port.readers,
            pd.id,
            backing,
            access,
        )
    }

    fn mw(&self, pd: &Pd, type2: bool) -> Result<mr::KeyHandle> {
        let share = self.keys.take(pd.share.owner())?;
        mr::KeyHandle::mw(share, &self.port.keys, pd.id, type2)
    }
}
