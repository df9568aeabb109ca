// SPDX-License-Identifier: GPL-2.0

//! Another module's pages, together with what gives them back.

use core::ptr::NonNull;

use kernel::prelude::*;

use crate::BvecRange;

/// Pages that stay valid for as long as their token is not used.
///
/// The token can only be had by giving up the pages, so no code holds both.
///
/// # Invariants
///
/// The pages are valid while `token` is in here, and a device may write them if `writable`. So
/// long `dma_ops` is valid too, as a `struct rgni_dma_ops` that maps them.
pub struct Lent<T> {
    pages: BvecRange,
    writable: bool,
    dma_ops: Option<NonNull<c_void>>,
    token: T,
}

// SAFETY: Any thread may call the DMA operations.
unsafe impl<T: Send> Send for Lent<T> {}

impl<T> Lent<T> {
    /// # Safety
    ///
    /// The arguments must meet the type's invariants. `dma_ops` may be null.
    pub unsafe fn new(pages: BvecRange, writable: bool, dma_ops: *const c_void, token: T) -> Self {
        Self {
            pages,
            writable,
            dma_ops: NonNull::new(dma_ops.cast_mut()),
            token,
        }
    }

    /// The bytes.
    #[inline]
    pub fn pages(&self) -> &BvecRange {
        &self.pages
    }

    /// Whether a device may write them.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The `struct rgni_dma_ops` that maps them, unless the DMA API does.
    #[inline]
    pub fn dma_ops(&self) -> Option<NonNull<c_void>> {
        self.dma_ops
    }

    /// The token, which cannot be used this way.
    #[inline]
    pub fn token(&self) -> &T {
        &self.token
    }

    /// Gives up the pages.
    #[inline]
    pub fn into_token(self) -> T {
        self.token
    }
}
