// SPDX-License-Identifier: GPL-2.0

//! The simulated [`Hal`], and the rules that it holds its caller to.

use crate::device::{Device, Hold, Mapping, Operation, Request, SimQp, Window};
use crate::requester::packets_for;
use crate::verbs::ControlVerb;
use crate::world::{Action, Place, World, PSN_MASK};
use crate::{host, Buffer, Dice, Network, Pages, Sim};
use rgni_hal::{
    Atomicity, Connection, Datagram, Destination, Direction, Hal, HalEvent, Limits, MappingId,
    MrId, Priority, QpEvent, QpId, Rdma, Remote, Work, DATAGRAM_SIZE,
};
use rgni_util::{Error, Id, Payload, Result, Span, Unaccepted};

/// An open back end of a [`Network`].
pub struct SimHal {
    pub(crate) network: Network,
    pub(crate) id: Id,
}

fn require(condition: bool, otherwise: Error) -> Result {
    condition.then_some(()).ok_or(otherwise)
}

impl SimHal {
    /// Runs a call, and fails the test if the caller is to blame for its error.
    #[track_caller]
    fn call<T>(&self, call: impl FnOnce(&mut World, Id) -> Result<T>) -> Result<T> {
        let mut world = self.network.0.borrow_mut();
        let result = call(&mut world, self.id);
        if let Err(error) = result {
            if matches!(
                error,
                Error::NoMatch | Error::InvalidArgument | Error::InvalidState
            ) {
                world.stats.breaches += 1;
                assert!(world.lenient, "breach of the hal's rules: {error:?}");
            }
        }
        result
    }

    #[track_caller]
    fn with<T>(&self, call: impl FnOnce(&mut Device) -> Result<T>) -> Result<T> {
        self.call(|world, id| call(world.devices.get(id)?))
    }

    fn add_qp(&self, owner: u64) -> Result<Place> {
        self.call(|world, device| {
            host::allocate(0)?;
            let serial = world.serial();
            let qp = SimQp {
                owner,
                ..Default::default()
            };
            let qp_id = world.devices.get(device)?.qps.insert(serial, qp);
            Ok(Place { device, qp_id })
        })
    }

    /// Creates a QP without delay or event, and returns its number too.
    pub fn create_qp_now(&mut self) -> Result<(QpId, u32)> {
        let place = self.add_qp(0)?;
        let (number, _) = self.call(|world, _| world.create_qp(place))?;
        Ok((QpId(place.qp_id), number))
    }

    /// Connects such a QP, likewise.
    pub fn connect_now(&mut self, QpId(qp_id): QpId, connection: &Connection) -> Result {
        self.call(|world, device| {
            let qp = world.devices.get(device)?.qps.get(qp_id)?;
            (qp.wanted, qp.reported) = (Some(*connection), Some(QpEvent::Connected));
            world.connect_qp(Place { device, qp_id })
        })
    }

    /// Creates an MR, likewise.
    pub fn create_mr_now(&mut self) -> Result<MrId> {
        self.call(World::create_mr)
    }
}

impl Device {
    fn local_bytes(&mut self, rdma: &Rdma, direction: Direction) -> Result<crate::payload::Dma> {
        let most = match direction {
            Direction::ToDevice => self.limits.write_sges,
            Direction::FromDevice => self.limits.read_sges,
        };
        let mapping = self.mappings.get(rdma.mapping.0)?;
        let allowed = mapping.direction == direction && (1..=most).contains(&rdma.count);
        require(allowed, Error::InvalidArgument)?;
        let (first, count) = (rdma.first as usize, rdma.count as usize);
        let segments = mapping.segments.get(first..first + count);
        let len = segments.ok_or(Error::InvalidArgument)?.iter().sum();
        let offset = mapping.segments[..first].iter().sum();
        Ok(mapping.dma.part(offset, len))
    }

