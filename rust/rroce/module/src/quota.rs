// SPDX-License-Identifier: GPL-2.0

//! Limits on the number of objects.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

use crate::account::{Account, Caller, Charge};
use crate::check::require;

/// About what the RDMA core and we need for any object, with its place in a sparse table.
const OBJECT_BYTES: usize = 1024;

/// Whose object it is: a process's, or with `None` a kernel client's.
pub(crate) type Owner<'a> = Option<&'a Arc<Account>>;

pub(crate) fn owner<'a>(caller: Caller<'a, '_>) -> Result<Owner<'a>> {
    caller.map(|user| Ok(&user.context()?.0)).transpose()
}

/// How many more there may be. Kernel clients have as many as all processes together, and apart
/// from theirs, so that no process can starve them.
pub(crate) struct Quota {
    kernel: Arc<Atomic<i64>>,
    processes: Arc<Atomic<i64>>,
}

/// One object's part of a [`Quota`]. A kernel client's can be taken and dropped in any context.
pub(crate) struct Share {
    left: Arc<Atomic<i64>>,
    charge: Option<Charge>,
}

impl Quota {
    pub(crate) fn new(limit: u32) -> Result<Self> {
        let count = || Arc::new(Atomic::new(limit.into()), GFP_KERNEL);
        Ok(Self {
            kernel: count()?,
            processes: count()?,
        })
    }

    pub(crate) fn take(&self, owner: Owner<'_>) -> Result<Share> {
        let charge = owner
            .map(|account| Charge::new(account, OBJECT_BYTES))
            .transpose()?;
        let left = owner.map_or(&self.kernel, |_| &self.processes).clone();
        let share = Share { left, charge };
        require(share.left.fetch_add(-1, Relaxed) > 0, ENOMEM).map(|()| share)
    }
}

impl Share {
    pub(crate) fn owner(&self) -> Owner<'_> {
        self.charge.as_ref().map(|charge| &charge.account)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.left.add(1, Relaxed);
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_quota)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_costs_nothing() -> Result {
        let quota = Quota::new(1)?;
        let share = quota.take(None)?;
        assert!(quota.take(None).is_err() && quota.processes.load(Relaxed) == 1);
        drop(share);
        assert!(quota.take(None).is_ok());
        Ok(())
    }
}
