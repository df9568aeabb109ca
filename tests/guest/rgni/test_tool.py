# SPDX-License-Identifier: GPL-2.0
"""The operator's tool, the files under it, and what the log says of peers. Needs no Lustre."""

import json
import re

import pytest

from testlib import fabric, perf
from testlib.node import PROVIDER, each, wait_until
from testlib.tool import metrics, tool

LIMIT = 100


def send(client, server, count=1):
    (result,) = perf.batch(client, [perf.command(server, f"--op smsg --count {count}")])
    return result


@pytest.mark.soak(debug=True)
def test_without_the_module_or_an_interface(nodes):
    node = nodes[0]
    assert all(word in tool(node, "--help") for word in ["quiesce", "resume", "reset", "peers"])
    tool(node, "status --json --prometheus", 2)
    assert "not loaded" in tool(node, "status", 1)
    assert "not loaded" in tool(node, "reset", 1)

    assert not node.succeeds("modprobe rgni quiesce_limit=0")
    node.wait_for_log("quiesce_limit=0 is refused: the range is 1 to 3600")
    node.modprobe("rgni")
    assert tool(node, "status") == tool(node, "stats") == "No interface is open.\n"
    assert "120 s" in tool(node, "quiesce")

    # An interface that opens in a quiesce joins it.
    perf.serve([node])
    wait_until(lambda: fabric.states(node) == {"quiesced"})


