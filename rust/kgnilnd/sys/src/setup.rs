// SPDX-License-Identifier: GPL-2.0

//! An interface that is being added.

use core::marker::PhantomData;
use core::ptr::{self, addr_of_mut};
use core::slice;

use kernel::error::to_result;
use kernel::prelude::*;

use crate::bindings;
use crate::ni::{Claim, Ni};
use crate::nid::NetId;
use crate::releases;

/// The defaults of the tunables that all nets have.
#[derive(Clone, Copy)]
pub struct Tunables {
    /// Unfinished sends on one interface.
    pub credits: u16,
    /// Unfinished sends to one peer.
    pub peer_credits: u16,
    /// Seconds. Unless it is zero, a router drops what it has for a peer that is down.
    pub peer_timeout: u16,
}

impl Tunables {
    /// Fills in what the administrator left unset.
    pub(crate) fn complete(self, net: &mut bindings::lnet_ioctl_config_lnd_cmn_tunables) {
        let or = |value: i32, default: u16| if value < 0 { default.into() } else { value };
        net.lct_max_tx_credits = or(net.lct_max_tx_credits, self.credits);
        net.lct_peer_tx_credits = or(net.lct_peer_tx_credits, self.peer_credits);
        net.lct_peer_rtr_credits = or(net.lct_peer_rtr_credits, 0);
        net.lct_peer_timeout = or(net.lct_peer_timeout, self.peer_timeout);
    }

    /// The same once the administrator has spoken, when the two credits can be compared.
    pub(crate) fn settle(self, net: &mut bindings::lnet_ioctl_config_lnd_cmn_tunables) {
        self.complete(net);
        net.lct_peer_tx_credits = net.lct_peer_tx_credits.min(net.lct_max_tx_credits);
    }
}

/// An IPv4 address of a network device that is up.
#[derive(Clone, Copy)]
pub struct Inet<'a> {
    /// The name of the device, or the label of the address.
    pub name: &'a CStr,
    /// The index of the device.
    pub index: i32,
    /// The address, in host order.
    pub address: u32,
    /// The mask of its subnet, in host order.
    pub mask: u32,
}

/// The addresses of a node.
///
/// # Invariants
///
/// `array` is null or comes from `kmalloc`, and holds `len` entries.
pub struct InetList {
    array: *mut bindings::lnet_inetdev,
    len: usize,
}

impl InetList {
    /// The IPv4 addresses.
    pub fn iter(&self) -> impl Iterator<Item = Inet<'_>> {
        let entries = match self.len {
            0 => &[],
            // SAFETY: By the type's invariant.
            len => unsafe { slice::from_raw_parts(self.array, len) },
        };
        let ipv4 = entries.iter().filter(|entry| entry.li_size == 4);
        ipv4.map(|entry| {
            // SAFETY: An entry of that size has this member of the union, and a terminated name.
            let (ipv4, name) = unsafe {
                let name = CStr::from_char_ptr(entry.li_name.as_ptr());
                (entry.__bindgen_anon_1.__bindgen_anon_1, name)
            };
            Inet {
                name,
                index: entry.li_index as i32,
                address: u32::from_be(ipv4.li_ipaddr),
                mask: ipv4.li_netmask,
            }
        })
    }
}

impl Drop for InetList {
    fn drop(&mut self) {
        // SAFETY: By the type's invariant.
        unsafe { kernel::bindings::kfree(self.array.cast()) };
    }
}

/// What the administrator asked of a new interface, which becomes an [`Ni<P>`].
///
/// # Invariants
///
/// `raw` is on `net`, and is inside the `lnd_startup` of such a driver for `'a`. LNet does not
/// free it while `claim` exists.
pub struct Setup<'a, P> {
    raw: *mut bindings::lnet_ni,
    net: NetId,
    claim: Claim,
    _call: PhantomData<&'a mut P>,
}

impl<P> Setup<'_, P> {
    /// # Safety
    ///
    /// The arguments must meet the type's invariants.
    pub(crate) unsafe fn new(raw: *mut bindings::lnet_ni, net: NetId, claim: Claim) -> Self {
        Self {
            raw,
            net,
            claim,
            _call: PhantomData,
        }
    }

    /// The net that it joins.
    pub fn net(&self) -> NetId {
        self.net
    }

    /// The network device that was asked for, if any.
    pub fn device_name(&self) -> Option<&CStr> {
        // SAFETY: The interface is ours for now, and its name is null or a string.
        let name = unsafe {
            let name = (*self.raw).ni_interface;
            (!name.is_null()).then(|| CStr::from_char_ptr(name))
        };
        name.filter(|name| !name.is_empty())
    }

    /// The address in the NID that was asked for, if any.
    pub fn address(&self) -> Result<Option<u32>> {
        // SAFETY: The interface is ours for now.
        let nid = unsafe { (*self.raw).ni_nid };
        if { nid.nid_addr } == [0; 4] {
            return Ok(None);
        }
        self.net.address(nid).map(Some).ok_or(EINVAL)
    }

    /// The net's credits for one peer.
    pub fn peer_credits(&self) -> u32 {
        // SAFETY: The interface is ours for now, and LNet's API mutex keeps its net as it is.
        let credits = unsafe { (*(*self.raw).ni_net).net_tunables.lct_peer_tx_credits };
        credits.try_into().unwrap_or(0)
    }

    /// Whether the request comes from the initial network namespace.
    pub fn is_in_initial_namespace(&self) -> bool {
        // SAFETY: The interface is valid.
        unsafe { bindings::rgni_lnet_ni_in_init_net(self.raw) }
    }

    /// The addresses to choose from.
    pub fn addresses(&self) -> InetList {
        let mut array = ptr::null_mut();
        // SAFETY: The interface holds a reference to its namespace.
        let len =
            unsafe { bindings::lnet_inet_enumerate(&mut array, (*self.raw).ni_net_ns, false) };
        // INVARIANT: That is what the call gives, and after an error there is no array.
        InetList {
            array,
            len: len.try_into().unwrap_or(0),
        }
    }

    /// Gives the interface its device, the address of its NID, and its CPU partitions.
    ///
    /// Unless the administrator chose partitions, it gets those near `numa_node`.
    pub fn bind(self, device: &CStr, address: u32, numa_node: i32) -> Result<Ni<P>> {
        let raw = self.raw;
        // SAFETY: The interface is ours for now. LNet only reads the name that it is given.
        // After these steps the invariants of `Ni` hold.
        unsafe {
            if self.device_name().is_none() {
                let name = device.as_char_ptr().cast_mut();
                to_result(bindings::lnet_ni_add_interface(raw, name))?;
            }
            addr_of_mut!((*raw).ni_nid).write(self.net.nid(address));
            (*raw).ni_dev_cpt = bindings::rgni_lnet_cpt_of_node(numa_node);
            releases::set_default_partitions(raw)?;
            Ni::new(raw, self.net, self.claim)
        }
    }
}
