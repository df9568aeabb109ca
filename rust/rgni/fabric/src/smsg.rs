// SPDX-License-Identifier: GPL-2.0

//! Short messages: ordered, reliable and credit-controlled.

use crate::credits::{CreditHeader, Credits, MIN_WINDOW};
use crate::domain::WrPurpose;
use crate::receives::LAST_RESERVE;
use crate::{Domain, EndpointId, EventSource, FabricEvent};
use rgni_hal::{BufferOf, Failure, Hal, MrId, QpId, Work};
use rgni_util::{add, bug, must, Error, Fault, Platform, Result, Unaccepted};

/// The bytes at the start of a message buffer that belong to the fabric.
pub const HEADER: usize = CreditHeader::SIZE;

/// A short message that arrived. It holds one of its sender's credits until released.
pub struct Smsg<P: Platform> {
    endpoint: EndpointId,
    buffer: P::Buffer,
    end: usize,
}

impl<P: Platform> Smsg<P> {
    /// What the sender put behind the [`HEADER`].
    pub fn bytes(&self) -> &[u8] {
        must!(self.buffer.get(HEADER..self.end)).unwrap_or_default()
    }
}

/// How to send a buffer.
#[derive(Clone, Copy, Debug, Default)]
pub struct SmsgOptions {
    /// The length of the message, which starts at [`HEADER`].
    pub len: u32,
    /// Comes back in [`FabricEvent::Sent`].
    pub token: u64,
    /// A key of the peer's that the arrival closes.
    pub invalidate: Option<u32>,
    /// Little more will follow, so the peer may take back its spare credits.
    pub idle: bool,
}

impl<H: Hal> Domain<H> {
    /// A buffer of [`DomainConfig::message_size`](crate::DomainConfig::message_size) bytes, with
    /// any contents.
    pub fn buffer(&mut self) -> Result<BufferOf<H>> {
        self.receives.take(LAST_RESERVE)
    }

    /// Like [`Domain::buffer`], but it may use up a reserve that is kept for when memory
    /// is short. Recycle it as soon as it has been sent.
    pub fn urgent_buffer(&mut self) -> Result<BufferOf<H>> {
        self.receives.take(0)
    }

    /// Keeps a buffer for reuse. It may have come from an earlier domain.
    pub fn recycle(&mut self, buffer: BufferOf<H>) {
        self.receives.give(buffer);
    }

    /// Checks that [`Domain::send`] has a credit and queue space.
    pub fn can_send(&mut self, endpoint: EndpointId) -> Result {
        self.room_in_order(endpoint)?;
        let credit = self.credits(endpoint)?.can_send();
        credit.then_some(()).ok_or(Error::NotYet)
    }

    /// Queues a short message. It arrives after all earlier messages and puts.
    pub fn send(
        &mut self,
        endpoint: EndpointId,
        buffer: BufferOf<H>,
        outgoing: SmsgOptions,
    ) -> Result<(), Unaccepted<BufferOf<H>>> {
        let source = match self.room_in_order(endpoint) {
            Ok(_) if H::Platform::fault(Fault::Send) => {
                return Err(Unaccepted(Error::Device, buffer))
            }
            Ok(source) => source,
            Err(error) => return Err(Unaccepted(error, buffer)),
        };
        self.post_send(source, WrPurpose::Send(outgoing.token), buffer, outgoing)
    }

