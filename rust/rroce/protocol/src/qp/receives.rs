// SPDX-License-Identifier: GPL-2.0

//! The private copy of the receive request that is being filled.

use super::context::{QpContext, BUDGET};
use super::scatter;
use crate::{abi, Bytes, Completion, Heap, Host, QpInit, WcOpcode, WcStatus, MAX_MESSAGE};
use rgni_util::{add, Storage};

pub(super) struct Receive<M: Heap> {
    slot: M::Vec<u8>,
    held: bool,
}

/// The SGEs of a request, if they have room for `length` bytes from `offset`.
fn room(slot: &[u8], offset: u32, length: usize) -> Result<&[u8], WcStatus> {
    let list = abi::recv_sges(slot).ok_or(WcStatus::LocalOperation)?;
    let end = add!(u64::from(offset), length as u64);
    let fits = end <= abi::total(list).min(MAX_MESSAGE.into());
    fits.then_some(list).ok_or(WcStatus::LocalLength)
}

impl<M: Heap> Receive<M> {
    pub(super) fn new(init: &QpInit) -> Option<Self> {
        let size = abi::RECEIVE_HEADER.checked_add(init.receive_room)?;
        let slot = Storage::filled(size, || 0).ok()?;
        Some(Self { slot, held: false })
    }

    pub(super) fn footprint(&self) -> usize {
        self.slot.len()
    }

    pub(super) fn is_held(&self) -> bool {
        self.held
    }

    /// Makes sure that a request is held, if the queue has one.
    pub(super) fn claim(&mut self, host: &impl Host) -> bool {
        self.held = self.held || host.take_receive(&mut self.slot, |_| true).is_some();
        self.held
    }

    /// Like `claim`, but leaves a request in its queue if it is too short for `length` bytes.
    /// One that is too short even for `least` is taken, or it would block the queue for ever.
    /// Returns whether one is held, or `None` if the queue is empty.
    pub(super) fn claim_for(
        &mut self,
        host: &impl Host,
        length: usize,
        least: usize,
    ) -> Option<bool> {
        let holds = |slot: &[u8], length| room(slot, 0, length) != Err(WcStatus::LocalLength);
        let suits = |slot: &[u8]| holds(slot, length) || !holds(slot, least);
        self.held = self.held || host.take_receive(&mut self.slot, suits)?;
        Some(self.held)
    }

    pub(super) fn fill(
        &self,
        host: &impl Host,
        offset: u32,
        bytes: Bytes<'_>,
    ) -> Result<(), WcStatus> {
        let list = room(&self.slot, offset, bytes.len())?;
        scatter::scatter(list, offset, bytes, |to, from| {
            host.write_received(to, from)
        })
        .map_err(|_| WcStatus::LocalProtection)
    }

    /// Gives the request up, and returns its completion.
    pub(super) fn end(&mut self, status: WcStatus, length: u32) -> Completion {
        self.held = false;
        Completion::new(abi::id(&self.slot), status, WcOpcode::Receive, length)
    }

    /// Flushes some requests, and returns whether that was all. An SRQ keeps its own.
    pub(super) fn flush(&mut self, context: &mut QpContext<'_, impl Host>) -> bool {
        for _ in 0..BUDGET {
            if !self.held && (context.init.uses_srq || !self.claim(context.host)) {
                return true;
            }
            context.complete(&self.end(WcStatus::Flushed, 0));
        }
        false
    }
}
