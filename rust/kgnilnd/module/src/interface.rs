// SPDX-License-Identifier: GPL-2.0

//! One LNet interface on one rgni interface.

use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use kernel::time::{delay::fsleep, Delta, Instant, Monotonic};
use rgni_base::errno::{EADDRNOTAVAIL, EHOSTUNREACH, ENETDOWN, ENOBUFS, EOPNOTSUPP, ESTALE};
use rgni_base::limited;
use rgni_client::{
    Body, Completion, Config, Event, Handler, Hold, Op, OpenInterface, Rejected, Request, Settings,
    Ticket,
};
use rgni_control::PeerName;
use rgni_lnet::{
    BounceBuffer, Inet, InetList, LndPayload, LnetHealth, LnetMsg, Loss, NetId, Ni, Outgoing, Setup,
};

use crate::address::Addressing;
use crate::gpu;
use crate::nets::Nets;
use crate::{health, params, threads};

/// The transport's end of an interface.
pub(crate) type RgniInterface = rgni_client::Interface<Receiver>;

#[pin_data]
pub(crate) struct Net {
    transport: OpenInterface<Receiver>,
    /// Keeps stale settings from overtaking fresh ones.
    #[pin]
    configuring: Mutex<()>,
}

impl Net {
    pub(crate) fn open(setup: Setup<'_, Nets>, settings: Settings) -> Result<Arc<Self>> {
        let net = setup.net();
        let name = net.name()?;
        if !setup.is_in_initial_namespace() {
            pr_err!("{}: add it from the initial network namespace\n", &*name);
            return Err(EOPNOTSUPP);
        }
        let addresses = setup.addresses();
        let (inet, numa_node) = choose(&setup, &addresses, &name)?;
        let addressing = Addressing::new(net.kind, &inet);
        let peer_credits = setup.peer_credits();
        let transfers = params::transfers(peer_credits);
        let ni = setup.bind(inet.name, addressing.own_nid(), numa_node)?;

        let masks = threads::placement(ni.partitions())?;
        let mut thread_cpus = KVec::with_capacity(masks.len(), GFP_KERNEL)?;
        for mask in &masks {
            thread_cpus.push(Some(&**mask), GFP_KERNEL)?;
        }
        let config = Config {
            name: &name,
            ifindex: inet.index,
            address: inet.address,
            service: net.as_u32(),
            // CAST: gnilnd's was signed, so a key may be given in either form.
            cookie: params::PKEY.get() as u32,
            max_immediate: params::MAX_IMMEDIATE.get(),
            transfers,
            handshakes: params::NWILDCARD.get(),
            queue_entries: params::FMA_CQ_SIZE.get(),
            thread_cpus: &thread_cpus,
            nice: params::SCHED_NICE.get(),
            tos: params::TOS.get().try_into().ok(),
            retry_count: params::RETRY_COUNT.get(),
            rnr_retry_count: params::RNR_RETRY_COUNT.get(),
            ack_timeout: params::ACK_TIMEOUT.get(),
            settings,
            placement: Default::default(),
            atomics: Default::default(),
        };
        let receiver = try_pin_init!(Receiver {
            ni,
            addressing,
            peer_credits,
            gpu_sinks <- gpu::Sinks::new(config.address),
        });
        let transport = OpenInterface::open(&config, receiver)?;
        let interface = pin_init!(Self {
            transport,
            configuring <- new_mutex!(()),
        });
        Arc::pin_init(interface, GFP_KERNEL)
    }

    pub(crate) fn transport(&self) -> &RgniInterface {
        &self.transport
    }

    pub(crate) fn net(&self) -> NetId {
        self.transport.handler().ni.net()
    }

    pub(crate) fn addressing(&self) -> Addressing {
        self.transport.handler().addressing
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.transport.handler().ni.is_leaving()
    }

    pub(crate) fn configure(&self, settings: impl FnOnce() -> Settings) {
        let _guard = self.configuring.lock();
        if let Err(error) = self.transport.configure(&settings()) {
            pr_err!("an interface keeps its old settings: {error:?}\n");
        }
    }

    pub(crate) fn send(&self, outgoing: Outgoing) {
        let next_hop = outgoing.next_hop(self.net());
        let Some(peer) = next_hop.and_then(|nid| self.addressing().ip_of(nid)) else {
            limited!(pr_warn!(
                "cannot send to address {}: no node on its net can have it\n",
                next_hop.unwrap_or(0)
            ));
            return outgoing
                .into_source()
                .fail(EHOSTUNREACH, LnetHealth::RemoteError);
        };
        // A small sink is filled sooner by an ordinary REPLY, but that takes the CPU.
        let device_memory = outgoing.is_device_memory();
        let direct_get = outgoing
            .direct_sink()
            .is_some_and(|len| len > params::MAX_IMMEDIATE.get() || device_memory && len > 0);
        let header = outgoing.header();
        let request = Request {
            peer,
            op: if direct_get { Op::Get } else { Op::Put },
            header: header.as_bytes(),
            bulk: false,
            fail_fast: false,
            confirm: false,
        };
        let spare_rails = outgoing.spare_rails();
        let message = match direct_get {
            true => outgoing.into_sink(),
            false => outgoing.into_source(),
        };
        let sent = self
            .transport
            .submit_with(&request, spare_rails, LndPayload::Message(message));
        if let Err(Rejected {
            error,
            loan: LndPayload::Message(message),
        }) = sent
        {
            message.fail(error, health::of_rejection(error));
        }
    }

    pub(crate) fn transfer(&self, ticket: Ticket, message: Option<LnetMsg>) {
        answer(&self.transport, ticket, message);
    }

