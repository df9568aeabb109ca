// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `rgni.ko`. Each takes a closure, which runs only while it is enabled.
//!
//! C header: `events.h`

#![cfg_attr(not(CONFIG_TRACEPOINTS), allow(unused))]

use core::fmt::{Display, Write};

use kernel::str::Formatter;
use rgni_base::is_traced;

mod bindings {
    #![allow(
        dead_code,
        improper_ctypes,
        non_camel_case_types,
        non_upper_case_globals,
        unreachable_pub
    )]

    use kernel::bindings::{tracepoint, u32_, u64_};

    include!(concat!(env!("RGNI_BINDINGS"), "/bindings.rs"));
}

macro_rules! tracepoints {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(sample: impl FnOnce() -> ($($type,)*)) {
            #[cfg(CONFIG_TRACEPOINTS)]
            // SAFETY: `events.h` defines it.
            if unsafe { is_traced!($name) } {
                let ($($argument,)*) = sample();
                // SAFETY: It takes only numbers.
                unsafe { kernel::macros::paste!(bindings::[<rust_do_trace_ $name>])($($argument),*) };
            }
        }
    )*};
}

tracepoints! {
    /// A session has had its turn to send.
    rgni_credits(local: u32, peer: u32, credits: u32, window: u32, queued: u32);
    /// A session has a new connection, on which it sends so much again.
    rgni_retransmit(local: u32, peer: u32, frames: u32, transfers: u32);
    /// An interface pauses for at most so long, or with zero resumes.
    rgni_quiesce(local: u32, service: u32, milliseconds: u64);
    /// A shard has destroyed its verbs objects, or has made new ones.
    rgni_reset(local: u32, service: u32, shard: u32, attached: bool);
}

/// Something has changed with a peer.
#[inline(always)]
pub fn rgni_connection(local: u32, peer: u32, change: &dyn Display) {
    #[cfg(CONFIG_TRACEPOINTS)]
    #[cold]
    fn emit(local: u32, peer: u32, change: &dyn Display) {
        let mut text = [0; 128];
        // The last byte stays a NUL, and what does not fit is cut off.
        let _ = write!(Formatter::new(&mut text[..127]), "{change}");
        // SAFETY: The text is a C string.
        unsafe { bindings::rust_do_trace_rgni_connection(local, peer, text.as_ptr()) };
    }

    #[cfg(CONFIG_TRACEPOINTS)]
    // SAFETY: `events.h` defines it.
    if unsafe { is_traced!(rgni_connection) } {
        emit(local, peer, change);
    }
}

#[cfg(all(rgni_kunit, CONFIG_TRACEPOINTS))]
#[kernel::macros::kunit_tests(rgni_trace)]
mod tests {
    use super::*;
    use kernel::bindings::{tracepoint_probe_register, tracepoint_probe_unregister};
    use kernel::error::to_result;
    use kernel::prelude::*;
    use kernel::sync::atomic::{Atomic, Relaxed};

    /// No interface has this address.
    const LOCAL: u32 = u32::MAX;
    const PEER: u32 = 7;

    static LENGTH: Atomic<usize> = Atomic::new(0);

    /// # Safety
    ///
    /// Only as a probe of `rgni_connection`.
    unsafe extern "C" fn probe(_: *mut c_void, local: u32, peer: u32, change: *const c_char) {
        if (local, peer) == (LOCAL, PEER) {
            // SAFETY: The tracepoint passes a C string.
            let change = unsafe { CStr::from_char_ptr(change) };
            LENGTH.store(change.to_bytes().len(), Relaxed);
        }
    }

    #[test]
    fn a_probe_gets_a_long_change_cut_off() -> Result {
        let point = &raw mut bindings::__tracepoint_rgni_connection;
        let (probe, data) = (probe as *mut c_void, core::ptr::null_mut());
        // SAFETY: The probe has the tracepoint's arguments, and lives as long as it does.
        to_result(unsafe { tracepoint_probe_register(point, probe, data) })?;
        rgni_connection(LOCAL, PEER, &format_args!("{PEER:200}"));
        // SAFETY: It was registered above.
        to_result(unsafe { tracepoint_probe_unregister(point, probe, data) })?;
        assert!(LENGTH.load(Relaxed) == 127);
        Ok(())
    }
}
