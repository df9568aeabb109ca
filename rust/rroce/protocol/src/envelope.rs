// SPDX-License-Identifier: GPL-2.0

//! What surrounds the transport headers: IP and UDP before them, and the ICRC at the end.
//!
//! The ICRC covers the IP header with its ID, so that header is made here and not by the IP stack.

use crate::cursor::{get, put, set};
use crate::{Bytes, Path, PORT};
use core::net::{Ipv4Addr, Ipv6Addr};
use rgni_util::add;

const IPV4: usize = 20;
const IPV6: usize = 40;
const UDP: usize = 8;
const ICRC: usize = 4;
/// The bits of the traffic class that are ECN's.
pub const ECN: u8 = 3;
const PROTOCOL_UDP: u8 = 17;
/// The CRC's state after the eight bytes of ones that stand for InfiniBand's link header.
const SEED: u32 = 0xdebb_20e3;

/// Its state after any bytes and their right CRC.
const RESIDUE: u32 = SEED;
/// IPv6, UDP, the BTH and an atomic's.
pub const LONGEST_HEADERS: usize = IPV6 + UDP + 12 + 28;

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

/// The same path, for packets that the network may mark instead of dropping them.
#[inline]
pub fn markable(path: &Path) -> Path {
    Path {
        traffic_class: path.traffic_class & !ECN | 2,
        ..*path
    }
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

/// The size of an IP packet with `transport` bytes between its UDP header and its ICRC.
#[inline]
pub fn size(path: &Path, transport: usize) -> usize {
    add!(add!(transport, size_before(path)), ICRC)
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

#[inline]
fn ipv4_checksum(header: &[u8; IPV4]) -> u16 {
    let words = header.chunks_exact(2).filter_map(|word| get(word, 0));
    let sum = words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(word));
        sum.wrapping_add(carry.into())
    });
    !sum
}

/// Writes the IP and UDP headers of a packet of [`size`] bytes. Returns the transport's room.
#[inline]
pub fn address<'a>(packet: &'a mut [u8], path: &Path, port: u16, id: u16) -> Option<&'a mut [u8]> {
    let total = u16::try_from(packet.len()).ok()?;
    let (udp_length, mut room) = if let Some((source, destination)) = ipv4_ends(path) {
        let (header, rest) = packet.split_first_chunk_mut::<IPV4>()?;
        let room = &mut header.as_mut_slice();
        put(room, [0x45, path.traffic_class])?;
        put(room, total.to_be_bytes())?;
        put(room, id.to_be_bytes())?;
        // Don't fragment.
        put(room, [0x40, 0, path.hop_limit, PROTOCOL_UDP, 0, 0])?;
        put(room, source.octets())?;
        put(room, destination.octets())?;
        let checksum = ipv4_checksum(header);
        set(header, 10, checksum.to_be_bytes())?;
        (total.checked_sub(IPV4 as u16)?, rest)
    } else {
        let (mut room, length) = (packet, total.checked_sub(IPV6 as u16)?);
        let word = (6 << 28) | (u32::from(path.traffic_class) << 20) | path.flow_label & 0xf_ffff;
        put(&mut room, word.to_be_bytes())?;
        put(&mut room, length.to_be_bytes())?;
        put(&mut room, [PROTOCOL_UDP, path.hop_limit])?;
        put(&mut room, path.source.octets())?;
        put(&mut room, path.destination.octets())?;
        (length, room)
    };
    put(&mut room, port.to_be_bytes())?;
    put(&mut room, PORT.to_be_bytes())?;
    put(&mut room, udp_length.to_be_bytes())?;
    // The ICRC stands in for UDP's checksum.
    put(&mut room, [0, 0])?;
    Some(room.split_last_chunk_mut::<ICRC>()?.0)
}

