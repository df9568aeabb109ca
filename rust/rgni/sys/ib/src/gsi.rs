// SPDX-License-Identifier: GPL-2.0

//! MAD agents that send from QP1, as the kernel's connection manager does.
//!
//! C header: [`include/rdma/ib_mad.h`](srctree/include/rdma/ib_mad.h)

use crate::{
    bindings,
    cm::{Ah, Path},
    created,
    device::Pd,
};
use core::ptr::{self, NonNull};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// The classes that carry an OUI, and the size of their header. The MAD layer takes others, such
/// as that of directed routes, for its own business.
const VENDOR_CLASSES: core::ops::RangeInclusive<u8> = 0x30..=0x4f;
const HEADER: c_int = 40;
const SIZE: usize = 256;

/// An agent that does not receive. Dropping it waits until all that it sent has ended.
///
/// # Invariants
///
/// `raw` is a registered agent on the device of `pd`, and its context is `outstanding`. The first
/// context of each MAD that it has posted is an `Arc<Ah>`.
pub struct GsiSender {
    raw: NonNull<bindings::ib_mad_agent>,
    outstanding: Arc<Atomic<i32>>,
    pd: Arc<Pd>,
}

// SAFETY: Any thread may use and unregister an agent.
unsafe impl Send for GsiSender {}

impl GsiSender {
    /// Registers.
    pub fn new(pd: &Arc<Pd>, port: u32) -> Result<Self> {
        let outstanding = Arc::new(Atomic::new(0), GFP_KERNEL)?;
        // SAFETY: The device is registered, the callee checks the port, and `Self` keeps the
        // context alive. An agent that asks for no MADs needs no receive handler.
        let raw = created(unsafe {
            bindings::ib_register_mad_agent(
                pd.device().as_raw(),
                port,
                bindings::IB_QPT_GSI,
                ptr::null_mut(),
                0,
                Some(sent),
                None,
                Arc::as_ptr(&outstanding).cast_mut().cast(),
                0,
            )
        })?;
        Ok(Self {
            raw,
            outstanding,
            pd: pd.clone(),
        })
    }

    fn gsi_pd(&self) -> *mut bindings::ib_pd {
        // SAFETY: The agent is registered, and both fields are constant.
        unsafe { (*(*self.raw.as_ptr()).qp).pd }
    }

    /// An AH that it can send with: one in the PD of QP1.
    pub fn ah(&self, path: &Path) -> Result<Arc<Ah>> {
        // SAFETY: The MAD layer came before us, so it leaves a device only after we have.
        unsafe { Ah::new_in(self.gsi_pd(), &self.pd, path) }
    }

    /// The MADs whose sends have not ended. The MAD layer queues any number.
    pub fn outstanding(&self) -> u32 {
        self.outstanding.load(Relaxed).unsigned_abs()
    }

    /// Sends a MAD of a vendor's class to a peer's QP1, once.
    pub fn send(&mut self, mad: &[u8; SIZE], to: &Arc<Ah>, pkey_index: u16) -> Result {
        let [version, class, ..] = *mad;
        if version != 1 || !VENDOR_CLASSES.contains(&class) || !to.is_in(self.gsi_pd()) {
            return Err(EINVAL);
        }
        let (agent, data) = (self.raw.as_ptr(), SIZE as c_int - HEADER);
        // SAFETY: The agent is registered.
        let buffer = unsafe { bindings::rgni_ib_create_send_mad(agent, pkey_index, HEADER, data) };
        let buffer = created(buffer)?;
        self.outstanding.add(1, Relaxed);
        // SAFETY: The buffer is ours until it is posted, and has room for a whole MAD. It holds the
        // AH until `retire`, which is the handler's to call if the post succeeds.
        unsafe {
            let buffer = buffer.as_ptr();
            (*buffer).mad.cast::<[u8; SIZE]>().write(*mad);
            (*buffer).ah = to.raw.as_ptr();
            (*buffer).context[0] = Arc::into_raw(to.clone()).cast_mut().cast();
            let posted = to_result(bindings::ib_post_send_mad(buffer, ptr::null_mut()));
            posted.inspect_err(|_| retire(agent, buffer))
        }
    }
}

impl Drop for GsiSender {
    fn drop(&mut self) {
        // SAFETY: By the invariant. The call waits for the handler of each MAD.
        unsafe { bindings::ib_unregister_mad_agent(self.raw.as_ptr()) };
    }
}

/// # Safety
///
/// `agent` is that of a [`GsiSender`], and `buffer` one of its MADs, which nothing uses any more.
unsafe fn retire(agent: *mut bindings::ib_mad_agent, buffer: *mut bindings::ib_mad_send_buf) {
    // SAFETY: By the caller's promise and the invariant.
    unsafe {
        let ah = Arc::from_raw((*buffer).context[0].cast::<Ah>());
        bindings::ib_free_send_mad(buffer);
        drop(ah);
        (*(*agent).context.cast::<Atomic<i32>>()).add(-1, Relaxed);
    }
}

/// # Safety
///
/// Only the MAD layer may call it, for a [`GsiSender`]. It does so where it may sleep.
unsafe extern "C" fn sent(agent: *mut bindings::ib_mad_agent, end: *mut bindings::ib_mad_send_wc) {
    // SAFETY: The MAD layer is done with the buffer.
    unsafe { retire(agent, (*end).send_buf) };
}
