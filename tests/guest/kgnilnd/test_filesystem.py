# SPDX-License-Identifier: GPL-2.0
"""A mounted Lustre file system does not notice what happens to the fabric under it."""

from contextlib import contextmanager

import pytest

from testlib import filesystem, kgnilnd, lnet
from testlib.node import each

pytestmark = pytest.mark.lustre

OUTAGE_SECONDS = 30


@contextmanager
def verified_io(nodes, first_mgs=""):
    client, server = nodes
    if not filesystem.can_serve(server):
        pytest.skip("the Lustre tree was built without --enable-server")
    _, server_nid = lnet.up(nodes)
    with filesystem.mounted(server, client, server_nid, first_mgs):
        workload = filesystem.Workload(client)
        yield workload
        print(workload.finish())
        assert filesystem.evictions(server, client) == []
        for node in nodes:
            stats = kgnilnd.stats(node)
            # Lustre would hide a failed message, by sending it again.
            assert stats["timeouts"] == 0
            # Those for a dead MGS fail, as they should.
            assert stats["failures"] == 0 or (first_mgs and node is client)
            # None has ended. The server also has one with itself.
            assert stats["sessions_started"] == stats["sessions"]


def test_a_mount_past_a_dead_mgs_and_verified_io_across_a_reset(nodes):
    with verified_io(nodes, first_mgs="192.0.2.99@gip") as workload:
        # By the kernel's clock. A wait for the whole time-out would be a minute alone.
        started, *ends = (
            float(nodes[0].wait_for_log(rf"\[ *([\d.]+)\] .*{text}")[1])
            for text in ("Build Version", "Mounted rgni-client", "192.0.2.99: down: no answer")
        )
        assert max(ends) < started + 60
        kgnilnd.control(nodes[1], "stack_reset", 1)
        workload.wait_for_progress()
        for stats in each(nodes, kgnilnd.stats):
            assert stats["bytes_written"] > 4 << 20 and stats["sessions_resumed"] >= 1


@pytest.mark.soak
def test_io_survives_quiesce_reset_and_link_outage(nodes):
    client, server = nodes
    with verified_io(nodes) as workload:
        for event in filesystem.disturb(workload, server, client, OUTAGE_SECONDS):
            print(f"came through {event}")
        assert all(stats["sessions_resumed"] >= 2 for stats in each(nodes, kgnilnd.stats))
