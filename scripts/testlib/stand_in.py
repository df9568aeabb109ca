# SPDX-License-Identifier: GPL-2.0
"""rroce as a stand-in for an adapter."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pytest

from testlib.cluster import STOCK
from testlib.node import Node, each

# Those that can carry rgni's traffic.
PERSONALITIES = ("mlx5", "mlx4", "bnxt-p5", "bnxt-p7", "e810", "irdma3", "hns", "qedr", "hfi1")
DEVICE = "rroce0"


def add(nodes: Sequence[Node], personality: str) -> None:
    """Gives eth0 of each node such a device, which `Node.add_verbs_device` then finds."""
    if STOCK or any(node.provider != "rroce" for node in nodes):
        pytest.skip("the stand-ins are in the KUnit build of rroce")

    def start(node: Node) -> None:
        node.run(f"modprobe -d /kunit rdma_rroce personality={personality}")
        node.add_verbs_device()

    each(nodes, start)


@contextmanager
def failing(node: Node) -> Iterator[None]:
    """Has the device die, and at the end waits until its successor is there."""
    since = len(node.log())
    node.write(f"/sys/kernel/debug/rroce/{DEVICE}/fail", 1)
    yield
    node.wait_for_log(rf"(?s)\A.{{{since}}}.*{DEVICE} is back", 60)


def refusals(node: Node) -> list[str]:
    """The requests that the adapter would not have taken."""
    return [line for line in node.log().splitlines() if "refuses a request" in line]
