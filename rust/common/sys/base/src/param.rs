// SPDX-License-Identifier: GPL-2.0

//! Module parameters that show in sysfs and have a range.
//!
//! The parameters of the kernel's `module!` have neither. Declare these with
//! [`parameters!`](crate::parameters).
//!
//! C header: [`include/linux/moduleparam.h`](srctree/include/linux/moduleparam.h)

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::RangeInclusive;
use core::ptr;

use kernel::bindings;
use kernel::fmt;
use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

/// Who may see and change a parameter once the module is loaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Permission {
    /// It is set at load only.
    ReadOnly,
    /// Root may also write it in sysfs.
    Writable,
    /// It loads so that old configurations work, says that it has no effect, and is not in sysfs.
    Ignored,
}

/// A type that a parameter can have.
pub trait Value: Copy {
    /// The values that the type can hold.
    const RANGE: RangeInclusive<i64>;

    /// Converts a number within [`Self::RANGE`].
    fn narrow(number: i64) -> Self;
}

macro_rules! integer_values {
    ($($type:ty),*) => {$(
        impl Value for $type {
            const RANGE: RangeInclusive<i64> = <$type>::MIN as i64..=<$type>::MAX as i64;

            fn narrow(number: i64) -> Self {
                number as Self
            }
        }
    )*};
}

integer_values!(u8, u16, u32, i32, i64);

impl Value for bool {
    const RANGE: RangeInclusive<i64> = 0..=1;

    fn narrow(number: i64) -> Self {
        number != 0
    }
}

/// Hears of writes to a module's parameters.
pub trait Listener: Send + Sync {
    /// A parameter was written. Calls do not overlap, and may sleep.
    fn changed(&self);
}

/// The parameters of one module.
///
/// # Invariants
///
/// `module` is the module that contains this value, and its parameter lock guards `listener`.
pub struct Parameters {
    module: *mut bindings::module,
    log: Log,
    listener: UnsafeCell<Option<Arc<dyn Listener>>>,
}

