// SPDX-License-Identifier: GPL-2.0

//! The responder's record of the latest reads and atomics, and the sending of their responses.

use super::context::QpContext;
use super::tx_budget::{TxBudget, Unsent};
use crate::packet::{Body, Place, Range};
use crate::{Access, Heap, Host, Path, Psn, QpInit, QpType, Transmit, MAX_RD_ATOMIC};
use rgni_util::{add, must, sub, Storage};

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
}

pub(super) struct Resources<M: Heap> {
    records: M::Vec<Record>,
    /// The number of records ever made.
    made: u64,
    /// None before this one has anything to send.
    sending: u64,
}

impl<M: Heap> Resources<M> {
    pub(super) fn new(init: &QpInit) -> Option<Self> {
        let capacity = if init.qp_type == QpType::Rc {
            MAX_RD_ATOMIC.into()
        } else {
            0
        };
        let unused = Record {
            reply: Reply::EMPTY,
            first: Psn::default(),
            packets: 0,
            messages: 0,
            start: 0,
            next: 0,
            end: 0,
            answered: true,
        };
        Some(Self {
            records: Storage::filled(capacity, || unused).ok()?,
            made: 0,
            sending: 0,
        })
    }

    pub(super) fn footprint(&self) -> usize {
        core::mem::size_of_val(&*self.records)
    }

    pub(super) fn clear(&mut self) {
        (self.made, self.sending) = (0, 0);
    }

    pub(super) fn is_sending(&self) -> bool {
        self.sending != self.made
    }

    fn record(&mut self, number: u64) -> Option<&mut Record> {
        must!(self
            .records
            .get_mut(number.checked_rem(MAX_RD_ATOMIC.into())? as usize))
    }

    /// Whether a new record would not replace one that was never answered.
    pub(super) fn has_room(&mut self) -> bool {
        self.made < MAX_RD_ATOMIC.into()
            || self.record(self.made).is_some_and(|oldest| oldest.answered)
    }

    pub(super) fn push(&mut self, reply: Reply, first: Psn, packets: u32, messages: u32) {
        if let Some(record) = self.record(self.made) {
            let (start, next, end, answered) = (0, 0, packets, false);
            *record = Record {
                reply,
                first,
                packets,
                messages,
                start,
                next,
                end,
                answered,
            };
            self.made = add!(self.made, 1);
            self.sending = self
                .sending
                .max(self.made.saturating_sub(MAX_RD_ATOMIC.into()));
        }
    }

    /// Sends up to `packets` responses again, from `psn` on, if their request is remembered.
    pub(super) fn repeat(&mut self, psn: Psn, packets: u32) {
        for number in (self.made.saturating_sub(MAX_RD_ATOMIC.into())..self.made).rev() {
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
        path: &Path,
    ) -> Result<(), (Unsent, Psn)> {
        let (host, mtu) = (context.host, context.attributes.mtu);
        while self.is_sending() {
            let Some(record) = self
                .record(self.sending)
                .filter(|record| record.next < record.end)
            else {
                self.sending = add!(self.sending, 1);
                continue;
            };
            let (index, messages) = (record.next, record.messages);
            let (psn, after) = (record.first.plus(index), add!(index, 1));
            let sent = match record.reply {
                Reply::Original(original) => {
                    let header = context.header(psn, Body::AtomicResponse { original, messages });
                    tx.send(host, path, &header, 0, |_| Ok(()))
                }
                Reply::Memory(range) => {
                    let place = Place {
                        first: index == record.start,
                        last: after == record.end,
                    };
                    let header = context.header(psn, Body::ReadResponse { place, messages });
                    let offset = mtu.span(index);
                    let length = sub!(range.length, offset).min(mtu.bytes());
                    tx.send(host, path, &header, length, |to| match length {
                        0 => Ok(()),
                        _ => to.append_memory(
                            range.remote.plus(offset),
                            Access::REMOTE_READ,
                            length as usize,
                        ),
                    })
                }
            };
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
