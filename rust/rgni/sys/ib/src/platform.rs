// SPDX-License-Identifier: GPL-2.0

//! The kernel as the host of the engines.

use core::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
};
use kernel::{
    alloc::{flags::__GFP_NOWARN, Flags},
    prelude::*,
};
use rgni_base::Lent;
use rgni_util::{
    Error, Fault, Fragment, Platform, Result, Sample, Slab, Storage, TracePoint, Unaccepted,
};

/// For allocations whose failure the caller handles.
pub(crate) fn quiet() -> Flags {
    GFP_KERNEL | __GFP_NOWARN
}

/// What the module adds to the platform.
pub trait Hooks: 'static {
    /// Travels with a payload, and tells its owner which one it is.
    type Token: Send;

    /// Whether the failure at `point` is to happen now.
    fn fault(point: Fault) -> bool;

    /// See [`Platform::trace`].
    fn trace(_point: TracePoint, _sample: impl FnOnce() -> Sample) {}
}

/// The kernel's [`Platform`].
pub struct Kernel<H: Hooks>(PhantomData<fn() -> H>);

impl<H: Hooks> Platform for Kernel<H> {
    type Vec<T> = Array<T>;
    type Buffer = DmaBuffer;
    type Payload = ClientPayload<H::Token>;

    fn buffer(len: usize) -> Result<DmaBuffer> {
        DmaBuffer::new(len, None)
    }

    fn buffer_on(len: usize, node: Option<u32>) -> Result<DmaBuffer> {
        DmaBuffer::new(len, node)
    }

    fn random() -> u64 {
        rgni_base::random_u64()
    }

    #[inline]
    fn fault(point: Fault) -> bool {
        H::fault(point)
    }

    #[inline]
    fn trace(point: TracePoint, sample: impl FnOnce() -> Sample) {
        H::trace(point, sample);
    }
}

/// The host of this crate's own tables, which need neither tokens nor faults.
pub(crate) enum Plain {}

impl Hooks for Plain {
    type Token = ();

    fn fault(_: Fault) -> bool {
        false
    }
}

pub(crate) type Table<T> = Slab<Kernel<Plain>, T>;

/// A growable array, which falls back to `vmalloc` when it is large.
pub struct Array<T>(KVVec<T>);

impl<T> Default for Array<T> {
    fn default() -> Self {
        Self(KVVec::new())
    }
}

impl<T> Deref for Array<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Array<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Storage<T> for Array<T> {
    fn reserve(&mut self, additional: usize) -> Result {
        let reserved = self.0.reserve(additional, quiet());
        reserved.map_err(|_| Error::NoMemory)
    }

    fn push(&mut self, value: T) -> Result<(), Unaccepted<T>> {
        if let Err(error) = self.reserve(1) {
            return Err(Unaccepted(error, value));
        }
        let pushed = self.0.push_within_capacity(value);
        pushed.map_err(|full| Unaccepted(Error::NoMemory, full.0))
    }

    fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }
}

/// Bytes from `kmalloc`, and so fit for DMA. They stay in place when the value moves.
pub struct DmaBuffer(KVec<u8>);

impl DmaBuffer {
    pub(crate) fn new(len: usize, node: Option<u32>) -> Result<Self> {
        let bytes = rgni_base::numa::zeroed(len, node);
        bytes.map(Self).map_err(|_| Error::NoMemory)
    }

    /// The start, without borrowing bytes that a device may be writing.
    pub(crate) fn as_raw(&self) -> *mut u8 {
        self.0.as_ptr().cast_mut()
    }

    /// The length, likewise.
    pub(crate) fn size(&self) -> usize {
        self.0.len()
    }
}

impl Deref for DmaBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for DmaBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// A client's pages, and its name for them.
pub struct ClientPayload<T>(pub Lent<T>);

impl<T> rgni_util::Payload for ClientPayload<T> {
    fn size(&self) -> u32 {
        self.0.pages().len()
    }

    fn fragments(&self, offset: u32) -> impl Iterator<Item = Fragment> {
        self.0.pages().pieces(offset).map(|piece| Fragment {
            len: piece.len,
            starts_page: piece.starts_page(),
            ends_page: piece.ends_page(),
        })
    }

    fn cpu_accessible(&self) -> bool {
        !self.0.pages().is_device_memory()
    }

    fn read(&self, offset: u32, to: &mut [u8]) -> Result {
        let copied = self.0.pages().read(offset, to);
        copied.map_err(|_| Error::InvalidArgument)
    }
}
