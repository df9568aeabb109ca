// SPDX-License-Identifier: GPL-2.0

//! Text files in debugfs.
//!
//! Those of the `kernel` crate name no owner, so one that is closed after its module was unloaded
//! has debugfs read a table of operations that is gone.
//!
//! C header: [`include/linux/debugfs.h`](srctree/include/linux/debugfs.h)

use core::{fmt, ptr};

use kernel::error::from_result;
use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use kernel::sync::Arc;
use kernel::uaccess::{UserPtr, UserSlice, UserSliceReader};

use crate::bindings;

/// What stands behind a file. Reading the file shows it.
pub trait Content: fmt::Display + Send + Sync {
    /// Takes what was written.
    fn store(&self, _text: &mut UserSliceReader) -> Result {
        Err(EINVAL)
    }
}

/// Boxed again where it is a file's data, which has room for a thin pointer only.
type AnyContent = KBox<dyn Content>;

/// A folder of files, each of which keeps the module loaded while it is open.
///
/// Dropping it removes them, and waits for their readers and writers.
///
/// # Invariants
///
/// `entry` is a folder that we made, or an error, which debugfs ignores wherever it is passed.
/// The data of each file in it points at one of `contents`.
pub struct DebugfsDir {
    entry: *mut bindings::dentry,
    contents: KVec<KBox<AnyContent>>,
    /// Its removal would take this folder along.
    _parent: Option<Arc<DebugfsDir>>,
}

// SAFETY: Any thread may remove the folder, and the contents are `Send`.
unsafe impl Send for DebugfsDir {}
// SAFETY: A shared reference allows nothing.
unsafe impl Sync for DebugfsDir {}

impl DebugfsDir {
    /// Creates it at the top of debugfs, if there is one.
    pub fn create(name: &CStr) -> Self {
        Self::create_in(None, name)
    }

    /// Creates it in another, or else at the top.
    pub fn create_in(parent: Option<Arc<Self>>, name: &CStr) -> Self {
        let above = parent.as_ref().map_or(ptr::null_mut(), |it| it.entry);
        Self {
            // SAFETY: The name is a string, which is copied. The parent is null or a folder.
            entry: unsafe { bindings::rgni_debugfs_create_dir(name.as_char_ptr(), above) },
            contents: KVec::new(),
            _parent: parent,
        }
    }

    /// Adds a file with these permissions.
    pub fn add(&mut self, name: &CStr, mode: u16, content: impl Content + 'static) -> Result {
        let content: AnyContent = KBox::new(content, GFP_KERNEL)?;
        self.contents
            .push(KBox::new(content, GFP_KERNEL)?, GFP_KERNEL)?;
        let data: &AnyContent = self.contents.last().ok_or(ENOMEM)?;
        let (name, data) = (name.as_char_ptr(), ptr::from_ref(data).cast_mut().cast());
        // SAFETY: The name is copied, and `data` stays until `drop` has removed the file.
        unsafe { bindings::rgni_debugfs_create_file(name, mode, self.entry, data, &OPERATIONS.0) };
        Ok(())
    }
}

impl Drop for DebugfsDir {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant.
        unsafe { bindings::rgni_debugfs_remove(self.entry) };
    }
}

struct DebugfsOps(bindings::file_operations);

// SAFETY: The table never changes.
unsafe impl Sync for DebugfsOps {}

static OPERATIONS: DebugfsOps = DebugfsOps(bindings::file_operations {
    owner: ptr::addr_of_mut!(bindings::__this_module),
    open: Some(open),
    read: Some(bindings::seq_read),
    write: Some(write),
    llseek: Some(bindings::seq_lseek),
    release: Some(bindings::single_release),
    ..pin_init::zeroed()
});

/// # Safety
///
/// Only debugfs may call this, for a file of a live [`DebugfsDir`].
unsafe extern "C" fn open(inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
    // SAFETY: Both are valid, and debugfs keeps a file's data in its inode.
    unsafe { bindings::single_open(file, Some(show), (*inode).i_private) }
}

/// # Safety
///
/// `out` must come from [`open`], and be locked.
unsafe extern "C" fn show(out: *mut bindings::seq_file, _: *mut c_void) -> c_int {
    // SAFETY: `open` stored the file's data, and removal waits for this read.
    let content: &dyn Content = unsafe { &**(*out).private.cast::<AnyContent>() };
    // SAFETY: The caller has locked it.
    unsafe { SeqFile::from_raw(out) }.call_printf(format_args!("{content}"));
    0
}

/// # Safety
///
/// Only debugfs may call this, for a file of a live [`DebugfsDir`].
unsafe extern "C" fn write(
    file: *mut bindings::file,
    text: *const c_char,
    len: usize,
    _: *mut bindings::loff_t,
) -> isize {
    // SAFETY: debugfs keeps a file's data in its inode, and removal waits for this write.
    let content = unsafe { &*(*(*file).f_inode).i_private.cast::<AnyContent>() };
    let text = UserSlice::new(UserPtr::from_ptr(text.cast_mut().cast()), len);
    // CAST: The VFS caps the length of a write.
    from_result(|| content.store(&mut text.reader()).map(|()| len as isize))
}
