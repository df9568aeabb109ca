// SPDX-License-Identifier: GPL-2.0

//! MRs for fast registration.

use crate::{
    bindings,
    buffer::DmaDirection,
    cq::Wc,
    created,
    device::{Device, Pd},
    owned::{InUse, Owned},
    sg_table::SgTable,
    words::MappedWords,
};
use core::ptr::{self, NonNull};
use kernel::{page::PAGE_SIZE, prelude::*, sync::Arc};
use rgni_base::random_u64;

/// Registered memory as a peer names it.
#[derive(Clone, Copy)]
pub struct RemoteAddr {
    /// The address of the first byte.
    pub address: u64,
    /// The key that opens it. Its lowest eight bits are a tag that changes with each use.
    pub rkey: u32,
}

/// The key of the same MR with any other tag.
fn next_key(last: u32, random: u64) -> u32 {
    last ^ (1 + (random % 255) as u32)
}

/// The address under which a peer reaches bytes at `dma_address`.
///
/// Peers are not to learn DMA addresses, which on a software device are the kernel's own. And a
/// key has only eight bits that we choose, so it is the address that nobody can guess.
fn hidden_address(dma_address: u64, random: u64) -> u64 {
    const OFFSET: u64 = PAGE_SIZE as u64 - 1;
    // Without the top bit, no MR wraps around.
    ((random >> 1) & !OFFSET) | (dma_address & OFFSET)
}

/// The memory behind a key.
pub(crate) struct Binding {
    memory: InUse,
    pub(crate) access: bindings::ib_access_flags,
    /// The queue that the registration was posted to.
    pub(crate) registered_on: Option<u32>,
}

/// # Invariants
///
/// `raw` is a live MR in `pd`, for `pages` pages. Without a binding its key is closed, and no
/// posted work can open it.
pub(crate) struct MrState {
    pub(crate) raw: NonNull<bindings::ib_mr>,
    pages: u32,
    /// The key from before the last binding.
    pub(crate) last_key: u32,
    /// Counts the bindings, since a key comes round again.
    bindings: u32,
    pub(crate) binding: Option<Binding>,
    pub(crate) pd: Arc<Pd>,
}

// SAFETY: Any thread may use and destroy an MR.
unsafe impl Send for MrState {}

impl Drop for MrState {
    fn drop(&mut self) {
        // SAFETY: By the invariant. Work that names the MR keeps it in use, so none is left. The
        // binding is dropped afterwards.
        let error = unsafe { bindings::rgni_ib_dereg_mr(self.raw.as_ptr()) };
        if error != 0 {
            pr_err!("destroying a memory region failed with error {}\n", error);
        }
    }
}

/// A local invalidation. See [`Mr::apply`].
pub struct Invalidation {
    mr: InUse,
    key: u32,
    binding: u32,
    pub(crate) succeeded: bool,
}

impl Invalidation {
    /// The key that it was for.
    pub fn key(&self) -> u32 {
        self.key
    }
}

/// An MR. Dropping it closes its key, as soon as no work names it.
pub struct Mr(pub(crate) Owned<MrState>);

impl Mr {
    /// Creates an unbound MR for at most so many pages.
    pub fn new(pd: &Arc<Pd>, pages: u32) -> Result<Self> {
        let each = pd.device().mr_pages_per_page();
        let theirs = each
            .and_then(|each| pages.checked_mul(each))
            .ok_or(EINVAL)?;
        // SAFETY: The PD is live.
        let raw =
            unsafe { bindings::ib_alloc_mr(pd.as_raw(), bindings::IB_MR_TYPE_MEM_REG, theirs) };
        let state = MrState {
            raw: created(raw)?,
            pages,
            last_key: 0,
            bindings: 0,
            binding: None,
            pd: pd.clone(),
        };
        Owned::new(state).map(Self)
    }

    /// Its present key.
    #[inline]
    pub fn key(&self) -> u32 {
        // SAFETY: The MR is live, and only `bind_entries` gives the field a new value.
        unsafe { (*self.0.raw.as_ptr()).rkey }
    }

    /// Whether a QP still has work that names it.
    pub fn is_in_use(&self) -> bool {
        self.0.is_in_use()
    }

    /// Another use of the memory that it is bound to.
    pub fn bound_memory(&self) -> Option<InUse> {
        Some(self.0.binding.as_ref()?.memory.clone())
    }

