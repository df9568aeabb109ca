// SPDX-License-Identifier: GPL-2.0

//! What each end knows of a run's messages, and whether the two agree.

use rgni_client::Fate;

use crate::faults::{Violation, Violations};
use crate::ranges::Ranges;

/// The target's notes.
#[derive(Default)]
pub(crate) struct Arrivals {
    pub(crate) faults: Violations,
    /// Messages whose header came.
    pub(crate) seen: Ranges,
    /// The PUTs among them whose payload did not.
    pub(crate) dropped: Ranges,
}

impl Arrivals {
    pub(crate) fn note(&mut self, number: u64) {
        let in_order = number >= self.seen.end();
        match self.seen.insert(number) {
            Ok(true) => self.faults.expect(in_order, Violation::Order),
            Ok(false) => self.faults.add(Violation::Duplicate, 1),
            Err(_) => self.faults.add(Violation::Untracked, 1),
        }
    }

    pub(crate) fn note_dropped(&mut self, number: u64) {
        let noted = self.dropped.insert(number).is_ok();
        self.faults.expect(noted, Violation::Untracked);
    }
}

/// The initiator's notes: what the transport said of each message.
#[derive(Default)]
pub(crate) struct Claims {
    pub(crate) faults: Violations,
    pub(crate) delivered: u64,
    pub(crate) not_sent: u64,
    pub(crate) refused: u64,
    pub(crate) unknown: u64,
    must_arrive: Ranges,
    may_arrive: Ranges,
}

impl Claims {
    pub(crate) fn note(&mut self, number: u64, fate: Fate) {
        let (count, set) = match fate {
            Fate::Delivered => (&mut self.delivered, Some(&mut self.must_arrive)),
            Fate::NotSent => (&mut self.not_sent, None),
            Fate::Refused => (&mut self.refused, Some(&mut self.may_arrive)),
            Fate::Unknown => (&mut self.unknown, Some(&mut self.may_arrive)),
        };
        *count += 1;
        if let Some(set) = set {
            let noted = set.insert(number).is_ok();
            self.faults.expect(noted, Violation::Untracked);
        }
    }

    /// Holds the claims against the target's notes, and takes over its faults.
    pub(crate) fn reconcile(&mut self, arrivals: &Arrivals) {
        let confirmed = self.must_arrive.shared_with(&arrivals.seen);
        let excused = self.may_arrive.shared_with(&arrivals.seen);
        let unexplained = (arrivals.seen.count() - confirmed).saturating_sub(excused);
        let empty_handed = self.must_arrive.shared_with(&arrivals.dropped);

        self.faults.merge(&arrivals.faults);
        self.faults
            .add(Violation::Loss, self.must_arrive.count() - confirmed);
        self.faults.add(Violation::Loss, empty_handed);
        self.faults.add(Violation::Phantom, unexplained);
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_perf_ledger)]
mod tests {
    use super::*;
    use rgni_client::Fate::{Delivered, NotSent, Refused, Unknown};

    fn verdict(fates: &[Fate], seen: &[u64], dropped: &[u64]) -> Violations {
        let (mut claims, mut arrivals) = (Claims::default(), Arrivals::default());
        for (number, &fate) in fates.iter().enumerate().rev() {
            claims.note(number as u64, fate);
        }
        seen.iter().for_each(|&number| arrivals.note(number));
        dropped
            .iter()
            .for_each(|&number| arrivals.note_dropped(number));
        claims.reconcile(&arrivals);
        claims.faults
    }

    #[test]
    fn true_fates_pass() {
        let fates = [Delivered, NotSent, Unknown, Unknown, Refused, Delivered];
        assert!(verdict(&fates, &[0, 3, 4, 5], &[3]) == Violations::default());
    }

    #[test]
    fn loss_shows() {
        let loss = Violations::one(Violation::Loss);
        assert!(verdict(&[Delivered; 3], &[0, 2], &[]) == loss);
        assert!(verdict(&[Delivered; 3], &[0, 1], &[]) == loss);
        assert!(verdict(&[Delivered; 3], &[0, 1, 2], &[1]) == loss);
        assert!(verdict(&[Delivered, Unknown], &[1], &[]) == loss);
    }

    #[test]
    fn a_duplicate_shows() {
        assert!(verdict(&[Delivered; 2], &[0, 1, 0], &[]) == Violations::one(Violation::Duplicate));
    }

    #[test]
    fn disorder_shows() {
        assert!(verdict(&[Delivered; 3], &[0, 2, 1], &[]) == Violations::one(Violation::Order));
    }

    #[test]
    fn a_phantom_shows() {
        let phantom = Violations::one(Violation::Phantom);
        assert!(verdict(&[Delivered, NotSent], &[0, 1], &[]) == phantom);
        assert!(verdict(&[Delivered], &[0, 7], &[]) == phantom);
    }
}