    /// Checks work, and translates it unless it has a buffer.
    fn vet(&mut self, id: QpId, work: &Work<Buffer>) -> Result<Option<Operation>> {
        let qp_id = self.live_qp(id)?;
        require(
            qp_id.reported == Some(QpEvent::Connected),
            Error::InvalidState,
        )?;
        let connection = qp_id.connection.ok_or(Error::InvalidState)?;
        let room = qp_id.unreported < self.limits.send_depth;
        let operation = match work {
            Work::Send { buffer, len, .. } => {
                require(*len as usize <= buffer.len(), Error::InvalidArgument)?;
                None
            }
            Work::Write(rdma) => {
                let source = self.local_bytes(rdma, Direction::ToDevice)?;
                Some(Operation::Write(source, rdma.remote))
            }
            Work::Read(rdma) => {
                require(connection.reads > 0, Error::InvalidState)?;
                let sink = self.local_bytes(rdma, Direction::FromDevice)?;
                Some(Operation::Read(sink, rdma.remote))
            }
            Work::Atomic { word, verb } => {
                let able = self.limits.atomics != Atomicity::None && connection.reads > 0;
                require(able && word.address % 8 == 0, Error::InvalidArgument)?;
                Some(Operation::Atomic(0, *word, *verb))
            }
            Work::Register(mr_id) if self.live_mr(*mr_id)?.words.is_some() => {
                Some(Operation::OpenWords(*mr_id))
            }
            Work::Register(mr_id) | Work::Invalidate(mr_id) => {
                let able = self.limits.local_invalidate || matches!(work, Work::Register(_));
                assert!(able, "the device cannot invalidate its own keys");
                let bound = self.regions.get(mr_id.0)?.bound.clone();
                let (_, window) = bound.ok_or(Error::InvalidState)?;
                Some(match work {
                    Work::Register(_) => Operation::Register(*mr_id, Some(window)),
                    _ => Operation::Invalidate(*mr_id, window.remote.key),
                })
            }
        };
        let room = room && self.unreported < self.limits.work;
        require(room, Error::NoResource)?;
        Ok(operation)
    }

    fn enqueue(&mut self, id: QpId, mut request: Request) -> Result {
        match request.hold {
            Hold::Nothing | Hold::Destroyed(_) => {}
            Hold::Mapping(mapping) => self.mappings.get(mapping.0)?.users += 1,
            Hold::Registering(mr_id) | Hold::Invalidating(mr_id) => {
                self.regions.get(mr_id.0)?.users.push(id);
            }
        }
        let qp_id = self.qps.get(id.0)?;
        let first = qp_id.posted;
        if matches!(request.hold, Hold::Nothing | Hold::Mapping(_)) {
            let mtu = qp_id.connection.ok_or(Error::InvalidState)?.mtu;
            qp_id.posted += packets_for(request.len, mtu);
        }
        request.packets = first..qp_id.posted;
        // Most QPs of a large network never have a second.
        if qp_id.requests.is_empty() {
            qp_id.requests.reserve_exact(1);
        }
        qp_id.requests.push_back(request);
        qp_id.unreported += 1;
        self.unreported += 1;
        Ok(())
    }
}

impl Hal for SimHal {
    type Platform = Sim;

    fn limits(&self) -> Limits {
        self.with(|device| Ok(device.limits)).expect("it is open")
    }

    fn send_datagram(&mut self, to: Destination, payload: &[u8], _: Priority) -> Result {
        self.call(|world, id| {
            require(payload.len() <= DATAGRAM_SIZE, Error::InvalidArgument)?;
            let mut datagram = Datagram {
                from: world.devices.get(id)?.local,
                to,
                len: payload.len() as u8,
                bytes: [0; DATAGRAM_SIZE],
            };
            datagram.bytes[..payload.len()].copy_from_slice(payload);
            world.send_datagram(datagram);
            Ok(())
        })
    }

    fn receive_datagram(&mut self) -> Option<Datagram> {
        self.network.0.borrow_mut().take_datagram(self.id)
    }

    fn create_qp(&mut self, owner: u64) -> Result<QpId> {
        let Place { device, qp_id } = self.add_qp(owner)?;
        let mut world = self.network.0.borrow_mut();
        world.start_verb(device, ControlVerb::CreateQp(qp_id));
        Ok(QpId(qp_id))
    }

    fn connect(&mut self, qp: QpId, connection: &Connection) -> Result {
        self.call(|world, id| {
            let device = world.devices.get(id)?;
            let created = matches!(device.live_qp(qp)?.reported, Some(QpEvent::Created { .. }));
            require(created, Error::InvalidState)?;
            let valid = connection.mtu.is_power_of_two()
                && (256..=world.ports[&device.local.address].mtu).contains(&connection.mtu)
                && connection.reads <= device.limits.reads
                && (connection.number | connection.send_psn | connection.receive_psn) <= PSN_MASK;
            require(valid, Error::InvalidArgument)?;
            device.live_qp(qp)?.wanted = Some(*connection);
            let place = Place {
                device: id,
                qp_id: qp.0,
            };
            world.follow_route(place, false);
            Ok(())
        })
    }

    fn destroy_qp(&mut self, qp: QpId) {
        let _counted = self.call(|world, id| {
            world.devices.get(id)?.doom_qp(qp)?;
            world.start_verb(id, ControlVerb::DestroyQp(qp.0));
            Ok(())
        });
    }

