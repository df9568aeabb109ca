// SPDX-License-Identifier: GPL-2.0

//! Payloads in guarded pages, and a device's view of them.

use rgni_util::{Error, Fragment, Payload, Random, Result};
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::OnceLock;

/// The size of a simulated page.
pub const PAGE_SIZE: u32 = 4096;

const PAGE: usize = PAGE_SIZE as usize;
static GUARD: [u8; PAGE] = [0xee; PAGE];

/// `len` bytes that depend on `seed`. Their period is prime, so misplaced pages show.
pub fn pattern(seed: u64, len: u32) -> Vec<u8> {
    const PERIOD: usize = 65521;
    static NOISE: OnceLock<Vec<u8>> = OnceLock::new();

    let noise = NOISE.get_or_init(|| {
        let mut random = Random::new(0);
        (0..PERIOD).map(|_| random.bits() as u8).collect()
    });
    let len = len as usize;
    let mut start = Random::new(seed).below(PERIOD as u64) as usize;
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let rest = &noise[std::mem::take(&mut start)..];
        bytes.extend_from_slice(&rest[..rest.len().min(len - bytes.len())]);
    }
    bytes
}

/// How a payload lies in memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    /// Where it starts in its first page.
    pub offset: u32,
    /// The unused bytes at the end of a page that has a gap.
    pub gap: u32,
    /// Those at the start of the page that follows.
    pub indent: u32,
    /// The pages without a gap before each that has one.
    pub run: u32,
    /// It is a GPU's memory: the test fails if the CPU reads it.
    pub on_device: bool,
}

struct Memory {
    bytes: Vec<u8>,
    /// The payload's part of each page: its offset in the payload, and its place in `bytes`.
    pieces: Vec<(usize, Range<usize>)>,
    len: usize,
    mapped: bool,
}

impl Memory {
    fn ranges(&self, offset: usize, len: usize) -> impl Iterator<Item = Range<usize>> + '_ {
        let end = offset + len;
        assert!(end <= self.len, "access past the end of a payload");
        let first = (self.pieces).partition_point(|(at, place)| at + place.len() <= offset);
        self.pieces[first..]
            .iter()
            .take_while(move |(at, _)| *at < end && len > 0)
            .map(move |(at, place)| {
                place.start + offset.saturating_sub(*at)..place.end.min(place.start + end - at)
            })
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        for range in self.ranges(offset, len) {
            bytes.extend_from_slice(&self.bytes[range]);
        }
        bytes
    }

    fn write(&mut self, offset: usize, mut bytes: &[u8]) {
        for range in self.ranges(offset, bytes.len()).collect::<Vec<_>>() {
            let (now, later) = bytes.split_at(range.len());
            self.bytes[range].copy_from_slice(now);
            bytes = later;
        }
    }
}

/// The simulator's [`Payload`].
pub struct Pages {
    /// Lets a test recognise the payload when it comes back.
    pub tag: u64,
    on_device: bool,
    memory: Rc<RefCell<Memory>>,
}

impl Pages {
    /// A payload that holds `content`, with a guard pattern in the rest of its pages.
    pub fn new(tag: u64, shape: Shape, content: &[u8]) -> Self {
        let mut memory = Memory {
            bytes: Vec::with_capacity(content.len().next_multiple_of(PAGE)),
            pieces: Vec::new(),
            len: 0,
            mapped: false,
        };
        let mut start = shape.offset;
        while memory.len < content.len() {
            let gapped = memory.pieces.len() as u32 % (shape.run + 1) == shape.run;
            let end = PAGE_SIZE - if gapped { shape.gap } else { 0 };
            let first = start.min(end - 1);
            let len = ((end - first) as usize).min(content.len() - memory.len);
            let at = memory.bytes.len() + first as usize;
            memory.bytes.extend_from_slice(&GUARD);
            memory.pieces.push((memory.len, at..at + len));
            memory.len += len;
            start = if gapped { shape.indent } else { 0 };
        }
        memory.write(0, content);
        Self {
            tag,
            on_device: shape.on_device,
            memory: Rc::new(RefCell::new(memory)),
        }
    }

    /// The bytes, wherever they are.
    pub fn content(&self) -> Vec<u8> {
        let memory = self.memory.borrow();
        memory.read(0, memory.len)
    }

    /// Whether the bytes around the payload are as they were.
    pub fn guards_intact(&self) -> bool {
        let memory = self.memory.borrow();
        let mut pages = memory.bytes.chunks(PAGE).zip(&memory.pieces);
        pages.all(|(page, (_, place))| {
            let (before, rest) = page.split_at(place.start % PAGE);
            GUARD.starts_with(before) && GUARD.starts_with(&rest[place.len()..])
        })
    }

