// SPDX-License-Identifier: GPL-2.0

//! Errors, and their translation.

use core::fmt;
use kernel::{alloc::AllocError, prelude::*};
use rgni_base::errno::{EADDRINUSE, ENOBUFS, EOPNOTSUPP, EPROTONOSUPPORT, ESHUTDOWN};
use rgni_hal::Failure;
use rgni_ib::WcError;

/// Why an interface cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenError {
    /// No interface has that index.
    NoInterface,
    /// The interface does not have that address.
    NoAddress,
    /// No interface has.
    NotLocal,
    /// No verbs device stands behind the interface.
    NoDevice,
    /// Only an iWARP device does.
    Iwarp,
    /// The device lacks the named feature.
    Unsupported(&'static str),
    /// The port is not in that partition.
    NoPartition(u16),
    /// That shard of that service is open on the address.
    InUse,
    /// An option breaks the given rule.
    Invalid(&'static str),
    /// A call into the kernel failed.
    Failed(Error),
}

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoInterface => f.write_str("the network interface does not exist"),
            Self::NoAddress => f.write_str("the network interface does not have that address"),
            Self::NotLocal => f.write_str("no network interface has that address"),
            Self::NoDevice => f.write_str(
                "the network interface has no RDMA device; load its adapter's RDMA driver, \
                 or run `rdma link add NAME type rroce netdev INTERFACE`",
            ),
            Self::Iwarp => f.write_str(
                "the network interface's RDMA device is iWARP, which has no datagrams; \
                 use a RoCE or InfiniBand device, such as rroce",
            ),
            Self::Unsupported(feature) => write!(f, "the RDMA device lacks {feature}"),
            Self::NoPartition(pkey) => write!(
                f,
                "the port does not have P_Key {pkey:#06x}; `rgni devices` lists those that it has"
            ),
            Self::InUse => f.write_str("the service is already open on that address"),
            Self::Invalid(rule) => f.write_str(rule),
            Self::Failed(error) => write!(f, "setting up the RDMA device failed with {error:?}"),
        }
    }
}

impl From<Error> for OpenError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<AllocError> for OpenError {
    fn from(_: AllocError) -> Self {
        Self::Failed(ENOMEM)
    }
}

impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::NoInterface
            | OpenError::NoAddress
            | OpenError::NotLocal
            | OpenError::NoDevice => ENODEV,
            OpenError::Iwarp => EPROTONOSUPPORT,
            OpenError::Unsupported(_) => EOPNOTSUPP,
            OpenError::NoPartition(_) => ENXIO,
            OpenError::InUse => EADDRINUSE,
            OpenError::Invalid(_) => EINVAL,
            OpenError::Failed(error) => error,
        }
    }
}

/// What a verb's failure means to an engine.
pub(crate) fn engine_error(error: Error) -> rgni_util::Error {
    if error == ENOMEM {
        rgni_util::Error::NoMemory
    } else if [ENOSPC, EAGAIN, EBUSY].contains(&error) {
        rgni_util::Error::NoResource
    } else {
        rgni_util::Error::Device
    }
}

/// What the wrappers' refusal of work means to an engine.
#[cold]
pub(crate) fn work_error(error: Error) -> rgni_util::Error {
    match error {
        EINVAL => rgni_util::Error::InvalidArgument,
        EBUSY => rgni_util::Error::InvalidState,
        _ => engine_error(error),
    }
}

#[inline]
pub(crate) fn failure(error: WcError) -> Failure {
    match error {
        WcError::Flushed => Failure::Flushed,
        WcError::RetryExceeded => Failure::Unreachable,
        WcError::RnrRetryExceeded => Failure::ReceiverNotReady,
        WcError::Remote => Failure::Remote,
        WcError::Local => Failure::Local,
    }
}

/// What an engine's error means to the kernel.
pub fn kernel_error(error: rgni_util::Error) -> Error {
    use rgni_util::Error::*;

    match error {
        NotYet => EAGAIN,
        NoMatch => ENOENT,
        TimedOut => ETIMEDOUT,
        NoMemory => ENOMEM,
        NoResource => ENOBUFS,
        InvalidArgument => EINVAL,
        InvalidState => ESHUTDOWN,
        Device => EIO,
    }
}
