// SPDX-License-Identifier: GPL-2.0

//! A provider's hold on its link type, on RoCEv2's port and on rxe's driver id.

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::str::CStrExt;
use kernel::types::Opaque;

use crate::bindings::{self, notifier_block};
use crate::net::listeners::Watch;
use crate::receivers::Receivers;
use crate::{link, table, NetDevice, Provider};

/// It takes every device with its driver id for its own, and we use that id.
const RXE: &CStr = c"rdma_rxe";
const WHY: &str = "rxe and rroce share a driver id and UDP port 4791, so a node can have only one";

type Callback = unsafe extern "C" fn(*mut notifier_block, c_ulong, *mut c_void) -> c_int;
type Chain = unsafe extern "C" fn(*mut notifier_block) -> c_int;

struct NotifierBlock {
    block: KBox<Opaque<notifier_block>>,
    leave: Chain,
}

impl NotifierBlock {
    /// # Safety
    ///
    /// `join` and `leave` belong to one chain, and `callback` suits it.
    unsafe fn new(join: Chain, leave: Chain, callback: Callback) -> Result<Self> {
        let block = notifier_block {
            notifier_call: Some(callback),
            ..Default::default()
        };
        let block = KBox::new(Opaque::new(block), GFP_KERNEL)?;
        // SAFETY: The block stays in place until `drop` has taken it off the chain.
        to_result(unsafe { join(block.get()) })?;
        Ok(Self { block, leave })
    }
}

impl Drop for NotifierBlock {
    fn drop(&mut self) {
        // SAFETY: It is on that chain.
        unsafe { (self.leave)(self.block.get()) };
    }
}

/// A type that `rdma link add` knows.
struct LinkType(KBox<Opaque<bindings::rdma_link_ops>>);

impl LinkType {
    /// # Safety
    ///
    /// It is dropped before the `Receivers` of `P` and the `Watch`.
    unsafe fn new<P: Provider>(name: &'static CStr) -> Result<Self> {
        let ops = bindings::rdma_link_ops {
            type_: name.as_char_ptr(),
            newlink: Some(link::add::<P>),
            ..Default::default()
        };
        let ops = KBox::new(Opaque::new(ops), GFP_KERNEL)?;
        // SAFETY: It stays in place until `drop` has unregistered it.
        unsafe { bindings::rdma_link_register(ops.get()) };
        Ok(Self(ops))
    }
}

impl Drop for LinkType {
    fn drop(&mut self) {
        // SAFETY: It is registered.
        unsafe { bindings::rdma_link_unregister(self.0.get()) }
    }
}

/// Removes every device when it is dropped. Their clients drain their queues meanwhile, so the
/// sockets must still be there.
struct Devices;

impl Drop for Devices {
    fn drop(&mut self) {
        // SAFETY: With rxe kept out, all devices with its id are ours. The call also waits for
        // those that are being removed.
        unsafe { bindings::ib_unregister_driver(bindings::RDMA_DRIVER_RXE) }
    }
}

/// Waits for what has left the tables when it is dropped.
struct Tables;

impl Drop for Tables {
    fn drop(&mut self) {
        table::close();
    }
}

/// Lets `rdma link add` make devices. Dropping it removes them all, so the module must do that.
pub struct Registration<P: Provider> {
    // They end in this order.
    _link_types: (LinkType, Option<LinkType>),
    _devices: Devices,
    _removals: NotifierBlock,
    _watch: Watch,
    _veto: NotifierBlock,
    _tables: Tables,
    _receivers: Receivers<P>,
}

// SAFETY: Any thread may undo the registrations.
unsafe impl<P: Provider> Send for Registration<P> {}
// SAFETY: A shared reference reaches nothing.
unsafe impl<P: Provider> Sync for Registration<P> {}

impl<P: Provider> Registration<P> {
    /// Fails if rxe is loaded or the port is taken, and keeps rxe out from then on. Links
    /// have the provider's type, and may also be asked for by an `alias`.
    pub fn new(alias: Option<&'static CStr>) -> Result<Self> {
        let receivers = Receivers::new()?;
        let tables = Tables;
        // SAFETY: The callback is one for modules.
        let veto = unsafe {
            NotifierBlock::new(
                bindings::register_module_notifier,
                bindings::unregister_module_notifier,
                on_module,
            )
        }?;
        if is_rxe_loaded() {
            pr_err!("unload rdma_rxe first: {WHY}\n");
            return Err(EBUSY);
        }
        // SAFETY: It ends before the receivers, here and in the structure.
        let watch = unsafe { Watch::new(receivers.hooks()) }?;
        // SAFETY: The callback is one for network devices.
        let removals = unsafe {
            NotifierBlock::new(
                bindings::register_netdevice_notifier,
                bindings::unregister_netdevice_notifier,
                on_netdev::<P>,
            )
        }?;
        let devices = Devices;
        // SAFETY: They end first, here and in the structure.
        let link_type = |name| unsafe { LinkType::new::<P>(name) };
        Ok(Self {
            _link_types: (link_type(P::LINK_TYPE)?, alias.map(link_type).transpose()?),
            _devices: devices,
            _removals: removals,
            _watch: watch,
            _veto: veto,
            _tables: tables,
            _receivers: receivers,
        })
    }
}

fn is_rxe_loaded() -> bool {
    // SAFETY: Our module is in sysfs by now, in the set of all. The put takes null too.
    unsafe {
        let found = bindings::kset_find_obj(
            bindings::rgni_module_kset(bindings::rgni_this_module()),
            RXE.as_char_ptr(),
        );
        bindings::kobject_put(found);
        !found.is_null()
    }
}

/// # Safety
///
/// Only as a notifier of modules.
unsafe extern "C" fn on_module(
    _: *mut notifier_block,
    state: c_ulong,
    module: *mut c_void,
) -> c_int {
    // SAFETY: This chain passes a module, whose name is terminated.
    let name = unsafe { CStr::from_char_ptr(bindings::rgni_module_name(module.cast())) };
    if state != bindings::MODULE_STATE_COMING as c_ulong || name != RXE {
        return bindings::NOTIFY_DONE as c_int;
    }
    pr_err!("refusing rdma_rxe until rdma_rroce is unloaded: {WHY}\n");
    // SAFETY: It only computes.
    unsafe { bindings::rgni_notifier_from_errno(EBUSY.to_errno()) }
}

/// # Safety
///
/// Only as a notifier of network devices.
unsafe extern "C" fn on_netdev<P: Provider>(
    _: *mut notifier_block,
    event: c_ulong,
    info: *mut c_void,
) -> c_int {
    // SAFETY: This chain passes the information of a device that is valid for the call.
    let port = unsafe { NetDevice::from_raw(bindings::rgni_notified_netdev(info)) };
    match (event as bindings::netdev_cmd, port) {
        (bindings::NETDEV_UNREGISTER, Some(port)) => {
            if let Some(device) = link::Held::<P>::on(port) {
                device.remove_later();
            }
        }
        (bindings::NETDEV_UP | bindings::NETDEV_DOWN | bindings::NETDEV_CHANGE, Some(port)) => {
            if let Some(device) = link::Held::<P>::on(port) {
                device.note_port_state(port);
            }
            // SAFETY: The device is valid.
            unsafe { bindings::rgni_ib_report_port_state(port.as_raw()) }
        }
        _ => {}
    }
    bindings::NOTIFY_DONE as c_int
}
