// SPDX-License-Identifier: GPL-2.0

//! Network devices.

use kernel::prelude::*;
use kernel::str::CStrExt;
use kernel::sync::rcu;
use kernel::types::Opaque;

use super::listeners::View;
use super::namespace::HeldNamespace;
use crate::{bindings, Namespace};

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
        pub(super) index: c_int = rgni_dev_index,
        hardware: u32 = rgni_dev_type,
        /// Its MTU.
        pub mtu: u32 = rgni_dev_mtu,
        pub(crate) port_state: bindings::ib_port_state = rgni_dev_port_state,
        pub(crate) is_running: bool = rgni_dev_is_running,
        is_registered: bool = rgni_dev_is_registered,
        /// Whether it is a VLAN device.
        pub is_vlan: bool = rgni_dev_is_vlan,
    }

    /// Whether it carries IP over InfiniBand.
    pub fn is_infiniband(&self) -> bool {
        self.hardware() == bindings::ARPHRD_INFINIBAND
    }

    /// It stays valid while RCU is locked. A namespace does not wait for a device that somebody
    /// else is unregistering, so then it is `None`.
    #[inline]
    fn namespace(&self, _: &rcu::Guard) -> Option<*mut bindings::net> {
        // SAFETY: The device is valid.
        let net = || unsafe { bindings::rgni_dev_net(self.as_raw()) };
        self.is_registered().then(net)
    }

    /// `None` once it is being unregistered.
    #[inline]
    pub(crate) fn interface(&self) -> Option<Interface> {
        let rcu = rcu::read_lock();
        Some(Interface {
            // SAFETY: RCU is locked.
            namespace: unsafe { Namespace::of(self.namespace(&rcu)?) },
            index: self.index() as u32,
        })
    }

    pub(crate) fn hold_namespace(&self) -> Option<HeldNamespace> {
        let rcu = rcu::read_lock();
        // SAFETY: RCU is locked.
        unsafe { HeldNamespace::new(self.namespace(&rcu)?) }
    }

    pub(crate) fn name(&self) -> &CStr {
        // SAFETY: It is part of the device, and always terminated.
        unsafe { CStr::from_char_ptr(bindings::rgni_dev_name(self.as_raw())) }
    }

    pub(crate) fn mac(&self) -> Option<[u8; 6]> {
        let mut mac = [0; 6];
        // SAFETY: It writes six bytes or none.
        unsafe { bindings::rgni_dev_mac(self.as_raw(), mac.as_mut_ptr()) };
        (mac != [0; 6]).then_some(mac)
    }

    /// Its VLAN, or that of a device under it.
    pub(super) fn vlan(&self) -> Option<u16> {
        // SAFETY: The device is valid.
        Some(unsafe { bindings::rgni_dev_vlan(self.as_raw()) }).filter(|id| *id != u16::MAX)
    }
}

/// Names a network device. It holds no reference, so the device may be gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Interface {
    /// Where it is.
    pub namespace: Namespace,
    /// Its index there.
    pub index: u32,
}

impl Interface {
    /// Its MTU.
    #[inline]
    pub fn mtu(self) -> Option<u32> {
        let rcu = rcu::read_lock();
        let net = self.namespace.as_raw(&rcu)?;
        // SAFETY: The namespace, and what is found there, stay valid while RCU is locked.
        unsafe { NetDevice::from_raw(bindings::dev_get_by_index_rcu(net, self.index as c_int)) }
            .map(NetDevice::mtu)
    }

    /// Whether several devices listen on it.
    pub fn is_shared(self) -> bool {
        let rcu = rcu::read_lock();
        View::of(self.namespace, &rcu).is_some_and(|view| view.on(self.index).nth(1).is_some())
    }

    /// The VLAN that its GIDs are on.
    pub fn vlan(self) -> Option<u16> {
        let rcu = rcu::read_lock();
        let first = View::of(self.namespace, &rcu)?.on(self.index).next();
        first?.vlan
    }
}