    /// Takes the pages back and covers them with the guard pattern.
    pub fn retire(self) -> Retired {
        let mut memory = self.memory.borrow_mut();
        assert!(!memory.mapped, "a payload came back while mapped");
        memory.bytes.fill(GUARD[0]);
        Retired(self.memory.clone())
    }

    pub(crate) fn map(&self, offset: u32, len: u32) -> Dma {
        self.memory.borrow_mut().mapped = true;
        Dma {
            memory: self.memory.clone(),
            offset: offset as usize,
            len,
        }
    }

    pub(crate) fn unmap(&self) {
        self.memory.borrow_mut().mapped = false;
    }

    pub(crate) fn fragments_of(&self, offset: u32, len: u32) -> Vec<Fragment> {
        let memory = self.memory.borrow();
        let ranges = memory.ranges(offset as usize, len as usize);
        let fragments = ranges.map(|range| Fragment {
            len: range.len() as u32,
            starts_page: range.start % PAGE == 0,
            ends_page: range.end % PAGE == 0,
        });
        fragments.collect()
    }
}

impl Payload for Pages {
    fn size(&self) -> u32 {
        self.memory.borrow().len as u32
    }

    fn fragments(&self, offset: u32) -> impl Iterator<Item = Fragment> {
        let offset = offset.min(self.size());
        self.fragments_of(offset, self.size() - offset).into_iter()
    }

    fn cpu_accessible(&self) -> bool {
        !self.on_device
    }

    fn read(&self, offset: u32, to: &mut [u8]) -> Result {
        assert!(
            !self.on_device || to.is_empty(),
            "the CPU read a GPU's memory"
        );
        let memory = self.memory.borrow();
        if offset as usize + to.len() > memory.len {
            return Err(Error::InvalidArgument);
        }
        to.copy_from_slice(&memory.read(offset as usize, to.len()));
        Ok(())
    }
}

/// Pages that were given back, and that nothing may touch any more.
pub struct Retired(Rc<RefCell<Memory>>);

impl Retired {
    /// Whether they still hold nothing but the guard pattern.
    pub fn is_untouched(&self) -> bool {
        self.0.borrow().bytes.chunks(PAGE).all(|page| page == GUARD)
    }

    /// Whether a work request or an MR still holds their address.
    pub fn is_reachable(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}

/// Bytes of a payload as a device addresses them. Like a bus address, it outlives the mapping.
#[derive(Clone)]
pub(crate) struct Dma {
    memory: Rc<RefCell<Memory>>,
    offset: usize,
    pub(crate) len: u32,
}

impl Dma {
    pub(crate) fn part(&self, offset: u32, len: u32) -> Self {
        assert!(offset + len <= self.len, "DMA past the end of a mapping");
        Self {
            memory: self.memory.clone(),
            offset: self.offset + offset as usize,
            len,
        }
    }

    pub(crate) fn offset_in_page(&self) -> u64 {
        let memory = self.memory.borrow();
        let first = memory.ranges(self.offset, 1).next();
        first.map_or(0, |range| (range.start % PAGE) as u64)
    }

    pub(crate) fn read(&self) -> Vec<u8> {
        let memory = self.memory.borrow();
        assert!(memory.mapped, "DMA from a payload that is not mapped");
        memory.read(self.offset, self.len as usize)
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        let mut memory = self.memory.borrow_mut();
        assert!(memory.mapped, "DMA to a payload that is not mapped");
        assert_eq!(bytes.len(), self.len as usize);
        memory.write(self.offset, bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given_back() -> (Dma, Retired) {
        let pages = Pages::new(0, Shape::default(), &[1; 10]);
        let dma = pages.map(0, 10);
        pages.unmap();
        (dma, pages.retire())
    }

    #[test]
    #[should_panic(expected = "not mapped")]
    fn late_dma_fails_the_test() {
        given_back().0.write(&[2; 10]);
    }

    #[test]
    fn retired_pages_show_a_write_and_a_kept_address() {
        let (dma, retired) = given_back();
        assert!(retired.is_untouched() && retired.is_reachable());
        dma.memory.borrow_mut().write(9, &[2]);
        drop(dma);
        assert!(!retired.is_untouched() && !retired.is_reachable());
    }

    #[test]
    fn gaps_split_fragments_and_are_guarded() {
        let shape = Shape {
            offset: 4000,
            gap: 6,
            indent: 10,
            run: 1,
            on_device: false,
        };
        let content = pattern(1, 4200);
        let pages = Pages::new(0, shape, &content);
        let fragments = pages.fragments(1);
        let found = fragments.map(|piece| (piece.len, piece.starts_page, piece.ends_page));
        let expected = [(95, false, true), (4090, true, false), (14, false, false)];
        assert!(found.eq(expected));
        assert_eq!(pages.content(), content);
        assert!(pages.guards_intact());
        pages.memory.borrow_mut().bytes[2 * PAGE - 1] = 0;
        assert!(!pages.guards_intact());
    }
}
