// SPDX-License-Identifier: GPL-2.0

//! The registration with the RDMA core and the network stack.

use crate::{
    bindings, channel,
    device::{Device, DeviceKey},
    error::OpenError,
    event_mask::{EventBit, EventMask, Waker},
    hal::{HalOptions, Verbs},
    interface::{IbPort, NetAddress, PortInfo},
    mad::Agent,
    platform::Hooks,
    registry,
    survey::Survey,
    words::DmaWords,
};
use core::ptr::NonNull;
use kernel::{
    error::{from_result, to_result},
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc,
    },
    time::{delay::fsleep, Delta},
    types::Opaque,
};

/// What the kernel calls us through. A port has room for one agent of our class,
/// so all handles share one registration.
struct IbCallbacks {
    client: Opaque<bindings::ib_client>,
    notifier: Opaque<bindings::notifier_block>,
    address_notifier: Opaque<bindings::notifier_block>,
}

// SAFETY: We touch the fields only under `HANDLES`, and only while they are not registered.
unsafe impl Sync for IbCallbacks {}

static CALLBACKS: IbCallbacks = IbCallbacks {
    client: Opaque::uninit(),
    notifier: Opaque::uninit(),
    address_notifier: Opaque::uninit(),
};

kernel::sync::global_lock! {
    // SAFETY: `IbClient::register` calls `init_locks` before there is any handle.
    unsafe(uninit) static HANDLES: Mutex<usize> = 0;
}

fn init_locks() {
    const UNTOUCHED: u32 = 0;
    const STARTED: u32 = 1;
    const READY: u32 = 2;
    static STATE: Atomic<u32> = Atomic::new(UNTOUCHED);

    if STATE.cmpxchg(UNTOUCHED, STARTED, Acquire).is_ok() {
        // SAFETY: One caller gets here, and the others wait below.
        unsafe {
            HANDLES.init();
            registry::init();
        }
        STATE.store(READY, Release);
    }
    while STATE.load(Acquire) != READY {
        fsleep(Delta::from_millis(1));
    }
}

/// A handle on the registration as a verbs client, which ends with the last handle.
///
/// # Invariants
///
/// The value counts in `HANDLES`. `CALLBACKS` is registered while that is not zero.
pub struct IbClient(());

impl IbClient {
    /// Registers, unless a handle exists already.
    pub fn register() -> Result<Self> {
        init_locks();
        let mut handles = HANDLES.lock();
        if *handles == 0 {
            // SAFETY: We hold the lock, and by the invariant nothing is registered.
            unsafe { register_callbacks() }.inspect_err(|_| registry::release())?;
        }
        *handles += 1;
        Ok(Self(()))
    }

    /// Finds the port behind an interface.
    pub fn find(&self, interface: NetAddress) -> Result<PortInfo, OpenError> {
        Ok(IbPort::find(self, interface)?.info())
    }

    /// Finds the port behind each other interface that has the same address.
    pub fn find_others(
        &self,
        interface: NetAddress,
    ) -> impl Iterator<Item = Result<PortInfo, OpenError>> + '_ {
        interface.others().map(|other| self.find(other))
    }

    /// Describes a port of any device. `ENOENT` past the last.
    pub fn port_at(&self, index: u32) -> Result<Survey> {
        Survey::at(index)
    }

    /// Prints the state of all channels.
    pub fn show_channels(&self, out: &mut impl core::fmt::Write) -> core::fmt::Result {
        channel::show(out)
    }

    /// The number of handles.
    #[cfg(rgni_kunit)]
    pub(crate) fn handles(&self) -> usize {
        *HANDLES.lock()
    }

    /// Wakes `waker` whenever the result of [`IbClient::find`] or [`IbClient::port_at`] may have
    /// changed.
    pub fn watch(&self, waker: Waker) -> Result<Watch> {
        let event_mask = EventMask::new(waker)?;
        registry::add_watch(event_mask.clone())?;
        event_mask.raise(EventBit::Port);
        Ok(Watch {
            event_mask,
            _client: self.clone(),
        })
    }

    /// Opens a hal, which wakes `waker` when it has an event or a datagram.
    ///
    /// When its device is removed it reports [`rgni_hal::HalEvent::Fatal`], and the
    /// removal waits until it is dropped.
    pub fn open<H: Hooks>(
        &self,
        options: &HalOptions,
        words: Option<Arc<DmaWords>>,
        waker: Waker,
    ) -> Result<Verbs<H>, OpenError> {
        Verbs::open(self, options, words, waker)
    }
}

