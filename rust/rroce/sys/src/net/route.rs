// SPDX-License-Identifier: GPL-2.0

//! What the host's routing, IPsec policy and firewall make of a flow.

use core::net::Ipv6Addr;
use core::ptr::NonNull;

use kernel::error::from_err_ptr;
use kernel::sync::rcu;

use crate::{bindings, Interface, Namespace};

/// What routing rules and IPsec selectors can tell RoCEv2 packets apart by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FlowKey {
    /// Ours, as a GID.
    pub source: Ipv6Addr,
    /// The peer's or a group's.
    pub destination: Ipv6Addr,
    /// The device of `source`, to which the flow is bound.
    pub interface: Interface,
    /// Of UDP.
    pub source_port: u16,
    /// Or the TOS, without ECN's bits.
    pub traffic_class: u8,
    /// Only for IPv6.
    pub flow_label: u32,
}

/// Whether a firewall or an IPsec policy could act on packets between two local addresses.
pub fn filters_loopback(namespace: Namespace, ipv6: bool) -> bool {
    let rcu = rcu::read_lock();
    // SAFETY: Both are callable from any context, and the namespace is whole.
    namespace.as_raw(&rcu).map_or(true, |net| unsafe {
        bindings::rgni_has_firewall(net, ipv6, true) || bindings::rgni_has_xfrm_policy(net)
    })
}

/// The way out for a flow, with its IPsec transforms. It holds RCU's read lock, so nothing may
/// sleep while it exists.
///
/// # Invariants
///
/// It holds a reference to `dst`, which is of the IP version that `ipv6` says. If it
/// `takes_batches`, it adds only an Ethernet header, and fragments nothing. The lock keeps
/// `net` whole.
pub struct Route {
    pub(super) dst: NonNull<bindings::dst_entry>,
    pub(super) net: *mut bindings::net,
    pub(super) ipv6: bool,
    pub(super) traits: bindings::rgni_dst_traits,
    destination: Ipv6Addr,
    takes_batches: bool,
    pub(super) may_fragment: bool,
    _rcu: rcu::Guard,
}

impl Route {
    /// `None` if there is no route, if a policy blocks the flow, or if its IPsec keys are missing.
    /// Only where interrupts are on.
    pub fn find(flow: &FlowKey) -> Option<Self> {
        crate::lock::interrupts_are_on().then_some(())?;
        let rcu = rcu::read_lock();
        let net = flow.interface.namespace.as_raw(&rcu)?;
        let ends = [flow.source, flow.destination];
        let (index, ports) = (
            flow.interface.index as i32,
            (flow.source_port, bindings::ROCE_V2_UDP_DPORT as u16),
        );
        let ipv4 = ends[0].to_ipv4_mapped().zip(ends[1].to_ipv4_mapped());
        let found = match ipv4 {
            // SAFETY: The namespace is whole.
            Some((from, to)) => unsafe {
                let class = flow.traffic_class;
                bindings::rgni_route4(net, index, from.into(), to.into(), ports.0, ports.1, class)
            },
            // SAFETY: Likewise, and each address has 16 bytes.
            None => unsafe {
                let info = (u32::from(flow.traffic_class) << 20) | flow.flow_label & 0xf_ffff;
                let [from, to] = ends.map(|end| end.octets());
                bindings::rgni_route6(
                    net,
                    index,
                    from.as_ptr(),
                    to.as_ptr(),
                    ports.0,
                    ports.1,
                    info,
                )
            },
        };
        let (dst, ipv6) = (NonNull::new(from_err_ptr(found).ok()?)?, ipv4.is_none());
        // SAFETY: The look-up has given us a reference.
        let (traits, has_firewall) = unsafe {
            (
                bindings::rgni_dst_traits(dst.as_ptr()),
                bindings::rgni_has_firewall(net, ipv6, false),
            )
        };
        let route = Self {
            dst,
            net,
            ipv6,
            traits,
            destination: flow.destination,
            takes_batches: traits.plain && !has_firewall,
            may_fragment: false,
            _rcu: rcu,
        };
        (!traits.discards).then_some(route)
    }

    /// Whether several packets may go as one. A firewall would see, and change, only the headers
    /// of the first, and a tunnel would add its own only to those.
    #[inline]
    pub fn takes_batches(&self) -> bool {
        self.takes_batches
    }

    /// Whether it takes batches, and its device cuts them from segments.
    #[inline]
    pub fn has_uso(&self) -> bool {
        self.takes_batches && self.traits.segments
    }

    /// The longest IP packet that it takes whole.
    #[inline]
    pub fn mtu(&self) -> usize {
        self.traits.mtu as usize
    }

    /// Whether it leads to this host.
    #[inline]
    pub fn is_local(&self) -> bool {
        self.traits.is_local
    }

    /// Whether IPsec transforms its packets.
    #[inline]
    pub fn has_ipsec(&self) -> bool {
        self.traits.transforms
    }

    /// Whether that is in tunnel mode.
    #[inline]
    pub fn is_tunnel(&self) -> bool {
        self.traits.tunnels
    }

    /// Lets IP fragment a packet that is too long, which is otherwise refused. It then takes no
    /// batches.
    #[inline]
    pub fn allow_fragments(&mut self) {
        (self.may_fragment, self.takes_batches) = (true, false);
    }

    /// Whether packets go on at once, and do not wait for the next hop's address or for keys.
    pub fn is_resolved(&self) -> bool {
        let address = self.destination.octets();
        let address = if self.ipv6 {
            &address[..]
        } else {
            &address[12..]
        };
        if self.traits.awaits_keys {
            return false;
        }
        // SAFETY: It is held, and the address is of its IP version.
        unsafe { bindings::rgni_dst_has_neighbour(self.dst.as_ptr(), address.as_ptr().cast()) }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { bindings::dst_release(self.dst.as_ptr()) }
    }
}
