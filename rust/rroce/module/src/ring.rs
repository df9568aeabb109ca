// SPDX-License-Identifier: GPL-2.0

//! The queues that are shared with a process, in rxe's layout.

use core::mem::swap;

use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Relaxed, Release};
use kernel::sync::Arc;
use rgni_base::lock::IrqLock;
use rgni_provider::SharedMemory;
use rgni_roce::abi;
use rgni_util::{add, must};

use crate::account::{Account, MmapEntry};
use crate::check::require;
use crate::limits::LIMITS;

const SLOT_SHIFT: usize = 0;
const MASK: usize = 4;
const PRODUCED: usize = 128;
const CONSUMED: usize = 256;
const SLOTS: usize = 384;

/// Room for the longest receive request, and for a completion.
const LONGEST_MOVED: usize = abi::RECEIVE_HEADER + LIMITS.max_sge as usize * abi::SGE;

/// The most items that a resize copies while interrupts are off.
const STEP: u32 = 64;

/// What a ring for at least `depth` items holds. One slot stays unused, to tell full from empty.
pub(crate) fn capacity_for(depth: u32) -> Result<u32> {
    let slots = depth
        .max(1)
        .checked_add(1)
        .and_then(u32::checked_next_power_of_two);
    Ok(slots.ok_or(EINVAL)?.wrapping_sub(1))
}

/// A queue with one producer and one consumer. The callers on each side exclude each other.
///
/// A process can write all of the memory, so only the other side's index is read from there.
pub(crate) struct Ring {
    memory: Arc<SharedMemory>,

    item: usize,
    shift: u32,
    mask: u32,
    produced: Atomic<u32>,
    consumed: Atomic<u32>,
}

impl Ring {
    /// For at least `depth` items of that size.
    pub(crate) fn new(depth: u32, item: usize) -> Result<Self> {
        Self::build(depth, item, |size| {
            Ok(Arc::new(SharedMemory::new(size)?, GFP_KERNEL)?)
        })
    }

    /// One that a process pays for, and may map for as long as the entry lasts.
    pub(crate) fn mappable(
        depth: u32,
        item: usize,
        account: &Arc<Account>,
    ) -> Result<(Self, MmapEntry)> {
        let mut mmap_entry = None;
        let ring = Self::build(depth, item, |size| {
            Ok(mmap_entry
                .insert(MmapEntry::new(account, size)?)
                .memory
                .clone())
        })?;
        Ok((ring, must!(mmap_entry).ok_or(EINVAL)?))
    }

    fn build(
        depth: u32,
        item: usize,
        allocate: impl FnOnce(usize) -> Result<Arc<SharedMemory>>,
    ) -> Result<Self> {
        let mask = capacity_for(depth)?;
        let slot = item.checked_next_power_of_two().ok_or(EINVAL)?;
        let size = slot
            .checked_mul(add!(mask as usize, 1))
            .and_then(|size| size.checked_add(SLOTS));
        let (memory, shift) = (allocate(size.ok_or(EINVAL)?)?, slot.trailing_zeros());
        memory.word::<SLOT_SHIFT>().store(shift, Relaxed);
        memory.word::<MASK>().store(mask, Relaxed);
        Ok(Self {
            memory,
            item,
            shift,
            mask,
            produced: Atomic::new(0),
            consumed: Atomic::new(0),
        })
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.mask
    }

    fn slot(&self, index: u32) -> usize {
        add!(SLOTS, ((index & self.mask) as usize) << self.shift)
    }

    /// The number of items, as the producer sees it.
    pub(crate) fn unconsumed(&self) -> u32 {
        self.produced
            .load(Relaxed)
            .wrapping_sub(self.memory.word::<CONSUMED>().load(Acquire))
            & self.mask
    }

    /// The number of items, as the consumer sees it.
    pub(crate) fn waiting(&self) -> u32 {
        self.memory
            .word::<PRODUCED>()
            .load(Acquire)
            .wrapping_sub(self.consumed.load(Relaxed))
            & self.mask
    }

    pub(crate) fn push(&self, item: &[u8]) -> Result {
        require(self.unconsumed() < self.mask, ENOMEM)?;
        let index = self.produced.load(Relaxed);
        must!(require(item.len() <= self.item, EINVAL))?;
        must!(self.memory.write(self.slot(index), item)).ok_or(EINVAL)?;
        let next = index.wrapping_add(1) & self.mask;
        self.produced.store(next, Relaxed);
        self.memory.word::<PRODUCED>().store(next, Release);
        Ok(())
    }

    /// Copies the item that has `ahead` others before it, if there is one.
    pub(crate) fn peek(&self, ahead: u32, to: &mut [u8]) -> bool {
        let index = self.consumed.load(Relaxed).wrapping_add(ahead);
        ahead < self.waiting() && must!(self.memory.read(self.slot(index), to)).is_some()
    }

    pub(crate) fn consume(&self, items: u32) {
        let next = self.consumed.load(Relaxed).wrapping_add(items) & self.mask;
        self.consumed.store(next, Relaxed);
        self.memory.word::<CONSUMED>().store(next, Release);
    }

    #[cfg(rgni_kunit)]
    fn pop(&self, to: &mut [u8]) -> bool {
        let found = self.peek(0, to);
        if found {
            self.consume(1);
        }
        found
    }

    pub(crate) fn clear(&self) {
        self.consume(self.waiting());
    }

