// SPDX-License-Identifier: GPL-2.0

//! The hal's datagrams, QPs and sends.

use crate::hal_pair::{buffer, send, End, BUFFER_SIZE, OWNER};
use crate::support::{destination, pattern, rejection, until, within, FAR, NEAR, NOBODY};
use crate::{Failed, Fixture, Verdict};
use rgni_hal::{
    Destination, Failure, Hal, HalEvent, Priority, QpEvent, WcOpcode, Work, DATAGRAM_SIZE,
};
use rgni_util::{Error, Span};

cases![
    limits_are_usable,
    datagrams_arrive_whole,
    a_datagram_for_nobody_goes_to_a_neighbour,
    a_qp_connects_once,
    a_qp_can_be_destroyed_in_any_state,
    a_queue_pair_connects_to_itself,
    work_ends_in_order,
    a_buffer_serves_again_for_sends_of_any_length,
    the_send_queue_is_bounded,
    the_receive_queue_is_bounded,
    destroying_reports_all_work_and_then_the_end,
    a_destroyed_queue_pair_receives_nothing,
    a_vanished_peer_is_unreachable,
    a_message_must_fit_its_buffer,
];

fn limits_are_usable<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut end = End::open(fixture, NEAR)?;
    let limits = end.hal.limits();
    check!(limits.send_depth >= 4 && limits.work >= limits.send_depth);
    check!(limits.write_sges >= 1 && limits.read_sges >= 1 && limits.reads >= 1);
    check!((2..=limits.fragments).contains(&limits.mr_pages));
    check!(end.mtu.is_power_of_two() && (256..=4096).contains(&end.mtu));
    let first = (end.qp, end.number);
    end.qp = end.hal.create_qp(OWNER)?;
    end.await_creation(fixture)?;
    check!(first.0 != end.qp && first.1 != end.number);
    Ok(())
}

/// Repeats a datagram from `NEAR` until `arrived` has it.
fn exchange<F: Fixture>(
    fixture: &mut F,
    sender: &mut F::Hal,
    to: Destination,
    payload: &[u8],
    mut arrived: impl FnMut(&mut F::Hal) -> Option<rgni_hal::Datagram>,
) -> Verdict {
    for _ in 0..50 {
        sender.send_datagram(to, payload, Priority::Normal)?;
        let found = within(fixture, Span::millis(100), |_| {
            while sender.poll().is_some() {}
            Ok(arrived(sender).filter(|datagram| usize::from(datagram.len) == payload.len()))
        })?;
        if let Some(datagram) = found {
            check!(datagram.payload() == payload);
            check!(datagram.from == destination(fixture, NEAR) && datagram.to == to);
            return Ok(());
        }
    }
    Err(Failed::new("a datagram"))
}

fn datagrams_arrive_whole<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = (fixture.open(NEAR)?, fixture.open(FAR)?);
    let to = destination(fixture, FAR);
    let bytes: [u8; DATAGRAM_SIZE + 1] = core::array::from_fn(|n| pattern(n as u32));
    for len in [1, 0, DATAGRAM_SIZE] {
        let payload = bytes.get(..len).unwrap_or_default();
        exchange(fixture, &mut near, to, payload, |_| far.receive_datagram())?;
    }
    check!(near.receive_datagram().is_none());
    check!(near.send_datagram(to, &bytes, Priority::Normal) == Err(Error::InvalidArgument));
    Ok(())
}

fn a_datagram_for_nobody_goes_to_a_neighbour<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut near = fixture.open(NEAR)?;
    let to = destination(fixture, NOBODY);
    exchange(fixture, &mut near, to, b"stray", Hal::receive_datagram)
}

fn a_qp_connects_once<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut end = End::open(fixture, NEAR)?;
    let (id, number) = (end.qp, end.number);
    let early = end.hal.post(id, 0, send::<F::Hal>(1, 1, None)?);
    check!(rejection(early) == Some(Error::InvalidState));
    end.connect(fixture, number)?;
    let connection = end.connection(fixture, number);
    check!(end.hal.connect(id, &connection) == Err(Error::InvalidState));

    end.destroy_qp(fixture)?;
    check!(end.hal.create_qp(OWNER)? != id);
    check!(end.hal.connect(id, &connection) == Err(Error::NoMatch));
    let late = end.hal.post(id, 0, send::<F::Hal>(1, 1, None)?);
    check!(rejection(late) == Some(Error::NoMatch));
    Ok(())
}

fn a_qp_can_be_destroyed_in_any_state<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut end = End::open(fixture, NEAR)?;
    let connection = end.connection(fixture, end.number);
    for (created, connecting) in [(true, false), (false, false), (true, true)] {
        end.qp = end.hal.create_qp(OWNER)?;
        if created {
            end.await_creation(fixture)?;
        }
        if connecting {
            end.hal.connect(end.qp, &connection)?;
        }
        end.hal.destroy_qp(end.qp);
        check!(end.qp_event(fixture)? == QpEvent::Destroyed);
    }
    let late = within(fixture, Span::millis(50), |_| Ok(end.hal.poll()))?;
    check!(late.is_none());
    Ok(())
}

