// SPDX-License-Identifier: GPL-2.0

//! Processes, and the provider's own part of their commands.

use core::marker::PhantomData;

use kernel::prelude::*;
use kernel::uaccess::{UserPtr, UserSlice};

use super::{provider, require, status, ContextObject};
use crate::bindings::{self, ib_ucontext, ib_udata};
use crate::{ContextOps, Provider};

/// The process behind a call.
///
/// # Invariants
///
/// The pointer is the `udata` of a command on a device of `P`, and is valid for `'a`.
pub struct User<'a, P>(*mut ib_udata, PhantomData<&'a P>);

impl<P: Provider> User<'_, P> {
    /// `None` for a kernel client.
    ///
    /// # Safety
    ///
    /// `udata` is what an operation of `P` got, and the result does not outlive that call.
    pub(super) unsafe fn new(udata: *mut ib_udata) -> Option<Self> {
        (!udata.is_null()).then_some(Self(udata, PhantomData))
    }

    /// Its context.
    pub fn context(&self) -> Result<&P::Context> {
        // SAFETY: A command holds its context, which `open` made.
        unsafe {
            let context = bindings::rgni_udata_context(self.0);
            require(!context.is_null(), EINVAL)?;
            Ok(ContextObject::<P>::state(context))
        }
    }

    /// Fills `to` from the command.
    pub fn read(&self, to: &mut [u8]) -> Result {
        // SAFETY: By the invariants.
        let (from, size) = unsafe { ((*self.0).inbuf, (*self.0).inlen) };
        require(to.len() <= size, EINVAL)?;
        UserSlice::new(UserPtr::from_ptr(from.cast_mut()), size)
            .reader()
            .read_slice(to)
    }

    /// Writes the response.
    pub fn respond(&self, bytes: &[u8]) -> Result {
        // SAFETY: By the invariants.
        let (to, size) = unsafe { ((*self.0).outbuf, (*self.0).outlen) };
        require(bytes.len() <= size, EINVAL)?;
        UserSlice::new(UserPtr::from_ptr(to), size)
            .writer()
            .write_slice(bytes)
    }
}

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
