// SPDX-License-Identifier: GPL-2.0

//! The conformance suite on a real device, and what that suite cannot know of.

use super::fixture::{TestHost, TestPort, ADDRESS};
use crate::{DmaWords, HalOptions, MadChannel, NetAddress, OpenError, Verbs};
use kernel::{
    prelude::*,
    sync::Arc,
    time::{delay::fsleep, Delta},
};
use rgni_base::waker::Waker;
use rgni_hal::{
    Address, Connection, Destination, Failure, Hal, HalEvent, Priority, QpEvent, QpId, Work,
};
use rgni_ib::DmaBuffer;

pub(super) type TestHal = Verbs<TestHost>;

/// In packets of 256 bytes, more than rxe sends without an acknowledgement.
const LONG: u32 = 48 << 10;

pub(super) fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
    let nap = || {
        fsleep(Delta::from_millis(1));
        None
    };
    (0..5000)
        .find_map(|_| attempt().or_else(nap))
        .ok_or(ETIMEDOUT)
}

#[derive(Clone, Copy)]
pub(super) struct TestQp {
    id: QpId,
    number: u32,
}

/// Skips all other events.
fn qp_event(hal: &mut TestHal, id: QpId) -> Result<QpEvent> {
    until(|| {
        core::iter::from_fn(|| hal.poll()).find_map(|event| match event {
            HalEvent::Qp { qp, event, .. } if qp == id => Some(event),
            _ => None,
        })
    })
}

fn start_connecting(hal: &mut TestHal, qp: TestQp, number: u32) -> Result {
    let connection = Connection {
        peer: ADDRESS,
        number,
        send_psn: 0,
        receive_psn: 0,
        mtu: 256,
        reads: 1,
    };
    hal.connect(qp.id, &connection).map_err(|_| EIO)
}

fn connect(hal: &mut TestHal, qp: TestQp, number: u32) -> Result {
    start_connecting(hal, qp, number)?;
    let connected = qp_event(hal, qp.id)? == QpEvent::Connected;
    connected.then_some(()).ok_or(EIO)
}

fn create(hal: &mut TestHal) -> Result<TestQp> {
    let id = hal.create_qp(0).map_err(|_| EIO)?;
    match qp_event(hal, id)? {
        QpEvent::Created { number, .. } => Ok(TestQp { id, number }),
        _ => Err(EIO),
    }
}

pub(super) fn join(near: &mut TestHal, far: &mut TestHal) -> Result<(TestQp, TestQp)> {
    let (from, to) = (create(near)?, create(far)?);
    connect(near, from, to.number)?;
    connect(far, to, from.number)?;
    Ok((from, to))
}

pub(super) fn post_receive(hal: &mut TestHal) -> Result {
    let buffer = DmaBuffer::new(LONG, None)?;
    hal.post_receive(buffer).map_err(|_| EIO)
}

/// Sends `len` bytes and waits for the result.
pub(super) fn send(hal: &mut TestHal, qp: TestQp, len: u32) -> Result<Result<(), Failure>> {
    let work = Work::Send {
        buffer: DmaBuffer::new(len, None)?,
        len,
        invalidate: None,
    };
    hal.post(qp.id, 0, work).map_err(|_| EIO)?;
    hal.ring(qp.id);
    until(|| match hal.poll()? {
        HalEvent::Completed { result, .. } => Some(result),
        _ => None,
    })
}

/// Destroys a QP of `far` that has taken a buffer for half a message. Returns whether the
/// device swallowed that buffer, as rxe does, instead of flushing it.
fn interrupt(near: &mut TestHal, far: &mut TestHal) -> Result<bool> {
    let (from, to, deaf) = (create(near)?, create(far)?, create(near)?);
    connect(near, from, to.number)?;
    connect(far, to, deaf.number)?;
    let sent = send(near, from, LONG)?;
    far.destroy_qp(to.id);
    far.finish_destroying();
    match (sent, drain(far)) {
        (Err(Failure::Unreachable), (0, 0)) => Ok(true),
        (Err(Failure::Unreachable), (0, 1)) => post_receive(far).and(Ok(false)),
        _ => Err(EIO),
    }
}

