// SPDX-License-Identifier: GPL-2.0

//! Every client connects to every server at once, a server restarts, and all nodes quiesce.

use crate::fleet::{Fleet, Layout, Node};
use rgni_hal::Waiter;
use rgni_sim::host;
use rgni_transport::CONNECT_WAIT;
use rgni_util::Span;

/// Long enough for every client to miss a keepalive's acknowledgement.
const DOWNTIME: Span = Span::secs(20);
/// The longest pause between the requests of a suspended session.
const RESUME_RETRY: Span = Span::millis(500);
const PAUSE: Span = Span::secs(10);
/// Lets what is still on the wire arrive, so that it counts.
const AFTERMATH: Span = Span::millis(600);

/// What a phase cost. The counts are for one connection.
struct Cost {
    took: Span,
    datagrams: f64,
    overflows: f64,
    sends: f64,
    turns: f64,
}

struct Figures {
    layout: Layout,
    connect: Cost,
    restart: Cost,
    drain: Span,
    quiesce: Cost,
    /// Bytes for one peer: of a server when all is quiet, of a server at most, of a client.
    memory: [usize; 3],
}

impl Figures {
    fn phases(&self) -> [(&str, &Cost); 3] {
        [
            ("connect", &self.connect),
            ("restart", &self.restart),
            ("quiesce", &self.quiesce),
        ]
    }

    fn print(&self) {
        let Layout {
            clients,
            servers,
            datagram_rate,
            ..
        } = self.layout;
        println!("\n{clients} clients, {servers} servers, {datagram_rate} datagrams a second");
        println!("               ms  datagrams  overflows  sends  turns");
        let millis = |span: Span| span.0 as f64 / 1000.0;
        for (name, cost) in self.phases() {
            println!(
                "{name} {:9.1} {:10.2} {:10.2} {:6.2} {:6.1}",
                millis(cost.took),
                cost.datagrams,
                cost.overflows,
                cost.sends,
                cost.turns
            );
        }
        println!("drain   {:9.1}", millis(self.drain));
        let [server, peak, client] = self.memory.map(|bytes| bytes as f64 / 1024.0);
        println!("KiB a peer: server {server:.1}, at most {peak:.1}; client {client:.1}");
    }

    /// Holds the handshakes against what the servers cannot do without.
    fn check_handshakes(&self, most_datagrams: f64) {
        // A request and a confirmation from each client.
        let need = 2 * self.layout.clients as u64 * Span::secs(1).0 / self.layout.datagram_rate;
        for cost in [&self.connect, &self.restart] {
            assert!(cost.took <= Span(3 * need).plus(RESUME_RETRY));
            assert!(cost.datagrams <= most_datagrams);
            // Three make a link. Repeats that get through must not crowd out new requests.
            assert!(cost.datagrams - cost.overflows <= 4.0);
        }
        assert_eq!(self.quiesce.datagrams, 0.0);
    }

    fn check_growth_from(&self, smaller: &Self) {
        let ratio = (self.layout.clients / smaller.layout.clients) as u64;
        let linear = |before: Span, after: Span| after.0 <= before.0 * ratio * 5 / 4;
        assert!(linear(smaller.drain, self.drain));
        assert!(linear(smaller.quiesce.took, self.quiesce.took));
        for ((name, before), (_, after)) in smaller.phases().into_iter().zip(self.phases()) {
            let flat = after.sends <= before.sends * 1.5 && after.turns <= before.turns * 1.5;
            assert!(flat, "the work for a connection grows in the {name}");
        }
        for (before, after) in smaller.memory.into_iter().zip(self.memory) {
            assert!(after <= before * 5 / 4, "the memory for a peer grows");
        }
    }
}

/// Measures `phase`, which returns its own time, on so many connections.
fn measure(fleet: &mut Fleet, connections: usize, phase: impl FnOnce(&mut Fleet) -> Span) -> Cost {
    let (before, turns) = (fleet.network.stats(), host::turns());
    let took = phase(fleet);
    fleet.run(AFTERMATH);
    let after = fleet.network.stats();
    let each = |count: u64| count as f64 / connections as f64;
    assert_eq!(after.not_ready, 0, "a receiver was overrun");
    assert_eq!(fleet.network.qps(), 2 * fleet.layout.connections());
    Cost {
        took,
        datagrams: each(after.datagrams - before.datagrams),
        overflows: each(after.datagram_overflows - before.datagram_overflows),
        sends: each(after.sends - before.sends),
        turns: each(host::turns() - turns),
    }
}

fn connect(fleet: &mut Fleet) -> Cost {
    measure(fleet, fleet.layout.connections(), |fleet| {
        fleet.send_from_all(fleet.servers());
        fleet.deliver_all()
    })
}

