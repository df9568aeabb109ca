// SPDX-License-Identifier: GPL-2.0

//! What a run and a server say to each other, in little-endian words of 64 bits.

use kernel::prelude::*;

use crate::faults::Violation;
use crate::layout::Layout;
use crate::ledger::Arrivals;
use crate::pattern::load;
use crate::ranges::{Ranges, MAX_RANGES};

/// "perf".
pub(crate) const SERVICE: u32 = 0x7065_7266;

pub(crate) const MAX_DEPTH: u64 = 1024;
pub(crate) const MAX_REPORT: u64 = 8 * (Violation::ALL.len() + 2 * (1 + 2 * MAX_RANGES)) as u64;

const BEGIN: u64 = 1;
const DATA: u64 = 2;
const REPORT: u64 = 3;
const END: u64 = 4;

pub(crate) type HeaderBytes = [u8; 48];

/// The buffers that a run wants the server to use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PerfShape {
    pub(crate) size: u64,
    pub(crate) offset: u64,
    pub(crate) gaps: bool,
    pub(crate) depth: u64,
}

impl PerfShape {
    /// The layout and depth, if all is within its limits.
    pub(crate) fn check(&self) -> Option<(Layout, usize)> {
        let layout = Layout::new(self.size, self.offset, self.gaps)?;
        (1..=MAX_DEPTH)
            .contains(&self.depth)
            .then_some((layout, self.depth as usize))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PerfVerb {
    /// An empty GET, which is refused if the run cannot be served. It may be repeated.
    Begin(PerfShape),
    /// The message with this number.
    Data(u64),
    /// A GET of the server's notes. They are empty while it has transfers in progress.
    Report,
    /// An empty GET that lets the server forget the run.
    End,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PerfHeader {
    /// Random, and the same throughout a run.
    pub(crate) run: u64,
    pub(crate) verb: PerfVerb,
}

impl PerfHeader {
    pub(crate) fn emit<'a>(&self, bytes: &'a mut HeaderBytes) -> &'a [u8] {
        let words: &[u64] = match self.verb {
            PerfVerb::Begin(shape) => {
                let PerfShape {
                    size,
                    offset,
                    gaps,
                    depth,
                } = shape;
                &[BEGIN, self.run, size, offset, gaps.into(), depth]
            }
            PerfVerb::Data(number) => &[DATA, self.run, number],
            PerfVerb::Report => &[REPORT, self.run],
            PerfVerb::End => &[END, self.run],
        };
        store(bytes, words.iter().copied());
        &bytes[..8 * words.len()]
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let mut words = words(bytes);
        let (verb, run) = (words.next()?, words.next()?);
        let verb = match verb {
            BEGIN => PerfVerb::Begin(PerfShape {
                size: words.next()?,
                offset: words.next()?,
                gaps: words.next()? != 0,
                depth: words.next()?,
            }),
            DATA => PerfVerb::Data(words.next()?),
            REPORT => PerfVerb::Report,
            END => PerfVerb::End,
            _ => return None,
        };
        (words.next().is_none() && bytes.len() % 8 == 0).then_some(Self { run, verb })
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> + '_ {
    bytes.chunks_exact(8).map(load)
}

pub(crate) fn store(bytes: &mut [u8], words: impl Iterator<Item = u64>) {
    for (place, word) in bytes.chunks_exact_mut(8).zip(words) {
        place.copy_from_slice(&word.to_le_bytes());
    }
}

/// The fault counts, and then each set as its number of ranges and their bounds.
pub(crate) fn report(arrivals: &Arrivals) -> impl Iterator<Item = u64> + '_ {
    fn set(ranges: &Ranges) -> impl Iterator<Item = u64> + '_ {
        let ranges = ranges.as_slice();
        let bounds = ranges.iter().flat_map(|range| [range.start, range.end]);
        Iterator::chain(core::iter::once(ranges.len() as u64), bounds)
    }

    let counts = Violation::ALL
        .into_iter()
        .map(|fault| arrivals.faults.count(fault));
    Iterator::chain(
        counts,
        [&arrivals.seen, &arrivals.dropped]
            .into_iter()
            .flat_map(set),
    )
}

