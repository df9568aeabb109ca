// SPDX-License-Identifier: GPL-2.0

//! Packets on their way into the IP stack.

use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use kernel::cpu::CpuId;

use super::packet::{Skb, UDP_HEADER};
use crate::invariant::bug;
use crate::lock::interrupts_are_on;
use crate::{bindings, Backlog, Frame, Packet, Route};

/// IP's length has 16 bits, and a device's limit includes its link header.
const MOST_BYTES: usize = (1 << 16) - 64;
/// What UDP's own senders kept to for long, and so what devices have been tried with.
const MOST_SEGMENTS: u16 = 64;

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
/// They pass IP and the queueing discipline as one packet, and reach the driver with one doorbell.
/// Whole packets make a list, in the form that GRO gives one. The stack splits that before any
/// hardware sees it, so they may differ in size. Segments get their headers from the device (USO).
///
/// # Invariants
///
/// `first` is from a [`Packet`] with an IP header of `header` bytes. With more than one packet it
/// either `has_segments`, and then has their payloads after its own, all but the last of that
/// size; or it has the other packets in its `frag_list`, with `last` at the end.
pub struct Batch {
    first: Skb,
    last: NonNull<bindings::sk_buff>,
    header: usize,
    first_length: usize,
    longest: usize,
    bytes: usize,
    count: u16,
    has_segments: bool,
    /// No further segment may follow.
    is_closed: bool,
}

impl Batch {
    /// A batch of one.
    #[inline]
    pub fn new(packet: Packet) -> Self {
        Self {
            last: packet.skb.0,
            first: packet.skb,
            header: packet.ip,
            first_length: packet.len,
            longest: packet.len,
            bytes: packet.len,
            count: 1,
            has_segments: false,
            is_closed: false,
        }
    }

    /// That of the first packet.
    #[inline]
    fn payload(&self) -> usize {
        // OVERFLOW: It has both headers.
        self.first_length - self.header - UDP_HEADER
    }

    /// Adds a packet to a list of its IP version, if there is room. Otherwise gives it back.
    #[inline]
    pub fn push(&mut self, packet: Packet) -> Result<(), Packet> {
        let length = packet.len;
        // OVERFLOW: Here and below, each length has 17 bits at most, and each packet has bytes.
        if self.has_segments || packet.ip != self.header || self.bytes + length > MOST_BYTES {
            return Err(packet);
        }
        let (first, packet) = (self.first.0.as_ptr(), ManuallyDrop::new(packet.skb).0);
        // SAFETY: All are ours. The list takes the packet over, and holds it from its UDP payload
        // on, which lies within its linear part or at the end of that.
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
        (self.last, self.count, self.bytes) = (packet, self.count + 1, self.bytes + length);
        (self.longest, self.is_closed) = (self.longest.max(length), true);
        Ok(())
    }

    /// Adds a segment, if it is no longer than the first and there is room. Otherwise gives it
    /// back. A shorter one is the last.
    #[inline]
    pub fn push_segment(&mut self, frame: Frame) -> Result<(), Frame> {
        let (first, length) = (self.first.0.as_ptr(), usize::from(frame.len));
        // SAFETY: It is ours.
        let fragments = usize::from(unsafe { bindings::rgni_skb_layout(first) }.fragments);
        // OVERFLOW: As in `push`.
        let has_room = self.bytes + length <= MOST_BYTES
            && self.count < MOST_SEGMENTS
            && fragments < bindings::RGNI_SKB_FRAGS;
        if self.is_closed || length > self.payload() || !has_room {
            return Err(frame);
        }
        let (offset, page) = (frame.offset as i32, frame.page.into_raw());
        // SAFETY: It is ours, has no list, and has room for a fragment, which takes the reference.
        unsafe { bindings::rgni_skb_add_frag(first, page, offset, length as i32) };
        (self.count, self.bytes) = (self.count + 1, self.bytes + length);
        (self.has_segments, self.is_closed) = (true, length < self.payload());
        Ok(())
    }

    /// Whether the device is to cut it.
    #[inline]
    pub fn has_segments(&self) -> bool {
        self.has_segments
    }

    /// The number of packets.
    #[inline]
    pub fn count(&self) -> u16 {
        self.count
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
        // `skb_segment_list` expects and segments as UDP does, by the invariants, and the route adds
        // only a header for which each packet has room. The CPU exists. Sending takes our reference, with interrupts on.
        let status = unsafe {
            bindings::rgni_skb_set_sender_cpu(packet, sender.as_u32());
            if this.has_segments {
                bindings::rgni_skb_set_udp_segments(packet, this.payload() as u16, this.count);
            } else if this.count > 1 {
                bindings::rgni_skb_set_udp_list(packet, this.payload() as u16, this.count);
            }
            if let Some(backlog) = backlog {
                bindings::skb_set_owner_w(packet, backlog.as_raw());
            }
            bindings::rgni_ip_local_out(
                route.net,
                packet,
                route.dst.as_ptr(),
                route.ipv6,
                may_fragment,
            )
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
    use crate::FrameWriter;
    use kernel::prelude::*;

    const IPV4: [u8; 10] = [0x45, 0, 0, 0, 0, 0, 0, 0, 0, 17];
    const IPV6: [u8; 7] = [0x60, 0, 0, 0, 0, 0, 17];

    fn frame(writer: &mut FrameWriter, size: u16) -> Result<Frame> {
        writer.begin(size, false).ok_or(ENOMEM)?;
        writer.append_zeros(size.into()).ok_or(EINVAL)?;
        writer.end().ok_or(EINVAL)
    }

    fn packet(start: &[u8], headers: usize) -> Result<Packet> {
        let mut bytes = [0; 64];
        bytes[..start.len()].copy_from_slice(start);
        let frame = frame(&mut FrameWriter::default(), 1000)?;
        Packet::new(&bytes[..headers], frame, false).ok_or(EINVAL)
    }

    #[test]
    fn a_list_takes_only_udp_of_one_version() -> Result {
        assert!(packet(&[0x45], 28).is_err() && packet(&[0x60], 48).is_err());
        assert!(packet(&IPV4, 27).is_err() && packet(&IPV4, 48).is_err());
        let mut batch = Batch::new(packet(&IPV6, 48)?);
        assert!(batch.push(packet(&IPV4, 28)?).is_err());
        assert!(batch.push(packet(&IPV6, 48)?).is_ok() && batch.count() == 2);
        assert!(batch
            .push_segment(frame(&mut FrameWriter::default(), 8)?)
            .is_err());
        Ok(())
    }

    #[test]
    fn segments_have_one_size_but_for_the_last() -> Result {
        let (mut batch, writer) = (Batch::new(packet(&IPV4, 28)?), &mut FrameWriter::default());
        for (size, fits) in [(1001, false), (1000, true), (999, true), (999, false)] {
            assert!(batch.push_segment(frame(writer, size)?).is_ok() == fits);
        }
        assert!(batch.push(packet(&IPV4, 28)?).is_err() && batch.count() == 3);
        Ok(())
    }

    #[test]
    fn segments_end_with_the_count_or_the_fragments() -> Result {
        for (one_page, most) in [
            (true, MOST_SEGMENTS),
            (false, bindings::RGNI_SKB_FRAGS as u16),
        ] {
            let (mut batch, mut writer) = (Batch::new(packet(&IPV4, 28)?), FrameWriter::default());
            while batch.push_segment(frame(&mut writer, 1000)?).is_ok() {
                if !one_page {
                    writer = FrameWriter::default();
                }
            }
            assert!(batch.count() == most);
        }
        Ok(())
    }
}
