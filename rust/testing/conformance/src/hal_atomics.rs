// SPDX-License-Identifier: GPL-2.0

//! The device's atomics, and the keys to a back end's words.

use crate::hal_pair::End;
use crate::{Failed, Fixture, Verdict};
use rgni_atomic::Verb;
use rgni_hal::{Atomicity, Failure, Hal, HalEvent, Remote, WcOpcode, Work};

cases![
    verbs_return_the_old_word,
    a_key_ends_at_the_last_word,
    the_cpu_keeps_off_unless_that_is_atomic,
];

impl<F: Fixture> End<F> {
    fn open_words(&mut self, fixture: &mut F) -> Verdict<Remote> {
        let mr = self.create_mr(fixture)?;
        let first = self.hal.bind_words(mr)?;
        check!(self.run(fixture, Work::Register(mr))?.is_ok());
        Ok(first)
    }

    #[track_caller]
    fn fetch(
        &mut self,
        fixture: &mut F,
        word: Remote,
        verb: Verb,
    ) -> Verdict<Result<u64, Failure>> {
        self.hal.post(self.qp, 7, Work::Atomic { word, verb })?;
        self.hal.ring(self.qp);
        match self.news(fixture)? {
            HalEvent::Completed {
                token: 7,
                opcode: WcOpcode::Atomic(old),
                result,
                ..
            } => Ok(result.map(|()| old)),
            _ => Err(Failed::new("the atomic's end")),
        }
    }
}

fn nth(first: Remote, index: u32) -> Remote {
    let address = first.address.wrapping_add(u64::from(index) << 3);
    Remote { address, ..first }
}

fn verbs_return_the_old_word<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let first = far.open_words(fixture)?;
    let (swap, large) = (|expected, new| Verb::CompareSwap { expected, new }, 1 << 40);
    for (verb, old) in [
        (Verb::FetchAdd(large), 0),
        (swap(1, 2), large),
        (swap(large, 3), large),
        (Verb::FetchAdd(u64::MAX), 3),
        (swap(2, 0), 2),
    ] {
        check!(near.fetch(fixture, nth(first, 1), verb)? == Ok(old));
    }
    Ok(())
}

fn a_key_ends_at_the_last_word<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let (first, count) = (far.open_words(fixture)?, far.hal.limits().words);
    let mut read = |index| near.fetch(fixture, nth(first, index), Verb::FetchAdd(0));
    check!(read(count.saturating_sub(1))? == Ok(0));
    check!(read(count)? == Err(Failure::Remote));
    Ok(())
}

fn the_cpu_keeps_off_unless_that_is_atomic<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let (first, limits) = (far.open_words(fixture)?, far.hal.limits());
    let global = limits.atomics == Atomicity::Global;
    check!(far.hal.swap_word(limits.words, 0, 9).is_none());
    check!(far.hal.swap_word(2, 0, 9) == global.then_some(0));
    let seen = near.fetch(fixture, nth(first, 2), Verb::FetchAdd(0))?;
    check!(seen == Ok(if global { 9 } else { 0 }));
    Ok(())
}
