// SPDX-License-Identifier: GPL-2.0

//! A loan that owns its pages.

use core::ops::Range;
use core::ptr::NonNull;

use kernel::alloc::allocator::Vmalloc;
use kernel::alloc::flags::__GFP_NOWARN;
use kernel::bindings::bio_vec;
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use rgni_base::loan::{Access, Loan, Pages};

/// Pages that the CPU sees as one slice and the transport as fragments, with a tag for the owner.
pub struct Buffer<T>(KBox<Inner<T>>);

/// # Invariants
///
/// `bytes` is never reallocated, and each of `fragments` describes a part of it.
struct Inner<T> {
    bytes: VVec<u8>,
    fragments: KVVec<bio_vec>,
    offset: u32,
    len: u32,
    tag: T,
}

// SAFETY: The only raw pointers are to pages that `bytes` owns, which no thread is tied to.
unsafe impl<T: Send> Send for Inner<T> {}

impl<T> Buffer<T> {
    /// Allocates `size` bytes of value `fill`, starting at a page boundary.
    ///
    /// Each of `fragments` is a range of those bytes within one page. The payload is `len` bytes,
    /// and starts `offset` bytes into the fragments.
    pub fn new(
        size: usize,
        fill: u8,
        fragments: impl Iterator<Item = Range<usize>>,
        offset: u32,
        len: u32,
        tag: T,
    ) -> Result<Self> {
        let flags = GFP_KERNEL | __GFP_NOWARN;
        let mut bytes = VVec::with_capacity(size, flags)?;
        bytes.spare_capacity_mut()[..size].fill(core::mem::MaybeUninit::new(fill));
        // SAFETY: That many elements have just been initialized.
        unsafe { bytes.inc_len(size) };

        let mut entries = KVVec::new();
        for range in fragments {
            entries.push(describe(&bytes, range)?, flags)?;
        }
        let room: u64 = entries.iter().map(|entry| u64::from(entry.bv_len)).sum();
        if u64::from(offset) + u64::from(len) > room {
            return Err(EINVAL);
        }

        // INVARIANT: The entries were made from parts of `bytes`, which is lent only as a slice.
        let inner = Inner {
            bytes,
            fragments: entries,
            offset,
            len,
            tag,
        };
        Ok(Self(KBox::new(inner, flags)?))
    }

    /// All the bytes, whether in a fragment or not.
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.0.bytes
    }

    /// The owner's tag.
    pub fn tag(&mut self) -> &mut T {
        &mut self.0.tag
    }
}

fn describe(memory: &VVec<u8>, range: Range<usize>) -> Result<bio_vec> {
    let bytes = memory.get(range).ok_or(EINVAL)?;
    let offset = bytes.as_ptr() as usize % PAGE_SIZE;
    if bytes.is_empty() || bytes.len() > PAGE_SIZE - offset {
        return Err(EINVAL);
    }
    // SAFETY: `bytes` is a non-empty part of a vmalloc allocation that outlives `page`.
    let page = unsafe { Vmalloc::to_page(NonNull::from(bytes).cast()) };
    Ok(bio_vec {
        bv_page: page.as_ptr(),
        bv_len: bytes.len().try_into()?,
        bv_offset: offset.try_into()?,
    })
}

// SAFETY: The token owns the box, and through it the array and the pages, neither of which moves
// with it. No reference to them can outlive the move into `into_token`.
unsafe impl<T: Send> Loan for Buffer<T> {
    fn pages(&self, _: Access) -> Option<Pages<'_>> {
        let inner = &*self.0;
        let (first, count) = (inner.fragments.as_ptr(), inner.fragments.len());
        let count = count.try_into().ok()?;
        // SAFETY: By the invariant the entries describe ordinary memory that `self` owns.
        Some(unsafe { Pages::from_raw(first, count, inner.offset, inner.len, false) })
    }

    fn into_token(self) -> *mut c_void {
        KBox::into_raw(self.0).cast()
    }

    unsafe fn from_token(token: *mut c_void) -> Self {
        // SAFETY: The caller passes what `into_token` made of a box, once.
        Self(unsafe { KBox::from_raw(token.cast()) })
    }
}
