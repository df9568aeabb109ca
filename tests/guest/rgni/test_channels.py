# SPDX-License-Identifier: GPL-2.0
"""Management channels, and `rgni ping` and `rgni info` on top of them."""

import json
import re

import pytest

from testlib import fabric, perf
from testlib.api import Caller, number
from testlib.node import wait_until

GET, SEND = 1, 3


def ask(node, question, peer):
    return json.loads(node.run(f"rgni {question} {peer.address()} --timeout 20 --json").stdout)


def test_filters_queues_and_waits(nodes, probes):
    node, peer = nodes
    peer.add_verbs_device()
    peer.modprobe("rgni")
    caller = Caller(node, probes, peer=number(peer))
    before = fabric.channels(node)["pool"]
    for case in "local_channels", "clean_up", "unanswered_questions", "clean_up":
        caller.run(case)
    node.wait_for_log(
        r"channel probe0 is full: dropped method 0x3, attribute 0x200, filter \d+, "
        r"from 192.0.2.1, TID 0x2$"
    )
    assert node.log().count("is full") == 1
    after = fabric.channels(node)["pool"]
    assert all(after[name]["used"] == before[name]["used"] for name in before)
    assert fabric.channels(peer)["channel"]["unclaimed"]["queued"] == 2

    caller.run("block_reader")
    node.run("rmmod fabric_probe rgni")
    node.wait_for_log("the wait ended with -108")


def test_ping_and_info(nodes):
    node, peer = nodes
    assert "no verbs device" in node.run(f"rgni ping {peer.address()}", check=False).stderr
    node.add_verbs_device()
    silence = node.run(f"rgni ping {peer.address()} --timeout 1", check=False)
    assert silence.returncode == 1 and "no answer" in silence.stderr

    peer.add_verbs_device()
    peer.modprobe("rgni")
    idle = ask(node, "info", peer)
    assert (idle["version"], idle["quiesced"], idle["counters"]["interfaces"]) == (1, False, 0)
    assert re.fullmatch(r"\d+\.\d+\.\d+", idle["release"])

    perf.serve(nodes)
    fabric.control(peer, "quiesce 100")
    fabric.control(node, "quiesce 100")
    paused = ask(node, "info", peer)
    assert paused["quiesced"] and 0 < paused["quiesce_left_ms"] <= 100_000
    assert (paused["counters"]["interfaces"], paused["counters"]["peers"]) == (1, 0)
    assert paused["incarnation"] != idle["incarnation"]
    assert "quiesced" in node.run(f"rgni ping {peer.address()} --timeout 20").stdout
    assert not fabric.records(node, "peers", "peer")

    fabric.control(peer, "resume")
    fabric.control(node, "resume")
    perf.run(node, peer, "get", count=3, size=5000, seconds=60)
    assert re.search(r"bytes_written +\d{5}", node.run(f"rgni info {peer.address()}").stdout)
    (session,) = fabric.records(node, "peers", "peer")
    assert ask(node, "ping", peer)["incarnation"] == session["incarnation"]

    # What was made for sending holds up no removal, and is made again.
    for each_node in nodes:
        each_node.run(f"rdma link delete {each_node.add_verbs_device()}")
        each_node.add_verbs_device()
    assert not ask(node, "ping", peer)["quiesced"]


@pytest.mark.parametrize(("method", "claimed"), [(SEND, True), (GET, False)])
def test_a_flood_stops_nothing_else(nodes, probes, method, claimed):
    flooder, target = nodes
    perf.serve(nodes)
    name = "probe0" if claimed else "unclaimed"
    if claimed:
        Caller(target, probes, method=method).run("open_deaf_channel")

    def flooded():
        return fabric.channels(target)["channel"][name]

    Caller(flooder, probes, peer=number(target), method=method).run("flood")
    wait_until(lambda: flooded()["matched"] > 200, 90)
    before = flooded()["matched"]
    assert ask(flooder, "info", target)["counters"]["interfaces"] == 1
    for node, peer in nodes, reversed(nodes):
        assert perf.run(node, peer, "put", count=20, size=65536, seconds=120)["ops"] == 20
    after = flooded()
    assert after["matched"] == after["queued"] + after["overflowed"] > before
    if claimed:
        assert after["queued"] == after["high_water"] == 16
    assert fabric.total(fabric.counters(target), "links_lost") == 0
