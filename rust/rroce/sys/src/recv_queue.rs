// SPDX-License-Identifier: GPL-2.0

//! A kernel client's receive queue, of one QP or shared.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::{lock::IrqLock, new_irq_lock};

use crate::invariant::must;
use crate::wqe::WqeList;
use crate::QueueCap;

/// Receives that are posted and not yet taken. It is emptied before its owner is told of its end.
#[pin_data]
pub struct RecvQueue {
    #[pin]
    pub(crate) list: IrqLock<WqeList>,
}

impl RecvQueue {
    /// One with no room.
    pub(crate) fn new() -> Result<Arc<Self>> {
        let queue = pin_init!(Self { list <- new_irq_lock!(WqeList::default()) });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    /// Gives it that size, if what it holds fits.
    pub fn resize(&self, capacity: QueueCap) -> Result {
        // Whichever list is left over is freed after the lock.
        let mut new = WqeList::new(capacity)?;
        self.list.with(|old| {
            if old.len() > capacity.depth || old.capacity().sges > capacity.sges {
                return Err(EINVAL);
            }
            for _ in 0..old.len() {
                // SAFETY: The new list takes the place of the old one.
                let moved = unsafe { old.move_to(&mut new) };
                must!(moved);
            }
            core::mem::swap(old, &mut new);
            Ok(())
        })
    }

    /// The requests that it can hold.
    pub fn depth(&self) -> u32 {
        self.list.with(|list| list.capacity().depth)
    }

    /// Those that it holds.
    pub fn waiting(&self) -> u32 {
        self.list.with(|list| list.len())
    }

    pub(crate) fn clear(&self) {
        self.list.with(WqeList::clear);
    }
}
