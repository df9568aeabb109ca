// SPDX-License-Identifier: GPL-2.0

//! The transport's results as error codes.

use kernel::prelude::*;
use rgni_base::errno::{
    EBADMSG, ECANCELED, ECONNABORTED, ECONNREFUSED, ECONNRESET, EHOSTDOWN, EHOSTUNREACH, ENETDOWN,
    ENOBUFS, EOPNOTSUPP, EPROTO, EREMOTEIO, ESHUTDOWN,
};
use rgni_hal::Failure;
use rgni_server::{MessageEnd, MessageFate};
use rgni_transport::{Cause, Outcome};

#[cold]
pub(crate) fn of_cause(cause: Cause) -> Error {
    match cause {
        Cause::TimedOut => ETIMEDOUT,
        Cause::Unreachable | Cause::Conn(Failure::Unreachable) => EHOSTUNREACH,
        Cause::Refused(_) => ECONNREFUSED,
        Cause::Declined => ENOENT,
        Cause::Aborted => ECONNABORTED,
        Cause::PeerClosed | Cause::PeerRestarted | Cause::Replaced => ECONNRESET,
        Cause::MarkedDown => EHOSTDOWN,
        Cause::Protocol => EPROTO,
        Cause::Checksum => EBADMSG,
        Cause::Conn(Failure::Remote | Failure::ReceiverNotReady) => EREMOTEIO,
        Cause::Conn(Failure::Local | Failure::Flushed) => EIO,
        Cause::LinkDown => ENETDOWN,
        Cause::Memory => ENOMEM,
        Cause::DeviceMemory => EFAULT,
        Cause::Lacking(_) => ENOBUFS,
        Cause::Disconnected | Cause::Interrupted => ECANCELED,
        Cause::Shutdown => ESHUTDOWN,
        Cause::Forbidden => EOPNOTSUPP,
        Cause::OutOfRange => ERANGE,
        Cause::Contended => EAGAIN,
    }
}

#[inline(always)]
pub(crate) fn completion(outcome: Outcome) -> MessageEnd {
    let failed = |fate, cause: Cause| MessageEnd {
        fate,
        result: Err(of_cause(cause)),
        local_fault: cause.is_local(),
        value: 0,
    };
    match outcome {
        Outcome::Delivered(len) => MessageEnd::delivered(len, 0),
        Outcome::Applied(old) => MessageEnd::delivered(0, old.unwrap_or(0)),
        Outcome::NotSent(cause) => failed(MessageFate::NotSent, cause),
        Outcome::Refused => failed(MessageFate::Refused, Cause::Declined),
        Outcome::Unknown(cause) => failed(MessageFate::Unknown, cause),
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_errors)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_keeps_its_fate_and_blame() {
        let ends = |outcome| {
            let end = completion(outcome);
            let result = end.result.map_err(Error::to_errno);
            (end.fate, result, end.local_fault)
        };
        assert!(ends(Outcome::Delivered(7)) == (MessageFate::Delivered, Ok(7), false));
        assert!(ends(Outcome::Refused) == (MessageFate::Refused, Err(-2), false));
        assert!(ends(Outcome::NotSent(Cause::LinkDown)) == (MessageFate::NotSent, Err(-100), true));
        assert!(
            ends(Outcome::Unknown(Cause::TimedOut)) == (MessageFate::Unknown, Err(-110), false)
        );
    }
}
