// SPDX-License-Identifier: GPL-2.0

//! Numbers that the standard fixes, and the limits of the engine.

/// The UDP port of RoCEv2.
pub const PORT: u16 = 4791;
/// The most bytes in a message.
pub const MAX_MESSAGE: u32 = 1 << 31;
/// The most reads and atomics that a QP has in flight, each way.
pub const MAX_RD_ATOMIC: u8 = 128;
/// The QP that management datagrams go to.
pub const GSI_QPN: u32 = 1;
/// The destination QP of multicast.
pub const MULTICAST_QPN: u32 = 0xff_ffff;
/// The only partition: the default one, with full membership.
pub const DEFAULT_PKEY: u16 = 0xffff;
