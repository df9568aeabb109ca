// SPDX-License-Identifier: GPL-2.0

//! Keeps a buffer in the SRQ for every credit given out.

use crate::credits::Credits;
use rgni_hal::{BufferOf, Hal, Limits};
use rgni_util::{add, sub, Error, Fault, Platform, Result, Storage};

/// Idle buffers that are kept, so that steady traffic allocates none.
const SPARE_LIMIT: usize = 128;
/// Idle buffers that only sending may use, so that it goes on when allocations fail.
const SPARE_RESERVE: usize = 16;
/// Those of them that only messages may use whose buffers are soon back.
pub(crate) const LAST_RESERVE: usize = 4;
/// Buffers posted beyond the credits. A lost QP may sit on one for a while.
const SLACK: u32 = 8;
/// Windows grow only while all of them together are below this.
const GROWTH_LIMIT: u32 = 1024;

/// The message buffers of a domain, for both directions.
pub(crate) struct Receives<H: Hal> {
    size: usize,
    node: Option<u32>,
    spare: <H::Platform as Platform>::Vec<BufferOf<H>>,
    slack: u32,
    capacity: u32,
    posted: u32,
    /// The sum of all endpoints' promises.
    promised: u32,
    /// The sum of all endpoints' windows.
    reserved: u32,
}

impl<H: Hal> Receives<H> {
    pub(crate) fn new(size: usize, limits: &Limits) -> Result<Self> {
        let (queue_size, node) = (limits.receives, limits.node);
        let slack = SLACK.min(queue_size / 8);
        let mut this = Self {
            size,
            node,
            spare: Default::default(),
            slack,
            capacity: sub!(queue_size, slack),
            posted: 0,
            promised: 0,
            reserved: 0,
        };
        this.spare.reserve(SPARE_LIMIT)?;
        for _ in 0..SPARE_RESERVE {
            this.give(H::Platform::buffer_on(size, node)?);
        }
        Ok(this)
    }

    pub(crate) fn reserved(&self) -> u32 {
        self.reserved
    }

    /// A buffer, but none of the last `keep` idle ones.
    pub(crate) fn take(&mut self, keep: usize) -> Result<BufferOf<H>> {
        if H::Platform::fault(Fault::BufferAlloc) {
            return Err(Error::NoMemory);
        }
        match (self.spare.len() > keep)
            .then(|| self.spare.pop())
            .flatten()
        {
            Some(buffer) => Ok(buffer),
            None => H::Platform::buffer_on(self.size, self.node),
        }
    }

    pub(crate) fn give(&mut self, mut buffer: BufferOf<H>) {
        H::Platform::discard_contents(&mut buffer);
        if self.spare.len() < SPARE_LIMIT && buffer.len() == self.size {
            // A buffer that finds no room is freed.
            let _ = self.spare.push(buffer);
        }
    }

    /// Notes that the device gave a posted buffer back.
    pub(crate) fn consumed(&mut self) {
        self.posted = sub!(self.posted, 1);
    }

    /// Posts a used buffer again, unless the queue has enough.
    pub(crate) fn restock(&mut self, hal: &mut H, mut buffer: BufferOf<H>) {
        H::Platform::discard_contents(&mut buffer);
        if self.posted >= add!(self.promised, self.slack) {
            self.give(buffer);
        } else if hal.post_receive(buffer).is_ok() {
            self.posted = add!(self.posted, 1);
        }
    }

    /// Replaces an endpoint's share of the sums.
    pub(crate) fn account(&mut self, before: Option<&Credits>, after: Option<&Credits>) {
        let replace = |sum: u32, share: fn(&Credits) -> u16| {
            let share = |credits: Option<&Credits>| u32::from(credits.map_or(0, share));
            add!(sub!(sum, share(before)), share(after))
        };
        self.promised = replace(self.promised, Credits::promised);
        self.reserved = replace(self.reserved, Credits::window);
    }

    /// Whether windows may grow. Half of what the minimum windows leave stays free for new
    /// endpoints.
    pub(crate) fn may_grow(&self, credits: u16, minimum_windows: u32) -> bool {
        let wanted = add!(self.reserved, u32::from(credits));
        let room = self.capacity.saturating_sub(minimum_windows) / 2;
        wanted.saturating_sub(minimum_windows) <= room.min(GROWTH_LIMIT)
    }

    /// Posts buffers for all promises, and for `extra` that are about to be made.
    pub(crate) fn cover(&mut self, hal: &mut H, extra: u16) -> Result {
        if add!(self.reserved, u32::from(extra)) > self.capacity {
            return Err(Error::NoResource);
        }
        let needed = add!(self.promised, u32::from(extra));
        while self.posted < add!(needed, self.slack) {
            match self
                .take(SPARE_RESERVE)
                .and_then(|buffer| Ok(hal.post_receive(buffer)?))
            {
                Ok(()) => self.posted = add!(self.posted, 1),
                Err(_) if self.posted >= needed => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