/// The numbers of received and of unused buffers.
fn drain(hal: &mut TestHal) -> (usize, usize) {
    core::iter::from_fn(|| hal.poll()).fold((0, 0), |(received, unused), event| match event {
        HalEvent::Received { .. } => (received + 1, unused),
        HalEvent::Unused(_) => (received, unused + 1),
        _ => (received, unused),
    })
}

pub(super) fn two_hals(port: &TestPort) -> Result<(TestHal, TestHal)> {
    Ok((
        port.open_with(&port.options(1))?,
        port.open_with(&port.options(2))?,
    ))
}

#[kernel::macros::kunit_tests(rgni_verbs_device)]
mod cases {
    use super::*;

    #[test]
    fn conforms() -> Result {
        let mut port = TestPort::new()?;
        let (mut passed, mut failed) = (0, 0);
        for case in rgni_conformance::cases() {
            match (case.run)(&mut port) {
                Ok(()) => passed += 1,
                Err(failure) => {
                    pr_err!("{}: {}\n", case.name, format_args!("{failure}"));
                    failed += 1;
                }
            }
        }
        pr_info!("conformance: {} passed, {} failed\n", passed, failed);
        // A failed assertion ends the thread, and drops nothing.
        drop(port);
        assert!(passed > 0 && failed == 0);
        Ok(())
    }

    #[test]
    fn each_unusable_interface_has_its_error() -> Result {
        let port = TestPort::new()?;
        let error = |ifindex, address| {
            let address = Address(address);
            port.client.find(NetAddress { ifindex, address }).err()
        };
        assert!(port.client.find(port.interface)?.up);
        assert!(error(i32::MAX, ADDRESS.0) == Some(OpenError::NoInterface));
        assert!(error(port.interface.ifindex, ADDRESS.0 + 99) == Some(OpenError::NoAddress));
        assert!(error(port.interface.ifindex, 0) == Some(OpenError::NoAddress));
        assert!(error(1, 0x7f00_0001) == Some(OpenError::NoDevice));
        Ok(())
    }

    #[test]
    fn each_channel_holds_the_registration_once() -> Result {
        let port = TestPort::new()?;
        let shape = rgni_mad::ChannelShape {
            depth: 1,
            reserved: 1,
            place: None,
            takes_unclaimed: false,
        };
        let before = port.client.0.handles();
        let channels = [(); 5]
            .map(|()| MadChannel::open(&port.client, fmt!("kunit"), shape, port.waker.clone()));
        let during = port.client.0.handles();
        drop(channels);
        assert!(during == before + 5 && port.client.0.handles() == before);
        Ok(())
    }

    #[test]
    fn the_shards_of_an_interface_share_one_mapping_of_its_words() -> Result {
        let (port, words) = (TestPort::new()?, DmaWords::new(24, None)?);
        let open = |shard| {
            let options = HalOptions {
                shard,
                shards: 2,
                ..port.options(1)
            };
            TestHal::open(
                &port.client,
                &options,
                Some(words.clone()),
                port.waker.clone(),
            )
        };
        let hals = [open(0)?, open(1)?, port.open_with(&port.options(2))?];
        let [first, second, stranger] =
            hals.each_ref().map(|it| it.mapped_words().map(Arc::as_ptr));
        drop(hals);
        assert!(first.is_some() && first == second && first != stranger);
        Ok(())
    }

    #[test]
    fn shard_opens_once() -> Result {
        let port = TestPort::new()?;
        let open = |shard, shards| {
            port.open_with(&HalOptions {
                shard,
                shards,
                ..port.options(1)
            })
        };
        let first = open(0, 2)?;
        assert!(open(0, 2).err() == Some(OpenError::InUse));
        assert!(open(1, 3).err() == Some(OpenError::InUse));
        assert!(matches!(open(2, 2), Err(OpenError::Invalid(_))));
        assert!(open(1, 2).is_ok());
        drop(first);
        assert!(open(0, 2).is_ok());
        Ok(())
    }

