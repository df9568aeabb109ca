// SPDX-License-Identifier: GPL-2.0

//! The UDP payloads that we make, carved from large pages.

use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use core::slice;

use kernel::page::{PAGE_SHIFT, PAGE_SIZE};
use kernel::prelude::*;

use crate::bindings;

/// For IP and UDP, and before them a list's link header with any VLAN tags, which the stack copies
/// in front of each of its packets unchecked.
pub(super) const HEADROOM: usize = 192;
/// That of 32 KiB, the most that the page allocator keeps for each CPU.
const ORDER: u32 = 15u32.saturating_sub(PAGE_SHIFT as u32);

/// A reference to a compound page in the linear map.
pub(super) struct PageRef(NonNull<bindings::page>);

// SAFETY: Any thread may give the reference up.
unsafe impl Send for PageRef {}

impl PageRef {
    #[inline]
    pub(super) fn into_raw(self) -> *mut bindings::page {
        ManuallyDrop::new(self).0.as_ptr()
    }
}

impl Clone for PageRef {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: It has a reference already.
        unsafe { bindings::rgni_get_page(self.0.as_ptr()) };
        Self(self.0)
    }
}

impl Drop for PageRef {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { bindings::rgni_put_page(self.0.as_ptr()) }
    }
}

/// A UDP payload.
///
/// # Invariants
///
/// `len` bytes at `start`, which is `offset` bytes into `page`, are written and are its alone. If
/// it `is_padded`, so are [`HEADROOM`] bytes before them, which start on a cache line, and the rest
/// of [`padded`] after them.
pub struct Frame {
    pub(super) page: PageRef,
    pub(super) start: *mut u8,
    pub(super) offset: u32,
    pub(super) len: u16,
    pub(super) is_padded: bool,
}

// SAFETY: Its bytes belong to no thread.
unsafe impl Send for Frame {}

impl Frame {
    /// Its bytes.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: By the invariants.
        unsafe { slice::from_raw_parts_mut(self.start, self.len.into()) }
    }
}

/// The size of an `sk_buff`'s head around a payload.
#[inline]
pub(super) fn padded(len: u16) -> usize {
    // OVERFLOW: All are small.
    (HEADROOM + usize::from(len)).next_multiple_of(bindings::RGNI_SKB_ALIGN)
        + bindings::RGNI_SKB_TAIL
}

/// Makes frames one after the other. The open one grows at its end, so that no byte needs clearing
/// and none is left unwritten. It keeps its latest page.
///
/// # Invariants
///
/// If there is a `page`, it has `size` bytes at `base`, and those from `free` on are ours alone.
/// `capacity` is zero, or that of the open frame, which lies among those with its padding. That
/// starts `start` bytes into the page, and its first `len` bytes have been written.
pub struct FrameWriter {
    page: Option<PageRef>,
    base: *mut u8,
    size: usize,
    free: usize,
    start: usize,
    len: usize,
    capacity: usize,
    is_padded: bool,
}

// SAFETY: Its bytes belong to no thread.
unsafe impl Send for FrameWriter {}

impl Default for FrameWriter {
    fn default() -> Self {
        Self {
            page: None,
            base: core::ptr::null_mut(),
            size: 0,
            free: 0,
            start: 0,
            len: 0,
            capacity: 0,
            is_padded: false,
        }
    }
}

impl FrameWriter {
    /// Opens an empty frame in place of any other, if there is memory. One that `is_padded` can
    /// become a packet by itself; the others lie back to back. In any context.
    #[inline]
    pub fn begin(&mut self, capacity: u16, is_padded: bool) -> Option<()> {
        (self.len, self.capacity) = (0, 0);
        let (before, size, align) = match is_padded {
            true => (HEADROOM, padded(capacity), bindings::RGNI_SKB_ALIGN),
            false => (0, capacity.into(), 1),
        };
        // OVERFLOW: Here and below, all are within a few pages.
        self.free = (self.free + align - 1) & !(align - 1);
        // SAFETY: It is held.
        let is_unused = |page: &PageRef| unsafe { bindings::rgni_page_count(page.0.as_ptr()) } == 1;
        if self.page.as_ref().is_some_and(is_unused) {
            // ORDERING: As `skb_page_frag_refill`, our stores depend on that load.
            self.free = 0;
        }
        if self.free + size > self.size {
            self.refill(size)?;
        }
        (self.start, self.capacity) = (self.free + before, capacity.into());
        self.is_padded = is_padded;
        Some(())
    }