    fn post_receive(&mut self, mut buffer: Buffer) -> Result<(), Unaccepted<Buffer>> {
        buffer.map(self.id, Direction::FromDevice);
        let mut buffer = Some(buffer);
        let result = self.with(|device| {
            require(device.lent < device.limits.receives, Error::NoResource)?;
            device.receives.extend(buffer.take());
            device.lent += 1;
            Ok(())
        });
        result.map_err(|error| Unaccepted(error, buffer.expect("it was not taken")))
    }

    fn map(
        &mut self,
        payload: Pages,
        offset: u32,
        len: u32,
        direction: Direction,
    ) -> Result<MappingId, Unaccepted<Pages>> {
        let mut payload = Some(payload);
        let result = self.call(|world, id| {
            let serial = world.serial();
            let device = world.devices.get(id)?;
            let pages = payload.as_ref().expect("it was not taken");
            let inside = (offset.checked_add(len)).is_some_and(|end| end <= pages.size());
            require(len > 0 && inside, Error::InvalidArgument)?;
            let fragments = pages.fragments_of(offset, len);
            let count = fragments.len() as u32;
            require(count <= device.limits.fragments, Error::InvalidArgument)?;
            host::allocate(0)?;

            let mut segments = vec![fragments[0].len];
            let mut registrable = count <= device.limits.mr_pages;
            for pair in fragments.windows(2) {
                let adjoin = pair[0].ends_page && pair[1].starts_page;
                registrable &= adjoin;
                match segments.last_mut() {
                    Some(last) if adjoin && world.random.chance(25) => *last += pair[1].len,
                    _ => segments.push(pair[1].len),
                }
            }
            let (mut bindable, share) = (len, world.weather.bounced);
            if count > 1 && share > 0 && world.random.chance(share) {
                let whole = 1 + world.random.below(u64::from(count) - 1) as usize;
                bindable = fragments[..whole].iter().map(|it| it.len).sum();
                registrable = false;
            }
            let mapping = Mapping {
                dma: pages.map(offset, len),
                payload: payload.take().expect("it was not taken"),
                direction,
                segments,
                registrable,
                bindable,
                users: 0,
            };
            Ok(MappingId(device.mappings.insert(serial, mapping)))
        });
        result.map_err(|error| Unaccepted(error, payload.expect("it was not taken")))
    }

    fn sge_len(&self, mapping: MappingId, segment: u32) -> Option<u32> {
        let len = self.with(|device| {
            let segments = &device.mappings.get(mapping.0)?.segments;
            Ok(segments.get(segment as usize).copied())
        });
        len.ok()?
    }

    fn bindable_len(&mut self, mapping: MappingId) -> Result<u32> {
        self.with(|device| Ok(device.mappings.get(mapping.0)?.bindable))
    }

    fn unmap(&mut self, mapping: MappingId) -> Result<Pages> {
        self.with(|device| {
            let idle = device.mappings.get(mapping.0)?.users == 0;
            require(idle, Error::InvalidState)?;
            let payload = device.mappings.remove(mapping.0)?.payload;
            payload.unmap();
            Ok(payload)
        })
    }

    fn create_mr(&mut self) -> Result {
        self.call(|world, id| {
            world.start_verb(id, ControlVerb::CreateMr);
            Ok(())
        })
    }

    fn bind_mr(&mut self, mr_id: MrId, id: MappingId) -> Result<Remote> {
        self.call(|world, device| {
            let key = world.serial();
            let device = world.devices.get(device)?;
            let mr_id = device.regions.get(mr_id.0)?;
            let mapping = device.mappings.get(id.0)?;
            require(mr_id.is_unbound(), Error::InvalidState)?;
            require(mapping.registrable, Error::InvalidArgument)?;
            let address = (u64::from(key) << 32) | mapping.dma.offset_in_page();
            let remote = Remote { address, key };
            let window = Window {
                remote,
                dma: mapping.dma.clone(),
                direction: mapping.direction,
            };
            mr_id.bound = Some((id, window));
            mapping.users += 1;
            Ok(remote)
        })
    }

    fn bind_words(&mut self, mr_id: MrId) -> Result<Remote> {
        self.call(|world, device| {
            let key = world.serial();
            let device = world.devices.get(device)?;
            let able = device.limits.atomics != Atomicity::None && device.limits.words > 0;
            let mr_id = device.regions.get(mr_id.0)?;
            require(able && mr_id.is_unbound(), Error::InvalidState)?;
            let address = u64::from(key) << 32;
            Ok(mr_id.words.insert((Remote { address, key }, false)).0)
        })
    }

