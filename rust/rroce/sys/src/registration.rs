// SPDX-License-Identifier: GPL-2.0

//! A provider's hold on its link type, on RoCEv2's port and on rxe's driver id.

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::str::CStrExt;
use kernel::sync::rcu;
use kernel::types::Opaque;
use rgni_base::errno::EADDRINUSE;

use crate::bindings::{self, notifier_block};
use crate::net::{arrival, gro, NetDevice, Socket};
use crate::receivers::{receivers, Receivers};
use crate::{link, table, Provider, Receiver};

/// It takes every device with its driver id for its own, and we use that id.
const RXE: &CStr = c"rdma_rxe";
const WHY: &str = "rxe and rroce share a driver id and UDP port 4791, so a node can have only one";
const PORT: u16 = bindings::ROCE_V2_UDP_DPORT as u16;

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

/// Lets `rdma link add` make devices. Dropping it removes them all, so the module must do that.
pub struct Registration<P: Provider> {
    link_type: KBox<Opaque<bindings::rdma_link_ops>>,
    _removals: NotifierBlock,
    _sockets: [Option<Socket>; 2],
    _veto: NotifierBlock,
    _receivers: Receivers<P>,
}

// SAFETY: Any thread may undo the registrations.
unsafe impl<P: Provider> Send for Registration<P> {}
// SAFETY: A shared reference reaches nothing.
unsafe impl<P: Provider> Sync for Registration<P> {}

impl<P: Provider> Registration<P> {
    /// Fails if rxe is loaded or the port is taken, and keeps rxe out from then on.
    pub fn new() -> Result<Self> {
        let receivers = Receivers::new()?;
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
        let bind = |family| {
            // SAFETY: The hooks are those that it asks for.
            unsafe { Socket::bind(family, PORT, Some(on_packet::<P>), Some(on_gro::<P>)) }
        };
        let explain = |error: &Error| pr_err!("cannot bind UDP port {PORT}: {error:?}\n");
        let ipv4 = bind(bindings::AF_INET).inspect_err(explain)?;
        let ipv6 = match bind(bindings::AF_INET6) {
            Err(error) if error != EADDRINUSE && error != ENOMEM => {
                pr_info!("IPv6 is not available: {error:?}\n");
                None
            }
            bound => Some(bound.inspect_err(explain)?),
        };
        // SAFETY: The callback is one for network devices.
        let removals = unsafe {
            NotifierBlock::new(
                bindings::register_netdevice_notifier,
                bindings::unregister_netdevice_notifier,
                on_netdev::<P>,
            )
        }?;
        let ops = bindings::rdma_link_ops {
            type_: P::LINK_TYPE.as_char_ptr(),
            newlink: Some(link::add::<P>),
            ..Default::default()
        };
        let link_type = KBox::new(Opaque::new(ops), GFP_KERNEL)?;
        // SAFETY: It stays in place until `drop` has unregistered it.
        unsafe { bindings::rdma_link_register(link_type.get()) };
        Ok(Self {
            link_type,
            _removals: removals,
            _sockets: [Some(ipv4), ipv6],
            _veto: veto,
            _receivers: receivers,
        })
    }
}

impl<P: Provider> Drop for Registration<P> {
    fn drop(&mut self) {
        // SAFETY: It is registered. With rxe kept out, all devices with its id are ours, and the
        // second call also waits for those that are being removed. Their clients drain their
        // queues meanwhile, so the sockets go last.
        unsafe {
            bindings::rdma_link_unregister(self.link_type.get());
            bindings::ib_unregister_driver(bindings::RDMA_DRIVER_RXE);
        }
        table::close();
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
            // SAFETY: The device is valid.
            unsafe { bindings::rgni_ib_report_port_state(port.as_raw()) }
        }
        _ => {}
    }
    bindings::NOTIFY_DONE as c_int
}

/// # Safety
///
/// Only as the hook of a UDP tunnel's socket.
unsafe extern "C" fn on_packet<P: Provider>(
    _: *mut bindings::sock,
    packet: *mut bindings::sk_buff,
) -> c_int {
    let rcu = rcu::read_lock();
    // SAFETY: The socket is closed before the registration ends. UDP hands the packet over, and
    // its device is valid for the rest of this softirq.
    unsafe {
        let device = NetDevice::from_raw(bindings::rgni_skb_arrival_dev(packet));
        let vlan = device.and_then(NetDevice::vlan);
        let port = device.and_then(|device| vlan.map_or(device, |_| device.port()).interface());
        let receiver = port.and_then(|port| receivers::<P>().get(port.0, &rcu));
        let taken = arrival::consume(packet, |datagrams| {
            if let Some(receiver) = receiver {
                receiver.receive(datagrams, vlan);
            }
        });
        if let (None, Some(receiver)) = (taken, receiver) {
            receiver.note_drop();
        }
    }
    0
}

/// # Safety
///
/// Only as the `gro_receive` of a UDP tunnel's socket.
unsafe extern "C" fn on_gro<P: Provider>(
    _: *mut bindings::sock,
    held: *mut bindings::list_head,
    packet: *mut bindings::sk_buff,
) -> *mut bindings::sk_buff {
    // SAFETY: By the requirements.
    unsafe { gro::receive(held, packet, P::Receiver::aggregates()) }
}
