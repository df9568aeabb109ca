# SPDX-License-Identifier: GPL-2.0
"""Lustre's own LND for verbs, as a client of a provider."""

from collections.abc import Sequence

import pytest

from testlib import lnet, lst
from testlib.node import Node, each

NO_LOCKDEP = pytest.mark.no_lockdep("ko2iblnd sleeps under its global lock as it starts")


def move_bulk(nodes: Sequence[Node]) -> None:
    """Raises unless checked bulk moves both ways. Both nodes need a verbs device."""
    each(nodes, lambda node: node.run("modprobe lnet && lnetctl lnet configure"))
    each(nodes, lambda node: lnet.add_net(node, "o2ib"))
    with lst.session(nodes, *(lnet.nid(node, "o2ib") for node in nodes)) as session:
        tests = lst.brw("write", "1M"), lst.brw("read", "1M")
        session.run_until(lst.Rates.has_bulk_both_ways, *tests, concurrency=2)
        assert session.errors().total == 0
