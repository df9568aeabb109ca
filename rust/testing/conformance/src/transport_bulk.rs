// SPDX-License-Identifier: GPL-2.0

//! The transport's PUTs and GETs, and their keys.

use crate::support::{pattern, verify};
use crate::transport_loop::Loopback;
use crate::{Failed, Fixture, Layout, Verdict};
use rgni_transport::{BulkOp, Dialect, Incoming, Outcome, TransportEvent, TransportSettings};

cases![
    writes_cross_gaps,
    reads_cross_gaps,
    keys_close_without_the_peers_help,
    a_transfer_survives_the_loss_of_its_device,
];

/// Moves a payload between two that have this gap in every page.
fn transfer<F: Fixture>(
    node: &mut Loopback<F>,
    fixture: &mut F,
    verb: BulkOp,
    gap: u32,
    resets: bool,
) -> Verdict {
    let len = F::PAGE_SIZE.saturating_mul(2);
    let layout = Layout {
        offset: 9,
        len,
        gap,
    };
    let content = |is_source| move |n| if is_source { pattern(n) } else { 0 };
    let ours = fixture.payload(layout, content(verb == BulkOp::Put))?;
    node.submit(fixture, (verb, true), 0, ours)?;

    let TransportEvent::Delivery(delivery) = node.event(fixture)? else {
        return Err(Failed::new("the request"));
    };
    let Some(Incoming::Bulk { ticket, .. }) = delivery.messages().next() else {
        return Err(Failed::new("a bulk message"));
    };
    let theirs = fixture.payload(layout, content(verb == BulkOp::Get))?;
    let transport = node.transport()?;
    transport.accept(ticket, theirs, fixture.now())?;
    transport.recycle(delivery);
    transport.transmit(fixture.now());
    if resets {
        check!(transport.objects().regions > 0);
        node.attach(fixture)?;
    }
    for _ in 0..2 {
        let TransportEvent::Completed(payload, outcome) = node.event(fixture)? else {
            return Err(Failed::new("the end of the transfer"));
        };
        check!(outcome == Outcome::Delivered(len));
        verify(fixture, &payload, layout, pattern)?;
    }
    check!(node.transport()?.objects().regions == 0);
    Ok(())
}

fn cross_gaps<F: Fixture>(fixture: &mut F, reads: bool, features: u32) -> Verdict {
    let settings = TransportSettings {
        reverse_put: reads,
        reverse_get: reads,
        ..TransportSettings::default()
    };
    let mut node = Loopback::open(fixture, settings, features)?;
    for verb in [BulkOp::Put, BulkOp::Get] {
        for gap in [0, 16, F::PAGE_SIZE / 2] {
            transfer(&mut node, fixture, verb, gap, false)?;
        }
    }
    let counters = node.transport()?.counters();
    check!((counters.bytes_read > 0, counters.bytes_written > 0) == (reads, !reads));
    check!(counters.links_lost == 0);
    node.close(fixture)
}

fn writes_cross_gaps<F: Fixture>(fixture: &mut F) -> Verdict {
    cross_gaps(fixture, false, Dialect::REMOTE_INVALIDATE)
}

fn reads_cross_gaps<F: Fixture>(fixture: &mut F) -> Verdict {
    cross_gaps(fixture, true, Dialect::REMOTE_INVALIDATE)
}

fn keys_close_without_the_peers_help<F: Fixture>(fixture: &mut F) -> Verdict {
    cross_gaps(fixture, false, 0)
}

fn a_transfer_survives_the_loss_of_its_device<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut node = Loopback::open(fixture, Default::default(), Dialect::REMOTE_INVALIDATE)?;
    for verb in [BulkOp::Put, BulkOp::Get] {
        // The first fills the pool of MRs, so that the second has a key open at the reset.
        transfer(&mut node, fixture, verb, 0, false)?;
        transfer(&mut node, fixture, verb, 0, true)?;
    }
    node.close(fixture)
}
