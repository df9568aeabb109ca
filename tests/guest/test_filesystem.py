# SPDX-License-Identifier: GPL-2.0
"""A mounted Lustre file system does not notice what happens to the fabric under it."""

import pytest

from testbed import filesystem, kgnilnd, lnet

pytestmark = [pytest.mark.lustre, pytest.mark.soak]

OUTAGE_SECONDS = 30


def test_io_survives_quiesce_reset_and_link_outage(nodes):
    client, server = nodes
    if not filesystem.can_serve(server):
        pytest.skip("the Lustre tree was built without --enable-server")
    _, server_nid = lnet.up(nodes)
    with filesystem.mounted(server, client, server_nid):
        workload = filesystem.Workload(client)
        for event in filesystem.disturb(workload, server, client, OUTAGE_SECONDS):
            print(f"came through {event}")
        print(workload.finish())
        assert filesystem.evictions(server, client) == []
        for node in nodes:
            stats = kgnilnd.stats(node)
            # Lustre would hide a failed message, by sending it again.
            assert stats["failures"] == 0
            # None has ended. The server also has one with itself.
            assert stats["sessions_started"] == stats["sessions"]
            assert stats["sessions_resumed"] >= 2
