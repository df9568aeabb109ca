// SPDX-License-Identifier: GPL-2.0

//! The sockets that receive, and those that hold a multicast membership.

use core::net::Ipv6Addr;
use core::ptr;

use kernel::error::to_result;
use kernel::prelude::*;

use rgni_base::errno::EADDRINUSE;

use super::namespace::HeldNamespace;
use crate::{bindings, Interface};

const PORT: u16 = bindings::ROCE_V2_UDP_DPORT as u16;

/// What a socket calls in the receive softirq.
#[derive(Clone, Copy)]
pub(crate) struct Hooks {
    /// Consumes a packet, and returns zero.
    pub(crate) receive: bindings::udp_tunnel_encap_rcv_t,
    /// Calls [`super::gro::receive`].
    pub(crate) aggregate: bindings::udp_tunnel_gro_receive_t,
}

/// Take every packet for RoCEv2's port in a namespace.
pub(super) struct Sockets {
    _ipv4: Socket,
    _ipv6: Option<Socket>,
}

impl Sockets {
    /// # Safety
    ///
    /// They are dropped before the namespace is taken apart, and `hooks` can be called until a
    /// grace period after that.
    pub(super) unsafe fn bind(namespace: &HeldNamespace, hooks: Hooks) -> Result<Self> {
        // SAFETY: By the requirements.
        let bind = |family| unsafe { Socket::bind(namespace, family, hooks) };
        let explain = |error: &Error| pr_err!("cannot bind UDP port {PORT}: {error:?}\n");
        let ipv4 = bind(bindings::AF_INET).inspect_err(explain)?;
        let ipv6 = match bind(bindings::AF_INET6) {
            Err(error) if error != EADDRINUSE && error != ENOMEM => {
                pr_info!("IPv6 is not available: {error:?}\n");
                None
            }
            bound => Some(bound.inspect_err(explain)?),
        };
        Ok(Self {
            _ipv4: ipv4,
            _ipv6: ipv6,
        })
    }
}

struct Socket(*mut bindings::socket);

// SAFETY: Any thread may release it.
unsafe impl Send for Socket {}

impl Socket {
    /// # Safety
    ///
    /// As for [`Sockets::bind`].
    unsafe fn bind(namespace: &HeldNamespace, family: u32, hooks: Hooks) -> Result<Self> {
        let mut place = bindings::udp_port_cfg {
            family: family as u8,
            local_udp_port: PORT.to_be(),
            ..Default::default()
        };
        place.set_ipv6_v6only(1);
        let mut hook = bindings::udp_tunnel_sock_cfg {
            encap_type: 1,
            encap_rcv: hooks.receive,
            gro_receive: hooks.aggregate,
            ..Default::default()
        };
        let (net, mut socket) = (namespace.as_raw(), ptr::null_mut());
        // SAFETY: The arguments are valid, and the hook goes on the socket that was just made.
        unsafe {
            to_result(bindings::rgni_udp_sock_create(net, &mut place, &mut socket))?;
            (!socket.is_null()).then_some(()).ok_or(ENODEV)?;
            bindings::rgni_setup_udp_tunnel(net, socket, &mut hook);
        }
        Ok(Self(socket))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: It is ours.
        unsafe { bindings::rgni_release_udp_tunnel(self.0) }
    }
}

/// Keeps a network device in a multicast group. Dropping it sleeps.
pub struct McastGroup {
    socket: *mut bindings::socket,
    /// A socket of the kernel's does not hold it.
    _namespace: HeldNamespace,
}

// SAFETY: Any thread may release it.
unsafe impl Send for McastGroup {}

impl McastGroup {
    /// Joins the group with that GID.
    pub fn join(interface: Interface, group: Ipv6Addr) -> Result<Self> {
        // An `ip_mreqn` or an `ipv6_mreq`, which unlike `group_req` are the same for 32-bit
        // callers.
        let words = [96, 64, 32, 0].map(|shift| ((u128::from(group) >> shift) as u32).to_be());
        let mut ipv4 = [words[3], 0, interface.index];
        let mut ipv6 = [words[0], words[1], words[2], words[3], interface.index];
        let (family, level, option, request) = match group.to_ipv4_mapped() {
            Some(_) => (
                bindings::AF_INET,
                bindings::SOL_IP,
                bindings::IP_ADD_MEMBERSHIP,
                &mut ipv4[..],
            ),
            None => (
                bindings::AF_INET6,
                bindings::SOL_IPV6,
                bindings::IPV6_ADD_MEMBERSHIP,
                &mut ipv6[..],
            ),
        };
        let (mut socket, kind) = (ptr::null_mut(), bindings::SOCK_DGRAM as c_int);
        let namespace = interface.namespace.hold().ok_or(ENODEV)?;
        // SAFETY: The arguments are valid.
        to_result(unsafe {
            bindings::sock_create_kern(namespace.as_raw(), family as c_int, kind, 0, &mut socket)
        })?;
        let group = Self {
            socket,
            _namespace: namespace,
        };
        let (option, size) = (option as c_int, size_of_val(request) as u32);
        // SAFETY: The socket is ours, and the value is the one that the option takes.
        to_result(unsafe {
            bindings::rgni_setsockopt(
                socket,
                level as c_int,
                option,
                request.as_mut_ptr().cast(),
                size,
            )
        })?;
        Ok(group)
    }
}

impl Drop for McastGroup {
    fn drop(&mut self) {
        // SAFETY: It is ours.
        unsafe { bindings::sock_release(self.socket) }
    }
}
