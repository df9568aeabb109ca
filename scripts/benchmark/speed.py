# SPDX-License-Identifier: GPL-2.0
"""Rates of lnet_selftest over several LNDs, taken in turns."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from testlib import lnet, lst
from testlib.node import CommandError, Node


@dataclass(frozen=True)
class Workload:
    test: str
    unit: str
    # Which of lst.Rates counts.
    rate: str


WORKLOADS = {
    "ping": Workload(lst.PING, "RPCs/s", "messages"),
    "write-4k": Workload(lst.brw("write", "4k", None), "MiB/s", "write_mib"),
    "read-4k": Workload(lst.brw("read", "4k", None), "MiB/s", "read_mib"),
    "write-1m": Workload(lst.brw("write", "1M", None), "MiB/s", "write_mib"),
    "read-1m": Workload(lst.brw("read", "1M", None), "MiB/s", "read_mib"),
}

# Windows grow, pools fill and QEMU translates the code.
WARM_UP_SECONDS = 1

# Else LNet would find that the nets lead to one peer, and spread each test over them all.
NO_DISCOVERY = {"lnet_peer_discovery_disabled": 1}

# Module parameters for each net's LND.
type Nets = Mapping[str, Mapping[str, object]]


def credits(peer_credits: int) -> dict[str, object]:
    """The parameters that every LND gets."""
    return {"credits": 256, "peer_credits": peer_credits}


@dataclass(frozen=True)
class Row:
    workload: str
    concurrency: int
    # For each net, one figure a round.
    samples: dict[str, list[float]]


def sample(nodes: Sequence[Node], net: str, row: Row, seconds: int) -> float:
    workload = WORKLOADS[row.workload]
    client, server = (lnet.nid(node, net) for node in nodes)
    with lst.session(nodes, client, server) as session:
        rates = session.measure(
            workload.test, concurrency=row.concurrency, seconds=seconds, warm_up=WARM_UP_SECONDS
        )
        errors = session.errors()
    rate: float = getattr(rates, workload.rate)
    if errors.total or not rate:
        raise CommandError(f"{row.workload} over {net}: {rate} {workload.unit}, {errors}")
    return rate


def measure(
    nodes: Sequence[Node],
    nets: Nets,
    workloads: Sequence[str],
    concurrencies: Sequence[int],
    rounds: int,
    seconds: int,
) -> list[Row]:
    """All nets are up together, so that the samples of a comparison are seconds apart."""
    for net, options in nets.items():
        lnet.up(nodes, net, options=options, lnet_options=NO_DISCOVERY)
    rows = [
        Row(name, depth, {net: [] for net in nets}) for name in workloads for depth in concurrencies
    ]
    order = list(nets)
    for number in range(1, rounds + 1):
        for row in rows:
            for net in order:
                row.samples[net].append(sample(nodes, net, row, seconds))
            figures = ", ".join(f"{net} {row.samples[net][-1]:g}" for net in nets)
            print(
                f"round {number} of {rounds}, {row.workload} x{row.concurrency}: {figures}",
                file=sys.stderr,
            )
        order.append(order.pop(0))
    lnet.down(nodes)
    return rows
