// SPDX-License-Identifier: GPL-2.0

//! What LNet is told of a message that failed.

use kernel::prelude::*;
use rgni_base::errno::ESHUTDOWN;
use rgni_client::Fate;
use rgni_lnet::{LnetHealth, LnetMsg};

use crate::rails;

/// Ends a message that failed, in the way that lets LNet try a spare rail if it has one.
#[cold]
pub(crate) fn fail(message: LnetMsg, error: Error, health: LnetHealth) {
    use LnetHealth::*;
    let resent = match health {
        LocalDropped | LocalAborted | LocalTimeout => rails::spares(&message).local,
        RemoteDropped => rails::spares(&message).remote,
        Ok | LocalError | RemoteError | RemoteTimeout => false,
    };
    match resent {
        true => message.give_back(error, health),
        false => message.fail(error, health),
    }
}

/// The status for a failure. Only a message that surely never left may be sent again.
pub(crate) fn of(fate: Fate, local_fault: bool, error: Error) -> LnetHealth {
    match (fate, local_fault) {
        // The peer answered, so the way to it is sound.
        (Fate::Delivered | Fate::Refused, _) => LnetHealth::Ok,
        (Fate::NotSent, true) if error == ESHUTDOWN => LnetHealth::LocalAborted,
        (Fate::NotSent, true) if error == ETIMEDOUT => LnetHealth::LocalTimeout,
        (Fate::NotSent, true) => LnetHealth::LocalDropped,
        (Fate::NotSent, false) => LnetHealth::RemoteDropped,
        (Fate::Unknown, true) => LnetHealth::LocalError,
        (Fate::Unknown, false) if error == ETIMEDOUT => LnetHealth::RemoteTimeout,
        (Fate::Unknown, false) => LnetHealth::RemoteError,
    }
}

/// The status for a message that the transport did not take.
pub(crate) fn of_rejection(error: Error) -> LnetHealth {
    match error {
        // Another interface would find the same fault in it.
        EINVAL => LnetHealth::LocalError,
        _ => of(Fate::NotSent, true, error),
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(kgnilnd_health)]
mod tests {
    use super::*;

    fn is_resendable(health: LnetHealth) -> bool {
        use LnetHealth::*;
        matches!(
            health,
            LocalDropped | LocalAborted | LocalTimeout | RemoteDropped
        )
    }

    #[test]
    fn only_what_never_left_is_resent() {
        for fate in [Fate::Delivered, Fate::NotSent, Fate::Refused, Fate::Unknown] {
            for error in [ETIMEDOUT, ESHUTDOWN, ENOENT, EIO] {
                for local in [false, true] {
                    let never_left = matches!(fate, Fate::NotSent);
                    assert_eq!(is_resendable(of(fate, local, error)), never_left);
                }
            }
        }
    }
}
