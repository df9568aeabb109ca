// SPDX-License-Identifier: GPL-2.0

//! Network devices.

use kernel::prelude::*;
use kernel::str::CStrExt;
use kernel::sync::rcu;
use kernel::types::Opaque;

use crate::bindings;

#[inline]
pub(super) fn initial_namespace() -> *mut bindings::net {
    &raw mut bindings::init_net
}

/// A borrowed `net_device`.
#[repr(transparent)]
pub struct NetDevice(Opaque<bindings::net_device>);

macro_rules! properties {
    ($($(#[$doc:meta])* $vis:vis $name:ident: $type:ty = $helper:ident,)*) => {$(
        $(#[$doc])*
        #[inline]
        $vis fn $name(&self) -> $type {
            // SAFETY: The device is valid, and this needs no lock.
            unsafe { bindings::$helper(self.as_raw()) }
        }
    )*};
}

impl NetDevice {
    /// # Safety
    ///
    /// `device` is null, or valid for `'a`.
    pub(crate) unsafe fn from_raw<'a>(device: *mut bindings::net_device) -> Option<&'a Self> {
        // SAFETY: The type is transparent.
        unsafe { device.cast::<Self>().as_ref() }
    }

    pub(crate) fn as_raw(&self) -> *mut bindings::net_device {
        self.0.get()
    }

    properties! {
        index: c_int = rgni_dev_index,
        hardware: u32 = rgni_dev_type,
        namespace: *mut bindings::net = rgni_dev_net,
        pub(crate) mtu: u32 = rgni_dev_mtu,
        pub(crate) port_state: bindings::ib_port_state = rgni_dev_port_state,
        /// Whether it is a bond.
        pub is_bond: bool = rgni_dev_is_bond,
        /// Whether it is a VLAN device.
        pub is_vlan: bool = rgni_dev_is_vlan,
    }

    /// Whether its link layer is Ethernet.
    pub fn is_ethernet(&self) -> bool {
        self.hardware() == bindings::ARPHRD_ETHER
    }

    /// Its index, unless it is in another namespace.
    #[inline]
    pub(crate) fn interface(&self) -> Option<Interface> {
        (self.namespace() == initial_namespace()).then(|| Interface(self.index() as u32))
    }

    pub(crate) fn name(&self) -> &CStr {
        // SAFETY: It is part of the device, and always terminated.
        unsafe { CStr::from_char_ptr(bindings::rgni_dev_name(self.as_raw())) }
    }

    pub(crate) fn mac(&self) -> [u8; 6] {
        let mut mac = [0; 6];
        // SAFETY: Every device has room for a longer address than that.
        unsafe { bindings::rgni_dev_mac(self.as_raw(), mac.as_mut_ptr()) };
        mac
    }

    #[inline]
    pub(crate) fn vlan(&self) -> Option<u16> {
        // SAFETY: It is only called for a VLAN device.
        let id = || unsafe { bindings::rgni_vlan_id(self.as_raw()) };
        self.is_vlan().then(id)
    }

    /// The device under a VLAN device, or else this one.
    pub(crate) fn port(&self) -> &Self {
        // SAFETY: It is only called for a VLAN device, which holds the one under it.
        let under = || unsafe { Self::from_raw(bindings::rgni_vlan_real_dev(self.as_raw())) };
        self.is_vlan().then(under).flatten().unwrap_or(self)
    }
}

/// The index of a network device. It holds no reference, so the device may be gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Interface(pub u32);

impl Interface {
    #[inline]
    fn with<R>(self, action: impl FnOnce(&NetDevice) -> R) -> Option<R> {
        let _rcu = rcu::read_lock();
        // SAFETY: What it finds stays valid while RCU is locked.
        unsafe {
            NetDevice::from_raw(bindings::dev_get_by_index_rcu(
                initial_namespace(),
                self.0 as c_int,
            ))
        }
        .map(action)
    }

    /// Its MTU.
    pub fn mtu(self) -> Option<u32> {
        self.with(NetDevice::mtu)
    }

    /// Its VLAN, if it is a VLAN device.
    pub fn vlan(self) -> Option<u16> {
        self.with(NetDevice::vlan).flatten()
    }
}
