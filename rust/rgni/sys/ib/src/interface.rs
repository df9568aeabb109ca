// SPDX-License-Identifier: GPL-2.0

//! From a network interface to the port behind it.

use crate::{
    bindings,
    client::IbClient,
    cm::{self, TransportType},
    device::{DeviceName, DeviceRef, Mtu, PortKey},
    error::OpenError,
    registry,
};
use core::ptr::NonNull;
use kernel::prelude::*;
use rgni_hal::Address;
use rgni_mad::Place;

/// An address on a network interface of the initial namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetAddress {
    /// The interface: Ethernet, a VLAN or bond over it, or IPoIB.
    pub ifindex: i32,
    /// One of its addresses.
    pub address: Address,
}

impl NetAddress {
    /// The interface that has `address`.
    pub fn with_address(address: Address) -> Result<Self, OpenError> {
        // SAFETY: Any address may be looked up.
        let found = NonNull::new(unsafe { bindings::rgni_ip_dev_find(address.0.to_be()) });
        let net_device = found.map(NetDevice).ok_or(OpenError::NotLocal)?;
        // SAFETY: By the invariant of `NetDevice`.
        let ifindex = unsafe { bindings::rgni_netdev_ifindex(net_device.0.as_ptr()) };
        Ok(Self { ifindex, address })
    }

    /// The other interfaces that have the address and could be on a verbs device.
    pub(crate) fn others(self) -> impl Iterator<Item = Self> {
        let address = self.address;
        let next = move |after: &i32| {
            // SAFETY: Any address may be looked up.
            let ifindex = unsafe { bindings::rgni_next_ifindex_with(address.0.to_be(), *after) };
            (ifindex != 0).then_some(ifindex)
        };
        core::iter::successors(next(&0), next)
            .filter(move |&ifindex| ifindex != self.ifindex)
            .map(move |ifindex| Self { ifindex, address })
    }
}

/// The port behind an interface, as it was when asked.
#[derive(Clone, Copy)]
pub struct PortInfo {
    /// The interface.
    pub interface: NetAddress,
    /// The device.
    pub device: DeviceName,
    /// The device's index, and the port's number on it.
    pub place: Place,
    /// The device's NUMA node.
    pub node: Option<u32>,
    /// The port is active, and the interface is up and has a carrier.
    pub up: bool,
}

/// # Invariants
///
/// Owns a reference to the interface. That holds up its removal, so keep it briefly.
struct NetDevice(NonNull<bindings::net_device>);

impl NetDevice {
    fn get(ifindex: i32) -> Option<Self> {
        // SAFETY: Any index may be looked up.
        NonNull::new(unsafe { bindings::rgni_dev_get_by_index(ifindex) }).map(Self)
    }

    fn has(&self, address: Address) -> bool {
        let address = address.0.to_be();
        // SAFETY: By the invariant.
        let found = unsafe { bindings::rgni_inet_confirm_addr(self.0.as_ptr(), address) };
        address != 0 && found == address
    }

    fn is_up(&self) -> bool {
        let raw = self.0.as_ptr();
        // SAFETY: By the invariant.
        unsafe { bindings::rgni_netif_running(raw) && bindings::rgni_netif_carrier_ok(raw) }
    }

