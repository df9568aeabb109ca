// SPDX-License-Identifier: GPL-2.0

//! The sockets that receive, and those that hold a multicast membership.

use core::net::Ipv6Addr;
use core::ptr;

use kernel::error::to_result;
use kernel::prelude::*;

use super::initial_namespace;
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
    /// `receive` consumes each packet, and returns zero.
    pub(crate) unsafe fn bind(
        family: u32,
        port: u16,
        receive: bindings::udp_tunnel_encap_rcv_t,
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
            bindings::setup_udp_tunnel_sock(initial_namespace(), socket, &mut hook);
        }
        Ok(Self(socket))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: It is ours. This waits for the calls of the hook that have begun.
        unsafe { bindings::udp_tunnel_sock_release(self.0) }
    }
}

/// Keeps a network device in a multicast group. Dropping it sleeps.
pub struct Group(*mut bindings::socket);

// SAFETY: Any thread may release it.
unsafe impl Send for Group {}

impl Group {
    /// Joins the group with that GID.
    pub fn join(interface: Interface, group: Ipv6Addr) -> Result<Self> {
        let mut request = bindings::group_req {
            gr_interface: interface.0,
            ..Default::default()
        };
        let address = (&raw mut request.gr_group).cast::<u8>();
        let place = |family: u32, offset: usize, bytes: &[u8]| {
            // SAFETY: The storage has room for any address, and starts with its family.
            unsafe {
                address.cast::<u16>().write(family as u16);
                address.add(offset).copy_from(bytes.as_ptr(), bytes.len());
            }
            family as c_int
        };
        let (family, level) = match group.to_ipv4_mapped() {
            Some(ipv4) => {
                let offset = core::mem::offset_of!(bindings::sockaddr_in, sin_addr);
                (
                    place(bindings::AF_INET, offset, &ipv4.octets()),
                    bindings::SOL_IP,
                )
            }
            None => {
                let offset = core::mem::offset_of!(bindings::sockaddr_in6, sin6_addr);
                (
                    place(bindings::AF_INET6, offset, &group.octets()),
                    bindings::SOL_IPV6,
                )
            }
        };
        let (mut socket, kind) = (ptr::null_mut(), bindings::SOCK_DGRAM as c_int);
        // SAFETY: The arguments are valid.
        to_result(unsafe {
            bindings::sock_create_kern(initial_namespace(), family, kind, 0, &mut socket)
        })?;
        let group = Self(socket);
        let (option, size) = (
            bindings::MCAST_JOIN_GROUP as c_int,
            size_of_val(&request) as u32,
        );
        // SAFETY: The socket is ours, and the value is the one that the option takes.
        to_result(unsafe {
            bindings::rgni_setsockopt(
                socket,
                level as c_int,
                option,
                (&raw mut request).cast(),
                size,
            )
        })?;
        Ok(group)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // SAFETY: It is ours.
        unsafe { bindings::sock_release(self.0) }
    }
}
