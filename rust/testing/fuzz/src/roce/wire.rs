// SPDX-License-Identifier: GPL-2.0

//! IP packets with a right ICRC.

use rgni_roce::packet::Header;
use rgni_roce::{envelope, Path};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;

pub(crate) fn crc(state: u32, bytes: &[u8]) -> u32 {
    static TABLE: OnceLock<[u32; 256]> = OnceLock::new();

    let shift = |value: u32, _| (value >> 1) ^ ((value & 1) * 0xedb8_8320);
    let table = TABLE.get_or_init(|| std::array::from_fn(|byte| (0..8).fold(byte as u32, shift)));
    let step = |state: u32, byte: &u8| table[usize::from(state as u8 ^ byte)] ^ (state >> 8);
    bytes.iter().fold(state, step)
}

pub(crate) fn path(from: u32, to: u32, ipv6: bool) -> Path {
    let address = |host: u32| match ipv6 {
        true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16),
        false => Ipv4Addr::new(192, 0, 2, host as u8).to_ipv6_mapped(),
    };
    Path {
        source: address(from),
        destination: address(to),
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
    let mut bytes = vec![0; header.size(payload)];
    let room = header.emit(payload, &mut bytes).expect("it has that size");
    assert_eq!(room.len(), payload);
    bytes
}

/// `damage` is done before the ICRC is computed.
pub(crate) fn wrap(path: &Path, transport: &[u8], damage: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let mut packet = vec![0; envelope::size(path, transport.len())];
    let port = envelope::source_port(path.flow_label, 2, 3);
    let room = envelope::address(&mut packet, path, port, 1).expect("it has that size");
    room.copy_from_slice(transport);
    damage(&mut packet);
    // One that is too short has no ICRC.
    let _ = envelope::seal(&mut packet, crc);
    packet
}

/// Does what a congested switch would.
pub(super) fn mark_if(congested: bool, packet: &mut [u8]) {
    if congested {
        packet[1] |= if packet[0] >> 4 == 6 { 0x30 } else { 0x03 };
    }
}
