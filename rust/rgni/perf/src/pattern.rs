// SPDX-License-Identifier: GPL-2.0

//! The content of payloads, which differs from word to word and from message to message.

/// The value of every byte of a buffer that is not in use as payload.
pub(crate) const GUARD: u8 = 0xa5;

/// Odd, so that the words of a payload never repeat.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
const WORD: usize = 8;

/// The bytes of one payload, from some position on.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    /// The word that holds the next byte.
    word: u64,
    /// How many of its bytes are behind us.
    used: usize,
}

impl Pattern {
    pub(crate) fn new(run: u64, number: u64) -> Self {
        let mixed = (run ^ number).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        Self {
            word: (mixed ^ (mixed >> 29)).wrapping_mul(0x94d0_49bb_1331_11eb) ^ (mixed >> 32),
            used: 0,
        }
    }

    fn next_word(&mut self) -> u64 {
        let word = self.word;
        self.word = word.wrapping_add(STEP);
        word
    }

    fn next_byte(&mut self) -> u8 {
        let byte = self.word.to_le_bytes()[self.used % WORD];
        self.used = (self.used + 1) % WORD;
        if self.used == 0 {
            self.next_word();
        }
        byte
    }

    /// How many of `len` bytes come before the next whole word.
    fn head(&self, len: usize) -> usize {
        len.min((WORD - self.used) % WORD)
    }

    /// Writes the next bytes.
    pub(crate) fn fill(&mut self, bytes: &mut [u8]) {
        let (head, rest) = bytes.split_at_mut(self.head(bytes.len()));
        head.fill_with(|| self.next_byte());
        let mut words = rest.chunks_exact_mut(WORD);
        for word in &mut words {
            word.copy_from_slice(&self.next_word().to_le_bytes());
        }
        words.into_remainder().fill_with(|| self.next_byte());
    }

    /// Whether these are the next bytes.
    pub(crate) fn matches(&mut self, bytes: &[u8]) -> bool {
        let (head, rest) = bytes.split_at(self.head(bytes.len()));
        let words = rest.chunks_exact(WORD);
        let tail = words.remainder();
        let mut difference = 0;
        for byte in head {
            difference |= u64::from(byte ^ self.next_byte());
        }
        for word in words {
            difference |= load(word) ^ self.next_word();
        }
        for byte in tail {
            difference |= u64::from(byte ^ self.next_byte());
        }
        difference == 0
    }
}

pub(crate) fn is_guard(bytes: &[u8]) -> bool {
    let guard = u64::from_le_bytes([GUARD; WORD]);
    let words = bytes.chunks_exact(WORD);
    words.remainder().iter().all(|&byte| byte == GUARD)
        && words.fold(0, |difference, word| difference | (load(word) ^ guard)) == 0
}

/// The value of a little-endian word.
pub(crate) fn load(word: &[u8]) -> u64 {
    word.try_into().map_or(0, u64::from_le_bytes)
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_perf_pattern)]
mod tests {
    use super::*;

    fn payload(run: u64, number: u64) -> [u8; 43] {
        let mut bytes = [0; 43];
        Pattern::new(run, number).fill(&mut bytes);
        bytes
    }

    #[test]
    fn is_the_same_however_it_is_cut() {
        let whole = payload(1, 2);
        for cut in 0..=whole.len() {
            let mut bytes = [0; 43];
            let (mut writer, mut reader) = (Pattern::new(1, 2), Pattern::new(1, 2));
            writer.fill(&mut bytes[..cut]);
            writer.fill(&mut bytes[cut..]);
            assert!(bytes == whole);
            assert!(reader.matches(&whole[..cut]) && reader.matches(&whole[cut..]));
        }
    }

    #[test]
    fn shows_any_wrong_byte() {
        for wrong in 0..43 {
            let mut bytes = payload(1, 2);
            bytes[wrong] ^= 0x10;
            let mut reader = Pattern::new(1, 2);
            assert!(!(reader.matches(&bytes[..3]) && reader.matches(&bytes[3..])));

            let mut guard = [GUARD; 43];
            guard[wrong] ^= 0x10;
            assert!(!is_guard(&guard));
        }
    }

    #[test]
    fn shows_bytes_from_elsewhere() {
        assert!(!Pattern::new(1, 2).matches(&payload(1, 3)));
        assert!(!Pattern::new(1, 2).matches(&payload(9, 2)));
        assert!(!Pattern::new(1, 2).matches(&payload(1, 2)[8..]));
    }
}
