// SPDX-License-Identifier: GPL-2.0

//! Packets.

use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use core::slice;

use crate::bindings;
use crate::lock::interrupts_are_on;
use crate::Interface;

/// An IP packet. Drop it only with interrupts on.
///
/// # Invariants
///
/// It owns a reference to a linear `sk_buff`, whose data starts at the IP header. Unless
/// [`Frame::received`] made it, nothing shares that data.
pub struct Frame(NonNull<bindings::sk_buff>);

// SAFETY: A packet belongs to no thread.
unsafe impl Send for Frame {}

/// What a network device made of a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transmitted {
    /// It took it.
    Queued,
    /// Its queue was full.
    Full,
    /// It is down or gone, or its MTU is too small.
    Refused,
}

impl Frame {
    /// A packet of `length` bytes, which `fill` may write. `None` if there is no memory.
    #[inline]
    pub fn new<R>(length: u16, fill: impl FnOnce(&mut [u8]) -> R) -> Option<(Self, R)> {
        let headroom = bindings::RGNI_MAX_HEADER;
        // SAFETY: The packet is new, and has room for both parts. Its bytes are zeroed.
        unsafe {
            let frame = Self(NonNull::new(bindings::rgni_alloc_skb(
                headroom + u32::from(length),
            ))?);
            bindings::rgni_skb_lay_out(frame.0.as_ptr(), headroom, length.into());
            let filled = fill(slice::from_raw_parts_mut(
                bindings::rgni_skb_data(frame.0.as_ptr()),
                length.into(),
            ));
            Some((frame, filled))
        }
    }

    /// Takes a packet over from UDP.
    ///
    /// # Safety
    ///
    /// The caller owns `packet`, whose network header lies before its data.
    pub(crate) unsafe fn received(packet: *mut bindings::sk_buff) -> Option<Self> {
        let frame = Self(NonNull::new(packet)?);
        // SAFETY: It is ours, and the push goes back only to its network header.
        unsafe {
            (bindings::rgni_skb_linearize(packet) == 0).then_some(())?;
            bindings::skb_push(
                packet,
                bindings::rgni_skb_network_offset(packet)
                    .checked_neg()?
                    .try_into()
                    .ok()?,
            );
        }
        Some(frame)
    }

    /// Its bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let packet = self.0.as_ptr();
        // SAFETY: It is linear, and whoever shares the data copies it before writing.
        unsafe {
            slice::from_raw_parts(
                bindings::rgni_skb_data(packet),
                bindings::rgni_skb_len(packet) as usize,
            )
        }
    }

    /// Sends it to a neighbour, past routing and the firewall, as an adapter would.
    pub fn send(self, interface: Interface, mac: [u8; 6]) -> Transmitted {
        let (packet, length) = (self.0.as_ptr(), self.bytes().len());
        let protocol = match self.bytes().first() {
            Some(0x60..=0x6f) => bindings::ETH_P_IPV6,
            _ => bindings::ETH_P_IP,
        };
        let status = interface.with(move |device| {
            let suits =
                device.hardware() == bindings::ARPHRD_ETHER && length <= device.mtu() as usize;
            // SAFETY: The packet is ours, and gets room for the header of a device whose addresses
            // have six bytes. Transmitting takes our reference, and needs interrupts on.
            unsafe {
                let ready = suits
                    && interrupts_are_on()
                    && bindings::rgni_skb_cow_head(packet, device.headroom()) == 0
                    && bindings::rgni_skb_address(
                        packet,
                        device.as_raw(),
                        protocol as u16,
                        mac.as_ptr(),
                    ) >= 0;
                ready.then(|| bindings::rgni_dev_queue_xmit(ManuallyDrop::new(self).0.as_ptr()))
            }
        });
        match status.flatten().map(u32::try_from) {
            Some(Ok(bindings::NET_XMIT_DROP)) => Transmitted::Full,
            Some(Ok(_)) => Transmitted::Queued,
            _ => Transmitted::Refused,
        }
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        // SAFETY: The reference is ours.
        unsafe { bindings::consume_skb(self.0.as_ptr()) }
    }
}
