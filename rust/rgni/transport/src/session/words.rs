// SPDX-License-Identifier: GPL-2.0

//! Our words, as the target of a peer's atomics.

use super::atomics::{ACTIVE_LIMIT, TRIES};
use super::Session;
use crate::atomic::permit;
use crate::shared::{count, Shared, Trouble, PROTOCOL_ERROR};
use crate::Cause;
use rgni_atomic::{Atomic, ByteOrder, Cell, Op, Type};
use rgni_hal::{Hal, Remote};
use rgni_util::{add, must, Platform, Result, Storage};
use rgni_wire::datagram::Words;
use rgni_wire::frame::{Answer, Builder, Errand, Record, CONTROL_SIZE};

/// Requests that timed out at the peer may still wait for their answers here, but not this many.
const ANSWER_LIMIT: usize = 8 * ACTIVE_LIMIT as usize;

/// What a link knows of both sides' words.
pub(crate) struct Exchange {
    pub(super) theirs: Words,
    /// Opens the peer's, once it has sent this.
    pub(super) key: Option<Remote>,
    /// The peer waits for a key to ours.
    pub(super) key_owed: bool,
}

impl Exchange {
    pub(crate) fn new(ours: Words, theirs: Words) -> Self {
        Self {
            theirs,
            key: None,
            key_owed: ours.by_device && theirs.initiates,
        }
    }
}

impl<P: Platform> Session<P> {
    pub(super) fn owes_key(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.words.key_owed)
    }

    pub(super) fn pack_key<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        builder: &mut Builder<'_>,
    ) -> Result {
        let fits = builder.room() >= CONTROL_SIZE;
        if let Some(link) = self.link.as_mut().filter(|it| it.words.key_owed && fits) {
            let Remote { address, key } = shared.domain()?.open_words(link.endpoint)?;
            link.words.key_owed = builder.push(&Record::Words { address, key }).is_err();
        }
        Ok(())
    }

    pub(super) fn take_key(&mut self, key: Remote) {
        if let Some(link) = &mut self.link {
            link.words.key = Some(key);
        }
    }

    pub(super) fn make_room_for_errands(&mut self, errands: u32) -> Result<(), Trouble> {
        if add!(self.answers.len(), errands as usize) > ANSWER_LIMIT {
            return Err(PROTOCOL_ERROR);
        }
        // Without memory the frame is dropped with the link, and comes again.
        (self.answers.reserve(errands as usize)).map_err(|_| Trouble::Link(Cause::Memory))
    }

    /// Acts on a record that must never take effect twice.
    pub(super) fn serve<H: Hal<Platform = P>>(
        &mut self,
        shared: &mut Shared<H>,
        record: Record<'_>,
    ) {
        let fetched = match record {
            Record::Errand(number, errand) => {
                let answer = run(shared, errand).unwrap_or(Answer::Forbidden);
                // The room was reserved.
                let _ = must!(self.answers.push((number, answer)));
                count(&mut shared.counters.atomics_served);
                matches!(answer, Answer::Applied(_)).then_some(errand.fetch)
            }
            Record::Count { fetched } => Some(fetched),
            _ => None,
        };
        if let Some(fetched) = fetched.filter(|_| shared.config.atomics.count_remote) {
            shared.atomic_counters.remote.count(fetched);
        }
    }

    pub(super) fn pack_answers(&mut self, builder: &mut Builder<'_>) {
        let fitting = (self.answers.iter())
            .take_while(|&&(number, answer)| builder.push(&Record::Answer(number, answer)).is_ok())
            .count();
        // PANIC: It counts some of the answers.
        self.answers.rotate_left(fitting);
        for _ in 0..fitting {
            self.answers.pop();
        }
    }
}

/// The device may not be the one that the peer was told of, so all is checked again.
fn run<H: Hal>(shared: &mut Shared<H>, errand: Errand) -> Option<Answer> {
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
            return Some(Answer::Applied(old.unwrap_or(0)));
        }
        guess = found;
    }
    Some(Answer::Contended)
}
