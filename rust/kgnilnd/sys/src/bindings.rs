// SPDX-License-Identifier: GPL-2.0

//! Raw bindings to LNet.

#![allow(
    clippy::all,
    clippy::cast_lossless,
    clippy::undocumented_unsafe_blocks,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    dead_code,
    improper_ctypes,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

pub(crate) use kernel::bindings::{
    bio_vec, cpumask, iov_iter, net, sk_buff, socket, task_struct, workqueue_struct,
};

include!(concat!(env!("RGNI_BINDINGS"), "/bindings.rs"));

// bindgen lays out bit-fields by its own rules, and these structures have some.
kernel::static_assert!(core::mem::offset_of!(lnet_msg, msg_txpeer) == RGNI_MSG_TXPEER_AT);
kernel::static_assert!(core::mem::size_of::<lnet_msg>() == RGNI_MSG_SIZE);
kernel::static_assert!(core::mem::size_of::<lnet_ni>() == RGNI_NI_SIZE);
