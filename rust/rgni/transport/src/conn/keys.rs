// SPDX-License-Identifier: GPL-2.0

//! Opens and closes the keys that a connection's peer is given.
//!
//! A key is open by the time that any later send on the connection arrives.

use super::Conn;
use crate::device::AttachedDevice;
use crate::mr_pool::MrBinding;
use crate::shared::Shared;
use crate::transfer::PayloadRange;
use rgni_hal::{BufferOf, Direction, Hal, MappingId, MrId, Remote, Work};
use rgni_util::{add, must, sub, Error, Id, Result};

/// Maps the longest start of `range` that an MR can be bound to, and returns its length too.
fn map_for_key<H: Hal>(
    shared: &mut Shared<H>,
    operation: Id,
    mut range: PayloadRange,
    direction: Direction,
) -> Result<(MappingId, u32)> {
    // Each try may land elsewhere, and is shorter than the last.
    loop {
        let mapping = shared.map(operation, range, direction)?;
        let hal = &mut shared.device()?.hal;
        let bindable = hal.bindable_len(mapping);
        if bindable.is_ok_and(|len| len >= range.len) {
            return Ok((mapping, range.len));
        }
        let payload = must!(hal.unmap(mapping))?;
        shared.operations.restore(operation, payload);
        let now = shared.now;
        let device = shared.device()?;
        range.len = bindable.inspect_err(|&error| device.mapping_failed(error, now))?;
    }
}

impl Conn {
    fn post_on_mr<H: Hal>(
        &mut self,
        device: &mut AttachedDevice<H>,
        key: Id,
        work: Work<BufferOf<H>>,
    ) -> Result {
        self.post(device, key.to_bits(), work)?;
        device.mrs.posted(key);
        Ok(())
    }

    /// Registers an MR, if it could be bound. Otherwise its key may be out of step with the
    /// device's, so it is destroyed.
    fn register<H: Hal>(
        &mut self,
        device: &mut AttachedDevice<H>,
        (key, mr): (Id, MrId),
        bound: Result<Remote>,
    ) -> Result<Remote> {
        let posted = bound.and_then(|_| self.post_on_mr(device, key, Work::Register(mr)));
        if posted.is_err() {
            device.mrs.revoke(&mut device.hal, key);
        }
        posted.and(bound)
    }

    /// Opens `range` of a transfer's payload, which has no gap and fits an MR, or as much of its
    /// start as still has none once it is mapped. Returns that length too.
    ///
    /// After an error the payload is back, or comes back with the end of an MR.
    pub(crate) fn open_key<H: Hal>(
        &mut self,
        shared: &mut Shared<H>,
        operation: Id,
        range: PayloadRange,
        direction: Direction,
    ) -> Result<(Id, Remote, u32)> {
        let device = shared.device()?;
        self.room(device)?;
        device.mrs.admit(device.qps, self.keys > 0)?;
        let (key, mr) = device.mrs.take(&mut device.hal)?;
        let mapped = map_for_key(shared, operation, range, direction);
        let device = shared.device.as_mut().ok_or(Error::InvalidState)?;
        let (mapping, len) =
            mapped.inspect_err(|_| drop(device.mrs.release(&mut device.hal, key)))?;
        let bound = device.hal.bind_mr(mr, mapping);
        if bound.is_ok() {
            let binding = MrBinding {
                mapping,
                peer: self.peer,
                operation,
            };
            device.mrs.bind(key, binding);
        } else if let Ok(payload) = must!(device.hal.unmap(mapping)) {
            shared.operations.restore(operation, payload);
        }
        let remote = self.register(device, (key, mr), bound)?;
        self.keys = add!(self.keys, 1);
        Ok((key, remote, len))
    }

    /// Gives up a key from [`Conn::open_key`]. Unless the peer has closed it, that takes work.
    pub(crate) fn close_key<H: Hal>(&mut self, device: &mut AttachedDevice<H>, key: Id) -> Result {
        match device.mrs.open_mr(key) {
            Some(mr) if device.limits.local_invalidate => {
                self.room(device)?;
                self.post_on_mr(device, key, Work::Invalidate(mr))?;
            }
            Some(_) => device.mrs.revoke(&mut device.hal, key),
            None => {}
        }
        self.keys = sub!(self.keys, 1);
        Ok(())
    }

    /// Opens our words to atomics, under a key that dies with the connection.
    pub(crate) fn open_words<H: Hal>(&mut self, device: &mut AttachedDevice<H>) -> Result<Remote> {
        self.room(device)?;
        let (key, mr) = device.mrs.take(&mut device.hal)?;
        let bound = device.hal.bind_words(mr);
        let remote = self.register(device, (key, mr), bound)?;
        self.words_mr = Some(key);
        Ok(remote)
    }
}
