// SPDX-License-Identifier: GPL-2.0

//! The ICRC, with one call of the CRC for each piece of a packet's payload.
//!
//! A CRC is linear, so each bit of the headers has a fixed effect on its state. The packets of a
//! flow differ in few of them, and the state after one's headers follows from that of the last.

use super::{Crc, IpHeader, IPV4, IPV6, UDP};
use crate::Pieces;

const POLYNOMIAL: u32 = 0xedb8_8320;
/// The CRC's state after the eight bytes of ones that stand for InfiniBand's link header.
pub(super) const SEED: u32 = 0xdebb_20e3;
/// The BTH's byte of congestion bits.
const BTH_VARIANT: usize = 4;

/// The effects of a field's bits on the state at the end of the UDP header.
struct Field([u32; 16]);

#[allow(clippy::arithmetic_side_effects, clippy::indexing_slicing)]
impl Field {
    /// One of two bytes, that starts so many before there. The CRC also runs backwards.
    const fn at(distance: isize) -> Self {
        let (mut effects, mut bit) = ([0; 16], 0);
        while bit < 16 {
            let (mut state, mut shifts) = ((1u16 << bit).swap_bytes() as u32, 8 * distance);
            while shifts > 0 {
                (state, shifts) = ((state >> 1) ^ ((state & 1) * POLYNOMIAL), shifts - 1);
            }
            while shifts < 0 {
                let low = state >> 31;
                (state, shifts) = (((state ^ (low * POLYNOMIAL)) << 1) | low, shifts + 1);
            }
            (effects[bit], bit) = (state, bit + 1);
        }
        Self(effects)
    }

    #[inline]
    const fn effect(&self, mut changed: u16) -> u32 {
        let mut effect = 0;
        while changed != 0 {
            effect ^= self.0[changed.trailing_zeros() as usize % 16];
            changed &= changed.wrapping_sub(1);
        }
        effect
    }
}

static IPV4_LENGTH: Field = Field::at((IPV4 + UDP - 2) as isize);
static IPV4_ID: Field = Field::at((IPV4 + UDP - 4) as isize);
static IPV6_LENGTH: Field = Field::at((IPV6 + UDP - 4) as isize);
static UDP_LENGTH: Field = Field::at(4);
/// The variant byte is its low one.
static BTH_WORD: Field = Field::at(1 - BTH_VARIANT as isize);
const BTH_ONES: u32 = Field::at(1 - BTH_VARIANT as isize).effect(0xff);

/// The fields of the headers that differ between the packets of a flow. IPv6 has no ID.
#[derive(Clone, Copy, Default)]
pub(super) struct Variants {
    pub(super) ip_length: u16,
    pub(super) id: u16,
    pub(super) udp_length: u16,
}

/// IP and UDP with their [`Variants`] as zero, and as all ones what a router may change.
type Invariants = [u8; IPV6 + UDP];

#[inline]
fn split(ip: IpHeader<'_>, udp: &[u8; UDP]) -> (Invariants, Variants) {
    let (mut all, [a, b, c, d, high, low, ..]) = ([0; IPV6 + UDP], *udp);
    let (udp, udp_length) = (
        [a, b, c, d, 0, 0, 0xff, 0xff],
        u16::from_be_bytes([high, low]),
    );
    let (ip_length, id) = match ip {
        IpHeader::V4(ip) => {
            all[..IPV4].copy_from_slice(ip);
            all[IPV4..IPV4 + UDP].copy_from_slice(&udp);
            all[1..6].copy_from_slice(&[0xff, 0, 0, 0, 0]);
            (all[8], all[10], all[11]) = (0xff, 0xff, 0xff);
            ([ip[2], ip[3]], [ip[4], ip[5]])
        }
        IpHeader::V6(ip) => {
            all[..IPV6].copy_from_slice(ip);
            all[IPV6..].copy_from_slice(&udp);
            all[..6].copy_from_slice(&[0x6f, 0xff, 0xff, 0xff, 0, 0]);
            all[7] = 0xff;
            ([ip[4], ip[5]], [0; 2])
        }
    };
    let variants = Variants {
        ip_length: u16::from_be_bytes(ip_length),
        id: u16::from_be_bytes(id),
        udp_length,
    };
    (all, variants)
}

/// Computes the ICRCs of packets, fastest if they are of one flow.
#[derive(Clone, Copy)]
pub struct Icrc {
    crc: Crc,
    /// As words, which compare faster. Zero before the first packet.
    flow: [u64; 6],
    /// The headers of the latest packet, and the state after those.
    latest: Variants,
    state: u32,
    is_ipv6: bool,
}

impl Icrc {
    /// One that has seen no packet.
    #[inline]
    pub fn new(crc: Crc) -> Self {
        Self {
            crc,
            flow: [0; 6],
            latest: Variants::default(),
            state: 0,
            is_ipv6: false,
        }
    }

    /// Turns to the flow of these headers. Returns their variants, and whether it had that flow.
    #[inline]
    pub(super) fn enter(&mut self, ip: IpHeader<'_>, udp: &[u8; UDP]) -> (Variants, bool) {
        let (invariants, variants) = split(ip, udp);
        let mut changed = 0;
        for (word, bytes) in self.flow.iter_mut().zip(invariants.chunks_exact(8)) {
            let new = bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes);
            changed |= core::mem::replace(word, new) ^ new;
        }
        if changed != 0 {
            (self.is_ipv6, self.latest) = (ip.is_ipv6(), Variants::default());
            self.state = match self.is_ipv6 {
                true => (self.crc)(SEED, &invariants),
                false => (self.crc)(SEED, &invariants[..IPV4 + UDP]),
            };
        }
        (variants, changed == 0)
    }

    /// That of a packet of its flow with these bytes after the UDP header, if they reach into the
    /// BTH.
    #[inline]
    pub(super) fn of(&mut self, new: Variants, payload: Pieces<'_, '_>) -> Option<u32> {
        let old = core::mem::replace(&mut self.latest, new);
        let ip_length = if self.is_ipv6 {
            &IPV6_LENGTH
        } else {
            &IPV4_LENGTH
        };
        self.state ^= ip_length.effect(old.ip_length ^ new.ip_length)
            ^ IPV4_ID.effect(old.id ^ new.id)
            ^ UDP_LENGTH.effect(old.udp_length ^ new.udp_length);
        let [.., variant] = payload.start::<{ BTH_VARIANT + 1 }>()?;
        let mut state = self.state ^ BTH_ONES ^ BTH_WORD.effect(variant.into());
        payload.try_each(|_, piece| {
            state = (self.crc)(state, piece);
            Some(())
        })?;
        Some(!state)
    }

    /// That of these bytes of a UDP packet, whose head has both its headers.
    pub fn of_packet(&mut self, head: &[u8], rest: &[&[u8]]) -> Option<u32> {
        let (ip, udp, payload) = IpHeader::split(head, rest)?;
        let (variants, _) = self.enter(ip, udp);
        self.of(variants, payload)
    }
}
