# SPDX-License-Identifier: GPL-2.0
"""rgni-perf, and through it every flow of the transport, without Lustre."""

import json
from contextlib import contextmanager

import pytest

from testlib import fabric, perf
from testlib.node import TIMEOUT, each, wait_until

MIB = 1 << 20
PARAMETERS = "/sys/module/rgni_perf/parameters"
SHORT_SIZES = [0, 1, 63, 1000, 4096, 8191, 8192]
BULK_SIZES = [0, 1, 4095, 4096, 4097, 65537, MIB - 1, MIB]
PLACES = [
    "--offset 1",
    "--offset 4095 --peer-offset 0",
    "--offset 5243003 --peer-offset 13",
    "--gaps",
    "--gaps --offset 9001 --peer-offset 2",
]


@contextmanager
def parameters(nodes, **values):
    """Sets parameters that are otherwise 0."""

    def write(values):
        script = " && ".join(f"echo {value} >{PARAMETERS}/{name}" for name, value in values.items())
        each(nodes, lambda node: node.run(script))

    write(values)
    try:
        yield
    finally:
        write(dict.fromkeys(values, 0))


def move(client, server, cases, count=3):
    """Sends `count` messages for each (op, size, options), and expects exactly those."""
    commands = [
        perf.command(server, f"--op {op} --size {size} --count {count} --depth 2 {options}")
        for op, size, options in cases
    ]
    results = perf.batch(client, commands)
    perf.assert_clean(results)
    assert [(r["ops"], r["bytes"]) for r in results] == [(count, count * c[1]) for c in cases]


def growth(nodes, action):
    """How much the action adds to each node's counters."""
    before = each(nodes, fabric.counters)
    action()
    after = each(nodes, fabric.counters)
    return [
        {name: fabric.total(new, name) - fabric.total(old, name) for name in new["perf2"]}
        for old, new in zip(before, after, strict=True)
    ]


class TestServing:
    @pytest.fixture(scope="class")
    def nodes(self, shared_nodes):
        perf.serve(shared_nodes)
        yield shared_nodes
        each(shared_nodes, lambda node: node.run("rgni-perf stop eth0"))

    def test_short_messages(self, nodes):
        cases = [("smsg", size, "") for size in SHORT_SIZES]
        cases += [("smsg", 8000, options) for options in [*PLACES, "--confirm"]]
        sent, got = growth(nodes, lambda: move(*nodes, cases, count=20))
        assert sent["immediate_sent"] == got["immediate_received"] == 20 * len(cases)

    @pytest.mark.parametrize("reverse", [0, 3], ids=["write", "read"])
    def test_bulk(self, nodes, reverse):
        shapes = [(size, "") for size in BULK_SIZES]
        shapes += [(size, place) for size in (5000, MIB) for place in PLACES]
        cases = [(op, *shape) for op in ("put", "get") for shape in shapes]
        with parameters(nodes, reverse_rdma=reverse):
            client, server = growth(nodes, lambda: move(*nodes, cases, count=2))

        used, unused = ("read", "written") if reverse else ("written", "read")
        for node in client, server:
            assert node[f"bytes_{used}"] >= 2 * sum(size for size, _ in shapes)
            assert node[f"bytes_{unused}"] == 0

    @pytest.mark.parametrize("reverse", [1, 2])
    def test_one_flow_reversed_by_the_initiator(self, nodes, reverse):
        with parameters(nodes[:1], reverse_rdma=reverse):
            client, _ = growth(nodes, lambda: move(*nodes, [("put", 9000, ""), ("get", 9000, "")]))
        assert (client["reverse_gets"] > 0, client["reverse_puts"] > 0) == (
            reverse == 1,
            reverse == 2,
        )

    @pytest.mark.parametrize(("level", "reverse"), [(0, 0), (1, 0), (2, 0), (3, 0), (3, 3)])
    def test_checksums(self, nodes, level, reverse):
        cases = [("smsg", 4097, "--gaps"), ("put", 70001, PLACES[-1]), ("get", 70001, PLACES[-1])]
        with parameters(nodes, checksum=level, reverse_rdma=reverse):
            counts = growth(nodes, lambda: move(*nodes, cases))
        for node in counts:
            assert (node["checksums_verified"] > 0) == (level > 0)
            assert node["checksum_errors"] == 0

    def test_deep_queues(self, nodes):
        options = ["--op smsg", "--op smsg --confirm", "--op put --size 4k", "--op get --size 4k"]
        commands = [perf.command(nodes[1], f"{o} --depth 300 --count 600") for o in options]
        results = perf.batch(nodes[0], commands)
        perf.assert_clean(results)
        assert [result["ops"] for result in results] == [600] * 4

    def test_to_oneself(self, nodes):
        cases = [("smsg", 100, ""), ("put", MIB, "--offset 1"), ("get", MIB, "--gaps")]
        move(nodes[0], nodes[0], cases)

    def test_a_run_is_interrupted_and_still_verified(self, nodes):
        line = perf.command(nodes[1], "--op put --seconds 1000 --progress 100")
        script = f"""rgni-perf {line} >/tmp/run &
            until grep -q '"ops": [1-9]' /tmp/run; do sleep 0.1; done
            ! rmmod rgni_perf && kill -TERM $! && wait $! && tail -1 /tmp/run"""
        result = json.loads(nodes[0].run(script).stdout)
        assert result["done"] and result["verified"] and result["errors"] == 0
        assert result["bytes"] == result["ops"] * MIB > 0
        assert 0 < result["longest_stall"] <= result["seconds"] < 1000

    def test_bad_input_is_named(self, nodes):
        peer = nodes[1].address()
        cases = {
            "serve nosuch": (1, "there is no interface nosuch"),
            "serve eth1": (1, "rdma link add"),
            "run eth0 192.0.2 --op put": (1, "not an IPv4 address"),
            f"run eth0 {peer} --op smsg --size 8193": (1, "at most 8192 bytes"),
            f"run eth0 {peer} --op put --depth 1024": (1, "lower --depth"),
            f"run eth0 {peer} --op put --size 1048577": (2, "from 0 to 1048576"),
            f"run eth0 {peer} --op put --depth 0": (2, "from 1 to 1024"),
            f"run eth0 {peer} --op put --seconds nan": (2, "not a time"),
        }
        for result in perf.batch(nodes[0], list(cases)):
            status, words = cases[result["command"]]
            assert result["status"] == status and words in result["stderr"], result

    def test_each_injected_fault_fails_the_run(self, nodes):
        cases = [
            (op, fault)
            for op in ("smsg", "put", "get")
            for fault in ("content", "order", "loss", "duplicate")
        ]
        commands = [
            perf.command(nodes[1], f"--op {op} --size 5000 --count 8 --inject {fault}")
            for op, fault in cases
        ]
        for (_, fault), result in zip(cases, perf.batch(nodes[0], commands), strict=True):
            assert result["status"] == result["errors"] == result["faults"][fault] == 1, result

        stopped, _ = perf.batch(nodes[1], ["stop eth0 --json", "serve eth0"])
        seen = {fault: count for fault, count in stopped["faults"].items() if count}
        assert stopped["status"] == 1 and seen == {"content": 2, "order": 3, "duplicate": 3}


