// SPDX-License-Identifier: GPL-2.0

//! Paths, and on InfiniBand who is asked for them. A RoCE port plays that part.

use super::device::{join, post_receive, send, two_hals, until, TestHal};
use super::fixture::{TestPort, ADDRESS};
use crate::{port::IbPort, HalOptions};
use core::task::Poll;
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use rgni_base::waker::EventMask;
use rgni_hal::{Destination, Hal, Priority};
use rgni_ib::{
    testing::AsInfiniBand, Lookup, MadAgent, MadClass, MadHandler, MadSource, Origin, Path,
};
use rgni_mad::envelope;

/// A method that the module's own agent leaves free.
const TRAP: u8 = 5;

fn origin(port: &TestPort) -> Result<Origin> {
    Ok(IbPort::find(port.client.registry(), port.interface)?.origin())
}

fn look_up(port: &TestPort, origin: &Origin) -> Result<(Path, Lookup)> {
    let events = EventMask::new(port.waker.clone())?;
    let lookup = Lookup::start(origin, ADDRESS.0.into(), (500, 500), events)?;
    let path = until(|| match lookup.poll() {
        Poll::Ready(path) => Some(path),
        Poll::Pending => None,
    })??;
    Ok((path, lookup))
}

/// Returns once `to`, which has that service, has received the datagram.
fn call(from: &mut TestHal, to: &mut TestHal, service: u32) -> Result {
    let address = ADDRESS;
    let sent = from.send_datagram(Destination { address, service }, b"x", Priority::Normal);
    sent.map_err(|_| EIO)?;
    until(|| {
        while from.poll().is_some() {}
        to.receive_datagram().map(drop)
    })
}

/// Tries made-up claims on a real arrival. The count is that of the right results.
struct Examiner(Origin, Arc<Atomic<u32>>);

impl MadHandler for Examiner {
    fn receive(&self, _: &[u8; envelope::SIZE], source: &MadSource<'_>) {
        let back = |port, interface_pkey, pkey, capacity| {
            let origin = Origin {
                port,
                interface_pkey,
                pkey,
                ..self.0.clone()
            };
            Path::back(&origin, source, capacity)
        };
        let capacity = |path: Result<Path>| path.map(|it| it.capacity());
        let ends_alike = |one, other| {
            let both = back(1, 0xffff, None, one)
                .ok()
                .zip(back(1, 0xffff, None, other).ok());
            both.map(|(one, other)| one.ends_like(&other))
        };
        let results = [
            capacity(back(1, 0xffff, None, [3, 16])) == Ok([3, 16]),
            capacity(back(1, 0x8001, Some(0x7fff), [5, 200])) == Ok([5, 0]),
            capacity(back(1, 0xffff, None, [0, 0])) == Err(EINVAL),
            capacity(back(1, 0xffff, None, [6, 16])) == Err(EINVAL),
            capacity(back(1, 0x8001, None, [3, 16])) == Err(EACCES),
            capacity(back(1, 0xffff, Some(0x8001), [3, 16])) == Err(EACCES),
            capacity(back(2, 0xffff, None, [3, 16])) == Err(ENODEV),
            ends_alike([3, 16], [3, 16]) == Some(true),
            ends_alike([3, 16], [3, 7]) == Some(false),
            ends_alike([3, 16], [4, 16]) == Some(false),
        ];
        let right = results.iter().take_while(|&&it| it).count();
        self.1.store(right as u32, Relaxed);
    }
}

#[kernel::macros::kunit_tests(rgni_verbs_paths)]
mod cases {
    use super::*;

    #[test]
    fn a_path_is_asked_for_with_all_that_was_set() -> Result {
        let port = TestPort::new()?;
        let options = HalOptions {
            tos: Some(0x68),
            service_level: Some(5),
            pkey: Some(0x7fff),
            service_port: 987,
            ..port.options(1)
        };
        let origin = options.origin(&IbPort::find(port.client.registry(), port.interface)?);
        let (path, lookup) = look_up(&port, &origin)?;
        let got = (path.service(), path.capacity(), lookup.question());
        drop((path, lookup, origin));
        // The service id is that of ko2iblnd's default port.
        assert!(got == ((5, 0x68), [0, 0], Some((0x0106_03db, 0xffff))));
        Ok(())
    }

    #[test]
    fn only_the_caller_asks_the_administrator() -> Result {
        let (port, fabric) = (TestPort::new()?, AsInfiniBand::begin());
        let options = HalOptions {
            service_level: Some(3),
            ..port.options(2)
        };
        let (mut client, mut server) =
            (port.open_with(&port.options(1))?, port.open_with(&options)?);
        call(&mut client, &mut server, 2)?;
        call(&mut server, &mut client, 1)?;
        let (_, qp) = join(&mut client, &mut server)?;
        post_receive(&mut client)?;
        let (sent, questions) = (send(&mut server, qp, 1)?, fabric.questions());
        let describe = |hal: &TestHal| {
            hal.path_to(ADDRESS)
                .map(|it| (it.capacity(), it.service().0))
        };
        let (there, back) = (describe(&client).ok_or(EIO)?, describe(&server));
        drop((client, server, fabric));
        assert!(sent.is_ok() && questions == 1);
        assert!(there.0 != [0, 0] && back == Some((there.0, 3)));
        Ok(())
    }

    #[test]
    fn on_roce_an_arrival_teaches_no_path() -> Result {
        let (mut client, mut server) = two_hals(&TestPort::new()?)?;
        // So the client claims a capacity.
        let fabric = AsInfiniBand::begin();
        call(&mut client, &mut server, 2)?;
        let learnt = server.path_to(ADDRESS).is_some();
        drop((client, server, fabric));
        assert!(!learnt);
        Ok(())
    }

    #[test]
    fn a_way_back_needs_an_mtu_and_our_partition() -> Result {
        let (port, right) = (
            TestPort::new()?,
            Arc::new(Atomic::new(u32::MAX), GFP_KERNEL)?,
        );
        let origin = origin(&port)?;
        let class = MadClass {
            class: envelope::CLASS,
            version: envelope::CLASS_VERSION,
            oui: envelope::OUI,
            methods: 1 << TRAP,
        };
        let examiner = Examiner(origin.clone(), right.clone());
        let agent = MadAgent::new(&origin.device, origin.port, &class, examiner)?;
        let sender = KBox::pin_init(
            crate::MadSender::new(&port.client, port.waker.clone()),
            GFP_KERNEL,
        )?;
        let own = port.options(0).destination();
        let header = rgni_mad::MadHeader::default().with_method(TRAP);
        sender.send(
            rgni_mad::MadPacket::new(header, own, own, &[]).ok_or(EINVAL)?,
            None,
        )?;
        let right = until(|| {
            sender.tend();
            Some(right.load(Relaxed)).filter(|&it| it != u32::MAX)
        });
        drop((sender, agent, origin));
        assert_eq!(right, Ok(10));
        Ok(())
    }
}
