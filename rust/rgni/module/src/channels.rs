// SPDX-License-Identifier: GPL-2.0

//! The management channels that other modules have open.

use kernel::prelude::*;
use kernel::sync::{new_mutex, Arc, Mutex};
use rgni_base::errno::ESHUTDOWN;
use rgni_base::limited;
use rgni_base::waker::Waker;
use rgni_hal::Address;
use rgni_mad::{ChannelShape, MadFilter, MadFilterId, MadKind, MadRecord, Place};
use rgni_server::{abi, Admit, RawFilter};
use rgni_util::{Error as EngineError, Instant, Span};
use rgni_verbs::{kernel_error, IbClient, MadChannel, MadSender, NetAddress, Predicate, Veto};

use crate::config::Name;
use crate::{convert_mad, now};

/// A channel on the port of one address, which tasks can wait on.
pub(crate) struct Station {
    pub(crate) channel: MadChannel,
    address: Address,
    place: Place,
    waker: Arc<Waker>,
}

impl Station {
    pub(crate) fn open(
        verbs: &IbClient,
        name: &str,
        address: Address,
        depth: u32,
        reserved: u32,
    ) -> Result<Self> {
        let port = NetAddress::with_address(address).and_then(|it| verbs.find(it));
        let port = port.inspect_err(|error| {
            limited!(pr_err!(
                "channel {name}: {}\n",
                format_args!("{address}: {error}")
            ));
        });
        let (place, waker) = (port?.place, Waker::shared()?);
        let shape = ChannelShape {
            depth,
            reserved,
            place: Some(place),
            takes_unclaimed: false,
        };
        let channel = MadChannel::open(verbs, fmt!("{name}"), shape, waker.clone());
        Ok(Self {
            channel: channel.map_err(kernel_error)?,
            address,
            place,
            waker,
        })
    }

    pub(crate) fn receive(&self, deadline: Instant) -> Result<MadRecord> {
        loop {
            let seen = self.waker.generation();
            match self.channel.receive(deadline) {
                Err(EngineError::NotYet) => self.waker.wait_interruptible(seen, deadline.0)?,
                Err(EngineError::NoMatch) => return Err(ESHUTDOWN),
                result => return result.map_err(kernel_error),
            };
        }
    }
}

struct Callback(Admit);

impl Predicate for Callback {
    fn admits(&self, record: &MadRecord) -> bool {
        self.0.admits(&convert_mad::record(record))
    }

    fn identity(&self) -> [usize; 2] {
        self.0.identity()
    }
}

/// The open channels by their numbers, which rise.
#[derive(Default)]
struct ChannelTable {
    stations: KVec<(u64, Arc<Station>)>,
    last_number: u64,
}

impl ChannelTable {
    fn position(&self, number: u64) -> Result<usize> {
        let found = self.stations.binary_search_by_key(&number, |it| it.0);
        found.map_err(|_| EBADF)
    }
}

#[pin_data]
pub(crate) struct Channels {
    #[pin]
    table: Mutex<ChannelTable>,
    #[pin]
    pub(crate) mad_sender: MadSender,
    verbs: IbClient,
}

impl Channels {
    /// `waker` belongs to the thread that tends the MAD sender.
    pub(crate) fn new(verbs: &IbClient, waker: Arc<Waker>) -> impl PinInit<Self, Error> + '_ {
        try_pin_init!(Self {
            table <- new_mutex!(ChannelTable::default()),
            mad_sender <- MadSender::new(verbs, waker),
            verbs: verbs.clone(),
        })
    }

    fn station(&self, number: u64) -> Result<Arc<Station>> {
        let table = self.table.lock();
        let entry = table.stations.get(table.position(number)?);
        Ok(entry.ok_or(EBADF)?.1.clone())
    }
}

/// A call that races with the channel's close finds no match.
fn of_channel(error: EngineError) -> Error {
    match error {
        EngineError::NoMatch => EBADF,
        _ => kernel_error(error),
    }
}

impl rgni_server::ChannelOps for Channels {
    fn open(&self, name: &CStr, address: u32, depth: u32, reserved: u32) -> Result<u64> {
        let (depth, reserved) = convert_mad::depths(depth, reserved)?;
        let station = Station::open(
            &self.verbs,
            Name::new(name)?.as_str(),
            Address(address),
            depth,
            reserved,
        )?;
        let station = Arc::new(station, GFP_KERNEL)?;
        let mut table = self.table.lock();
        let number = table.last_number.wrapping_add(1);
        table.stations.push((number, station), GFP_KERNEL)?;
        table.last_number = number;
        Ok(number)
    }

    fn close(&self, channel: u64) -> Result {
        let mut table = self.table.lock();
        let position = table.position(channel)?;
        let (_, station) = table.stations.remove(position)?;
        drop(table);
        // A waiting task still holds the station.
        station.channel.close();
        Ok(())
    }

    fn close_calling(&self, gone: &dyn Fn(usize) -> bool) -> usize {
        let stations = &mut self.table.lock().stations;
        let before = stations.len();
        stations.retain(|(_, station)| {
            let stale = station.channel.has_predicate(|[code, _]| gone(code));
            if stale {
                station.channel.close();
            }
            !stale
        });
        before.saturating_sub(stations.len())
    }

    fn add_filter(&self, channel: u64, filter: RawFilter) -> Result<u64> {
        let filter = convert_mad::filter(filter)?;
        let station = self.station(channel)?;
        let veto = filter.veto.map(|it| Arc::new(Callback(it), GFP_KERNEL));
        let filter = MadFilter {
            value: filter.value,
            mask: filter.mask,
            kind: filter.kind,
            device: filter.device,
            port: filter.port,
            qp_id: filter.qp_id,
            veto: veto.transpose()?.map(|it| Veto::Custom(it)),
            once: filter.once,
        };
        Ok(station.channel.add_filter(filter).map_err(of_channel)?.0)
    }

    fn remove_filter(&self, channel: u64, filter: u64, purge: bool) -> Result {
        let removed = self
            .station(channel)?
            .channel
            .remove_filter(MadFilterId(filter), purge);
        removed.map_err(kernel_error)
    }

    fn send(&self, channel: u64, mad: &abi::rgni_mad, timeout_ms: u32) -> Result {
        let mut mad = convert_mad::mad(mad)?;
        mad.datagram.from.address = self.station(channel)?.address;
        let deadline = (timeout_ms != 0).then(|| now().after(Span::millis(timeout_ms.into())));
        self.mad_sender.send(mad, deadline)
    }

    fn inject(&self, channel: u64, mad: &abi::rgni_mad) -> Result<u32> {
        let mut mad = convert_mad::mad(mad)?;
        let station = self.station(channel)?;
        mad.datagram.from.address = station.address;
        let (kind, place) = (MadKind::Internal, station.place);
        Ok(station
            .channel
            .inject(&MadRecord { kind, place, mad })
            .copies)
    }

    fn receive(&self, channel: u64, deadline_us: u64) -> Result<abi::rgni_record> {
        let record = self.station(channel)?.receive(Instant(deadline_us))?;
        Ok(convert_mad::record(&record))
    }

    fn counters(&self, channel: u64) -> Result<abi::rgni_channel_counters> {
        self.station(channel)?
            .channel
            .counters()
            .map(convert_mad::counters)
            .map_err(of_channel)
    }
}
