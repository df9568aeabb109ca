# SPDX-License-Identifier: GPL-2.0
"""rgni on rroce's stand-ins for adapters, and other kernel clients to show that they are fair."""

import errno
import re

import pytest

from testlib import fabric, ko2iblnd, kunit, lnet, load, nvme, perf, probe, stand_in
from testlib.cluster import ClusterError, boot
from testlib.node import each, wait_until

DMA_DEBUG = "/sys/kernel/debug/dma-api"
# With an SRQ, and without.
TWO = pytest.mark.parametrize("personality", ["mlx5", "e810"])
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


def copy_over_nvme(nodes):
    with nvme.connected(*nodes) as disk:
        nodes[0].run(
            f"""set -e; cd /tmp
            head -c 2M /dev/urandom >data
            dd if=data of={disk} bs=1M oflag=direct
            for bs in 12k 1M; do dd if={disk} bs=$bs iflag=direct | cmp -n 2M data; done"""
        )


def carry_traffic_through_a_death(nodes, personality):
    stand_in.add(nodes, personality)
    with load.prepare(nodes, lustre=False, timeout=10) as traffic:
        move_every_shape(*nodes)
        traffic.start()
        with stand_in.failing(nodes[0]):
            nodes[0].wait_for_log("is gone")
        traffic.wait_until_flowing()
        traffic.stop_clean()
    assert [stand_in.refusals(node) for node in nodes] == [[], []]


@TWO_IN_SHORT
def test_traffic_and_death(nodes, personality):
    carry_traffic_through_a_death(nodes, personality)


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
@pytest.mark.lustre
def test_pings_take_the_tos_of_the_interface(nodes):
    near, far = nodes
    stand_in.add(nodes, "mlx5")
    perf.serve([far])
    lnet.up([near], options={"tos": 104})
    capture = far.background(f"tcpdump -nvi eth0 -c 2 udp and src {near.address()}")
    ping = f"rgni ping {far.address()}"
    wait_until(lambda: near.succeeds(ping) and not capture.running, 30, "tcpdump")
    # The lowest two bits are ECN's, and the device's to set.
    assert {int(tos, 16) & ~3 for tos in re.findall(r"tos (\w+)", capture.wait().stdout)} == {104}


@pytest.mark.soak
@pytest.mark.lustre
@pytest.mark.cluster(cpus=2)
@pytest.mark.parametrize(("pinned", "expected"), [(0, ["0", "1", "0"]), (1, ["1", "1", "1"])])
def test_completion_vectors_follow_the_threads(nodes, pinned, expected):
    """A pinned thread stays off CPU 0."""
    node = nodes[0]

    def vectors():
        return re.findall(r"a CQ on completion vector (\d+)", node.log())

    stand_in.add([node], "mlx5")
    node.mark()
    lnet.up([node], options={"sched_threads": 1, "thread_affinity": pinned})
    for net in "gip1", "gip2":
        lnet.add_net(node, net)
    assert vectors() == expected
    node.mark()
    fabric.control(node, "reset")
    wait_until(lambda: sorted(vectors()) == sorted(expected))


def dma_mappings(node):
    """Those of payloads and atomic words that the kernel's DMA debugging knows of."""
    return node.run(f"grep -c scatter-gather {DMA_DEBUG}/dump; true").stdout.strip()


def survive_with_sound_mappings(nodes, personality):
    """Any complaint of the DMA debugging is a kernel warning, which fails the test."""
    before = each(nodes, dma_mappings)
    carry_traffic_through_a_death(nodes, personality)
    for node in nodes:
        node.run("rgni-perf stop eth0")
        assert node.read(f"{DMA_DEBUG}/disabled").strip() == "N"
        assert int(node.read(f"{DMA_DEBUG}/error_count")) == 0
    assert each(nodes, dma_mappings) == before


@pytest.mark.soak(debug=True)
@pytest.mark.abuse
@TWO
def test_dma_debugging_finds_nothing(nodes, personality):
    survive_with_sound_mappings(nodes, personality)


@pytest.mark.soak(debug=True)
@pytest.mark.abuse
@pytest.mark.cluster(iommu=True)
class TestStrictIommu:
    @TWO
    def test_traffic_and_death(self, nodes, personality):
        for node in nodes:
            assert node.read("/sys/class/net/eth0/device/../iommu_group/type").strip() == "DMA"
        survive_with_sound_mappings(nodes, personality)

    def test_nvme_finds_it_fair(self, nodes):
        """DMA debugging would report segments above the stand-in's limit, which adapters lack."""
        each(nodes, lambda node: node.write(f"{DMA_DEBUG}/driver_filter", "none"))
        stand_in.add(nodes, "mlx5")
        copy_over_nvme(nodes)


@pytest.mark.soak(debug=True)
@pytest.mark.abuse
def test_an_unmapped_address_fails_the_cluster(monkeypatch):
    monkeypatch.setenv("RGNI_KUNIT", "y")
    failure = pytest.raises(ClusterError, match="reported a fault")
    with failure, boot(nodes=1, iommu=True, debug=True) as cluster:
        (node,) = cluster.nodes
        stand_in.add([node], "mlx5")
        node.run(f"insmod {probe.build(cluster, debug=True)}/unmap_probe.ko")
        node.wait_for_log(f"unmap_probe: mapped 0, unmapped {-errno.EFAULT}")
        assert "is not a DMA address" in node.log()


@pytest.mark.soak(debug=True)
@pytest.mark.cluster(bounce_mib=16)
class TestBounceBuffers:
    @TWO
    def test_every_shape(self, nodes, personality):
        stand_in.add(nodes, personality)
        perf.serve(nodes)
        move_every_shape(*nodes)
        assert int(nodes[0].read("/sys/kernel/debug/swiotlb/io_tlb_used")) > 0

    @TWO
    def test_a_full_pool_loses_nothing(self, nodes, personality):
        stand_in.add(nodes, personality)
        perf.serve(nodes, timeout=20)
        options = "--size 1M --depth 16 --count 32"
        runs = [
            perf.Runs(node, [perf.command(peer, f"--op {op} {options}") for op in ("put", "get")])
            for node, peer in (nodes, reversed(nodes))
        ]
        perf.assert_clean([result for run in runs for result in run.wait(40)])
        assert any("swiotlb buffer is full" in node.log() for node in nodes)

    def test_kunit_cases_that_fill_the_pool(self, nodes):
        node, only = nodes[0], "/sys/module/kunit/parameters/filter_glob"
        node.run(f"printf 'rgni_verbs_bouncing.*' >{only}")
        try:
            stand_in.add([node], "e810")
            assert kunit.run(node, "modprobe --dirname /kunit rgni") == ["passed"] * 4
        finally:
            node.run(f"printf '*.*' >{only}")
        assert "swiotlb buffer is full" in node.log()


@pytest.mark.soak
@EVERY
def test_nvme_finds_it_fair(nodes, personality):
    stand_in.add(nodes, personality)
    copy_over_nvme(nodes)


@pytest.mark.soak
@pytest.mark.lustre
@ko2iblnd.NO_LOCKDEP
@pytest.mark.parametrize("personality", [it for it in stand_in.PERSONALITIES if it != "hns"])
def test_ko2iblnd_finds_it_fair(nodes, personality):
    """It puts a local invalidation before every registration, and hns's driver refuses that."""
    stand_in.add(nodes, personality)
    ko2iblnd.move_bulk(nodes)