pub(crate) fn parse_report(bytes: &[u8]) -> Result<Arrivals> {
    let mut words = words(bytes);
    let mut next = || words.next().ok_or(EINVAL);
    let mut arrivals = Arrivals::default();
    for fault in Violation::ALL {
        arrivals.faults.add(fault, next()?);
    }
    for set in [&mut arrivals.seen, &mut arrivals.dropped] {
        for _ in 0..next()? {
            set.append(next()?..next()?)?;
        }
    }
    Ok(arrivals)
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rgni_perf_protocol)]
mod tests {
    use super::*;
    use crate::ledger::Claims;
    use rgni_client::Fate;
    use rgni_util::Random;

    #[test]
    fn headers_parse_only_when_whole() {
        let shape = PerfShape {
            size: 1,
            offset: 2,
            gaps: true,
            depth: 3,
        };
        for verb in [
            PerfVerb::Begin(shape),
            PerfVerb::Data(9),
            PerfVerb::Report,
            PerfVerb::End,
        ] {
            let (header, mut bytes) = (PerfHeader { run: 77, verb }, [0; 48]);
            let bytes = header.emit(&mut bytes);
            assert!(PerfHeader::parse(bytes) == Some(header));
            assert!((0..bytes.len()).all(|len| PerfHeader::parse(&bytes[..len]).is_none()));
        }
    }

    #[test]
    fn reports_parse_only_when_whole() -> Result {
        let mut sent = Arrivals::default();
        [0, 1, 1, 5]
            .into_iter()
            .for_each(|number| sent.note(number));
        sent.note_dropped(5);
        let mut bytes = KVec::from_elem(0, 8 * report(&sent).count(), GFP_KERNEL)?;
        store(&mut bytes, report(&sent));

        let got = parse_report(&bytes)?;
        assert!(got.faults == sent.faults && got.faults.count(Violation::Duplicate) == 1);
        assert!(got.seen.as_slice() == [0..2, 5..6] && got.dropped.count() == 1);
        assert!((0..bytes.len()).all(|len| parse_report(&bytes[..len]).is_err()));
        Ok(())
    }

    /// Words that are mostly below `bound`, or else at an edge.
    fn fuzzed<'a>(random: &mut Random, bytes: &'a mut [u8], bound: u64) -> &'a [u8] {
        let mut word = || match random.below(16) {
            0 => random.bits() >> random.below(64),
            1 => u64::MAX - random.below(3),
            _ => random.below(bound),
        };
        store(bytes, core::iter::repeat_with(&mut word));
        let words = random.below(bytes.len() as u64 / 8 + 1) as usize;
        &bytes[..(8 * words).saturating_sub((random.below(16) == 0).into())]
    }

    #[test]
    fn fuzzed_headers_mean_the_same_when_emitted_and_shape_sound_buffers() {
        let (mut random, mut served) = (Random::new(1), 0);
        for _ in 0..20_000 {
            let Some(header) = PerfHeader::parse(fuzzed(&mut random, &mut [0; 56], 5)) else {
                continue;
            };
            assert!(PerfHeader::parse(header.emit(&mut [0; 48])) == Some(header));
            let PerfVerb::Begin(shape) = header.verb else {
                continue;
            };
            if let Some((layout, _)) = shape.check() {
                assert!(layout.pieces().all(|piece| piece.end < layout.footprint()));
                assert!(layout.pieces().map(|it| it.len() as u64).sum::<u64>() == shape.size);
                served += 1;
            }
        }
        assert!(served > 100);
    }

    #[test]
    fn fuzzed_reports_account_for_every_message() {
        let (mut random, mut with_ranges) = (Random::new(1), 0);
        for _ in 0..20_000 {
            let Ok(mut arrivals) = parse_report(fuzzed(&mut random, &mut [0; 256], 3)) else {
                continue;
            };
            let mut claims = Claims::default();
            claims.note(1, Fate::Delivered);
            arrivals.faults = Default::default();
            claims.reconcile(&arrivals);
            let has_it = |set: &Ranges| u64::from(set.as_slice().iter().any(|it| it.contains(&1)));
            let (seen, dropped) = (has_it(&arrivals.seen), has_it(&arrivals.dropped));
            assert!(claims.faults.count(Violation::Loss) == 1 - seen + dropped);
            assert!(claims.faults.count(Violation::Phantom) == arrivals.seen.count() - seen);
            with_ranges += seen;
        }
        assert!(with_ranges > 100);
    }
}