/// The CRC's state after the first `length` bytes of a packet. Fields that a router may change
/// count as all ones, and are so meanwhile, since one call of the CRC costs less than two.
#[inline]
fn start_icrc(packet: &mut [u8], length: usize, crc: Crc) -> Option<u32> {
    // The last of them is the BTH's byte of congestion bits.
    fn masked<const N: usize>(
        packet: &mut [u8],
        ones: [(usize, u8); N],
        length: usize,
        crc: Crc,
    ) -> Option<u32> {
        let (packet, mut old) = (packet.get_mut(..length)?, [0; N]);
        packet.get(ones.last()?.0)?;
        for ((at, bits), old) in ones.iter().zip(&mut old) {
            let byte = packet.get_mut(*at)?;
            (*old, *byte) = (*byte, *byte | bits);
        }
        let state = crc(SEED, packet);
        for ((at, _), old) in ones.iter().zip(old) {
            *packet.get_mut(*at)? = old;
        }
        Some(state)
    }

    const ALL: u8 = 0xff;
    if packet.first()? >> 4 == 6 {
        let ones = [
            (0, 0x0f),
            (1, ALL),
            (2, ALL),
            (3, ALL),
            (7, ALL),
            (46, ALL),
            (47, ALL),
            (52, ALL),
        ];
        masked(packet, ones, length, crc)
    } else {
        let ones = [
            (1, ALL),
            (8, ALL),
            (10, ALL),
            (11, ALL),
            (26, ALL),
            (27, ALL),
            (32, ALL),
        ];
        masked(packet, ones, length, crc)
    }
}

/// Writes the ICRC of a packet that is otherwise complete.
#[inline]
pub fn seal(packet: &mut [u8], crc: Crc) -> Option<()> {
    let length = packet.len().checked_sub(ICRC)?;
    let state = start_icrc(packet, length, crc)?;
    set(packet, length, (!state).to_le_bytes())
}

/// A received IP packet whose ICRC is right.
#[derive(Clone, Copy, Debug)]
pub struct Opened<'a> {
    /// The sender's address, as a GID.
    pub source: Ipv6Addr,
    /// Ours, or a group's.
    pub destination: Ipv6Addr,
    /// What lies between the UDP header and the ICRC.
    pub transport: Bytes<'a>,
    ip: &'a [u8],
}

/// Why an IP packet was not opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// It is too short, or has IP options or extension headers.
    Malformed,
    /// Its ICRC is wrong.
    Icrc,
}

impl<'a> Opened<'a> {
    /// Checks a UDP packet, from its IP header on. `head` has all its headers, and stays as it is.
    #[inline]
    pub fn new(head: &'a mut [u8], rest: &'a [&'a [u8]], crc: Crc) -> Result<Self, Damage> {
        let mut state = start_icrc(head, head.len(), crc).ok_or(Damage::Malformed)?;
        for piece in rest {
            state = crc(state, piece);
        }
        let opened = Self::split(Bytes::new(head, rest)).ok_or(Damage::Malformed)?;
        (state == RESIDUE).then_some(opened).ok_or(Damage::Icrc)
    }

    #[inline]
    fn split(all: Bytes<'a>) -> Option<Self> {
        let packet = all.first;
        let mapped = |at| get::<4>(packet, at).map(|bytes| Ipv4Addr::from(bytes).to_ipv6_mapped());
        let whole = |at| get::<16>(packet, at).map(Ipv6Addr::from);
        let (size, source, destination) = match *packet.first()? {
            0x45 => (IPV4, mapped(12)?, mapped(16)?),
            0x60..=0x6f if *packet.get(6)? == PROTOCOL_UDP => (IPV6, whole(8)?, whole(24)?),
            _ => return None,
        };
        // Else an IPv6 packet could pass for one from an IPv4 peer.
        if size == IPV6 && source.to_ipv4_mapped().is_some() {
            return None;
        }
        Some(Self {
            source,
            destination,
            transport: all.trim(add!(size, UDP), ICRC)?,
            ip: packet.get(..size)?,
        })
    }

    /// Whether it is IPv6.
    #[inline]
    pub fn is_ipv6(&self) -> bool {
        self.ip.len() == IPV6
    }

    /// Whether the network has marked it for congestion.
    #[inline]
    pub fn is_marked(&self) -> bool {
        let shift = if self.is_ipv6() { 4 } else { 0 };
        self.ip
            .get(1)
            .is_some_and(|byte| (byte >> shift) & ECN == ECN)
    }

    /// What a datagram's receiver finds before the payload.
    pub fn prefix(&self) -> Prefix {
        let mut prefix = [0; IPV6];
        let pairs = prefix.iter_mut().rev().zip(self.ip.iter().rev());
        pairs.for_each(|(to, from)| *to = *from);
        prefix
    }
}
