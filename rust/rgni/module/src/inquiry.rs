// SPDX-License-Identifier: GPL-2.0

//! `/dev/rgni`, through which the operator's tool asks another node about itself.
//!
//! A command is `ping` or `info`, our address, the peer's, and the milliseconds to wait. A reply
//! has a name and a value on each line.

use core::fmt::Write;
use core::net::Ipv4Addr;

use kernel::prelude::*;
use kernel::sync::Arc;
use rgni_base::errno::{EBADMSG, EOPNOTSUPP};
use rgni_base::{noio, random_u64};
use rgni_control::Inquiry;
use rgni_hal::{Address, Destination};
use rgni_mad::envelope::{GET, GET_RESPONSE, INFO, PING};
use rgni_mad::{MadFilter, MadHeader, MadPacket};
use rgni_util::Span;
use rgni_verbs::kernel_error;
use rgni_wire::status::Vitals;

use crate::channels::Station;
use crate::node::Node;
use crate::now;

pub(crate) struct Desk(pub(crate) Arc<Node>);

impl rgni_command::CommandService for Desk {
    fn open(&self) -> Result<Arc<dyn rgni_command::CommandSession>> {
        Ok(Arc::new(Self(self.0.clone()), GFP_KERNEL)?)
    }
}

impl rgni_command::CommandSession for Desk {
    fn call(&self, command: &str, reply: &mut dyn Write) -> Result {
        let inquiry = Inquiry::parse(command).ok_or(EINVAL)?;
        let question = question(&inquiry).ok_or(EINVAL)?;
        let patience = Span::millis(inquiry.patience_ms.into());
        let (answer, took) = noio::scope(|| self.ask(question, patience))?;
        if answer.header.status() != 0 {
            return Err(EOPNOTSUPP);
        }
        let (vitals, counters) = Vitals::parse(answer.datagram.payload()).map_err(|_| EBADMSG)?;
        let [major, minor, patch] = vitals.release;
        writeln!(
            reply,
            "round_trip_us {}\nrelease {major}.{minor}.{patch}",
            took.0
        )?;
        writeln!(
            reply,
            "oldest_version {}\nversion {}",
            vitals.oldest, vitals.newest
        )?;
        writeln!(
            reply,
            "incarnation {:#018x}\nuptime {}",
            vitals.incarnation, vitals.uptime
        )?;
        writeln!(reply, "quiesce_left_ms {}", vitals.pause)?;
        for (name, value) in counters {
            writeln!(reply, "counter.{name} {value}")?;
        }
        Ok(())
    }
}

impl Desk {
    fn ask(&self, mut question: MadPacket, patience: Span) -> Result<(MadPacket, Span)> {
        let (node, tid) = (&self.0, random_u64() as u32);
        let station = Station::open(
            node.verbs(),
            "inquiry",
            question.datagram.from.address,
            1,
            1,
        )?;
        let filter = MadFilter::of(GET_RESPONSE, question.header.attribute()).with_tid(tid);
        station.channel.add_filter(filter).map_err(kernel_error)?;
        question.header = question.header.with_tid(tid.into());
        let asked = now();
        node.channels.mad_sender.send(question, None)?;
        let answer = station.receive(asked.after(patience))?;
        Ok((answer.mad, now().since(asked)))
    }
}

fn question(inquiry: &Inquiry) -> Option<MadPacket> {
    let end = |address: Ipv4Addr| Destination {
        address: Address(address.into()),
        service: 0,
    };
    let attribute = if inquiry.wants_counters { INFO } else { PING };
    let header = MadHeader::default()
        .with_method(GET)
        .with_attribute(attribute);
    MadPacket::new(header, end(inquiry.from), end(inquiry.to), &[])
}
