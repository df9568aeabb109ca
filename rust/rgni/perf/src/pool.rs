// SPDX-License-Identifier: GPL-2.0

//! Buffers that are watched for stray and late writes.
//!
//! An idle buffer holds only guard bytes. A late write therefore shows when it is next taken, and
//! a late read shows at the peer.

use kernel::prelude::*;
use rgni_client::Buffer;
use rgni_util::must;

use crate::faults::{Violation, Violations};
use crate::layout::Layout;
use crate::pattern::{is_guard, Pattern, GUARD};

/// The guard bytes on each side that are checked after every message. An audit checks them all.
const MARGIN: usize = 128;

/// Every buffer that is passed to a pool must have been taken from it.
pub(crate) struct Pool<T> {
    layout: Layout,
    depth: usize,
    allocated: usize,
    /// Oldest first.
    idle: KVec<Buffer<T>>,
    /// Those of failed transfers, oldest first. They are the likeliest victims, so they rest.
    resting: KVec<Buffer<T>>,
}

impl<T: Default> Pool<T> {
    /// The most buffers for `depth` messages at a time: those in use, those that rest, and as
    /// many again since a target's completions may trail the initiator's.
    fn limit(depth: usize) -> usize {
        depth.saturating_mul(3).saturating_add(1)
    }

    /// The most bytes that such a pool can take up.
    pub(crate) fn footprint(layout: &Layout, depth: usize) -> usize {
        layout.footprint().saturating_mul(Self::limit(depth))
    }

    pub(crate) fn new(layout: Layout, depth: usize) -> Result<Self> {
        Ok(Self {
            layout,
            depth,
            allocated: 0,
            idle: KVec::with_capacity(Self::limit(depth), GFP_KERNEL)?,
            resting: KVec::with_capacity(depth, GFP_KERNEL)?,
        })
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    fn grow(&mut self) -> Result {
        if self.allocated == Self::limit(self.depth) {
            return Err(ENOMEM);
        }
        self.idle
            .push(self.layout.allocate(T::default())?, GFP_KERNEL)?;
        self.allocated += 1;
        Ok(())
    }

    /// Allocates ahead what a run without failures needs.
    pub(crate) fn prime(&mut self) -> Result {
        (0..=self.depth).try_for_each(|_| self.grow())
    }

    /// A buffer whose payload is `content`, or else guard bytes.
    pub(crate) fn take(
        &mut self,
        content: Option<Pattern>,
        faults: &mut Violations,
    ) -> Result<Buffer<T>> {
        // With a spare, a buffer stays idle for at least one whole message.
        if self.idle.len() < 2 && self.grow().is_err() && self.idle.is_empty() {
            return Err(ENOMEM);
        }
        let mut buffer = self.idle.remove(0)?;
        faults.expect(
            payload_is_idle(&self.layout, buffer.bytes()),
            Violation::Late,
        );
        if let Some(mut content) = content {
            for piece in self.layout.pieces() {
                content.fill(&mut buffer.bytes()[piece]);
            }
        }
        Ok(buffer)
    }

    /// Whether the payload is `content`.
    pub(crate) fn holds(&self, buffer: &mut Buffer<T>, mut content: Pattern) -> bool {
        let bytes = buffer.bytes();
        self.layout
            .pieces()
            .all(|piece| content.matches(&bytes[piece]))
    }

    pub(crate) fn give_back(
        &mut self,
        mut buffer: Buffer<T>,
        failed: bool,
        faults: &mut Violations,
    ) {
        let bytes = buffer.bytes();
        faults.expect(guards_hold(&self.layout, bytes, MARGIN), Violation::Guard);
        for piece in self.layout.pieces() {
            bytes[piece].fill(GUARD);
        }
        // Neither push can fail: `idle` has room for all, and `resting` has just been given some.
        if !failed {
            let _ = must!(self.idle.push_within_capacity(buffer));
            return;
        }
        if self.resting.len() == self.depth {
            if let Ok(oldest) = self.resting.remove(0) {
                let _ = must!(self.idle.push_within_capacity(oldest));
            }
        }
        let _ = must!(self.resting.push_within_capacity(buffer));
    }

    /// Checks every byte of the buffers that are not in use.
    pub(crate) fn audit(&mut self, faults: &mut Violations) {
        for buffer in [&mut self.idle, &mut self.resting].into_iter().flatten() {
            let bytes = buffer.bytes();
            faults.expect(payload_is_idle(&self.layout, bytes), Violation::Late);
            faults.expect(
                guards_hold(&self.layout, bytes, usize::MAX),
                Violation::Guard,
            );
            rgni_base::thread::relax();
        }
    }
}

/// Also mends the damage, so that it counts once.
fn was_guard(bytes: &mut [u8]) -> bool {
    let intact = is_guard(bytes);
    if !intact {
        bytes.fill(GUARD);
    }
    intact
}

fn payload_is_idle(layout: &Layout, bytes: &mut [u8]) -> bool {
    let mut intact = true;
    for piece in layout.pieces() {
        intact &= was_guard(&mut bytes[piece]);
    }
    intact
}

/// Checks the gaps, and `margin` bytes on each side of the payload.
fn guards_hold(layout: &Layout, bytes: &mut [u8], margin: usize) -> bool {
    let mut intact = true;
    let mut end = None;
    for piece in layout.pieces() {
        let start = end.unwrap_or(piece.start.saturating_sub(margin));
        intact &= was_guard(&mut bytes[start..piece.start]);
        end = Some(piece.end);
    }
    let after = &mut bytes[end.unwrap_or(0)..];
    let len = margin.min(after.len());
    intact & was_guard(&mut after[..len])
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_perf_pool)]
mod tests {
    use super::*;

