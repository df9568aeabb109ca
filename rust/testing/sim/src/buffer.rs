// SPDX-License-Identifier: GPL-2.0

//! Message buffers that count in full, yet take the host's memory only while they are in use.

use crate::host;
use rgni_hal::Direction;
use rgni_util::{Id, Result};
use std::cell::OnceCell;
use std::ops::{Deref, DerefMut};

/// Not zero, which the platform does not promise.
const FILLER: u8 = 0xa5;
static BLANK: [u8; 1 << 15] = [FILLER; 1 << 15];

/// The simulator's [`Platform::Buffer`](rgni_util::Platform::Buffer).
pub struct Buffer {
    len: usize,
    /// The bytes before the filler, until `whole` is made.
    start: Vec<u8>,
    whole: OnceCell<Box<[u8]>>,
    /// For which back end, and which way.
    mapping: Option<(Id, Direction)>,
}

impl Buffer {
    pub(crate) fn new(len: usize) -> Result<Self> {
        host::allocate(len)?;
        Ok(Self {
            len,
            start: Vec::new(),
            whole: OnceCell::new(),
            mapping: None,
        })
    }

    pub(crate) fn map(&mut self, device: Id, direction: Direction) {
        if self.mapping != Some((device, direction)) {
            self.unmap();
            self.mapping = Some((device, direction));
            host::count_mapping(true);
        }
    }

    pub(crate) fn unmap(&mut self) {
        if self.mapping.take().is_some() {
            host::count_mapping(false);
        }
    }

    /// Turns all bytes into filler.
    pub(crate) fn blank(&mut self) {
        (self.start, self.whole) = (Vec::new(), OnceCell::new());
    }

    /// Stores only the first `len` bytes, if the rest are filler.
    pub(crate) fn shrink(&mut self, len: usize) {
        let whole = self.whole.get();
        if let Some(whole) = whole.filter(|whole| BLANK.starts_with(&whole[len..])) {
            (self.start, self.whole) = (whole[..len].to_vec(), OnceCell::new());
        }
    }

    /// Writes as a device does. `None` if the bytes do not fit.
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) -> Option<()> {
        let end = Some(offset + bytes.len()).filter(|end| *end <= self.len)?;
        let place = match self.whole.get_mut() {
            Some(whole) => &mut whole[..],
            None => {
                self.start.resize(end.max(self.start.len()), FILLER);
                &mut self.start[..]
            }
        };
        place[offset..end].copy_from_slice(bytes);
        Some(())
    }

    fn expand(&self) -> &[u8] {
        self.whole.get_or_init(|| {
            let mut whole = vec![FILLER; self.len];
            whole[..self.start.len()].copy_from_slice(&self.start);
            whole.into()
        })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let blank = self.start.is_empty() && self.whole.get().is_none();
        match BLANK.get(..self.len) {
            Some(filler) if blank => filler,
            _ => self.expand(),
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.expand();
        self.whole.get_mut().expect("it was just made")
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.unmap();
        host::free(self.len);
    }
}
