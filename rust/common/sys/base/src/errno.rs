// SPDX-License-Identifier: GPL-2.0

//! The error codes that `kernel::error::code` lacks in Linux 7.0. Later kernels have them, so
//! import them by name.

use kernel::bindings;
use kernel::error::Error;

macro_rules! codes {
    ($($name:ident: $meaning:literal,)*) => {$(
        #[doc = $meaning]
        // SAFETY: An `Error` is a negative errno and nothing else; it has no `const` constructor.
        pub const $name: Error = unsafe { core::mem::transmute(-(bindings::$name as i32)) };
    )*};
}

codes! {
    EADDRINUSE: "The address is in use.",
    EADDRNOTAVAIL: "The address is not one of ours.",
    EBADMSG: "A message is corrupt.",
    ECANCELED: "The operation was cancelled.",
    ECONNABORTED: "The connection was given up.",
    ECONNREFUSED: "The peer refused to connect.",
    ECONNRESET: "The peer reset the connection.",
    EDEADLK: "The call would wait for itself.",
    EHOSTDOWN: "The peer is down.",
    EHOSTUNREACH: "The peer cannot be reached.",
    EMSGSIZE: "A message is too long.",
    ENETDOWN: "The network is down.",
    ENETRESET: "The network was reset.",
    ENETUNREACH: "The network cannot be reached.",
    ENOBUFS: "A queue is full.",
    ENOKEY: "A key is missing.",
    EOPNOTSUPP: "The operation is not supported.",
    EPROTO: "The protocol was broken.",
    EPROTONOSUPPORT: "The protocol is not supported.",
    EREMOTEIO: "The peer had an I/O error.",
    ESHUTDOWN: "The endpoint has shut down.",
    ESTALE: "The handle is stale.",
}
