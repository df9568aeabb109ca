// SPDX-License-Identifier: GPL-2.0

//! The kernel's bindings, and those that it lacks.

#![allow(dead_code, improper_ctypes, unreachable_pub)]

pub(crate) use kernel::bindings::*;

include!(concat!(env!("RGNI_BINDINGS"), "/bindings.rs"));
