// SPDX-License-Identifier: GPL-2.0

//! Our words, as the target of a peer's atomics.

use super::atomics::{ACTIVE_LIMIT, TRIES};
use super::Session;
use crate::atomic::permit;
use crate::shared::{count, SendError, Shared, PROTOCOL_ERROR};
use crate::Cause;
use rgni_atomic::{Atomic, ByteOrder, Cell, Op, Type};
use rgni_hal::{Hal, Remote};
use rgni_util::{add, must, Platform, Result, Storage};
use rgni_wire::datagram::AtomicCaps;
use rgni_wire::frame::{Builder, Errand, ErrandResult, FrameRecord, CONTROL_SIZE};

/// Requests that timed out at the peer may still wait for their answers here, but not this many.
const ANSWER_LIMIT: usize = 8 * ACTIVE_LIMIT as usize;

/// What a connection knows of both sides' words.
pub(crate) struct Exchange {
    pub(super) theirs: AtomicCaps,
    /// Opens the peer's, once it has sent this.
    pub(super) key: Option<Remote>,
    /// The peer waits for a key to ours.
    pub(super) key_owed: bool,
}

impl Exchange {
    pub(crate) fn new(ours: AtomicCaps, theirs: AtomicCaps) -> Self {
        Self {
            theirs,
            key: None,
            key_owed: ours.by_device && theirs.initiates,
        }
    }
}

impl<P: Platform> Session<P> {
    pub(super) fn owes_key(&self) -> bool {
        self.conn.as_ref().is_some_and(|conn| conn.words.key_owed)
    }

    pub(super) fn pack_key<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        builder: &mut Builder<'_>,
    ) -> Result {
        let fits = builder.room() >= CONTROL_SIZE;
        if let Some(conn) = self.conn.as_mut().filter(|it| it.words.key_owed && fits) {
            let Remote { address, key } = shared.domain()?.open_words(conn.endpoint)?;
            conn.words.key_owed = builder.push(&FrameRecord::Words { address, key }).is_err();
        }
        Ok(())
    }

    pub(super) fn take_key(&mut self, key: Remote) {
        if let Some(conn) = &mut self.conn {
            conn.words.key = Some(key);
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
    pub(super) fn serve<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        record: FrameRecord<'_>,
    ) {
        let fetched = match record {
            FrameRecord::Errand(number, errand) => {
                let answer = run(shared, errand).unwrap_or(ErrandResult::Forbidden);
                // The room was reserved.
                let _ = must!(self.answers.push((number, answer)));
                count(&mut shared.counters.atomics_served);
                matches!(answer, ErrandResult::Applied(_)).then_some(errand.fetch)
            }
            FrameRecord::Count { fetched } => Some(fetched),
            _ => None,
        };
        if let Some(fetched) = fetched.filter(|_| shared.config.atomics.count_remote) {
            shared.atomic_counters.remote.count(fetched);
        }
    }

    pub(super) fn pack_answers(&mut self, builder: &mut Builder<'_>) {
        let fitting = (self.answers.iter())
            .take_while(|&&(number, answer)| {
                builder.push(&FrameRecord::Answer(number, answer)).is_ok()
            })
            .count();
        // PANIC: It counts some of the answers.
        self.answers.rotate_left(fitting);
        for _ in 0..fitting {
            self.answers.pop();
        }
    }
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
    let (hal, order) = (shared.domain.as_ref()?.hal(), ByteOrder::NATIVE);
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
