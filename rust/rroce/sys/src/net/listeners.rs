// SPDX-License-Identifier: GPL-2.0

//! Which devices listen on which network device, in each namespace.
//!
//! A device listens on its port, and wherever the RDMA core finds a GID for it: on the VLANs,
//! bonds, bridges and macvlans above the port, in any namespace. A namespace has our sockets only
//! while some device listens there.

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Release};
use kernel::sync::{new_mutex, rcu, Arc, Mutex};
use kernel::types::Opaque;

use super::namespace::HeldNamespace;
use super::socket::{Hooks, Sockets};
use crate::{bindings, Entry, Namespace, NetDevice, Number, Table};

/// The address of the [`Listeners`] of the one [`Watch`], or zero. RCU protects it.
static LISTENERS: Atomic<usize> = Atomic::new(0);

/// They sort by network device, and then with the device whose port that is first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Listening {
    index: u32,
    is_above_port: bool,
    /// Its number among the receivers.
    pub(crate) device: u32,
    pub(crate) vlan: Option<u16>,
}

/// What packets see of a namespace.
///
/// # Invariants
///
/// The namespace is whole until a grace period after this has left the table.
pub(crate) struct View {
    net: usize,
    /// Sorted.
    listening: KVec<Listening>,
}

impl View {
    #[inline]
    pub(crate) fn of(namespace: Namespace, rcu: &rcu::Guard) -> Option<&Self> {
        // SAFETY: It is null, or outlives the guard.
        let all = unsafe { (LISTENERS.load(Acquire) as *const Listeners).as_ref() }?;
        all.views.get(namespace.0, rcu).map(|view| &**view)
    }

    #[inline]
    pub(super) fn net(&self) -> *mut bindings::net {
        self.net as *mut bindings::net
    }

    /// Those on the network device with that index.
    #[inline]
    pub(crate) fn on(&self, index: u32) -> impl Iterator<Item = &Listening> + Clone {
        let first = self.listening.partition_point(|it| it.index < index);
        let rest = self.listening.get(first..).unwrap_or_default();
        rest.iter().take_while(move |it| it.index == index)
    }
}

/// A namespace in which a device has listened. It stays until that ends, since paths name it.
struct Record {
    net: usize,
    entry: Entry<View>,
    /// One for each [`Listener`], and one more in the initial namespace. Sorted.
    listening: KVec<Listening>,
    sockets: Option<Sockets>,
}

impl Record {
    /// Follow it with `publish`.
    fn insert(&mut self, listening: Listening) -> Result {
        let at = self.listening.partition_point(|it| *it < listening);
        self.listening.push(listening, GFP_KERNEL)?;
        if let Some(later) = self.listening.get_mut(at..) {
            later.rotate_right(1);
        }
        Ok(())
    }

    fn publish(&mut self) -> Result {
        let mut listening = KVec::new();
        for it in &self.listening {
            if listening.last() != Some(it) {
                listening.push(*it, GFP_KERNEL)?;
            }
        }
        // INVARIANT: `on_exit` drops the entry.
        let net = self.net;
        let view = Arc::new(View { net, listening }, GFP_KERNEL)?;
        self.entry.publish(view, GFP_KERNEL)
    }

    fn remove(&mut self, listening: Listening) {
        let mut found = false;
        self.listening
            .retain(|it| *it != listening || core::mem::replace(&mut found, true));
        // Without memory the old view stays, and lets a few packets too many through.
        let _ = self.publish();
        if self.listening.is_empty() {
            self.sockets = None;
        }
    }
}

#[pin_data]
struct Listeners {
    hooks: Hooks,
    views: Arc<Table<View>>,
    #[pin]
    records: Mutex<KVec<Record>>,
}

impl Listeners {
    /// # Safety
    ///
    /// The `Watch` is there for all of `'a`.
    unsafe fn get<'a>() -> &'a Self {
        // SAFETY: By the requirements it is the address of that one's.
        unsafe { &*(LISTENERS.load(Acquire) as *const Self) }
    }

    fn add(&self, namespace: &HeldNamespace, listening: Listening) -> Result {
        let (net, number) = (namespace.as_raw() as usize, namespace.number());
        let mut records = self.records.lock();
        if !records.iter().any(|it| it.net == net) {
            let record = Record {
                net,
                entry: Entry::reserve(&self.views, Number::Exactly(number.0), GFP_KERNEL)?,
                listening: KVec::new(),
                sockets: None,
            };
            records.push(record, GFP_KERNEL)?;
        }
        let record = records.iter_mut().find(|it| it.net == net).ok_or(ENODEV)?;
        record.insert(listening)?;
        let opened = record.publish().and_then(|()| {
            if record.sockets.is_none() {
                // SAFETY: `on_exit` drops them, and the `Watch` outlasts them by a grace period.
                record.sockets = Some(unsafe { Sockets::bind(namespace, self.hooks) }?);
            }
            Ok(())
        });
        opened.inspect_err(|_| record.remove(listening))
    }
}

