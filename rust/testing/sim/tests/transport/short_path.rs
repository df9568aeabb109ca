// SPDX-License-Identifier: GPL-2.0

//! What a small message costs.

use crate::cluster::{address, Cluster, A, B, TIMEOUT};
use crate::ledger::Plan;
use rgni_sim::host;
use rgni_transport::{Cause, Outcome};
use rgni_util::Span;

#[test]
fn a_message_to_an_idle_peer_is_never_queued() {
    let mut cluster = Cluster::connected();
    // The first messages widen the windows, which takes frames of its own.
    for (from, to) in [(A, B), (B, A)].repeat(5) {
        cluster.exchange(from, to, Plan::put(16));
    }
    let (sends, turns) = (cluster.network.stats().sends, host::turns());
    for _ in 0..100 {
        for (from, to) in [(A, B), (B, A)] {
            let id = cluster.send(from, to, Plan::put(16));
            assert_eq!(cluster.peer(from, to).queued, 0);
            assert_eq!(cluster.outcome(id).0, Outcome::Delivered(16));
        }
    }
    assert!(cluster.network.stats().sends - sends <= 202);
    // The send itself counts as a turn. Its completion and its arrival take none.
    assert!(host::turns() - turns <= 210);
    cluster.finish_clean();
}

#[test]
fn a_direct_message_waits_out_a_lost_connection_but_not_its_time_out() {
    for (outage, outcome) in [
        (Span::secs(2), Outcome::Delivered(16)),
        (Span::secs(100), Outcome::Unknown(Cause::TimedOut)),
    ] {
        let mut cluster = Cluster::connected();
        cluster.network.partition(address(A), address(B));
        let id = cluster.send(A, B, Plan::put(16));
        assert_eq!(cluster.transport(A).objects().operations, 1);
        cluster.run(outage);
        cluster.network.heal();
        let (ended, took) = cluster.outcome(id);
        assert_eq!(ended, outcome);
        assert!(took <= TIMEOUT.plus(Span::millis(500)));
        cluster.finish();
    }
}

#[test]
fn kept_frames_of_tiny_messages_take_little_memory() {
    let mut cluster = Cluster::connected();
    cluster.configure(B, |settings| settings.credits = 3);
    // Credits come back, but no acknowledgement.
    cluster.rewrite_headers(|_, header| header.ack = 0);
    for _ in 0..20 {
        cluster.exchange(A, B, Plan::put(16));
    }
    let before = host::memory().bytes;
    for _ in 0..40 {
        cluster.exchange(A, B, Plan::put(16));
    }
    assert!(cluster.peer(A, B).unacknowledged >= 60);
    assert!(host::memory().bytes - before < 40 * 1024);
    cluster.rewrite_headers(|_, _| {});
    cluster.finish_clean();
}

#[test]
fn buffers_are_mapped_once_and_hold_no_device_that_has_gone() {
    let mut cluster = Cluster::connected();
    let exchange = |cluster: &mut Cluster| {
        for _ in 0..100 {
            cluster.exchange(A, B, Plan::put(16));
            cluster.exchange(B, A, Plan::put(16));
        }
        host::memory().maps
    };
    assert_eq!(exchange(&mut cluster), exchange(&mut cluster));

    cluster.send(A, B, Plan::put(16));
    for node in [A, B] {
        cluster.detach(node, Span::secs(1));
    }
    assert!(cluster.transport(A).objects().frames > 0);
    assert_eq!(host::memory().mapped, 0);
    cluster.finish_clean();
}
