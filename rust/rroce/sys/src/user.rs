// SPDX-License-Identifier: GPL-2.0

//! Processes, and the provider's own part of their commands.

use core::marker::PhantomData;

use kernel::prelude::*;
use kernel::uaccess::{UserPtr, UserSlice};

use crate::bindings::{self, ib_udata};
use crate::object::Object;

/// The process behind a call.
///
/// # Invariants
///
/// The pointer is the `udata` of a command on a device whose contexts hold a `C`, and is valid
/// for `'a`.
pub struct User<'a, C>(*mut ib_udata, PhantomData<&'a C>);

impl<C> User<'_, C> {
    /// `None` for a kernel client.
    ///
    /// # Safety
    ///
    /// `udata` is what an operation got on a device whose contexts hold a `C`, and the result does
    /// not outlive that call.
    pub(crate) unsafe fn new(udata: *mut ib_udata) -> Option<Self> {
        (!udata.is_null()).then_some(Self(udata, PhantomData))
    }

    /// Its context.
    pub fn context(&self) -> Result<&C> {
        // SAFETY: A command holds its context, and each context has a `C` installed.
        unsafe {
            let context = bindings::rgni_udata_context(self.0);
            (!context.is_null()).then_some(()).ok_or(EINVAL)?;
            Ok(Object::<bindings::ib_ucontext, C>::state(context))
        }
    }

    /// Fills `to` from the command.
    pub fn read(&self, to: &mut [u8]) -> Result {
        // SAFETY: By the invariants.
        let (from, size) = unsafe { ((*self.0).inbuf, (*self.0).inlen) };
        (to.len() <= size).then_some(()).ok_or(EINVAL)?;
        UserSlice::new(UserPtr::from_ptr(from.cast_mut()), size)
            .reader()
            .read_slice(to)
    }

    /// Writes the response.
    pub fn respond(&self, bytes: &[u8]) -> Result {
        // SAFETY: By the invariants.
        let (to, size) = unsafe { ((*self.0).outbuf, (*self.0).outlen) };
        (bytes.len() <= size).then_some(()).ok_or(EINVAL)?;
        UserSlice::new(UserPtr::from_ptr(to), size)
            .writer()
            .write_slice(bytes)
    }
}
