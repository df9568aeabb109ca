// SPDX-License-Identifier: GPL-2.0

//! The registration with the RDMA core and the network stack.

use crate::{
    bindings,
    device::{Device, ReleaseNotice},
};
use core::{any::TypeId, cell::UnsafeCell, ops::Deref, ptr::NonNull};
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::Arc,
    types::Opaque,
};
use rgni_base::{waker::Waker, workqueue::WorkQueue};

/// A change that a [`DeviceClient`] hears of. Devices go by their index.
#[derive(Clone, Copy)]
pub enum DeviceNews {
    /// The device is going, which waits until the last reference to it is dropped.
    Removed(u32),
    /// The device has failed.
    Fatal(u32),
    /// The state or the addresses of one of the device's ports have changed.
    Port(u32),
    /// The network interface with this index has changed.
    Netdev(i32),
    /// A device has a new name, or an IPv4 address has come or gone. IPoIB has no GID for an
    /// address, so no port changes with it.
    Other,
}

/// A user of verbs devices.
///
/// Its functions may sleep. They run under the RTNL and the RDMA core's locks, and must not
/// clone or drop an [`IbRegistration`].
pub trait DeviceClient: Send + Sync + 'static {
    /// The name of the client.
    const NAME: &'static CStr;

    /// What it keeps for a device. That is dropped right after [`DeviceNews::Removed`].
    type DeviceData: Send;

    /// A device has come.
    fn add(&self, device: &Arc<Device>) -> Result<Self::DeviceData>;

    /// Something has changed.
    fn notify(&self, news: DeviceNews);
}

/// What the kernel calls us through. Its callbacks carry no context, so there is only one.
struct IbCallbacks {
    client: Opaque<bindings::ib_client>,
    notifier: Opaque<bindings::notifier_block>,
    address_notifier: Opaque<bindings::notifier_block>,
    /// The boxed [`DeviceClient`], and its type.
    receiver: UnsafeCell<Option<(NonNull<c_void>, TypeId)>>,
    handles: UnsafeCell<usize>,
}

// SAFETY: We write the fields only in `locked`, and all but `handles` only while not registered.
unsafe impl Sync for IbCallbacks {}

static CALLBACKS: IbCallbacks = IbCallbacks {
    client: Opaque::uninit(),
    notifier: Opaque::uninit(),
    address_notifier: Opaque::uninit(),
    receiver: UnsafeCell::new(None),
    handles: UnsafeCell::new(0),
};

/// Lends the number of handles, under the registration's mutex.
fn locked<R>(action: impl FnOnce(&mut usize) -> R) -> R {
    // SAFETY: The mutex is static, and guards the number.
    let handles = unsafe {
        bindings::rgni_registration_lock();
        &mut *CALLBACKS.handles.get()
    };
    let result = action(handles);
    // SAFETY: We hold it.
    unsafe { bindings::rgni_registration_unlock() };
    result
}

/// # Safety
///
/// `CALLBACKS` must hold a `C` for as long as the result is used.
unsafe fn receiver<'a, C>() -> &'a C {
    // SAFETY: By the caller's promise.
    unsafe {
        (*CALLBACKS.receiver.get())
            .unwrap_unchecked()
            .0
            .cast()
            .as_ref()
    }
}

/// A handle on the module's one registration, which ends with the last handle.
///
/// # Invariants
///
/// The value counts in `CALLBACKS`, which is registered and holds this client.
pub struct IbRegistration<C: DeviceClient>(NonNull<C>);

// SAFETY: The client is `Send` and `Sync`.
unsafe impl<C: DeviceClient> Send for IbRegistration<C> {}
// SAFETY: Likewise.
unsafe impl<C: DeviceClient> Sync for IbRegistration<C> {}

impl<C: DeviceClient> IbRegistration<C> {
    /// Registers the client that `make` returns, unless one is registered already. `EBUSY` if that
    /// is of another type.
    pub fn get_or_register(make: impl FnOnce() -> Result<C>) -> Result<Self> {
        locked(|handles| {
            // SAFETY: We hold the lock.
            let client = match unsafe { *CALLBACKS.receiver.get() } {
                Some((client, id)) if id == TypeId::of::<C>() => client.cast(),
                Some(_) => return Err(EBUSY),
                // SAFETY: We hold the lock, and nothing is registered.
                None => unsafe { register(KBox::new(make()?, GFP_KERNEL)?) }?,
            };
            *handles += 1;
            Ok(Self(client))
        })
    }

    /// The number of handles.
    #[cfg(rgni_kunit)]
    pub fn handles(&self) -> usize {
        locked(|handles| *handles)
    }
}

impl<C: DeviceClient> Deref for IbRegistration<C> {
    type Target = C;

    #[inline]
    fn deref(&self) -> &C {
        // SAFETY: By the invariant.
        unsafe { self.0.as_ref() }
    }
}

