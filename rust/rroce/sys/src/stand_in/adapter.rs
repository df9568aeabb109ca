// SPDX-License-Identifier: GPL-2.0

//! The life and death of a stand-in.

use core::{fmt, ptr};

use kernel::prelude::*;
use kernel::str::{CStrExt, CString};
use kernel::sync::aref::ARef;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::{new_mutex, Mutex};
use kernel::time::{delay::fsleep, Delta};
use kernel::uaccess::UserSliceReader;
use rgni_base::debugfs::{Content, DebugfsDir};
use rgni_base::errno::EOPNOTSUPP;

use super::{bench, post, verbs, work, Devices, MadeDevice, Personality};
use crate::bindings::{self, ib_device, ib_device_ops};
use crate::link::{self, Held};
use crate::{Interface, NetDevice, Provider};

/// How long a dead device stays registered, and then how long it is away.
const OUTAGE: Delta = Delta::from_millis(500);
/// How long the firmware takes over a command.
const COMMAND: Delta = Delta::from_millis(1);
/// An IOMMU joins pages into one SGE, which the provider gets as one for each page. These bound
/// that: the most pages' worth that it joins, and the most SGEs in a request.
const MERGED_PAGES: u32 = 2;
const MERGED_SGES: u32 = post::MAX_SGES / (MERGED_PAGES + 1);

/// The driver's data of a stand-in.
#[pin_data]
pub(super) struct Adapter {
    pub(super) personality: Personality,
    pub(super) has_iommu: bool,
    /// The provider's own operations.
    pub(super) inner: KBox<ib_device_ops>,
    dead: Atomic<u32>,
    /// The address of QP1, which is only compared.
    pub(super) gsi: Atomic<usize>,
    /// The addresses of all live QPs.
    #[pin]
    pub(super) qps: Mutex<KVVec<usize>>,
    _folder: DebugfsDir,
    /// The card may be unplugged before its stand-in is gone.
    _dma: Option<ARef<kernel::device::Device>>,
}

impl Adapter {
    /// # Safety
    ///
    /// `device` has been [adopted](adopt), and is not released during `'a`.
    pub(super) unsafe fn of<'a>(device: *mut ib_device) -> &'a Self {
        // SAFETY: By the requirements.
        unsafe { &*bindings::rgni_ib_get_drvdata(device).cast() }
    }

    pub(super) fn is_dead(&self) -> bool {
        self.dead.load(Relaxed) != 0
    }

    /// Takes as long as a command, and fails if nothing answers.
    pub(super) fn command(&self) -> Result {
        if self.is_dead() {
            return Err(EIO);
        }
        if self.personality.dma {
            fsleep(COMMAND);
        }
        Ok(())
    }
}

/// Makes a device a stand-in if `devices` is there, and returns its DMA device or null.
///
/// # Safety
///
/// `device` has the operations of `P`, and is about to be registered as `name` on `port`.
#[inline(never)]
pub(crate) unsafe fn adopt<P: Provider>(
    devices: Option<&mut Devices>,
    device: *mut ib_device,
    name: *const c_char,
    port: &NetDevice,
) -> Result<*mut bindings::device> {
    let (Some(bench), Some(Some(devices))) = (bench(), devices) else {
        return Ok(ptr::null_mut());
    };
    let (mut personality, mut dma) = (*bench.personality, ptr::null_mut());
    let (mut has_iommu, mut card) = (false, None);
    if personality.dma {
        // SAFETY: The port is valid.
        dma = unsafe { bindings::rgni_port_dma_device(port.as_raw()) };
        if dma.is_null() {
            pr_err!("a stand-in needs a PCI network card\n");
            return Err(EOPNOTSUPP);
        }
        // SAFETY: The port holds its ancestors.
        unsafe {
            card = Some(kernel::device::Device::get_device(dma.cast()));
            has_iommu = bindings::rgni_limit_iommu_merges(dma, MERGED_PAGES);
        }
    }
    if has_iommu {
        personality.send_sges = personality.send_sges.min(MERGED_SGES);
        personality.read_sges = personality.read_sges.min(MERGED_SGES);
    }
    // SAFETY: By the requirements.
    let name = unsafe { CStr::from_char_ptr(name) };
    let mut folder = DebugfsDir::create_in(Some(bench.folder.clone()), name);
    let switch = FailSwitch {
        name: CString::try_from(name)?,
        interface: port.interface().ok_or(ENODEV)?,
        fail: fail::<P>,
    };
    folder.add(c"fail", 0o200, switch)?;
    let mut inner = KBox::<ib_device_ops>::new_uninit(GFP_KERNEL)?;
    // SAFETY: Nothing else uses the device yet. The table is too large for the stack.
    let inner = unsafe {
        ptr::copy_nonoverlapping(&raw const (*device).ops, inner.as_mut_ptr(), 1);
        inner.assume_init()
    };
    let adapter = pin_init!(Adapter {
        personality,
        has_iommu,
        inner,
        dead: Atomic::new(0),
        gsi: Atomic::new(0),
        qps <- new_mutex!(KVVec::new()),
        _folder: folder,
        _dma: card,
    });
    let adapter = KBox::pin_init(adapter, GFP_KERNEL)?;
    // SAFETY: Nothing else uses the device yet. The box is not moved, and `release` frees it.
    unsafe {
        let memory =
            kernel::device::Device::get_device(bindings::rgni_ib_device_dev(device).cast());
        devices.push(MadeDevice(device, memory), GFP_KERNEL)?;
        let adapter = KBox::into_raw(Pin::into_inner_unchecked(adapter));
        bindings::rgni_ib_set_drvdata(device, adapter.cast());
        let ops = &mut (*device).ops;
        ops.driver_id = personality.driver as bindings::rdma_driver_id;
        ops.dealloc_driver = Some(release);
        verbs::interpose(ops);
        post::interpose(ops);
    }
    Ok(dma)
}

