// SPDX-License-Identifier: GPL-2.0

//! A real transport with an owner that checks what it is handed.

use rgni_hal::{Address, Destination, Waiter};
use rgni_sim::{pattern, Network, Pages, Retired, Shape, Sim, SimHal};
use rgni_transport::handshake::Keys;
use rgni_transport::{
    AtomicRequest, Capabilities, Delivery, Dialect, Incoming, TransportConfig, TransportEvent,
};
use rgni_transport::{
    BulkOp, BulkTicket, Objects, Outcome, SendOptions, SendRequest, Transport, TransportSettings,
};
use rgni_transport::{HoldLimits, MAX_HEADER, MAX_PAYLOAD};
use rgni_util::{Error, Instant, Payload, Span, Unaccepted};
use std::collections::BTreeMap;

pub(super) const VICTIM: Address = Address(0xc000_0201);
pub(super) const HONEST: Address = Address(0xc000_0202);
pub(super) const ROGUE: Address = Address(0xc000_0203);
pub(super) const KEYS: Keys = Keys {
    cookie: 7,
    pkey: 0x8001,
};
pub(super) const TIMEOUT: Span = Span::secs(20);
/// The most that the owner gives for a request.
const LONGEST_ANSWER: u32 = 40_000;
/// The events of one round.
const BUDGET: usize = 16;

pub(super) fn destination(address: Address) -> Destination {
    Destination {
        address,
        service: 1,
    }
}

pub(super) fn config(address: Address) -> TransportConfig {
    TransportConfig {
        local: destination(address),
        keys: KEYS,
        incarnation: 1,
        dialect: Dialect::CURRENT,
        max_immediate: 2048,
        transfers: 8,
        handshakes: 2,
        atomics: Capabilities::default(),
    }
}

pub(super) fn settings() -> TransportSettings {
    TransportSettings {
        timeout: TIMEOUT,
        max_reconnect: Span::secs(2),
        quiesce_limit: Span::secs(5),
        ..TransportSettings::default()
    }
}

/// A payload that the transport holds. A source has the pattern of its size.
struct Loan {
    is_source: bool,
    /// It is for a peer that keeps the rules.
    honest: bool,
}

pub(super) struct Node {
    pub(super) transport: Transport<SimHal>,
    pub(super) address: Address,
    network: Network,
    /// The peer whose word counts for nothing.
    pub(super) distrusted: Option<Address>,
    /// How messages between honest nodes ended, unless they were delivered.
    pub(super) failures: Vec<Outcome>,
    /// The rogue's requests wait here while it is `Some`.
    pub(super) tickets: Option<Vec<(BulkTicket, u32)>>,
    /// Likewise its frames, and with them its credits.
    pub(super) hoard: Option<Vec<Delivery<Sim>>>,
    /// With these it holds each of the rogue's immediate messages.
    pub(super) hold_limits: Option<HoldLimits>,
    held: u32,
    /// How the payloads for requests lie.
    pub(super) shape: Shape,
    loans: BTreeMap<u64, Loan>,
    last_tag: u64,
    latest_arrival: BTreeMap<Address, u64>,
    retired: Vec<Retired>,
    attach_at: Instant,
    woken: bool,
}

impl Node {
    pub(super) fn new(
        network: &Network,
        config: TransportConfig,
        settings: TransportSettings,
    ) -> Self {
        Self {
            transport: Transport::new(config, settings).expect("there is memory"),
            address: config.local.address,
            network: network.clone(),
            distrusted: None,
            failures: Vec::new(),
            tickets: None,
            hoard: None,
            hold_limits: None,
            held: 0,
            shape: Shape::default(),
            loans: BTreeMap::new(),
            last_tag: 0,
            latest_arrival: BTreeMap::new(),
            retired: Vec::new(),
            attach_at: Instant(0),
            woken: false,
        }
    }

    /// Makes a call from outside the worker.
    pub(super) fn call<T>(&mut self, call: impl FnOnce(&mut Transport<SimHal>, Instant) -> T) -> T {
        let now = self.network.now();
        let result = call(&mut self.transport, now);
        self.transport.transmit(now);
        result
    }

    pub(super) fn reset(&mut self) {
        self.call(Transport::detach);
        self.attach_at = self.network.now().after(Span::millis(1));
    }

    pub(super) fn has_honest_loans(&self) -> bool {
        self.loans.values().any(|loan| loan.honest)
    }

    fn lend(
        &mut self,
        peer: Address,
        (is_source, len, shape): (bool, u32, Shape),
        give: impl FnOnce(&mut Transport<SimHal>, Pages, Instant) -> Result<(), Unaccepted<Pages>>,
    ) -> Result<(), Error> {
        self.last_tag += 1;
        let content = match is_source {
            true => pattern(len.into(), len),
            false => vec![0; len as usize],
        };
        let (pages, now) = (
            Pages::new(self.last_tag, shape, &content),
            self.network.now(),
        );
        give(&mut self.transport, pages, now)?;
        let honest = self.distrusted != Some(peer);
        self.loans.insert(self.last_tag, Loan { is_source, honest });
        Ok(())
    }