impl<C: DeviceClient> Clone for IbRegistration<C> {
    fn clone(&self) -> Self {
        locked(|handles| *handles += 1);
        Self(self.0)
    }
}

impl<C: DeviceClient> Drop for IbRegistration<C> {
    fn drop(&mut self) {
        locked(|handles| {
            *handles -= 1;
            if *handles == 0 {
                // SAFETY: By the invariant all three are registered. Each call waits for the
                // running callbacks, so nothing uses the client afterwards.
                unsafe {
                    bindings::unregister_inetaddr_notifier(CALLBACKS.address_notifier.get());
                    bindings::unregister_netdevice_notifier(CALLBACKS.notifier.get());
                    bindings::ib_unregister_client(CALLBACKS.client.get());
                    release(self.0);
                }
            }
        });
    }
}

/// # Safety
///
/// The caller must hold the lock, and `CALLBACKS` must not be registered.
unsafe fn register<C: DeviceClient>(receiver: KBox<C>) -> Result<NonNull<C>> {
    let receiver = NonNull::from(KBox::leak(receiver));
    let client = CALLBACKS.client.get();
    let notifier = CALLBACKS.notifier.get();
    let address_notifier = CALLBACKS.address_notifier.get();
    // SAFETY: By the caller's promise nothing else uses the fields, and they are static.
    let register = || unsafe {
        *CALLBACKS.receiver.get() = Some((receiver.cast(), TypeId::of::<C>()));
        client.write(bindings::ib_client {
            name: C::NAME.as_char_ptr(),
            add: Some(device_added::<C>),
            remove: Some(device_removed::<C>),
            rename: Some(device_renamed::<C>),
            ..Default::default()
        });
        notifier.write(bindings::notifier_block {
            notifier_call: Some(interface_changed::<C>),
            ..Default::default()
        });
        address_notifier.write(bindings::notifier_block {
            notifier_call: Some(address_changed::<C>),
            ..Default::default()
        });
        to_result(bindings::ib_register_client(client))?;
        to_result(bindings::register_netdevice_notifier(notifier))
            .inspect_err(|_| bindings::ib_unregister_client(client))?;
        to_result(bindings::register_inetaddr_notifier(address_notifier)).inspect_err(|_| {
            bindings::unregister_netdevice_notifier(notifier);
            bindings::ib_unregister_client(client);
        })
    };
    // SAFETY: After a failure nothing is registered.
    register().inspect_err(|_| unsafe { release(receiver) })?;
    Ok(receiver)
}

/// # Safety
///
/// As for [`register`], and `receiver` must be the client in `CALLBACKS`, which nothing uses.
unsafe fn release<C>(receiver: NonNull<C>) {
    // SAFETY: By the caller's promise.
    unsafe {
        *CALLBACKS.receiver.get() = None;
        drop(KBox::from_raw(receiver.as_ptr()));
    }
}

/// Waits, when it is dropped, until a [`Device`] has been dropped.
struct RemovalGuard {
    released: Arc<Waker>,
    before: u64,
    /// The last reference, so that the queue is not destroyed from its own work.
    disposal: Arc<WorkQueue>,
}

impl Drop for RemovalGuard {
    fn drop(&mut self) {
        let released = &self.released;
        released.wait_until(u64::MAX, || released.generation() != self.before);
    }
}

/// What we keep for a device. It is the client data of that device.
///
/// # Invariants
///
/// `events` is registered.
struct Attachment<C: DeviceClient> {
    index: u32,
    events: Pin<KBox<Opaque<bindings::ib_event_handler>>>,
    data: Option<C::DeviceData>,
    // Dropped last.
    _guard: RemovalGuard,
}

impl<C: DeviceClient> Attachment<C> {
    /// # Safety
    ///
    /// `raw` must stay registered, and `CALLBACKS` hold a `C`, until the result is dropped.
    unsafe fn new(raw: NonNull<bindings::ib_device>) -> Result<KBox<Self>> {
        let handler = bindings::ib_event_handler {
            device: raw.as_ptr(),
            handler: Some(device_event::<C>),
            ..Default::default()
        };
        let events = KBox::pin(Opaque::new(handler), GFP_KERNEL)?;
        let room = KBox::new_uninit(GFP_KERNEL)?;
        let disposal = Arc::new(WorkQueue::background(c"rgni_dispose")?, GFP_KERNEL)?;
        let released = Waker::shared()?;
        let guard = RemovalGuard {
            before: released.generation(),
            released: released.clone(),
            disposal,
        };
        // SAFETY: The guard waits for the notice, which by the caller's promise is in time.
        let device = unsafe { Device::new(raw, guard.disposal.clone(), ReleaseNotice(released)) };
        let device = Arc::new(device, GFP_KERNEL)?;
        // SAFETY: The handler is pinned, and `Drop` unregisters it.
        unsafe { bindings::ib_register_event_handler(events.get()) };
        let attachment = Self {
            index: device.index(),
            events,
            data: None,
            _guard: guard,
        };
        let mut attachment = KBox::write(room, attachment);
        // SAFETY: By the caller's promise.
        let data = unsafe { receiver::<C>() }.add(&device);
        // After a failure the guard would wait for this reference.
        drop(device);
        attachment.data = Some(data?);
        Ok(attachment)
    }
}

