// SPDX-License-Identifier: GPL-2.0

//! The record of a kernel client's work requests, whose buffers the device may use.

use kernel::alloc::flags::{GFP_KERNEL_ACCOUNT, __GFP_NOWARN};
use kernel::prelude::*;

use crate::invariant::must;
use crate::{bindings, QueueCap};

/// The lkey that makes an SGE's address a kernel address. No MR has its index.
pub const DMA_LKEY: u32 = 0xffff_ff00;

/// A piece of local memory, laid out as an `ib_sge`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct IbSge {
    /// Its start.
    pub addr: u64,
    /// Its size.
    pub length: u32,
    /// The key that opens it.
    pub lkey: u32,
}

kernel::static_assert!(size_of::<IbSge>() == size_of::<bindings::ib_sge>());

/// The bits of a request's serial number that an alias has room for.
const SERIAL_MASK: u32 = 0xff_ffff;

/// What a request does to a fast-registration MR.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Effect {
    #[default]
    None,
    Register(u32),
    Invalidate(u32),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Wqe {
    pub(crate) id: u64,
    pub(crate) effect: Effect,
    /// The device may write its SGEs.
    pub(crate) writable: bool,
}

/// Requests, first in and first out.
///
/// # Invariants
///
/// Of each request in it, the SGEs with [`DMA_LKEY`] are readable, and writable if it says so.
#[derive(Default)]
pub(crate) struct WqeList {
    /// A power of two of them, each with its number of SGEs.
    wqes: KVVec<(Wqe, u8)>,
    sges: KVVec<IbSge>,
    capacity: QueueCap,
    /// The serial number of the oldest.
    oldest: u32,
    len: u32,
}

/// An address that stands for an SGE of a send request, so that finding it takes no search.
pub(crate) fn alias(serial: u32, sge: u8) -> u64 {
    (u64::from(serial & SERIAL_MASK) << 40) | (u64::from(sge) << 32)
}

/// The address of `length` bytes at `offset` in an SGE, if they are kernel memory.
#[inline]
fn within(sge: &IbSge, offset: u64, length: usize) -> Option<*mut c_void> {
    let room = u64::from(sge.length).checked_sub(offset)?;
    (sge.lkey == DMA_LKEY && length as u64 <= room)
        .then_some(sge.addr.wrapping_add(offset) as *mut c_void)
}

impl WqeList {
    pub(crate) fn new(capacity: QueueCap) -> Result<Self> {
        if capacity.depth > SERIAL_MASK / 2 || capacity.sges > u8::MAX.into() {
            return Err(EINVAL);
        }
        let slots = capacity.depth.next_power_of_two() as usize;
        let sges = slots.checked_mul(capacity.sges as usize).ok_or(EINVAL)?;
        let flags = GFP_KERNEL_ACCOUNT | __GFP_NOWARN;
        Ok(Self {
            wqes: KVVec::from_elem(Default::default(), slots, flags)?,
            sges: KVVec::from_elem(IbSge::default(), sges, flags)?,
            capacity,
            oldest: 0,
            len: 0,
        })
    }