/// The time counts from the server's return, when every client has a message waiting for it.
fn restart(fleet: &mut Fleet) -> Cost {
    let clients = fleet.layout.clients;
    fleet.crash(0);
    let lost = fleet.counters().links_lost;
    fleet.run(DOWNTIME);
    assert_eq!(fleet.counters().links_lost - lost, clients as u64);
    fleet.send_from_all(0..1);
    measure(fleet, clients, |fleet| {
        fleet.boot(0);
        fleet.deliver_all()
    })
}

/// Half of the clients have messages under way, and the others send theirs during the pause.
/// Returns the time until all nodes had drained, and a cost whose time counts from the resume.
fn quiesce(fleet: &mut Fleet) -> (Span, Cost) {
    let (mut drain, nodes) = (Span::ZERO, fleet.nodes.len());
    let (early, late): (Vec<_>, Vec<_>) = fleet.clients().partition(|client| client % 2 == 0);
    let cost = measure(fleet, fleet.layout.connections(), |fleet| {
        let start = fleet.network.now();
        (early.iter()).for_each(|client| fleet.send(*client, fleet.servers()));
        for node in 0..nodes {
            fleet.call(node, |node, _, now| node.quiesce(Span::secs(120), now));
        }
        (late.iter()).for_each(|client| fleet.send(*client, fleet.servers()));
        for node in 0..nodes {
            let drained = fleet.run_until(PAUSE, |fleet| fleet.transport(node).is_drained());
            assert!(drained.is_some());
        }
        drain = fleet.network.now().since(start);
        fleet.run(PAUSE);
        assert_eq!(fleet.mail.unfinished(), late.len() * fleet.layout.servers);
        assert_eq!(fleet.mail.arrived, fleet.mail.delivered);
        (0..nodes).for_each(|node| fleet.call(node, |node, _, now| node.resume(now)));
        fleet.deliver_all()
    });
    (drain, cost)
}

fn memory(fleet: &Fleet) -> [usize; 3] {
    let (servers, clients) = fleet.nodes.split_at(fleet.layout.servers);
    let worst = |nodes: &[Node], bytes: fn(&Node) -> usize, peers: usize| {
        let grown = nodes.iter().map(|node| bytes(node) - node.bytes_at_boot);
        grown.max().unwrap() / peers
    };
    [
        worst(servers, |node| node.bytes, clients.len()),
        worst(servers, |node| node.most_bytes, clients.len()),
        worst(clients, |node| node.bytes, servers.len()),
    ]
}

fn run(layout: Layout) -> Figures {
    let bytes = host::memory().bytes;
    let mut fleet = Fleet::new(layout);
    let (connect, restart) = (connect(&mut fleet), restart(&mut fleet));
    let (drain, quiesce) = quiesce(&mut fleet);
    assert_eq!(
        fleet.mail.delivered,
        2 * layout.connections() + layout.clients
    );
    let figures = Figures {
        layout,
        connect,
        restart,
        drain,
        quiesce,
        memory: memory(&fleet),
    };
    drop(fleet);
    assert_eq!(host::memory().bytes, bytes);
    figures.print();
    figures
}

fn check_sizes(sizes: &[usize], servers: usize) {
    let mut smaller: Option<Figures> = None;
    for &clients in sizes {
        let figures = run(Layout::new(clients, servers));
        figures.check_handshakes(10.0);
        assert_eq!(figures.connect.overflows > 0.0, clients > 512);
        if let Some(smaller) = &smaller {
            figures.check_growth_from(smaller);
        }
        smaller = Some(figures);
    }
}

#[test]
fn nothing_grows_too_fast_up_to_600_clients() {
    check_sizes(&[60, 600], 3);
}

#[test]
#[ignore = "long"]
fn nothing_grows_too_fast_up_to_1000_clients() {
    check_sizes(&[100, 1000], 100);
}

#[test]
#[ignore = "long"]
fn nothing_grows_too_fast_up_to_10000_clients() {
    check_sizes(&[1000, 10_000], 100);
}

#[test]
#[ignore = "long"]
fn slow_servers_get_all_their_callers_and_are_not_buried_by_retries() {
    let layout = Layout {
        datagram_rate: 1000,
        resends: true,
        ..Layout::new(10_000, 2)
    };
    run(layout).check_handshakes(20.0);
}

#[test]
fn a_server_that_takes_over_five_seconds_still_gets_all_its_callers() {
    let layout = Layout {
        datagram_rate: 150,
        resends: true,
        ..Layout::new(800, 1)
    };
    let mut fleet = Fleet::new(layout);
    let took = connect(&mut fleet).took;
    assert!(took > CONNECT_WAIT && fleet.counters().failures > 0);
    assert!(took < Span::secs(40), "{took:?}");
}
