# SPDX-License-Identifier: GPL-2.0
"""rgni on rroce's stand-ins for adapters, and other kernel clients to show that they are fair."""

import pytest

from testlib import fabric, lnet, load, lst, nvme, perf, stand_in
from testlib.node import each

EVERY = pytest.mark.parametrize("personality", stand_in.PERSONALITIES)
TWO_IN_SHORT = pytest.mark.parametrize(
    "personality",
    [
        pytest.param(name, marks=[] if name in ("mlx5", "e810") else [pytest.mark.soak])
        for name in stand_in.PERSONALITIES
    ],
)
SHAPES = (
    "--op smsg --size 64 --depth 1 --count 20",
    "--op smsg --size 8000 --depth 64 --count 300",
    "--op put --size 1M --count 3",
    "--op get --size 100k --offset 4090 --peer-offset 7 --count 10",
    "--op put --size 20001 --offset 1 --gaps --count 10",
    "--op atomic --count 50",
)


def move_every_shape(client, server):
    perf.assert_clean(perf.batch(client, [perf.command(server, shape) for shape in SHAPES]))


def total(node, counter):
    return fabric.total(fabric.counters(node), counter)


@TWO_IN_SHORT
def test_traffic_and_death(nodes, personality):
    stand_in.add(nodes, personality)
    with load.prepare(nodes, lustre=False, timeout=10) as traffic:
        move_every_shape(*nodes)
        traffic.start()
        with stand_in.failing(nodes[0]):
            nodes[0].wait_for_log("is gone")
        traffic.wait_until_flowing()
        traffic.stop_clean()
    assert [stand_in.refusals(node) for node in nodes] == [[], []]


@pytest.mark.soak
@pytest.mark.parametrize("personality", ["mlx5", "qedr"])
def test_a_ping_is_answered(nodes, personality):
    stand_in.add(nodes, personality)
    perf.serve(nodes)
    assert nodes[1].address() in nodes[0].run(f"rgni ping {nodes[1].address()}").stdout


@pytest.mark.soak
def test_a_port_that_drops_our_datagrams_is_refused(nodes):
    node = nodes[0]
    stand_in.add([node], "mlx4-sriov")
    node.modprobe("rgni_perf")
    assert not node.succeeds("rgni-perf serve eth0")
    node.wait_for_log("lacks a way for a vendor's management datagrams")


@pytest.mark.soak
def test_an_abort_on_hns_keeps_the_connection(nodes):
    stand_in.add(nodes, "hns")
    perf.serve(nodes, timeout=10)
    client, server = nodes
    move_every_shape(client, server)
    handshakes = total(client, "handshakes")
    # The client's key stays open, since the server never uses it.
    fabric.arm(server, "delay_rdma", "always")
    fabric.arm(server, "transfer_timeout", "always")
    (aborted,) = perf.batch(client, [perf.command(server, "--op get --count 1")])
    for point in ("delay_rdma", "transfer_timeout"):
        fabric.arm(server, point, "off")
    assert aborted["errors"] and not aborted["ops"]
    move_every_shape(client, server)
    assert stand_in.refusals(client) == []
    assert total(client, "handshakes") == handshakes


@pytest.mark.soak
@pytest.mark.cluster(bounce_mib=16)
class TestBounceBuffers:
    @pytest.mark.parametrize("personality", ["mlx5", "e810"])
    def test_every_shape(self, nodes, personality):
        stand_in.add(nodes, personality)
        perf.serve(nodes)
        move_every_shape(*nodes)
        assert int(nodes[0].read("/sys/kernel/debug/swiotlb/io_tlb_used")) > 0

    def test_a_full_pool_loses_nothing(self, nodes):
        stand_in.add(nodes, "mlx5")
        perf.serve(nodes, timeout=20)
        options = "--size 1M --depth 16 --count 32"
        runs = [
            perf.Runs(node, [perf.command(peer, f"--op {op} {options}") for op in ("put", "get")])
            for node, peer in (nodes, reversed(nodes))
        ]
        perf.assert_clean([result for run in runs for result in run.wait(40)])
        assert any("swiotlb buffer is full" in node.log() for node in nodes)


@pytest.mark.soak
@EVERY
def test_nvme_finds_it_fair(nodes, personality):
    stand_in.add(nodes, personality)
    with nvme.connected(*nodes) as disk:
        nodes[0].run(
            f"""set -e; cd /tmp
            head -c 2M /dev/urandom >data
            dd if=data of={disk} bs=1M oflag=direct
            for bs in 12k 1M; do dd if={disk} bs=$bs iflag=direct | cmp -n 2M data; done"""
        )


@pytest.mark.soak
@pytest.mark.lustre
@pytest.mark.no_lockdep("ko2iblnd sleeps under its global lock as it starts")
@pytest.mark.parametrize("personality", [it for it in stand_in.PERSONALITIES if it != "hns"])
def test_ko2iblnd_finds_it_fair(nodes, personality):
    """It invalidates a key before it uses an MR again, and hns's driver refuses that request."""
    stand_in.add(nodes, personality)
    each(nodes, lambda node: node.run("modprobe lnet && lnetctl lnet configure"))
    each(nodes, lambda node: lnet.add_net(node, "o2ib"))
    with lst.session(nodes, *(lnet.nid(node, "o2ib") for node in nodes)) as session:
        tests = lst.brw("write", "1M"), lst.brw("read", "1M")
        session.run_until(lst.Rates.has_bulk_both_ways, *tests, concurrency=2)
        assert session.errors().total == 0
