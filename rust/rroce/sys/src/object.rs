// SPDX-License-Identifier: GPL-2.0

//! The RDMA core's objects, with the provider's state behind them.

/// A structure of the core's, in an allocation of the core's that has room for our state.
#[repr(C)]
pub(crate) struct Object<C, T> {
    core: C,
    state: T,
}

impl<C, T> Object<C, T> {
    pub(crate) const SIZE: usize = {
        assert!(align_of::<T>() <= align_of::<C>());
        size_of::<Self>()
    };
    /// Where the state lies in the allocation.
    pub(crate) const STATE_OFFSET: usize = core::mem::offset_of!(Self, state);

    /// # Safety
    ///
    /// `core` is the start of [`Self::SIZE`] bytes, which have no state yet.
    pub(crate) unsafe fn install(core: *mut C, state: T) {
        // SAFETY: By the requirements.
        unsafe { (&raw mut (*core.cast::<Self>()).state).write(state) }
    }

    /// # Safety
    ///
    /// `core` has had a `T` installed, which is not destroyed during `'a`.
    pub(crate) unsafe fn state<'a>(core: *const C) -> &'a T {
        // SAFETY: By the requirements.
        unsafe { &(*core.cast::<Self>()).state }
    }

    /// # Safety
    ///
    /// `core` has had a `T` installed, which nothing uses now or later.
    pub(crate) unsafe fn destroy(core: *mut C) {
        // SAFETY: By the requirements.
        unsafe { (&raw mut (*core.cast::<Self>()).state).drop_in_place() }
    }
}
