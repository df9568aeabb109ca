// SPDX-License-Identifier: GPL-2.0

//! Keeps a QP's wait before a retransmission in step with the settings that depend on it.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use rgni_util::Span;
use rgni_verbs::HalOptions;

/// After an outage, nothing moves until the next retransmission. An adapter may wait four
/// times as long as it was told, which is then a quarter of the session's time-out.
const WAITS_IN_A_TIMEOUT: u64 = 16;
/// A QP that gives up sooner can fail before each bulk transfer ends, on a sound link.
const LEAST_PATIENCE: Span = Span::millis(250);

/// 4.096 µs times 2 to this power.
fn wait_us(exponent: u8) -> u64 {
    (4096 << exponent.min(31)) / 1000
}

/// The exponent nearest to `asked` that suits the other two.
fn fit(asked: u8, retry_count: u8, timeout: Span) -> u8 {
    let tries = u64::from(retry_count) + 1;
    let too_short = |it: &u8| wait_us(*it) * tries < LEAST_PATIENCE.0;
    let too_long = |it: &u8| wait_us(*it) * WAITS_IN_A_TIMEOUT > timeout.0;
    let raised = (asked..=31).find(|it| !too_short(it)).unwrap_or(asked);
    (1..=raised).rfind(|it| !too_long(it)).unwrap_or(raised)
}

/// An interface's `ack_timeout`.
pub(crate) struct AckTimeout {
    asked: u8,
    retry_count: u8,
    in_force: Atomic<u32>,
}

impl AckTimeout {
    pub(crate) fn new(name: &str, asked: &HalOptions, timeout: Span) -> Self {
        let this = Self {
            asked: asked.ack_timeout,
            retry_count: asked.retry_count,
            in_force: Atomic::new(asked.ack_timeout.into()),
        };
        this.follow(name, timeout);
        this
    }

    pub(crate) fn get(&self) -> u8 {
        // CAST: It was stored from one.
        self.in_force.load(Relaxed) as u8
    }

    pub(crate) fn follow(&self, name: &str, timeout: Span) {
        let (asked, retries, seconds) = (self.asked, self.retry_count, timeout.as_secs());
        let fitted = fit(asked, retries, timeout);
        if self.in_force.xchg(fitted.into(), Relaxed) != fitted.into() {
            pr_notice!(
                "{name}: ack_timeout={asked} counts as {fitted}, \
                 with timeout={seconds} and retry_count={retries}\n"
            );
        }
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_ack_timeout)]
mod tests {
    use super::*;

    #[test]
    fn the_default_suits_all_other_settings() {
        for retries in 0..=7 {
            assert_eq!(fit(16, retries, Span::secs(5)), 16);
            assert_eq!(fit(16, retries, Span::secs(3600)), 16);
        }
    }

    #[test]
    fn any_other_moves_only_as_far_as_it_must() {
        for (asked, retries, timeout, fitted) in [
            (25, 6, 15, 17),
            (31, 6, 60, 19),
            (19, 6, 60, 19),
            (31, 0, 3600, 25),
            (14, 6, 60, 14),
            (1, 7, 60, 13),
            (1, 0, 5, 16),
        ] {
            assert_eq!(fit(asked, retries, Span::secs(timeout)), fitted);
        }
    }
}
