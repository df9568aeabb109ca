// SPDX-License-Identifier: GPL-2.0

//! Two back ends with a connection between them.

use crate::support::{until, FAR, NEAR};
use crate::{Failed, Fixture, Verdict};
use rgni_hal::{BufferOf, Connection, Failure, Hal, HalEvent, MrId, NewQp, Work};
use rgni_util::{Error, Platform};

pub(crate) const BUFFER_SIZE: u32 = 6000;
/// The sequence numbers wrap within a few packets.
const FIRST_PSN: u32 = 0xff_fffd;

pub(crate) fn buffer<H: Hal>(len: u32, fill: u8) -> Verdict<BufferOf<H>> {
    let mut buffer = H::Platform::buffer(len as usize)?;
    buffer.fill(fill);
    Ok(buffer)
}

/// A send of `len` bytes of `fill`, from a longer buffer.
pub(crate) fn send<H: Hal>(len: u32, fill: u8, key: Option<u32>) -> Verdict<Work<BufferOf<H>>> {
    Ok(Work::Send {
        buffer: buffer::<H>(len.saturating_add(1), fill)?,
        len,
        inline: false,
        invalidate: key,
    })
}

pub(crate) struct End<F: Fixture> {
    pub(crate) hal: F::Hal,
    pub(crate) qp_id: NewQp,
}

impl<F: Fixture> End<F> {
    pub(crate) fn open(fixture: &mut F, service: u32) -> Verdict<Self> {
        let mut hal = fixture.open(service)?;
        let qp_id = hal.create_qp()?;
        Ok(Self { hal, qp_id })
    }

    pub(crate) fn pair(fixture: &mut F) -> Verdict<(Self, Self)> {
        let (mut near, mut far) = (Self::open(fixture, NEAR)?, Self::open(fixture, FAR)?);
        near.connect(fixture, far.qp_id.number)?;
        far.connect(fixture, near.qp_id.number)?;
        Ok((near, far))
    }

    pub(crate) fn connection(&self, fixture: &F, number: u32) -> Connection {
        Connection {
            peer: fixture.address(),
            number,
            send_psn: FIRST_PSN,
            receive_psn: FIRST_PSN,
            mtu: self.qp_id.mtu,
            reads: self.hal.limits().reads,
        }
    }

    pub(crate) fn connect(&mut self, fixture: &mut F, number: u32) -> Verdict {
        let connection = self.connection(fixture, number);
        let mut result = self.hal.connect(self.qp_id.id, &connection);
        if result == Err(Error::NotYet) {
            let event = self.event(fixture)?;
            check!(matches!(event, HalEvent::Route(address) if address == connection.peer));
            result = self.hal.connect(self.qp_id.id, &connection);
        }
        Ok(result?)
    }

    #[track_caller]
    pub(crate) fn event(&mut self, fixture: &mut F) -> Verdict<HalEvent<BufferOf<F::Hal>>> {
        until(fixture, |_| Ok(self.hal.poll()))
    }

    /// The next event that is not a mere hint.
    #[track_caller]
    fn news(&mut self, fixture: &mut F) -> Verdict<HalEvent<BufferOf<F::Hal>>> {
        let news = |event: &_| !matches!(event, HalEvent::Broken(..) | HalEvent::Route(_));
        until(fixture, |_| {
            Ok(core::iter::from_fn(|| self.hal.poll()).find(news))
        })
    }

    #[track_caller]
    pub(crate) fn completion(
        &mut self,
        fixture: &mut F,
        expected: u64,
    ) -> Verdict<Result<(), Failure>> {
        match self.news(fixture)? {
            HalEvent::Completed {
                qp_id,
                token,
                result,
                ..
            } if qp_id == self.qp_id.id && token == expected => Ok(result),
            _ => Err(Failed::new("the completion of the oldest work")),
        }
    }

    /// Posts work, and waits for its result.
    #[track_caller]
    pub(crate) fn run(
        &mut self,
        fixture: &mut F,
        work: Work<BufferOf<F::Hal>>,
    ) -> Verdict<Result<(), Failure>> {
        self.hal.post(self.qp_id.id, u64::MAX, work)?;
        self.hal.ring(self.qp_id.id);
        self.completion(fixture, u64::MAX)
    }

    pub(crate) fn post_receive(&mut self) -> Verdict {
        Ok(self.hal.post_receive(buffer::<F::Hal>(BUFFER_SIZE, 0)?)?)
    }

    /// Waits for `size` bytes of `fill`, and tells which MR they invalidated.
    #[track_caller]
    pub(crate) fn receive(
        &mut self,
        fixture: &mut F,
        size: u32,
        fill: u8,
    ) -> Verdict<Option<MrId>> {
        let HalEvent::Received {
            qp_id,
            buffer,
            len,
            invalidated,
        } = self.news(fixture)?
        else {
            return Err(Failed::new("a message"));
        };
        check!(qp_id == self.qp_id.id && len == size);
        let expected = |n| if n < len { fill } else { 0 };
        check!((0..).zip(&*buffer).all(|(n, byte)| *byte == expected(n)));
        Ok(invalidated)
    }
}
