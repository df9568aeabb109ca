// SPDX-License-Identifier: GPL-2.0

//! Routes the device's events to their peers.
//!
//! The end of a send and the arrival of a message are the common ones. They put a peer on the
//! ready list only if it then has something to send.

use super::Transport;
use crate::conn::CREDIT_UPDATE;
use crate::mr_pool::Unbound;
use crate::shared::SendError;
use crate::{Cause, Delivery, Lack, Outcome, TransportEvent};
use rgni_hal::{BufferOf, Failure, Hal, HalEvent, MrId, PayloadOf, QpEvent, QpId, WcOpcode};
use rgni_util::{add, must, sub, Fault, Id, Instant, Payload, Platform};
use rgni_wire::credit::CreditHeader;

impl<H: Hal> Transport<H> {
    #[inline]
    pub(super) fn dispatch(
        &mut self,
        event: HalEvent<BufferOf<H>>,
    ) -> Option<TransportEvent<H::Platform>> {
        let device = must!(self.shared.device.as_mut())?;
        match event {
            HalEvent::Completed {
                qp,
                owner,
                token,
                opcode,
                result,
            } => {
                device.work = sub!(device.work, 1);
                let peer = Id::from_bits(owner);
                match opcode {
                    WcOpcode::Send(buffer) if token != CREDIT_UPDATE => {
                        return self.frame_sent((peer, qp), Id::from_bits(token), buffer, result);
                    }
                    _ => self.work_ended((peer, qp), Id::from_bits(token), opcode, result),
                }
            }
            HalEvent::Received {
                qp,
                owner,
                buffer,
                len,
                invalidated,
            } => {
                device.receive_buffers.consumed();
                let delivery = self.receive((Id::from_bits(owner), qp), buffer, len, invalidated);
                return delivery.map(TransportEvent::Delivery);
            }
            HalEvent::Unused(buffer) => {
                device.receive_buffers.consumed();
                device.restock(buffer);
            }
            HalEvent::Qp { qp, owner, event } => {
                if event == QpEvent::Destroyed {
                    device.qp_destroyed(qp);
                }
                self.with_peer(Id::from_bits(owner), |peer, shared| {
                    peer.take_qp_event(shared, qp, event)
                });
            }
            HalEvent::MrCreated(result) => {
                device.mrs.created(result);
                if result.is_ok() {
                    self.starved_retry = Instant(0);
                }
            }
            HalEvent::MrDestroyed(token) => {
                let unbound = device.mrs.destroyed(&mut device.hal, Id::from_bits(token));
                self.key_closed(unbound);
            }
            HalEvent::DatagramFailed(address) => {
                self.with_peer(self.by_address.get(address.0)?, |peer, shared| {
                    if peer.attempt.is_some() {
                        peer.lacks(shared, Lack::Datagram);
                    }
                });
            }
            HalEvent::Fatal => self.device_failed = true,
        }
        None
    }

    #[inline]
    fn frame_sent(
        &mut self,
        (id, qp): (Id, QpId),
        frame: Id,
        buffer: BufferOf<H>,
        result: Result<(), Failure>,
    ) -> Option<TransportEvent<H::Platform>> {
        let (frames, buffers) = self.shared.frames();
        let sequence = frames.restore(frame, buffer, buffers);
        let result = unless_fault::<H>(Fault::SendResult, result);
        let peer = self.peers.get_mut(id)?;
        let Some(conn) = peer.conn_on(qp).filter(|_| result.is_ok()) else {
            self.count_completion((id, qp), result);
            return None;
        };
        conn.completed();
        let payload = (peer.session.as_mut()?).frame_sent(&mut self.shared, frame, sequence);
        if peer.has_work() {
            self.ready.push(&mut self.peers, id);
        }
        let payload = payload?;
        let outcome = Outcome::Delivered(payload.size());
        Some(TransportEvent::Completed(payload, outcome))
    }

    /// Acts on the end of any work but the send of a frame.
    #[inline(never)]
    fn work_ended(
        &mut self,
        (id, qp): (Id, QpId),
        token: Id,
        opcode: WcOpcode<BufferOf<H>>,
        mut result: Result<(), Failure>,
    ) {
        let Some(device) = must!(self.shared.device.as_mut()) else {
            return;
        };
        match opcode {
            WcOpcode::Send(buffer) => device.send_buffers.give(buffer),
            WcOpcode::Rdma => {
                result = unless_fault::<H>(Fault::RdmaResult, result);
                if let Some((payload, moved)) = self.shared.rdma_completed(token, result.is_ok()) {
                    self.payload_returned(id, token, payload, moved);
                }
            }
            WcOpcode::Atomic(old) => {
                result = unless_fault::<H>(Fault::RdmaResult, result);
                if let Some(session) = self.peers.get_mut(id).and_then(|it| it.session.as_mut()) {
                    session.atomic_fetched(&mut self.shared, token, result.map(|()| old));
                }
            }
            WcOpcode::Register => device.mrs.completed(&mut device.hal, token),
            WcOpcode::Invalidate => {
                device.mrs.completed(&mut device.hal, token);
                if result.is_ok() {
                    let unbound = device.mrs.release(&mut device.hal, token);
                    self.key_closed(unbound);
                } else {
                    device.mrs.revoke(&mut device.hal, token);
                }
            }
        }
        self.count_completion((id, qp), result);
    }

