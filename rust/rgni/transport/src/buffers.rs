// SPDX-License-Identifier: GPL-2.0

//! Message buffers: pools for sending, and one in the SRQ for every credit given out.
//!
//! A buffer serves one direction all its life, so that it is mapped for DMA once.

use crate::credits::Credits;
use rgni_hal::{BufferOf, Hal, Limits};
use rgni_util::{add, sub, Error, Fault, Platform, Result, Storage};

/// The idle buffers of one size that are kept, so that steady traffic allocates none.
const IDLE_LIMIT: usize = 128;
/// Frames are kept until acknowledged, so a short one gets a short buffer.
const SMALL: usize = 512;
const MEDIUM: usize = 4096;
/// The send buffers of each size at the start, so that sending goes on when allocations fail.
const SEND_RESERVE: [usize; 3] = [16, 0, 12];
/// The small ones that only frames may use whose buffers are soon back.
const URGENT_RESERVE: usize = 4;
/// Buffers posted beyond the credits. A lost QP may sit on one for a while.
const SLACK: u32 = 8;
/// Windows grow only while all of them together are below this.
const GROWTH_LIMIT: u32 = 1024;

/// Idle buffers of one size.
struct BufferPool<P: Platform> {
    size: usize,
    node: Option<u32>,
    idle: P::Vec<P::Buffer>,
}

impl<P: Platform> BufferPool<P> {
    fn new(size: usize, node: Option<u32>, count: usize) -> Result<Self> {
        let idle = Default::default();
        let mut pool = Self { size, node, idle };
        pool.idle.reserve(IDLE_LIMIT)?;
        for _ in 0..count {
            pool.give(P::buffer_on(size, node)?);
        }
        Ok(pool)
    }

    /// A buffer, but none of the last `keep` idle ones.
    fn take(&mut self, keep: usize) -> Result<P::Buffer> {
        if P::fault(Fault::BufferAlloc) {
            return Err(Error::NoMemory);
        }
        match (self.idle.len() > keep).then(|| self.idle.pop()).flatten() {
            Some(buffer) => Ok(buffer),
            None => P::buffer_on(self.size, self.node),
        }
    }

    fn give(&mut self, mut buffer: P::Buffer) {
        P::discard_contents(&mut buffer);
        if self.idle.len() < IDLE_LIMIT {
            // The room was reserved.
            let _ = self.idle.push(buffer);
        }
    }
}

/// The pools for sending, smallest first.
pub(crate) struct SendBuffers<P: Platform>([BufferPool<P>; 3]);

impl<P: Platform> SendBuffers<P> {
    pub(crate) fn new(largest: usize, node: Option<u32>) -> Result<Self> {
        let [small, medium, large] = SEND_RESERVE;
        Ok(Self([
            BufferPool::new(SMALL, node, small)?,
            BufferPool::new(MEDIUM, node, medium)?,
            BufferPool::new(largest, node, large)?,
        ]))
    }

    /// A buffer of at least `len` bytes, or of the largest size, with any contents.
    pub(crate) fn take(&mut self, len: usize) -> Result<P::Buffer> {
        let [small, medium, large] = &mut self.0;
        match len {
            0..=SMALL => small.take(URGENT_RESERVE),
            _ if len <= MEDIUM => medium.take(0).or_else(|_| large.take(0)),
            _ => large.take(0),
        }
    }

    /// A small buffer, even when memory is short. Give it back as soon as it has been sent.
    pub(crate) fn take_urgent(&mut self) -> Result<P::Buffer> {
        let [small, ..] = &mut self.0;
        small.take(0)
    }

    /// Keeps a buffer for reuse. It may have been taken for an earlier device.
    pub(crate) fn give(&mut self, buffer: P::Buffer) {
        let len = buffer.len();
        if let Some(pool) = self.0.iter_mut().find(|pool| pool.size == len) {
            pool.give(buffer);
        }
    }
}

/// A connection's share of the SRQ, or the sum of all.
#[derive(Clone, Copy, Default)]
pub(crate) struct SrqShare {
    /// Buffers that must be posted.
    pub(crate) promised: u32,
    /// Those, and the ones whose messages are in use.
    pub(crate) window: u32,
}

impl SrqShare {
    #[inline]
    pub(crate) fn of(credits: &Credits) -> Self {
        Self {
            promised: credits.promised().into(),
            window: credits.window().into(),
        }
    }
}

/// The buffers of the SRQ.
pub(crate) struct ReceiveBuffers<H: Hal> {
    pool: BufferPool<H::Platform>,
    slack: u32,
    capacity: u32,
    posted: u32,
    shares: SrqShare,
}

impl<H: Hal> ReceiveBuffers<H> {
    pub(crate) fn new(size: usize, limits: &Limits) -> Result<Self> {
        let slack = SLACK.min(limits.receives / 8);
        Ok(Self {
            pool: BufferPool::new(size, limits.node, 0)?,
            slack,
            capacity: sub!(limits.receives, slack),
            posted: 0,
            shares: SrqShare::default(),
        })
    }

    /// The buffers that are set aside for peers.
    pub(crate) fn reserved(&self) -> u32 {
        self.shares.window
    }

    /// Notes that the device gave a posted buffer back.
    pub(crate) fn consumed(&mut self) {
        self.posted = sub!(self.posted, 1);
    }

    /// Posts a used buffer again, unless the queue has enough.
    #[inline(always)]
    pub(crate) fn restock(&mut self, hal: &mut H, mut buffer: BufferOf<H>) {
        H::Platform::discard_contents(&mut buffer);
        if self.posted >= add!(self.shares.promised, self.slack) {
            self.pool.give(buffer);
        } else if hal.post_receive(buffer).is_ok() {
            self.posted = add!(self.posted, 1);
        }
    }

    /// Replaces a connection's share.
    #[inline]
    pub(crate) fn account(&mut self, before: SrqShare, after: SrqShare) {
        let sum = &mut self.shares;
        sum.promised = add!(sub!(sum.promised, before.promised), after.promised);
        sum.window = add!(sub!(sum.window, before.window), after.window);
    }

    /// Whether windows may grow. Half of what the minimum windows leave stays free for new
    /// connections.
    pub(crate) fn may_grow(&self, credits: u16, minimum_windows: u32) -> bool {
        let wanted = add!(self.shares.window, u32::from(credits));
        let room = self.capacity.saturating_sub(minimum_windows) / 2;
        wanted.saturating_sub(minimum_windows) <= room.min(GROWTH_LIMIT)
    }

    /// Whether a buffer is posted for every promise. A repost may have failed.
    pub(crate) fn is_covered(&self) -> bool {
        self.posted >= self.shares.promised
    }

    /// Posts buffers for all promises, and for `extra` that are about to be made.
    pub(crate) fn cover(&mut self, hal: &mut H, extra: u16) -> Result {
        if add!(self.shares.window, u32::from(extra)) > self.capacity {
            return Err(Error::NoResource);
        }
        let needed = add!(self.shares.promised, u32::from(extra));
        while self.posted < add!(needed, self.slack) {
            match (self.pool.take(0)).and_then(|buffer| Ok(hal.post_receive(buffer)?)) {
                Ok(()) => self.posted = add!(self.posted, 1),
                Err(_) if self.posted >= needed => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
