// SPDX-License-Identifier: GPL-2.0

//! What two engines cost on a real processor, with the copies into and out of packets.
//!
//! The CRC is the kernel's, so it is left out, and so is all that the network stack does.

#[allow(dead_code, unused_imports)]
#[path = "../tests/engine/end.rs"]
mod end;

#[allow(dead_code)]
#[path = "../tests/engine/cable.rs"]
mod cable;

use end::*;
use rgni_roce::*;
use rgni_util::Instant;

/// The state that a right CRC ends in.
fn no_crc(_: u32, bytes: &[u8]) -> u32 {
    std::hint::black_box(bytes);
    0xdebb_20e3
}

/// Runs one end, and hands its packets to the other. Returns how many.
fn step(from: &mut End, to: &mut End) -> usize {
    from.deadline = Instant(0);
    from.run(Instant(1));
    let mut intake = Intake::new(&mut to.qp, &to.host, Default::default(), no_crc, Instant(1));
    for packet in &from.outbox.packets {
        intake.take(packet, &[]);
    }
    intake.finish();
    from.outbox.packets.drain(..).count()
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
        end.outbox.crc = no_crc;
        end.modify(Changes {
            mtu: Some(mtu),
            ..Changes::default()
        });
    }
    let (start, mut packets, mut messages) = (std::time::Instant::now(), 0, 0);
    while start.elapsed().as_secs() < 1 {
        for id in 0..DEPTH.into() {
            near.post(request(id, operation), &[sge(0, length)]);
            if matches!(operation, Operation::Send(_)) {
                far.post_receive(id, &[sge(0, length)]);
            }
        }
        while !near.machine().sends.is_empty() {
            packets += step(&mut near, &mut far) + step(&mut far, &mut near);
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
