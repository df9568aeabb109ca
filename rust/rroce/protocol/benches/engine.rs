// SPDX-License-Identifier: GPL-2.0

//! What two engines cost on a real processor, with the copies into and out of packets.
//!
//! The CRC is the kernel's, so it is left out, and so is all that the network stack does.

#[allow(dead_code)]
#[path = "../tests/engine/end.rs"]
mod end;

use end::*;
use rgni_roce::envelope::{self, Opened};
use rgni_roce::packet::Header;
use rgni_roce::*;
use rgni_util::Instant;

/// Its first state is also the one that a right CRC ends in.
fn no_crc(state: u32, bytes: &[u8]) -> u32 {
    std::hint::black_box(bytes);
    state
}

/// Packets in buffers that are used again.
#[derive(Default)]
struct Cable {
    buffers: Vec<Vec<u8>>,
    used: usize,
}

struct Plug<'a>(&'a mut Cable, &'a SimHost);

impl Transmit for Plug<'_> {
    fn take_turn(&mut self) -> bool {
        true
    }

    fn send(
        &mut self,
        path: &Path,
        header: &Header,
        length: u32,
        fill: impl FnOnce(&mut dyn Sink) -> Result<(), Denied>,
    ) -> Result<Sent, Denied> {
        let cable = &mut *self.0;
        cable.used += 1;
        cable
            .buffers
            .resize(cable.buffers.len().max(cable.used), Vec::new());
        let packet = &mut cable.buffers[cable.used - 1];
        packet.resize(envelope::size_before(path) + header.size_alone(), 0);
        fill(&mut Appender(packet, self.1))?;
        packet.resize(envelope::size(path, header.size(length as usize)), 0);
        let transport = envelope::address(packet, path, 0xc000, 0).unwrap();
        header.emit(length as usize, transport).unwrap();
        envelope::seal(packet, no_crc).unwrap();
        Ok(Sent::Gone)
    }
}

/// Runs one end, and hands its packets to the other. Returns how many.
fn step(from: &mut End, cable: &mut Cable, to: &mut End) -> usize {
    from.qp
        .run(&from.host, &mut Plug(cable, &from.host), Instant(1));
    for packet in &mut cable.buffers[..cable.used] {
        let envelope = Opened::new(packet, &[], no_crc).unwrap();
        let (header, payload) = Header::parse(envelope.transport).unwrap();
        to.qp.receive(
            &Arrival {
                envelope,
                vlan: None,
                header,
                payload,
            },
            &to.host,
            Instant(1),
        );
    }
    std::mem::take(&mut cable.used)
}

fn measure(name: &str, operation: Operation, length: u32, mtu: Mtu) {
    let [mut near, mut far] = [1, 2].map(|number| {
        End::new(
            QpInit {
                window: 128,
                ..init(number, QpType::Rc)
            },
            Psn::new(0),
        )
    });
    for end in [&mut near, &mut far] {
        end.modify(Changes {
            mtu: Some(mtu),
            ..Changes::default()
        });
    }
    let (start, mut cable, mut packets, mut messages) =
        (std::time::Instant::now(), Cable::default(), 0, 0);
    while start.elapsed().as_secs() < 1 {
        for id in 0..DEPTH.into() {
            near.post(request(id, operation), &[sge(0, length)]);
            if matches!(operation, Operation::Send(_)) {
                far.post_receive(id, &[sge(0, length)]);
            }
        }
        while !near.machine().sends.is_empty() {
            packets +=
                step(&mut near, &mut cable, &mut far) + step(&mut far, &mut cable, &mut near);
        }
        assert!(near
            .machine()
            .completions
            .drain(..)
            .all(|done| done.status == WcStatus::Success));
        far.machine().completions.clear();
        messages += DEPTH;
    }
    let seconds = start.elapsed().as_secs_f64();
    let (each, rate) = (
        seconds * 1e9 / packets as f64,
        f64::from(messages) / seconds,
    );
    let mib = rate * f64::from(length) / f64::from(1 << 20);
    println!(
        "| {name}, {length} B, path MTU {} | {each:.0} | {rate:.0} | {mib:.0} |",
        mtu.bytes()
    );
}

fn main() {
    println!("| both engines on one core | ns a packet | messages/s | MiB/s |\n|---|---|---|---|");
    for mtu in [Mtu::MAX, Mtu::fitting(1500)] {
        measure("write", Operation::Write(remote(0), None), 1 << 16, mtu);
        measure("read", Operation::Read(remote(0)), 1 << 16, mtu);
    }
    measure("send", Operation::Send(Extra::None), 64, Mtu::MAX);
}