    pub(super) fn send(
        &mut self,
        peer: Address,
        verb: BulkOp,
        len: u32,
        shape: Shape,
        options: SendOptions,
    ) {
        let header = &(self.last_tag + 1).to_le_bytes();
        let request = SendRequest {
            peer,
            verb,
            header,
            options,
        };
        let lent = self.lend(
            peer,
            (verb == BulkOp::Put, len, shape),
            |transport, pages, now| transport.submit(&request, pages, now),
        );
        assert!(matches!(lent, Ok(()) | Err(Error::NoMemory)), "{lent:?}");
    }

    pub(super) fn post_atomic(&mut self, request: &AtomicRequest) {
        let lent = self.lend(
            request.peer,
            (true, 0, Shape::default()),
            |transport, pages, now| transport.post_atomic(request, pages, now),
        );
        assert!(matches!(lent, Ok(()) | Err(Error::NoMemory)), "{lent:?}");
    }

    pub(super) fn accept(&mut self, ticket: BulkTicket, len: u32) {
        let payload = (
            ticket.verb == BulkOp::Get,
            len.min(LONGEST_ANSWER),
            self.shape,
        );
        let lent = self.lend(ticket.peer, payload, |transport, pages, now| {
            transport.accept(ticket, pages, now)
        });
        assert!(
            matches!(lent, Ok(()) | Err(Error::NoMatch | Error::InvalidArgument)),
            "{lent:?}"
        );
    }

    fn complete(&mut self, pages: Pages, outcome: Outcome) {
        let loan = self.loans.remove(&pages.tag).expect("it came back twice");
        let (size, delivered) = (pages.size(), matches!(outcome, Outcome::Delivered(_)));
        assert!(pages.guards_intact(), "bytes around a payload changed");
        if loan.is_source || (loan.honest && delivered) {
            assert!(pages.content() == pattern(size.into(), size), "wrong data");
        }
        match outcome {
            Outcome::Delivered(len) => assert!(len == size || (len < size && !loan.honest)),
            _ if loan.honest => self.failures.push(outcome),
            _ => {}
        }
        self.retired.push(pages.retire());
    }

    fn deliver(&mut self, delivery: Delivery<Sim>) {
        let honest = self.distrusted != Some(delivery.peer());
        for message in delivery.messages() {
            let (Incoming::Immediate { header, .. } | Incoming::Bulk { header, .. }) = message;
            assert!(header.len() <= MAX_HEADER);
            if honest {
                let tag = u64::from_le_bytes(header.try_into().expect("a wrong header"));
                let before = self.latest_arrival.insert(delivery.peer(), tag);
                assert!(before < Some(tag), "{tag} arrived after {before:?}");
            }
            match message {
                Incoming::Immediate { data, .. } => {
                    assert!(!honest || data == pattern(data.len() as u64, data.len() as u32));
                    if let Some(limits) = self.hold_limits.filter(|_| !honest) {
                        let now = self.network.now();
                        self.held += u32::from(self.transport.hold(ROGUE, limits, now).is_ok());
                    }
                }
                Incoming::Bulk { ticket, len, .. } => {
                    assert!(len <= MAX_PAYLOAD);
                    match self.tickets.as_mut().filter(|_| !honest) {
                        Some(tickets) => tickets.push((ticket, len)),
                        None => self.accept(ticket, len),
                    }
                }
            }
        }
        match self.hoard.as_mut().filter(|_| !honest) {
            Some(hoard) => hoard.push(delivery),
            None => self.transport.recycle(delivery),
        }
    }

    pub(super) fn release_hoard(&mut self) {
        self.hold_limits = None;
        for _ in 0..std::mem::take(&mut self.held) {
            let released = self.call(|transport, now| transport.release(ROGUE, now));
            released.expect("a hold was forgotten");
        }
        for delivery in self.hoard.take().into_iter().flatten() {
            self.call(|transport, _| transport.recycle(delivery));
        }
    }

    /// When its worker must run.
    pub(super) fn due(&mut self) -> Instant {
        self.woken |= self.network.take_wake_up(destination(self.address));
        match self.woken {
            true => Instant(0),
            false => self.transport.next_deadline().min(self.attach_at),
        }
    }

    /// One round of its worker.
    pub(super) fn serve(&mut self) {
        let now = self.network.now();
        if self.attach_at <= now {
            let hal = self.network.open(destination(self.address));
            let attached = self.transport.attach(hal, now);
            self.attach_at = attached.map_or(now.after(Span::millis(1)), |()| Instant::NEVER);
        }
        let events = Vec::from_iter(std::iter::from_fn(|| self.transport.poll(now)).take(BUDGET));
        self.woken = events.len() == BUDGET;
        for event in events {
            match event {
                TransportEvent::Delivery(delivery) => self.deliver(delivery),
                TransportEvent::Completed(pages, outcome) => self.complete(pages, outcome),
                TransportEvent::Notice(_, notice) => assert!(!notice.to_string().is_empty()),
                TransportEvent::DeviceFailed => self.reset(),
            }
        }
        self.transport.transmit(now);
    }

    /// For after the shutdown.
    pub(super) fn assert_nothing_is_left(&self) {
        let (objects, peers) = (self.transport.objects(), 0);
        assert_eq!(Objects { peers, ..objects }, Objects::default());
        assert!(self.loans.is_empty(), "a payload never came back");
        let safe = |pages: &Retired| pages.is_untouched() && !pages.is_reachable();
        assert!(
            self.retired.iter().all(safe),
            "a device reaches a returned payload"
        );
    }
}
