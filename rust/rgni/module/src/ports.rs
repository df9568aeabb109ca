// SPDX-License-Identifier: GPL-2.0

//! The node's RDMA ports: listing them, and finding the one that a client means.

use kernel::prelude::*;
use kernel::seq_file::SeqFile;
use rgni_hal::{Address, Atomicity};
use rgni_server::{ports, RawConfig};
use rgni_verbs::{IbClient, LinkLayer, NetAddress, OpenError, PortInfo, Survey};

use crate::config::Name;

/// A port that cannot be asked is left out.
fn all(verbs: &IbClient) -> impl Iterator<Item = Survey> + '_ {
    let ports = (0..u32::MAX).map(|index| verbs.port_at(index));
    ports.take_while(|it| !matches!(it, Err(ENOENT))).flatten()
}

/// Fills in the address and the network interface where `asked` leaves them open.
pub(crate) fn locate(
    verbs: &IbClient,
    name: &Name,
    asked: &RawConfig<'_>,
) -> Result<(NetAddress, PortInfo)> {
    let name = name.as_str();
    let is_meant = |device: &[u8], port| {
        asked.device.map_or(true, |it| it.to_bytes() == device) && [0, port].contains(&asked.port)
    };
    let address = match (Address(asked.address), asked.device) {
        (Address(0), Some(_)) => all(verbs)
            .filter(|it| is_meant(it.device.as_bytes(), it.place.port))
            .find_map(|it| it.address())
            .ok_or(ENODEV)
            .inspect_err(|_| {
                pr_err!("{name}: no such port has an IPv4 address; see `rgni devices`\n")
            })?,
        (address, _) => address,
    };
    let find = || {
        let interface = match asked.ifindex {
            0 => NetAddress::with_address(address)?,
            ifindex => NetAddress { ifindex, address },
        };
        Ok::<_, OpenError>((interface, verbs.find(interface)?))
    };
    let (interface, port) =
        find().inspect_err(|it| pr_err!("{name}: {}\n", format_args!("{it}")))?;
    let (device, number) = (port.device, port.place.port);
    if !is_meant(device.as_bytes(), number) {
        pr_err!(
            "{name}: {}, not on the one that was named\n",
            format_args!("{address} is on port {number} of {device}")
        );
        return Err(ENODEV);
    }
    Ok((interface, port))
}

/// The port that has the address now. An interface that is made anew gets another index.
///
/// The interface on which it was `opened` comes first, among those that are equally fit.
pub(crate) fn follow(verbs: &IbClient, opened: NetAddress) -> Result<PortInfo, OpenError> {
    let mut best = verbs.find(opened);
    let mut others = verbs.find_others(opened);
    while fitness(best.map(|port| port.up)) != Fitness::Settled {
        let Some(other) = others.next() else { break };
        if fitness(other.map(|port| port.up)) > fitness(best.map(|port| port.up)) {
            best = other;
        }
    }
    best
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    LacksAddress,
    Unusable,
    Down,
    /// It is up, or there was no memory to tell, so no other may be preferred.
    Settled,
}

fn fitness(up: Result<bool, OpenError>) -> Fitness {
    match up {
        Ok(true) | Err(OpenError::Failed(ENOMEM)) => Fitness::Settled,
        Ok(false) => Fitness::Down,
        Err(OpenError::NoInterface | OpenError::NoAddress) => Fitness::LacksAddress,
        Err(_) => Fitness::Unusable,
    }
}

pub(crate) fn to_c(port: &Survey) -> rgni_server::Port {
    let mut device = [0; 64];
    let name = port.device.as_bytes();
    device
        .iter_mut()
        .take(63)
        .zip(name)
        .for_each(|(to, from)| *to = *from);
    rgni_server::Port {
        device,
        index: port.place.device,
        port: port.place.port,
        link_layer: match port.link_layer {
            LinkLayer::InfiniBand => ports::INFINIBAND,
            LinkLayer::Roce => ports::ROCE,
            LinkLayer::Iwarp => ports::IWARP,
        },
        active: port.active,
        usable: port.unusable.is_none(),
        rate_mbps: port.rate_mbps,
        mtu: port.mtu.into(),
        lid: port.lid,
        gid: port.gid.octets(),
        address: port.address().unwrap_or_default().0,
        pkeys: port.pkeys,
        numa_node: node_number(port.node),
        max_qp: port.max_qp,
        max_qp_wr: port.max_qp_wr,
        max_cqe: port.max_cqe,
        max_mr: port.max_mr,
        max_sge: port.max_sge,
        atomics: match port.atomics {
            Atomicity::None => ports::ATOMICS_NONE,
            Atomicity::Device => ports::ATOMICS_DEVICE,
            Atomicity::Global => ports::ATOMICS_GLOBAL,
        },
    }
}

/// As the kernel has it: -1 for none.
pub(crate) fn node_number(node: Option<u32>) -> i32 {
    node.and_then(|node| node.try_into().ok()).unwrap_or(-1)
}

/// Prints a record for each port.
pub(crate) fn report(verbs: &IbClient, file: &SeqFile) {
    let print = |text: core::fmt::Arguments<'_>| file.call_printf(text);
    for port in all(verbs) {
        let link_layer = match port.link_layer {
            LinkLayer::InfiniBand => "infiniband",
            LinkLayer::Roce => "roce",
            LinkLayer::Iwarp => "iwarp",
        };
        let atomics = match port.atomics {
            Atomicity::None => "none",
            Atomicity::Device => "device",
            Atomicity::Global => "global",
        };
        let (state, gid) = (if port.active { "active" } else { "down" }, port.gid);
        print(format_args!(
            "port device=\"{}\" state={state} gid={gid}",
            port.device
        ));
        print(format_args!(" link_layer={link_layer} atomics={atomics}"));
        for (key, value) in [
            ("index", port.place.device),
            ("port", port.place.port),
            ("rate_mbps", port.rate_mbps),
            ("mtu", port.mtu.into()),
            ("lid", port.lid),
            ("max_qp", port.max_qp),
            ("max_qp_wr", port.max_qp_wr),
            ("max_cqe", port.max_cqe),
            ("max_mr", port.max_mr),
            ("max_sge", port.max_sge),
        ] {
            print(format_args!(" {key}={value}"));
        }
        print(format_args!(" pkeys=\""));
        for (index, pkey) in port.pkeys.iter().take_while(|&&it| it != 0).enumerate() {
            print(format_args!(
                "{}{pkey:#06x}",
                if index == 0 { "" } else { " " }
            ));
        }
        print(format_args!("\""));
        port.node
            .inspect(|it| print(format_args!(" numa_node={it}")));
        port.address()
            .inspect(|it| print(format_args!(" address={it}")));
        port.unusable
            .inspect(|it| print(format_args!(" unusable=\"{it}\"")));
        print(format_args!("\n"));
    }
}

#[cfg(rgni_kunit)]
#[kunit_tests(rgni_ports)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_followed_from_an_index_that_lost_it() -> Result {
        let (verbs, address) = (IbClient::register()?, Address(0xc000_0201));
        let holder = NetAddress::with_address(address)?;
        for ifindex in [holder.ifindex, 1, i32::MAX] {
            let port = follow(&verbs, NetAddress { ifindex, address })?;
            assert!(port.up && port.interface == holder);
        }
        let address = Address(address.0 + 99);
        let lost = follow(&verbs, NetAddress { address, ..holder });
        assert!(lost.err() == Some(OpenError::NoAddress));
        Ok(())
    }
}
