# SPDX-License-Identifier: GPL-2.0
"""Verified LNet traffic over kgnilnd. The LU numbers are bugs that other LNDs once had."""

import time

import pytest

from testlib import kgnilnd, lnet, lst
from testlib.lnet import NO_DISCOVERY
from testlib.node import CommandError, each, wait_until
from testlib.probe import Buffer, Probe

pytestmark = pytest.mark.lustre

MIB = 1 << 20
MAP = 5


@pytest.fixture
def pair(nodes, probes):
    """A probe on each node."""
    nids = lnet.up(nodes, "gni", lnet_options=NO_DISCOVERY)
    return [Probe(node, probes, nid) for node, nid in zip(nodes, nids, strict=True)]


def wait_for_idle(node):
    def idle():
        counts = kgnilnd.stats(node)
        return "operations" in counts and not any(
            counts[name] for name in ("operations", "regions", "rdmas", "eager_held")
        )

    wait_until(idle, 15, f"{node} to finish its transfers")


@pytest.mark.parametrize("net", ["gip", pytest.param("gni", marks=pytest.mark.soak)])
def test_lst(nodes, net):
    client, server = lnet.up(nodes, net)
    with lst.session(nodes, client, server) as session:
        session.run_until(lambda rates: rates.messages > 10, lst.PING)
        for size, counters in [("4k", ["immediate_bytes"]), ("1M", ["puts", "gets"])]:
            kgnilnd.clear_stats(nodes[1])
            tests = lst.brw("write", size), lst.brw("read", size)
            session.run_until(lst.Rates.has_bulk_both_ways, *tests, concurrency=4)
            counts = kgnilnd.stats(nodes[1])
            assert all(counts[name] > 0 for name in counters)
            assert (counts["puts"] > 0) == (size == "1M")
        assert session.errors().total == 0


# The initiator's buffer, the target's, and the offset into the target's.
SHAPES = {
    "empty": (Buffer(0), Buffer(0), 0),
    "small, across pages (LU-7850)": (Buffer(200, 4000), Buffer(300, 3950), 50),
    "the largest immediate": (Buffer(8192, 1), Buffer(8192, 4095), 0),
    "the smallest bulk, unaligned (LU-9500, LU-20326)": (Buffer(8193, 7), Buffer(9000, 99), 13),
    "small, deep in 4 MiB (LU-15851)": (Buffer(100), Buffer(4 * MIB), 3 * MIB + 4090),
    "bulk, deep in 4 MiB": (Buffer(20000), Buffer(4 * MIB), 3 * MIB + 4090),
    "257 pages (LU-15092)": (Buffer(MIB, 1), Buffer(MIB, 4095), 0),
    "small, with gaps": (Buffer(5000, 10, 100), Buffer(5000, 3000, 700), 0),
    "bulk, with gaps (LU-20399)": (Buffer(90000, 8, 4000), Buffer(99000, 1000, 1111), 2222),
    "small, truncated": (Buffer(4000), Buffer(1000), 0),
    "bulk, truncated": (Buffer(50000), Buffer(30000), 0),
    "bulk, truncated to nothing": (Buffer(50000), Buffer(0), 0),
}


@pytest.mark.parametrize("reverse_rdma", [0, 3])
def test_payloads_of_every_shape(pair, reverse_rdma):
    initiator, target = pair
    kgnilnd.tune(initiator.node, reverse_rdma=reverse_rdma)
    for name, (own, theirs, offset) in SHAPES.items():
        if reverse_rdma and own.size <= 8192:
            continue
        print(name)
        wanted = min(own.size, theirs.size - offset)
        assert initiator.put(target, own, theirs, offset) == wanted
        assert initiator.get(target, theirs, own, offset) == wanted
    counts = kgnilnd.stats(initiator.node)
    used = {name for name in ("puts", "gets", "reverse_puts", "reverse_gets") if counts[name]}
    assert used == ({"reverse_puts", "reverse_gets"} if reverse_rdma else {"puts", "gets"})

    # A GET that matches nothing ends at once, and costs no health.
    with pytest.raises(CommandError, match="No such file"):
        initiator.run(Buffer(50000), f"get {target.nid} 0")
    health = kgnilnd.interfaces(initiator.node, "gni")[0]["health stats"]
    assert (health["health value"], health["error"]) == (1000, 0)


