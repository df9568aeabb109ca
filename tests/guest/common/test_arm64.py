# SPDX-License-Identifier: GPL-2.0
"""An arm64 guest with pages of 64 KiB: alone, and with an x86-64 peer whose pages have 4 KiB."""

import pytest

from testlib import fabric, kgnilnd, kunit, lnet, lst, perf, probe, stand_in, verbs
from testlib.node import each, wait_until
from testlib.probe import Buffer, Probe

pytestmark = [pytest.mark.soak, pytest.mark.cluster(arm64=True)]

MIB = 1 << 20
PAGE = 1 << 16
# Each lies differently in the two kinds of page.
PLACES = [
    "",
    "--offset 4095 --peer-offset 1",
    f"--offset {PAGE - 1} --peer-offset {PAGE - 4097}",
    "--gaps --offset 9001 --peer-offset 2",
]
SHAPES = [
    *(f"--op smsg --size {size} --count 20 {at}" for size in (1, 8192) for at in PLACES),
    *(
        f"--op {op} --size {size} --count 2 {at}"
        for op in ("put", "get")
        for size in (4097, PAGE + 1, MIB)
        for at in PLACES
    ),
    "--op atomic --count 180",
]
# The arm64 guest's buffer, and its peer's. A lead and a piece must fit in the owner's page.
BUFFERS = [
    (Buffer(0), Buffer(0)),
    (Buffer(200, PAGE - 100), Buffer(200, 4000)),
    (Buffer(8192, 1), Buffer(8192, 4095)),
    (Buffer(8193, PAGE - 7), Buffer(8193, 99)),
    (Buffer(PAGE), Buffer(PAGE, 1)),
    (Buffer(MIB), Buffer(MIB)),
    (Buffer(MIB, PAGE - 1), Buffer(MIB, 4095)),
    (Buffer(5000, 10, 100), Buffer(5000, 3000, 700)),
    (Buffer(90000, 5000, 4096), Buffer(90000)),
    (Buffer(200000, 8, 60000), Buffer(200000, 1000, 1111)),
]


def both_ways(nodes):
    return nodes, nodes[::-1]


def move_every_shape(nodes):
    for client, server in both_ways(nodes):
        commands = [perf.command(server, shape) for shape in SHAPES]
        perf.assert_clean(perf.batch(client, commands, timeout=300))


@pytest.fixture
def lnet_nodes(cluster, nodes):
    if not (cluster.lustre and cluster.arm64_lustre):
        pytest.skip("no Lustre tree built for each guest's kernel; see Documentation/testing.md")
    return nodes


def test_the_guests_differ(nodes):
    found = each(nodes, lambda node: node.run("uname -m; getconf PAGESIZE").stdout.split())
    assert found == [["aarch64", str(PAGE)], ["x86_64", "4096"]]


def test_kunit(nodes, request):
    request.node.user_properties += [("kunit", outcome) for outcome in kunit.run_all(nodes[0])]


def test_the_verbs_of_a_kernel_client(cluster, nodes, request):
    node, probes = nodes[0], probe.build(cluster, debug=False, arm64=True)
    node.add_verbs_device()
    outcomes = kunit.run(node, f"insmod {probes}/verbs_probe.ko gid_index={verbs.gid_index(node)}")
    request.node.user_properties += [("kunit", outcome) for outcome in outcomes]


class TestTheVerbsOfAProcess:
    @pytest.fixture(scope="class")
    def node(self, shared_nodes):
        shared_nodes[0].add_verbs_device()
        return shared_nodes[0]

    @pytest.mark.parametrize(
        ("program", "case"),
        [
            *(("local", it) for it in ("resize", "overrun", "shared_queue", "deregistration")),
            *(("local", it) for it in ("locked_memory", "sizes", "ring_memory")),
            ("keys", "bound_region"),
            ("scribble", 16),
        ],
    )
    def test_case(self, node, program, case):
        path = verbs.program(program, arm64=True)
        node.run(f"{path} {verbs.gid_index(node)} {case}", timeout=300)

    def test_a_stock_program_runs_at_the_smallest_limit(self, node):
        user = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
        command = f"ulimit -l 64; {user} ibv_rc_pingpong -c -n 5 -g {verbs.gid_index(node)}"
        node.run("chmod a+rw /dev/infiniband/*")
        verbs.meet(node, command, node, f"{command} 127.0.0.1")


@pytest.mark.parametrize(
    "impairment", ["", "loss 2% delay 1ms reorder 5% duplicate 5%"], ids=["clean", "lossy"]
)
def test_each_service_and_operation_of_the_provider(nodes, impairment):
    each(nodes, lambda node: node.netem(impairment))
    each(nodes, lambda node: node.add_verbs_device())
    for server, client in both_ways(nodes):
        verbs.exchange(server, client)
        verbs.rping(server, client, server.address(), lossy=bool(impairment))
    for counted in each(nodes, verbs.counters):
        assert counted["icrc_errors"] == counted["malformed_pkts"] == 0


@pytest.mark.parametrize("reverse_rdma", [0, 3])
def test_the_fabric(nodes, reverse_rdma):
    perf.serve(nodes, checksum=3, reverse_rdma=reverse_rdma)
    move_every_shape(nodes)
    for counted in each(nodes, fabric.counters):
        assert fabric.total(counted, "checksums_verified") > 0
        assert fabric.total(counted, "bytes_read" if reverse_rdma else "bytes_written") > MIB


# The MRs of the second have only pages of 4 KiB.
@pytest.mark.parametrize("personality", ["mlx5", "e810"])
def test_the_fabric_on_a_stand_in(nodes, personality):
    stand_in.add(nodes, personality)
    perf.serve(nodes)
    move_every_shape(nodes)
    assert [stand_in.refusals(node) for node in nodes] == [[], []]


@pytest.mark.parametrize("reverse_rdma", [0, 3])
def test_lnet_payloads(cluster, lnet_nodes, reverse_rdma):
    options = {"reverse_rdma": reverse_rdma}
    nids = lnet.up(lnet_nodes, options=options, lnet_options=lnet.NO_DISCOVERY)
    arm64, x86 = (
        Probe(node, probe.build(cluster, debug=False, arm64=node.is_arm64), nid)
        for node, nid in zip(lnet_nodes, nids, strict=True)
    )
    for large, small in BUFFERS:
        print(large, small)
        assert arm64.put(x86, large, small) == arm64.get(x86, small, large) == large.size
        assert x86.put(arm64, small, large) == x86.get(arm64, large, small) == large.size
    for counted in each(lnet_nodes, kgnilnd.stats):
        assert counted["reverse_puts" if reverse_rdma else "puts"] > 0


def test_lst(lnet_nodes):
    with lst.session(lnet_nodes, *lnet.up(lnet_nodes)) as session:
        tests = [lst.brw(way, size) for way in ("write", "read") for size in ("4k", "1M")]
        session.start(*tests, concurrency=2, both_ways=True)

        def moved():
            counts = each(lnet_nodes, kgnilnd.stats)
            return all(it["puts"] > 20 and it["gets"] > 20 for it in counts)

        wait_until(moved, 120, "bulk from both nodes")
        session.stop()
        assert session.errors().total == 0