/// Writes to the log under the module's name.
#[doc(hidden)]
pub struct Log {
    pub error: fn(fmt::Arguments<'_>),
    pub notice: fn(fmt::Arguments<'_>),
}

// SAFETY: The listener is `Send` and `Sync` and is reached under a lock. The rest never changes.
unsafe impl Sync for Parameters {}

impl Parameters {
    /// # Safety
    ///
    /// The result must be a static of `module`.
    #[doc(hidden)]
    pub const unsafe fn new(module: *mut bindings::module, log: Log) -> Self {
        // INVARIANT: By the caller's promise.
        Self {
            module,
            log,
            listener: UnsafeCell::new(None),
        }
    }

    /// Tells `listener` of every write until the result is dropped. There is room for one.
    pub fn watch(&'static self, listener: Arc<dyn Listener>) -> Result<ParamWatch> {
        self.locked(|slot| match slot {
            Some(_) => Err(EBUSY),
            None => {
                *slot = Some(listener);
                Ok(ParamWatch(self))
            }
        })
    }

    fn locked<R>(&self, action: impl FnOnce(&mut Option<Arc<dyn Listener>>) -> R) -> R {
        // Without sysfs there are no writes after the load, and no lock.
        #[cfg(CONFIG_SYSFS)]
        // SAFETY: The module outlives its statics.
        unsafe {
            bindings::kernel_param_lock(self.module)
        };
        // SAFETY: We hold the lock that guards the listener.
        let result = action(unsafe { &mut *self.listener.get() });
        #[cfg(CONFIG_SYSFS)]
        // SAFETY: It was locked above.
        unsafe {
            bindings::kernel_param_unlock(self.module)
        };
        result
    }
}

/// Keeps a [`Listener`] informed. Dropping it waits for a call in progress.
pub struct ParamWatch(&'static Parameters);

impl Drop for ParamWatch {
    fn drop(&mut self) {
        drop(self.0.locked(Option::take));
    }
}

/// The part of a parameter that does not depend on its type.
struct ParamValue {
    set: &'static Parameters,
    name: &'static str,
    range: RangeInclusive<i64>,
    access: Permission,
    value: Atomic<i64>,
    mentioned: Atomic<i32>,
}

impl ParamValue {
    fn store(&self, text: &CStr) -> Result {
        let name = self.name;
        if self.access == Permission::Ignored {
            if self.mentioned.xchg(1, Relaxed) == 0 {
                (self.set.log.notice)(fmt!("{name} has no effect"));
            }
            return Ok(());
        }
        let text = text.to_str().map_or("?", str::trim);
        let Some(number) = integer(text).filter(|it| self.range.contains(it)) else {
            let (least, most) = (*self.range.start(), *self.range.end());
            (self.set.log.error)(fmt!(
                "{name}={text} is refused: the range is {least} to {most}"
            ));
            return Err(EINVAL);
        };
        self.value.store(number, Relaxed);
        Ok(())
    }
}

/// A number in decimal, or in hexadecimal after `0x`. A leading zero never means octal.
fn integer(text: &str) -> Option<i64> {
    let base = if text.contains(['x', 'X']) { 16 } else { 10 };
    let (mut terminated, mut number) = ([0; 64], 0);
    let (_nul, room) = terminated.split_last_mut()?;
    room.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
    // SAFETY: The text ends in a NUL, and `number` may be written.
    (unsafe { bindings::kstrtoll(terminated.as_ptr(), base, &mut number) } == 0).then_some(number)
}

/// A module parameter.
pub struct Parameter<T> {
    number: ParamValue,
    _type: PhantomData<T>,
}

impl<T: Value> Parameter<T> {
    #[doc(hidden)]
    pub const fn new(
        set: &'static Parameters,
        name: &'static str,
        default: i64,
        range: RangeInclusive<i64>,
        access: Permission,
    ) -> Self {
        // PANIC: Only while a static is compiled.
        assert!(*T::RANGE.start() <= *range.start() && *range.end() <= *T::RANGE.end());
        assert!(*range.start() <= default && default <= *range.end());
        Self {
            number: ParamValue {
                set,
                name,
                range,
                access,
                value: Atomic::new(default),
                mentioned: Atomic::new(0),
            },
            _type: PhantomData,
        }
    }

    /// The present value, which is within the declared range.
    #[inline]
    pub fn get(&self) -> T {
        T::narrow(self.number.value.load(Relaxed))
    }
}

/// An entry of the module's `__param` section.
///
/// # Invariants
///
/// Its argument is a `&'static ParamValue`, whose set belongs to its module.
#[doc(hidden)]
#[repr(transparent)]
pub struct ParamEntry(bindings::kernel_param);

// SAFETY: It never changes, and points only at statics that are `Sync`.
unsafe impl Sync for ParamEntry {}

impl ParamEntry {
    const OPS: &'static bindings::kernel_param_ops = &bindings::kernel_param_ops {
        flags: 0,
        set: Some(Self::set),
        get: Some(Self::get),
        free: None,
    };

    /// # Safety
    ///
    /// `name` must end in a NUL, and the set of `parameter` must belong to `module`.
    pub const unsafe fn new<T>(
        module: *mut bindings::module,
        name: &'static str,
        access: Permission,
        parameter: &'static Parameter<T>,
    ) -> Self {
        // INVARIANT: By the caller's promise.
        Self(bindings::kernel_param {
            name: name.as_ptr(),
            mod_: module,
            ops: Self::OPS,
            perm: match access {
                Permission::ReadOnly => 0o444,
                Permission::Writable => 0o644,
                Permission::Ignored => 0,
            },
            level: -1,
            flags: 0,
            __bindgen_anon_1: bindings::kernel_param__bindgen_ty_1 {
                arg: ptr::from_ref(&parameter.number).cast_mut().cast(),
            },
        })
    }

    /// # Safety
    ///
    /// `entry` must point at a [`ParamEntry`].
    unsafe fn number(entry: *const bindings::kernel_param) -> &'static ParamValue {
        // SAFETY: By the type's invariant.
        unsafe { &*(*entry).__bindgen_anon_1.arg.cast() }
    }

    /// # Safety
    ///
    /// `text` must be a string and `entry` a [`ParamEntry`], whose module's parameter lock is held.
    unsafe extern "C" fn set(text: *const c_char, entry: *const bindings::kernel_param) -> c_int {
        // SAFETY: By the caller's promise.
        let (number, text) = unsafe { (Self::number(entry), CStr::from_char_ptr(text)) };
        if let Err(error) = number.store(text) {
            return error.to_errno();
        }
        // SAFETY: The caller holds the lock that guards the listener.
        if let Some(listener) = unsafe { &*number.set.listener.get() } {
            listener.changed();
        }
        0
    }

    /// # Safety
    ///
    /// `page` must be a writable page, and `entry` a [`ParamEntry`].
    unsafe extern "C" fn get(page: *mut c_char, entry: *const bindings::kernel_param) -> c_int {
        // SAFETY: By the caller's promise.
        let value = unsafe { Self::number(entry) }.value.load(Relaxed);
        let format = c"%lld\n".as_char_ptr();
        // SAFETY: The page is writable, and the format matches its argument.
        unsafe { bindings::scnprintf(page, kernel::page::PAGE_SIZE, format, value) }
    }
}

/// The bytes of `text`, which has `N` of them.
#[doc(hidden)]
pub const fn bytes<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    let mut at = 0;
    while at < N {
        bytes[at] = text.as_bytes()[at];
        at += 1;
    }
    bytes
}

