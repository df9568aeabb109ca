// SPDX-License-Identifier: GPL-2.0

//! Whether LNet has a second way to deliver a message.

use kernel::time::Delta;
use rgni_client::FailFast;
use rgni_lnet::{LnetMsg, LnetPath, TxRoute};

use crate::params;

/// The faults after which LNet would resend `message`, and has a working way that avoids them.
#[inline]
pub(crate) fn spares(message: &LnetMsg) -> FailFast {
    match message.route() {
        Some(route) if !route.is_only_path() && !route.is_fixed() => search(&route),
        _ => FailFast::default(),
    }
}

#[inline(never)]
fn search(route: &TxRoute<'_>) -> FailFast {
    let mut spares = FailFast::default();
    route.paths().for_each(|path| add(&mut spares, path));
    if spares == FailFast::default() {
        return spares;
    }
    // LNet does not export its retry count, but gives a message one time-out for each attempt.
    let timeout = i64::from(params::patience());
    let needed = timeout.saturating_mul(route.retries().saturating_add(2));
    match route.lifetime(Delta::from_secs(timeout)) >= Delta::from_secs(needed) {
        true => spares,
        false => FailFast::default(),
    }
}

/// Counts a path.
///
/// A local fault takes another interface of ours, and a remote one another of the peer's. The other
/// end may stay the same.
fn add(spares: &mut FailFast, path: LnetPath) {
    spares.local |= path.up && !path.same_ni;
    spares.remote |= path.up && !path.same_peer_ni;
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(kgnilnd_rails)]
mod tests {
    use super::*;

    #[test]
    fn a_working_path_is_a_spare_for_the_end_that_it_changes() {
        let mut spares = FailFast::default();
        let mut count = |same_ni, same_peer_ni, up| {
            add(
                &mut spares,
                LnetPath {
                    same_ni,
                    same_peer_ni,
                    up,
                },
            );
            [spares.local, spares.remote]
        };
        assert_eq!(count(true, true, true), [false; 2]);
        assert_eq!(count(false, false, false), [false; 2]);
        assert_eq!(count(false, true, true), [true, false]);
        assert_eq!(count(true, false, true), [true; 2]);
    }
}
