// SPDX-License-Identifier: GPL-2.0

//! Allocation on a NUMA node.

use core::alloc::Layout;
use core::ptr::NonNull;

pub use kernel::alloc::*;

use crate::bindings;
use crate::error::{code::EINVAL, Result};

/// A NUMA node, or none.
#[derive(Clone, Copy, PartialEq)]
pub struct NumaNode(i32);

impl NumaNode {
    /// Any node.
    pub const NO_NODE: Self = Self(bindings::NUMA_NO_NODE);

    /// Fails unless the kernel can have such a node.
    pub fn new(node: i32) -> Result<Self> {
        let possible = u32::try_from(node).is_ok_and(|node| node < bindings::MAX_NUMNODES);
        possible.then_some(Self(node)).ok_or(EINVAL)
    }
}

/// An allocator that can be told the node.
pub trait Allocator {
    /// Allocates memory that the older crate's boxes and vectors can own.
    fn alloc(layout: Layout, flags: Flags, node: NumaNode) -> Result<NonNull<[u8]>, AllocError>;
}

impl Allocator for allocator::Kmalloc {
    fn alloc(layout: Layout, flags: Flags, node: NumaNode) -> Result<NonNull<[u8]>, AllocError> {
        // `kmalloc` aligns to the largest power of two that divides the size.
        let size = layout.pad_to_align().size();
        if size == 0 {
            return <Self as kernel::alloc::Allocator>::alloc(layout, flags);
        }
        // SAFETY: The node is possible, or none.
        let first = unsafe { bindings::rgni_compat_kmalloc_node(size, flags.bits(), node.0) };
        let first = NonNull::new(first.cast()).ok_or(AllocError)?;
        Ok(NonNull::slice_from_raw_parts(first, size))
    }
}
