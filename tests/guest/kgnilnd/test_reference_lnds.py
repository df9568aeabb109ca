# SPDX-License-Identifier: GPL-2.0
"""The LNet and lst helpers, over Lustre's own LNDs: the yardstick has to work too."""

import pytest

from testlib import lnet, lst

pytestmark = pytest.mark.lustre

O2IB = pytest.param(
    "o2ib", marks=pytest.mark.no_lockdep("ko2iblnd sleeps under its global lock as it starts")
)


@pytest.mark.parametrize("net", ["tcp", O2IB])
@pytest.mark.soak(debug=True)
def test_bulk_runs_clean(nodes, net):
    client, server = lnet.up(nodes, net, options={"peer_credits": 16})
    assert nodes[0].read(f"/sys/module/{lnet.lnd(net)}/parameters/peer_credits") == "16"
    assert lnet.ping(nodes[0], server)
    with lst.session(nodes, client, server) as session:
        test = lst.brw("write", "64k")
        session.run_until(lambda rates: rates.write_mib > 10 * rates.read_mib, test)
        assert session.errors().total == 0
    lnet.down(nodes)
    assert not lnet.ping(nodes[0], server)


@pytest.mark.soak(debug=True)
def test_damaged_bulk_is_counted(nodes):
    client, server = lnet.up(nodes, "tcp")
    nodes[0].modprobe("lnet_selftest", brw_inject_errors=1000)
    with lst.session(nodes, client, server) as session:
        session.measure(lst.brw("write", "4k"), seconds=1)
        assert session.errors().brw > 0
