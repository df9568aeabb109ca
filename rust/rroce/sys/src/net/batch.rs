// SPDX-License-Identifier: GPL-2.0

//! Packets on their way into the IP stack.

use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use kernel::cpu::CpuId;

use super::frame::Packet;
use crate::invariant::bug;
use crate::lock::interrupts_are_on;
use crate::{bindings, Backlog, Frame, Route};

const UDP: u8 = 17;
const UDP_HEADER: usize = 8;
const MOST_BYTES: usize = 1 << 16;

/// That of the IP header, if UDP and a payload follow it. The stack splits a batch by its headers.
#[inline]
fn header_size(packet: &[u8]) -> Option<usize> {
    let size = match packet {
        [0x45, _, _, _, _, _, _, _, _, UDP, ..] => 20,
        [0x60..=0x6f, _, _, _, _, _, UDP, ..] => 40,
        _ => return None,
    };
    (packet.len() > size + UDP_HEADER).then_some(size)
}

/// What the host's network made of a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transmitted {
    /// It took it.
    Queued,
    /// Its queue was full.
    Full,
    /// The firewall or IPsec dropped it, the device is down, or the MTU is too small.
    Refused,
}

/// UDP packets of one flow, whose IPv4 IDs step by one.
///
/// They pass IP and the queueing discipline as one packet, in the form that GRO gives a list, and
/// reach the driver with one doorbell. The stack splits them before any hardware sees them, and
/// copies nothing, so they may differ in size and keep their ICRCs.
///
/// # Invariants
///
/// `first` has the others in its `frag_list`. `last` is the latest of them all. Each is from
/// a [`Frame`], and has its transport header `header` bytes from its start.
pub struct Batch {
    first: Packet,
    last: NonNull<bindings::sk_buff>,
    header: usize,
    first_length: usize,
    longest: usize,
    bytes: usize,
    count: u16,
}

impl Batch {
    /// A batch of one, unless that is no UDP packet.
    #[inline]
    pub fn new(mut frame: Frame) -> Option<Self> {
        let (header, length) = (header_size(frame.bytes())?, frame.bytes().len());
        let first = frame.finish(header);
        Some(Self {
            last: first.0,
            first,
            header,
            first_length: length,
            longest: length,
            bytes: length,
            count: 1,
        })
    }

    /// Adds a packet of the same IP version, if there is room.
    #[inline]
    pub fn push(&mut self, mut frame: Frame) -> Option<()> {
        let (count, length) = (self.count.checked_add(1)?, frame.bytes().len());
        (header_size(frame.bytes())? == self.header && self.has_room(length)).then_some(())?;
        let (first, packet) = (
            self.first.0.as_ptr(),
            ManuallyDrop::new(frame.finish(self.header)).0,
        );
        // SAFETY: All are ours. The list takes the packet over, and holds it from its UDP payload
        // on, which is inside it.
        unsafe {
            let link = match self.count {
                1 => bindings::rgni_skb_frag_list(first),
                _ => bindings::rgni_skb_next(self.last.as_ptr()),
            };
            link.write(packet.as_ptr());
            bindings::rgni_skb_account_fragment(
                first,
                packet.as_ptr(),
                (self.header + UDP_HEADER) as u32,
            );
        }
        // OVERFLOW: It has room.
        (self.last, self.count, self.bytes) = (packet, count, self.bytes + length);
        self.longest = self.longest.max(length);
        Some(())
    }

    /// The number of packets.
    #[inline]
    pub fn count(&self) -> u16 {
        self.count
    }

    /// Whether a packet of that size would fit.
    #[inline]
    pub fn has_room(&self, length: usize) -> bool {
        length <= MOST_BYTES.saturating_sub(self.bytes)
    }

    /// Sends it through the IP output path, on the transmit queue of `sender`. It counts in
    /// `backlog` until the device is done with its first packet, which keeps the whole charge when
    /// the list is split.
    pub fn send(self, route: &Route, sender: CpuId, backlog: Option<&Backlog>) -> Transmitted {
        let suits = route.ipv6 == (self.header == 40) && (self.count == 1 || route.takes_batches());
        if !suits || !interrupts_are_on() {
            bug!("a batch cannot go this way");
            return Transmitted::Refused;
        }
        let may_fragment = route.may_fragment;
        if self.longest > route.traits.mtu as usize && !may_fragment {
            return Transmitted::Refused;
        }
        let this = ManuallyDrop::new(self);
        let packet = this.first.0.as_ptr();
        // SAFETY: The packet is ours, and of the route's IP version. A list is described as
        // `skb_segment_list` expects, by the invariants, and its route adds only a header for which
        // each frame has room. The CPU exists. Sending takes our reference, with interrupts on.
        let status = unsafe {
            bindings::rgni_skb_set_sender_cpu(packet, sender.as_u32());
            if this.count > 1 {
                let payload = this.first_length - this.header - UDP_HEADER;
                bindings::rgni_skb_set_udp_list(packet, payload as u16, this.count);
            }
            if let Some(backlog) = backlog {
                bindings::skb_set_owner_w(packet, backlog.as_raw());
            }
            bindings::rgni_ip_local_out(packet, route.dst.as_ptr(), route.ipv6, may_fragment)
        };
        match u32::try_from(status) {
            Ok(bindings::NET_XMIT_DROP) => Transmitted::Full,
            Ok(_) => Transmitted::Queued,
            Err(_) => Transmitted::Refused,
        }
    }
}

#[cfg(rgni_kunit)]
#[kernel::macros::kunit_tests(rroce_batch)]
mod tests {
    use super::*;
    use kernel::prelude::*;

    const IPV4: [u8; 10] = [0x45, 0, 0, 0, 0, 0, 0, 0, 0, UDP];
    const IPV6: [u8; 7] = [0x60, 0, 0, 0, 0, 0, UDP];
    const IPV6_WITH_OPTIONS: [u8; 7] = [0x60, 0, 0, 0, 0, 0, 0];

    fn frame(start: &[u8], zeros: usize) -> Result<Frame> {
        let mut frame = Frame::with_capacity(64).ok_or(ENOMEM)?;
        frame.append(start).ok_or(EINVAL)?;
        frame.append_zeros(zeros).ok_or(EINVAL)?;
        Ok(frame)
    }

    #[test]
    fn it_takes_only_udp_with_a_payload_and_of_one_version() -> Result {
        assert!(Batch::new(frame(&[0x45], 50)?).is_none());
        assert!(Batch::new(frame(&IPV4, 18)?).is_none());
        assert!(Batch::new(frame(&IPV4, 19)?).is_some());
        let mut batch = Batch::new(frame(&IPV6, 50)?).ok_or(EINVAL)?;
        assert!(batch.push(frame(&IPV6_WITH_OPTIONS, 50)?).is_none());
        assert!(batch.push(frame(&IPV4, 50)?).is_none());
        assert!(batch.push(frame(&IPV6, 50)?).is_some() && batch.count() == 2);
        Ok(())
    }
}
