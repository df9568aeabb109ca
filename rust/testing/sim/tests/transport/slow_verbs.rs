// SPDX-License-Identifier: GPL-2.0

//! An adapter that takes 10 ms for each control verb, and does one at a time.

use crate::cluster::{address, Cluster, A, B, C, TIMEOUT};
use crate::ledger::Plan;
use rgni_sim::host::{self, Trigger};
use rgni_sim::Weather;
use rgni_util::{Fault, Span};

#[test]
fn slow_verbs_do_not_stall_an_established_peer() {
    const CALLERS: usize = 200;
    let mut cluster = Cluster::new(0, C + CALLERS, |_, setup| setup.config.handshakes = 64);
    cluster.ping(A, B);
    let usual = cluster.ping(A, B);
    host::arm(Fault::SlowVerbs, Trigger::Always);
    for caller in C..C + CALLERS {
        cluster.send(caller, A, Plan::ping());
    }
    while cluster.ledger.waiting > 0 {
        assert!(cluster.ping(A, B) <= usual.plus(Span::millis(1)));
        cluster.run(Span::millis(50));
    }
    assert!(host::hits(Fault::SlowVerbs) >= 4 * CALLERS as u64);
    host::calm();
    cluster.finish_clean();
}

#[test]
fn many_sessions_resume_though_all_their_verbs_take_longer_than_a_handshake_may() {
    const PEERS: usize = 350;
    let mut cluster = Cluster::new(0, 1 + PEERS, |_, setup| {
        setup.settings.timeout = Span::secs(60)
    });
    let greet = |cluster: &mut Cluster| {
        (1..=PEERS).for_each(|peer| _ = cluster.send(A, peer, Plan::ping()));
        cluster.drain(Span::secs(20));
    };
    greet(&mut cluster);
    host::arm(Fault::SlowVerbs, Trigger::Always);
    cluster.network.break_qps(address(A));
    greet(&mut cluster);
    assert!(cluster.counters(A).handshakes <= 2 * PEERS as u64 + 10);
    host::calm();
    cluster.finish_clean();
}

#[test]
fn a_transfer_that_times_out_costs_one_connection() {
    let mut cluster = Cluster::connected();
    cluster.exchange(A, B, Plan::get(9000));
    // Offers and reports do not count in a repeated frame, so A's key stays open. B hears of
    // the transfer late, so that A is the first to time out.
    cluster.rewrite_headers(|_, header| header.repeated = true);
    cluster.nodes[B].busy_until = cluster.now().after(Span::secs(1));
    cluster.send(A, B, Plan::get(9000));
    cluster.run(Span::secs(9));
    cluster.network.set_weather(Weather {
        verb_delay: Span::millis(900),
        ..Weather::FAIR
    });
    cluster.drain(TIMEOUT);
    cluster.run(Span::secs(5));
    assert_eq!(cluster.counters(A).links_lost, 1);
    cluster.network.set_weather(Weather::FAIR);
    cluster.finish();
}
