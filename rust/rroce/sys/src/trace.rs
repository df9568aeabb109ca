// SPDX-License-Identifier: GPL-2.0

//! The provider's tracepoint.
//!
//! C header: `events.h`

#![cfg_attr(not(CONFIG_TRACEPOINTS), allow(unused))]

use kernel::prelude::*;

use crate::bindings;

/// A QP took a step of its recovery, which goes by the name of its counter.
#[inline]
pub fn trace_recovery(qp: u32, step: &CStr) {
    #[cfg(CONFIG_TRACEPOINTS)]
    // SAFETY: `events.h` defines it.
    if unsafe { rgni_base::is_traced!(rroce_recovery) } {
        // SAFETY: The name is a C string, which the tracepoint copies.
        unsafe { bindings::rust_do_trace_rroce_recovery(qp, step.as_char_ptr()) };
    }
}

#[cfg(all(rgni_kunit, CONFIG_TRACEPOINTS))]
#[kunit_tests(rroce_trace)]
mod tests {
    use super::*;
    use kernel::bindings::{tracepoint_probe_register, tracepoint_probe_unregister};
    use kernel::error::to_result;
    use kernel::sync::atomic::{Atomic, Relaxed};

    /// No QP has this number.
    const QP: u32 = u32::MAX;

    static TIMEOUTS: Atomic<u32> = Atomic::new(0);

    /// # Safety
    ///
    /// Only as a probe of `rroce_recovery`.
    unsafe extern "C" fn probe(_: *mut c_void, qp: u32, step: *const c_char) {
        // SAFETY: The tracepoint passes a C string.
        if qp == QP && unsafe { CStr::from_char_ptr(step) } == c"ack_timeouts" {
            TIMEOUTS.add(1, Relaxed);
        }
    }

    #[test]
    fn a_probe_gets_each_step_by_its_name() -> Result {
        let point = &raw mut bindings::__tracepoint_rroce_recovery;
        let (probe, data) = (probe as *mut c_void, core::ptr::null_mut());
        // SAFETY: The probe has the tracepoint's arguments, and lives as long as it does.
        to_result(unsafe { tracepoint_probe_register(point, probe, data) })?;
        trace_recovery(QP, c"ack_timeouts");
        trace_recovery(QP, c"ack_probes");
        // SAFETY: It was registered above.
        to_result(unsafe { tracepoint_probe_unregister(point, probe, data) })?;
        assert!(TIMEOUTS.load(Relaxed) == 1);
        Ok(())
    }
}
