# SPDX-License-Identifier: GPL-2.0
"""What a peer costs that does not answer, and who is blamed."""

import time

import pytest

from testlib import fabric, kgnilnd, lnet, verbs
from testlib.node import PROVIDER, wait_until
from testlib.probe import Buffer, Probe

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
    assert fabric.peer_states(node, late) == {"down"}

    (nid,) = lnet.up([late])
    wait_until(lambda: fabric.peer_states(node, late) == {"connected"}, 10, "the session")
    assert lnet.ping(node, nid)


def test_a_user_who_takes_all_address_handles(nodes):
    """rroce keeps its own for the kernel. On a device that does not, the log names the cause."""
    node, other = nodes
    _, peer = lnet.up(nodes, options={"timeout": 8})
    hog = node.background(f"exec {verbs.program('hog')} {verbs.gid_index(node)} ah >/tmp/hog")
    wait_until(lambda: not hog.running or node.succeeds("grep -q full /tmp/hog"), 600)
    assert hog.running
    if PROVIDER == "rroce":
        assert lnet.ping(node, peer)
        fabric.control(node, "reset")
        assert lnet.ping(node, peer)
        assert kgnilnd.stats(node)["handshakes_starved"] == 0
    else:
        assert failing_ping(node, peer) >= 8
        for line in "cannot connect", "down":
            node.wait_for_log(f"peer {other.address()}: {line}: this node is out of address")
        assert kgnilnd.stats(node)["handshakes_starved"] > 0
    node.run("killall --wait hog; rm /tmp/hog", timeout=600)
    assert lnet.ping(node, peer)
    assert "no answer" not in node.log()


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
