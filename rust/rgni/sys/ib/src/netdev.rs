// SPDX-License-Identifier: GPL-2.0

//! Network interfaces of the initial namespace.
//!
//! C header: [`include/linux/netdevice.h`](srctree/include/linux/netdevice.h)

use crate::{bindings, device::Mtu};
use core::{net::Ipv4Addr, ptr::NonNull};

/// A reference to a network interface. It holds up the interface's removal, so keep it briefly.
///
/// # Invariants
///
/// Owns a reference to the interface.
pub struct NetDevice(NonNull<bindings::net_device>);

impl NetDevice {
    /// The interface with this index.
    pub fn get(ifindex: i32) -> Option<Self> {
        // SAFETY: Any index may be looked up.
        NonNull::new(unsafe { bindings::rgni_dev_get_by_index(ifindex) }).map(Self)
    }

    /// An interface that has `address`.
    pub fn with_address(address: Ipv4Addr) -> Option<Self> {
        // SAFETY: Any address may be looked up.
        NonNull::new(unsafe { bindings::rgni_ip_dev_find(u32::from(address).to_be()) }).map(Self)
    }

    /// The indices of all Ethernet and IPoIB interfaces that have `address`.
    pub fn all_with(address: Ipv4Addr) -> impl Iterator<Item = i32> {
        let address = u32::from(address).to_be();
        let next = move |after: &i32| {
            // SAFETY: Any address may be looked up.
            let ifindex = unsafe { bindings::rgni_next_ifindex_with(address, *after) };
            (ifindex != 0).then_some(ifindex)
        };
        core::iter::successors(next(&0), next)
    }

    /// Its index.
    pub fn ifindex(&self) -> i32 {
        // SAFETY: By the invariant.
        unsafe { bindings::rgni_netdev_ifindex(self.0.as_ptr()) }
    }

    /// Whether it has `address`.
    pub fn has(&self, address: Ipv4Addr) -> bool {
        let address = u32::from(address).to_be();
        // SAFETY: By the invariant.
        let found = unsafe { bindings::rgni_inet_confirm_addr(self.0.as_ptr(), address) };
        address != 0 && found == address
    }

    /// Whether it is up and has a carrier.
    pub fn is_up(&self) -> bool {
        let raw = self.0.as_ptr();
        // SAFETY: By the invariant.
        unsafe { bindings::rgni_netif_running(raw) && bindings::rgni_netif_carrier_ok(raw) }
    }

    /// Its partition.
    pub fn pkey(&self) -> u16 {
        // SAFETY: By the invariant.
        unsafe { bindings::rgni_netdev_pkey(self.0.as_ptr()) }
    }

    /// The largest RoCE MTU that fits it.
    pub fn roce_mtu(&self) -> Option<Mtu> {
        // SAFETY: By the invariant.
        Mtu::from_raw(unsafe { bindings::rgni_iboe_get_mtu(self.0.as_ptr()) })
    }
}

impl Drop for NetDevice {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::rgni_dev_put(self.0.as_ptr()) };
    }
}
