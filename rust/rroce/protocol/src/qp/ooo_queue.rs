// SPDX-License-Identifier: GPL-2.0

//! Copies of the packets that came after a gap, so that only the gap has to be sent again.

use super::arrival::Arrival;
use super::context::QpContext;
use crate::packet::{Header, LONGEST_HEADERS};
use crate::position::Position;
use crate::{Heap, Host, Mtu, Psn};
use rgni_util::{add, must, Instant, SortedMap, Span};

/// A peer that has not filled the gap by then may never, and others need the memory.
const LIFETIME: Span = Span::secs(1);
/// Other QPs need copies too, and the packet that fills the gap has all these executed at once.
pub(super) const MOST_COPIES: u32 = 1024;
/// A key has an offset in its low bits.
const OFFSET_BITS: u32 = 12;

pub(super) struct OooQueue<M: Heap> {
    /// PSNs wrap, so the keys go on counting where they do.
    copies: M::PacketCopies,
    /// The PSN that was last due, and its key.
    origin: (Psn, u64),
    /// The least key, which every packet asks for.
    least: Option<u64>,
    /// Records can be much shorter than packets, so their distance does not limit their number.
    count: u32,
    expires: Instant,
}

/// A packet that has been taken out again, with its offset.
pub(super) struct Kept<M: Heap>(M::PacketCopy, u32);

impl<M: Heap> Kept<M> {
    /// Its part from `here` on, if it reaches beyond that, as if it had come with `latest`.
    pub(super) fn arrival<'a>(
        &'a self,
        latest: &Arrival<'a>,
        here: Position,
        mtu: Mtu,
    ) -> Option<Arrival<'a>> {
        // The copy has no padding, and its header says so.
        let headers = must!(self.0.get(..self.0.len() & !3))?;
        let (header, _) = must!(Header::parse(headers.into()))?;
        let arrival = Arrival {
            header,
            offset: self.1,
            any_size: true,
            payload: must!(self.0.get(header.size_alone()..))?.into(),
            ..*latest
        };
        match arrival.start().is_behind(here) {
            true => arrival.rest_from(here, mtu),
            false => Some(arrival),
        }
    }
}

impl<M: Heap> OooQueue<M> {
    pub(super) fn new() -> Self {
        Self {
            copies: Default::default(),
            origin: Default::default(),
            least: None,
            count: 0,
            expires: Instant::NEVER,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.least.is_none()
    }

    fn key(&self, position: Position) -> u64 {
        let (origin, key) = self.origin;
        let packets = u64::from(position.psn.since(origin));
        add!(key, (packets << OFFSET_BITS) | u64::from(position.offset))
    }

    /// Keeps a packet, if it fits the path, is near the one that is due and there is memory.
    pub(super) fn keep(
        &mut self,
        context: &QpContext<'_, impl Host>,
        due: Psn,
        arrival: &Arrival<'_>,
    ) -> Option<()> {
        let (init, mtu) = (context.init, context.attributes.mtu);
        let near = arrival.header.psn.since(due) < init.window_at(mtu).min(MOST_COPIES);
        let has_room = near && self.count < MOST_COPIES;
        (init.fast_recovery && has_room && arrival.has_right_size(mtu)).then_some(())?;
        let mut headers = [0; LONGEST_HEADERS];
        let headers = must!(arrival.header.emit(0, &mut headers))?;
        let copy = M::packet_copy(headers, arrival.payload)?;
        if self.is_empty() {
            self.expires = context.now.after(LIFETIME);
        }
        self.origin = (due, self.key(due.into()));
        let key = self.key(arrival.start());
        // Of two that start alike, the longer has all that the other has.
        let copy = match self.copies.remove(key) {
            Some(old) => {
                self.count = self.count.saturating_sub(1);
                core::cmp::max_by_key(old, copy, |copy| copy.len())
            }
            None => copy,
        };
        let kept = self.copies.insert(key, copy);
        self.count = add!(self.count, kept.is_ok().into());
        self.least = self.copies.first();
        kept.ok()
    }

    /// Where the first packet starts, or `due` if that is later.
    #[inline]
    pub(super) fn first(&self, due: Position) -> Option<Position> {
        let least = self.least?;
        if least <= self.key(due) {
            return Some(due);
        }
        let distance = least.abs_diff(self.key(due.psn.into()));
        Some(Position {
            psn: due.psn.plus((distance >> OFFSET_BITS) as u32),
            offset: offset_in(distance),
        })
    }

    /// Takes out the first packet.
    pub(super) fn take(&mut self, now: Instant) -> Option<Kept<M>> {
        self.expires = self.expires.max(now.after(LIFETIME));
        let key = must!(self.least)?;
        let copy = must!(self.copies.remove(key));
        (self.least, self.count) = (self.copies.first(), self.count.saturating_sub(1));
        Some(Kept(copy?, offset_in(key)))
    }

    pub(super) fn clear(&mut self) {
        if !self.is_empty() {
            *self = Self::new();
        }
    }

    /// Drops the packets if they have waited too long. Returns when to call again.
    pub(super) fn expire(&mut self, now: Instant) -> Instant {
        if now >= self.expires {
            self.clear();
        }
        self.expires()
    }

    pub(super) fn expires(&self) -> Instant {
        self.least.map_or(Instant::NEVER, |_| self.expires)
    }
}

fn offset_in(key: u64) -> u32 {
    key as u32 & !(u32::MAX << OFFSET_BITS)
}
