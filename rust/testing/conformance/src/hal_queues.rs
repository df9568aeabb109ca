// SPDX-License-Identifier: GPL-2.0

//! The hal's datagrams, QPs and sends.

use crate::hal_pair::{buffer, send, End, BUFFER_SIZE};
use crate::support::{destination, pattern, rejection, until, within, FAR, NEAR, NOBODY};
use crate::{Failed, Fixture, Verdict};
use rgni_hal::{Destination, Failure, Hal, HalEvent, Work, DATAGRAM_SIZE};
use rgni_util::{Error, Span};

cases![
    limits_are_usable,
    datagrams_arrive_whole,
    a_datagram_for_nobody_goes_to_a_neighbour,
    a_qp_connects_once,
    a_queue_pair_connects_to_itself,
    work_starts_at_the_doorbell_and_ends_in_order,
    inline_sends_are_bounded,
    the_send_queue_is_bounded,
    the_receive_queue_is_bounded,
    destroying_reports_all_work_at_once,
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
    let (first, second) = (end.qp_id, end.hal.create_qp()?);
    check!(first.mtu.is_power_of_two() && (256..=4096).contains(&first.mtu));
    check!(first.number != second.number && first.id.0.slot() != second.id.0.slot());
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
        check!(matches!(
            sender.send_datagram(to, payload),
            Ok(()) | Err(Error::NotYet)
        ));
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
    check!(near.send_datagram(to, &bytes) == Err(Error::InvalidArgument));
    Ok(())
}

fn a_datagram_for_nobody_goes_to_a_neighbour<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut near = fixture.open(NEAR)?;
    let to = destination(fixture, NOBODY);
    exchange(fixture, &mut near, to, b"stray", Hal::receive_datagram)
}

fn a_qp_connects_once<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut end = End::open(fixture, NEAR)?;
    let (id, number) = (end.qp_id.id, end.qp_id.number);
    let early = end.hal.post(id, 0, send::<F::Hal>(1, 1, None)?);
    check!(rejection(early) == Some(Error::InvalidState));
    end.connect(fixture, number)?;
    let connection = end.connection(fixture, number);
    check!(end.hal.connect(id, &connection) == Err(Error::InvalidState));

    end.hal.destroy_qp(id);
    check!(end.hal.create_qp()?.id != id);
    check!(end.hal.connect(id, &connection) == Err(Error::NoMatch));
    let late = end.hal.post(id, 0, send::<F::Hal>(1, 1, None)?);
    check!(rejection(late) == Some(Error::NoMatch));
    Ok(())
}

fn a_queue_pair_connects_to_itself<F: Fixture>(fixture: &mut F) -> Verdict {
    let mut end = End::open(fixture, NEAR)?;
    end.connect(fixture, end.qp_id.number)?;
    end.post_receive()?;
    let id = end.qp_id.id;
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

fn work_starts_at_the_doorbell_and_ends_in_order<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let sends = [(1, 1), (2, BUFFER_SIZE), (3, 0), (4, 4097)];
    for (n, len) in sends {
        far.post_receive()?;
        let work = send::<F::Hal>(len, n, None)?;
        near.hal.post(near.qp_id.id, n.into(), work)?;
    }
    let early = within(fixture, Span::millis(50), |_| Ok(far.hal.poll()))?;
    check!(early.is_none());
    near.hal.ring(near.qp_id.id);
    for (n, len) in sends {
        check!(far.receive(fixture, len, n)?.is_none());
        check!(matches!(
            near.event(fixture)?,
            HalEvent::Completed { token, result: Ok(()), buffer: Some(buffer), .. }
                if token == n.into() && buffer.last() == Some(&n)
        ));
    }
    check!(near.hal.poll().is_none() && far.hal.poll().is_none());
    Ok(())
}

fn inline_sends_are_bounded<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let most = near.hal.limits().inline;
    let too_many = most.saturating_add(1);
    let work = |size, len, inline| -> Verdict<_> {
        Ok(Work::Send {
            buffer: buffer::<F::Hal>(size, 9)?,
            len,
            inline,
            invalidate: None,
        })
    };
    for wrong in [work(too_many, too_many, true)?, work(8, 9, false)?] {
        let result = near.hal.post(near.qp_id.id, 0, wrong);
        check!(rejection(result) == Some(Error::InvalidArgument));
    }
    far.post_receive()?;
    check!(near.run(fixture, work(too_many, most, true)?)?.is_ok());
    far.receive(fixture, most, 9).map(drop)
}

fn the_send_queue_is_bounded<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    let (id, depth) = (near.qp_id.id, near.hal.limits().send_depth);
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

fn destroying_reports_all_work_at_once<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    far.hal.destroy_qp(far.qp_id.id);
    let id = near.qp_id.id;
    for token in 0..4 {
        near.hal.post(id, token, send::<F::Hal>(8, 1, None)?)?;
        if token == 1 {
            near.hal.ring(id);
        }
    }
    near.hal.destroy_qp(id);
    for expected in 0..4 {
        check!(matches!(
            near.hal.poll(),
            Some(HalEvent::Completed { qp_id, token, result: Err(_), buffer: Some(_) })
                if qp_id == id && token == expected
        ));
    }
    check!(near.hal.poll().is_none());
    Ok(())
}

fn a_destroyed_queue_pair_receives_nothing<F: Fixture>(fixture: &mut F) -> Verdict {
    let (mut near, mut far) = End::pair(fixture)?;
    far.post_receive()?;
    check!(near.run(fixture, send::<F::Hal>(8, 1, None)?)?.is_ok());
    far.hal.destroy_qp(far.qp_id.id);
    check!(matches!(far.event(fixture)?, HalEvent::Unused(_)));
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
    far.hal.destroy_qp(far.qp_id.id);
    until(fixture, |_| match far.hal.poll() {
        Some(HalEvent::Received { .. }) => Err(Failed::new("no message")),
        event => Ok(matches!(event, Some(HalEvent::Unused(_))).then_some(())),
    })
}
