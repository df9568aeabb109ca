// SPDX-License-Identifier: GPL-2.0

//! A full pool of bounce buffers. On a device that needs none, nothing may run out.

use super::device::{two_hals, TestHal};
use super::fixture::{TestHost, TestPort};
use crate::{port::IbPort, DmaWords, Verbs};
use kernel::{page::PAGE_SIZE, prelude::*};
use rgni_conformance::{Fixture, Layout};
use rgni_hal::{sizing::SMALL_MAPPING, Atomicity, Direction, Hal, MappingId};
use rgni_ib::{BounceReserve, DmaBuffer};
use rgni_util::Error::NoMemory;

/// Together more than the pool of the test that forces bounce buffers.
const MAPPINGS: usize = 300;
const SIZE: u32 = SMALL_MAPPING.0;

fn bounces(port: &TestPort) -> Result<bool> {
    BounceReserve::is_needed(&IbPort::find(port.client.registry(), port.interface)?.device)
}

fn map(port: &mut TestPort, hal: &mut TestHal, len: u32) -> rgni_util::Result<MappingId> {
    let layout = Layout {
        offset: 0,
        len,
        gap: 0,
    };
    let payload = port.payload(layout, |_| 0)?;
    Ok(hal.map(payload, 0, len, Direction::ToDevice)?)
}

/// Keeps mappings as keys do. Returns whether they ran out.
fn open_keys(port: &mut TestPort, hal: &mut TestHal, count: usize) -> bool {
    (0..count).any(|_| match map(port, hal, SIZE) {
        Ok(id) => hal.bindable_len(id).is_err() && hal.unmap(id).is_ok(),
        Err(_) => true,
    })
}

/// Takes up to so many pieces of `len` bytes from the pool, behind the back of all hals.
fn take(port: &TestPort, count: usize, len: u32) -> Result<KVVec<DmaBuffer>> {
    let device = IbPort::find(port.client.registry(), port.interface)?.device;
    let mut taken = KVVec::new();
    for _ in 0..count {
        let mut buffer = DmaBuffer::new(len, None)?;
        if buffer.map_for_receiving(&device).is_err() {
            break;
        }
        taken.push(buffer, GFP_KERNEL)?;
    }
    Ok(taken)
}

#[kernel::macros::kunit_tests(rgni_verbs_bouncing)]
mod cases {
    use super::*;

    #[test]
    fn no_hal_fills_the_room_that_another_gave_up() -> Result {
        let mut port = TestPort::new()?;
        let (mut starved, mut greedy) = two_hals(&port)?;
        let first = map(&mut port, &mut starved, SIZE).and_then(|id| starved.bindable_len(id));
        let ran_out = open_keys(&mut port, &mut greedy, MAPPINGS);
        let refused = map(&mut port, &mut starved, 16 * SIZE).is_err();
        // As many as fit in the room that this has freed.
        open_keys(&mut port, &mut greedy, 2);
        let receive = greedy.post_receive(DmaBuffer::new(SIZE, None)?).is_ok();
        let retried = map(&mut port, &mut starved, SIZE);
        drop((starved, greedy));
        let bounces = bounces(&port)?;
        drop(port);
        assert!(first.is_ok() && [ran_out, refused, !receive] == [bounces; 3]);
        assert!(retried.is_ok());
        Ok(())
    }

    #[test]
    fn a_new_qp_leaves_the_room_that_was_given_up() -> Result {
        let mut port = TestPort::new()?;
        let (mut starved, mut greedy) = two_hals(&port)?;
        let first = map(&mut port, &mut starved, SIZE).and_then(|id| starved.bindable_len(id));
        let others = take(&port, MAPPINGS, SIZE)?;
        let _ = map(&mut port, &mut starved, 16 * SIZE);
        // Its receive buffers would take what they can get.
        let qp = greedy.create_qp(0);
        let buffers = take(&port, if qp.is_ok() { 4 } else { 0 }, SIZE)?;
        let retried = (0..2).any(|_| map(&mut port, &mut starved, SIZE).is_ok());
        drop((others, buffers, starved, greedy));
        assert!(first.is_ok() && retried);
        Ok(())
    }

    #[test]
    fn a_receive_buffer_without_room_is_refused_when_it_is_lent() -> Result {
        let port = TestPort::new()?;
        let mut hal = port.open_with(&port.options(1))?;
        let taken = take(&port, MAPPINGS, SIZE)?;
        let full = hal
            .post_receive(DmaBuffer::new(SIZE, None)?)
            .map_err(|it| it.0);
        drop(taken);
        let later = hal.post_receive(DmaBuffer::new(SIZE, None)?).is_ok();
        drop(hal);
        assert!(full.err() == bounces(&port)?.then_some(NoMemory) && later);
        Ok(())
    }

    #[test]
    fn the_cpu_serves_words_that_find_no_room() -> Result {
        let port = TestPort::new()?;
        let small = take(&port, 8, PAGE_SIZE as u32)?;
        let taken = take(&port, MAPPINGS, SIZE)?;
        // That leaves room to open a hal, and none for the words.
        drop(small);
        let words = Some(DmaWords::new(DmaWords::LIMIT, None)?);
        let hal =
            Verbs::<TestHost>::open(&port.client, &port.options(1), words, port.waker.clone());
        let by_cpu = hal.map(|hal| hal.limits().atomics == Atomicity::None);
        drop(taken);
        assert!(by_cpu.ok() == Some(bounces(&port)?));
        Ok(())
    }
}
