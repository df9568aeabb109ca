// SPDX-License-Identifier: GPL-2.0

//! Two domains with a connection between them.

use crate::support::{destination, until, FAR, NEAR};
use crate::{Failed, Fixture, Verdict};
use rgni_fabric::{Domain, DomainConfig, Endpoint, EndpointId, FabricEvent, SmsgOptions, HEADER};
use rgni_hal::{Connection, Hal};
use rgni_util::Error;

pub(crate) const MESSAGE_SIZE: u32 = 512;
pub(crate) const OWNER: u64 = 0x0123_4567_89ab_cdef;

pub(crate) type PlatformOf<F> = <<F as Fixture>::Hal as Hal>::Platform;

pub(crate) fn domain<F: Fixture>(fixture: &mut F, service: u32) -> Verdict<Domain<F::Hal>> {
    let config = DomainConfig {
        local: destination(fixture, service),
        message_size: MESSAGE_SIZE,
        credits: 8,
        regions: 2,
    };
    Ok(Domain::new(fixture.open(service)?, config)?)
}

pub(crate) struct Node<F: Fixture> {
    pub(crate) domain: Domain<F::Hal>,
    pub(crate) id: EndpointId,
    endpoint: Endpoint,
}

impl<F: Fixture> Node<F> {
    pub(crate) fn open(fixture: &mut F, service: u32) -> Verdict<Self> {
        let mut domain = domain(fixture, service)?;
        let endpoint = domain.create_endpoint(OWNER)?;
        Ok(Self {
            domain,
            id: endpoint.id,
            endpoint,
        })
    }

    /// Not inlined, to keep its temporaries off the stack of each case.
    #[inline(never)]
    pub(crate) fn pair(fixture: &mut F) -> Verdict<(Self, Self)> {
        let (mut near, mut far) = (Self::open(fixture, NEAR)?, Self::open(fixture, FAR)?);
        near.bind(fixture, far.endpoint)?;
        far.bind(fixture, near.endpoint)?;
        Ok((near, far))
    }

    fn bind(&mut self, fixture: &mut F, peer: Endpoint) -> Verdict {
        let connection = Connection {
            peer: fixture.address(),
            number: peer.number,
            send_psn: self.endpoint.number,
            receive_psn: peer.number,
            mtu: peer.mtu,
            reads: self.domain.limits().reads,
        };
        let mut result = self.domain.bind(self.id, &connection);
        if result == Err(Error::NotYet) {
            let event = until(fixture, |_| Ok(self.domain.poll()))?;
            check!(matches!(event, FabricEvent::Route(address) if address == connection.peer));
            result = self.domain.bind(self.id, &connection);
        }
        result?;
        check!(self.domain.bind(self.id, &connection) == Err(Error::InvalidState));
        Ok(())
    }

    /// Queues `len` bytes of `fill`, which is also the token.
    pub(crate) fn send(
        &mut self,
        len: u32,
        fill: u8,
        invalidate: Option<u32>,
    ) -> Result<(), Error> {
        let mut buffer = self.domain.buffer()?;
        buffer.get_mut(HEADER..).unwrap_or_default().fill(fill);
        let outgoing = SmsgOptions {
            len,
            token: fill.into(),
            invalidate,
            idle: false,
        };
        Ok(self.domain.send(self.id, buffer, outgoing)?)
    }

    /// Flushes, and takes the next event other than `Ready`.
    pub(crate) fn step(&mut self) -> Option<FabricEvent<PlatformOf<F>>> {
        // The endpoint may be lost or gone, which the events tell.
        let _ = self.domain.flush(self.id);
        let mut events = core::iter::from_fn(|| self.domain.poll());
        events.find(|event| !matches!(event, FabricEvent::Ready(_)))
    }

    #[track_caller]
    pub(crate) fn event(&mut self, fixture: &mut F) -> Verdict<FabricEvent<PlatformOf<F>>> {
        until(fixture, |_| Ok(self.step()))
    }

    /// Waits until all work is reported, none of it with news.
    pub(crate) fn settle(&mut self, fixture: &mut F) -> Verdict {
        until(fixture, |_| match self.step() {
            Some(_) => Err(Failed::new("no event")),
            None => Ok((self.domain.usage().work == 0).then_some(())),
        })
    }
}
