# SPDX-License-Identifier: GPL-2.0
"""What a peer costs that does not answer."""

import time

import pytest

from testbed import fabric, kgnilnd, lnet
from testbed.node import wait_until
from testbed.probe import Buffer, Probe

pytestmark = pytest.mark.lustre


def failing_ping(node, nid):
    """The seconds that it took."""
    start = time.monotonic()
    assert not node.succeeds(f"lctl ping {nid}")
    return time.monotonic() - start


def test_a_first_connection_has_five_seconds_and_the_back_off_none(nodes):
    node, late = nodes
    lnet.up([node], options={"min_reconnect_interval": 600, "max_reconnect_interval": 600})
    # Nobody has the first address. The second is a node without rgni.
    for nid in "192.0.2.99@gip", lnet.nid(late):
        assert 5 <= failing_ping(node, nid) < 15
        node.wait_for_log(f"peer {nid.split('@')[0]}: down: no answer to connection requests")
        assert failing_ping(node, nid) < 5
    assert fabric.peer_states(node, late) == {"backing-off"}

    (nid,) = lnet.up([late])
    wait_until(lambda: fabric.peer_states(node, late) == {"connected"}, 10, "the session")
    assert lnet.ping(node, nid)


@pytest.mark.cluster(nodes=3)
def test_dead_peers_leave_credits_for_live_ones(nodes, probes):
    """One peer with 1,024 credits stands for 64 with the usual 16."""
    node, dead, _ = nodes
    own, dead_nid, live_nid = lnet.up(nodes, flags="--peer-credits 1024")
    probe = Probe(node, probes, own)
    node.run(f"lnetctl discover {dead_nid}")
    dead.set_link(up=False)
    probe.run(Buffer(16), f"flood {dead_nid} 1100")
    wait_until(lambda: kgnilnd.stats(node)["operations"] >= 1024, 20, "the messages to wait")
    assert lnet.ping(node, live_nid)
    stats = kgnilnd.stats(node)
    assert stats["operations"] >= 1024 and stats["failures"] == 0
    dead.set_link(up=True)
    wait_until(lambda: probe.counts().sent == 1100, 30, "the messages to leave")