    fn roce_mtu(&self) -> Option<Mtu> {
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

/// A port that has all that a hal needs.
pub(crate) struct IbPort {
    pub(crate) device: DeviceRef,
    pub(crate) number: u32,
    pub(crate) node: Option<u32>,
    interface: NetAddress,
    carrier: bool,
}

impl IbPort {
    pub(crate) fn find(_registered: &IbClient, interface: NetAddress) -> Result<Self, OpenError> {
        let net_device = NetDevice::get(interface.ifindex).ok_or(OpenError::NoInterface)?;
        if !net_device.has(interface.address) {
            return Err(OpenError::NoAddress);
        }
        let carrier = net_device.is_up();
        drop(net_device);

        let Some(port) = cm::port_of(interface, TransportType::InfiniBand)? else {
            return Err(match cm::port_of(interface, TransportType::Iwarp)? {
                Some(_) => OpenError::Iwarp,
                None => OpenError::NoDevice,
            });
        };
        let device = registry::device(port.device).ok_or(OpenError::NoDevice)?;
        check_features(&device, port.number)?;
        Ok(Self {
            node: node(&device, port.number),
            device,
            number: port.number,
            interface,
            carrier,
        })
    }

    pub(crate) fn key(&self) -> PortKey {
        PortKey {
            device: self.device.key(),
            number: self.number,
        }
    }

    pub(crate) fn place(&self) -> Place {
        self.device.place(self.number)
    }

    pub(crate) fn info(&self) -> PortInfo {
        // A RoCE port's state follows the carrier, and the cached copy lags behind.
        let active = self.device.is_roce(self.number) || self.device.is_active(self.number);
        PortInfo {
            interface: self.interface,
            device: self.device.name(),
            place: self.place(),
            node: self.node,
            up: self.carrier && active,
        }
    }
}

pub(crate) fn check_features(device: &DeviceRef, port: u32) -> Result<(), OpenError> {
    let attributes = device.attributes();
    let fast_registration = bindings::IB_DEVICE_MEM_MGT_EXTENSIONS as u64;
    if !device.has_datagrams(port) {
        return Err(OpenError::Unsupported("management datagrams"));
    }
    if attributes.max_srq <= 0 {
        return Err(OpenError::Unsupported("shared receive queues"));
    }
    if attributes.device_cap_flags & fast_registration == 0 {
        return Err(OpenError::Unsupported("fast memory registration"));
    }
    Ok(())
}

/// The device's NUMA node. A software device has none, and takes that of its network adapter.
pub(crate) fn node(device: &DeviceRef, port: u32) -> Option<u32> {
    let of_adapter = || {
        // SAFETY: The device is registered, and the callee checks the port.
        let node = unsafe { bindings::rgni_ib_port_netdev_to_node(device.as_raw(), port) };
        node.try_into().ok()
    };
    device.numa_node().try_into().ok().or_else(of_adapter)
}

/// Finds the largest MTU that fits a port and, on RoCE, its interface, which may be a narrower
/// VLAN.
///
/// RoCE drivers take the RTNL to describe a port, and its holder may be waiting for write-back.
/// So they are asked once, and from then on the interface tells.
#[derive(Clone, Copy)]
pub(crate) enum MtuGauge {
    InfiniBand { port: u32 },
    Roce { ifindex: i32, ceiling: Mtu },
}

impl MtuGauge {
    pub(crate) fn new(device: &DeviceRef, port: u32, ifindex: i32) -> Result<Self> {
        if !device.is_roce(port) {
            return Ok(Self::InfiniBand { port });
        }
        let (before, state) = (roce_mtu(ifindex)?, device.query_port(port)?);
        let active = Mtu::from_raw(state.active_mtu).ok_or(EINVAL)?;
        // A port that stays below its interface has a limit of its own.
        let ceiling = match active < before.min(roce_mtu(ifindex)?) {
            true => active,
            false => Mtu::from_raw(state.max_mtu).unwrap_or(active),
        };
        Ok(Self::Roce { ifindex, ceiling })
    }

    pub(crate) fn read(self, device: &DeviceRef) -> Result<Mtu> {
        match self {
            Self::InfiniBand { port } => {
                Mtu::from_raw(device.query_port(port)?.active_mtu).ok_or(EINVAL)
            }
            Self::Roce { ifindex, ceiling } => Ok(roce_mtu(ifindex)?.min(ceiling)),
        }
    }
}

fn roce_mtu(ifindex: i32) -> Result<Mtu> {
    let net_device = NetDevice::get(ifindex).ok_or(ENODEV)?;
    net_device.roce_mtu().ok_or(EINVAL)
}
