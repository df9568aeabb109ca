// SPDX-License-Identifier: GPL-2.0

//! What all peers of a transport share.

use crate::device::AttachedDevice;
use crate::frames::{Frames, Recycler};
use crate::operation::Operations;
use crate::report::count;
use crate::throttle::Throttle;
use crate::transfer::PayloadRange;
use crate::{AtomicTotals, Cause, Counters, Lack, TransportConfig, TransportSettings, MAX_HEADER};
use rgni_hal::{Address, BufferOf, Failure, Hal, PayloadOf};
use rgni_util::{add, must, sub, Error, Instant, Payload, Platform, Result, Span};
use rgni_wire::checksum::Sum;
use rgni_wire::credit::CreditHeader;
use rgni_wire::datagram::AtomicCaps;
use rgni_wire::frame;

/// Receive buffers are at least this large, so that small messages can share a frame.
const MIN_MESSAGE_SIZE: usize = 16 << 10;
const SCRATCH_SIZE: usize = 4096;
/// What is lacking is tried again every few milliseconds, which nobody wants to read.
const LACK_REPORT_PACE: Span = Span::secs(10);

/// The longest time-out that a peer can ask for.
pub(crate) const MAX_TIMEOUT: Span = Span::secs(3600);

/// Why a session cannot go on for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendError {
    /// An event on its own connection will come.
    Wait,
    /// Something shared ran short, so no such event need come.
    Starved,
    /// The connection must go.
    Conn(Cause),
    /// The session must go.
    Session(Cause),
}

impl From<Error> for SendError {
    fn from(error: Error) -> Self {
        match error {
            Error::NotYet => Self::Wait,
            Error::NoMemory | Error::NoResource => Self::Starved,
            _ => Self::Conn(Cause::Conn(Failure::Local)),
        }
    }
}

pub(crate) const PROTOCOL_ERROR: SendError = SendError::Session(Cause::Protocol);

/// A quiesce of this node, as against a peer's.
#[derive(Clone, Copy)]
pub(crate) struct OwnQuiesce {
    pub(crate) until: Instant,
    /// `None` once the drain is over.
    pub(crate) drain_deadline: Option<Instant>,
    /// The peers before this slot have drained.
    pub(crate) cursor: u32,
}

pub(crate) struct Shared<H: Hal> {
    pub(crate) config: TransportConfig,
    pub(crate) settings: TransportSettings,
    /// The time of the call in progress.
    pub(crate) now: Instant,
    pub(crate) device: Option<AttachedDevice<H>>,
    pub(crate) operations: Operations<H::Platform>,
    pub(crate) frames: Frames<H::Platform>,
    pub(crate) counters: Counters,
    pub(crate) atomic_counters: AtomicTotals,
    pub(crate) throttle: Throttle,
    pub(crate) link_up: bool,
    pub(crate) quiesce: Option<OwnQuiesce>,
    /// No time-out counts the time before this. It lies ahead during a quiesce.
    pub(crate) clock_floor: Instant,
    pub(crate) shutting_down: bool,
    /// Attempts that peers without a session have started.
    pub(crate) unconfirmed: u32,
    /// Attempts whose QPs are being created.
    pub(crate) creating: u32,
    /// What a handshake lacked, until the owner has heard of it.
    pub(crate) lack: Option<(Address, Lack)>,
    next_lack_report: Instant,
    scratch: BufferOf<H>,
}

impl<H: Hal> Shared<H> {
    pub(crate) fn new(config: TransportConfig, settings: TransportSettings) -> Result<Self> {
        Ok(Self {
            config,
            settings,
            now: Instant(0),
            device: None,
            operations: Operations::new()?,
            frames: Frames::new()?,
            counters: Counters::default(),
            atomic_counters: AtomicTotals::default(),
            throttle: Throttle::default(),
            link_up: true,
            quiesce: None,
            clock_floor: Instant(0),
            shutting_down: false,
            unconfirmed: 0,
            creating: 0,
            lack: None,
            next_lack_report: Instant(0),
            scratch: H::Platform::buffer(SCRATCH_SIZE)?,
        })
    }

