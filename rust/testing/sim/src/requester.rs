// SPDX-License-Identifier: GPL-2.0

//! The sending half of a reliable connection: go-back-N, with few retries.

use crate::device::{MrSlot, Operation, Request, SimQp};
use crate::world::{Action, Answer, Ask, Body, Packet, Place, Slice, World, PSN_MASK};
use rgni_hal::{Connection, Failure};
use rgni_util::Span;

const RETRY_AFTER: Span = Span::millis(64);
const RETRIES: u32 = 7;
const NOT_READY_RETRIES: u32 = 3;

/// A long request takes fewer packets than on a real wire, yet enough to be cut short.
pub(crate) fn packets_for(len: u32, mtu: u16) -> u64 {
    len.div_ceil(mtu.into()).clamp(1, 4).into()
}

impl Request {
    /// The offset and length of the bytes in `packet`.
    fn part(&self, packet: u64) -> (u32, u32) {
        let count = self.packets.end - self.packets.start;
        let edge = |packet| (u64::from(self.len) * (packet - self.packets.start) / count) as u32;
        (edge(packet), edge(packet + 1) - edge(packet))
    }

    fn ask(&self, packet: u64, connection: &Connection) -> Body {
        let (offset, len) = self.part(packet);
        let ask = match &self.operation {
            Operation::Send(_, message, key) => {
                Ask::Send(message[offset as usize..][..len as usize].to_vec(), *key)
            }
            Operation::Write(dma, remote) => Ask::Write(dma.part(offset, len).read(), *remote),
            Operation::Read(_, remote) => Ask::Read(*remote),
            Operation::Atomic(_, word, verb) => Ask::Atomic(*word, *verb),
            _ => unreachable!("local work takes no packet"),
        };
        let slice = Slice {
            offset,
            len,
            total: self.len,
            mtu: connection.mtu,
            reads: connection.reads,
        };
        Body::Ask(slice, ask)
    }
}

impl World {
    pub(crate) fn qp_id(&mut self, place: Place) -> Option<&mut SimQp> {
        let device = self.devices.get(place.device).ok()?;
        device.qps.get(place.qp_id).ok()
    }

    /// Starts the work that was rung. Local work runs without waiting for earlier answers.
    pub(crate) fn transmit(&mut self, place: Place) -> Option<()> {
        let device = self.devices.get(place.device).ok()?;
        let qp_id = device.qps.get(place.qp_id).ok()?;
        let connection = qp_id.connection?;
        let mut packets = Vec::new();
        let mut failure = qp_id.broken.then_some(Failure::Flushed);
        for request in qp_id.requests.iter_mut() {
            if !request.rung || failure.is_some() {
                break;
            }
            let first_time = !std::mem::replace(&mut request.started, true);
            match &mut request.operation {
                Operation::Register(mr_id, window) if first_time => {
                    match device.regions.get(mr_id.0) {
                        Ok(mr_id) if mr_id.open.is_none() => {
                            mr_id.open = window.take();
                            mr_id.key = mr_id.open.as_ref().map_or(0, |open| open.remote.key);
                        }
                        _ => failure = Some(Failure::Local),
                    }
                }
                Operation::OpenWords(mr_id) => match device.regions.get(mr_id.0) {
                    Ok(MrSlot {
                        words: Some((_, open)),
                        ..
                    }) => *open = true,
                    _ => failure = Some(Failure::Local),
                },
                Operation::Invalidate(mr_id, key) if first_time => {
                    match device.regions.get(mr_id.0) {
                        Ok(mr_id) if mr_id.key == *key => mr_id.open = None,
                        _ => failure = Some(Failure::Local),
                    }
                }
                _ => {}
            }
            for packet in qp_id.sent.max(request.packets.start)..request.packets.end {
                packets.push(Packet {
                    from: device.local.address,
                    to: connection.peer,
                    number: connection.number,
                    psn: connection.send_psn.wrapping_add(packet as u32) & PSN_MASK,
                    body: request.ask(packet, &connection),
                });
                qp_id.sent = packet + 1;
            }
        }
        packets.into_iter().for_each(|packet| self.send(packet));
        match failure {
            Some(failure) => {
                self.stats.local_errors += u64::from(failure == Failure::Local);
                self.fail(place, failure);
                None
            }
            None => self.finish(place),
        }
    }