    #[test]
    fn queues_shrink_to_fit_the_device() -> Result {
        let port = TestPort::new()?;
        let options = HalOptions {
            queue_entries: u32::MAX,
            ..port.options(1)
        };
        let limits = port.open_with(&options)?.limits();
        assert!(limits.receives > limits.work && limits.work >= limits.send_depth);
        Ok(())
    }

    #[test]
    fn watch_starts_with_one_change() -> Result {
        let port = TestPort::new()?;
        let (seen, watch) = (
            port.waker.generation(),
            port.client.watch(port.waker.clone())?,
        );
        assert!(port.waker.generation() == seen + 1 && watch.take_change() && !watch.take_change());
        Ok(())
    }

    #[test]
    fn arrivals_wake_a_hal_that_found_nothing() -> Result {
        let (mut port, waker) = (TestPort::new()?, Waker::shared()?);
        let mut near = port.open_with(&port.options(1))?;
        port.waker = waker.clone();
        let mut far = port.open_with(&port.options(2))?;
        let (from, _) = join(&mut near, &mut far)?;
        for _ in 0..3 {
            post_receive(&mut far)?;
            assert!(far.poll().is_none());
            let seen = waker.generation();
            assert!(send(&mut near, from, 1)?.is_ok());
            until(|| (waker.generation() != seen).then_some(()))?;
            assert!(drain(&mut far) == (1, 0));
        }
        let to = Destination {
            address: ADDRESS,
            service: 2,
        };
        let seen = waker.generation();
        assert!(near.send_datagram(to, b"x", Priority::Normal).is_ok());
        until(|| (waker.generation() != seen).then_some(()))?;
        assert!(far.receive_datagram().is_some());
        assert!(near.send_datagram(to, b"x", Priority::Low).is_ok());
        until(|| far.receive_datagram().map(drop))
    }

    #[test]
    fn a_message_before_the_report_of_its_connection_fails_the_qp() -> Result {
        let (mut near, mut far) = two_hals(&TestPort::new()?)?;
        // With the path known, the next connection needs no poll to get under way.
        join(&mut near, &mut far)?;
        let (from, to) = (create(&mut near)?, create(&mut far)?);
        connect(&mut near, from, to.number)?;
        post_receive(&mut far)?;
        start_connecting(&mut far, to, from.number)?;
        fsleep(Delta::from_millis(200));
        assert!(send(&mut near, from, 1)?.is_ok());
        assert!(matches!(until(|| far.poll())?, HalEvent::Unused(_)));
        assert!(qp_event(&mut far, to.id)? == QpEvent::Failed(Failure::Local));
        Ok(())
    }

    #[test]
    fn swallowed_buffer_returns_once_no_queue_pair_can_have_it() -> Result {
        let (mut near, mut far) = two_hals(&TestPort::new()?)?;
        let (first, _) = join(&mut near, &mut far)?;
        let (second, _) = join(&mut near, &mut far)?;
        (0..4).try_for_each(|_| post_receive(&mut far))?;
        let swallowed = interrupt(&mut near, &mut far)?;
        assert!(send(&mut near, first, 1)?.is_ok());
        assert!(drain(&mut far) == (1, 0));
        assert!(send(&mut near, second, 1)?.is_ok());
        assert!(drain(&mut far) == (1, swallowed.into()));
        Ok(())
    }

    #[test]
    fn losing_the_last_buffer_does_not_end_arrivals() -> Result {
        let (mut near, mut far) = two_hals(&TestPort::new()?)?;
        post_receive(&mut far)?;
        let swallowed = interrupt(&mut near, &mut far)?;
        let (from, _) = join(&mut near, &mut far)?;
        assert!(send(&mut near, from, 1)?.is_ok());
        assert!(drain(&mut far) == (1, swallowed.into()));
        Ok(())
    }
}
