// SPDX-License-Identifier: GPL-2.0

//! A network interface of LNet's.

use core::marker::PhantomData;

use kernel::cpumask::Cpumask;
use kernel::prelude::*;
use kernel::sync::{Arc, Completion};
use kernel::time::{delay::fsleep, Delta};
use kernel::types::NotThreadSafe;

use crate::bindings;
use crate::nid::NetId;
use crate::slot::Spares;

/// How long a message that arrives early waits for LNet to finish adding the interface.
const START_UP_MILLIS: u32 = 5000;

/// One CPU partition's share of the spinlock over LNet's nets and peers.
pub(crate) struct NetLock {
    partition: c_int,
    _local: NotThreadSafe,
}

impl NetLock {
    /// # Safety
    ///
    /// LNet must have an interface of ours, so that its lock exists.
    pub(crate) unsafe fn any() -> Self {
        Self {
            // SAFETY: By the caller's promise.
            partition: unsafe { bindings::rgni_lnet_lock_current() },
            _local: NotThreadSafe,
        }
    }
}

impl Drop for NetLock {
    fn drop(&mut self) {
        // SAFETY: This thread locked it.
        unsafe { bindings::rgni_lnet_unlock(self.partition) };
    }
}

/// Says, when dropped, that the driver can no longer reach an interface.
pub(crate) struct Claim(pub(crate) Arc<Completion>);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.complete_all();
    }
}

/// An interface of the driver `D`. Its shutdown waits until this is dropped.
///
/// # Invariants
///
/// `raw` is an interface of `D` on `net`, with its address and partitions set. LNet does not
/// free it while `_claim` exists.
pub struct Ni<D> {
    raw: *mut bindings::lnet_ni,
    net: NetId,
    pub(crate) spares: Spares,
    _claim: Claim,
    _driver: PhantomData<fn() -> D>,
}

// SAFETY: LNet's functions may be called from any thread.
unsafe impl<D> Send for Ni<D> {}
// SAFETY: They do their own locking.
unsafe impl<D> Sync for Ni<D> {}

impl<D> Ni<D> {
    /// # Safety
    ///
    /// The arguments must meet the type's invariants.
    pub(crate) unsafe fn new(
        raw: *mut bindings::lnet_ni,
        net: NetId,
        claim: Claim,
    ) -> Result<Self> {
        Ok(Self {
            raw,
            net,
            spares: Spares::new()?,
            _claim: claim,
            _driver: PhantomData,
        })
    }

    /// The net that it is on.
    pub fn net(&self) -> NetId {
        self.net
    }

    /// The CPUs of each partition that the interface is bound to.
    pub fn partitions(&self) -> impl ExactSizeIterator<Item = &'static Cpumask> + Clone + '_ {
        // SAFETY: The interface is valid, and its partitions are set for good.
        let (count, list) = unsafe { ((*self.raw).ni_ncpts, (*self.raw).ni_cpts) };
        (0..count).map(move |index| {
            // SAFETY: A list has `count` partitions, and without one there are that many in all.
            // Their masks stay as they are for as long as LNet is loaded.
            unsafe {
                let partition = match list.is_null() {
                    true => index,
                    false => *list.add(index as usize) as c_int,
                };
                Cpumask::from_raw(bindings::rgni_lnet_cpt_cpumask(partition))
            }
        })
    }

    /// Whether LNet waits for the interface's messages to end, so that it can remove it.
    ///
    /// LNet has no callback for that, so a driver must ask from time to time.
    pub fn is_leaving(&self) -> bool {
        // Before it turns to its interfaces, an LNet that stops waits for its own pings.
        // SAFETY: It only reads a global.
        let stopping = unsafe { bindings::rgni_lnet_is_stopping() };
        stopping || matches!(self.activate(), Err(bindings::LNET_NI_STATE_DELETING))
    }

    /// Marks the interface as up or down.
    pub fn set_link(&self, up: bool) {
        let down = u32::from(!up);
        // SAFETY: The interface is valid.
        let was_down = unsafe { bindings::lnet_set_link_fatal_state(self.raw, down) };
        // An interface that is still being added is not in the ping buffer yet.
        if was_down != down && self.active().is_some() {
            // SAFETY: LNet has an interface, so it is set up.
            unsafe { bindings::lnet_mark_ping_buffer_for_update() };
        }
    }

    /// Tells LNet that a peer came up, which restores its health, or went down.
    pub fn notify(&self, address: u32, up: bool) {
        let Ok(_active) = self.activate() else {
            return;
        };
        let mut nid = self.net.nid(address);
        // Down comes without a reset, which would end a router that has other rails too.
        // SAFETY: The interface is active, and the NID is on its net.
        unsafe {
            let now = kernel::bindings::ktime_get_seconds();
            bindings::lnet_notify(self.raw, &mut nid, up, up, now);
        }
    }

    /// Keeps the interface from being shut down, once LNet has finished adding it.
    pub(crate) fn active(&self) -> Option<Active<'_>> {
        for _ in 0..START_UP_MILLIS {
            match self.activate() {
                Err(bindings::LNET_NI_STATE_INIT) => fsleep(Delta::from_millis(1)),
                other => return other.ok(),
            }
        }
        None
    }

    /// Takes a reference if the interface is active, and otherwise gives its state.
    fn activate(&self) -> Result<Active<'_>, bindings::lnet_ni_state> {
        // SAFETY: The interface is valid, and the lock guards its state and its references.
        unsafe {
            let lock = NetLock::any();
            let state = (*self.raw).ni_state;
            if state != bindings::LNET_NI_STATE_ACTIVE {
                return Err(state);
            }
            bindings::rgni_lnet_ni_addref_locked(self.raw, lock.partition);
            // INVARIANT: The reference was just taken.
            Ok(Active {
                raw: self.raw,
                partition: lock.partition,
                _ni: PhantomData,
            })
        }
    }
}

/// A reference that holds off `lnd_shutdown`.
///
/// # Invariants
///
/// `raw` has finished its start-up, and we hold a reference to it in `partition`.
pub(crate) struct Active<'a> {
    pub(crate) raw: *mut bindings::lnet_ni,
    partition: c_int,
    _ni: PhantomData<&'a ()>,
}

impl Drop for Active<'_> {
    fn drop(&mut self) {
        // SAFETY: The reference is ours, and this partition's lock guards it.
        unsafe {
            bindings::rgni_lnet_lock(self.partition);
            bindings::rgni_lnet_ni_decref_locked(self.raw, self.partition);
            bindings::rgni_lnet_unlock(self.partition);
        }
    }
}