    pub(crate) fn fill_device_memory(&self, sink: LnetMsg, payload: KBox<BounceBuffer>) {
        let sinks = &self.transport.handler().gpu_sinks;
        sinks.fill(&self.transport, sink, payload);
    }
}

/// Accepts a bulk request with the pages of `message`, or refuses it if there is none.
fn answer(transport: &RgniInterface, ticket: Ticket, message: Option<LnetMsg>) {
    let Some(message) = message else {
        return transport.refuse(ticket);
    };
    let accepted = transport.accept(ticket, LndPayload::Message(message));
    if let Err(Rejected {
        error,
        loan: LndPayload::Message(message),
    }) = accepted
    {
        let health = match error {
            ESTALE => LnetHealth::RemoteError,
            _ => LnetHealth::LocalError,
        };
        message.fail(error, health);
    }
}

/// The first address that is what the administrator asked for and has a verbs device, and the
/// NUMA node of that device.
fn choose<'a>(
    setup: &Setup<'_, Nets>,
    addresses: &'a InetList,
    net_name: &CStr,
) -> Result<(Inet<'a>, i32)> {
    let (device, kind) = (setup.device_name(), setup.net().kind);
    let nid = setup.address().inspect_err(|_| {
        pr_err!("{net_name}: the address of its NID must be one of IPv4\n");
    })?;
    let mut refusal = None;
    for inet in addresses.iter() {
        if device.is_some_and(|name| name != inet.name)
            || nid.is_some_and(|nid| nid != Addressing::new(kind, &inet).own_nid())
        {
            continue;
        }
        // rgni logs the cause of a refusal, and its cure.
        match rgni_client::interface_node(inet.index, inet.address) {
            Ok(numa_node) => return Ok((inet, numa_node)),
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    Err(refusal.unwrap_or_else(|| {
        let device = device.unwrap_or(c"an interface");
        let address = match nid {
            Some(_) => "the address in the NID",
            None => "an IPv4 address",
        };
        pr_err!("{net_name}: needs {device} to exist, be up and have {address}\n");
        EADDRNOTAVAIL
    }))
}

/// Passes what the transport reports on to LNet.
#[pin_data]
pub(crate) struct Receiver {
    ni: Ni<Nets>,
    addressing: Addressing,
    /// So many of a peer's messages may wait for LNet before the peer pauses.
    peer_credits: u32,
    #[pin]
    gpu_sinks: gpu::Sinks,
}

impl Receiver {
    /// Counts a message that waits for LNet against its sender.
    fn hold(&self, transport: &RgniInterface, peer: u32) -> Option<Hold> {
        match params::EAGER_CREDITS
            .get()
            .saturating_sub(rgni_lnet::held_messages())
        {
            0 => transport.hold(peer, 1, 0),
            spare => transport.hold(peer, self.peer_credits, spare),
        }
    }

    /// Pauses between tries to find memory for a message, since its sender counts it as delivered.
    /// Like any other, the message waits for at most the time-out.
    fn wait_for_memory(&self, since: Instant<Monotonic>) -> bool {
        fsleep(Delta::from_millis(10));
        since.elapsed() < Delta::from_secs(params::timeout().into()) && !self.ni.is_leaving()
    }

    fn notify(&self, peer: u32, up: bool) {
        if let Some(nid) = self.addressing.nid_of(peer) {
            self.ni.notify(nid, up);
        }
    }
}

impl Handler for Receiver {
    type Loan = LndPayload;

    fn receive(transport: &RgniInterface, message: rgni_client::Message<'_>) {
        let this = transport.handler();
        if let Some(tag) = this.gpu_sinks.tag_of(&message) {
            if let Body::Bulk(ticket) = message.body {
                answer(transport, ticket, this.gpu_sinks.take(tag));
            }
            return;
        }
        let hold = || this.hold(transport, message.peer);
        let mut since = None;
        let wait = || this.wait_for_memory(*since.get_or_insert_with(Instant::now));
        let (loss, ticket) = match this.addressing.nid_of(message.peer) {
            Some(from) => match this
                .ni
                .parse(from, message.header, message.body, hold, wait)
            {
                Ok(()) => return,
                Err(unparsed) => (unparsed.loss, unparsed.ticket),
            },
            None => (
                Loss::Malformed("a gni net is one subnet, and it comes from another"),
                match message.body {
                    Body::Bulk(ticket) => Some(ticket),
                    Body::Immediate(_) => None,
                },
            ),
        };
        if let Some(ticket) = ticket {
            transport.refuse(ticket);
        }
        crate::status::record(loss, Some(PeerName::Ip(message.peer)));
    }

    fn complete(transport: &RgniInterface, payload: LndPayload, end: Completion) {
        match (payload, end.result) {
            (LndPayload::Message(message), Ok(())) => message.succeed(end.len),
            (LndPayload::Message(message), Err(error)) => {
                message.fail(error, health::of(end.fate, end.local_fault, error));
            }
            (LndPayload::Source(_), Ok(())) => {}
            (LndPayload::Source(source), Err(error)) => {
                transport.handler().gpu_sinks.abandon(source.tag, error);
            }
        }
    }

    fn event(transport: &RgniInterface, event: Event) {
        let this = transport.handler();
        match event {
            Event::PeerUp(peer) => this.notify(peer, true),
            // The fault is this node's, so the peer may well be alive.
            Event::PeerDown(_, Some(ENETDOWN | ENOBUFS)) => {}
            Event::PeerDown(peer, _) => this.notify(peer, false),
            Event::LinkUp => this.ni.set_link(true),
            Event::LinkDown => this.ni.set_link(false),
            // Sessions outlive these, so LNet need not know.
            Event::Quiesced | Event::Resumed | Event::DeviceError(_) | Event::ResetDone => {}
        }
    }
}
