// SPDX-License-Identifier: GPL-2.0

//! What there is to know about each port.

use crate::{
    bindings,
    device::{most, DeviceName, DeviceRef, Mtu},
    error::OpenError,
    interface, registry,
};
use core::net::Ipv6Addr;
use kernel::{error::to_result, prelude::*};
use rgni_hal::{Address, Atomicity};
use rgni_mad::Place;

/// The most P_Keys in a [`Survey`].
const PKEYS: usize = 16;

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// InfiniBand, or Omni-Path.
    InfiniBand,
    /// RoCE.
    Roce,
    /// iWARP.
    Iwarp,
}

/// A port, as it was when asked.
#[derive(Clone, Copy)]
pub struct Survey {
    /// Its device.
    pub device: DeviceName,
    /// The device's index, and its own number.
    pub place: Place,
    /// What it speaks.
    pub link_layer: LinkLayer,
    /// It can carry traffic.
    pub active: bool,
    /// What the device lacks for a hal, if anything.
    pub unusable: Option<OpenError>,
    /// Its rate, or zero.
    pub rate_mbps: u32,
    /// Its active MTU in bytes.
    pub mtu: u16,
    /// Its local id on InfiniBand.
    pub lid: u32,
    /// The first GID that holds an IPv4 address, or else the first.
    pub gid: Ipv6Addr,
    /// Its first valid P_Keys, then zeroes.
    pub pkeys: [u16; PKEYS],
    /// Its NUMA node.
    pub node: Option<u32>,
    /// The device's most QPs.
    pub max_qp: u32,
    /// Its deepest work queue.
    pub max_qp_wr: u32,
    /// Its largest CQ.
    pub max_cqe: u32,
    /// Its most MRs.
    pub max_mr: u32,
    /// Its most SGEs in a send.
    pub max_sge: u32,
    /// What its atomics are worth.
    pub atomics: Atomicity,
}

impl Survey {
    /// `ENOENT` past the last port.
    pub(crate) fn at(index: u32) -> Result<Self> {
        let (device, port) = registry::port_at(index).ok_or(ENOENT)?;
        let mut state = device.query_port(port)?;
        let mut speed = bindings::ib_port_speed_info::default();
        // SAFETY: Both are valid. After a failure the rate is still zero.
        unsafe { bindings::ib_port_attr_to_speed_info(&mut state, &mut speed) };
        let gids = || (0..state.gid_tbl_len).filter_map(|index| gid(&device, port, index));
        let with_address = gids().find(|gid| gid.to_ipv4_mapped().is_some());
        let gid = with_address.or_else(|| gids().next());
        let mut valid = (0..state.pkey_tbl_len).filter_map(|index| pkey(&device, port, index));
        let limits = device.attributes();
        Ok(Self {
            device: device.name(),
            place: device.place(port),
            link_layer: match (device.is_roce(port), device.is_iwarp(port)) {
                (true, _) => LinkLayer::Roce,
                (_, true) => LinkLayer::Iwarp,
                _ => LinkLayer::InfiniBand,
            },
            active: state.state == bindings::IB_PORT_ACTIVE,
            unusable: interface::check_features(&device, port).err(),
            rate_mbps: most(speed.rate).saturating_mul(100),
            mtu: Mtu::from_raw(state.active_mtu).map_or(0, Mtu::bytes),
            lid: state.lid,
            gid: gid.unwrap_or(Ipv6Addr::UNSPECIFIED),
            pkeys: core::array::from_fn(|_| valid.next().unwrap_or(0)),
            node: interface::node(&device, port),
            max_qp: most(limits.max_qp),
            max_qp_wr: most(limits.max_qp_wr),
            max_cqe: most(limits.max_cqe),
            max_mr: most(limits.max_mr),
            max_sge: most(limits.max_send_sge),
            atomics: device.atomicity(),
        })
    }

    /// The port's first IPv4 address. InfiniBand's GIDs hold none.
    pub fn address(&self) -> Option<Address> {
        Some(Address(self.gid.to_ipv4_mapped()?.into()))
    }
}

fn gid(device: &DeviceRef, port: u32, index: i32) -> Option<Ipv6Addr> {
    let mut gid = bindings::ib_gid::default();
    // SAFETY: The device is registered, and the callee checks the port and the index.
    to_result(unsafe { bindings::rdma_query_gid(device.as_raw(), port, index, &mut gid) }).ok()?;
    // SAFETY: Any GID is sixteen bytes.
    Some(Ipv6Addr::from(unsafe { gid.raw }))
}

fn pkey(device: &DeviceRef, port: u32, index: u16) -> Option<u16> {
    let mut pkey = 0;
    // SAFETY: The device is registered, and the callee checks the port and the index.
    unsafe { bindings::ib_get_cached_pkey(device.as_raw(), port, index.into(), &mut pkey) };
    (pkey & 0x7fff != 0).then_some(pkey)
}
