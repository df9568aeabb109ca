// SPDX-License-Identifier: GPL-2.0

//! The envelope of a flow's packets, which differ only in their length and their IPv4 ID.

use super::icrc::Variants;
use super::{ipv4_ends, Crc, Icrc, IpHeader, ECN, ICRC, IPV4, IPV6, PROTOCOL_UDP, UDP};
use crate::cursor::{get, put, set};
use crate::{Path, PORT};

const ECN_CAPABLE: u8 = 2;

/// The IP and UDP headers of one packet.
#[derive(Clone, Copy)]
pub struct Headers([u8; IPV6 + UDP]);

impl Headers {
    #[inline]
    fn is_ipv6(&self) -> bool {
        self.0[0] >> 4 == 6
    }

    /// Their bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self.is_ipv6() {
            true => &self.0,
            false => &self.0[..IPV4 + UDP],
        }
    }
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

/// The headers of a flow's packets.
#[derive(Clone, Copy)]
pub struct Template {
    blank: Headers,
    icrc: Icrc,
}

impl Template {
    /// For packets along that path, from that UDP port.
    pub fn new(path: &Path, port: u16, crc: Crc) -> Option<Self> {
        let mut blank = Headers([0; IPV6 + UDP]);
        let room = &mut blank.0.as_mut_slice();
        if let Some((source, destination)) = ipv4_ends(path) {
            put(room, [0x45, path.traffic_class, 0, 0, 0, 0])?;
            // Don't fragment.
            put(room, [0x40, 0, path.hop_limit, PROTOCOL_UDP, 0, 0])?;
            put(room, source.octets())?;
            put(room, destination.octets())?;
        } else {
            let class = u32::from(path.traffic_class) << 20;
            put(
                room,
                ((6 << 28) | class | path.flow_label & 0xf_ffff).to_be_bytes(),
            )?;
            put(room, [0, 0, PROTOCOL_UDP, path.hop_limit])?;
            put(room, path.source.octets())?;
            put(room, path.destination.octets())?;
        }
        // UDP's checksum stays zero, since the ICRC stands in for it.
        put(room, port.to_be_bytes())?;
        put(room, PORT.to_be_bytes())?;
        let (ip, udp) = blank.bytes().split_last_chunk()?;
        let ip = match blank.is_ipv6() {
            true => IpHeader::V6(ip.first_chunk()?),
            false => IpHeader::V4(ip.first_chunk()?),
        };
        let mut icrc = Icrc::new(crc);
        icrc.enter(ip, udp);
        Some(Self { blank, icrc })
    }

    #[inline]
    fn variants(&self, payload: usize, id: u16) -> Option<Variants> {
        let udp_length = u16::try_from(payload).ok()?.checked_add(UDP as u16)?;
        let (ip_length, id) = match self.blank.is_ipv6() {
            true => (udp_length, 0),
            false => (udp_length.checked_add(IPV4 as u16)?, id),
        };
        Some(Variants {
            ip_length,
            id,
            udp_length,
        })
    }

    /// Those before a UDP payload of that size. The network may mark a `markable` packet instead
    /// of dropping it.
    #[inline]
    pub fn headers(&self, payload: usize, id: u16, markable: bool) -> Option<Headers> {
        let (mut headers, variants) = (self.blank, self.variants(payload, id)?);
        let (ipv6, bytes) = (headers.is_ipv6(), &mut headers.0);
        if markable {
            let shift = if ipv6 { 4 } else { 0 };
            bytes[1] = bytes[1] & !(ECN << shift) | (ECN_CAPABLE << shift);
        }
        if ipv6 {
            set(bytes, 4, variants.ip_length.to_be_bytes())?;
            set(bytes, IPV6 + 4, variants.udp_length.to_be_bytes())?;
        } else {
            set(bytes, 2, variants.ip_length.to_be_bytes())?;
            set(bytes, 4, id.to_be_bytes())?;
            set(bytes, IPV4 + 4, variants.udp_length.to_be_bytes())?;
            let checksum = ipv4_checksum(bytes.first_chunk()?);
            set(bytes, 10, checksum.to_be_bytes())?;
        }
        Some(headers)
    }

    /// Writes the ICRC at the end of a UDP payload, for the headers that it will get.
    #[inline]
    pub fn seal(&mut self, payload: &mut [u8], id: u16) -> Option<()> {
        let variants = self.variants(payload.len(), id)?;
        let (transport, icrc) = payload.split_last_chunk_mut::<ICRC>()?;
        *icrc = self.icrc.of(variants, (&*transport).into())?.to_le_bytes();
        Some(())
    }
}
