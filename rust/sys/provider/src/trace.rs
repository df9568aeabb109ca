// SPDX-License-Identifier: GPL-2.0

//! The provider's tracepoint.
//!
//! C header: `events.h`

use kernel::prelude::*;
use rgni_roce::Counter;

use crate::bindings;

/// A queue pair took a step of its recovery, which goes by the name of its counter.
#[inline]
pub fn trace_recovery(pair: u32, step: Counter) {
    let name = || CStr::from_bytes_with_nul(Counter::NAMES.get(step as usize)?.as_bytes()).ok();
    // SAFETY: `events.h` defines it.
    if !unsafe { rgni_base::is_traced!(rroce_recovery) } {
        return;
    }
    if let Some(name) = name() {
        // SAFETY: The name is a C string.
        unsafe { bindings::rust_do_trace_rroce_recovery(pair, name.as_char_ptr()) };
    }
}