    /// Reports the chains that are done, and keeps the timer running for the rest.
    fn finish(&mut self, place: Place) -> Option<()> {
        let now = self.now;
        let qp_id = self.qp_id(place)?;
        let requests = qp_id.requests.iter().enumerate();
        let done = requests
            .take_while(|(_, work)| work.started && work.packets.end <= qp_id.acknowledged)
            .filter(|(_, work)| work.signalled)
            .last()
            .map_or(0, |(index, _)| index + 1);
        if qp_id.acknowledged < qp_id.sent && qp_id.retry_at.is_none() {
            qp_id.retry_at = Some(now.after(RETRY_AFTER));
            self.schedule(RETRY_AFTER, Action::Retry(place));
        }
        let device = self.devices.get(place.device).ok()?;
        (0..done).try_for_each(|_| device.complete(place.qp_id, Ok(())))
    }

    pub(crate) fn retry(&mut self, place: Place) -> Option<()> {
        let now = self.now;
        let qp_id = self.qp_id(place)?;
        let due = qp_id.retry_at?;
        if due > now {
            self.schedule(due.since(now), Action::Retry(place));
            return None;
        }
        qp_id.retry_at = None;
        (qp_id.acknowledged < qp_id.sent).then_some(())?;
        qp_id.retries += 1;
        if qp_id.retries > RETRIES {
            self.stats.retries_exhausted += 1;
            self.fail(place, Failure::Unreachable);
            return None;
        }
        qp_id.sent = qp_id.acknowledged;
        self.transmit(place)
    }

    pub(crate) fn hear(&mut self, place: Place, psn: u32, answer: Answer) -> Option<()> {
        let now = self.now;
        let qp_id = self.qp_id(place)?;
        let before = qp_id.acknowledged;
        let oldest = qp_id.connection?.send_psn.wrapping_add(before as u32);
        let packet = before + u64::from(psn.wrapping_sub(oldest) & PSN_MASK);
        (packet < qp_id.sent).then_some(())?;

        // An answer speaks for all packets before it, except for those that need data.
        let mut open = (qp_id.requests.iter_mut()).filter(|work| work.packets.end > before);
        let read =
            open.find(|work| matches!(work.operation, Operation::Read(..) | Operation::Atomic(..)));
        let first_read = (read.as_ref()).map_or(u64::MAX, |read| read.packets.start.max(before));
        qp_id.acknowledged = match (&answer, read) {
            (Answer::Data(bytes), Some(read)) if packet == first_read => {
                let (offset, len) = read.part(packet);
                match &mut read.operation {
                    Operation::Read(dma, _) => dma.part(offset, len).write(bytes),
                    Operation::Atomic(old, ..) => {
                        *old = u64::from_ne_bytes(bytes[..].try_into().ok()?)
                    }
                    _ => unreachable!("it needs data"),
                }
                packet + 1
            }
            (Answer::Done, _) => first_read.min(packet + 1),
            _ => first_read.min(packet),
        };
        if qp_id.acknowledged > before {
            qp_id.retries = 0;
            qp_id.not_ready = 0;
            qp_id.retry_at = qp_id.retry_at.map(|_| now.after(RETRY_AFTER));
        }
        let failure = match answer {
            Answer::Refused => Some(Failure::Remote),
            Answer::NotReady => {
                qp_id.not_ready += 1;
                (qp_id.not_ready > NOT_READY_RETRIES).then_some(Failure::ReceiverNotReady)
            }
            Answer::OutOfSequence => {
                qp_id.sent = qp_id.acknowledged;
                return self.transmit(place);
            }
            _ => None,
        };
        self.finish(place);
        self.fail(place, failure?);
        None
    }
}
