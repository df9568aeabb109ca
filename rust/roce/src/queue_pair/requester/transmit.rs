// SPDX-License-Identifier: GPL-2.0

//! From works to packets.

use super::{rest_of_stride, Requester};
use crate::packet::{Body, Header, Place, Range};
use crate::queue_pair::outlet::{Outlet, Unsent};
use crate::queue_pair::works::Work;
use crate::queue_pair::{scatter, Context};
use crate::{abi, Denied, Extra, Heap, Host, Link, Operation, Path, Service, State, Status};

/// In a request's Q_Key, this bit stands for the queue pair's own.
const OWN_QUEUE_KEY: u32 = 1 << 31;

/// One packet of a work.
struct Piece {
    header: Header,
    offset: u32,
    length: u32,
    /// The sequence numbers that it takes.
    packets: u32,
}

impl Piece {
    fn new(context: &Context<'_, impl Host>, work: &Work, index: u32) -> Option<Self> {
        let (request, mtu) = (&work.request, context.attributes.mtu);
        let offset = mtu.span(index);
        let left = work.length.saturating_sub(offset);
        let place = Place {
            first: index == 0,
            last: index.saturating_add(1) == work.packets,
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
                packets = rest_of_stride(context.shape, work.packets, index);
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

fn path(context: &Context<'_, impl Host>, work: &Work, slot: &[u8]) -> Option<Path> {
    match context.shape.service {
        Service::Datagram if context.shape.privileged => abi::decode_path(slot),
        Service::Datagram => context.host.path(work.request.destination.handle),
        _ => context.attributes.path,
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
            self.works.fetch(context, self.at.unsent)?;
        }
        let work = *self.works.get(self.at.cursor)?;
        let outcome = match work.failure {
            Some(_) if self.at.cursor != 0 => return None,
            Some(status) => Err(status),
            None if work.request.operation.is_local() => self.execute(context, outlet, &work)?,
            None => self.transmit(context, outlet, &work)?,
        };
        if let Err(status) = outcome {
            self.works.get_mut(self.at.cursor)?.failure = Some(status);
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
                Operation::Register(grant) => (host.register(&grant), Status::LocalOperation),
                Operation::Bind(bind) => (host.bind(&bind), Status::Bind),
                _ => (Err(Denied), Status::LocalOperation),
            };
            if result.is_err() {
                return Some(Err(status));
            }
            self.works.get_mut(self.at.cursor)?.executed = true;
        }
        self.at.cursor = self.at.cursor.saturating_add(1);
        Some(Ok(()))
    }

    fn transmit(
        &mut self,
        context: &Context<'_, impl Host>,
        outlet: &mut Outlet<'_, impl Link>,
        work: &Work,
    ) -> Option<Result<(), Status>> {
        let (at, pull) = (&mut self.at, work.request.operation.is_pull());
        let index = at.next.since(work.first);
        let path = path(context, work, self.works.slot(at.cursor));
        let (Some(mut piece), Some(path)) = (Piece::new(context, work, index), path) else {
            return Some(Err(Status::LocalOperation));
        };
        let end = at.next.plus(piece.packets);
        let window = context.shape.window;
        let fenced = work.request.fence && index == 0 && at.pulls != 0;
        // Else a pair that may have no reads in flight would wait for ever.
        let crowded = pull && at.pulls >= context.attributes.reads.max(1).into();
        if fenced || crowded || end.since(at.unacknowledged) > window {
            return None;
        }

        let wants_ack = piece.header.wants_ack || at.unasked >= window / 4;
        piece.header.wants_ack = wants_ack && context.is_reliable();
        let data = self.works.data(at.cursor);
        let fill = |room: &mut [u8]| {
            if work.has_segments() {
                return scatter::gather(context.host, data, piece.offset, room);
            }
            let rest = data.get(piece.offset as usize..).ok_or(Denied)?;
            room.copy_from_slice(rest.get(..room.len()).ok_or(Denied)?);
            Ok(())
        };
        match outlet.send(context.host, &path, &piece.header, piece.length, fill) {
            Ok(()) => {}
            Err(Unsent::Later) => return None,
            Err(Unsent::Denied) => return Some(Err(Status::LocalProtection)),
        }

        at.unasked = if wants_ack {
            0
        } else {
            at.unasked.saturating_add(1)
        };
        at.pulls = at.pulls.saturating_add(pull.into());
        at.cursor = at.cursor.saturating_add((end == work.end()).into());
        at.next = end;
        if at.unsent.is_behind(end) {
            at.unsent = end;
        }
        if !context.is_reliable() {
            at.unacknowledged = end;
        } else if at.timeout.is_none() {
            self.restart_timer(context);
        }
        Some(Ok(()))
    }
}
