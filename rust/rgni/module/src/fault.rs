// SPDX-License-Identifier: GPL-2.0

//! Arms the engines' fault points, through `rgni/faults` in debugfs or another module's hook.
//!
//! While nothing is armed, each point is a static branch.

use kernel::fmt;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed};
use kernel::sync::Arc;
use kernel::time::{delay::fsleep, Delta};
use kernel::uaccess::UserSliceReader;
use rgni_base::random_u64;
use rgni_base::workqueue::{WorkBox, WorkFn, WorkQueue};
use rgni_control::{FaultLine, Rule};
use rgni_server::fault_hook;
use rgni_util::{Fault, Span};

use crate::now;

/// Points are numbered from 1, and each has that bit of [`Points::armed`].
const SLOTS: usize = 64;
const LONGEST_LINE: usize = 128;
const PATCH_PATIENCE: Span = Span::millis(100);

static_assert!(Fault::ALL.len() < SLOTS);

pub(crate) static POINTS: Points = Points::new();

fn is_any_armed() -> bool {
    POINTS.armed.load(Relaxed) != 0 || fault_hook::is_armed()
}

rgni_base::static_key!(AnyArmed = is_any_armed());

/// Whether the failure is to happen now.
#[inline(always)]
pub(crate) fn hit(fault: Fault) -> bool {
    AnyArmed::is_enabled() && POINTS.hit(fault)
}

/// Until when callers wait for the [`Patch`] that is under way, or zero if none is.
static PATCH_DEADLINE: Atomic<u64> = Atomic::new(0);

struct Patch;

impl WorkFn for Patch {
    fn run(_: WorkBox<Self>) {
        AnyArmed::update();
        PATCH_DEADLINE.store(0, Relaxed);
    }
}

/// Keeps the branches in step with the hook's word, of whose changes nobody tells.
///
/// Patching code takes the CPU hotplug lock, whose holder may be waiting for write-back. So a
/// workqueue does it, and the data path waits for that only briefly.
pub(crate) struct Patcher(WorkQueue);

impl Patcher {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let queue = WorkQueue::background(c"rgni_faults")?;
        Ok(Arc::new(Self(queue), GFP_KERNEL)?)
    }

    /// Each entry to an engine calls this first. It may sleep.
    #[inline(always)]
    pub(crate) fn refresh(&self) {
        if AnyArmed::is_enabled() || fault_hook::is_armed() {
            self.settle();
        }
    }

    #[cold]
    fn settle(&self) {
        if AnyArmed::is_enabled() == is_any_armed() {
            return;
        }
        let deadline = now().after(PATCH_PATIENCE).0;
        if PATCH_DEADLINE.cmpxchg(0, deadline, Relaxed).is_ok() {
            match WorkBox::new(kernel::new_work!(), Patch) {
                Ok(patch) => self.0.enqueue(patch),
                Err(_) => PATCH_DEADLINE.store(0, Relaxed),
            }
        }
        // Whoever armed a point expects it to act on the very next call.
        while !AnyArmed::is_enabled() && now().0 < PATCH_DEADLINE.load(Relaxed) {
            fsleep(Delta::from_millis(1));
        }
    }
}

/// What is left of a [`Rule`], and how often the point failed.
struct Point {
    skip: Atomic<u64>,
    times: Atomic<u64>,
    one_in: Atomic<u64>,
    hits: Atomic<u64>,
}

/// Changes a word that others change too, and returns what it was.
fn update(word: &Atomic<u64>, change: impl Fn(u64) -> u64) -> u64 {
    let mut old = word.load(Relaxed);
    while let Err(found) = word.cmpxchg(old, change(old), Full) {
        old = found;
    }
    old
}

fn bit(fault: Fault) -> u64 {
    1u64.wrapping_shl(fault as u32)
}

pub(crate) struct Points {
    armed: Atomic<u64>,
    points: [Point; SLOTS],
}

impl Points {
    const fn new() -> Self {
        #[expect(clippy::declare_interior_mutable_const)]
        const OFF: Point = Point {
            skip: Atomic::new(0),
            times: Atomic::new(0),
            one_in: Atomic::new(1),
            hits: Atomic::new(0),
        };
        Self {
            armed: Atomic::new(0),
            points: [OFF; SLOTS],
        }
    }

    fn point(&self, fault: Fault) -> &Point {
        &self.points[fault as usize % SLOTS]
    }

    fn set_armed(&self, bit: u64, on: bool) {
        update(&self.armed, |all| if on { all | bit } else { all & !bit });
    }

    #[cold]
    #[inline(never)]
    fn hit(&self, fault: Fault) -> bool {
        // ORDERING: The rule was stored before its bit was set.
        let armed = self.armed.load(Acquire) & bit(fault) != 0;
        let hit = (armed && self.follow_rule(fault)) || fault_hook::hit(fault as u32);
        if hit {
            self.point(fault).hits.add(1, Relaxed);
        }
        hit
    }

