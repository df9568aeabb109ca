# SPDX-License-Identifier: GPL-2.0
"""`rgni check` names each fault that is put between two nodes. Needs no Lustre."""

from contextlib import contextmanager

import pytest

from testlib import fabric, perf
from testlib.tool import tool

pytestmark = pytest.mark.soak(debug=True)

CHECK = "check --timeout 3 192.0.2.2"


@contextmanager
def firewall(node, hook, rule):
    chain = f"chain test {{ type filter hook {hook} priority 0; {rule}; }}"
    node.run(f"nft 'table inet test {{ {chain}; }}'")
    yield
    node.run("nft delete table inet test")


def test_from_a_bare_peer_to_a_session(nodes):
    near, far = nodes
    assert "has no open interface" in tool(near, CHECK, 1)
    perf.serve([near])
    nowhere, nobody, bare = tool(
        near, "check --timeout 1 203.0.113.9 192.0.2.9 192.0.2.2", 1
    ).splitlines()
    assert "add a route" in nowhere and "neither rgni nor ICMP" in nobody
    assert "give it an RDMA device" in bare
    assert "the route to it starts at 198.51.100.1" in tool(
        near, "check --timeout 1 198.51.100.9", 1
    )

    far.add_verbs_device()
    assert "run `modprobe rgni` there" in tool(near, CHECK, 1)
    far.modprobe("rgni")
    assert "add this net" in tool(near, CHECK, 1)
    perf.serve([far], pkey=7)
    assert "the job keys differ" in tool(near, CHECK, 1)
    far.run("rgni-perf stop eth0 && rmmod rgni_perf")
    perf.serve([far])
    fabric.arm(near, "spoil_version", "always")
    assert "upgrade the older node" in tool(near, CHECK, 1)
    fabric.arm(near, "all", "off")
    fabric.arm(near, "endpoint_create", "always")
    assert "this node is out of queue pairs" in tool(near, CHECK, 1)
    fabric.arm(near, "all", "off")
    # Checks that failed left nothing to raise an alert.
    assert fabric.records(near, "peers", "peer") == []

    assert "ok: rgni 0." in tool(near, CHECK)
    with firewall(far, "input", "meta length gt 1500 drop"):
        assert "loses packets of 4156 bytes, and carries 1084" in tool(near, CHECK, 1)
    with firewall(far, "input", "icmp type echo-request drop"):
        assert "MTU 4096 (not tried" in tool(near, CHECK)
    with firewall(far, "input", "udp dport 4791 drop"):
        assert "let UDP port 4791 through every firewall" in tool(near, CHECK, 1)
    with firewall(near, "output", "udp dport 4791 drop"):
        assert "this node's firewall" in tool(near, CHECK, 1)

    fabric.control(far, "quiesce")
    assert "`rgni resume` there" in tool(near, "check 192.0.2.2", 1)
    assert "the fault is here: the node is quiesced" in tool(far, "check 192.0.2.1", 1)


def test_a_lack_of_queue_pairs_is_this_nodes_problem(nodes):
    node = nodes[0]
    perf.serve([node])
    fabric.arm(node, "endpoint_create", "always")
    calling = node.background(
        f"while sleep 1; do echo connect perf2 192.0.2.2 >{fabric.CONTROL}; done"
    )
    fabric.control(node, "connect perf2 192.0.2.2")
    assert "192.0.2.2: it cannot be called: this node is out of" in tool(node, "status", 1)
    calling.kill()