    fn swap_word(&self, index: u32, expected: u64, new: u64) -> Option<u64> {
        let old = self.with(|device| {
            let safe = device.limits.atomics != Atomicity::Device;
            let word = device.words.get(index as usize).filter(|_| safe);
            Ok(word
                .map(|word| word.replace([word.get(), new][usize::from(word.get() == expected)])))
        });
        old.ok()?
    }

    fn destroy_mr(&mut self, mr_id: MrId, token: u64) -> Result {
        self.call(|world, id| {
            let mr = world.devices.get(id)?.live_mr(mr_id)?;
            require(mr.users.is_empty(), Error::InvalidState)?;
            mr.dying = Some(token);
            world.start_verb(id, ControlVerb::DestroyMr(mr_id.0));
            Ok(())
        })
    }

    fn post(
        &mut self,
        qp_id: QpId,
        token: u64,
        work: Work<Buffer>,
    ) -> Result<(), Unaccepted<Work<Buffer>>> {
        let vetted = match self.with(|device| device.vet(qp_id, &work)) {
            Ok(vetted) => vetted,
            Err(error) => return Err(Unaccepted(error, work)),
        };
        let world = &mut *self.network.0.borrow_mut();
        let device = world.devices.get(self.id).expect("it is open");
        let (hold, len) = match (&work, &vetted) {
            (Work::Send { len, .. }, _) => {
                world.stats.sends += 1;
                (Hold::Nothing, *len)
            }
            (Work::Write(rdma), Some(Operation::Write(dma, _))) => {
                world.stats.writes += 1;
                (Hold::Mapping(rdma.mapping), dma.len)
            }
            (Work::Read(rdma), Some(Operation::Read(dma, _))) => {
                world.stats.reads += 1;
                (Hold::Mapping(rdma.mapping), dma.len)
            }
            (Work::Atomic { .. }, _) => {
                world.stats.atomics += 1;
                (Hold::Nothing, 8)
            }
            (Work::Register(mr_id), _) => (Hold::Registering(*mr_id), 0),
            (Work::Invalidate(mr_id), _) => {
                world.stats.local_invalidations += 1;
                (Hold::Invalidating(*mr_id), 0)
            }
            _ => unreachable!("work keeps its kind"),
        };
        let operation = match work {
            Work::Send {
                mut buffer,
                invalidate,
                ..
            } => {
                let mut message = buffer[..len as usize].to_vec();
                buffer.shrink(len as usize);
                buffer.map(self.id, Direction::ToDevice);
                if let Some(tamper) = &mut world.tamper {
                    tamper(device.local.address, &mut message);
                }
                Operation::Send(buffer, message, invalidate)
            }
            _ => vetted.expect("it has no buffer"),
        };
        let request = Request {
            token,
            operation,
            hold,
            len,
            packets: 0..0,
            rung: false,
            signalled: false,
            started: false,
        };
        device.enqueue(qp_id, request).expect("it was vetted");
        Ok(())
    }

    fn ring(&mut self, qp_id: QpId) {
        let _counted = self.call(|world, device| {
            let place = Place {
                device,
                qp_id: qp_id.0,
            };
            let requests = &mut world.devices.get(device)?.live_qp(qp_id)?.requests;
            if let Some(last) = requests.back_mut().filter(|last| !last.rung) {
                last.signalled = true;
                requests.iter_mut().for_each(|work| work.rung = true);
                world.stats.doorbells += 1;
                world.schedule(Span(1), Action::Start(place));
            }
            Ok(())
        });
    }

    fn finish_destroying(&mut self) {
        let mut world = self.network.0.borrow_mut();
        let device = world.devices.get(self.id).expect("it is open");
        for id in Vec::from_iter(
            device
                .qps
                .iter()
                .filter(|(_, qp)| qp.dying)
                .map(|(id, _)| id),
        ) {
            device.destroy_qp(QpId(id)).expect("it was just found");
        }
        for id in Vec::from_iter(device.regions.iter().map(|(id, _)| id)) {
            // Those that are not being destroyed are left alone.
            let _ = device.destroy_mr(MrId(id));
        }
    }

    fn poll(&mut self) -> Option<HalEvent<Buffer>> {
        self.with(|device| Ok(device.poll())).ok()?
    }
}

impl Drop for SimHal {
    fn drop(&mut self) {
        let mut world = self.network.0.borrow_mut();
        if let Ok(device) = world.devices.remove(self.id) {
            device.take_wake_up();
            (world.port(device.local.address).devices).retain(|id| *id != self.id);
            (device.mappings.iter()).for_each(|(_, mapping)| mapping.payload.unmap());
        }
    }
}