def test_messages_wait_for_their_buffers(pair):
    sender, receiver = pair
    small, large = Buffer(3000, 2000), Buffer(70000, 5)

    def held():
        return kgnilnd.stats(receiver.node)["eager_held"]

    send = f"send {receiver.nid} 0"
    sender.run(small, "fill 0 3000", send, send)
    # Other traffic reuses the receive buffers that these messages came in.
    sender.node.run(f"for i in $(seq 10); do lctl ping {receiver.nid}; done")
    # Past eager_credits, one more message pauses its sender, and the next waits there.
    kgnilnd.tune(receiver.node, eager_credits=2)
    sender.run(send)
    wait_until(lambda: kgnilnd.peer_numbers(sender.node)["congested"], 10, "the pause")
    paused = sender.node.background(Probe.script(send))
    wait_until(lambda: kgnilnd.peers(sender.node)[0].queued, 10, "the fourth message")
    assert held() == 3
    for _ in range(4):
        assert receiver.run(small, "offer", "wait", "check 0 3000") == 3000
    paused.wait()
    assert kgnilnd.stats(receiver.node)["dropped_on_arrival"] == 0
    assert held() == 0

    late = sender.node.background(Probe.script(large, "fill 0 70000", f"put {receiver.nid} 0"))
    wait_until(lambda: kgnilnd.peers(receiver.node)[0].transfers, 10, "the request")
    assert receiver.run(large, "offer", "wait", "check 0 70000") == 70000
    late.wait()

    # A delay rule holds a message back even though it has a buffer.
    receiver.node.run("lctl net_delay_add -s '*@gni' -d '*@gni' -r 1 -l 2 -m PUT")
    receiver.run(small, "offer")
    sender.run(small, "fill 0 3000", f"send {receiver.nid} 0")
    wait_until(held, 5, "the delayed message")
    assert receiver.run("wait", "check 0 3000") == 3000
    assert sender.put(receiver, large, large) == 70000
    wait_for_idle(receiver.node)


@pytest.mark.cluster(nodes=3)
@pytest.mark.soak(debug=True)
def test_through_an_lnet_router(nodes, probes):
    """LU-16211, LU-15914: a forwarded message has no memory descriptor, nor has an ACK."""
    first, router, last = nodes
    few_buffers = {"large_router_buffers": 256, "small_router_buffers": 4096}
    lnet.up([router], "gip", lnet_options=few_buffers)
    lnet.up([router], "gni", "eth1")
    lnet.start_routing(router)
    (near,) = lnet.up([first], "gip", lnet_options=lnet.QUICK_ROUTES)
    (far,) = lnet.up([last], "gni", "eth1", lnet_options=lnet.QUICK_ROUTES)
    first.run("lnetctl route add --net gni --gateway 192.0.2.2@gip")
    last.run("lnetctl route add --net gip --gateway 2@gni")
    wait_until(lambda: lnet.ping(first, far, timeout=1), 30, "the route")
    initiator, target = Probe(first, probes, near), Probe(last, probes, far)
    for buffer in (Buffer(100, 4090), Buffer(MIB, 1)):
        assert initiator.put(target, buffer, buffer) == buffer.size
        assert initiator.get(target, buffer, buffer) == buffer.size
    assert kgnilnd.stats(first)["gets"] == 0


def test_a_failed_mapping_leaks_nothing(pair):
    """LU-20400, LU-8368: the transfer waits until a mapping succeeds."""
    initiator, target = pair
    node, buffer = initiator.node, Buffer(20000, 1)
    node.run("lctl set_param fail_val=300")
    kgnilnd.fail_loc(node, MAP, kgnilnd.FAIL_SOME)
    assert initiator.get(target, buffer, buffer) == buffer.size
    # One pass of the transport can meet the fault twice.
    assert kgnilnd.stats(node)["shortages"] >= 150
    assert kgnilnd.stats(node)["failures"] == 0
    wait_for_idle(node)


def test_waiting_sends_expire(nodes):
    """LU-78: each send that expires frees a credit, with which LNet sends the next."""
    node = nodes[0]
    options = {"timeout": 5, "peer_credits": 2}
    lnet.up([node], "gni", options=options, lnet_options=NO_DISCOVERY)
    pings = node.background("for i in 1 2 3 4; do lctl ping 9@gni & done; wait")
    wait_until(lambda: [peer.queued for peer in kgnilnd.peers(node)] == [2], 20, "two sends")
    pings.wait(30)

    def dropped():
        (peer,) = lnet.lnetctl(node, "peer show --nid 9@gni -v 3")["peer"]
        return peer["peer ni"][0]["health stats"]["dropped"]

    assert dropped() == 4
    assert lnet.lnetctl(node, "stats show")["statistics"]["msgs_alloc"] == 0


@pytest.mark.parametrize("rounds", [5, pytest.param(100, marks=pytest.mark.soak)])
def test_disconnects_under_load(nodes, probes, rounds):
    """LU-11756, LU-5678, LU-6261: afterwards nothing is left, and traffic is sound."""
    nids = lnet.up(nodes, "gni", lnet_options=NO_DISCOVERY | {"lnet_transaction_timeout": 4})
    each(nodes, lambda node: node.modprobe("lnet_selftest", rpc_timeout=3))
    with lst.session(nodes, *nids) as session:
        session.start(lst.brw("write", "64k"), lst.brw("read", "64k"), lst.PING, concurrency=4)
        for turn in range(rounds):
            time.sleep(0.3)
            nodes[turn % 2].run("lctl --net gni disconnect")
        session.stop()
    assert kgnilnd.stats(nodes[0])["sessions_started"] > 2
    assert not any("Bulk data" in node.log() for node in nodes)
    each(nodes, wait_for_idle)
    initiator, target = (Probe(node, probes, nid) for node, nid in zip(nodes, nids, strict=True))
    assert initiator.put(target, Buffer(MIB), Buffer(MIB)) == MIB