fn a_queue_pair_connects_to_itself<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut end = End::open(fixture, NEAR)?;
    end.connect(fixture, end.number)?;
    end.post_receive()?;
    let id = end.qp;
    end.hal.post(id, 7, send::<F::Hal>(10, 1, None)?)?;
    end.hal.ring(id);
    let (mut sent, mut received) = (false, false);
    for _ in 0..2 {
        match end.event(fixture)? {
            HalEvent::Completed { token, result, .. } => sent = token == 7 && result.is_ok(),
            HalEvent::Received { len, .. } => received = len == 10,
            _ => {}
        }
    }
    check!(sent && received);
    Ok(())
}

fn work_ends_in_order<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let sends = [(1, 1), (2, BUFFER_SIZE), (3, 0), (4, 4097)];
    for (n, len) in sends {
        far.post_receive()?;
        let work = send::<F::Hal>(len, n, None)?;
        near.hal.post(near.qp, n.into(), work)?;
    }
    near.hal.ring(near.qp);
    for (n, len) in sends {
        check!(far.receive(fixture, len, n)?.is_none());
        check!(matches!(
            near.event(fixture)?,
            HalEvent::Completed { token, result: Ok(()), opcode: WcOpcode::Send(buffer), .. }
                if token == n.into() && buffer.last() == Some(&n)
        ));
    }
    check!(near.hal.poll().is_none() && far.hal.poll().is_none());
    Ok(())
}

fn a_buffer_serves_again_for_sends_of_any_length<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let work = |buffer, len| Work::Send {
        buffer,
        len,
        invalidate: None,
    };
    let too_long = near.hal.post(near.qp, 0, work(buffer::<F::Hal>(8, 0)?, 9));
    check!(rejection(too_long) == Some(Error::InvalidArgument));

    // Short ones may go inline, and the mapping of a long one must show the new contents.
    let mut reused = buffer::<F::Hal>(2048, 0)?;
    for (fill, len) in (1..).zip([1000, 64, 65, 192, 193, 2048, 1]) {
        reused.fill(fill);
        far.post_receive()?;
        near.hal.post(near.qp, 0, work(reused, len))?;
        near.hal.ring(near.qp);
        far.receive(fixture, len, fill)?;
        reused = match near.event(fixture)? {
            HalEvent::Completed {
                opcode: WcOpcode::Send(buffer),
                result: Ok(()),
                ..
            } => buffer,
            _ => return Err(Failed::new("the buffer to come back")),
        };
    }
    Ok(())
}

fn the_send_queue_is_bounded<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let (id, depth) = (near.qp, near.hal.limits().send_depth);
    for _ in 0..2 {
        for token in 0..depth {
            far.post_receive()?;
            near.hal
                .post(id, token.into(), send::<F::Hal>(1, 1, None)?)?;
        }
        near.hal.ring(id);
        for _ in 0..depth {
            far.receive(fixture, 1, 1)?;
        }
        // The work is done, but counts until it has been reported.
        let excess = near.hal.post(id, 0, send::<F::Hal>(1, 1, None)?);
        check!(rejection(excess) == Some(Error::NoResource));
        for token in 0..depth {
            check!(near.completion(fixture, token.into())?.is_ok());
        }
    }
    Ok(())
}

fn the_receive_queue_is_bounded<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut hal = fixture.open(NEAR)?;
    for _ in 0..hal.limits().receives {
        hal.post_receive(buffer::<F::Hal>(16, 0)?)?;
    }
    let excess = hal.post_receive(buffer::<F::Hal>(16, 0)?);
    check!(rejection(excess) == Some(Error::NoResource));
    Ok(())
}

fn destroying_reports_all_work_and_then_the_end<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    far.destroy_qp(fixture)?;
    let id = near.qp;
    for token in 0..4 {
        near.hal.post(id, token, send::<F::Hal>(8, 1, None)?)?;
        if token == 1 {
            near.hal.ring(id);
        }
    }
    near.hal.destroy_qp(id);
    near.hal.finish_destroying();
    for expected in 0..4 {
        check!(matches!(
            near.hal.poll(),
            Some(HalEvent::Completed { qp, token, result: Err(_), opcode: WcOpcode::Send(_), .. })
                if qp == id && token == expected
        ));
    }
    let event = near.hal.poll();
    check!(matches!(
        event,
        Some(HalEvent::Qp {
            event: QpEvent::Destroyed,
            ..
        })
    ));
    check!(near.hal.poll().is_none());
    Ok(())
}

fn a_destroyed_queue_pair_receives_nothing<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    far.post_receive()?;
    check!(near.run(fixture, send::<F::Hal>(8, 1, None)?)?.is_ok());
    far.hal.destroy_qp(far.qp);
    check!(matches!(far.news(fixture)?, HalEvent::Unused(_)));
    Ok(())
}

fn a_vanished_peer_is_unreachable<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, far) = End::pair(fixture)?;
    drop(far);
    let first = near.run(fixture, send::<F::Hal>(8, 1, None)?)?;
    check!(first == Err(Failure::Unreachable));
    let second = near.run(fixture, send::<F::Hal>(8, 1, None)?)?;
    check!(second == Err(Failure::Flushed));
    Ok(())
}

fn a_message_must_fit_its_buffer<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    far.hal.post_receive(buffer::<F::Hal>(16, 0)?)?;
    check!(near.run(fixture, send::<F::Hal>(17, 1, None)?)?.is_err());
    far.hal.destroy_qp(far.qp);
    until(fixture, |_| match far.hal.poll() {
        Some(HalEvent::Received { .. }) => Err(Failed::new("no message")),
        event => Ok(matches!(event, Some(HalEvent::Unused(_))).then_some(())),
    })
}