/// # Safety
///
/// Only as the `dealloc_driver` of a stand-in.
unsafe extern "C" fn release(device: *mut ib_device) {
    // SAFETY: The core calls this once, when all the device's objects and users are gone.
    unsafe {
        let adapter = KBox::from_raw(bindings::rgni_ib_get_drvdata(device).cast::<Adapter>());
        if let Some(release) = adapter.inner.dealloc_driver {
            release(device);
        }
    }
}

/// Where the CPU finds the first of the `len` bytes that a client names to `device` by `address`,
/// and how many of them adjoin there. That is at least one, unless there are none.
///
/// # Safety
///
/// `device` is one of the provider's, in one of its operations.
pub(super) unsafe fn reach_some(
    device: *mut ib_device,
    address: u64,
    mut len: u32,
) -> Result<(u64, u32)> {
    // SAFETY: By the requirements.
    let dma = unsafe { (*device).dma_device };
    if dma.is_null() {
        return Ok((address, len));
    }
    // SAFETY: The adapter holds it.
    let found = unsafe { bindings::rgni_dma_to_virt(dma, address, &mut len) };
    (!found.is_null())
        .then_some((found as u64, len))
        .ok_or(EFAULT)
}

/// The same for bytes that must all adjoin.
///
/// # Safety
///
/// As for [`reach_some`].
pub(crate) unsafe fn reach(device: *mut ib_device, address: u64, len: u32) -> Result<u64> {
    // SAFETY: By the requirements.
    let (found, adjoining) = unsafe { reach_some(device, address, len) }?;
    (adjoining == len).then_some(found).ok_or(EFAULT)
}

/// The file `fail`.
struct FailSwitch {
    name: CString,
    interface: Interface,
    fail: fn(&CStr, Interface),
}

impl fmt::Display for FailSwitch {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

impl Content for FailSwitch {
    /// The removal of the device waits for this write, so the rest happens elsewhere.
    fn store(&self, text: &mut UserSliceReader) -> Result {
        let mut room = [0; 2];
        let written = room.get_mut(..text.len()).ok_or(EINVAL)?;
        text.read_slice(written)?;
        if !matches!(*written, [b'1'] | [b'1', b'\n']) {
            return Err(EINVAL);
        }
        let (name, interface, fail) = (CString::try_from(&*self.name)?, self.interface, self.fail);
        // SAFETY: The device's release waits for this write.
        let work = unsafe { work() }.ok_or(ENODEV)?;
        work.spawn(GFP_KERNEL, move || fail(&name, interface))
    }
}

/// Runs `action` on a network interface, if it is still there.
fn with_port<R>(interface: Interface, action: impl FnOnce(&NetDevice) -> Option<R>) -> Option<R> {
    let namespace = interface.namespace.hold()?;
    // SAFETY: The reference is ours until the put, which takes null too.
    unsafe {
        let port = bindings::rgni_stand_in_port(namespace.as_raw(), interface.index as c_int);
        let result = NetDevice::from_raw(port).and_then(action);
        bindings::rgni_dev_put(port);
        result
    }
}

/// Kills the stand-in on an interface, removes it, and adds a new one.
fn fail<P: Provider>(name: &CStr, interface: Interface) {
    let Some(held) = with_port(interface, Held::<P>::on) else {
        return;
    };
    let device = held.as_raw();
    // SAFETY: It is held, and with a personality all devices are stand-ins.
    if !unsafe { die(device) } {
        return;
    }
    fsleep(OUTAGE);
    // SAFETY: The second reference keeps its memory, and it has `dealloc_driver`.
    unsafe {
        let _memory =
            kernel::device::Device::get_device(bindings::rgni_ib_device_dev(device).cast());
        drop(held);
        bindings::ib_unregister_device(device);
    }
    pr_info!("{name} is gone\n");
    fsleep(OUTAGE);
    // SAFETY: The port is held, and `add` refuses once the module is going.
    let add = |port: &NetDevice| Some(unsafe { link::add::<P>(name.as_char_ptr(), port.as_raw()) });
    match with_port(interface, add) {
        Some(0) => pr_info!("{name} is back\n"),
        _ => pr_info!("{name} stays away\n"),
    }
}

/// Stops all traffic, and flushes every queue but the SRQs. False if it was dead already.
///
/// # Safety
///
/// `device` is a stand-in, and is held.
unsafe fn die(device: *mut ib_device) -> bool {
    // SAFETY: By the requirements.
    let adapter = unsafe { Adapter::of(device) };
    if adapter.dead.xchg(1, Relaxed) != 0 {
        return false;
    }
    for &qp in adapter.qps.lock().iter() {
        // SAFETY: A QP leaves the list before it is destroyed.
        unsafe { verbs::flush(adapter, qp as *mut bindings::ib_qp) };
    }
    if adapter.personality.death.announced {
        let event = bindings::ib_event {
            device,
            event: bindings::IB_EVENT_DEVICE_FATAL,
            ..Default::default()
        };
        // SAFETY: The device is registered, and the event is copied.
        unsafe { bindings::ib_dispatch_event(&event) };
    }
    true
}
