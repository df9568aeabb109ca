// SPDX-License-Identifier: GPL-2.0

//! Lending pages to the transport.

use core::marker::PhantomData;
use core::ptr;

use kernel::bindings::bio_vec;
use kernel::prelude::*;

use crate::bindings;

/// What the transport does with a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reads it.
    Source,
    /// Writes it, and may read it back.
    Sink,
}

/// The functions that map device memory, as `include/rgni.h` describes them.
pub type DmaOps = bindings::rgni_dma_ops;

/// A range of bytes within an array of page fragments.
pub struct Pages<'a> {
    pub(crate) raw: bindings::rgni_payload,
    owner: PhantomData<&'a [bio_vec]>,
}

impl Pages<'_> {
    /// No payload.
    pub const EMPTY: Self = {
        // SAFETY: There are no entries to be valid.
        unsafe { Self::from_raw(ptr::null(), 0, 0, 0, false) }
    };

    /// Describes `len` bytes that start `offset` bytes into the fragments.
    ///
    /// # Safety
    ///
    /// `bvec` must point to `count` valid entries, which live as long as the result. The CPU must
    /// be able to map their pages unless `device_memory` is set.
    pub const unsafe fn from_raw(
        bvec: *const bio_vec,
        count: u32,
        offset: u32,
        len: u32,
        device_memory: bool,
    ) -> Self {
        Self {
            raw: bindings::rgni_payload {
                bvec,
                count,
                offset,
                len,
                device_memory,
                dma_ops: ptr::null(),
            },
            owner: PhantomData,
        }
    }

    /// Makes them device memory that `ops` map, in place of the DMA API.
    ///
    /// # Safety
    ///
    /// The operations must be able to map and unmap these pages, from any thread that may sleep.
    pub unsafe fn mapped_by(mut self, ops: &'static DmaOps) -> Self {
        (self.raw.device_memory, self.raw.dma_ops) = (true, ops);
        self
    }
}

/// A value that owns or vouches for pages, and that fits in a pointer.
///
/// # Safety
///
/// If [`pages`](Self::pages) is followed by [`into_token`](Self::into_token), then until
/// [`from_token`](Self::from_token) the array must stay in place and unchanged, and any thread or
/// device must be free to access the described bytes in the way that was asked.
pub unsafe trait Loan: Send + Sized {
    /// The payload, or `None` if it may not be accessed in this way.
    fn pages(&self, access: Access) -> Option<Pages<'_>>;

    /// Gives the value up for the time of a transfer.
    fn into_token(self) -> *mut c_void;

    /// Takes the value back.
    ///
    /// # Safety
    ///
    /// `token` must come from [`into_token`](Self::into_token), and be taken back only once.
    unsafe fn from_token(token: *mut c_void) -> Self;
}

/// The transport did not take a loan. Nothing was sent, and no completion follows.
pub struct Rejected<L> {
    /// Why not.
    pub error: Error,
    /// The loan, untouched.
    pub loan: L,
}
