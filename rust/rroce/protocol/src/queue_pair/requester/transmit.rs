// SPDX-License-Identifier: GPL-2.0

//! From works to packets.

use super::Requester;
use crate::packet::{Body, Header, Place, Range};
use crate::queue_pair::outlet::{Outlet, Unsent};
use crate::queue_pair::works::Work;
use crate::queue_pair::{scatter, Context};
use crate::{
    abi, Counter, Denied, Extra, Heap, Host, Link, Operation, Service, Sink, State, Status,
};
use rgni_util::{add, bug, must, sub};

/// In a request's Q_Key, this bit stands for the queue pair's own.
const OWN_QUEUE_KEY: u32 = 1 << 31;

/// One packet of a work.
pub(super) struct Piece {
    pub(super) header: Header,
    offset: u32,
    length: u32,
    /// The sequence numbers that it takes.
    pub(super) packets: u32,
}

impl Piece {
    /// A read asks for no more than `most` responses.
    pub(super) fn new(
        context: &Context<'_, impl Host>,
        work: &Work,
        index: u32,
        most: u32,
    ) -> Option<Self> {
        let (request, mtu) = (&work.request, context.attributes.mtu);
        let offset = mtu.span(index);
        let left = sub!(work.length, offset);
        let place = Place {
            first: index == 0,
            last: add!(index, 1) == work.packets,
        };
        let whole = |remote| Range {
            remote,
            length: work.length,
        };
        let (mut length, mut packets) = (0, 1);
        let body = match request.operation {
            Operation::Send(extra) if context.shape.service == Service::Datagram => {
                length = left;
                datagram(context, work, extra)
            }
            Operation::Send(extra) => {
                length = left.min(mtu.bytes());
                Body::Send { place, extra }
            }
            Operation::Write(remote, immediate) => {
                length = left.min(mtu.bytes());
                Body::Write {
                    range: place.first.then(|| whole(remote)),
                    last: place.last,
                    immediate,
                }
            }
            Operation::Read(remote) | Operation::ReadAndInvalidate(remote) => {
                packets = work.rest_of_stride(index).min(most);
                Body::Read(Range {
                    remote: remote.plus(offset),
                    length: left.min(mtu.span(packets)),
                })
            }
            Operation::Atomic(remote, atomic) => Body::Atomic(remote, atomic),
            Operation::AtomicWrite(remote) => {
                length = left;
                Body::AtomicWrite(whole(remote))
            }
            Operation::Flush {
                remote,
                length,
                selector,
            } => Body::Flush {
                range: Range { remote, length },
                selector,
            },
            Operation::Invalidate(_) | Operation::Bind(_) | Operation::Register(_) => return None,
        };
        let mut header = context.header(work.first.plus(index), body);
        let wakes = matches!(
            request.operation,
            Operation::Send(_) | Operation::Write(_, Some(_))
        );
        header.solicited = request.solicited && place.last && wakes;
        header.wants_ack = place.last || request.operation.is_pull();
        if context.shape.service == Service::Datagram {
            header.destination = request.destination.queue_pair;
        }
        Some(Self {
            header,
            offset,
            length,
            packets,
        })
    }
}

fn datagram<H>(context: &Context<'_, H>, work: &Work, extra: Extra) -> Body {
    let queue_key = match work.request.destination.queue_key {
        key if key & OWN_QUEUE_KEY != 0 => context.attributes.queue_key,
        key => key,
    };
    let immediate = match extra {
        Extra::Immediate(bytes) => Some(bytes),
        _ => None,
    };
    Body::Datagram {
        queue_key,
        source: context.shape.number,
        immediate,
    }
}

impl<M: Heap> Requester<M> {
    /// Sends a packet, or does a local operation. `None` if it has to wait.
    pub(super) fn step(
        &mut self,
        context: &mut Context<'_, impl Host>,
        outlet: &mut Outlet<'_, impl Link>,
    ) -> Option<()> {
        if self.at.cursor == self.works.len() {
            (context.attributes.state == State::ReadyToSend).then_some(())?;
            self.works
                .fetch(context, self.at.unsent, self.pace.window())?;
        }
        let work = *must!(self.works.get(self.at.cursor))?;
        let outcome = match work.failure {
            Some(_) if self.at.cursor != 0 => return None,
            Some(status) => Err(status),
            None if work.request.operation.is_local() => self.execute(context, outlet, &work)?,
            None => self.transmit(context, outlet, &work)?,
        };
        if let Err(status) = outcome {
            must!(self.works.get_mut(self.at.cursor))?.failure = Some(status);
        }
        self.reap(context);
        Some(())
    }

    /// Whether a work before the cursor may still need the local key.
    fn is_in_use(&self, key: u32) -> bool {
        (0..self.at.cursor).any(|index| {
            self.works.get(index).is_some_and(Work::has_segments)
                && abi::segments(self.works.data(index)).any(|segment| segment.key >> 8 == key >> 8)
        })
    }

