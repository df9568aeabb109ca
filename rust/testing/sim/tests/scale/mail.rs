// SPDX-License-Identifier: GPL-2.0

//! The checker, in a few bytes a message: each must arrive once, where it was sent.

use rgni_sim::{Pages, Shape};
use rgni_transport::Outcome;

/// As long as LNet's.
const HEADER: usize = 72;

struct Letter {
    path: (u32, u32),
    arrived: bool,
    ended: bool,
}

#[derive(Default)]
pub(crate) struct Mail {
    letters: Vec<Letter>,
    pub(crate) arrived: usize,
    pub(crate) delivered: usize,
    pub(crate) failures: Vec<Outcome>,
}

impl Mail {
    pub(crate) fn unfinished(&self) -> usize {
        self.letters.len() - self.delivered - self.failures.len()
    }

    /// The empty payload of a new message.
    pub(crate) fn write(&mut self, from: usize, to: usize) -> Pages {
        let id = self.letters.len() as u64;
        self.letters.push(Letter {
            path: (from as u32, to as u32),
            arrived: false,
            ended: false,
        });
        Pages::new(id, Shape::default(), &[])
    }

    /// The receiver and the header of a message.
    pub(crate) fn envelope(&self, payload: &Pages) -> (usize, [u8; HEADER]) {
        let mut header = [0; HEADER];
        header[HEADER - 8..].copy_from_slice(&payload.tag.to_le_bytes());
        (self.letters[payload.tag as usize].path.1 as usize, header)
    }

    pub(crate) fn arrive(&mut self, from: usize, to: usize, header: &[u8]) {
        let id = u64::from_le_bytes(*header.last_chunk().expect("a short header"));
        let letter = &mut self.letters[id as usize];
        assert_eq!(letter.path, (from as u32, to as u32), "{id} went astray");
        assert!(!letter.arrived, "{id} arrived twice");
        letter.arrived = true;
        self.arrived += 1;
    }

    pub(crate) fn complete(&mut self, payload: &Pages, outcome: Outcome) {
        let (id, letter) = (payload.tag, &mut self.letters[payload.tag as usize]);
        assert!(!letter.ended, "{id} completed twice");
        letter.ended = true;
        if outcome == Outcome::Delivered(0) {
            assert!(letter.arrived, "{id} was lost");
            self.delivered += 1;
        } else {
            self.failures.push(outcome);
        }
    }
}
