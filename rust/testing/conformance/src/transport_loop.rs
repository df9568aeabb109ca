// SPDX-License-Identifier: GPL-2.0

//! A transport whose peer is itself.

use crate::support::{destination, until, NEAR};
use crate::{Failed, Fixture, Verdict};
use rgni_hal::{Address, Hal, PayloadOf};
use rgni_transport::handshake::Keys;
use rgni_transport::{
    BulkOp, Dialect, Objects, SendOptions, SendRequest, Transport, TransportConfig, TransportEvent,
    TransportSettings,
};
use rgni_util::{Platform, Storage};

pub(crate) const MAX_IMMEDIATE: u32 = 6000;

type PlatformOf<F> = <<F as Fixture>::Hal as Hal>::Platform;

pub(crate) struct Loopback<F: Fixture> {
    /// One, which is too large for the kernel's stack.
    transport: <PlatformOf<F> as Platform>::Vec<Transport<F::Hal>>,
    address: Address,
}

impl<F: Fixture> Loopback<F> {
    #[inline(never)]
    pub(crate) fn open(
        fixture: &mut F,
        settings: TransportSettings,
        features: u32,
    ) -> Verdict<Self> {
        let mut this = Self {
            transport: Default::default(),
            address: fixture.address(),
        };
        this.create(fixture, settings, features)?;
        this.attach(fixture)?;
        Ok(this)
    }

    #[inline(never)]
    fn create(&mut self, fixture: &F, settings: TransportSettings, features: u32) -> Verdict {
        let config = TransportConfig {
            local: destination(fixture, NEAR),
            keys: Keys { cookie: 1, pkey: 0 },
            incarnation: 1,
            dialect: Dialect {
                features,
                ..Dialect::CURRENT
            },
            max_immediate: MAX_IMMEDIATE,
            transfers: 2,
            handshakes: 4,
            atomics: Default::default(),
        };
        Ok(self.transport.push(Transport::new(config, settings)?)?)
    }

    pub(crate) fn transport(&mut self) -> Verdict<&mut Transport<F::Hal>> {
        self.transport.first_mut().ok_or(Failed::new("a transport"))
    }

    /// Gives it a new back end, in place of any other.
    #[inline(never)]
    pub(crate) fn attach(&mut self, fixture: &mut F) -> Verdict {
        self.transport()?.detach(fixture.now());
        let hal = fixture.open(NEAR)?;
        Ok(self.transport()?.attach(hal, fixture.now())?)
    }

    pub(crate) fn submit(
        &mut self,
        fixture: &F,
        (verb, bulk): (BulkOp, bool),
        header: u8,
        payload: PayloadOf<F::Hal>,
    ) -> Verdict {
        let request = SendRequest {
            peer: self.address,
            verb,
            header: &[header],
            options: SendOptions {
                bulk,
                ..SendOptions::default()
            },
        };
        let transport = self.transport()?;
        transport.submit(&request, payload, fixture.now())?;
        transport.transmit(fixture.now());
        Ok(())
    }

    /// Works until there is a delivery or a completion.
    pub(crate) fn event(&mut self, fixture: &mut F) -> Verdict<TransportEvent<PlatformOf<F>>> {
        let transport = self.transport()?;
        until(fixture, |fixture| Ok(step(transport, fixture)))
    }

    /// Shuts down, and checks that nothing is left.
    pub(crate) fn close(mut self, fixture: &mut F) -> Verdict {
        let transport = self.transport()?;
        transport.shutdown(fixture.now());
        until(fixture, |fixture| {
            check!(step(transport, fixture).is_none());
            Ok(transport.is_finished().then_some(()))
        })?;
        let (objects, peers) = (transport.objects(), 0);
        check!(Objects { peers, ..objects } == Objects::default());
        Ok(())
    }
}

fn step<F: Fixture>(
    transport: &mut Transport<F::Hal>,
    fixture: &F,
) -> Option<TransportEvent<PlatformOf<F>>> {
    let now = fixture.now();
    let mut events = core::iter::from_fn(|| transport.poll(now));
    let event = events.find(|event| !matches!(event, TransportEvent::Notice(..)));
    transport.transmit(now);
    event
}