    fn refill(&mut self, size: usize) -> Option<()> {
        let least = size
            .div_ceil(PAGE_SIZE)
            .next_power_of_two()
            .trailing_zeros();
        let mut order = least.max(ORDER);
        // SAFETY: They only allocate, and a new page has one reference and is in the linear map.
        unsafe {
            let page = NonNull::new(bindings::rgni_try_alloc_frag_pages(order)).or_else(|| {
                order = least;
                NonNull::new(bindings::rgni_alloc_frag_pages(order))
            })?;
            self.base = bindings::rgni_page_address(page.as_ptr()).cast();
            (self.page, self.size, self.free) = (Some(PageRef(page)), PAGE_SIZE << order, 0);
        }
        Some(())
    }

    /// Where `length` more bytes go, if they fit.
    ///
    /// # Safety
    ///
    /// The caller writes them all before the frame is used again.
    #[inline]
    unsafe fn grow(&mut self, length: usize) -> Option<*mut u8> {
        let end = self.base.wrapping_add(self.start + self.len);
        let len = self.len.checked_add(length)?;
        (self.capacity != 0 && len <= self.capacity).then(|| self.len = len)?;
        Some(end)
    }

    /// # Safety
    ///
    /// `length` bytes at `from` are readable, and outside the frame. They may change meanwhile.
    #[inline]
    pub(crate) unsafe fn append_from(&mut self, from: *const c_void, length: usize) -> Option<()> {
        // SAFETY: By the requirements, and the copy writes all that it has grown by.
        unsafe { bindings::rgni_copy(self.grow(length)?.cast(), from, length) };
        Some(())
    }

    /// Adds bytes, if they fit.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> Option<()> {
        // SAFETY: They are borrowed apart from the frame.
        unsafe { self.append_from(bytes.as_ptr().cast(), bytes.len()) }
    }

    /// Adds zeros, if they fit.
    #[inline]
    pub fn append_zeros(&mut self, length: usize) -> Option<()> {
        // SAFETY: It writes all that it has grown by.
        unsafe { self.grow(length)?.write_bytes(0, length) };
        Some(())
    }

    /// Keeps no more than so many bytes of the open frame.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Takes the open frame, unless it is empty.
    #[inline]
    pub fn end(&mut self) -> Option<Frame> {
        // CAST: Its capacity was one.
        let len = core::mem::take(&mut self.len) as u16;
        self.capacity = 0;
        let page = self.page.as_ref().filter(|_| len != 0)?.clone();
        self.free = match self.is_padded {
            true => self.start - HEADROOM + padded(len),
            false => self.start + usize::from(len),
        };
        // INVARIANT: Its bytes are no longer among the free ones.
        Some(Frame {
            page,
            start: self.base.wrapping_add(self.start),
            offset: self.start as u32,
            len,
            is_padded: self.is_padded,
        })
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_frame)]
mod tests {
    use super::*;

    #[test]
    fn it_shows_only_what_was_written_and_takes_only_what_fits() -> Result {
        let mut writer = FrameWriter::default();
        assert!(writer.append(&[]).is_none() && writer.end().is_none());
        writer.begin(4, true).ok_or(ENOMEM)?;
        assert!(writer.append_zeros(1).is_some());
        assert!(writer.append(&[7; 4]).is_none() && writer.append_zeros(usize::MAX).is_none());
        assert!(writer.append(&[7; 3]).is_some());
        writer.truncate(5);
        assert!(writer.end().ok_or(EINVAL)?.bytes() == [0, 7, 7, 7]);
        assert!(writer.append(&[7]).is_none() && writer.end().is_none());
        Ok(())
    }

    #[test]
    fn frames_keep_their_bytes_while_others_are_made() -> Result {
        let (mut writer, mut frames) = (FrameWriter::default(), KVec::new());
        for index in 0..200u8 {
            let size = 1 + 300 * u16::from(index);
            writer.begin(size, index % 3 == 0).ok_or(ENOMEM)?;
            writer
                .append_zeros(usize::from(size) / 2 + 1)
                .ok_or(EINVAL)?;
            let mut frame = writer.end().ok_or(EINVAL)?;
            frame.bytes().fill(index);
            if index % 5 != 0 {
                frames.push((index, frame), GFP_KERNEL)?;
            }
        }
        for (index, frame) in &mut frames {
            assert!(frame.bytes().iter().all(|byte| byte == index));
        }
        Ok(())
    }
}