impl Clone for IbClient {
    fn clone(&self) -> Self {
        *HANDLES.lock() += 1;
        Self(())
    }
}

impl Drop for IbClient {
    fn drop(&mut self) {
        let mut handles = HANDLES.lock();
        *handles -= 1;
        if *handles == 0 {
            // SAFETY: By the invariant all three are registered.
            unsafe {
                bindings::unregister_inetaddr_notifier(CALLBACKS.address_notifier.get());
                bindings::unregister_netdevice_notifier(CALLBACKS.notifier.get());
                bindings::ib_unregister_client(CALLBACKS.client.get());
            }
            registry::release();
        }
    }
}

/// A subscription to changes of devices, ports, addresses and carriers.
pub struct Watch {
    event_mask: Arc<EventMask>,
    _client: IbClient,
}

impl Watch {
    /// Whether anything changed since the last call; true at first. Does not sleep.
    pub fn take_change(&self) -> bool {
        self.event_mask.take().any()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        registry::remove_watch(&self.event_mask);
    }
}

/// # Safety
///
/// The caller must hold `HANDLES`, and `CALLBACKS` must not be registered.
unsafe fn register_callbacks() -> Result {
    let client = CALLBACKS.client.get();
    let notifier = CALLBACKS.notifier.get();
    let address_notifier = CALLBACKS.address_notifier.get();
    // SAFETY: By the caller's promise nothing else uses the three, and they are static.
    unsafe {
        client.write(bindings::ib_client {
            name: c"rgni".as_char_ptr(),
            add: Some(device_added),
            remove: Some(device_removed),
            rename: Some(device_renamed),
            ..Default::default()
        });
        notifier.write(bindings::notifier_block {
            notifier_call: Some(interface_changed),
            ..Default::default()
        });
        address_notifier.write(bindings::notifier_block {
            notifier_call: Some(address_changed),
            ..Default::default()
        });
        to_result(bindings::ib_register_client(client))?;
        to_result(bindings::register_netdevice_notifier(notifier))
            .inspect_err(|_| bindings::ib_unregister_client(client))?;
        to_result(bindings::register_inetaddr_notifier(address_notifier)).inspect_err(|_| {
            bindings::unregister_netdevice_notifier(notifier);
            bindings::ib_unregister_client(client);
        })
    }
}

/// What we keep for a device. It is the client data of that device.
///
/// # Invariants
///
/// `events` is registered, and `device` has not been retired.
struct Attachment {
    device: Arc<Device>,
    events: Pin<KBox<Opaque<bindings::ib_event_handler>>>,
    agents: KVec<Agent>,
}

impl Attachment {
    /// # Safety
    ///
    /// `raw` must stay registered until the result is dropped.
    unsafe fn new(raw: NonNull<bindings::ib_device>) -> Result<KBox<Self>> {
        let handler = bindings::ib_event_handler {
            device: raw.as_ptr(),
            handler: Some(device_event),
            ..Default::default()
        };
        let events = KBox::pin(Opaque::new(handler), GFP_KERNEL)?;
        // SAFETY: `Drop` retires the device, which by the caller's promise is in time.
        let device = unsafe { Device::new(raw) }?;
        // SAFETY: The handler is pinned, and `Drop` unregisters it.
        unsafe { bindings::ib_register_event_handler(events.get()) };
        let attachment = Self {
            device,
            events,
            agents: KVec::new(),
        };
        let mut attachment = KBox::new(attachment, GFP_KERNEL)?;
        let agents = attachment.listen()?;
        // SAFETY: `Drop` removes the device before it retires it.
        unsafe { registry::add_device(attachment.device.clone(), agents) }?;
        Ok(attachment)
    }

