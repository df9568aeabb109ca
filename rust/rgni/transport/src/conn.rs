// SPDX-License-Identifier: GPL-2.0

//! A connection: one RC QP, and the credits for the sends on it.

mod keys;
mod rdma;

use crate::buffers::SrqShare;
use crate::credits::{Credits, MIN_WINDOW};
use crate::device::AttachedDevice;
use crate::handshake::Nonces;
use crate::shared::Shared;
use crate::TransportSettings;
use rgni_hal::{BufferOf, Hal, Limits, QpId, Remote, Work};
use rgni_util::{add, bug, must, sub, Error, Fault, Id, Platform, Result, Unaccepted};
use rgni_wire::credit::CreditHeader;
use rgni_wire::datagram::AtomicCaps;

/// The token of a send that only returns credits. That of any other is its frame's id.
pub(crate) const CREDIT_UPDATE: u64 = u64::MAX;

/// It belongs to a handshake attempt, and then to a session. End it with [`Conn::close`].
pub(crate) struct Conn {
    pub(crate) qp: QpId,
    peer: Id,
    pub(crate) nonces: Nonces,
    pub(crate) credits: Credits,
    /// The peer's window shrinks to the minimum, and stays there.
    pub(crate) narrow: bool,
    /// Frames whose sends have not completed.
    pub(crate) frames: u32,
    /// Unreported work of any kind.
    work: u32,
    needs_ring: bool,
    /// The transfer whose RDMA did not fit the send queue whole. Nothing may overtake it.
    unposted: Option<Id>,
    /// Keys to payloads that the peer has.
    keys: u32,
    /// What the peer said of its words.
    pub(crate) peer_words: AtomicCaps,
    /// Opens those, once the peer has sent it.
    pub(crate) peer_words_key: Option<Remote>,
    /// The peer waits for a key to our words.
    pub(crate) owes_words_key: bool,
    /// The MR of that key.
    pub(crate) words_mr: Option<Id>,
}

/// How to send a buffer.
pub(crate) struct SendAttr {
    pub(crate) token: u64,
    /// The length behind the credit header.
    pub(crate) len: u32,
    /// A key of the peer's that the arrival closes.
    pub(crate) invalidate: Option<u32>,
    /// Little more will follow, so the peer may take back its spare credits.
    pub(crate) idle: bool,
}

impl Conn {
    pub(crate) fn open<H: Hal>(device: &mut AttachedDevice<H>, peer: Id) -> Result<Self> {
        Ok(Self {
            qp: device.create_qp(peer)?,
            peer,
            nonces: Nonces {
                own: H::Platform::nonce(),
                peer: None,
            },
            credits: Credits::default(),
            narrow: false,
            frames: 0,
            work: 0,
            needs_ring: false,
            unposted: None,
            keys: 0,
            peer_words: AtomicCaps::default(),
            peer_words_key: None,
            owes_words_key: false,
            words_mr: None,
        })
    }

    /// Starts to destroy the QP. Its work is reported as the device lets go of it.
    pub(crate) fn close<H: Hal>(self, shared: &mut Shared<H>) {
        let Some(device) = must!(shared.device.as_mut()) else {
            return;
        };
        device.destroy_qp(self.qp, &self.credits);
        if let Some(mr) = self.words_mr {
            device.mrs.revoke(&mut device.hal, mr);
        }
        if let Some(id) = self.unposted {
            shared.abandon_rdma(id);
        }
    }

    /// Checks that the queues can take one more work request.
    fn room<H: Hal>(&self, device: &AttachedDevice<H>) -> Result {
        if self.work >= device.limits.send_depth {
            return Err(Error::NotYet);
        }
        (device.work < device.limits.work)
            .then_some(())
            .ok_or(Error::NoResource)
    }

    /// The same, for work that must stay behind earlier reads and writes.
    fn room_in_order<H: Hal>(&mut self, shared: &mut Shared<H>) -> Result {
        if self.unposted.is_some() {
            self.continue_rdma(shared)?;
        }
        self.room(shared.device()?)
    }

    #[inline(always)]
    fn post<H: Hal>(
        &mut self,
        device: &mut AttachedDevice<H>,
        token: u64,
        work: Work<BufferOf<H>>,
    ) -> Result<(), Unaccepted<Work<BufferOf<H>>>> {
        device.hal.post(self.qp, token, work)?;
        (self.work, device.work) = (add!(self.work, 1), add!(device.work, 1));
        self.needs_ring = true;
        Ok(())
    }

    /// Notes that one of its work requests was reported.
    #[inline]
    pub(crate) fn completed(&mut self) {
        self.work = sub!(self.work, 1);
    }

    /// Checks that [`Conn::send`] has a credit and queue space.
    #[inline]
    pub(crate) fn can_send<H: Hal>(&mut self, shared: &mut Shared<H>) -> Result {
        self.room_in_order(shared)?;
        self.credits.can_send().then_some(()).ok_or(Error::NotYet)
    }

