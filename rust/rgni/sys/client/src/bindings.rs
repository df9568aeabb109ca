// SPDX-License-Identifier: GPL-2.0

//! The declarations of `include/rgni.h`.

#![allow(dead_code, improper_ctypes, non_camel_case_types, unreachable_pub)]
#![allow(missing_docs)]
#![allow(clippy::undocumented_unsafe_blocks)]

use kernel::bindings::{bio_vec, cpumask, device, dma_data_direction, scatterlist, seq_file};

include!(concat!(env!("RGNI_BINDINGS"), "/bindings.rs"));
