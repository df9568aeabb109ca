// SPDX-License-Identifier: GPL-2.0

//! The way from a UDP socket to the provider.

use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Atomic, Full, Release};
use kernel::sync::{rcu, Arc};

use crate::net::listeners::{Listening, View};
use crate::net::{arrival, gro, Hooks};
use crate::{bindings, Datagrams, Interface, NetDevice, Provider, Receiver, Table};

/// The address of the [`Registered`] of the one [`Receivers`], or zero.
static RECEIVERS: Atomic<usize> = Atomic::new(0);

pub(crate) struct Registered<P: Provider> {
    /// Each device's, by the number that its listeners know. The core's own look-up takes a
    /// reference, which every CPU would write for every packet.
    pub(crate) receivers: Arc<Table<P::Receiver>>,
    pub(crate) common: P::Common,
}

/// Lets callbacks find what is [`Registered`].
pub(crate) struct Receivers<P: Provider> {
    _registered: KBox<Registered<P>>,
}

impl<P: Provider> Receivers<P> {
    pub(crate) fn new() -> Result<Self> {
        let registered = Registered {
            receivers: Table::new(1..=u32::MAX)?,
            common: P::common()?,
        };
        let registered = KBox::new(registered, GFP_KERNEL)?;
        let address = core::ptr::from_ref(&*registered) as usize;
        RECEIVERS.cmpxchg(0, address, Full).map_err(|_| EBUSY)?;
        Ok(Self {
            _registered: registered,
        })
    }

    /// They can be called for as long as this exists.
    pub(crate) fn hooks(&self) -> Hooks {
        Hooks {
            receive: Some(on_packet::<P>),
            aggregate: Some(on_gro::<P>),
        }
    }
}

impl<P: Provider> Drop for Receivers<P> {
    fn drop(&mut self) {
        RECEIVERS.store(0, Release);
    }
}

/// # Safety
///
/// A `Registration<P>` is being made or exists, with its `Receivers`, for all of `'a`.
pub(crate) unsafe fn registered<'a, P: Provider>() -> &'a Registered<P> {
    // SAFETY: By the requirements it is the address of that registration's.
    unsafe { &*(RECEIVERS.load(Acquire) as *const Registered<P>) }
}

/// The receivers that listen on a network device.
#[inline]
fn listening<'a, R: Receiver>(
    all: &'a Table<R>,
    on: Interface,
    rcu: &'a rcu::Guard,
) -> Option<impl Iterator<Item = (&'a R, &'a Listening)> + Clone> {
    let listening = View::of(on.namespace, rcu)?.on(on.index);
    Some(listening.filter_map(|it| Some((&**all.get(it.device, rcu)?, it))))
}

/// # Safety
///
/// As for [`on_packet`].
#[cold]
unsafe fn drop_stray<R: Receiver>(
    all: &Table<R>,
    socket: *mut bindings::sock,
    packet: *mut bindings::sk_buff,
) {
    let rcu = rcu::read_lock();
    // SAFETY: The packet is ours, and what is found stays valid while RCU is locked.
    let addressee = unsafe { NetDevice::from_raw(bindings::rgni_skb_addressee(packet)) };
    let first = addressee.and_then(|it| listening(all, it.interface()?, &rcu)?.next());
    if let Some((receiver, _)) = first {
        receiver.note_stray();
    }
    // SAFETY: It takes the packet over.
    unsafe { bindings::rgni_udp_drop(socket, packet) };
}

/// # Safety
///
/// Only as the hook of a UDP tunnel's socket, while the `Receivers` of `P` exist.
unsafe extern "C" fn on_packet<P: Provider>(
    socket: *mut bindings::sock,
    packet: *mut bindings::sk_buff,
) -> c_int {
    let rcu = rcu::read_lock();
    // SAFETY: By the requirements. The packet's device is valid for the rest of this softirq.
    let (all, device) = unsafe {
        let device = NetDevice::from_raw(bindings::rgni_skb_arrival_dev(packet));
        (&*registered::<P>().receivers, device)
    };
    let found = device.and_then(NetDevice::interface).and_then(|on| {
        let mut others = listening(all, on, &rcu)?;
        Some((on, others.next()?, others))
    });
    let Some((on, first, mut others)) = found else {
        // SAFETY: By the requirements.
        unsafe { drop_stray(all, socket, packet) };
        return 0;
    };
    // SAFETY: UDP hands the packet over.
    let taken = unsafe {
        arrival::consume(packet, |datagrams| {
            let recognises = |receiver: &P::Receiver| {
                let packet = datagrams.get();
                packet.is_some_and(|(head, rest)| receiver.recognises(head, rest))
            };
            let other = others.find(|(other, _)| recognises(other));
            let (receiver, listening) = other.filter(|_| !recognises(first.0)).unwrap_or(first);
            receiver.receive(datagrams, on.namespace, listening.vlan);
        })
    };
    if taken.is_none() {
        first.0.note_drop();
    }
    0
}

/// # Safety
///
/// Only as the `gro_receive` of a UDP tunnel's socket.
unsafe extern "C" fn on_gro<P: Provider>(
    _: *mut bindings::sock,
    held: *mut bindings::list_head,
    packet: *mut bindings::sk_buff,
) -> *mut bindings::sk_buff {
    // SAFETY: By the requirements.
    unsafe { gro::receive(held, packet, P::Receiver::aggregates()) }
}