def test_the_command_loads_the_module_and_unloading_leaves_nothing(nodes):
    client, server = nodes

    def remains(node):
        return node.run(
            "rdma resource show; ls /dev/rgni* /proc/rgni /sys/kernel/debug/rgni 2>&1;"
            "grep -il '^rgni' /proc/[0-9]*/comm; true"
        ).stdout

    each(nodes, lambda node: node.add_verbs_device())
    before = each(nodes, remains)
    assert client.run("modinfo -F depends rgni_perf").stdout.split() == ["rgni"]
    server.run("rgni-perf serve eth0")

    # A run whose process is killed leaves transfers behind, at both ends.
    job = client.background(f"exec rgni-perf {perf.command(server, '--op get --seconds 1000')}")
    wait_until(lambda: fabric.total(fabric.counters(server), "bytes_written") > 8 * MIB, TIMEOUT)
    assert remains(server) != before[1]
    job.kill()
    wait_until(lambda: client.succeeds("rmmod rgni_perf"))
    server.run("rmmod rgni_perf")
    each(nodes, lambda node: node.run("rmmod rgni"))
    assert each(nodes, remains) == before


@pytest.mark.soak(debug=True)
def test_refusals_and_restarts(nodes):
    client, server = nodes
    perf.serve([client], timeout=5, max_immediate=65536)
    one = [perf.command(server, "--op smsg --size 64k --count 5")]

    perf.serve([server], pkey=7)
    (refused,) = perf.batch(client, one)
    assert refused["status"] == 1 and refused["ops"] == 0 and "pkey" in refused["stderr"]
    for node in nodes:
        node.wait_for_log("refused")

    for _ in range(2):
        server.run("rmmod rgni_perf")
        perf.serve([server], max_immediate=65536)
        perf.assert_clean(perf.batch(client, one))

    # The interface is open for a run, but nobody has said to serve.
    back = perf.command(client, "--op put --count 1")
    perf.assert_clean(perf.batch(server, ["stop eth0", back])[1:])
    (unserved,) = perf.batch(client, one)
    assert unserved["status"] == 1 and "not serving" in unserved["stderr"]
