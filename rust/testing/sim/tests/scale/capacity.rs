// SPDX-License-Identifier: GPL-2.0

//! How many clients one shard holds.

use crate::fleet::{Fleet, Layout, FMA_CQ_SIZE};
use rgni_hal::Waiter;
use rgni_transport::{Cause, Outcome};
use rgni_util::Span;

fn one_server(clients: usize, queue_entries: u32) -> Fleet {
    let mut fleet = Fleet::new(Layout {
        queue_entries,
        ..Layout::new(clients, 1)
    });
    fleet.send_from_all(0..1);
    fleet
}

/// Offers a server a few clients too many.
fn check_capacity(queue_entries: u32, links: usize) {
    const SURPLUS: usize = 10;
    let mut fleet = one_server(links + SURPLUS, queue_entries);
    let took = fleet.run_until(Span::secs(61), |fleet| fleet.mail.unfinished() == 0);
    assert!(took.is_some(), "the surplus waits for ever");
    assert_eq!(fleet.mail.delivered, links);
    let turned_away = [Outcome::NotSent(Cause::Unreachable); SURPLUS];
    assert_eq!(fleet.mail.failures, turned_away);
    assert_eq!(fleet.counters().links_lost, 0);
}

#[test]
fn a_shard_holds_a_link_for_every_four_queue_entries() {
    check_capacity(1024, 253);
}

#[test]
#[ignore = "long"]
fn a_shard_holds_as_many_links_as_the_manual_says() {
    check_capacity(FMA_CQ_SIZE, 8189);
    check_capacity(2 * FMA_CQ_SIZE, 10_919);
}

#[test]
fn a_busy_client_of_a_nearly_full_shard_gets_a_wider_window() {
    let mut fleet = one_server(200, 1024);
    fleet.deliver_all();
    fleet.run(Span::secs(31));
    let credits = |fleet: &Fleet| fleet.transport(0).objects().receive_credits;
    let idle = credits(&fleet);
    for _ in 0..2000 {
        fleet.send(1, 0..1);
    }
    // The workers are late, so the server finds that the client has run out.
    let late = fleet.network.now().after(Span::millis(1));
    while fleet.network.now() < late {
        fleet.network.wait(late);
    }
    fleet.deliver_all();
    assert!(credits(&fleet) > idle);
}
