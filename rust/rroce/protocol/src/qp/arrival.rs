// SPDX-License-Identifier: GPL-2.0

//! What the requester and the responder take in: a packet, a record, or a run of them.

use crate::envelope::IpHeader;
use crate::packet::{Body, Header, Place};
use crate::position::Position;
use crate::{Bytes, Mtu};

#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival<'a> {
    pub(super) ip: IpHeader<'a>,
    /// The VLAN that it came on.
    pub(super) vlan: Option<u16>,
    pub(super) header: Header,
    /// The bytes of the packet at its PSN that lie before its payload.
    pub(super) offset: u32,
    /// Its payload need not be that of one packet.
    pub(super) any_size: bool,
    /// Without the padding.
    pub(super) payload: Bytes<'a>,
}

impl Arrival<'_> {
    #[inline]
    pub(super) fn start(&self) -> Position {
        Position {
            psn: self.header.psn,
            offset: self.offset,
        }
    }

    /// Where the next one starts.
    #[inline]
    pub(super) fn end(&self, mtu: Mtu) -> Position {
        let (psn, length) = (self.header.psn, self.payload.len() as u32);
        match (self.header.body, self.header.body.place()) {
            (_, Some(place)) if self.any_size && length != 0 => {
                let end = self.start().plus(length, mtu);
                if place.last {
                    end.round_up().into()
                } else {
                    end
                }
            }
            (Body::Read(range), _) => psn.plus(mtu.packets(range.length)).into(),
            _ => psn.plus(1).into(),
        }
    }

    /// Whether the size of its payload suits its place.
    #[inline]
    pub(super) fn has_right_size(&self, mtu: Mtu) -> bool {
        let (size, mtu) = (self.payload.len(), mtu.bytes() as usize);
        match self.header.body.place() {
            None | Some(Place::ONLY) if size == 0 => true,
            Some(_) if self.any_size => size != 0,
            Some(Place { last: false, .. }) => size == mtu,
            _ => (1..=mtu).contains(&size),
        }
    }

    /// Its rest, if it starts before `here` and ends after that.
    #[inline]
    pub(super) fn rest_from(&self, here: Position, mtu: Mtu) -> Option<Self> {
        (self.start().is_behind(here) && self.has_right_size(mtu)).then_some(())?;
        let last = self.header.body.place()?.last;
        let known = usize::try_from(here.since(self.start(), mtu)).ok()?;
        let payload = self.payload.skip(known).filter(|rest| !rest.is_empty())?;
        Some(Self {
            header: Header {
                psn: here.psn,
                body: self.header.body.part(Place { first: false, last }),
                ..self.header
            },
            offset: here.offset,
            any_size: true,
            payload,
            ..*self
        })
    }
}
