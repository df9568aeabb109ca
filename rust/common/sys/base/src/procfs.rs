// SPDX-License-Identifier: GPL-2.0

//! Status files under `/proc`.
//!
//! C header: [`include/linux/proc_fs.h`](srctree/include/linux/proc_fs.h)

use core::ptr::{self, NonNull};

use kernel::error::from_result;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::Arc;
use kernel::uaccess::{UserPtr, UserSlice};

use crate::bindings;
use crate::sysctl::Store;

/// The most bytes in one write.
const LONGEST_LINE: usize = 80;

/// One file, which acts on a `T`.
pub struct ProcFile<T> {
    /// Its name.
    pub name: &'static CStr,
    /// Prints it. It is called again with a larger buffer if the text did not fit.
    pub show: fn(&T, &SeqFile),
    /// Without this the file is read-only.
    pub store: Option<Store<T>>,
}

/// A folder of files. Dropping it removes them, and waits for their readers and writers.
///
/// # Invariants
///
/// `entry` is a folder that we made. The data of each file in it points into `files`.
pub struct ProcDir<T: 'static> {
    entry: NonNull<bindings::proc_dir_entry>,
    files: KVec<BoundFile<T>>,
}

type BoundFile<T> = (&'static ProcFile<T>, Arc<T>);

// SAFETY: Any thread may remove the folder, and the context is shared among threads anyway.
unsafe impl<T: Send + Sync> Send for ProcDir<T> {}
// SAFETY: A shared reference allows nothing.
unsafe impl<T: Send + Sync> Sync for ProcDir<T> {}

impl<T: Send + Sync> ProcDir<T> {
    const OPS: &'static bindings::proc_ops = &bindings::proc_ops {
        proc_open: Some(Self::open),
        proc_read_iter: Some(bindings::seq_read_iter),
        proc_write: Some(Self::write),
        proc_lseek: Some(bindings::seq_lseek),
        proc_release: Some(bindings::single_release),
        // SAFETY: The rest are flags and optional functions.
        ..unsafe { core::mem::zeroed() }
    };

    /// Creates `/proc/NAME`.
    pub fn create(name: &CStr, files: &'static [ProcFile<T>], context: Arc<T>) -> Result<Self> {
        let mut bound = KVec::with_capacity(files.len(), GFP_KERNEL)?;
        for file in files {
            bound.push((file, context.clone()), GFP_KERNEL)?;
        }
        // SAFETY: The name is a string, which is copied.
        let entry = unsafe { bindings::proc_mkdir(name.as_char_ptr(), ptr::null_mut()) };
        // INVARIANT: The folder is new and empty.
        let folder = Self {
            entry: NonNull::new(entry).ok_or(ENOMEM)?,
            files: bound,
        };
        for bound in folder.files.iter() {
            let name = bound.0.name.as_char_ptr();
            let mode = if bound.0.store.is_some() {
                0o644
            } else {
                0o444
            };
            let data = ptr::from_ref(bound).cast_mut().cast();
            // SAFETY: The folder exists, and `data` stays until `drop` has removed it.
            if unsafe { bindings::proc_create_data(name, mode, entry, Self::OPS, data) }.is_null() {
                return Err(ENOMEM);
            }
        }
        Ok(folder)
    }

    /// # Safety
    ///
    /// Only procfs may call this, for a file of a live `ProcDir<T>`.
    unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: Both are valid, and procfs keeps an entry's data in its inode.
        unsafe { bindings::single_open(file, Some(Self::show), (*inode).i_private) }
    }

    /// # Safety
    ///
    /// `out` must come from [`Self::open`], and be locked.
    unsafe extern "C" fn show(out: *mut bindings::seq_file, _: *mut c_void) -> c_int {
        // SAFETY: `open` stored the entry's data, and removal waits for this read.
        let (file, context) = unsafe { &*(*out).private.cast::<BoundFile<T>>() };
        // SAFETY: The caller has locked it.
        (file.show)(context, unsafe { SeqFile::from_raw(out) });
        0
    }

    /// # Safety
    ///
    /// Only procfs may call this, for a file of a live `ProcDir<T>`.
    unsafe extern "C" fn write(
        file: *mut bindings::file,
        text: *const c_char,
        len: usize,
        _: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: procfs keeps an entry's data in its inode, and removal waits for this write.
        let (file, context) = unsafe { &*(*(*file).f_inode).i_private.cast::<BoundFile<T>>() };
        from_result(|| {
            let mut line = [0; LONGEST_LINE];
            let line = line.get_mut(..len).ok_or(EINVAL)?;
            UserSlice::new(UserPtr::from_ptr(text.cast_mut().cast()), len)
                .reader()
                .read_slice(line)?;
            file.store.ok_or(EINVAL)?(context, core::str::from_utf8(line)?.trim())?;
            Ok(len as isize)
        })
    }
}

impl<T> Drop for ProcDir<T> {
    fn drop(&mut self) {
        // SAFETY: It is ours, by the type's invariant.
        unsafe { bindings::proc_remove(self.entry.as_ptr()) };
    }
}
