// SPDX-License-Identifier: GPL-2.0

//! A device, and the making of its objects.

use kernel::alloc::Flags;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;
use rgni_provider::{
    Backing, CqHandlers, Entry, Interface, Limits, Number, Provider, QpInitAttr, QpParts, QueueCap,
    Runner, SrqHandlers, SrqOwner, User,
};
use rgni_roce::{Access, Path};

use crate::cq::Cq;
use crate::port::Port;
use crate::qp::Qp;
use crate::quota::{Owner, Quota, Share};
use crate::srq::Srq;
use crate::txq::Txq;
use crate::{account, mr};

/// For all processes together, and again for the kernel's clients.
pub(crate) const LIMITS: Limits = Limits {
    pds: 1 << 16,
    qps: 1 << 16,
    cqs: 1 << 17,
    srqs: 1 << 16,
    ahs: 1 << 16,
    keys: 1 << 20,
    memberships: 256,
    requests: (1 << 15) - 1,
    cqes: (1 << 17) - 1,
    sges: 32,
    pages: 512,
};

/// The process that makes a call; `None` for a kernel client.
pub(crate) type Caller<'a, 'b> = Option<&'a User<'b, Device>>;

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

    fn path(&self) -> Path {
        self.path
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
    const LIMITS: Limits = LIMITS;

    type Receiver = Port;
    type Context = account::Context;
    type Pd = Pd;
    type Ah = Ah;
    type Cq = Cq;
    type Srq = Srq;
    type Qp = Qp;
    type Mr = mr::KeyHandle;
    type Mw = mr::KeyHandle;

    fn new(port: Interface) -> Result<Self> {
        let (port, txqs) = Port::start(port)?;
        Ok(Self {
            _txqs: txqs,
            port,
            pds_made: Atomic::new(0),
            pds: Quota::new(LIMITS.pds)?,
            cqs: Quota::new(LIMITS.cqs)?,
            srqs: Quota::new(LIMITS.srqs)?,
            qps: Quota::new(LIMITS.qps)?,
            ahs: Quota::new(LIMITS.ahs)?,
            keys: Quota::new(LIMITS.keys)?,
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

    fn ah(&self, pd: &Pd, path: Path, flags: Flags) -> Result<Ah> {
        let _share = self.ahs.take(pd.share.owner())?;
        let mut entry = Entry::reserve(&self.port.ahs, Number::Next, flags)?;
        entry.publish(Arc::new(AddressVector { pd: pd.id, path }, flags)?, flags)?;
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
        owner: SrqOwner<'_, Self>,
    ) -> Result<Srq> {
        let share = self.srqs.take(pd.share.owner())?;
        Srq::new(share, pd.id, capacity, handlers, owner)
    }

    fn qp(
        &self,
        parts: QpParts<'_, Self>,
        options: QpInitAttr,
        caller: Caller<'_, '_>,
    ) -> Result<Qp> {
        let share = self.qps.take(owner(caller)?)?;
        Qp::new(share, &self.port, parts, options, caller)
    }

    fn mr(&self, pd: &Pd, backing: Backing, access: Access) -> Result<mr::KeyHandle> {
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
