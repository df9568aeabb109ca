// SPDX-License-Identifier: GPL-2.0

//! Opens and closes the keys that a connection's peer is given.
//!
//! A key is open by the time that any later send on the connection arrives.

use super::Conn;
use crate::device::AttachedDevice;
use crate::mr_pool::MrBinding;
use crate::shared::Shared;
use crate::transfer::PayloadRange;
use rgni_hal::{BufferOf, Direction, Hal, MrId, Remote, Work};
use rgni_util::{add, must, sub, Error, Id, Result};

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

    /// Opens `range` of a transfer's payload, which has no gap and fits an MR.
    ///
    /// After an error the payload is back, or comes back with the end of an MR.
    pub(crate) fn open_key<H: Hal>(
        &mut self,
        shared: &mut Shared<H>,
        operation: Id,
        range: PayloadRange,
        direction: Direction,
    ) -> Result<(Id, Remote)> {
        let device = shared.device()?;
        self.room(device)?;
        device.mrs.admit(device.qps, self.keys > 0)?;
        let (key, mr) = device.mrs.take(&mut device.hal)?;
        let mapped = shared.map(operation, range, direction);
        let device = shared.device.as_mut().ok_or(Error::InvalidState)?;
        let mapping = mapped.inspect_err(|_| drop(device.mrs.release(&mut device.hal, key)))?;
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
        Ok((key, remote))
    }

    /// Gives up a key from [`Conn::open_key`]. Unless the peer has closed it, that takes work.
    pub(crate) fn close_key<H: Hal>(&mut self, device: &mut AttachedDevice<H>, key: Id) -> Result {
        if let Some(mr) = device.mrs.open_mr(key) {
            self.room(device)?;
            self.post_on_mr(device, key, Work::Invalidate(mr))?;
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