/// Has a device get the packets of a network device. Dropping it sleeps.
///
/// # Invariants
///
/// The [`Watch`] outlasts it.
pub(crate) struct Listener {
    namespace: Namespace,
    listening: Listening,
}

impl Listener {
    /// For the device with that number. `on` is its port, or is above that.
    ///
    /// # Safety
    ///
    /// The `Watch` outlasts it.
    pub(crate) unsafe fn new(device: u32, on: &NetDevice, is_above_port: bool) -> Result<Self> {
        let namespace = on.hold_namespace().ok_or(ENODEV)?;
        let listening = Listening {
            index: on.index() as u32,
            is_above_port,
            device,
            vlan: on.vlan(),
        };
        // SAFETY: By the requirements.
        unsafe { Listeners::get() }.add(&namespace, listening)?;
        Ok(Self {
            namespace: namespace.number(),
            listening,
        })
    }

    /// One more of its device, on a network device that is its port or above that.
    ///
    /// # Safety
    ///
    /// As for `new`.
    pub(crate) unsafe fn also(&self, on: &NetDevice) -> Result<Self> {
        let at = on.interface().ok_or(ENODEV)?;
        let is_port = at.namespace == self.namespace && at.index == self.listening.index;
        // SAFETY: By the requirements.
        unsafe { Self::new(self.listening.device, on, !is_port) }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: By the invariants.
        let mut records = unsafe { Listeners::get() }.records.lock();
        let ours = |it: &&mut Record| it.entry.number() == self.namespace.0;
        if let Some(record) = records.iter_mut().find(ours) {
            record.remove(self.listening);
        }
    }
}

/// Owns the [`Listeners`], and tells them of each namespace's end.
pub(crate) struct Watch {
    listeners: Pin<KBox<Listeners>>,
    operations: KBox<Opaque<bindings::pernet_operations>>,
    is_registered: bool,
}

impl Watch {
    /// # Safety
    ///
    /// `hooks` stay callable until this has been dropped.
    pub(crate) unsafe fn new(hooks: Hooks) -> Result<Self> {
        let listeners = try_pin_init!(Listeners {
            hooks,
            views: Table::new(0..=u32::MAX)?,
            records <- new_mutex!(KVec::new()),
        });
        let listeners = KBox::pin_init(listeners, GFP_KERNEL)?;
        let operations = bindings::pernet_operations {
            pre_exit: Some(on_exit),
            ..Default::default()
        };
        let operations = KBox::new(Opaque::new(operations), GFP_KERNEL)?;
        let address = core::ptr::from_ref(&*listeners) as usize;
        LISTENERS.cmpxchg(0, address, Full).map_err(|_| EBUSY)?;
        let mut this = Self {
            listeners,
            operations,
            is_registered: false,
        };
        // SAFETY: They stay in place until `drop` has unregistered them.
        to_result(unsafe { bindings::register_pernet_subsys(this.operations.get()) })?;
        this.is_registered = true;
        // So that a taken port is found now, and not with the first link.
        let nowhere = Listening {
            index: 0,
            is_above_port: false,
            device: 0,
            vlan: None,
        };
        let initial = HeldNamespace::initial().ok_or(ENODEV)?;
        this.listeners.add(&initial, nowhere)?;
        Ok(this)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if self.is_registered {
            // SAFETY: They are registered. This calls `on_exit` for every namespace.
            unsafe { bindings::unregister_pernet_subsys(self.operations.get()) };
        }
        LISTENERS.store(0, Release);
        // SAFETY: It only sleeps, until the readers of that address and the hooks' calls have ended.
        unsafe { bindings::synchronize_net() };
    }
}

/// # Safety
///
/// Only as the `pre_exit` of the `Watch`. A grace period follows before the namespace is taken apart.
unsafe extern "C" fn on_exit(net: *mut bindings::net) {
    // SAFETY: It unregisters the operations before it ends.
    let all = unsafe { Listeners::get() };
    all.records.lock().retain(|it| it.net != net as usize);
}

#[cfg(rgni_kunit)]
#[kunit_tests(rroce_listeners)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_seen_once_and_until_its_last_listener_goes() -> Result {
        let at = |index, is_above_port, device| Listening {
            index,
            is_above_port,
            device,
            vlan: None,
        };
        let views = Table::new(0..=1)?;
        let mut record = Record {
            net: 0,
            entry: Entry::reserve(&views, Number::Exactly(1), GFP_KERNEL)?,
            listening: KVec::new(),
            sockets: None,
        };
        let sees = |devices: &[u32]| {
            let rcu = rcu::read_lock();
            let view = views.get(1, &rcu);
            view.is_some_and(|view| view.on(5).map(|it| &it.device).eq(devices))
        };
        let all = [(5, true, 1), (6, false, 2), (5, false, 3), (5, true, 1)];
        for (index, is_above_port, device) in all {
            let listening = at(index, is_above_port, device);
            record.insert(listening)?;
        }
        record.publish()?;
        assert!(sees(&[3, 1]));
        record.remove(at(5, true, 1));
        assert!(sees(&[3, 1]));
        record.remove(at(5, true, 1));
        assert!(sees(&[3]));
        Ok(())
    }
}
