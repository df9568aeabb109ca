// SPDX-License-Identifier: GPL-2.0

//! Enums with the values of C constants.

/// Declares one. With `parsed` before it, it also gets `new`.
macro_rules! c_enum {
    (parsed $(#[$meta:meta])* $name:ident: $repr:ident { $($variant:ident = $value:ident,)* }) => {
        c_enum! { $(#[$meta])* $name: $repr { $($variant = $value,)* } }

        impl $name {
            /// The one with that value in C.
            #[inline]
            pub const fn new(value: u32) -> Option<Self> {
                match value {
                    $($crate::bindings::$value => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
    ($(#[$meta:meta])* $name:ident: $repr:ident { $($variant:ident = $value:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr($repr)]
        pub enum $name {$(
            #[doc = concat!("`", stringify!($value), "`.")]
            $variant = $crate::bindings::$value as $repr,
        )*}

        // Each value must fit.
        const _: () = assert!($($name::$variant as u64 == $crate::bindings::$value as u64)&&*);
    };
}

pub(crate) use c_enum;
