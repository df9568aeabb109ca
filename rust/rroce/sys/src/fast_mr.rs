// SPDX-License-Identifier: GPL-2.0

//! A kernel client's pages behind a fast-registration MR.

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::{lock::IrqLock, new_irq_lock};

use crate::invariant::must;
use crate::{bindings, Entry, Number, PageList, Table};

/// What an `IB_WR_REG_MR` asks for. It means nothing to the pages, which check their own bounds.
#[derive(Clone, Copy)]
pub struct FastReg {
    /// The MR's new key.
    pub key: u32,
    /// The bits of `ib_access_flags`.
    pub access: u32,
    /// The address of the first byte.
    pub iova: u64,
    /// The number of bytes.
    pub length: u64,
}

/// A request, as the address of its QP and its serial number there.
type Opener = (usize, u32);

/// # Invariants
///
/// `open` is reached only while there is a `reg`, and `mapped` is only ever copied to it.
struct FastMrState {
    /// The latest, also while it is invalid. `None` before and after the MR's life.
    key: Option<u32>,
    reg: Option<(FastReg, Opener)>,
    open: PageList,
    /// A client may map the next pages while the last are still open.
    mapped: PageList,
}

/// The pages never leave it. Only a request that the client has posted opens them, and they are
/// closed before the client hears of an invalidation or a deregistration.
#[pin_data]
pub struct FastMr {
    /// An address, which is only compared.
    pd: usize,
    #[pin]
    state: IrqLock<FastMrState>,
}

impl FastMr {
    pub(crate) fn new(pd: *mut bindings::ib_pd, pages: u32) -> Result<Arc<Self>> {
        let state = FastMrState {
            key: None,
            reg: None,
            open: PageList::new(pages as usize)?,
            mapped: PageList::new(pages as usize)?,
        };
        let pd = pd as usize;
        Arc::pin_init(
            pin_init!(Self { pd, state <- new_irq_lock!(state) }),
            GFP_KERNEL,
        )
    }

    /// Runs `action` under a lock, if it is valid.
    #[inline]
    pub fn with_pages<R>(&self, action: impl FnOnce(&FastReg, &PageList) -> R) -> Option<R> {
        self.state
            .with(|state| Some(action(&state.reg.as_ref()?.0, &state.open)))
    }

    /// Makes it invalid if `allows` agrees, which gets its key and any current registration.
    pub fn invalidate(&self, allows: impl FnOnce(u32, Option<&FastReg>) -> bool) -> Option<()> {
        self.state.with(|state| {
            let reg = state.reg.as_ref().map(|(reg, _)| reg);
            let allowed = allows(state.key?, reg);
            allowed.then(|| state.reg = None)
        })
    }

    pub(crate) fn map<R>(&self, collect: impl FnOnce(&mut PageList) -> R) -> R {
        self.state.with(|state| collect(&mut state.mapped))
    }

    pub(crate) fn register(&self, pd: usize, reg: FastReg, by: Opener) -> Option<()> {
        self.state.with(|state| {
            let is_named = state.key.is_some_and(|key| key >> 8 == reg.key >> 8);
            if pd != self.pd || !is_named || state.reg.is_some() {
                return None;
            }
            // SAFETY: The client lends what it has mapped for as long as the key is valid.
            let copied = unsafe { state.open.copy_from(&state.mapped) };
            must!(copied.ok())?;
            (state.key, state.reg) = (Some(reg.key), Some((reg, by)));
            Some(())
        })
    }

    /// Makes that key invalid, unless `spares` wants to keep what that request opened.
    pub(crate) fn close(&self, pd: usize, key: u32, spares: impl FnOnce(Opener) -> bool) {
        self.state.with(|state| {
            let ends = |(reg, by): (FastReg, Opener)| reg.key == key && !spares(by);
            if pd == self.pd && state.reg.is_some_and(ends) {
                state.reg = None;
            }
        });
    }
}

/// For tests of a provider's keys. Such an MR never has pages.
#[cfg(rgni_kunit)]
impl FastMr {
    /// One of no client.
    pub fn without_pages() -> Result<Arc<Self>> {
        Self::new(core::ptr::null_mut(), 0)
    }

    /// Gives it its first key.
    pub fn name_for_test(&self, key: u32) {
        self.state
            .with(|state| state.key = Some(key).filter(|_| self.pd == 0).or(state.key));
    }

    /// As a posted request would.
    pub fn register_for_test(&self, reg: FastReg) -> Option<()> {
        self.register(0, reg, (0, 0))
    }
}

/// Lets an MR be found by its key, and ends it when it is dropped.
pub(crate) struct Deregistration {
    pub(crate) mr: Arc<FastMr>,
    _entry: Entry<FastMr>,
}

impl Deregistration {
    pub(crate) fn new(table: &Arc<Table<FastMr>>, mr: Arc<FastMr>, key: u32) -> Result<Self> {
        let mut entry = Entry::reserve(table, Number::Exactly(key >> 8), GFP_KERNEL)?;
        entry.publish(mr.clone(), GFP_KERNEL)?;
        mr.state.with(|state| state.key = Some(key));
        Ok(Self { mr, _entry: entry })
    }
}

impl Drop for Deregistration {
    fn drop(&mut self) {
        self.mr
            .state
            .with(|state| (state.key, state.reg) = (None, None));
    }
}
