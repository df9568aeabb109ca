// SPDX-License-Identifier: GPL-2.0

//! The control verbs of the simulated adapter. Each takes a while, and they end in any order.

use crate::device::{Hold, MrSlot};
use crate::world::{Action, Place, World};
use crate::{host, Sim};
use rgni_hal::{Failure, HalEvent, MrId, QpEvent, QpId};
use rgni_util::{Error, Fault, Id, Platform, Result, Span};

/// What [`Fault::SlowVerbs`] adds. Such verbs take turns, as in an adapter's firmware.
const SLOW: Span = Span::millis(10);

#[derive(Clone, Copy)]
pub(crate) enum ControlVerb {
    CreateQp(Id),
    ConnectQp(Id),
    DestroyQp(Id),
    CreateMr,
    DestroyMr(Id),
}

impl World {
    pub(crate) fn start_verb(&mut self, device: Id, verb: ControlVerb) {
        let mut delay = Span(1 + self.random.below(self.weather.verb_delay.0));
        if Sim::fault(Fault::SlowVerbs) {
            let busy = &mut self.devices.get(device).expect("it is open").busy_until;
            *busy = self.now.max(*busy).after(SLOW);
            delay = delay.plus(busy.since(self.now));
        }
        self.schedule(delay, Action::Verb(device, verb));
    }

    pub(crate) fn finish_verb(&mut self, id: Id, verb: ControlVerb) -> Option<()> {
        self.devices.get(id).ok()?;
        let place = |qp_id| Place { device: id, qp_id };
        let (qp, made) = match verb {
            ControlVerb::CreateQp(qp) => {
                let created = self.create_qp(place(qp));
                (
                    qp,
                    created.map(|(number, mtu)| QpEvent::Created { number, mtu }),
                )
            }
            ControlVerb::ConnectQp(qp) => {
                (qp, self.connect_qp(place(qp)).map(|()| QpEvent::Connected))
            }
            ControlVerb::DestroyQp(qp) => {
                return self.devices.get(id).ok()?.destroy_qp(QpId(qp)).ok()
            }
            ControlVerb::DestroyMr(mr) => {
                return self.devices.get(id).ok()?.destroy_mr(MrId(mr)).ok()
            }
            ControlVerb::CreateMr => {
                let event = HalEvent::MrCreated(self.create_mr(id));
                self.devices.get(id).ok()?.report(event, Hold::Nothing);
                return Some(());
            }
        };
        let event = made.unwrap_or(QpEvent::Failed(Failure::Local));
        self.devices.get(id).ok()?.report_qp(qp, event);
        Some(())
    }

    /// Returns the QP's number and the MTU.
    pub(crate) fn create_qp(&mut self, place: Place) -> Result<(u32, u16)> {
        let device = self.devices.get(place.device)?;
        let qp = device.qps.get(place.qp_id)?;
        host::allocate(0)?;
        let port = self.ports.get_mut(&device.local.address);
        let port = port
            .filter(|_| device.lost.is_none())
            .ok_or(Error::Device)?;
        port.last_number += 1;
        qp.number = port.last_number;
        device.by_number.insert(qp.number, place.qp_id);
        Ok((qp.number, port.mtu))
    }

    pub(crate) fn connect_qp(&mut self, place: Place) -> Result {
        let device = self.devices.get(place.device)?;
        let qp = device.qps.get(place.qp_id)?;
        let connection = qp
            .wanted
            .filter(|_| device.lost.is_none())
            .ok_or(Error::Device)?;
        (qp.connection, qp.expected_psn) = (Some(connection), connection.receive_psn);
        Ok(())
    }

    pub(crate) fn create_mr(&mut self, device: Id) -> Result<MrId> {
        host::allocate(0)?;
        let serial = self.serial();
        let device = self.devices.get(device)?;
        match device.lost {
            Some(_) => Err(Error::Device),
            None => Ok(MrId(device.regions.insert(serial, MrSlot::default()))),
        }
    }

    /// Connects a QP if the route to its peer is known, or can be found by `looking`.
    pub(crate) fn follow_route(&mut self, place: Place, looking: bool) -> Option<()> {
        let peer = self.qp_id(place).filter(|qp| !qp.routed)?.wanted?.peer;
        let local = self.devices.get(place.device).ok()?.local.address;
        let found = looking && self.reaches(local, peer) && self.reaches(peer, local);
        let routes = &mut self.devices.get(place.device).ok()?.routes;
        routes.extend(found.then_some(peer));
        if routes.contains(&peer) {
            self.qp_id(place)?.routed = true;
            self.start_verb(place.device, ControlVerb::ConnectQp(place.qp_id));
        } else if !looking {
            let delay = Span(1 + self.random.below(self.weather.route_delay.0));
            self.schedule(delay, Action::Route(place));
        }
        Some(())
    }
}