    pub(crate) fn capacity(&self) -> QueueCap {
        self.capacity
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    /// The serial number of the request that has `ahead` others before it.
    #[inline]
    pub(crate) fn serial(&self, ahead: u32) -> u32 {
        self.oldest.wrapping_add(ahead)
    }

    /// Where a request lies, and where its SGEs start.
    #[inline]
    fn place(&self, ahead: u32) -> (usize, usize) {
        let slot = self.serial(ahead) as usize & self.wqes.len().wrapping_sub(1);
        (slot, slot.wrapping_mul(self.capacity.sges as usize))
    }

    #[inline]
    pub(crate) fn get(&self, ahead: u32) -> Option<(&Wqe, &[IbSge])> {
        (ahead < self.len).then_some(())?;
        let (slot, start) = self.place(ahead);
        let (wqe, count) = must!(self.wqes.get(slot))?;
        let sges = self
            .sges
            .get(start..start.wrapping_add(usize::from(*count)));
        Some((wqe, must!(sges)?))
    }

    pub(crate) fn set_effect(&mut self, ahead: u32, effect: Effect) {
        let (slot, _) = self.place(ahead);
        if let Some((wqe, _)) = must!(self.wqes.get_mut(slot).filter(|_| ahead < self.len)) {
            wqe.effect = effect;
        }
    }

    /// Fails as a post does, unless a request with so many SGEs fits.
    #[inline]
    pub(crate) fn check_room(&self, sges: usize) -> Result {
        if sges > self.capacity.sges as usize {
            return Err(EINVAL);
        }
        (self.len < self.capacity.depth).then_some(()).ok_or(ENOMEM)
    }

    /// # Safety
    ///
    /// The request fulfils the invariants for as long as it is in the list.
    #[inline]
    pub(crate) unsafe fn push(&mut self, wqe: Wqe, sges: &[IbSge]) -> Result {
        self.check_room(sges.len())?;
        let (slot, start) = self.place(self.len);
        let room = self.sges.get_mut(start..start.wrapping_add(sges.len()));
        must!(room).ok_or(EINVAL)?.copy_from_slice(sges);
        // CAST: `new` has limited the number of SGEs.
        *must!(self.wqes.get_mut(slot)).ok_or(EINVAL)? = (wqe, sges.len() as u8);
        // OVERFLOW: It had room.
        self.len += 1;
        Ok(())
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Wqe> {
        let wqe = *self.get(0)?.0;
        // OVERFLOW: It was not empty.
        (self.oldest, self.len) = (self.serial(1), self.len - 1);
        Some(wqe)
    }

    pub(crate) fn clear(&mut self) {
        (self.oldest, self.len) = (self.serial(self.len), 0);
    }

    /// Moves the oldest request to another list, if that has room.
    ///
    /// # Safety
    ///
    /// It may stay in `to` for as long as it could have stayed here.
    #[inline]
    pub(crate) unsafe fn move_to(&mut self, to: &mut Self) -> Option<()> {
        let (wqe, sges) = self.get(0)?;
        // SAFETY: By the requirements.
        unsafe { to.push(*wqe, sges) }.ok()?;
        self.pop().map(drop)
    }

    /// Where the `length` bytes are that lie at an [`alias`] or behind it, and whether they may be
    /// written. The address is valid while the list is borrowed.
    #[inline]
    pub(crate) fn resolve(&self, alias: u64, length: usize) -> Option<(*mut c_void, bool)> {
        let ahead = ((alias >> 40) as u32).wrapping_sub(self.oldest) & SERIAL_MASK;
        let (wqe, sges) = self.get(ahead)?;
        let sge = sges.get(usize::from((alias >> 32) as u8))?;
        Some((within(sge, u64::from(alias as u32), length)?, wqe.writable))
    }

    /// The same for a plain address in the oldest request.
    #[inline]
    pub(crate) fn find(&self, address: u64, length: usize) -> Option<(*mut c_void, bool)> {
        let (wqe, sges) = self.get(0)?;
        let at = |sge: &IbSge| within(sge, address.checked_sub(sge.addr)?, length);
        Some((sges.iter().find_map(at)?, wqe.writable))
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_wqe)]
mod tests {
    use super::*;

    #[test]
    fn only_the_bytes_of_unfinished_requests_are_found() -> Result {
        let mut list = WqeList::new(QueueCap { depth: 3, sges: 2 })?;
        let buffer = [0u8; 8];
        let address = buffer.as_ptr() as u64;
        let sges = [7, DMA_LKEY].map(|lkey| IbSge {
            addr: address,
            length: 8,
            lkey,
        });
        // So that the serial numbers wrap.
        list.oldest = u32::MAX - 4;
        for _ in 0..10 {
            let [other, lent] = [0, 1].map(|sge| alias(list.serial(0), sge));
            assert!(list.resolve(lent, 1).is_none());
            // SAFETY: The buffer is readable until the list is dropped.
            unsafe { list.push(Wqe::default(), &sges) }?;
            let found = Some(((address + 3) as *mut c_void, false));
            assert!(list.resolve(lent + 3, 5) == found && list.find(address + 3, 5) == found);
            assert!(list.resolve(lent + 3, 6).is_none() && list.find(address + 3, 6).is_none());
            assert!(list.resolve(other, 1).is_none() && list.find(address - 1, 1).is_none());
            assert!(list.resolve(alias(list.serial(0), 2), 1).is_none());
            assert!(list.pop().is_some());
            assert!(list.resolve(lent, 1).is_none() && list.find(address, 1).is_none());
        }
        Ok(())
    }
}
