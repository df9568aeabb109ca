// SPDX-License-Identifier: GPL-2.0

//! MAD agents that receive on QP1.
//!
//! C header: [`include/rdma/ib_mad.h`](srctree/include/rdma/ib_mad.h)

use crate::{bindings, created, device::Device, return_path::MadSource};
use core::ptr::NonNull;
use kernel::{prelude::*, sync::Arc};

/// The MADs that an agent asks for.
pub struct MadClass {
    /// A vendor's management class.
    pub class: u8,
    /// Its version.
    pub version: u8,
    /// The vendor.
    pub oui: [u8; 3],
    /// One bit for each method.
    pub methods: u32,
}

/// Receives the MADs of an agent.
pub trait MadHandler: Send + Sync + 'static {
    /// Runs in a workqueue of the MAD layer, and may sleep.
    fn receive(&self, mad: &[u8; 256], source: &MadSource<'_>);
}

struct AgentContext<H> {
    handler: H,
    /// The length that the device reports for a whole MAD.
    whole: u32,
}

/// An agent that does not send; [`GsiSender`](crate::GsiSender) does.
///
/// # Invariants
///
/// `raw` is a registered agent, and its context is `_context`.
pub struct MadAgent<H> {
    raw: NonNull<bindings::ib_mad_agent>,
    _context: Arc<AgentContext<H>>,
    _device: Arc<Device>,
}

// SAFETY: Any thread may unregister an agent.
unsafe impl<H: MadHandler> Send for MadAgent<H> {}

impl<H: MadHandler> MadAgent<H> {
    /// Registers. A port has room for one agent of each class and method.
    pub fn new(device: &Arc<Device>, port: u32, class: &MadClass, handler: H) -> Result<Self> {
        // The room for a global route header usually counts.
        let whole = 256 + if device.quirks().gsi_omits_grh { 0 } else { 40 };
        let context = Arc::new(AgentContext { handler, whole }, GFP_KERNEL)?;
        let mut request = bindings::ib_mad_reg_req {
            mgmt_class: class.class,
            mgmt_class_version: class.version,
            oui: class.oui,
            ..Default::default()
        };
        request.method_mask[0] = class.methods as c_ulong;
        // SAFETY: The device is registered, the callee checks the port and copies the request,
        // and `Self` keeps the context alive. An agent that does not send needs no send handler.
        let raw = created(unsafe {
            bindings::ib_register_mad_agent(
                device.as_raw(),
                port,
                bindings::IB_QPT_GSI,
                &mut request,
                0,
                None,
                Some(received::<H>),
                Arc::as_ptr(&context).cast_mut().cast(),
                0,
            )
        })?;
        Ok(Self {
            raw,
            _context: context,
            _device: device.clone(),
        })
    }

    /// The upper half of the transaction ids whose responses it gets.
    pub fn number(&self) -> u32 {
        // SAFETY: The agent is registered, and the field is constant.
        unsafe { (*self.raw.as_ptr()).hi_tid }
    }
}

impl<H> Drop for MadAgent<H> {
    fn drop(&mut self) {
        // SAFETY: By the invariant. The call waits for running handlers.
        unsafe { bindings::ib_unregister_mad_agent(self.raw.as_ptr()) };
    }
}

/// # Safety
///
/// Only the MAD layer may call it, for a [`MadAgent<H>`].
unsafe extern "C" fn received<H: MadHandler>(
    agent: *mut bindings::ib_mad_agent,
    _request: *mut bindings::ib_mad_send_buf,
    arrival: *mut bindings::ib_mad_recv_wc,
) {
    // SAFETY: `arrival` is ours, and has a completion, a route header and a buffer of a whole MAD.
    // The agent is live during the call, and its context is as `MadAgent` says.
    unsafe {
        let context = &*(*agent).context.cast::<AgentContext<H>>();
        // The rest of a short MAD's buffer holds what an earlier one left there.
        if (*(*arrival).wc).byte_len >= context.whole {
            let mad = (*arrival).recv_buf.__bindgen_anon_1.mad;
            let source = MadSource {
                wc: &*(*arrival).wc,
                grh: &*(*arrival).recv_buf.grh,
                device: (*agent).device,
                port: (*agent).port_num.into(),
            };
            context.handler.receive(&*mad.cast(), &source);
        }
        bindings::ib_free_recv_mad(arrival);
    }
}
