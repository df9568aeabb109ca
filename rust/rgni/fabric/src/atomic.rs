// SPDX-License-Identifier: GPL-2.0

//! The device's own atomics, and the keys that open our words to a peer's.

use crate::domain::WrPurpose;
use crate::memory::destroy;
use crate::{Domain, EndpointId, EventSource, FabricEvent};
use rgni_atomic::Verb;
use rgni_hal::{BufferOf, Failure, Hal, Remote, Work};
use rgni_util::{Error, Fault, Platform, Result, Storage};

/// A cache line, so that no DMA layer has to bounce the eight bytes that count.
const RESULT_SIZE: usize = 64;

impl<H: Hal> Domain<H> {
    /// Opens the back end's words to atomics, under a key that dies with `endpoint`. Once only.
    ///
    /// The key is open by the time that any later message on `endpoint` arrives.
    pub fn open_words(&mut self, endpoint: EndpointId) -> Result<Remote> {
        let source = self.room(endpoint)?;
        if self
            .endpoints
            .get(endpoint.0)
            .is_some_and(|state| state.words.is_some())
        {
            return Err(Error::InvalidState);
        }
        let mr_id = self.regions.take(&mut self.hal)?;
        let opened = self.hal.bind_words(mr_id).and_then(|remote| {
            self.post(source, WrPurpose::Register(None), Work::Register(mr_id))?;
            Ok(remote)
        });
        match self
            .endpoints
            .get_mut(endpoint.0)
            .filter(|_| opened.is_ok())
        {
            Some(state) => state.words = Some(mr_id),
            None => destroy(&mut self.hal, mr_id),
        }
        opened
    }

    /// Queues a verb on a word of the peer's. It ends in [`FabricEvent::Fetched`], and is never
    /// repeated.
    pub fn atomic(&mut self, endpoint: EndpointId, word: Remote, verb: Verb, token: u64) -> Result {
        let source = self.room_in_order(endpoint)?;
        if H::Platform::fault(Fault::Rdma) {
            return Err(Error::Device);
        }
        let buffer = match self.results.pop() {
            Some(buffer) => buffer,
            None => H::Platform::buffer_on(RESULT_SIZE, self.limits.node)?,
        };
        let work = Work::Atomic { buffer, word, verb };
        self.post(source, WrPurpose::Atomic(token), work)?;
        Ok(())
    }

    pub(crate) fn fetched(
        &mut self,
        source: EventSource,
        token: u64,
        result: Result<(), Failure>,
        buffer: BufferOf<H>,
    ) -> FabricEvent<H::Platform> {
        let old = buffer.first_chunk().copied().map(u64::from_ne_bytes);
        // There are never more than `Limits::work`. One that finds no room is freed.
        let _ = self.results.push(buffer);
        FabricEvent::Fetched {
            source,
            token,
            result: result.and(old.ok_or(Failure::Local)),
        }
    }
}