impl<C: DeviceClient> Drop for Attachment<C> {
    fn drop(&mut self) {
        // SAFETY: By the promise to `new`.
        unsafe { receiver::<C>() }.notify(DeviceNews::Removed(self.index));
        // SAFETY: By the invariant. The call waits for a running handler.
        unsafe { bindings::ib_unregister_event_handler(self.events.get()) };
    }
}

/// # Safety
///
/// Only the RDMA core may call it, for the registration of a `C`.
unsafe extern "C" fn device_added<C: DeviceClient>(device: *mut bindings::ib_device) -> c_int {
    from_result(|| {
        // SAFETY: If this succeeds, the core calls `device_removed` before the device or we go.
        let attachment = unsafe { Attachment::<C>::new(NonNull::new(device).ok_or(ENODEV)?) }?;
        let data = KBox::into_raw(attachment).cast();
        // SAFETY: We are in the `add` callback of this client for this device.
        unsafe { bindings::ib_set_client_data(device, CALLBACKS.client.get(), data) };
        Ok(0)
    })
}

/// # Safety
///
/// As for [`device_added`].
unsafe extern "C" fn device_removed<C: DeviceClient>(
    _device: *mut bindings::ib_device,
    data: *mut c_void,
) {
    // SAFETY: `data` is the box that `device_added` stored, and comes back once.
    drop(unsafe { KBox::from_raw(data.cast::<Attachment<C>>()) });
}

/// # Safety
///
/// As for [`device_added`].
unsafe extern "C" fn device_renamed<C: DeviceClient>(
    _device: *mut bindings::ib_device,
    _data: *mut c_void,
) {
    // SAFETY: By the caller's promise.
    unsafe { receiver::<C>() }.notify(DeviceNews::Other);
}

/// # Safety
///
/// As for [`device_added`]. The core calls it from a workqueue.
unsafe extern "C" fn device_event<C: DeviceClient>(
    _handler: *mut bindings::ib_event_handler,
    event: *mut bindings::ib_event,
) {
    // SAFETY: The event and its device are valid during the call.
    let (event, index) = unsafe { ((*event).event, (*(*event).device).index) };
    let news = match event {
        bindings::IB_EVENT_DEVICE_FATAL => DeviceNews::Fatal(index),
        bindings::IB_EVENT_PORT_ACTIVE
        | bindings::IB_EVENT_PORT_ERR
        | bindings::IB_EVENT_LID_CHANGE
        | bindings::IB_EVENT_PKEY_CHANGE
        | bindings::IB_EVENT_SM_CHANGE
        | bindings::IB_EVENT_CLIENT_REREGISTER
        | bindings::IB_EVENT_GID_CHANGE => DeviceNews::Port(index),
        _ => return,
    };
    // SAFETY: By the caller's promise.
    unsafe { receiver::<C>() }.notify(news);
}

/// # Safety
///
/// Only the network stack may call it, for the registration of a `C`. It allows sleep.
unsafe extern "C" fn interface_changed<C: DeviceClient>(
    _notifier: *mut bindings::notifier_block,
    event: c_ulong,
    info: *mut c_void,
) -> c_int {
    if let Ok(
        bindings::NETDEV_UP
        | bindings::NETDEV_DOWN
        | bindings::NETDEV_CHANGE
        | bindings::NETDEV_CHANGEMTU
        | bindings::NETDEV_CHANGEADDR
        | bindings::NETDEV_UNREGISTER,
    ) = event.try_into()
    {
        // SAFETY: Every notification starts with a `netdev_notifier_info`.
        let ifindex = unsafe { bindings::rgni_netdev_notifier_ifindex(info) };
        if ifindex != 0 {
            // SAFETY: By the caller's promise.
            unsafe { receiver::<C>() }.notify(DeviceNews::Netdev(ifindex));
        }
    }
    bindings::NOTIFY_DONE as c_int
}

/// # Safety
///
/// As for [`interface_changed`].
unsafe extern "C" fn address_changed<C: DeviceClient>(
    _notifier: *mut bindings::notifier_block,
    _event: c_ulong,
    address: *mut c_void,
) -> c_int {
    // SAFETY: This chain passes an `in_ifaddr`.
    if unsafe { bindings::rgni_inetaddr_notifier_ifindex(address) } != 0 {
        // SAFETY: By the caller's promise.
        unsafe { receiver::<C>() }.notify(DeviceNews::Other);
    }
    bindings::NOTIFY_DONE as c_int
}