    /// Returns each port that has an agent, with the agent's number.
    fn listen(&mut self) -> Result<KVec<(u32, u32)>> {
        // SAFETY: By the invariant.
        let hold = || unsafe { crate::device::DeviceRef::new(&self.device) };
        let (device, mut numbers) = (hold(), KVec::new());
        for port in device.ports().filter(|&port| device.has_datagrams(port)) {
            let agent = Agent::new(hold(), port).inspect_err(|error| {
                let name = device.name();
                pr_warn!(
                    "{} is unusable: receiving MADs on port {} failed with {:?}\n",
                    format_args!("{name}"),
                    port,
                    error
                );
            })?;
            numbers.push((port, agent.number()), GFP_KERNEL)?;
            self.agents.push(agent, GFP_KERNEL)?;
        }
        Ok(numbers)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        registry::remove_device(self.device.key());
        self.agents.clear();
        // SAFETY: By the invariant. The call waits for a running handler.
        unsafe { bindings::ib_unregister_event_handler(self.events.get()) };
        // SAFETY: Nothing can find the device any more.
        unsafe { self.device.retire() };
    }
}

/// # Safety
///
/// Only the RDMA core may call it.
unsafe extern "C" fn device_added(device: *mut bindings::ib_device) -> c_int {
    from_result(|| {
        // SAFETY: If this succeeds, the core calls `device_removed` before the device goes.
        let attachment = unsafe { Attachment::new(NonNull::new(device).ok_or(ENODEV)?) }?;
        let data = KBox::into_raw(attachment).cast();
        // SAFETY: We are in the `add` callback of this client for this device.
        unsafe { bindings::ib_set_client_data(device, CALLBACKS.client.get(), data) };
        Ok(0)
    })
}

/// # Safety
///
/// Only the RDMA core may call it.
unsafe extern "C" fn device_removed(_device: *mut bindings::ib_device, data: *mut c_void) {
    // SAFETY: `data` is the box that `device_added` stored, and comes back once.
    drop(unsafe { KBox::from_raw(data.cast::<Attachment>()) });
}

extern "C" fn device_renamed(_device: *mut bindings::ib_device, _data: *mut c_void) {
    registry::announce(EventBit::Port, |_| false);
}

/// # Safety
///
/// Only the RDMA core may call it, which does so from a workqueue.
unsafe extern "C" fn device_event(
    _handler: *mut bindings::ib_event_handler,
    event: *mut bindings::ib_event,
) {
    // SAFETY: The event is valid during the call.
    let event = unsafe { &*event };
    let signal = match event.event {
        bindings::IB_EVENT_DEVICE_FATAL => EventBit::Fatal,
        bindings::IB_EVENT_PORT_ACTIVE
        | bindings::IB_EVENT_PORT_ERR
        | bindings::IB_EVENT_LID_CHANGE
        | bindings::IB_EVENT_PKEY_CHANGE
        | bindings::IB_EVENT_SM_CHANGE
        | bindings::IB_EVENT_CLIENT_REREGISTER
        | bindings::IB_EVENT_GID_CHANGE => EventBit::Port,
        _ => return,
    };
    let device = DeviceKey::of(event.device);
    registry::announce(signal, |label| label.port.device == device);
}

/// # Safety
///
/// Only the network stack may call it, which holds the RTNL and allows sleep.
unsafe extern "C" fn interface_changed(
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
        registry::announce(EventBit::Port, |label| label.ifindex == ifindex);
    }
    bindings::NOTIFY_DONE as c_int
}

/// IPoIB has no GID for an address, so the RDMA core says nothing when one comes or goes.
extern "C" fn address_changed(
    _notifier: *mut bindings::notifier_block,
    _event: c_ulong,
    _address: *mut c_void,
) -> c_int {
    registry::announce(EventBit::Port, |_| false);
    bindings::NOTIFY_DONE as c_int
}
