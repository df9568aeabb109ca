// SPDX-License-Identifier: GPL-2.0

//! A character device through which a tool sends a line of text and gets text back.
//!
//! The `kernel` crate's misc device does not keep its module loaded while a file is open, and
//! cannot share state between files.
//!
//! There is one ioctl, `_IOWR('G', 0xc0, char[4096])`. Its buffer holds the command on the way in
//! and the reply on the way out, each ending in a NUL.

use core::fmt::Write;
use core::{ptr, str};

use kernel::bindings;
use kernel::error::{from_result, to_result};
use kernel::ioctl::_IOWR;
use kernel::prelude::*;
use kernel::str::Formatter;
use kernel::sync::Arc;
use kernel::types::Opaque;
use kernel::uaccess::{UserPtr, UserSlice};

const TEXT_SIZE: usize = 4096;
const CALL: u32 = _IOWR::<[u8; TEXT_SIZE]>(b'G' as u32, 0xc0);

/// What stands behind a device.
pub trait CommandService: Send + Sync {
    /// A process with `CAP_NET_ADMIN` opens it.
    fn open(&self) -> Result<Arc<dyn CommandSession>>;
}

/// What stands behind one open file.
pub trait CommandSession: Send + Sync {
    /// Carries out a command.
    fn call(&self, command: &str, reply: &mut dyn Write) -> Result;
}

/// # Invariants
///
/// `misc` comes first, so that a pointer to it is a pointer to the whole.
#[repr(C)]
struct Registered {
    misc: Opaque<bindings::miscdevice>,
    service: Arc<dyn CommandService>,
}

/// A device in `/dev`, which goes away on drop.
///
/// # Invariants
///
/// `misc` is registered, with [`OPERATIONS`].
pub struct CommandDevice(Pin<KBox<Registered>>);

// SAFETY: Any thread may deregister a misc device, and the service is `Send`.
unsafe impl Send for CommandDevice {}
// SAFETY: A shared reference gives access to nothing.
unsafe impl Sync for CommandDevice {}

impl CommandDevice {
    /// Creates `/dev/<name>`.
    pub fn register(name: &'static CStr, service: Arc<dyn CommandService>) -> Result<Self> {
        let misc = Opaque::new(bindings::miscdevice {
            minor: bindings::MISC_DYNAMIC_MINOR as c_int,
            name: name.as_char_ptr(),
            fops: &OPERATIONS.0,
            ..pin_init::zeroed()
        });
        let registered = KBox::pin(Registered { misc, service }, GFP_KERNEL)?;
        // SAFETY: The structure is filled in, and pinned until `drop` deregisters it.
        to_result(unsafe { bindings::misc_register(registered.misc.get()) })?;
        // INVARIANT: It has just been registered.
        Ok(Self(registered))
    }
}

impl Drop for CommandDevice {
    fn drop(&mut self) {
        // SAFETY: By the invariant it is registered.
        unsafe { bindings::misc_deregister(self.0.misc.get()) };
    }
}

struct CommandOps(bindings::file_operations);

// SAFETY: The table never changes.
unsafe impl Sync for CommandOps {}

static OPERATIONS: CommandOps = CommandOps(bindings::file_operations {
    owner: ptr::addr_of_mut!(bindings::__this_module),
    open: Some(open),
    release: Some(release),
    unlocked_ioctl: Some(ioctl),
    compat_ioctl: bindings::compat_ptr_ioctl,
    ..pin_init::zeroed()
});

/// # Safety
///
/// Only for the misc core to call, on a [`CommandDevice`].
unsafe extern "C" fn open(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
    from_result(|| {
        // SAFETY: Called in the context of the opening task.
        if !unsafe { bindings::capable(bindings::CAP_NET_ADMIN as c_int) } {
            return Err(EPERM);
        }
        // SAFETY: The misc core has put its device there, and holds off deregistration.
        let registered = unsafe { &*(*file).private_data.cast::<Registered>() };
        let session = KBox::new(registered.service.open()?, GFP_KERNEL)?;
        // SAFETY: Nobody else has the file yet.
        unsafe { (*file).private_data = KBox::into_raw(session).cast() };
        Ok(0)
    })
}

/// # Safety
///
/// Only for the VFS to call, on a file that [`open`] accepted.
unsafe extern "C" fn release(_: *mut bindings::inode, file: *mut bindings::file) -> c_int {
    // SAFETY: This is the box that `open` made, and the file's last call.
    drop(unsafe { KBox::<Arc<dyn CommandSession>>::from_raw((*file).private_data.cast()) });
    0
}

/// # Safety
///
/// Only for the VFS to call, on a file that [`open`] accepted.
unsafe extern "C" fn ioctl(file: *mut bindings::file, number: c_uint, address: c_ulong) -> c_long {
    // SAFETY: The box that `open` made lives until `release`.
    let session = unsafe { &*(*file).private_data.cast::<Arc<dyn CommandSession>>() };
    from_result(|| match number {
        CALL => call(&**session, UserPtr::from_addr(address)).map(|()| 0),
        _ => Err(ENOTTY),
    })
}

fn call(session: &dyn CommandSession, address: UserPtr) -> Result {
    let (mut reader, mut writer) = UserSlice::new(address, TEXT_SIZE).reader_writer();
    let mut text = KVec::from_elem(0, 2 * TEXT_SIZE, GFP_KERNEL)?;
    let (command, reply) = text.split_at_mut(TEXT_SIZE);

    reader.read_slice(command)?;
    let end = command.iter().position(|&byte| byte == 0).ok_or(EINVAL)?;
    let command = str::from_utf8(&command[..end])?;
    session.call(command, &mut Formatter::new(&mut reply[..TEXT_SIZE - 1]))?;
    writer.write_slice(reply)
}
