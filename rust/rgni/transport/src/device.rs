// SPDX-License-Identifier: GPL-2.0

//! What a transport has only while it has a device.

use crate::buffers::{ReceiveBuffers, SendBuffers, SrqShare};
use crate::credits::{Credits, MIN_WINDOW};
use crate::mr_pool::MrPool;
use rgni_hal::{BufferOf, Destination, Hal, Limits, Priority, QpId};
use rgni_util::{add, must, sub, Error, Fault, Id, Instant, Platform, Result, Span, Storage};

/// How long pieces stay small. A large mapping that fails may have copied all that did fit.
const CRAMPED: Span = Span::secs(1);

/// The growable array of a back end.
pub(crate) type VecOf<H, T> = <<H as Hal>::Platform as Platform>::Vec<T>;

pub(crate) struct AttachedDevice<H: Hal> {
    pub(crate) hal: H,
    pub(crate) limits: Limits,
    pub(crate) send_buffers: SendBuffers<H::Platform>,
    pub(crate) receive_buffers: ReceiveBuffers<H>,
    pub(crate) mrs: MrPool<H>,
    /// QPs in use.
    pub(crate) qps: u32,
    /// QPs that are being destroyed. Until they are gone their peers can still fill buffers.
    dying: VecOf<H, (QpId, SrqShare)>,
    /// Unreported work on all QPs.
    pub(crate) work: u32,
    /// Reads and writes of payloads that have not ended.
    pub(crate) rdmas: u32,
    /// Until then pieces are small, since a mapping found no room.
    pub(crate) cramped_until: Instant,
}

impl<H: Hal> AttachedDevice<H> {
    /// `message_size` is the most that one send carries.
    pub(crate) fn new(hal: H, message_size: usize) -> Result<Self> {
        if H::Platform::fault(Fault::DomainCreate) {
            return Err(Error::NoResource);
        }
        let limits = hal.limits();
        Ok(Self {
            hal,
            limits,
            send_buffers: SendBuffers::new(message_size, limits.node)?,
            receive_buffers: ReceiveBuffers::new(message_size, &limits)?,
            mrs: MrPool::new(),
            qps: 0,
            dying: Default::default(),
            work: 0,
            rdmas: 0,
            cramped_until: Instant(0),
        })
    }

    /// Starts to create a QP for a peer, with buffers for its first credits.
    pub(crate) fn create_qp(&mut self, peer: Id) -> Result<QpId> {
        if H::Platform::fault(Fault::EndpointCreate) {
            return Err(Error::NoResource);
        }
        let qps = add!(self.qps, 1);
        self.dying.reserve(qps as usize)?;
        self.receive_buffers.cover(&mut self.hal, MIN_WINDOW)?;
        let qp = self.hal.create_qp(peer.to_bits())?;
        let share = SrqShare::of(&Credits::default());
        self.receive_buffers.account(SrqShare::default(), share);
        self.qps = qps;
        Ok(qp)
    }

    pub(crate) fn destroy_qp(&mut self, qp: QpId, credits: &Credits) {
        self.hal.destroy_qp(qp);
        self.qps = sub!(self.qps, 1);
        // `create_qp` reserved the room.
        let _ = must!(self.dying.push((qp, SrqShare::of(credits))));
    }

    pub(crate) fn qp_destroyed(&mut self, qp: QpId) {
        let Some(at) = must!(self.dying.iter().position(|dying| dying.0 == qp)) else {
            return;
        };
        let last = sub!(self.dying.len(), 1);
        // PANIC: Both are positions in the array.
        self.dying.swap(at, last);
        if let Some((_, share)) = self.dying.pop() {
            self.receive_buffers.account(share, SrqShare::default());
        }
    }

    pub(crate) fn dying_qps(&self) -> u32 {
        self.dying.len() as u32
    }

    /// Whether a QP or an MR is being destroyed.
    pub(crate) fn is_destroying(&self) -> bool {
        !self.dying.is_empty() || self.mrs.has_revoked()
    }

    pub(crate) fn mapping_failed(&mut self, error: Error, now: Instant) {
        if error == Error::NoMemory {
            self.cramped_until = now.after(CRAMPED);
        }
    }

    /// Takes back a receive buffer that holds no credit.
    pub(crate) fn restock(&mut self, buffer: BufferOf<H>) {
        self.receive_buffers.restock(&mut self.hal, buffer);
    }

    pub(crate) fn send_datagram(
        &mut self,
        to: Destination,
        bytes: &[u8],
        priority: Priority,
    ) -> Result {
        match H::Platform::fault(Fault::DatagramSend) {
            true => Ok(()),
            false => self.hal.send_datagram(to, bytes, priority),
        }
    }
}
