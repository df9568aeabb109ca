// SPDX-License-Identifier: GPL-2.0

//! Two back ends with a connection between them.

use crate::support::{until, FAR, NEAR};
use crate::{Failed, Fixture, Verdict};
use rgni_hal::{BufferOf, Connection, Failure, Hal, HalEvent, MrId, QpEvent, QpId, Work};
use rgni_util::Platform;

pub(crate) const BUFFER_SIZE: u32 = 6000;
/// The owner of every QP.
pub(crate) const OWNER: u64 = 0x0123_4567_89ab_cdef;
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
        invalidate: key,
    })
}

pub(crate) struct End<F: Fixture> {
    pub(crate) hal: F::Hal,
    pub(crate) qp: QpId,
    pub(crate) number: u32,
    pub(crate) mtu: u16,
}

impl<F: Fixture> End<F> {
    pub(crate) fn open(fixture: &mut F, service: u32) -> Verdict<Self> {
        let mut hal = fixture.open(service)?;
        let qp = hal.create_qp(OWNER)?;
        let mut end = Self {
            hal,
            qp,
            number: 0,
            mtu: 0,
        };
        end.await_creation(fixture)?;
        Ok(end)
    }

    pub(crate) fn await_creation(&mut self, fixture: &mut F) -> Verdict {
        let QpEvent::Created { number, mtu } = self.qp_event(fixture)? else {
            return Err(Failed::new("the QP to be created"));
        };
        (self.number, self.mtu) = (number, mtu);
        Ok(())
    }

    /// The next event, which must be of the QP.
    #[track_caller]
    pub(crate) fn qp_event(&mut self, fixture: &mut F) -> Verdict<QpEvent> {
        match self.event(fixture)? {
            HalEvent::Qp {
                qp,
                owner: OWNER,
                event,
            } if qp == self.qp => Ok(event),
            _ => Err(Failed::new("an event of the QP")),
        }
    }

    /// Destroys the QP, and skips all events up to its end.
    pub(crate) fn destroy_qp(&mut self, fixture: &mut F) -> Verdict {
        self.hal.destroy_qp(self.qp);
        while !matches!(
            self.event(fixture)?,
            HalEvent::Qp {
                event: QpEvent::Destroyed,
                ..
            }
        ) {}
        Ok(())
    }

    pub(crate) fn create_mr(&mut self, fixture: &mut F) -> Verdict<MrId> {
        self.hal.create_mr()?;
        match self.news(fixture)? {
            HalEvent::MrCreated(result) => Ok(result?),
            _ => Err(Failed::new("an MR")),
        }
    }

    #[track_caller]
    pub(crate) fn destroy_mr(&mut self, fixture: &mut F, mr: MrId) -> Verdict {
        self.hal.destroy_mr(mr, 7)?;
        check!(matches!(self.news(fixture)?, HalEvent::MrDestroyed(7)));
        Ok(())
    }

    pub(crate) fn pair(fixture: &mut F) -> Verdict<(Self, Self)> {
        let (mut near, mut far) = (Self::open(fixture, NEAR)?, Self::open(fixture, FAR)?);
        near.connect(fixture, far.number)?;
        far.connect(fixture, near.number)?;
        Ok((near, far))
    }

    pub(crate) fn connection(&self, fixture: &F, number: u32) -> Connection {
        Connection {
            peer: fixture.address(),
            number,
            send_psn: FIRST_PSN,
            receive_psn: FIRST_PSN,
            mtu: self.mtu,
            reads: self.hal.limits().reads,
        }
    }

    pub(crate) fn connect(&mut self, fixture: &mut F, number: u32) -> Verdict {
        let connection = self.connection(fixture, number);
        self.hal.connect(self.qp, &connection)?;
        // The call may be repeated until its end has been reported.
        self.hal.connect(self.qp, &connection)?;
        check!(self.qp_event(fixture)? == QpEvent::Connected);
        Ok(())
    }

    #[track_caller]
    pub(crate) fn event(&mut self, fixture: &mut F) -> Verdict<HalEvent<BufferOf<F::Hal>>> {
        until(fixture, |_| Ok(self.hal.poll()))
    }

    /// The next event that is not of a QP's state.
    #[track_caller]
    pub(crate) fn news(&mut self, fixture: &mut F) -> Verdict<HalEvent<BufferOf<F::Hal>>> {
        let news = |event: &_| !matches!(event, HalEvent::Qp { .. });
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
                qp,
                owner: OWNER,
                token,
                result,
                ..
            } if qp == self.qp && token == expected => Ok(result),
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
        self.hal.post(self.qp, u64::MAX, work)?;
        self.hal.ring(self.qp);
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
            qp,
            owner: OWNER,
            buffer,
            len,
            invalidated,
        } = self.news(fixture)?
        else {
            return Err(Failed::new("a message"));
        };
        check!(qp == self.qp && len == size);
        let expected = |n| if n < len { fill } else { 0 };
        check!((0..).zip(&*buffer).all(|(n, byte)| *byte == expected(n)));
        Ok(invalidated)
    }
}