    fn pool() -> Result<Pool<()>> {
        let page = kernel::page::PAGE_SIZE as u64;
        let layout = Layout::new(2 * page + 808, page + 904, true);
        Pool::new(layout.ok_or(EINVAL)?, 2)
    }

    /// The faults found at once and in the end, if the byte that `pick` names changes in use.
    fn scribble(pick: fn(&Layout) -> Option<usize>) -> Result<(Violations, Violations)> {
        let (mut pool, mut faults) = (pool()?, Violations::default());
        let mut buffer = pool.take(Some(Pattern::new(1, 2)), &mut faults)?;
        buffer.bytes()[pick(pool.layout()).ok_or(EINVAL)?] ^= 1;
        pool.give_back(buffer, false, &mut faults);
        let at_once = faults;
        pool.audit(&mut faults);
        Ok((at_once, faults))
    }

    #[test]
    fn honest_use_is_clean() -> Result {
        let (mut pool, mut faults) = (pool()?, Violations::default());
        for number in 0..20 {
            let content = Pattern::new(1, number);
            let mut buffer = pool.take(Some(content), &mut faults)?;
            assert!(pool.holds(&mut buffer, content));
            pool.give_back(buffer, number % 2 == 0, &mut faults);
        }
        pool.audit(&mut faults);
        assert!(faults == Violations::default());
        Ok(())
    }

    #[test]
    fn a_wrong_or_missing_payload_shows() -> Result {
        let (mut pool, mut faults) = (pool()?, Violations::default());
        let content = Pattern::new(1, 2);
        let mut empty = pool.take(None, &mut faults)?;
        assert!(!pool.holds(&mut empty, content));
        let mut spoilt = pool.take(Some(content), &mut faults)?;
        spoilt.bytes()[pool.layout().pieces().last().ok_or(EINVAL)?.end - 1] ^= 1;
        assert!(!pool.holds(&mut spoilt, content));
        Ok(())
    }

    #[test]
    fn a_write_beside_the_payload_shows() -> Result {
        let guard = Violations::one(Violation::Guard);
        assert!(scribble(|layout| Some(layout.pieces().next()?.start - 1))? == (guard, guard));
        assert!(scribble(|layout| Some(layout.pieces().nth(2)?.end))? == (guard, guard));
        assert!(scribble(|layout| Some(layout.pieces().last()?.end))? == (guard, guard));
        assert!(scribble(|_| Some(0))?.1 == guard);
        assert!(scribble(|layout| Some(layout.footprint() - 1))?.1 == guard);
        Ok(())
    }

    #[test]
    fn a_late_write_shows_on_reuse() -> Result {
        let (mut pool, mut faults) = (pool()?, Violations::default());
        pool.prime()?;
        let inside = pool.layout().pieces().next().ok_or(EINVAL)?.start;
        pool.idle[0].bytes()[inside] ^= 1;
        pool.take(None, &mut faults)?;
        assert!(faults == Violations::one(Violation::Late));
        Ok(())
    }

    #[test]
    fn a_late_write_after_a_failure_shows() -> Result {
        let (mut pool, mut faults) = (pool()?, Violations::default());
        let buffer = pool.take(None, &mut faults)?;
        pool.give_back(buffer, true, &mut faults);
        let inside = pool.layout().pieces().last().ok_or(EINVAL)?.start;
        pool.resting[0].bytes()[inside] ^= 1;
        pool.audit(&mut faults);
        assert!(faults == Violations::one(Violation::Late));
        Ok(())
    }
}
