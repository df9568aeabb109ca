// SPDX-License-Identifier: GPL-2.0

//! The contexts of processes.

use kernel::prelude::*;

use super::objects::{provider, status, ContextObject};
use crate::bindings::{self, ib_ucontext, ib_udata};
use crate::{ContextOps, Provider};

pub(super) unsafe extern "C" fn open<P: Provider>(
    context: *mut ib_ucontext,
    _: *mut ib_udata,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        ContextObject::<P>::install(context, provider::<P>((*context).device).context()?);
        Ok(())
    })
}

/// Having this lets a device go while processes have it open. Their mappings need nothing of ours.
pub(super) extern "C" fn disassociate(_: *mut ib_ucontext) {}

pub(super) unsafe extern "C" fn map<P: Provider>(
    context: *mut ib_ucontext,
    area: *mut bindings::vm_area_struct,
) -> c_int {
    // SAFETY: By the core's contract.
    status(|| unsafe {
        ContextObject::<P>::state(context)
            .map(bindings::rgni_vma_pgoff(area), |memory| memory.map(area))
    })
}
