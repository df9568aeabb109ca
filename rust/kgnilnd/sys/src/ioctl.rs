// SPDX-License-Identifier: GPL-2.0

//! The peer and connection commands of `lctl`.

use kernel::prelude::*;

use crate::bindings::{self, libcfs_ioctl_data};

/// An `IOC_LIBCFS_` command.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "they have Lustre's names")]
pub enum Ioctl {
    GetPeer,
    GetConn,
    RegisterMyNid,
    AddPeer,
    DelPeer,
    CloseConnection,
    PushConnection,
}

/// The numbers of a `struct libcfs_ioctl_data`.
#[expect(missing_docs, reason = "each command gives them its own meaning")]
pub struct IoctlData {
    pub nid: u64,
    pub net: u32,
    pub count: u32,
    pub flags: u32,
    pub u64s: [u64; 1],
    pub u32s: [u32; 7],
}

/// Shows a command to `handler`, and keeps what that changes.
pub(crate) fn run(
    command: u32,
    raw: &mut libcfs_ioctl_data,
    handler: impl FnOnce(Ioctl, &mut IoctlData) -> Result,
) -> Result {
    let command = match command {
        bindings::RGNI_IOC_GET_PEER => Ioctl::GetPeer,
        bindings::RGNI_IOC_GET_CONN => Ioctl::GetConn,
        bindings::RGNI_IOC_REGISTER_MYNID => Ioctl::RegisterMyNid,
        bindings::RGNI_IOC_ADD_PEER => Ioctl::AddPeer,
        bindings::RGNI_IOC_DEL_PEER => Ioctl::DelPeer,
        bindings::RGNI_IOC_CLOSE_CONNECTION => Ioctl::CloseConnection,
        bindings::RGNI_IOC_PUSH_CONNECTION => Ioctl::PushConnection,
        _ => return Err(EINVAL),
    };
    let mut data = IoctlData {
        nid: raw.ioc_nid,
        net: raw.ioc_net,
        count: raw.ioc_count,
        flags: raw.ioc_flags,
        u64s: raw.ioc_u64,
        u32s: raw.ioc_u32,
    };
    handler(command, &mut data)?;
    (raw.ioc_nid, raw.ioc_net, raw.ioc_count) = (data.nid, data.net, data.count);
    (raw.ioc_flags, raw.ioc_u64, raw.ioc_u32) = (data.flags, data.u64s, data.u32s);
    Ok(())
}
