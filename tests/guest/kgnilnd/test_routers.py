# SPDX-License-Identifier: GPL-2.0
"""A router between gip and a site's old net, as in Documentation/migration.md."""

import pytest

from testlib import kgnilnd, lnet, lst, progress
from testlib.node import each, wait_until

pytestmark = [pytest.mark.lustre, pytest.mark.cluster(nodes=3)]

# The default pools take over 1 GiB.
ROUTER_BUFFERS = {"large_router_buffers": 64, "small_router_buffers": 256}


@pytest.mark.soak
@pytest.mark.parametrize("old_net", ["tcp", "o2ib"])
def test_bulk_crosses_a_router_both_ways(nodes, old_net):
    new, router, old = nodes
    sides = {new: ("gip", "eth0"), old: (old_net, "eth1")}

    def start(node):
        for side in sides.values() if node is router else [sides[node]]:
            options = ROUTER_BUFFERS if node is router else lnet.QUICK_ROUTES
            lnet.up([node], *side, lnet_options=options)

    each(nodes, start)
    lnet.start_routing(router)
    new_nid, old_nid = (lnet.nid(node, *side) for node, side in sides.items())
    new.run(f"lnetctl route add --net {old_net} --gateway {lnet.nid(router, *sides[new])}")
    old.run(f"lnetctl route add --net gip --gateway {lnet.nid(router, *sides[old])}")
    wait_until(lambda: lnet.ping(new, old_nid, timeout=1), 30, "the route")

    with lst.session([new, old], new_nid, old_nid) as session:
        tests = [lst.brw(way, size) for way in ("write", "read") for size in ("4k", "1M")]
        session.start(*tests, concurrency=2, both_ways=True)
        progress.wait_for_puts(router, [new_nid, old_nid], 100)
        kgnilnd.control(router, "stack_reset", 1)
        progress.wait_for_puts(router, [new_nid, old_nid], 100)
        session.stop()
        assert session.errors().total == 0

    forwarded = lnet.lnetctl(router, "stats show")["statistics"]
    assert forwarded["drop_count"] == 0
    # Each of the four 1 MiB tests has ended at least two RPCs, and half of them cross each way.
    assert forwarded["route_length"] >= 8 << 20
    for node in new, router:
        stats = kgnilnd.stats(node)
        assert stats["bytes_written"] >= 4 << 20
        assert stats["sessions_resumed"] >= 1
