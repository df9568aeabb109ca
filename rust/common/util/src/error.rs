// SPDX-License-Identifier: GPL-2.0

//! The results of calls to an engine.

/// Why a call did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// Not possible now. An event on the same object will say when to try again.
    NotYet,
    /// The object that was named does not exist, or no longer does.
    NoMatch,
    /// The deadline passed.
    TimedOut,
    /// An allocation failed.
    NoMemory,
    /// A shared queue, pool or table is at its limit.
    NoResource,
    /// An argument is out of range.
    InvalidArgument,
    /// The object is in the wrong state for this call.
    InvalidState,
    /// The device failed the call. Rebuild the object, or all that stands on the device.
    Device,
}

/// The result of such a call.
pub type Result<T = (), E = Error> = core::result::Result<T, E>;

/// An error, with the value that the failed call would have taken over.
pub struct Unaccepted<T>(pub Error, pub T);

impl<T> core::fmt::Debug for Unaccepted<T> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.0.fmt(f)
    }
}

impl<T> From<Unaccepted<T>> for Error {
    fn from(rejected: Unaccepted<T>) -> Self {
        rejected.0
    }
}
