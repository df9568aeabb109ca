// SPDX-License-Identifier: GPL-2.0

//! The envelope of a packet that has arrived.

use super::icrc::SEED;
use super::{multicast_mac, Icrc, Prefix, ECN, ICRC, IPV4, IPV6, PROTOCOL_UDP, UDP};
use crate::cursor::get;
use crate::extension::Offer;
use crate::{Counter, Pieces, GSI_QPN, MULTICAST_QPN};
use core::net::{Ipv4Addr, Ipv6Addr};

/// The ICRC of any bytes and their right ICRC.
const RESIDUE: u32 = !SEED;

/// Why an IP packet was not opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// It is too short, or has IP options or extension headers.
    Malformed,
    /// Its ICRC is wrong.
    Icrc,
}

/// That of a UDP packet.
#[derive(Clone, Copy, Debug)]
pub enum IpHeader<'a> {
    /// Without options.
    V4(&'a [u8; IPV4]),
    /// Without extension headers.
    V6(&'a [u8; IPV6]),
}

impl<'a> IpHeader<'a> {
    /// A packet's IP header, its UDP header and its UDP payload. `head` must have the first two.
    #[inline]
    pub(super) fn split<'list>(
        head: &'a [u8],
        rest: &'list [&'a [u8]],
    ) -> Option<(Self, &'a [u8; UDP], Pieces<'a, 'list>)> {
        let (ip, after) = match head {
            [0x45, ..] => head
                .split_first_chunk()
                .map(|(ip, after)| (Self::V4(ip), after))?,
            [0x60..=0x6f, _, _, _, _, _, PROTOCOL_UDP, ..] => {
                let (ip, after) = head.split_first_chunk()?;
                // Else it could pass for a packet from an IPv4 peer.
                Self::V6(ip)
                    .ends()
                    .0
                    .to_ipv4_mapped()
                    .is_none()
                    .then_some(())?;
                (Self::V6(ip), after)
            }
            _ => return None,
        };
        let (udp, payload) = after.split_first_chunk()?;
        Some((ip, udp, Pieces::new(payload, rest)))
    }

    #[inline]
    fn bytes(&self) -> &'a [u8] {
        match *self {
            Self::V4(bytes) => bytes,
            Self::V6(bytes) => bytes,
        }
    }

    /// The source and the destination, as GIDs.
    #[inline]
    pub fn ends(&self) -> (Ipv6Addr, Ipv6Addr) {
        match self {
            Self::V4([.., a, b, c, d, e, f, g, h]) => (
                Ipv4Addr::new(*a, *b, *c, *d).to_ipv6_mapped(),
                Ipv4Addr::new(*e, *f, *g, *h).to_ipv6_mapped(),
            ),
            Self::V6(bytes) => {
                let address = |at| get::<16>(*bytes, at).unwrap_or_default().into();
                (address(8), address(24))
            }
        }
    }

    /// Whether it is IPv6.
    #[inline]
    pub fn is_ipv6(&self) -> bool {
        matches!(self, Self::V6(_))
    }

    /// Whether the network has marked it for congestion.
    #[inline]
    pub fn is_marked(&self) -> bool {
        match self {
            Self::V4(bytes) => bytes[1] & ECN == ECN,
            Self::V6(bytes) => (bytes[1] >> 4) & ECN == ECN,
        }
    }

    /// What a datagram's receiver finds before the payload.
    pub fn prefix(&self) -> Prefix {
        let mut prefix = [0; IPV6];
        let pairs = prefix.iter_mut().rev().zip(self.bytes().iter().rev());
        pairs.for_each(|(to, from)| *to = *from);
        prefix
    }
}

/// A received IP packet whose ICRC is right.
#[derive(Clone, Copy, Debug)]
pub struct Opened<'a, 'list> {
    /// Its IP header.
    pub ip: IpHeader<'a>,
    /// What lies between the UDP header and the ICRC.
    pub transport: Pieces<'a, 'list>,
    /// It has the addresses and ports of the packet that was checked before it.
    pub follows: bool,
}

impl<'a, 'list> Opened<'a, 'list> {
    /// Checks a UDP packet, whose head has its IP and UDP headers.
    #[inline]
    pub fn new(head: &'a [u8], rest: &'list [&'a [u8]], icrc: &mut Icrc) -> Result<Self, Damage> {
        let (ip, udp, payload) = IpHeader::split(head, rest).ok_or(Damage::Malformed)?;
        let (variants, follows) = icrc.enter(ip, udp);
        if icrc.of(variants, payload).ok_or(Damage::Malformed)? != RESIDUE {
            return Err(Damage::Icrc);
        }
        let transport = payload
            .len()
            .checked_sub(ICRC)
            .and_then(|len| payload.take(len));
        Ok(Self {
            ip,
            transport: transport.ok_or(Damage::Malformed)?,
            follows,
        })
    }
}

impl From<Damage> for Counter {
    fn from(damage: Damage) -> Self {
        match damage {
            Damage::Malformed => Self::Malformed,
            Damage::Icrc => Self::BadIcrc,
        }
    }
}

/// Whom a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient {
    /// The QP with that number.
    Qp(u32),
    /// The members of a multicast group.
    Group(Ipv6Addr),
}

impl Recipient {
    /// Its number, if it is a QP.
    #[inline]
    pub fn qp(self) -> Option<u32> {
        match self {
            Self::Qp(number) => Some(number),
            Self::Group(_) => None,
        }
    }
}

/// Whom a packet claims to be for, before it is opened.
#[inline]
pub fn recipient(head: &[u8], rest: &[&[u8]]) -> Option<Recipient> {
    let (ip, _, payload) = IpHeader::split(head, rest)?;
    let ([.., a, b, c], destination) = (payload.start::<8>()?, ip.ends().1);
    let number = u32::from_be_bytes([0, a, b, c]);
    match (multicast_mac(destination), number) {
        (Some(_), MULTICAST_QPN) => Some(Recipient::Group(destination)),
        (Some(_), _) => None,
        (None, GSI_QPN) => {
            let offer = payload.trim(0, ICRC).and_then(Offer::find);
            Some(Recipient::Qp(offer.map_or(number, |offer| offer.to)))
        }
        (None, _) => Some(Recipient::Qp(number)),
    }
}
