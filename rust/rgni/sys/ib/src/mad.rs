// SPDX-License-Identifier: GPL-2.0

//! Receives datagrams on QP1.
//!
//! Nothing is sent from QP1: on rxe one failed transmit ends a QP for
//! good, and QP1 cannot be rebuilt. The MAD layer itself answers a Get or a Set
//! that has no agent, so ours takes those too.

use crate::{
    bindings,
    device::{DeviceKey, DeviceRef, PortKey},
    error::created,
    registry,
};
use core::ptr::{self, NonNull};
use kernel::prelude::*;
use rgni_mad::{envelope, MadKind, MadPacket, MadRecord, Place};

/// Passes a port's datagrams to the registry.
///
/// # Invariants
///
/// `raw` is a registered agent.
pub(crate) struct Agent {
    raw: NonNull<bindings::ib_mad_agent>,
    _device: DeviceRef,
}

impl Agent {
    pub(crate) fn new(device: DeviceRef, port: u32) -> Result<Self> {
        let mut request = bindings::ib_mad_reg_req {
            mgmt_class: envelope::CLASS,
            mgmt_class_version: envelope::CLASS_VERSION,
            oui: envelope::OUI,
            ..Default::default()
        };
        request.method_mask[0] =
            (1 << envelope::GET) | (1 << envelope::SET) | (1 << envelope::SEND);
        // SAFETY: The device is registered, and the request is copied. An agent
        // that does not send needs no send handler.
        let raw = created(unsafe {
            bindings::ib_register_mad_agent(
                device.as_raw(),
                port,
                bindings::IB_QPT_GSI,
                &mut request,
                0,
                None,
                Some(received),
                ptr::null_mut(),
                0,
            )
        })?;
        Ok(Self {
            raw,
            _device: device,
        })
    }

    /// The upper half of the transaction ids whose responses it gets.
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: The agent is registered, and the field is constant.
        unsafe { (*self.raw.as_ptr()).hi_tid }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // SAFETY: By the invariant. The call waits for running handlers.
        unsafe { bindings::ib_unregister_mad_agent(self.raw.as_ptr()) };
    }
}

/// # Safety
///
/// Only the MAD layer may call it, which does so from a workqueue.
unsafe extern "C" fn received(
    agent: *mut bindings::ib_mad_agent,
    _request: *mut bindings::ib_mad_send_buf,
    arrival: *mut bindings::ib_mad_recv_wc,
) {
    /// The room for a global route header, which counts in the received length.
    const PREFIX: usize = 40;

    // SAFETY: The agent is live during the call.
    let (device, number) = unsafe { ((*agent).device, (*agent).port_num) };
    // SAFETY: `arrival` is ours, and has a completion.
    let len = unsafe { (*(*arrival).wc).byte_len };
    // The rest of a short MAD's buffer holds what an earlier one left there.
    if len as usize >= PREFIX + envelope::SIZE {
        // SAFETY: `arrival` is ours, and has a buffer of at least that many bytes.
        let mad = unsafe { &*(*arrival).recv_buf.__bindgen_anon_1.mad.cast() };
        if let Some(mad) = MadPacket::parse(mad) {
            let port = PortKey {
                device: DeviceKey::of(device),
                number: number.into(),
            };
            let place = Place {
                // SAFETY: The agent keeps its device registered, and the field is constant.
                device: unsafe { (*device).index },
                port: port.number,
            };
            let kind = MadKind::External;
            registry::deliver(port, &MadRecord { kind, place, mad });
        }
    }
    // SAFETY: `arrival` is ours, and is not used again.
    unsafe { bindings::ib_free_recv_mad(arrival) };
}
