// SPDX-License-Identifier: GPL-2.0

//! Paths, and what happens to packets on them.

use super::cable::transport;
use rgni_roce::packet::Header;
use rgni_roce::Path;
use std::net::{Ipv4Addr, Ipv6Addr};

pub(crate) fn path(from: u32, to: u32, ipv6: bool) -> Path {
    let address = |host: u32| match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16),
        false => Ipv4Addr::new(192, 0, 2, host as u8).to_ipv6_mapped(),
    };
    Path {
        source: address(from),
        destination: address(to),
        namespace: 0,
        interface: 1,
        mac: [2; 6],
        sgid_index: 0,
        sl: 0,
        hop_limit: 64,
        traffic_class: 0,
        flow_label: 0,
    }
}

/// The headers, and `payload` zeroes.
pub(crate) fn transport_bytes(header: &Header, payload: usize) -> Vec<u8> {
    transport(header, &vec![0; payload])
}

/// Does what a congested switch would.
pub(super) fn mark_if(congested: bool, packet: &mut [u8]) {
    if congested {
        packet[1] |= if packet[0] >> 4 == 6 { 0x30 } else { 0x03 };
    }
}