    fn execute(
        &mut self,
        context: &Context<'_, impl Host>,
        outlet: &mut Outlet<'_, impl Link>,
        work: &Work,
    ) -> Option<Result<(), Status>> {
        outlet.spend().ok()?;
        // A retransmission passes over it.
        if !work.executed {
            let (host, fence) = (context.host, work.request.fence);
            let (result, status) = match work.request.operation {
                _ if fence && self.at.cursor != 0 => return None,
                Operation::Invalidate(key) if self.is_in_use(key) => return None,
                Operation::Register(grant) if self.is_in_use(grant.key) => return None,
                Operation::Invalidate(key) => (host.invalidate(key, false), Status::LocalOperation),
                Operation::Register(grant) => (
                    host.register(self.at.cursor, &grant),
                    Status::LocalOperation,
                ),
                Operation::Bind(bind) => (host.bind(&bind), Status::Bind),
                _ => {
                    bug!("a local operation has no handler");
                    (Err(Denied), Status::LocalOperation)
                }
            };
            if result.is_err() {
                return Some(Err(status));
            }
            must!(self.works.get_mut(self.at.cursor))?.executed = true;
        }
        self.at.cursor = add!(self.at.cursor, 1);
        Some(Ok(()))
    }

    /// Sends a piece of the work at that place in the queue.
    pub(super) fn emit(
        &self,
        context: &Context<'_, impl Host>,
        outlet: &mut Outlet<'_, impl Link>,
        place: u32,
        piece: &Piece,
    ) -> Result<(), Unsent> {
        let (work, data) = (
            must!(self.works.get(place)).ok_or(Unsent::Denied)?,
            self.works.data(place),
        );
        let fill = |to: &mut dyn Sink| {
            if work.has_segments() {
                return scatter::gather(data, piece.offset, piece.length, to);
            }
            let rest = must!(data.get(piece.offset as usize..)).ok_or(Denied)?;
            to.append(must!(rest.get(..piece.length as usize)).ok_or(Denied)?)
        };
        let path = match context.shape.service {
            Service::Datagram if context.shape.privileged => {
                must!(abi::decode_path(self.works.slot(place)))
            }
            Service::Datagram => context.host.path(work.request.destination.handle),
            _ => must!(context.attributes.path),
        };
        outlet.send(
            context.host,
            &path.ok_or(Unsent::NoPath)?,
            &piece.header,
            piece.length,
            fill,
        )
    }

    fn transmit(
        &mut self,
        context: &Context<'_, impl Host>,
        outlet: &mut Outlet<'_, impl Link>,
        work: &Work,
    ) -> Option<Result<(), Status>> {
        let (at, pull) = (&self.at, work.request.operation.is_pull());
        let (psn, index) = (at.next, at.next.since(work.first));
        let Some(mut piece) = must!(Piece::new(context, work, index, u32::MAX)) else {
            return Some(Err(Status::LocalOperation));
        };
        let (end, window) = (psn.plus(piece.packets), self.pace.window());
        let in_flight = end.since(at.unacknowledged);
        let fenced = work.request.fence && index == 0 && at.pulls != 0;
        // Else a pair that may have no reads in flight would wait for ever.
        let crowded = pull && at.pulls >= context.attributes.reads.max(1).into();
        // A window that has shrunk must not stop it where no answer is due.
        let answer_is_due = psn != at.unacknowledged && at.unasked == 0;
        if fenced || crowded || (in_flight > window && answer_is_due) {
            return None;
        }

        let stops = in_flight >= window || outlet.is_nearly_spent();
        let wants_ack = piece.header.wants_ack || stops || at.unasked >= window / 4;
        piece.header.wants_ack = wants_ack && context.is_reliable();
        match self.emit(context, outlet, at.cursor, &piece) {
            Ok(()) => {}
            Err(Unsent::Later) => return None,
            Err(Unsent::Denied) => return Some(Err(Status::LocalProtection)),
            Err(Unsent::NoPath) => return Some(Err(Status::LocalOperation)),
        }

        let at = &mut self.at;
        at.unasked = if wants_ack { 0 } else { add!(at.unasked, 1) };
        at.pulls = add!(at.pulls, pull.into());
        at.cursor = add!(at.cursor, (end == work.end()).into());
        at.next = end;
        if at.unsent.is_behind(end) {
            at.unsent = end;
            if piece.header.wants_ack {
                self.pace.sent(psn, context.now);
            }
        } else {
            context.host.count(Counter::Retransmitted);
        }
        if !context.is_reliable() {
            at.unacknowledged = end;
            return Some(Ok(()));
        }
        if at.timeout.is_none() {
            self.restart_timer(context);
        }
        if self.at.recovery.deadline().is_none() {
            self.await_answer(context);
        }
        Some(Ok(()))
    }
}
