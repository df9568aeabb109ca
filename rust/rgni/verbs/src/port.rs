// SPDX-License-Identifier: GPL-2.0

//! From a network interface to the port behind it.

use crate::{error::OpenError, registry::Registry};
use kernel::{prelude::*, sync::Arc};
use rgni_hal::{Address, Atomicity};
use rgni_ib::{port_of, AtomicCap, Device, DeviceName, Mtu, NetDevice, NodeType, Origin};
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
        let net_device = NetDevice::with_address(address.0.into());
        let ifindex = net_device.ok_or(OpenError::NotLocal)?.ifindex();
        Ok(Self { ifindex, address })
    }

    /// The other interfaces that have the address and could be on a verbs device.
    pub(crate) fn others(self) -> impl Iterator<Item = Self> {
        NetDevice::all_with(self.address.0.into())
            .filter(move |&ifindex| ifindex != self.ifindex)
            .map(move |ifindex| Self { ifindex, ..self })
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

/// A port that has all that a hal needs.
pub(crate) struct IbPort {
    pub(crate) device: Arc<Device>,
    pub(crate) number: u32,
    pub(crate) node: Option<u32>,
    pub(crate) interface: NetAddress,
    carrier: bool,
    pkey: u16,
}

impl IbPort {
    pub(crate) fn find(registry: &Registry, interface: NetAddress) -> Result<Self, OpenError> {
        let (ifindex, address) = (interface.ifindex, interface.address.0.into());
        let net_device = NetDevice::get(ifindex).ok_or(OpenError::NoInterface)?;
        if !net_device.has(address) {
            return Err(OpenError::NoAddress);
        }
        let (carrier, pkey) = (net_device.is_up(), net_device.pkey());
        drop(net_device);

        let Some((device, number)) = port_of(ifindex, address, NodeType::InfiniBand)? else {
            return Err(match port_of(ifindex, address, NodeType::Iwarp)? {
                Some(_) => OpenError::Iwarp,
                None => OpenError::NoDevice,
            });
        };
        let device = registry.device(device).ok_or(OpenError::NoDevice)?;
        check_features(&device, number)?;
        Ok(Self {
            node: node(&device, number),
            device,
            number,
            interface,
            carrier,
            pkey,
        })
    }

    pub(crate) fn place(&self) -> Place {
        Place {
            device: self.device.index(),
            port: self.number,
        }
    }

    /// For paths that are as the routes say.
    pub(crate) fn origin(&self) -> Origin {
        Origin {
            device: self.device.clone(),
            port: self.number,
            ifindex: self.interface.ifindex,
            address: self.interface.address.0.into(),
            interface_pkey: self.pkey,
            service_port: 0,
            tos: None,
            service_level: None,
            pkey: None,
        }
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

pub(crate) fn check_features(device: &Device, port: u32) -> Result<(), OpenError> {
    let attr = device.attr();
    if !device.has_gsi(port) {
        return Err(OpenError::Unsupported("management datagrams"));
    }
    if !attr.mem_mgt_extensions {
        return Err(OpenError::Unsupported("fast memory registration"));
    }
    if device.mr_pages_per_page().is_none() {
        return Err(OpenError::Unsupported(
            "regions with pages as small as the kernel's",
        ));
    }
    Ok(())
}

/// The device's NUMA node. A software device has none, and takes that of its network adapter.
pub(crate) fn node(device: &Device, port: u32) -> Option<u32> {
    device.numa_node().or_else(|| device.netdev_numa_node(port))
}

pub(crate) fn atomicity(device: &Device) -> Atomicity {
    match device.attr().atomic_cap {
        _ if device.quirks().no_kernel_atomics => Atomicity::None,
        AtomicCap::None => Atomicity::None,
        AtomicCap::Hca => Atomicity::Device,
        AtomicCap::Global => Atomicity::Global,
    }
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
    pub(crate) fn new(of: &IbPort) -> Result<Self> {
        let (device, port, ifindex) = (&of.device, of.number, of.interface.ifindex);
        if !device.is_roce(port) {
            return Ok(Self::InfiniBand { port });
        }
        let (before, state) = (roce_mtu(ifindex)?, device.query_port(port)?);
        let active = state.active_mtu.ok_or(EINVAL)?;
        // A port that stays below its interface has a limit of its own.
        let ceiling = match active < before.min(roce_mtu(ifindex)?) {
            true => active,
            false => state.max_mtu.unwrap_or(active),
        };
        Ok(Self::Roce { ifindex, ceiling })
    }

    pub(crate) fn read(self, device: &Device) -> Result<Mtu> {
        match self {
            Self::InfiniBand { port } => device.query_port(port)?.active_mtu.ok_or(EINVAL),
            Self::Roce { ifindex, ceiling } => Ok(roce_mtu(ifindex)?.min(ceiling)),
        }
    }
}

fn roce_mtu(ifindex: i32) -> Result<Mtu> {
    let net_device = NetDevice::get(ifindex).ok_or(ENODEV)?;
    net_device.roce_mtu().ok_or(EINVAL)
}
