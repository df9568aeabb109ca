// SPDX-License-Identifier: GPL-2.0

//! The declarations of `include/rgni.h`.

#![allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    unreachable_pub
)]

use kernel::bindings::{bio_vec, cpumask, device, dma_data_direction, scatterlist, seq_file};

include!(concat!(env!("RGNI_BINDINGS"), "/bindings.rs"));
