// SPDX-License-Identifier: GPL-2.0

//! The kernel's bindings, and those that it lacks.

#![allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    non_camel_case_types,
    unreachable_pub
)]

pub(crate) use kernel::bindings::*;

include!(concat!(env!("RGNI_BINDINGS"), "/bindings.rs"));
