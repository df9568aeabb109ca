// SPDX-License-Identifier: GPL-2.0

//! What surrounds the transport headers: IP and UDP before them, and the ICRC at the end.
//!
//! The ICRC covers the IP header with its ID, so that header is made here and not by the IP stack.

mod icrc;
mod opened;
mod template;

pub use icrc::Icrc;
pub use opened::{recipient, Damage, IpHeader, Opened, Recipient};
pub use template::{Headers, Template};

use crate::Path;
use core::net::{Ipv4Addr, Ipv6Addr};

const IPV4: usize = 20;
const IPV6: usize = 40;
const UDP: usize = 8;
/// The bytes of the ICRC.
pub const ICRC: usize = 4;
/// The bits of the traffic class that are ECN's.
pub const ECN: u8 = 3;
const PROTOCOL_UDP: u8 = 17;

/// Feeds bytes to Ethernet's CRC-32, with no inversion at either end, as `crc32_le` does.
pub type Crc = fn(u32, &[u8]) -> u32;

/// The prefix of a received datagram: the IP header, right-aligned.
pub type Prefix = [u8; IPV6];

#[inline]
fn ipv4_ends(path: &Path) -> Option<(Ipv4Addr, Ipv4Addr)> {
    path.source
        .to_ipv4_mapped()
        .zip(path.destination.to_ipv4_mapped())
}

/// Whether packets on `path` are IPv6.
#[inline]
pub fn is_ipv6(path: &Path) -> bool {
    ipv4_ends(path).is_none()
}

/// The Ethernet address of a multicast group; `None` for any other address.
#[inline]
pub fn multicast_mac(address: Ipv6Addr) -> Option<[u8; 6]> {
    let [.., a, b, c, d] = address.octets();
    match address.to_ipv4_mapped() {
        Some(ipv4) => ipv4.is_multicast().then_some([1, 0, 0x5e, b & 0x7f, c, d]),
        None => address.is_multicast().then_some([0x33, 0x33, a, b, c, d]),
    }
}

/// The path as a QP or an AH keeps it, unless its ends are of different IP versions. A group's
/// Ethernet address follows from its IP address, whatever the caller gave.
pub fn checked_path(path: Path) -> Option<Path> {
    let is_ipv4 = |address: Ipv6Addr| address.to_ipv4_mapped().is_some();
    (is_ipv4(path.source) == is_ipv4(path.destination)).then(|| Path {
        mac: multicast_mac(path.destination).unwrap_or(path.mac),
        ..path
    })
}

/// Whether a packet that IPsec has made too long for the link may be fragmented. In transport mode
/// over IPv4 that would change the flags of the header that the ICRC covers.
#[inline]
pub fn may_fragment_under_ipsec(path: &Path, tunnel_mode: bool) -> bool {
    tunnel_mode || is_ipv6(path)
}

/// The bytes of IP and UDP before the transport headers.
#[inline]
pub fn size_before(path: &Path) -> usize {
    if is_ipv6(path) {
        IPV6 + UDP
    } else {
        IPV4 + UDP
    }
}

/// The UDP source port of a flow, as the RDMA core and adapters derive it.
#[inline]
pub fn source_port(flow_label: u32, from: u32, to: u32) -> u16 {
    let product = u64::from(from).wrapping_mul(to.into());
    let mixed = product ^ (product >> 20);
    let label = match flow_label {
        0 => (mixed ^ (mixed >> 40)) as u32,
        given => given,
    };
    ((label & 0x3fff) ^ ((label & 0xf_c000) >> 14)) as u16 | 0xc000
}
