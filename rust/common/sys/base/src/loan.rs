// SPDX-License-Identifier: GPL-2.0

//! Lending pages to another module, which sees them as a [`Lent`](crate::Lent).

use core::marker::PhantomData;
use core::ptr;

use kernel::bindings::{bio_vec, device, dma_data_direction, scatterlist};
use kernel::prelude::*;

/// What the borrower does with a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reads it.
    Source,
    /// Writes it, and may read it back.
    Sink,
}

type DmaOp =
    unsafe extern "C" fn(*mut device, *mut scatterlist, c_int, dma_data_direction) -> c_int;

/// The functions that map device memory: a `struct rgni_dma_ops`, which `include/rgni.h` describes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct DmaOps {
    /// Maps a list, and returns the number of segments.
    pub map: Option<DmaOp>,
    /// Undoes that.
    pub unmap: Option<DmaOp>,
}

/// The arguments of [`Pages::from_raw`] and [`Pages::mapped_by`].
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "those functions describe the fields")]
pub struct RawPages {
    pub bvec: *const bio_vec,
    pub count: u32,
    pub offset: u32,
    pub len: u32,
    pub device_memory: bool,
    pub dma_ops: *const DmaOps,
}

/// A range of bytes within an array of page fragments.
///
/// # Invariants
///
/// `raw` is as [`Pages::from_raw`] and [`Pages::mapped_by`] want it, for `'a`.
pub struct Pages<'a> {
    raw: RawPages,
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
    #[inline]
    pub const unsafe fn from_raw(
        bvec: *const bio_vec,
        count: u32,
        offset: u32,
        len: u32,
        device_memory: bool,
    ) -> Self {
        Self {
            raw: RawPages {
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
    #[inline]
    pub unsafe fn mapped_by(mut self, ops: &'static DmaOps) -> Self {
        (self.raw.device_memory, self.raw.dma_ops) = (true, ops);
        self
    }

    /// The description, for a C function.
    #[inline]
    pub fn as_raw(&self) -> RawPages {
        self.raw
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