    /// Posts a send, after [`Conn::can_send`]. It arrives after all earlier sends and writes.
    #[inline(always)]
    pub(crate) fn send<H: Hal>(
        &mut self,
        device: &mut AttachedDevice<H>,
        mut buffer: BufferOf<H>,
        attr: &SendAttr,
    ) -> Result<(), Unaccepted<BufferOf<H>>> {
        // No credit may leave without its buffer.
        if !device.receive_buffers.is_covered() {
            if let Err(error) = device.receive_buffers.cover(&mut device.hal, 0) {
                return Err(Unaccepted(error, buffer));
            }
        }
        let mut credits = self.credits;
        let header = credits.spend(attr.idle);
        let Some((mut header, room)) = must!(header.zip(buffer.first_chunk_mut())) else {
            return Err(Unaccepted(Error::InvalidState, buffer));
        };
        header.update = attr.token == CREDIT_UPDATE;
        *room = header.emit();
        let work = Work::Send {
            buffer,
            len: add!(attr.len, CreditHeader::SIZE as u32),
            invalidate: attr.invalidate,
        };
        match self.post(device, attr.token, work) {
            Ok(()) => self.credits = credits,
            Err(Unaccepted(error, Work::Send { buffer, .. })) => {
                return Err(Unaccepted(error, buffer))
            }
            Err(_) => bug!("a send came back as other work"),
        }
        Ok(())
    }

    /// Whether [`Conn::flush`] has anything to do.
    #[inline]
    pub(crate) fn needs_flush(&self) -> bool {
        self.needs_ring || self.unposted.is_some() || self.credits.update_due()
    }

    /// Starts the posted work, and returns credits if the peer is running out.
    ///
    /// After a shortage, call it again soon: no event may come.
    pub(crate) fn flush<H: Hal>(&mut self, shared: &mut Shared<H>) -> Result {
        let result = self.continue_rdma(shared);
        let device = shared.device()?;
        let result = result.and_then(|()| self.return_credits(device));
        self.ring(device);
        match result {
            Err(Error::NotYet) => Ok(()),
            other => other,
        }
    }

    #[inline]
    pub(crate) fn ring<H: Hal>(&mut self, device: &mut AttachedDevice<H>) {
        if core::mem::take(&mut self.needs_ring) {
            device.hal.ring(self.qp);
        }
    }

    fn return_credits<H: Hal>(&mut self, device: &mut AttachedDevice<H>) -> Result {
        if !self.credits.update_due() {
            return Ok(());
        }
        self.room(device)?;
        let buffer = device.send_buffers.take_urgent()?;
        let attr = SendAttr {
            token: CREDIT_UPDATE,
            len: 0,
            invalidate: None,
            idle: false,
        };
        self.send(device, buffer, &attr)
            .map_err(|Unaccepted(error, buffer)| {
                device.send_buffers.give(buffer);
                error
            })
    }

    /// The most credits that the peer is granted.
    fn window_limit(&self, settings: &TransportSettings, limits: &Limits) -> u16 {
        match self.narrow {
            true => MIN_WINDOW,
            false => settings.credits.min(limits.window),
        }
    }

    /// Takes a credit for a message that arrived, and widens the window of a busy peer.
    /// `None` if the peer broke the rule.
    #[inline]
    pub(crate) fn charge<H: Hal>(
        &mut self,
        shared: &mut Shared<H>,
        message: &[u8],
    ) -> Option<CreditHeader> {
        let device = shared.device.as_mut()?;
        let header =
            CreditHeader::parse(message).filter(|_| !H::Platform::fault(Fault::Receive))?;
        let (buffers, before) = (&mut device.receive_buffers, SrqShare::of(&self.credits));
        self.credits.receive(header)?;
        let after = SrqShare::of(&self.credits);
        buffers.account(before, after);

        let more = self
            .credits
            .demand(self.window_limit(&shared.settings, &device.limits));
        if more > 0
            && !header.idle
            && !header.update
            && buffers.may_grow(more, device.qps.saturating_mul(MIN_WINDOW.into()))
            && buffers.cover(&mut device.hal, more).is_ok()
        {
            self.credits.grow(more);
            buffers.account(after, SrqShare::of(&self.credits));
        }
        Some(header)
    }

    /// Takes back the buffer of a message that was charged, and with it the peer's credit.
    #[inline(always)]
    pub(crate) fn release<H: Hal>(&mut self, shared: &mut Shared<H>, buffer: BufferOf<H>) {
        let Some(device) = must!(shared.device.as_mut()) else {
            return;
        };
        let before = SrqShare::of(&self.credits);
        self.credits
            .release(self.window_limit(&shared.settings, &device.limits));
        (device.receive_buffers).account(before, SrqShare::of(&self.credits));
        device.restock(buffer);
    }
}
