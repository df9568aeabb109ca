// SPDX-License-Identifier: GPL-2.0

//! A queue pair's way out.

use rgni_provider::{Frame, Interface, Transmitted};
use rgni_roce::packet::Header;
use rgni_roce::{envelope, Counter, Denied, Link, Path, Sent};

use crate::port::Port;

pub(crate) struct Wire<'a> {
    pub(crate) port: &'a Port,
    pub(crate) pair: u32,
    /// It steps by one, so that a receiver's GRO can merge packets and split them again unchanged.
    pub(crate) ip_id: &'a mut u16,
}

impl Wire<'_> {
    fn transmit(&self, frame: Frame, path: &Path) -> Transmitted {
        let interface = Interface(path.interface);
        if path.source == path.destination || interface.mac() == Some(path.mac) {
            let queued = self.port.loop_back(frame, interface.vlan());
            return if queued {
                Transmitted::Queued
            } else {
                Transmitted::Full
            };
        }
        // A group's members on this port get it too, but not twice if the queue turns it back.
        let bytes = frame.bytes();
        let copy = envelope::multicast_mac(path.destination).and_then(|_| {
            Frame::new(bytes.len().try_into().ok()?, |room| {
                room.copy_from_slice(bytes)
            })
        });
        let transmitted = frame.send(interface, path.mac);
        if let Some((copy, ())) = copy.filter(|_| transmitted != Transmitted::Full) {
            self.port.loop_back(copy, interface.vlan());
        }
        transmitted
    }
}

impl Link for Wire<'_> {
    fn send(
        &mut self,
        path: &Path,
        header: &Header,
        length: u32,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Denied>,
    ) -> Result<Sent, Denied> {
        let size = envelope::size(path, header.size(length as usize));
        let port = envelope::source_port(path.flow_label, self.pair, header.destination);
        let build = |packet: &mut [u8]| {
            let transport = envelope::address(packet, path, port, *self.ip_id).ok_or(Denied)?;
            fill(header.emit(length as usize, transport).ok_or(Denied)?)?;
            envelope::seal(packet, rgni_provider::crc32).ok_or(Denied)
        };
        let Some((frame, built)) = Frame::new(size.try_into().map_err(|_| Denied)?, build) else {
            return Ok(Sent::Busy);
        };
        built?;
        self.port.count(match self.transmit(frame, path) {
            Transmitted::Queued => Counter::SentPackets,
            Transmitted::Refused => Counter::Lost,
            Transmitted::Full => return Ok(Sent::Busy),
        });
        *self.ip_id = self.ip_id.wrapping_add(1);
        Ok(Sent::Gone)
    }
}