    /// Binds it to a whole mapping under a fresh key, which [`Qp::register`](crate::Qp::register)
    /// opens in the mapping's direction.
    ///
    /// `EBUSY` if it is bound, and `EINVAL` if the mapping has a gap or is too long.
    pub fn bind<T: Send + 'static>(&mut self, table: &SgTable<T>) -> Result<RemoteAddr> {
        let it = &table.0;
        let access = match it.direction {
            DmaDirection::ToDevice => bindings::IB_ACCESS_REMOTE_READ,
            DmaDirection::FromDevice => {
                bindings::IB_ACCESS_LOCAL_WRITE | bindings::IB_ACCESS_REMOTE_WRITE
            }
        };
        // SAFETY: A table stays mapped while it is in use.
        unsafe { self.bind_entries(&it.device, it.entries(), it.len, access, it.start_use()) }
    }

    /// Likewise, to words and for atomics alone.
    pub fn bind_words(&mut self, words: &MappedWords) -> Result<RemoteAddr> {
        let (it, len) = (&words.0, size_of_val(words.all()) as u32);
        let access = bindings::IB_ACCESS_LOCAL_WRITE | bindings::IB_ACCESS_REMOTE_ATOMIC;
        // SAFETY: The words stay mapped until they are dropped.
        unsafe { self.bind_entries(&it.device, &[it.entry], len, access, it.start_use()) }
    }

    /// # Safety
    ///
    /// `memory` must keep `entries` mapped on `device`, in a way that allows `access`.
    unsafe fn bind_entries(
        &mut self,
        device: &Arc<Device>,
        entries: &[bindings::scatterlist],
        len: u32,
        access: bindings::ib_access_flags,
        memory: InUse,
    ) -> Result<RemoteAddr> {
        let state = &mut *self.0;
        if state.binding.is_some() {
            return Err(EBUSY);
        }
        let start = entries.first().ok_or(EINVAL)?.dma_address as usize % PAGE_SIZE;
        let pages = (start + len as usize).div_ceil(PAGE_SIZE);
        if pages > state.pages as usize || !Arc::ptr_eq(device, state.pd.device()) {
            return Err(EINVAL);
        }
        let page_size = device.mr_page_size().ok_or(EINVAL)?;
        let (raw, count) = (state.raw.as_ptr(), entries.len() as c_int);
        // SAFETY: The device does not use a closed MR. The entries are mapped, and only read.
        let remote = unsafe {
            let list = entries.as_ptr().cast_mut();
            let taken = bindings::ib_map_mr_sg(raw, list, count, ptr::null_mut(), page_size);
            if taken != count || (*raw).length != u64::from(len) {
                return Err(EINVAL);
            }
            state.last_key = (*raw).rkey;
            let rkey = next_key(state.last_key, random_u64());
            bindings::rgni_ib_update_fast_reg_key(raw, rkey as u8);
            let address = hidden_address((*raw).iova, random_u64());
            (*raw).iova = address;
            RemoteAddr { address, rkey }
        };
        state.bindings = state.bindings.wrapping_add(1);
        state.binding = Some(Binding {
            memory,
            access,
            registered_on: None,
        });
        Ok(remote)
    }

    pub(crate) fn invalidation(&self) -> Invalidation {
        Invalidation {
            mr: self.0.start_use(),
            key: self.key(),
            binding: self.0.bindings,
            succeeded: false,
        }
    }

    /// Unbinds it, if `ended` has closed its present key.
    pub fn apply(&mut self, ended: Invalidation) {
        if ended.succeeded && self.0.is_used_by(&ended.mr) && ended.binding == self.0.bindings {
            self.0.binding = None;
        }
    }

    /// Unbinds it if the arrival of a message has closed its present key, and says whether it did.
    pub fn apply_remote(&mut self, arrival: &Wc<'_>) -> bool {
        let binding = self.0.binding.as_ref();
        let closed = binding.is_some_and(|binding| binding.registered_on.is_some())
            && arrival.invalidated() == Some(self.key())
            && ptr::eq(arrival.device, self.0.pd.device().as_raw());
        if closed {
            self.0.binding = None;
        }
        closed
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_mr)]
mod tests {
    use super::*;

    #[test]
    fn a_new_key_has_the_same_index_and_another_tag() {
        for random in (0..512).map(|it| u64::MAX - it) {
            let key = next_key(0x1234_56ff, random);
            assert!(key >> 8 == 0x12_3456 && key != 0x1234_56ff);
        }
    }

    #[test]
    fn an_address_gives_away_only_the_offset() {
        assert_eq!(hidden_address(0xffff_8880_1230_0018, 0), 0x18);
        let highest = hidden_address(0x18, u64::MAX);
        assert!(highest % PAGE_SIZE as u64 == 0x18 && highest >> 62 == 1);
    }
}
