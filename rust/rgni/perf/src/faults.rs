// SPDX-License-Identifier: GPL-2.0

//! The ways in which the transport can break its word.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    /// A header, a payload or its length is wrong.
    Content,
    /// A message came after one that was sent later.
    Order,
    /// A message was reported as delivered, and the peer does not have it.
    Loss,
    /// A message came twice.
    Duplicate,
    /// A message was reported as not sent, or never submitted, and the peer has it.
    Phantom,
    /// Bytes round a payload or between its fragments changed.
    Guard,
    /// A payload changed after its pages had been given back.
    Late,
    /// The numbers were too scattered to keep track of.
    Untracked,
}

impl Violation {
    pub(crate) const ALL: [Self; 8] = [
        Self::Content,
        Self::Order,
        Self::Loss,
        Self::Duplicate,
        Self::Phantom,
        Self::Guard,
        Self::Late,
        Self::Untracked,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Content => "content",
            Self::Order => "order",
            Self::Loss => "loss",
            Self::Duplicate => "duplicate",
            Self::Phantom => "phantom",
            Self::Guard => "guard",
            Self::Late => "late",
            Self::Untracked => "untracked",
        }
    }
}

/// A count for each [`Violation`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Violations([u64; Violation::ALL.len()]);

impl Violations {
    pub(crate) fn count(&self, fault: Violation) -> u64 {
        self.0[fault as usize]
    }

    pub(crate) fn add(&mut self, fault: Violation, count: u64) {
        self.0[fault as usize] = self.count(fault).saturating_add(count);
    }

    /// Counts `fault` unless things are `fine`.
    pub(crate) fn expect(&mut self, fine: bool, fault: Violation) {
        self.add(fault, u64::from(!fine));
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        for fault in Violation::ALL {
            self.add(fault, other.count(fault));
        }
    }

    /// Exactly one fault.
    #[cfg(rgni_kunit)]
    pub(crate) fn one(fault: Violation) -> Self {
        let mut faults = Self::default();
        faults.add(fault, 1);
        faults
    }
}
