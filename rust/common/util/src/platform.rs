// SPDX-License-Identifier: GPL-2.0

//! What an engine needs from its host.

use crate::{Fault, Result, Storage};
use core::ops::DerefMut;

/// The host of an engine.
pub trait Platform: Sized + 'static {
    /// A growable array.
    type Vec<T>: Storage<T>;
    /// Memory for short messages. A device can reach it, and it outlives any device.
    type Buffer: DerefMut<Target = [u8]>;
    /// The caller's pages.
    type Payload: Payload;

    /// Allocates `len` initialised bytes.
    fn buffer(len: usize) -> Result<Self::Buffer>;

    /// Likewise, on this NUMA node if there is memory.
    fn buffer_on(len: usize, _node: Option<u32>) -> Result<Self::Buffer> {
        Self::buffer(len)
    }

    /// Ends the DMA mapping that a back end has left on a buffer, which would hold its device.
    fn unmap(_buffer: &mut Self::Buffer) {}

    /// Hears that nobody needs the contents of a buffer any more.
    fn discard_contents(_buffer: &mut Self::Buffer) {}

    /// 64 bits that no peer can predict. The simulator's follow from its seed.
    fn random() -> u64;

    /// Random bits that are never zero, which the wire uses for "none".
    fn nonce() -> u64 {
        Self::random().max(1)
    }

    /// Whether the failure at `point` is to happen now.
    fn fault(point: Fault) -> bool;

    /// Lets a tracer see how a session stands. `sample` runs only if one is looking.
    fn trace(_point: TracePoint, _sample: impl FnOnce() -> Sample) {}
}

/// A moment in the life of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TracePoint {
    /// It has had its turn to send.
    Turn,
    /// It has a new connection, on which it sends its unfinished work again.
    Resumed,
}

/// How a session stands.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Our address.
    pub local: u32,
    /// The peer's.
    pub peer: u32,
    /// Credits that we can spend.
    pub credits: u32,
    /// Receive buffers set aside for the peer.
    pub window: u32,
    /// Messages that have not left.
    pub queued: u32,
    /// Frames kept for repeating.
    pub frames: u32,
    /// Bulk transfers in progress.
    pub transfers: u32,
}

/// A piece of a payload that lies within one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    /// Its size, never zero.
    pub len: u32,
    /// It begins at the start of its page.
    pub starts_page: bool,
    /// It reaches the end of its page.
    pub ends_page: bool,
}

/// Bytes in the caller's pages. Whoever owns the value may use the pages.
pub trait Payload {
    /// The number of bytes.
    fn size(&self) -> u32;

    /// The fragments that hold the bytes from `offset` to the end.
    fn fragments(&self, offset: u32) -> impl Iterator<Item = Fragment>;

    /// Whether the CPU may touch the bytes. It may not touch a GPU's memory.
    fn cpu_accessible(&self) -> bool;

    /// Copies the bytes at `offset` to `to`, filling it.
    fn read(&self, offset: u32, to: &mut [u8]) -> Result;
}