    /// Puts it in the place of the ring that `find` gives under `lock`, with that ring's items. The
    /// lock is released after every few items. The process's own side must be at rest throughout.
    pub(crate) fn replace<S: Unpin>(
        mut self,
        mut mmap_entry: Option<MmapEntry>,
        lock: &IrqLock<S>,
        find: impl Fn(&mut S) -> Option<(&mut Self, &mut Option<MmapEntry>)>,
    ) -> Result {
        // Whichever ring is left over is freed after the lock.
        let mut first = None;
        let mut step = |state: &mut S| -> Result<bool> {
            let (old, old_entry) = find(state).ok_or(EINVAL)?;
            let done = old.copy_some(&self, &mut first, STEP)?;
            if done {
                swap(old, &mut self);
                swap(old_entry, &mut mmap_entry);
            }
            Ok(done)
        };
        while !lock.with(&mut step)? {}
        Ok(())
    }

    /// Copies more items to a new ring, in order, and returns whether that can now take over.
    /// `first` is `None` at the first step.
    fn copy_some(&self, new: &Self, first: &mut Option<u32>, most: u32) -> Result<bool> {
        let consumed = self.memory.word::<CONSUMED>().load(Acquire);
        let first = *first.get_or_insert(consumed);
        let since_first = |index: u32| index.wrapping_sub(first) & self.mask;
        let count = since_first(self.memory.word::<PRODUCED>().load(Acquire));
        require(count <= new.capacity(), EINVAL)?;
        let copied = new.produced.load(Relaxed);
        let end = count.min(add!(copied, most));
        let mut scratch = [0; LONGEST_MOVED];
        let item = must!(scratch.get_mut(..self.item)).ok_or(EINVAL)?;
        (copied..end).try_for_each(|ahead| {
            must!(self.memory.read(self.slot(first.wrapping_add(ahead)), item)).ok_or(EINVAL)?;
            new.push(item)
        })?;
        if end == count {
            new.consume(since_first(consumed));
        }
        Ok(end == count)
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_ring)]
mod tests {
    use super::*;
    use rgni_util::Random;

    #[test]
    fn it_keeps_order_and_capacity_across_the_wrap_and_a_resize() -> Result {
        let (ring, mut item) = (Ring::new(3, 1)?, [0]);
        for round in 0..5 {
            (0..3).try_for_each(|step| ring.push(&[round + step]))?;
            assert!(ring.push(&[0]) == Err(ENOMEM));
            assert!(ring.copy_some(&Ring::new(1, 1)?, &mut None, STEP).is_err());
            let larger = Ring::new(4, 1)?;
            assert!(ring.copy_some(&larger, &mut None, STEP)?);
            for queue in [&ring, &larger] {
                assert!((0..3).all(|step| queue.pop(&mut item) && item == [round + step]));
                assert!(!queue.pop(&mut item));
            }
        }
        Ok(())
    }

    #[test]
    fn a_resize_in_steps_follows_what_comes_and_goes_between_them() -> Result {
        let (ring, new) = (Ring::new(7, 1)?, Ring::new(7, 1)?);
        let (mut first, mut item) = (None, [0]);
        // So that the items lie across the wrap.
        (0..6).try_for_each(|_| ring.push(&[0xff]))?;
        ring.clear();
        (0..4).try_for_each(|value| ring.push(&[value]))?;

        assert!(!ring.copy_some(&new, &mut first, 2)? && new.waiting() == 2);
        ring.consume(3);
        ring.push(&[4])?;
        assert!(!ring.copy_some(&new, &mut first, 2)?);
        assert!(ring.copy_some(&new, &mut first, 2)?);
        assert!((3..5).all(|value| new.pop(&mut item) && item == [value]));
        assert!(!new.pop(&mut item));
        Ok(())
    }

    #[test]
    fn a_scribbled_header_moves_nothing_out_of_the_ring() -> Result {
        let ring = Ring::new(3, 1)?;
        ring.memory.write(0, &[0xfe; SLOTS]).ok_or(EINVAL)?;
        assert!(ring.waiting() == 2 && ring.unconsumed() == 2);
        ring.push(&[7])?;
        let mut item = [0];
        assert!(ring.pop(&mut item) && item == [7]);
        Ok(())
    }

    #[test]
    fn fuzzed_indices_keep_every_access_in_the_ring_and_every_resize_short() -> Result {
        let (mut random, mut ring) = (Random::new(1), Ring::new(7, 8)?);
        let (mut item, mut resizes) = ([0; 8], [0; 2]);
        let scribble = |ring: &Ring, random: &mut Random| {
            let word = [SLOT_SHIFT, MASK, PRODUCED, CONSUMED][random.below(4) as usize];
            let value = random.bits() as u32;
            ring.memory.write(word, &value.to_ne_bytes()).ok_or(EINVAL)
        };
        for _ in 0..5000 {
            scribble(&ring, &mut random)?;
            let (room, waiting) = (ring.unconsumed() < ring.capacity(), ring.waiting());
            assert!(waiting <= ring.capacity());
            match random.below(16) {
                0 => {
                    let new = Ring::new(random.below(40) as u32, 8)?;
                    let (mut first, mut steps) = (None, 0);
                    let mut done = Ok(false);
                    while done == Ok(false) {
                        assert!(steps <= new.capacity());
                        scribble(&ring, &mut random)?;
                        scribble(&new, &mut random)?;
                        (done, steps) = (ring.copy_some(&new, &mut first, 2), steps + 1);
                    }
                    resizes[usize::from(done.is_ok())] += 1;
                    if done.is_ok() {
                        ring = new;
                    }
                }
                1 => ring.clear(),
                2..8 => assert!(ring.pop(&mut item) == (waiting > 0)),
                _ => assert!(ring.push(&item).is_ok() == room),
            }
        }
        assert!(!resizes.contains(&0));
        Ok(())
    }
}
