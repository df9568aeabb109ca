// SPDX-License-Identifier: GPL-2.0

//! Devices, quiesce, shutdown and the operator's commands.

use super::Transport;
use crate::device::AttachedDevice;
use crate::peer::Peer;
use crate::session::Session;
use crate::shared::{OwnQuiesce, Shared};
use crate::{Cause, PeerAction, TransportSettings};
use rgni_hal::{Address, Failure, Hal};
use rgni_util::{add, bug, Error, Fault, Instant, Platform, Result, Span};
use rgni_wire::credit::CreditHeader;

/// How long a quiesce waits for unfinished work.
const DRAIN_LIMIT: Span = Span::secs(5);
/// A detach takes two, since an MR goes only after the QP whose work names it. A back end that
/// interrupts a long poll takes more.
const DETACH_TURNS: u32 = 1 << 16;

fn cut_off<H: Hal>(peer: &mut Peer<H>, shared: &mut Shared<H>) {
    peer.drop_attempt(shared);
    peer.suspend(shared, Cause::LinkDown);
}

fn announce<H: Hal>(peer: &mut Peer<H>, _: &mut Shared<H>) {
    if let Some(session) = &mut peer.session {
        session.announce();
    }
}

impl<H: Hal> Transport<H> {
    /// Starts to use a device, in place of any other. Suspended sessions reconnect.
    // A device's state is large, and must not lie in the frame of whoever opens the device.
    #[inline(never)]
    pub fn attach(&mut self, hal: H, now: Instant) -> Result {
        self.detach(now);
        let shared = &mut self.shared;
        let message_size = add!(shared.frame_size() as usize, CreditHeader::SIZE);
        shared.device = Some(AttachedDevice::new(hal, message_size)?);
        self.poll_again = true;
        self.device_failed = H::Platform::fault(Fault::FatalAtReset);
        self.with_all_peers(|peer, _| peer.absence.excused_until = now);
        Ok(())
    }

    /// Destroys every verbs object, waits for that, and drops the back end. Sessions wait for
    /// the next.
    pub fn detach(&mut self, now: Instant) {
        self.shared.now = now;
        self.with_all_peers(cut_off);
        for _ in 0..DETACH_TURNS {
            match &mut self.shared.device {
                Some(device) if device.is_destroying() => device.hal.finish_destroying(),
                _ => break,
            }
            // With no QP in use, these events only bring back buffers and payloads.
            while let Some(event) = self.shared.device.as_mut().and_then(|it| it.hal.poll()) {
                self.dispatch(event);
            }
        }
        if (self.shared.device.take()).is_some_and(|device| device.is_destroying()) {
            bug!("a device did not report all that it destroyed");
        }
        self.shared.frames.unmap_all();
        self.attachment = self.attachment.wrapping_add(1);
        self.device_failed = false;
    }

    /// Whether there is a device.
    pub fn is_attached(&self) -> bool {
        self.shared.device.is_some()
    }

    /// Says whether the port can carry traffic. It starts as up.
    pub fn set_link(&mut self, up: bool, now: Instant) {
        self.shared.now = now;
        match (core::mem::replace(&mut self.shared.link_up, up), up) {
            (true, false) => self.with_all_peers(cut_off),
            (false, true) => self.with_all_peers(|peer, _| {
                peer.absence.excused_until = now;
                peer.end_back_off();
            }),
            _ => {}
        }
    }

    /// Changes the settings.
    pub fn configure(&mut self, settings: TransportSettings, now: Instant) {
        let shared = &mut self.shared;
        shared.now = now;
        let before = core::mem::replace(&mut shared.settings, settings);
        if before.timeout != settings.timeout {
            // Peers have kept to the old time-out, so the new one counts from here.
            shared.clock_floor = shared.clock_floor.max(now);
            self.with_all_peers(announce);
        }
    }

    /// Tells the peers to pause, starts nothing new, and drains what is under way.
    /// No time-out runs until [`Transport::resume`], or until `longest` has passed.
    pub fn quiesce(&mut self, longest: Span, now: Instant) {
        let shared = &mut self.shared;
        shared.now = now;
        if shared.shutting_down {
            return;
        }
        let until = now.after(longest);
        shared.clock_floor = until;
        let quiesce = shared.quiesce.get_or_insert(OwnQuiesce {
            until,
            drain_deadline: Some(now.after(DRAIN_LIMIT)),
            cursor: 0,
        });
        quiesce.until = until;
        self.with_all_peers(|peer, shared| {
            if H::Platform::fault(Fault::BreakAtQuiesce) {
                peer.suspend(shared, Cause::Conn(Failure::Flushed));
            }
            announce(peer, shared);
        });
    }

    /// Whether a quiesce is on.
    pub fn is_quiesced(&self) -> bool {
        self.shared.quiesce.is_some()
    }

    /// Whether its drain has finished, or has run out of time.
    pub fn is_drained(&self) -> bool {
        self.shared.is_drained()
    }

    /// Ends a quiesce.
    pub fn resume(&mut self, now: Instant) {
        self.shared.now = now;
        if self.shared.quiesce.take().is_some() {
            self.shared.clock_floor = now;
            self.with_all_peers(announce);
        }
    }

    pub(super) fn watch_drain(&mut self) {
        let now = self.shared.now;
        let Some(quiesce) = &mut self.shared.quiesce else {
            return;
        };
        while quiesce
            .drain_deadline
            .is_some_and(|deadline| now < deadline)
        {
            let mut cursor = quiesce.cursor;
            let Some(id) = self.peers.advance(&mut cursor) else {
                break;
            };
            let session = self.peers.get(id).and_then(|peer| peer.session.as_ref());
            if !session.map_or(true, Session::is_quiet) {
                return;
            }
            quiesce.cursor = cursor;
        }
        quiesce.drain_deadline = None;
    }

    /// Closes all sessions within a second, fails what waits, and refuses more.
    pub fn shutdown(&mut self, now: Instant) {
        self.resume(now);
        self.shared.shutting_down = true;
        self.with_all_peers(|peer, shared| peer.disconnect(shared, Cause::Shutdown));
    }

    /// Whether a shutdown is over, and every completion has been handed out.
    pub fn is_finished(&self) -> bool {
        let shared = &self.shared;
        shared.shutting_down
            && shared.operations.all.is_empty()
            && shared.frames.payloads == 0
            && !shared
                .device
                .as_ref()
                .is_some_and(AttachedDevice::is_destroying)
            && !self.is_closing()
    }

    /// Whether any session is closing.
    pub fn is_closing(&self) -> bool {
        let mut sessions = self.peers.values().filter_map(|peer| peer.session.as_ref());
        sessions.any(|session| session.closing().is_some())
    }

    /// Applies a command to one peer, or to all.
    pub fn control(&mut self, peer: Option<Address>, command: PeerAction, now: Instant) -> Result {
        self.shared.now = now;
        let id = match (peer, command) {
            (None, _) => {
                self.with_all_peers(|peer, shared| peer.obey(shared, command));
                return Ok(());
            }
            (Some(address), PeerAction::Add | PeerAction::Connect | PeerAction::MarkDown) => {
                self.find_or_add(address)?
            }
            (Some(address), _) => self.by_address.get(address.0).ok_or(Error::NoMatch)?,
        };
        self.with_peer(id, |peer, shared| peer.obey(shared, command))
            .ok_or(Error::NoMatch)
    }
}