    fn follow_rule(&self, fault: Fault) -> bool {
        let point = self.point(fault);
        let count_down = |left: u64| match left {
            Rule::FOREVER => left,
            _ => left.saturating_sub(1),
        };
        if update(&point.skip, count_down) != 0
            || random_u64().checked_rem(point.one_in.load(Relaxed)) != Some(0)
        {
            return false;
        }
        let left = update(&point.times, count_down);
        if left == 1 {
            self.set_armed(bit(fault), false);
        }
        left != 0
    }

    fn arm(&self, fault: Fault, rule: Option<Rule>) {
        self.set_armed(bit(fault), false);
        if let Some(rule) = rule {
            let point = self.point(fault);
            point.skip.store(rule.skip, Relaxed);
            point.times.store(rule.times, Relaxed);
            point.one_in.store(rule.one_in, Relaxed);
            point.hits.store(0, Relaxed);
            self.set_armed(bit(fault), true);
        }
    }

    fn command(&self, line: &str) -> Result {
        let FaultLine { point, rule } = FaultLine::parse(line).ok_or(EINVAL)?;
        if point.eq_ignore_ascii_case("all") && rule.is_none() {
            Fault::ALL.iter().for_each(|&fault| self.arm(fault, None));
            return Ok(());
        }
        let fault = (Fault::ALL.iter()).find(|fault| fault.name().eq_ignore_ascii_case(point));
        self.arm(*fault.ok_or(EINVAL)?, rule);
        Ok(())
    }

    pub(crate) fn show(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for &fault in Fault::ALL {
            let (name, number, point) = (fault.name(), fault as u32, self.point(fault));
            let armed = u8::from(self.armed.load(Relaxed) & bit(fault) != 0);
            let hits = point.hits.load(Relaxed);
            write!(out, "{name} number={number} hits={hits} armed={armed}")?;
            if armed != 0 {
                let (skip, one_in) = (point.skip.load(Relaxed), point.one_in.load(Relaxed));
                write!(out, " skip={skip} one_in={one_in}")?;
                match point.times.load(Relaxed) {
                    Rule::FOREVER => {}
                    times => write!(out, " times={times}")?,
                }
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

pub(crate) fn store(reader: &mut UserSliceReader) -> Result {
    let mut line = [0; LONGEST_LINE];
    let line = line.get_mut(..reader.len()).ok_or(EINVAL)?;
    reader.read_slice(line)?;
    POINTS.command(core::str::from_utf8(line)?).inspect_err(|_| {
        rgni_base::limited!(pr_err!(
            "faults takes a point that it lists, then off, always, once, times N, skip N or one_in N\n"
        ));
    })?;
    AnyArmed::update();
    Ok(())
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_fault)]
mod tests {
    use super::*;

    static OURS: Points = Points::new();

    fn pattern(fault: Fault) -> [bool; 6] {
        core::array::from_fn(|_| OURS.hit(fault))
    }

    #[test]
    fn a_rule_skips_then_fails_then_ends() -> Result {
        OURS.command("send skip 2 times 3\n")?;
        assert!(!OURS.hit(Fault::Rdma));
        assert_eq!(
            pattern(Fault::Send),
            [false, false, true, true, true, false]
        );
        assert_eq!(OURS.point(Fault::Send).hits.load(Relaxed), 3);
        assert_eq!(OURS.armed.load(Relaxed), 0);
        Ok(())
    }

    #[test]
    fn the_branch_is_on_only_while_a_point_is_armed() -> Result {
        POINTS.command("spoil_bulk once")?;
        assert!(!hit(Fault::SpoilBulk));
        AnyArmed::update();
        assert!(hit(Fault::SpoilBulk) && !hit(Fault::SpoilBulk));
        // Dropping a patcher waits for its work.
        Patcher::new()?.refresh();
        assert!(!AnyArmed::is_enabled());
        Ok(())
    }

    #[test]
    fn one_in_n_is_about_that_often() -> Result {
        OURS.command("map one_in 4")?;
        let hits = (0..4000).filter(|_| OURS.hit(Fault::Map)).count();
        assert!((800..1200).contains(&hits));
        OURS.command("all off")?;
        assert_eq!(pattern(Fault::Map), [false; 6]);
        Ok(())
    }

    #[test]
    fn a_bad_line_arms_nothing() {
        let bad = "|send|nonsense once|send times|send times 0|send one_in 0|send skip -1|\
                   send off once|send once more|all once";
        for line in bad.split('|') {
            assert_eq!(OURS.command(line), Err(EINVAL));
        }
        assert_eq!(OURS.armed.load(Relaxed), 0);
    }

    #[test]
    fn every_point_has_a_bit_of_its_own() {
        let all = Fault::ALL.iter().fold(0u64, |all, &it| all | bit(it));
        assert_eq!(all.count_ones() as usize, Fault::ALL.len());
    }
}
