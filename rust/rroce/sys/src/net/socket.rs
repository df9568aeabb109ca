// SPDX-License-Identifier: GPL-2.0

//! The sockets that receive, and those that hold a multicast membership.

use core::net::Ipv6Addr;
use core::ptr;

use kernel::error::to_result;
use kernel::prelude::*;

use super::interface::initial_namespace;
use crate::{bindings, Interface};

/// Takes every packet for its port, in the receive softirq.
pub(crate) struct Socket(*mut bindings::socket);

// SAFETY: Any thread may release it.
unsafe impl Send for Socket {}
// SAFETY: A shared reference reaches nothing.
unsafe impl Sync for Socket {}

impl Socket {
    /// # Safety
    ///
    /// `receive` consumes each packet, and returns zero. `aggregate` is [`super::gro::receive`].
    pub(crate) unsafe fn bind(
        family: u32,
        port: u16,
        receive: bindings::udp_tunnel_encap_rcv_t,
        aggregate: bindings::udp_tunnel_gro_receive_t,
    ) -> Result<Self> {
        let mut place = bindings::udp_port_cfg {
            family: family as u8,
            local_udp_port: port.to_be(),
            ..Default::default()
        };
        place.set_ipv6_v6only(1);
        let mut hook = bindings::udp_tunnel_sock_cfg {
            encap_type: 1,
            encap_rcv: receive,
            gro_receive: aggregate,
            ..Default::default()
        };
        let mut socket = ptr::null_mut();
        // SAFETY: The arguments are valid, and the hook goes on the socket that was just made.
        unsafe {
            to_result(bindings::rgni_udp_sock_create(
                initial_namespace(),
                &mut place,
                &mut socket,
            ))?;
            (!socket.is_null()).then_some(()).ok_or(ENODEV)?;
            bindings::rgni_setup_udp_tunnel(initial_namespace(), socket, &mut hook);
        }
        Ok(Self(socket))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: It is ours. Calls of the hook that have begun end with the grace period, after
        // which the module may go.
        unsafe {
            bindings::rgni_release_udp_tunnel(self.0);
            bindings::synchronize_net();
        }
    }
}

/// Keeps a network device in a multicast group. Dropping it sleeps.
pub struct McastGroup(*mut bindings::socket);

// SAFETY: Any thread may release it.
unsafe impl Send for McastGroup {}

impl McastGroup {
    /// Joins the group with that GID.
    pub fn join(interface: Interface, group: Ipv6Addr) -> Result<Self> {
        // An `ip_mreqn` or an `ipv6_mreq`, which unlike `group_req` are the same for 32-bit
        // callers.
        let words = [96, 64, 32, 0].map(|shift| ((u128::from(group) >> shift) as u32).to_be());
        let mut ipv4 = [words[3], 0, interface.0];
        let mut ipv6 = [words[0], words[1], words[2], words[3], interface.0];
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
        // SAFETY: The arguments are valid.
        to_result(unsafe {
            bindings::sock_create_kern(initial_namespace(), family as c_int, kind, 0, &mut socket)
        })?;
        let group = Self(socket);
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
        unsafe { bindings::sock_release(self.0) }
    }
}