    #[inline]
    pub(crate) fn device(&mut self) -> Result<&mut AttachedDevice<H>> {
        self.device.as_mut().ok_or(Error::InvalidState)
    }

    #[inline]
    pub(crate) fn frames(&mut self) -> (&mut Frames<H::Platform>, Recycler<'_, H::Platform>) {
        let buffers = self.device.as_mut().map(|device| &mut device.send_buffers);
        (&mut self.frames, buffers)
    }

    /// Whether a request must wait, whose handshake would be in addition to `others`. QPs that
    /// are being destroyed count, so that no flood can pile them up.
    pub(crate) fn is_crowded(&self, others: u32) -> bool {
        let dying = self.device.as_ref().map_or(0, AttachedDevice::dying_qps);
        add!(others, dying) >= self.config.handshakes
    }

    /// Whether our own device and link let us call a peer.
    pub(crate) fn can_call(&self) -> bool {
        self.link_up && self.device.is_some()
    }

    /// Counts what held a handshake up, and now and then tells the owner.
    pub(crate) fn report_lack(&mut self, peer: Address, lack: Lack) {
        count(&mut self.counters.handshakes_starved);
        if self.next_lack_report <= self.now {
            self.next_lack_report = self.now.after(LACK_REPORT_PACE);
            self.lack = Some((peer, lack));
        }
    }

    /// What we can do about atomics on the present device.
    pub(crate) fn words(&self) -> AtomicCaps {
        let offer = |device: &AttachedDevice<H>| self.config.atomics.offer(&device.limits);
        self.device.as_ref().map(offer).unwrap_or_default()
    }

    /// The largest frame that we send or receive.
    pub(crate) fn frame_size(&self) -> u32 {
        let record = frame::immediate_size(MAX_HEADER, self.config.max_immediate as usize);
        let frame = add!(record, frame::FrameHeader::SIZE);
        frame.max(MIN_MESSAGE_SIZE - CreditHeader::SIZE) as u32
    }

    /// Our time-out as the wire has it, in seconds.
    pub(crate) fn wire_timeout(&self) -> u16 {
        self.settings.timeout.min(MAX_TIMEOUT).as_secs() as u16
    }

    /// The rest of our quiesce as the wire has it, in milliseconds.
    pub(crate) fn wire_pause(&self) -> u32 {
        self.quiesce.map_or(0, |quiesce| {
            let left = quiesce.until.since(self.now).0.div_ceil(1000);
            left.clamp(1, u32::MAX.into()) as u32
        })
    }

    /// Whether the quiesce has gone so far that even unfinished transfers rest.
    pub(crate) fn is_drained(&self) -> bool {
        self.quiesce.is_some_and(|q| q.drain_deadline.is_none())
    }

    /// Whether something that began at `start` has used up `timeout`, where `floor` is
    /// the end of the peer's quiesce. Pauses in a row cannot put that off for ever.
    pub(crate) fn has_expired(&self, start: Instant, floor: Instant, timeout: Span) -> bool {
        let limit = self.settings.quiesce_limit;
        let floor = floor.min(start.after(limit).after(limit));
        start.max(floor).max(self.clock_floor).after(timeout) <= self.now
    }

    /// The checksum of `range`, or zero if the CPU cannot read it.
    pub(crate) fn checksum(&mut self, payload: &PayloadOf<H>, range: PayloadRange) -> u16 {
        let end = add!(range.offset, range.len);
        let mut sum = Sum::default();
        for offset in (range.offset..end).step_by(SCRATCH_SIZE) {
            let len = SCRATCH_SIZE.min(sub!(end, offset) as usize);
            let chunk = must!(self.scratch.get_mut(..len)).unwrap_or_default();
            if !payload.cpu_accessible() || payload.read(offset, chunk).is_err() {
                return 0;
            }
            sum.add(chunk);
        }
        sum.finish()
    }
}
