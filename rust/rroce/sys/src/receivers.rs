// SPDX-License-Identifier: GPL-2.0

//! The way from a packet's network device to the provider's.

use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Release};
use kernel::sync::Arc;

use crate::{Provider, Table};

/// The address of the table in the one [`Receivers`], or zero.
static RECEIVERS: Atomic<usize> = Atomic::new(0);

/// Each device's receiver, by the index of its port. The core's own look-up takes a reference,
/// which every CPU would write for every packet.
pub(crate) struct Receivers<P: Provider> {
    _table: KBox<Arc<Table<P::Receiver>>>,
}

impl<P: Provider> Receivers<P> {
    pub(crate) fn new() -> Result<Self> {
        let table = KBox::new(Table::new(1..=u32::MAX)?, GFP_KERNEL)?;
        let address = core::ptr::from_ref(&*table) as usize;
        RECEIVERS.cmpxchg(0, address, Full).map_err(|_| EBUSY)?;
        Ok(Self { _table: table })
    }
}

impl<P: Provider> Drop for Receivers<P> {
    fn drop(&mut self) {
        RECEIVERS.store(0, Release);
    }
}

/// # Safety
///
/// A `Registration<P>` is being made or exists, with its `Receivers`, for all of `'a`.
pub(crate) unsafe fn receivers<'a, P: Provider>() -> &'a Arc<Table<P::Receiver>> {
    // SAFETY: By the requirements it is the address of that registration's table.
    unsafe { &*(RECEIVERS.load(Acquire) as *const Arc<Table<P::Receiver>>) }
}
