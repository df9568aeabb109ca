// SPDX-License-Identifier: GPL-2.0

//! Connections without traffic cost their keepalives, and nothing else.

use crate::fleet::{Fleet, Layout};
use rgni_sim::host;
use rgni_transport::TransportSettings;
use rgni_util::Span;

const PERIODS: u64 = 8;

fn check_idle(layout: Layout, quiesced: bool) {
    let period = Span(TransportSettings::default().timeout.0 / 4);
    let mut fleet = Fleet::new(layout);
    fleet.send_from_all(fleet.servers());
    fleet.deliver_all();
    if quiesced {
        for node in 0..fleet.nodes.len() {
            fleet.call(node, |node, _, now| node.quiesce(Span::secs(600), now));
        }
        fleet.send_from_all(fleet.servers());
    }
    fleet.run(Span(period.0 * 3 / 2));

    let counts = |fleet: &Fleet| {
        let stats = fleet.network.stats();
        let keepalives = fleet.counters().keepalives;
        [
            keepalives,
            stats.sends,
            stats.datagrams,
            fleet.timer_wake_ups,
            host::turns(),
        ]
    };
    let before = counts(&fleet);
    fleet.run(Span(PERIODS * period.0));
    let after = counts(&fleet);
    let due = PERIODS * 2 * layout.connections() as u64;
    let [keepalives, sends, datagrams, wake_ups, turns] =
        std::array::from_fn(|n| (after[n] - before[n]) as f64 / due as f64);
    println!(
        "{} clients, {} servers, quiesced {quiesced}; for each end and period: {keepalives:.2} \
         keepalives, {sends:.2} sends, {wake_ups:.2} timer wake-ups, {turns:.2} turns",
        layout.clients, layout.servers
    );
    assert_eq!((keepalives, sends, datagrams), (1.0, 1.0, 0.0));
    // One turn sends it, one sees it complete, and one takes in the peer's.
    assert!(wake_ups <= 1.0 && turns <= 3.0);
    assert_eq!(fleet.counters().links_lost, 0);
}

#[test]
fn idle_connections_cost_only_their_keepalives() {
    check_idle(Layout::new(50, 4), false);
}

#[test]
fn quiesced_connections_cost_only_their_keepalives() {
    check_idle(Layout::new(50, 4), true);
}

#[test]
#[ignore = "long"]
fn ten_thousand_idle_connections_cost_only_their_keepalives() {
    check_idle(Layout::new(10_000, 1), false);
}
