// SPDX-License-Identifier: GPL-2.0

//! Our words, as the target of a peer's atomics.

use super::atomics::{ACTIVE_LIMIT, TRIES};
use super::Session;
use crate::atomic::permit;
use crate::report::count;
use crate::shared::{SendError, Shared, PROTOCOL_ERROR};
use crate::Cause;
use rgni_atomic::{Atomic, ByteOrder, Cell, Op, Type};
use rgni_hal::{Hal, QpId, Remote};
use rgni_util::{add, must, Result, Storage};
use rgni_wire::frame::{Builder, Errand, ErrandResult, FrameRecord, CONTROL_SIZE};

/// Requests that timed out at the peer may still wait for their answers here, but not this many.
const ANSWER_LIMIT: usize = 8 * ACTIVE_LIMIT as usize;

/// A peer's request to our CPU.
#[derive(Clone, Copy)]
pub(super) enum Service {
    /// A verb of the peer's that came before it may still reach our words.
    Deferred(Errand),
    Done(ErrandResult),
}

impl<H: Hal> Session<H> {
    pub(super) fn owes_key(&self) -> bool {
        self.stale_words.is_none() && self.conn.as_ref().is_some_and(|it| it.owes_words_key)
    }

    pub(super) fn pack_key(&mut self, shared: &mut Shared<H>, builder: &mut Builder<'_>) -> Result {
        if self.owes_key() && builder.room() >= CONTROL_SIZE {
            let conn = self.conn()?;
            let Remote { address, key } = conn.open_words(shared.device()?)?;
            conn.owes_words_key = builder.push(&FrameRecord::Words { address, key }).is_err();
        }
        Ok(())
    }

    pub(super) fn take_key(&mut self, key: Remote) {
        if let Some(conn) = &mut self.conn {
            conn.peer_words_key = Some(key);
        }
    }

    /// Serves the requests that waited until this QP could no longer reach our words.
    pub(crate) fn qp_destroyed(&mut self, shared: &mut Shared<H>, qp: QpId) {
        if self.stale_words != Some(qp) {
            return;
        }
        self.stale_words = None;
        for (_, service) in self.answers.iter_mut() {
            if let Service::Deferred(errand) = *service {
                *service = serve_errand(shared, errand);
            }
        }
    }

    pub(super) fn make_room_for_errands(&mut self, errands: u32) -> Result<(), SendError> {
        if add!(self.answers.len(), errands as usize) > ANSWER_LIMIT {
            return Err(PROTOCOL_ERROR);
        }
        // Without memory the frame is dropped with the connection, and comes again.
        (self.answers.reserve(errands as usize)).map_err(|_| SendError::Conn(Cause::Memory))
    }

    /// Acts on a record that must never take effect twice.
    pub(super) fn serve(&mut self, shared: &mut Shared<H>, record: FrameRecord<'_>) {
        match record {
            FrameRecord::Errand(number, errand) => {
                let service = match self.stale_words {
                    Some(_) => Service::Deferred(errand),
                    None => serve_errand(shared, errand),
                };
                // The room was reserved.
                let _ = must!(self.answers.push((number, service)));
            }
            FrameRecord::Count { fetched } => count_remote(shared, fetched),
            _ => {}
        }
    }

    pub(super) fn pack_answers(&mut self, builder: &mut Builder<'_>) {
        let fitting = (self.answers.iter())
            .take_while(|&&(number, service)| match service {
                Service::Done(answer) => builder.push(&FrameRecord::Answer(number, answer)).is_ok(),
                Service::Deferred(_) => false,
            })
            .count();
        // PANIC: It counts some of the answers.
        self.answers.rotate_left(fitting);
        for _ in 0..fitting {
            self.answers.pop();
        }
    }
}

fn count_remote<H: Hal>(shared: &mut Shared<H>, fetched: bool) {
    if shared.config.atomics.count_remote {
        shared.atomic_counters.remote.count(fetched);
    }
}

fn serve_errand<H: Hal>(shared: &mut Shared<H>, errand: Errand) -> Service {
    let answer = run(shared, errand).unwrap_or(ErrandResult::Forbidden);
    count(&mut shared.counters.atomics_served);
    if let ErrandResult::Applied(_) = answer {
        count_remote(shared, errand.fetch);
    }
    Service::Done(answer)
}

/// The device may not be the one that the peer was told of, so all is checked again.
fn run<H: Hal>(shared: &mut Shared<H>, errand: Errand) -> Option<ErrandResult> {
    let cell = Cell {
        op: Op::from_code(errand.op.into())?,
        target: Type::from_code(errand.target.into())?,
        fetch: errand.fetch,
    };
    let atomic = Atomic::new(cell, errand.offset, errand.operands).ok()?;
    let ours = shared.words();
    permit(&atomic, &ours).ok().filter(|()| ours.by_cpu)?;
    let (hal, order) = (&shared.device.as_ref()?.hal, ByteOrder::NATIVE);
    let mut guess = 0;
    for _ in 0..TRIES {
        let found = hal.swap_word(atomic.word(), guess, atomic.update(guess, order))?;
        if found == guess {
            let old = cell.fetch.then(|| atomic.value_in(found, order));
            return Some(ErrandResult::Applied(old.unwrap_or(0)));
        }
        guess = found;
    }
    Some(ErrandResult::Contended)
}
