// SPDX-License-Identifier: GPL-2.0

//! The kernel as the host of the engines.

use core::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
};
use kernel::{
    prelude::*,
    time::{delay::fsleep, Delta},
};
use rgni_base::Lent;
use rgni_ib::{quiet, DmaBuffer};
use rgni_util::{
    Error, Fault, Fragment, Platform, Result, Sample, Slab, Storage, TracePoint, Unaccepted,
};

/// What the module adds to the platform.
pub trait Hooks: 'static {
    /// Travels with a payload, and tells its owner which one it is.
    type Token: Send + 'static;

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
        Self::buffer_on(len, None)
    }

    fn buffer_on(len: usize, node: Option<u32>) -> Result<DmaBuffer> {
        let len = len.try_into().map_err(|_| Error::InvalidArgument)?;
        DmaBuffer::new(len, node).map_err(|_| Error::NoMemory)
    }

    fn unmap(buffer: &mut DmaBuffer) {
        buffer.unmap();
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

/// Is called before so many verbs that create, change or destroy a QP, an MR or an AH.
pub(crate) type SlowVerbs = fn(u32);

/// The [`SlowVerbs`] that follow [`Fault::SlowVerbs`].
pub(crate) fn slow_verbs<H: Hooks>(verbs: u32) {
    for _ in (0..verbs).filter(|_| H::fault(Fault::SlowVerbs)) {
        fsleep(Delta::from_millis(10));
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

    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Array<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Storage<T> for Array<T> {
    fn reserve(&mut self, additional: usize) -> Result {
        let reserved = self.0.reserve(additional, quiet());
        reserved.map_err(|_| Error::NoMemory)
    }

    #[inline]
    fn push(&mut self, value: T) -> Result<(), Unaccepted<T>> {
        if self.0.len() == self.0.capacity() {
            if let Err(error) = self.reserve(1) {
                return Err(Unaccepted(error, value));
            }
        }
        let pushed = self.0.push_within_capacity(value);
        pushed.map_err(|full| Unaccepted(Error::NoMemory, full.0))
    }

    #[inline]
    fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }
}

/// A client's pages, and its name for them.
pub struct ClientPayload<T>(pub Lent<T>);

impl<T> rgni_util::Payload for ClientPayload<T> {
    #[inline]
    fn size(&self) -> u32 {
        self.0.pages().len()
    }

    #[inline]
    fn fragments(&self, offset: u32) -> impl Iterator<Item = Fragment> {
        self.0.pages().pieces(offset).map(|piece| Fragment {
            len: piece.len,
            starts_page: piece.starts_page(),
            ends_page: piece.ends_page(),
        })
    }

    #[inline]
    fn cpu_accessible(&self) -> bool {
        !self.0.pages().is_device_memory()
    }

    #[inline]
    fn read(&self, offset: u32, to: &mut [u8]) -> Result {
        let copied = self.0.pages().read(offset, to);
        copied.map_err(|_| Error::InvalidArgument)
    }
}
