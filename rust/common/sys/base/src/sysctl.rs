// SPDX-License-Identifier: GPL-2.0

//! Files of one short line under `/proc/sys`.
//!
//! C header: [`include/linux/sysctl.h`](srctree/include/linux/sysctl.h)

use core::ptr::{self, NonNull};
use core::slice;

use kernel::bindings;
use kernel::fmt::{self, Write};
use kernel::prelude::*;
use kernel::str::Formatter;
use kernel::sync::Arc;

/// The most bytes that a file shows.
const LONGEST_LINE: usize = 64;

/// Takes a line that was written to a file, without the white space around it.
pub type Store<T> = fn(&T, &str) -> Result;

/// One file, which acts on a `T`.
pub struct SysctlFile<T> {
    /// Its name.
    pub name: &'static CStr,
    /// Prints its value, without the newline.
    pub show: fn(&T, &mut dyn Write) -> fmt::Result,
    /// Without this the file is read-only.
    pub store: Option<Store<T>>,
}

/// A folder of files. Dropping it removes them, and waits for their readers and writers.
///
/// # Invariants
///
/// `header` is the registration of `_table`. In each of its entries `data` is a
/// `&'static SysctlFile<T>`, and `extra1` points at the value in `_context`.
pub struct SysctlDir<T> {
    header: NonNull<bindings::ctl_table_header>,
    _table: KVec<bindings::ctl_table>,
    _context: Arc<T>,
}

// SAFETY: Any thread may unregister, and the context is shared among threads anyway.
unsafe impl<T: Send + Sync> Send for SysctlDir<T> {}
// SAFETY: A shared reference allows nothing.
unsafe impl<T: Send + Sync> Sync for SysctlDir<T> {}

impl<T: Send + Sync + 'static> SysctlDir<T> {
    /// Creates `/proc/sys/PATH`.
    pub fn create(
        path: &'static CStr,
        files: &'static [SysctlFile<T>],
        context: Arc<T>,
    ) -> Result<Self> {
        let mut table = KVec::with_capacity(files.len(), GFP_KERNEL)?;
        for file in files {
            let entry = bindings::ctl_table {
                procname: file.name.as_char_ptr(),
                data: ptr::from_ref(file).cast_mut().cast(),
                mode: if file.store.is_some() { 0o644 } else { 0o444 },
                proc_handler: Some(Self::handle),
                extra1: Arc::as_ptr(&context).cast_mut().cast(),
                ..Default::default()
            };
            table.push(entry, GFP_KERNEL)?;
        }
        // SAFETY: The table, and all that it points at, stays until `drop` has unregistered it.
        let header = unsafe {
            bindings::register_sysctl_sz(path.as_char_ptr(), table.as_ptr(), table.len())
        };
        // INVARIANT: The entries were filled in above.
        Ok(Self {
            header: NonNull::new(header).ok_or(ENOMEM)?,
            _table: table,
            _context: context,
        })
    }

    /// # Safety
    ///
    /// The arguments must be those of a `proc_handler`, for an entry of a live `SysctlDir<T>`.
    unsafe extern "C" fn handle(
        entry: *const bindings::ctl_table,
        write: c_int,
        buffer: *mut c_void,
        len: *mut usize,
        position: *mut bindings::loff_t,
    ) -> c_int {
        // SAFETY: By the type's invariant.
        let (file, context) = unsafe {
            (
                &*(*entry).data.cast::<SysctlFile<T>>(),
                &*(*entry).extra1.cast(),
            )
        };
        // SAFETY: The caller lends both, and a zeroed or filled kernel buffer of `len` bytes.
        let (len, position, buffer) = unsafe {
            let buffer = slice::from_raw_parts_mut(buffer.cast(), *len);
            (&mut *len, &mut *position, buffer)
        };
        let result = match write {
            0 => file.read(context, buffer, *position),
            _ => file.write(context, buffer),
        };
        match result {
            Ok(done) => {
                *len = done;
                *position = position.saturating_add(done as i64);
                0
            }
            Err(error) => error.to_errno(),
        }
    }
}

impl<T> SysctlFile<T> {
    fn read(&self, context: &T, buffer: &mut [u8], position: i64) -> Result<usize> {
        let mut line = [0; LONGEST_LINE];
        let mut formatter = Formatter::new(&mut line);
        (self.show)(context, &mut formatter)?;
        formatter.write_char('\n')?;
        let end = formatter.bytes_written();
        let rest = line.get(usize::try_from(position)?..end).unwrap_or(&[]);
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        Ok(len)
    }

    fn write(&self, context: &T, buffer: &[u8]) -> Result<usize> {
        let line = core::str::from_utf8(buffer)?;
        self.store.ok_or(EPERM)?(context, line.trim())?;
        Ok(buffer.len())
    }
}

impl<T> Drop for SysctlDir<T> {
    fn drop(&mut self) {
        // SAFETY: It is registered, by the type's invariant.
        unsafe { bindings::unregister_sysctl_table(self.header.as_ptr()) };
    }
}