/// Declares the parameters of a loadable module.
///
/// ```ignore
/// rgni_base::parameters! {
///     pub(crate) static PARAMETERS;
///     pub(crate) TIMEOUT: u32 {
///         name: "timeout", default: 60, range: 5..=3600, access: Writable,
///         description: "Seconds of silence after which a peer is dead"
///     }
/// }
/// ```
#[macro_export]
macro_rules! parameters {
    (
        $set_visibility:vis static $set:ident;
        $($(#[$attribute:meta])* $visibility:vis $parameter:ident: $type:ty {
            name: $name:literal,
            default: $default:expr,
            range: $range:expr,
            access: $access:ident,
            description: $description:literal $(,)?
        })*
    ) => {
        // SAFETY: This is a static of the module that is named.
        $set_visibility static $set: $crate::param::Parameters = unsafe {
            $crate::param::Parameters::new(
                ::core::ptr::addr_of_mut!(::kernel::bindings::__this_module),
                $crate::param::Log {
                    error: |line| ::kernel::pr_err!("{}\n", line),
                    notice: |line| ::kernel::pr_notice!("{}\n", line),
                },
            )
        };

        $(
            $(#[$attribute])*
            #[doc = $description]
            $visibility static $parameter: $crate::param::Parameter<$type> =
                $crate::param::Parameter::new(
                    &$set, $name, $default, $range, $crate::param::Permission::$access,
                );

            const _: () = {
                const INFO: &str = ::core::concat!(
                    "parm=", $name, ":", $description, "\0parmtype=", $name, ":int\0",
                );

                #[link_section = ".modinfo"]
                #[used(compiler)]
                static MODINFO: [u8; INFO.len()] = $crate::param::bytes(INFO);

                #[link_section = "__param"]
                #[used(compiler)]
                // SAFETY: The name ends in a NUL, and the set above belongs to this module.
                static ENTRY: $crate::param::ParamEntry = unsafe {
                    $crate::param::ParamEntry::new(
                        ::core::ptr::addr_of_mut!(::kernel::bindings::__this_module),
                        ::core::concat!($name, "\0"),
                        $crate::param::Permission::$access,
                        &$parameter,
                    )
                };
            };
        )*
    };
}