class TestWithAPeer:
    @pytest.fixture(scope="class")
    def nodes(self, shared_nodes):
        each(shared_nodes, lambda node: node.netem())
        each(shared_nodes, lambda node: node.modprobe("rgni", quiesce_limit=LIMIT))
        perf.serve(shared_nodes, timeout=5)
        perf.assert_clean([send(*shared_nodes, count=7)])
        return shared_nodes

    def test_the_three_formats_agree(self, nodes):
        near, far = nodes
        table = tool(far, "status; rgni peers; rgni stats")
        assert re.search(rf"^perf2 +192.0.2.2 +{PROVIDER}0 +up +1 +1 +0 +0$", table, re.M)
        assert re.search(r"^perf2 +192.0.2.1 +connected ", table, re.M)
        assert table.count("Peers: 1 connected\n") == 2
        assert re.search(r"^immediate_received +counter +7$", table, re.M)

        found = metrics(
            tool(far, "status --prometheus; rgni peers --prometheus; rgni stats --prometheus")
        )
        owner = 'interface="perf2",local="192.0.2.2"'
        assert found["rgni_problems"] == 0
        assert found[f'rgni_interface_state{{{owner},state="up"}}'] == 1
        assert found[f'rgni_peers_by_state{{{owner},state="connected"}}'] == 1
        assert not any("address=" in sample for sample in found)
        every = metrics(tool(far, "peers --prometheus --all"))
        assert every[f'rgni_peer_state{{{owner},address="192.0.2.1",state="connected"}}'] == 1
        assert found[f"rgni_immediate_received_total{{{owner}}}"] == 7

        (peer,) = json.loads(tool(far, f"peers --json {near.address()}"))["peers"]
        assert (peer["state"], peer["problem"], peer["last_error"]) == ("connected", None, None)
        assert peer["credits"] > 0 and peer["events"][-1]["text"] == "connected"
        assert "not a known peer" in tool(far, "peers 192.0.2.9", 1)

        (interface,) = json.loads(tool(far, "stats --json --clear"))["interfaces"]
        assert interface["counters"]["immediate_received"] == 7
        assert interface["objects"]["sessions"] == 1
        assert fabric.total(fabric.counters(far), "immediate_received") == 0

    def test_bad_commands_change_nothing(self, nodes):
        node = nodes[0]
        before = node.read("/proc/rgni/status"), node.read(fabric.FAULTS)
        lines = ["", "pause", "quiesce 0", f"quiesce {LIMIT + 1}", "quiesce -1", "x" * 99]
        lines += ["quiesce-interface perf2 0", "forget perf2 0.0.0.0"]
        writes = [(fabric.CONTROL, line) for line in lines]
        writes += [(fabric.FAULTS, line) for line in ["", "send", "sned once", "send times 0"]]
        for file, line in writes:
            assert "Invalid argument" in node.run(f"echo {line} >{file}", check=False).stderr
        assert f"1 to {LIMIT} s" in tool(node, f"quiesce {LIMIT + 1}", 1)
        nobody = node.run("setpriv --reuid 65534 /usr/bin/env rgni reset", check=False)
        assert "only root" in nobody.stderr
        assert (node.read("/proc/rgni/status"), node.read(fabric.FAULTS)) == before

    def test_quiesce_and_resume(self, nodes):
        near, far = nodes
        tool(near, "quiesce")
        status = json.loads(tool(near, "status --json", 1))
        assert status["quiesced"] and status["interfaces"][0]["state"] == "quiesced"
        assert len(status["problems"]) == 1
        assert fabric.peer_states(far, near) == {"quiesced"}
        assert "peer 192.0.2.1: it is quiesced" in tool(far, "status", 3)
        assert "whole node is quiesced" in tool(near, "resume perf2", 1)
        tool(near, "resume")
        tool(near, "status")

        tool(near, "quiesce 1")
        near.wait_for_log("perf2: resumed as the quiesce reached its limit")
        assert fabric.states(near) == {"up"}

    def test_a_reset_is_not_an_error(self, nodes):
        near, far = nodes
        each(nodes, lambda node: node.mark())
        tool(near, "reset")
        wait_until(lambda: fabric.peer_states(near, far) == {"connected"})
        assert fabric.total(fabric.counters(near), "sessions_resumed") == 1
        assert re.findall("rgni: (.*)", near.log()) == ["perf2: reset on request"]
        assert "rgni:" not in far.log()

    def test_a_reset_that_fails_says_so_and_recovers(self, nodes):
        near, far = nodes
        fabric.arm(near, "domain_create", "always")
        assert "could not be rebuilt" in tool(near, "reset", 1)
        assert fabric.states(near) == {"failed"}
        fabric.arm(near, "all", "off")
        wait_until(lambda: fabric.states(near) == {"up"})
        wait_until(lambda: send(near, far)["status"] == 0)

    def test_a_reset_returns_though_the_device_keeps_failing(self, nodes):
        near, far = nodes
        fabric.arm(near, "fatal_at_reset", "always")
        near.run(f"echo reset >{fabric.CONTROL}", timeout=30)
        wait_until(lambda: fabric.hits(near)["fatal_at_reset"] >= 3)
        fabric.arm(near, "all", "off")
        wait_until(lambda: fabric.states(near) == {"up"})
        wait_until(lambda: send(near, far)["status"] == 0)

    def test_the_device_goes_and_returns_in_a_quiesce(self, nodes):
        near, far = nodes
        errors = fabric.records(near, "status", "status")[0]["device_errors"]
        fabric.control(near, "quiesce")
        near.run(f"rdma link delete {PROVIDER}0", timeout=30)
        assert "rdma link add" in tool(near, "status", 1)
        assert "no verbs device" in tool(near, "reset", 1)
        near.add_verbs_device()
        wait_until(lambda: fabric.states(near) == {"quiesced"})
        fabric.control(near, "resume")
        perf.assert_clean([send(near, far)])
        assert fabric.records(near, "status", "status")[0]["device_errors"] == errors

    @pytest.mark.soak(debug=True)
    def test_losing_and_regaining_a_peer(self, nodes):
        near, far = nodes
        near.mark()
        far.netem("loss 100%")
        near.wait_for_log("peer 192.0.2.2: down: timed out")
        assert send(near, far)["status"] == 1
        assert "peer 192.0.2.2: it is down since 2" in tool(near, "status", 3)
        assert re.search(r" ago +down: timed out", tool(near, "peers"))

        far.netem()
        wait_until(lambda: send(near, far)["status"] == 0, 90)
        tool(near, "status")
        lines = re.findall(r"peer 192.0.2.2: (?!link lost)(.*)", near.log())
        assert lines == ["down: timed out", "connected"]
