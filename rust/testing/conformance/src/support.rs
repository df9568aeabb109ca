// SPDX-License-Identifier: GPL-2.0

//! Verdicts, waiting and test patterns.

use crate::{Fixture, Layout};
use core::fmt;
use core::panic::Location;
use rgni_hal::{Destination, PayloadOf};
use rgni_util::{Error, Payload, Span, Unaccepted};

/// Long enough for a device to run out of retries.
const PATIENCE: Span = Span::secs(30);
const NAP: Span = Span::millis(2);

/// The services of the two ends.
pub(crate) const NEAR: u32 = 0x7465_7301;
pub(crate) const FAR: u32 = 0x7465_7302;
/// A service that nobody opens.
pub(crate) const NOBODY: u32 = 0x7465_7303;

/// Why a case failed, and where.
#[derive(Clone, Copy, Debug)]
pub struct Failed {
    place: &'static Location<'static>,
    what: &'static str,
    error: Option<Error>,
}

/// The result of a case, or of a step in one.
pub type Verdict<T = ()> = Result<T, Failed>;

impl Failed {
    #[track_caller]
    pub(crate) fn new(what: &'static str) -> Self {
        Self {
            place: Location::caller(),
            what,
            error: None,
        }
    }
}

impl From<Error> for Failed {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self {
            error: Some(error),
            ..Self::new("the call to succeed")
        }
    }
}

impl<T> From<Unaccepted<T>> for Failed {
    #[track_caller]
    fn from(rejected: Unaccepted<T>) -> Self {
        Self::from(rejected.0)
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: expected {}", self.place, self.what)?;
        self.error.map_or(Ok(()), |error| write!(f, ": {error:?}"))
    }
}

/// The error of a call that hands its argument back.
pub(crate) fn rejection<T, U>(result: Result<T, Unaccepted<U>>) -> Option<Error> {
    result.err().map(Error::from)
}

pub(crate) fn destination(fixture: &impl Fixture, service: u32) -> Destination {
    Destination {
        address: fixture.address(),
        service,
    }
}

/// Tries `attempt` until it has a value, for at most `span`.
pub(crate) fn within<F: Fixture, T>(
    fixture: &mut F,
    span: Span,
    mut attempt: impl FnMut(&F) -> Verdict<Option<T>>,
) -> Verdict<Option<T>> {
    let deadline = fixture.now().after(span);
    loop {
        let value = attempt(fixture)?;
        if value.is_some() || fixture.now() >= deadline {
            return Ok(value);
        }
        fixture.wait(fixture.now().after(NAP));
    }
}

/// Tries `attempt` until it has a value.
#[track_caller]
pub(crate) fn until<F: Fixture, T>(
    fixture: &mut F,
    attempt: impl FnMut(&F) -> Verdict<Option<T>>,
) -> Verdict<T> {
    within(fixture, PATIENCE, attempt)?.ok_or(Failed::new("the wait to end"))
}

/// The content of a source. It differs from page to page, and is never zero.
pub(crate) fn pattern(index: u32) -> u8 {
    (index.wrapping_mul(0x9e37_79b1) >> 24) as u8 | 1
}

/// A layout without gaps.
pub(crate) const fn span(offset: u32, len: u32) -> Layout {
    Layout {
        offset,
        len,
        gap: 0,
    }
}

/// Checks that a payload's byte `n` is `byte(n)`, and that nothing around it has changed.
#[track_caller]
pub(crate) fn verify<F: Fixture>(
    fixture: &F,
    payload: &PayloadOf<F::Hal>,
    layout: Layout,
    byte: impl Fn(u32) -> u8,
) -> Verdict {
    check!(payload.size() == layout.len);
    let mut chunk = [0; 64];
    for offset in (0..layout.len).step_by(chunk.len()) {
        let len = chunk.len().min(layout.len.saturating_sub(offset) as usize);
        let chunk = chunk.get_mut(..len).unwrap_or_default();
        payload.read(offset, chunk)?;
        if !(offset..).zip(&*chunk).all(|(n, found)| byte(n) == *found) {
            return Err(Failed::new("other bytes in the payload"));
        }
    }
    check!(fixture.guards_intact(payload, layout));
    Ok(())
}
