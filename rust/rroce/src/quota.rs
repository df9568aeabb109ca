// SPDX-License-Identifier: GPL-2.0

//! Limits on the number of objects that need no table.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

/// How many more there may be.
pub(crate) struct Quota(Arc<Atomic<i64>>);

/// One object's part of a [`Quota`].
pub(crate) struct Share(Arc<Atomic<i64>>);

impl Quota {
    pub(crate) fn new(limit: u32) -> Result<Self> {
        Ok(Self(Arc::new(Atomic::new(limit.into()), GFP_KERNEL)?))
    }

    pub(crate) fn take(&self) -> Result<Share> {
        let share = Share(self.0.clone());
        crate::require(self.0.fetch_add(-1, Relaxed) > 0, ENOMEM).map(|()| share)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.add(1, Relaxed);
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_quota)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_costs_nothing() -> Result {
        let quota = Quota::new(1)?;
        let share = quota.take()?;
        assert!(quota.take().is_err());
        drop(share);
        assert!(quota.take().is_ok());
        Ok(())
    }
}
