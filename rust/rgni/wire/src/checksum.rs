// SPDX-License-Identifier: GPL-2.0

//! The Internet checksum (RFC 1071), over little-endian words.

/// A running sum.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(u64);

impl Sum {
    /// Adds `bytes`. Only the last part may have an odd length.
    pub fn add(&mut self, bytes: &[u8]) {
        let mut rest = bytes;
        while let Some((word, tail)) = rest.split_first_chunk() {
            self.add_word(*word);
            rest = tail;
        }
        let mut last = [0; 8];
        last.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
        self.add_word(last);
    }

    fn add_word(&mut self, word: [u8; 8]) {
        let (sum, carry) = self.0.overflowing_add(u64::from_le_bytes(word));
        self.0 = sum.wrapping_add(carry.into());
    }

    /// The checksum. It is never zero, which the wire uses for "none".
    pub fn finish(self) -> u16 {
        let mut sum = self.0;
        while sum > 0xffff {
            sum = (sum & 0xffff).wrapping_add(sum >> 16);
        }
        // In ones' complement both are zero.
        match !(sum as u16) {
            0 => 0xffff,
            checksum => checksum,
        }
    }
}
