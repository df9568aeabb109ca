// SPDX-License-Identifier: GPL-2.0

//! What there is to know about each port.

use crate::{error::OpenError, port};
use core::net::Ipv6Addr;
use kernel::prelude::*;
use rgni_hal::{Address, Atomicity};
use rgni_ib::{Device, DeviceName, Mtu};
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
    pub(crate) fn of(device: &Device, port: u32) -> Result<Self> {
        let state = device.query_port(port)?;
        let gids = || (0..state.gid_tbl_len).filter_map(|index| device.gid(port, index).ok());
        let with_address = gids().find(|gid| gid.to_ipv4_mapped().is_some());
        let gid = with_address.or_else(|| gids().next());
        let mut valid = (0..state.pkey_tbl_len).filter_map(|index| device.pkey(port, index));
        let limits = device.attr();
        Ok(Self {
            device: device.name(),
            place: Place {
                device: device.index(),
                port,
            },
            link_layer: match (device.is_roce(port), device.is_iwarp(port)) {
                (true, _) => LinkLayer::Roce,
                (_, true) => LinkLayer::Iwarp,
                _ => LinkLayer::InfiniBand,
            },
            active: state.active,
            unusable: port::check_features(device, port).err(),
            rate_mbps: state.rate_mbps,
            mtu: state.active_mtu.map_or(0, Mtu::bytes),
            lid: state.lid,
            gid: gid.unwrap_or(Ipv6Addr::UNSPECIFIED),
            pkeys: core::array::from_fn(|_| valid.next().unwrap_or(0)),
            node: port::node(device, port),
            max_qp: limits.max_qp,
            max_qp_wr: limits.max_qp_wr,
            max_cqe: limits.max_cqe,
            max_mr: limits.max_mr,
            max_sge: limits.max_send_sge,
            atomics: port::atomicity(device),
        })
    }

    /// The port's first IPv4 address. InfiniBand's GIDs hold none.
    pub fn address(&self) -> Option<Address> {
        Some(Address(self.gid.to_ipv4_mapped()?.into()))
    }
}
