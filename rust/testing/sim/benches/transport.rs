// SPDX-License-Identifier: GPL-2.0

//! What two transports cost for a message on a real processor.
//!
//! Only the calls of the transports are timed. They include the simulated adapter's own
//! bookkeeping, but not its network, which moves the bytes.

use rgni_hal::{Address, Destination, Waiter};
use rgni_sim::{Network, Pages, Shape, SimHal, ROOMY};
use rgni_transport::handshake::Keys;
use rgni_transport::{
    BulkOp, Dialect, Incoming, Outcome, SendRequest, Transport, TransportConfig, TransportEvent,
};
use rgni_util::Instant;
use std::time::Duration;

const SENDER: Address = Address(1);
const RECEIVER: Address = Address(2);
/// As long as LNet's.
const HEADER: [u8; 72] = [0; 72];
const WARM_UP: Duration = Duration::from_millis(200);
const SAMPLE: Duration = Duration::from_secs(1);

struct Node {
    transport: Transport<SimHal>,
    /// Payloads that are not in use.
    spare: Vec<Pages>,
    completed: u64,
}

impl Node {
    fn new(network: &Network, address: Address, size: usize, depth: usize) -> Self {
        let config = TransportConfig {
            local: Destination {
                address,
                service: 1,
            },
            keys: Keys { cookie: 1, pkey: 0 },
            incarnation: address.0.into(),
            dialect: Dialect::CURRENT,
            max_immediate: 8192,
            transfers: 16,
            handshakes: 1,
            atomics: Default::default(),
        };
        network.add_port(address, ROOMY, 4096);
        let mut transport = Transport::new(config, Default::default()).unwrap();
        let hal = network.open(config.local);
        transport.attach(hal, network.now()).unwrap();
        let payload = |_| Pages::new(0, Shape::default(), &vec![0; size]);
        Self {
            transport,
            spare: (0..depth).map(payload).collect(),
            completed: 0,
        }
    }

    /// One round of a worker.
    fn serve(&mut self, now: Instant) {
        while let Some(event) = self.transport.poll(now) {
            match event {
                TransportEvent::Delivery(delivery) => {
                    for message in delivery.messages() {
                        if let Incoming::Bulk { ticket, .. } = message {
                            let sink = self.spare.pop().expect("a sink for each in flight");
                            self.transport.accept(ticket, sink, now).unwrap();
                        }
                    }
                    self.transport.recycle(delivery);
                }
                TransportEvent::Completed(payload, outcome) => {
                    assert!(matches!(outcome, Outcome::Delivered(_)));
                    self.spare.push(payload);
                    self.completed += 1;
                }
                _ => {}
            }
        }
        self.transport.transmit(now);
    }

    fn send_all(&mut self, now: Instant) {
        let request = SendRequest {
            peer: RECEIVER,
            verb: BulkOp::Put,
            header: &HEADER,
            options: Default::default(),
        };
        for payload in self.spare.drain(..) {
            self.transport.submit(&request, payload, now).unwrap();
            self.transport.transmit(now);
        }
    }
}

/// Sends until the transports have had `time`, and returns their nanoseconds for a message.
fn run(network: &mut Network, [sender, receiver]: &mut [Node; 2], time: Duration) -> u128 {
    let (mut spent, before) = (Duration::ZERO, sender.completed);
    while spent < time {
        let (now, woken) = (network.now(), network.next_wake_up());
        let is_due = |node: &Node, address| {
            woken.is_some_and(|it| it.address == address) || node.transport.next_deadline() <= now
        };
        let due = is_due(sender, SENDER) || !sender.spare.is_empty();
        let due = (due, is_due(receiver, RECEIVER));
        if due == (false, false) {
            network
                .wait((sender.transport.next_deadline()).min(receiver.transport.next_deadline()));
            continue;
        }
        let start = std::time::Instant::now();
        if due.0 {
            sender.serve(now);
            sender.send_all(now);
        }
        if due.1 {
            receiver.serve(now);
        }
        spent += start.elapsed();
    }
    spent.as_nanos() / u128::from(sender.completed - before)
}

fn main() {
    println!("| both transports on one core | in flight | ns a message |\n|---|---|---|");
    for (size, depth) in [(64, 1), (64, 8), (4096, 1), (1 << 16, 1), (1 << 16, 8)] {
        let mut network = Network::new(0);
        // A sink can still be in use when its sender has heard of the end.
        let mut nodes = [(SENDER, depth), (RECEIVER, 2 * depth)]
            .map(|(address, payloads)| Node::new(&network, address, size, payloads));
        run(&mut network, &mut nodes, WARM_UP);
        let each = run(&mut network, &mut nodes, SAMPLE);
        println!("| PUT, {size} B | {depth} | {each} |");
    }
}