    /// Any failure costs the connection. Even the work of an old one may free what a peer waits for.
    #[inline(never)]
    fn count_completion(&mut self, (id, qp): (Id, QpId), result: Result<(), Failure>) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        match (peer.conn_on(qp), result) {
            (Some(conn), Ok(())) => conn.completed(),
            (Some(_), Err(failure)) => peer.suspend(&mut self.shared, Cause::Conn(failure)),
            (None, _) => {}
        }
        if peer.has_work() || peer.history.has_news() {
            self.with_peer(id, |_, _| ());
        }
    }

    fn key_closed(&mut self, unbound: Option<Unbound<H>>) {
        if let Some((binding, payload)) = unbound {
            self.payload_returned(binding.peer, binding.operation, payload, true);
        }
    }

    fn payload_returned(&mut self, peer: Id, operation: Id, payload: PayloadOf<H>, moved: bool) {
        if self.shared.operations.restore(operation, payload) {
            self.with_peer(peer, |peer, shared| {
                if let Some(session) = must!(peer.session.as_mut()) {
                    let done =
                        session.payload_returned(shared, &mut peer.history, operation, moved);
                    peer.handle_error(shared, done.map_err(SendError::from));
                }
            });
        }
    }

    #[inline]
    fn receive(
        &mut self,
        (id, qp): (Id, QpId),
        buffer: BufferOf<H>,
        len: u32,
        invalidated: Option<MrId>,
    ) -> Option<Delivery<H::Platform>> {
        // Only our reply told the peer of this QP, so a frame is as good as a confirmation.
        if self
            .peers
            .get(id)
            .is_some_and(|peer| peer.is_attempt_on(qp))
        {
            self.with_peer(id, |peer, shared| peer.commit(shared));
        }
        let (shared, bytes) = (
            &mut self.shared,
            buffer.get(..len as usize).unwrap_or_default(),
        );
        let charged = self.peers.get_mut(id).and_then(|peer| {
            let header = peer.conn_on(qp)?.charge(shared, bytes)?;
            Some((peer, header))
        });
        let Some((peer, header)) = charged else {
            shared.device.as_mut()?.restock(buffer);
            self.count_completion((id, qp), Err(Failure::Remote));
            return None;
        };
        let session = peer.session.as_mut()?;
        if let Some(mr) = invalidated {
            session.key_closed(shared, mr);
        }
        let result = match bytes.get(CreditHeader::SIZE..).filter(|_| !header.update) {
            Some(frame) => session.receive(shared, &mut peer.history, &mut peer.backlog, frame),
            None => Ok(0),
        };
        let Ok(messages @ 1..) = result else {
            self.with_peer(id, |peer, shared| {
                peer.handle_error(shared, result.map(drop))
            });
            self.release_receive(id, qp, buffer);
            return None;
        };
        // That timer also looks at whatever else the frame has changed.
        self.timers.hasten(id, session.ack_due);
        let (address, session) = (peer.address, session.tag);
        if peer.has_work() || peer.history.has_news() {
            self.with_peer(id, |_, _| ());
        }
        self.delivering = add!(self.delivering, messages);
        Some(Delivery {
            address,
            peer: id,
            session,
            attachment: self.attachment,
            qp,
            buffer,
            len,
            messages,
        })
    }

    /// Takes back the buffer of a message that has cost a peer a credit on this QP.
    #[inline(always)]
    pub(super) fn release_receive(&mut self, id: Id, qp: QpId, buffer: BufferOf<H>) {
        let Some(conn) = self.peers.get_mut(id).and_then(|peer| peer.conn_on(qp)) else {
            if let Some(device) = must!(self.shared.device.as_mut()) {
                device.restock(buffer);
            }
            return;
        };
        let stuck = !conn.credits.can_send();
        conn.release(&mut self.shared, buffer);
        // The last credit may be spent only on a send that returns some.
        if stuck || conn.credits.update_due() {
            self.ready.push(&mut self.peers, id);
        }
    }
}

#[inline]
fn unless_fault<H: Hal>(point: Fault, result: Result<(), Failure>) -> Result<(), Failure> {
    match H::Platform::fault(point) {
        true => Err(Failure::Unreachable),
        false => result,
    }
}
