// SPDX-License-Identifier: GPL-2.0

//! The life of a device.

use core::marker::PhantomData;

use kernel::error::{from_result, to_result};
use kernel::prelude::*;
use kernel::sync::new_mutex;
use kernel::types::ScopeGuard;
use rgni_base::errno::EOPNOTSUPP;

use crate::bindings::{self, ib_device};
use crate::device::DeviceState;
use crate::net::listeners::Listener;
use crate::object::Object;
use crate::receivers::registered;
use crate::{ops, Entry, Interface, NetDevice, Number, Provider, Table, DMA_LKEY};

/// Keeps a device registered.
pub(crate) struct Held<P>(*mut ib_device, PhantomData<P>);

impl<P: Provider> Held<P> {
    /// The device on that port. Only for use while the `Registration` of `P` keeps rxe out.
    #[inline]
    pub(crate) fn on(port: &NetDevice) -> Option<Self> {
        let driver = bindings::RDMA_DRIVER_RXE;
        #[cfg(rgni_kunit)]
        let driver = crate::stand_in::driver_id().unwrap_or(driver);
        // SAFETY: The port is valid.
        let device = unsafe { bindings::ib_device_get_by_netdev(port.as_raw(), driver) };
        let held = (!device.is_null()).then(|| Self(device, PhantomData));
        // SAFETY: It is held. A stand-in shares its id with a driver that is not kept out.
        held.filter(|_| unsafe { (*device).ops.owner == bindings::rgni_this_module() })
    }

    #[cfg(rgni_kunit)]
    pub(crate) fn as_raw(&self) -> *mut ib_device {
        self.0
    }

    /// Tells the provider whether its `port` is active.
    pub(crate) fn note_port_state(&self, port: &NetDevice) {
        // SAFETY: It is one of `P`, and held.
        let provider = unsafe { &DeviceState::<P>::of(self.0).provider };
        provider.note_port_state(port.port_state() == bindings::IB_PORT_ACTIVE);
    }

    pub(crate) fn remove_later(&self) {
        // SAFETY: It is held, and has `dealloc_driver`.
        unsafe { bindings::ib_unregister_device_queued(self.0) }
    }
}

impl<P> Drop for Held<P> {
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { bindings::ib_device_put(self.0) }
    }
}

fn admit<P: Provider>(port: &NetDevice) -> Result {
    let (error, why) = match P::check_port(port) {
        Err(why) => (EOPNOTSUPP, why),
        _ if Held::<P>::on(port).is_some() => (EEXIST, "it has one already"),
        Ok(()) => return Ok(()),
    };
    pr_err!("cannot add a link on {}: {why}\n", port.name());
    Err(error)
}

/// An EUI-64 from the port's MAC. The connection manager tells devices apart by it, so a port
/// without one gets a random, locally administered one.
fn node_guid(port: &NetDevice) -> u64 {
    let [a, b, c, d, e, f] = port.mac().unwrap_or_else(|| {
        let [_, _, _, b, c, d, e, f] = rgni_base::random_u64().to_ne_bytes();
        [2, b, c, d, e, f]
    });
    u64::from_ne_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}

/// The notifier cannot find a device that is still being registered, so this makes up for what it
/// has missed.
fn catch_up<P: Provider>(port: &NetDevice, interface: Interface) {
    // SAFETY: No lock is held that RTNL's holders take, and the guard unlocks it.
    let _rtnl = unsafe {
        bindings::rtnl_lock();
        ScopeGuard::new(|| bindings::rtnl_unlock())
    };
    match Held::<P>::on(port) {
        Some(device) if port.interface() != Some(interface) => device.remove_later(),
        Some(device) => device.note_port_state(port),
        None => {}
    }
}

/// # Safety
///
/// Only as the `newlink` of the link type, or for the return of a stand-in.
pub(crate) unsafe extern "C" fn add<P: Provider>(
    name: *const c_char,
    port: *mut bindings::net_device,
) -> c_int {
    from_result(|| {
        // SAFETY: The core holds it during the call.
        let port = unsafe { NetDevice::from_raw(port) }.ok_or(ENODEV)?;
        #[cfg(rgni_kunit)]
        let mut stand_ins = crate::stand_in::begin_adding()?;
        admit::<P>(port)?;
        let namespace = port.hold_namespace().ok_or(ENODEV)?;
        let interface = Interface {
            namespace: namespace.number(),
            ..port.interface().ok_or(ENODEV)?
        };
        // SAFETY: The core calls this only while the link type is registered.
        let registered = unsafe { registered::<P>() };
        let provider = P::new(&registered.common, interface)?;
        let mut receiver = Entry::reserve(&registered.receivers, Number::Next, GFP_KERNEL)?;
        receiver.publish(provider.receiver(), GFP_KERNEL)?;
        // SAFETY: The registration removes the device before its `Watch` ends.
        let listener = unsafe { Listener::new(receiver.number(), port, false) }?;
        let mut counters = KVec::new();
        for name in P::COUNTERS {
            counters.push(
                bindings::rdma_stat_desc {
                    name: name.as_char_ptr(),
                    ..Default::default()
                },
                GFP_KERNEL,
            )?;
        }
        let queries = KBox::pin_init(new_mutex!(()), GFP_KERNEL)?;
        let fast_mrs = Table::new(0..=u32::MAX)?;

        // SAFETY: The device is new and ours, with room for the state. `release` is among its
        // operations from when it has that state, and registration takes it over if it succeeds.
        unsafe {
            let size = Object::<ib_device, DeviceState<P>>::SIZE;
            let device = bindings::rgni_ib_alloc_device(size, namespace.as_raw());
            (!device.is_null()).then_some(()).ok_or(ENOMEM)?;
            Object::install(
                device,
                DeviceState {
                    listener,
                    _receiver: receiver,
                    provider,
                    counters,
                    fast_mrs,
                    queries,
                },
            );
            ops::install::<P>(device, release::<P>);
            let unregistered = ScopeGuard::new(move || bindings::ib_dealloc_device(device));
            (*device).node_type = bindings::RDMA_NODE_IB_CA as u8;
            (*device).node_guid = node_guid(port);
            (*device)
                .node_desc
                .iter_mut()
                .zip(P::LINK_TYPE.to_bytes())
                .for_each(|(to, from)| *to = *from);
            (*device).phys_port_cnt = 1;
            (*device).local_dma_lkey = DMA_LKEY;
            (*device).num_comp_vectors = bindings::rgni_possible_cpus() as c_int;
            (*device).uverbs_cmd_mask |= (1 << bindings::IB_USER_VERBS_CMD_POST_SEND)
                | (1 << bindings::IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);
            bindings::rgni_ib_mark_name_assigned_by_user(device);
            to_result(bindings::ib_device_set_netdev(device, port.as_raw(), 1))?;
            #[cfg(not(rgni_kunit))]
            let dma = core::ptr::null_mut();
            #[cfg(rgni_kunit)]
            let dma = crate::stand_in::adopt::<P>(stand_ins.as_deref_mut(), device, name, port)?;
            to_result(bindings::ib_register_device(device, name, dma))?;
            unregistered.dismiss();
        }
        catch_up::<P>(port, interface);
        Ok(0)
    })
}

/// # Safety
///
/// Only as the `dealloc_driver` of a device of `P`.
unsafe extern "C" fn release<P: Provider>(device: *mut ib_device) {
    // SAFETY: The core calls this once, when all the device's objects and users are gone.
    unsafe { Object::<_, DeviceState<P>>::destroy(device) }
}
