// SPDX-License-Identifier: GPL-2.0

//! The responder's record of the latest reads and atomics, and the sending of their responses.

use super::context::QpContext;
use super::packer::{Run, Source};
use super::tx_budget::{Role, TxBudget, Unsent};
use crate::packet::{Body, Place, Range};
use crate::{Heap, Host, Psn, QpInit, QpType, Transmit, MAX_RD_ATOMIC};
use rgni_util::{add, must, sub, Storage};

/// So many are remembered whatever the QP has promised, for peers that ask for more than that.
const FEWEST_RECORDS: usize = 16;

#[derive(Clone, Copy)]
pub(super) enum Reply {
    /// What is in this range when each packet is sent.
    Memory(Range),
    /// What an atomic found.
    Original(u64),
}

impl Reply {
    pub(super) const EMPTY: Self = Self::Memory(Range {
        remote: crate::RemoteAddr { address: 0, key: 0 },
        length: 0,
    });
}

#[derive(Clone, Copy)]
struct Record {
    reply: Reply,
    first: Psn,
    packets: u32,
    messages: u32,
    /// The packets to send now: all at first, and later those that are asked for again.
    start: u32,
    next: u32,
    end: u32,
    answered: bool,
    repeated: bool,
}

impl Record {
    const UNUSED: Self = Self {
        reply: Reply::EMPTY,
        first: Psn::new(0),
        packets: 0,
        messages: 0,
        start: 0,
        next: 0,
        end: 0,
        answered: true,
        repeated: false,
    };
}

pub(super) struct Resources<M: Heap> {
    /// A power of two of them.
    records: M::Vec<Record>,
    /// The number of records ever made.
    made: u64,
    /// None before this one has anything to send.
    sending: u64,
}

impl<M: Heap> Resources<M> {
    pub(super) fn new(init: &QpInit) -> Option<Self> {
        let capacity = match init.qp_type {
            QpType::Rc => FEWEST_RECORDS,
            _ => 0,
        };
        Some(Self {
            records: Storage::filled(capacity, || Record::UNUSED).ok()?,
            made: 0,
            sending: 0,
        })
    }

    pub(super) fn footprint(&self) -> usize {
        match self.records.is_empty() {
            true => 0,
            false => size_of::<[Record; MAX_RD_ATOMIC as usize]>(),
        }
    }

    pub(super) fn clear(&mut self) {
        (self.made, self.sending) = (0, 0);
    }

    pub(super) fn is_sending(&self) -> bool {
        self.sending != self.made
    }

    fn record(&mut self, number: u64) -> Option<&mut Record> {
        let place = number as usize & self.records.len().wrapping_sub(1);
        must!(self.records.get_mut(place))
    }

    /// The number of the oldest that it has room for.
    fn oldest(&self) -> u64 {
        self.made.saturating_sub(self.records.len() as u64)
    }

    /// Grows, if a new record would replace one that was never answered or one of the latest
    /// `remembered`. Returns whether there is room, or `None` for lack of memory.
    pub(super) fn make_room(&mut self, remembered: u8) -> Option<bool> {
        let capacity = self.records.len();
        let is_answered = self.record(self.made)?.answered;
        if self.made < capacity as u64 || (is_answered && capacity >= remembered.into()) {
            return Some(true);
        }
        if capacity >= MAX_RD_ATOMIC.into() {
            return Some(false);
        }
        let (oldest, larger) = (self.oldest(), add!(capacity, capacity));
        let old = core::mem::replace(&mut self.records, M::array_now(larger, Record::UNUSED)?);
        for number in oldest..self.made {
            *self.record(number)? = *must!(old.get(number as usize & sub!(capacity, 1)))?;
        }
        Some(true)
    }

    pub(super) fn push(&mut self, reply: Reply, first: Psn, packets: u32, messages: u32) {
        if let Some(record) = self.record(self.made) {
            *record = Record {
                reply,
                first,
                packets,
                messages,
                end: packets,
                answered: false,
                ..Record::UNUSED
            };
            self.made = add!(self.made, 1);
            self.sending = self.sending.max(self.oldest());
        }
    }

    /// Sends up to `packets` responses again, from `psn` on, if their request is remembered.
    pub(super) fn repeat(&mut self, psn: Psn, packets: u32) {
        for number in (self.oldest()..self.made).rev() {
            let Some(record) = self.record(number) else {
                return;
            };
            let index = psn.since(record.first);
            if index < record.packets {
                // The rest of a response that is under way is still owed.
                let owed = if record.next < record.end {
                    record.next..record.end
                } else {
                    index..0
                };
                if index <= owed.start {
                    (record.start, record.next) = (index, index);
                }
                record.end = add!(index, packets).min(record.packets).max(owed.end);
                record.repeated = true;
                self.sending = self.sending.min(number);
                return;
            }
        }
    }

    /// Sends what is due, in sequence. On `Denied`, the number is that of the failed packet.
    pub(super) fn send(
        &mut self,
        context: &QpContext<'_, impl Host>,
        tx: &mut TxBudget<'_, impl Transmit>,
    ) -> Result<(), (Unsent, Psn)> {
        let mtu = context.attributes.mtu;
        while self.is_sending() {
            let Some(record) = self
                .record(self.sending)
                .filter(|record| record.next < record.end)
            else {
                self.sending = add!(self.sending, 1);
                continue;
            };
            let (index, messages) = (record.next, record.messages);
            let packets = tx.run_length(context, sub!(record.end, index));
            let (psn, after) = (record.first.plus(index), add!(index, packets));
            let run = match record.reply {
                Reply::Original(original) => {
                    let body = Body::AtomicResponse { original, messages };
                    Run::inline(context.header(psn, body), &[])
                }
                Reply::Memory(range) => {
                    let place = Place {
                        first: index == record.start,
                        last: after == record.end,
                    };
                    let offset = mtu.span(index);
                    Run {
                        header: context.header(psn, Body::ReadResponse { place, messages }),
                        length: sub!(range.length, offset).min(mtu.span(packets)),
                        source: Source::Read(range.remote.plus(offset)),
                    }
                }
            };
            let role = if record.repeated {
                Role::Repeat
            } else {
                Role::New
            };
            let sent = tx.send(context, &run, role);
            if matches!(sent, Err(Unsent::Denied)) && record.answered {
                // A late copy of a request, whose key has rightly ended since.
                record.next = record.end;
                continue;
            }
            sent.map_err(|unsent| (unsent, psn))?;
            record.next = after;
            record.answered |= after == record.packets;
        }
        Ok(())
    }
}