    fn post_send(
        &mut self,
        source: EventSource,
        purpose: WrPurpose,
        mut buffer: BufferOf<H>,
        outgoing: SmsgOptions,
    ) -> Result<(), Unaccepted<BufferOf<H>>> {
        let len = add!(outgoing.len, HEADER as u32);
        let Some(room) = buffer
            .get_mut(..len as usize)
            .and_then(<[u8]>::first_chunk_mut)
        else {
            return Err(Unaccepted(Error::InvalidArgument, buffer));
        };
        let Ok(&(mut credits)) = self.credits(source.endpoint) else {
            return Err(Unaccepted(Error::NoMatch, buffer));
        };
        let Some(mut header) = credits.spend(outgoing.idle) else {
            return Err(Unaccepted(Error::NotYet, buffer));
        };
        // A repost may have failed, and no credit may leave without its buffer.
        if let Err(error) = self.receives.cover(&mut self.hal, 0) {
            return Err(Unaccepted(error, buffer));
        }
        header.update = matches!(purpose, WrPurpose::CreditUpdate);
        *room = header.emit();
        let work = Work::Send {
            buffer,
            len,
            inline: len <= self.limits.inline,
            invalidate: outgoing.invalidate,
        };
        match self.post(source, purpose, work) {
            Ok(_) => self.store_credits(source.endpoint, credits),
            Err(Unaccepted(error, Work::Send { buffer, .. })) => {
                return Err(Unaccepted(error, buffer))
            }
            Err(_) => bug!("a send came back as other work"),
        }
        Ok(())
    }

    /// Sends a bare credit update if the peer is running out.
    pub(crate) fn return_credits(&mut self, endpoint: EndpointId) -> Result {
        if !self.credits(endpoint)?.update_due() {
            return Ok(());
        }
        let source = self.room(endpoint)?;
        let buffer = self.urgent_buffer()?;
        Ok(self.post_send(
            source,
            WrPurpose::CreditUpdate,
            buffer,
            SmsgOptions::default(),
        )?)
    }

    /// Gives back a message of this domain's, and with it the sender's credit.
    pub fn release(&mut self, message: Smsg<H::Platform>) {
        let Smsg {
            endpoint, buffer, ..
        } = message;
        let Ok(&(mut credits)) = self.credits(endpoint) else {
            return self.receives.give(buffer);
        };
        credits.release(self.window_limit(endpoint));
        self.store_credits(endpoint, credits);
        self.receives.restock(&mut self.hal, buffer);
    }

    fn store_credits(&mut self, endpoint: EndpointId, credits: Credits) {
        if let Some(state) = must!(self.endpoints.get_mut(endpoint.0)) {
            self.receives.account(Some(&state.credits), Some(&credits));
            state.credits = credits;
        }
    }

    pub(crate) fn received(
        &mut self,
        qp_id: QpId,
        buffer: BufferOf<H>,
        len: u32,
        invalidated: Option<MrId>,
    ) -> Option<FabricEvent<H::Platform>> {
        self.receives.consumed();
        let end = len as usize;
        let header = buffer.get(..end).and_then(CreditHeader::parse);
        let source = self.source_of(qp_id);
        let accepted = source
            .zip(header)
            .filter(|&(source, header)| self.charge(source.endpoint, header).is_some());
        let Some((source, header)) = accepted else {
            self.receives.restock(&mut self.hal, buffer);
            return self.lose(source?, Failure::Remote);
        };
        if let Some(mr_id) = invalidated {
            self.invalidated_by_peer(source.endpoint, mr_id);
        }
        let message = Smsg {
            endpoint: source.endpoint,
            buffer,
            end,
        };
        if header.update {
            self.release(message);
            return Some(FabricEvent::Ready(source));
        }
        Some(FabricEvent::Message(source, message))
    }

    /// Accounts for an arrival, and widens the window of a busy peer.
    fn charge(&mut self, endpoint: EndpointId, header: CreditHeader) -> Option<()> {
        let state = self.endpoints.get(endpoint.0)?;
        if state.is_lost() || H::Platform::fault(Fault::Receive) {
            return None;
        }
        let mut credits = state.credits;
        credits.receive(header)?;
        self.store_credits(endpoint, credits);

        let more = credits.demand(self.window_limit(endpoint));
        let minimum_windows = self.endpoints.len().saturating_mul(MIN_WINDOW.into());
        if more > 0
            && !header.idle
            && !header.update
            && self.receives.may_grow(more, minimum_windows)
            && self.receives.cover(&mut self.hal, more).is_ok()
        {
            credits.grow(more);
            self.store_credits(endpoint, credits);
        }
        Some(())
    }
}
