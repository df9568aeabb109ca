# SPDX-License-Identifier: GPL-2.0
"""A site adds a `gip` net beside the one it has, under a mounted file system."""

import pytest

from testlib import filesystem, lnet
from testlib.node import each, wait_until

pytestmark = [pytest.mark.lustre, pytest.mark.soak]


def sent(node, net):
    (shown,) = lnet.lnetctl(node, f"net show --net {net} --verbose")["net"]
    return sum(ni["statistics"]["send_count"] for ni in shown["local NI(s)"])


@pytest.mark.parametrize("old", ["o2ib", "tcp"])
def test_a_mounted_file_system_moves_to_gip(nodes, old):
    client, server = nodes
    if not filesystem.can_serve(server):
        pytest.skip("the Lustre tree was built without --enable-server")
    _, server_nid = lnet.up(nodes, old)
    with filesystem.mounted(server, client, server_nid):
        workload = filesystem.Workload(client)
        for node in server, client:
            node.add_verbs_device()
            lnet.add_net(node, "gip")
            node.run("lnetctl udsp add --src gip --priority 0")
        for node, peer in (client, server), (server, client):
            knows = f"lnetctl peer show | grep -F {lnet.nid(peer)}"
            wait_until(lambda n=node, k=knows: n.succeeds(k), 60, "discovery to find gip")
        workload.wait_for_progress()

        def counts():
            return each(nodes, lambda node: (sent(node, old), sent(node, "gip")))

        before = counts()
        workload.wait_for_progress()
        workload.wait_for_progress()
        for (old_before, gip_before), (old_now, gip_now) in zip(before, counts(), strict=True):
            # Discovery may still use the old net.
            assert gip_now - gip_before > 10 * max(1, old_now - old_before)

        for event in filesystem.disturb(workload, server, client, seconds=5):
            print(f"came through {event}")
        print(workload.finish())
        assert filesystem.evictions(server, client) == []
